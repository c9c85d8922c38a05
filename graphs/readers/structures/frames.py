"""Converts `ase.Atoms` to `Records`. The only feature is the element: every other value is a field."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce
from ase.outputs import ArrayProperty, all_outputs
from jaxtyping import Float

from shardgraph.common.errors import RecordError
from shardgraph.graphs.containers.raw_graphs import ELEMENT_FEATURE, RawGraphs
from shardgraph.graphs.containers.records import ReadOptions, Records, make_item_locator
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.file_io import split_into_chunks
from shardgraph.graphs.readers.shared.parsed_graph import Fields, convert_fields

FORMAT = "atomic structures"
MIN_CELL_THICKNESS = 0.5
"""In Å. The number of images inside a cutoff grows with the inverse cube of the thickness."""
_MAX_CELL_LENGTH = 1e6
_CHARACTERS_PER_ATOM = 64
PER_ATOM_RESULTS = {
    name
    for name, output in all_outputs.items()
    if isinstance(output, ArrayProperty) and output.shapespec[0] == "natoms"
}


class Frame(NamedTuple):
    """One record of a source of atomic structures."""

    location: str
    atoms_or_error: Atoms | str
    """The structure, or the reason that the record has none."""
    text: str | None = None
    """The lines of the record, if the source is an XYZ file."""

    @property
    def source(self) -> Atoms | str | None:
        """The entry of `Records.frames`."""
        return self.text or (None if isinstance(self.atoms_or_error, str) else self.atoms_or_error)


class _ValidatedFrame(NamedTuple):
    cell: Float[np.ndarray, "3 3"]
    graph_fields: Fields
    node_fields: dict[str, list[Any]]


def pack_frames(frames: Iterable[Frame], options: ReadOptions) -> Iterator[Records]:
    """Yields `frames` in chunks of records. In prediction they retain their sources, for the XYZ writer."""
    validated = ((frame, _try_validate_frame(frame)) for frame in frames)
    for chunk in split_into_chunks(validated, lambda item: _CHARACTERS_PER_ATOM * len(item[0].atoms_or_error)):
        sources = [frame.source for frame, _ in chunk] if options.is_prediction else None
        yield _build_records([frame.location for frame, _ in chunk], [result for _, result in chunk], sources)


def _build_records(
    locations: Sequence[str], results: Sequence[_ValidatedFrame | str], sources: Sequence[Any] | None
) -> Records:
    valid_frames = [result for result in results if isinstance(result, _ValidatedFrame)]
    valid_locations = [
        location for location, result in zip(locations, results, strict=True) if not isinstance(result, str)
    ]
    n_node = np.array([len(frame.node_fields["pos"]) for frame in valid_frames], np.int64)
    columns: dict[str, list[Any]] = {ELEMENT_FEATURE: [], "pos": []}
    columns |= {name: [] for frame in valid_frames for name in frame.node_fields}
    for frame, node_count in zip(valid_frames, n_node.tolist(), strict=True):
        for name, cells in columns.items():
            cells += frame.node_fields.get(name) or [None] * node_count
    graphs = RawGraphs(
        n_node,
        np.zeros_like(n_node),
        np.zeros((2, 0), np.int64),
        node_features={ELEMENT_FEATURE: np.array(columns[ELEMENT_FEATURE], "U2")},
        cells=np.array([frame.cell for frame in valid_frames]).reshape(-1, 3, 3),
    )
    rows = [{} if isinstance(result, str) else result.graph_fields for result in results]
    atom_locator = make_item_locator("atom", n_node, valid_locations.__getitem__)
    return Records(
        format=FORMAT,
        table=Table.from_rows(rows, locations.__getitem__),
        errors=[result if isinstance(result, str) else None for result in results],
        graphs=graphs,
        nodes=Table.from_columns(columns, int(n_node.sum()), atom_locator),
        structural_fields=(ELEMENT_FEATURE, "pos"),
        frames=sources,
    )


def _try_validate_frame(frame: Frame) -> _ValidatedFrame | str:
    atoms = frame.atoms_or_error
    if isinstance(atoms, str):
        return atoms
    if not len(atoms):
        return "the structure has no atoms"
    if not np.isfinite(atoms.positions).all():
        return f"atom {np.isfinite(atoms.positions).all(axis=1).argmin()} has no finite position"
    try:
        cell = _reduce_cell(tuple((atoms.cell.array[atoms.pbc]).ravel()), tuple(atoms.pbc))
    except RecordError as error:
        return str(error)
    results = get_stored_results(atoms)
    graph_fields = atoms.info | {name: value for name, value in results.items() if name not in PER_ATOM_RESULTS}
    arrays = atoms.arrays | {name: value for name, value in results.items() if name in PER_ATOM_RESULTS}
    node_fields = convert_fields(arrays, exclude=("numbers", "positions"))
    node_fields |= {ELEMENT_FEATURE: atoms.get_chemical_symbols(), "pos": atoms.positions.tolist()}
    return _ValidatedFrame(cell, convert_fields(graph_fields), node_fields)


def get_stored_results(atoms: Atoms) -> Mapping[str, Any]:
    """Returns the results that the calculator of `atoms` holds, unless they are those of other positions."""
    calculator = atoms.calc
    if not getattr(calculator, "results", None):
        return {}
    return {} if calculator.check_state(atoms) else calculator.results


@lru_cache(maxsize=16)
def _reduce_cell(periodic_vectors: tuple[float, ...], pbc: tuple[bool, ...]) -> Float[np.ndarray, "3 3"]:
    """Returns the shortest basis of the lattice `periodic_vectors`, with zeros for the axes where `pbc` is False."""
    cell = np.zeros((3, 3))
    is_periodic = np.array(pbc)
    if not is_periodic.any():
        return cell
    cell[is_periodic] = vectors = np.reshape(periodic_vectors, (-1, 3))
    flags = " ".join("T" if flag else "F" for flag in pbc)
    if not vectors.any(axis=1).all():
        raise RecordError(f'the cell is missing: pbc is "{flags}", which requires a Lattice vector for each T')
    if not (np.abs(vectors) < _MAX_CELL_LENGTH).all() or np.linalg.matrix_rank(vectors, tol=1e-6) < len(vectors):
        raise RecordError("the cell's vectors must be finite and linearly independent")
    cell = np.array(minkowski_reduce(cell, pbc)[0])
    thickness = 1 / np.linalg.norm(np.linalg.pinv(cell[is_periodic]), axis=0).max()
    if thickness < MIN_CELL_THICKNESS:
        raise RecordError(f"the cell is {thickness:.3g} Å thick, but the minimum is {MIN_CELL_THICKNESS} Å")
    return cell
