"""Node coordinates, from which the model computes pairwise distances on the devices."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.column import FLOAT32_MAX
from shardgraph.graphs.containers.fields import find_field, parse_list_field, require_field
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.segments import compute_offsets

DEFAULT_COORDINATES = ("pos", "positions", "coords", "coordinates")
MAX_DIMENSIONS = 16


def find_default_coordinates(records: Records, excluded_names: Sequence[str]) -> tuple[str, ...]:
    """Returns the first default coordinate field outside `excluded_names` with 2 or 3 values per node of `records`.

    The result is a tuple of one name, or empty if there is no such field.
    """
    for name in DEFAULT_COORDINATES:
        field = None if name in excluded_names else find_field(records, name)
        # N nodes with N coordinates each look like a matrix.
        if field and field.field_level in ("node", "pair"):
            _, table, column_index = require_field(records, name, ["node"], "coordinates")
            first_cell = next((cell for cell in table.cells[column_index] if cell is not None), None)
            if isinstance(first_cell, list) and len(first_cell) in (2, 3):
                return (name,)
    return ()


def read_positions(
    records: Records, names: Sequence[str], expected_dimensions: int | None = None
) -> tuple[Float[np.ndarray, "nodes dimensions"], dict[int, str]]:
    """Reads node coordinates and centers them on each graph's centroid, where float32 is most precise.

    Atoms are first wrapped into their periodic cell.

    Args:
        records: The records that hold the fields.
        names: The fields whose values are concatenated into the coordinates of a node.
        expected_dimensions: The required number of coordinates per node, or None for any up to `MAX_DIMENSIONS`.

    Returns:
        The coordinates, and an error message by index for each graph with a missing or non-finite coordinate.
    """
    n_node = records.graphs.n_node
    if not len(n_node):
        return np.zeros((0, expected_dimensions or 0)), {}
    if records.smiles_column and not any(find_field(records, name, ["node"]) for name in names):
        raise InputError(
            f"The model needs the atoms' coordinates, which {records.location} lacks. "
            "Use a 3D SDF, or train with --data.coordinates=[]."
        )
    positions = np.hstack([_read_coordinate_field(records, name) for name in names])
    dimensions = positions.shape[1]
    if dimensions > MAX_DIMENSIONS or (expected_dimensions and dimensions != expected_dimensions):
        expected = expected_dimensions or f"at most {MAX_DIMENSIONS}"
        raise InputError(
            f"{records.location}: {format_names(names)} has {dimensions} coordinates for a node, not {expected}."
        )

    starts = compute_offsets(n_node)[:-1]
    is_invalid_node = ~(np.abs(positions) <= FLOAT32_MAX).all(axis=1)
    invalid_graphs = np.flatnonzero(np.add.reduceat(is_invalid_node, starts)).tolist()
    errors = dict.fromkeys(invalid_graphs, f"a node has no finite coordinates in {format_names(names)}")
    positions[is_invalid_node] = 0
    if records.graphs.cells is not None:
        positions = _wrap_positions(positions, records.graphs.cells, n_node)
    centroids = np.add.reduceat(positions, starts) / n_node[:, None]
    return positions - centroids.repeat(n_node, axis=0), errors


def _wrap_positions(
    positions: Float[np.ndarray, "nodes dimensions"], cells: Float[np.ndarray, "graphs 3 3"], n_node: np.ndarray
) -> Float[np.ndarray, "nodes 3"]:
    """Moves each of `positions` by the lattice vectors that bring it closest to the origin."""
    if positions.shape[1] != 3:
        raise InputError(f"data.coordinates has {positions.shape[1]} values for an atom, but must have 3.")
    offsets = np.round(np.einsum("ni,nij->nj", positions, np.linalg.pinv(cells).repeat(n_node, axis=0)))
    return positions - np.einsum("ni,nij->nj", offsets, cells.repeat(n_node, axis=0))


def hash_cells(cells: Float[np.ndarray, "graphs 3 3"]) -> Float[np.ndarray, " graphs"]:
    """Returns a number that identifies the vector lengths and the volume of each of the reduced `cells`."""
    sizes = np.column_stack([np.sort(np.linalg.norm(cells, axis=2)), np.abs(np.linalg.det(cells)) ** (1 / 3)])
    return (sizes.round(3) * np.sqrt([2, 3, 5, 7])).sum(axis=1)


def _read_coordinate_field(records: Records, name: str) -> Float[np.ndarray, "nodes width"]:
    """Returns the node field `name` as float64. An invalid cell gives a non-finite value."""
    _, table, column_index = require_field(parse_list_field(records, name), name, ["node"], "coordinates")
    cells = table.cells[column_index]
    if isinstance(cells[0], list):
        with suppress(ValueError, TypeError, OverflowError):
            return np.array(cells, np.float64).reshape(len(cells), -1)
    columns = [column.clear_invalid_numbers()[0] for column in table.expand_column(column_index, name)]
    return np.stack([column.numbers for column in columns], axis=1)
