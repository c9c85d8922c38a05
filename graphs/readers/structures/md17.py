"""Reads the NPZ archives of MD17 and of revised MD17: conformations of one molecule, with energies and forces."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.structures.frames import Frame, pack_frames

_FIELD_NAMES = {"E": "energy", "energies": "energy", "F": "forces"}


def read_arrays(
    arrays: Mapping[str, np.ndarray], names: tuple[str, str], path: Path, options: ReadOptions
) -> Iterator[Records]:
    """Yields a record for each conformation. Every other array with a row for each conformation is a field.

    Args:
        arrays: The arrays of the archive.
        names: The names of the atomic numbers and of the positions among `arrays`.
        path: Names the archive in messages.
        options: An array that it requests by its own name, such as E, retains that name.
    """
    numbers, positions = (arrays[name] for name in names)
    if positions.ndim != 3 or positions.shape[2] != 3 or positions.dtype.kind not in "iuf":
        raise InputError(f"{names[1]} in {path.name} has shape {positions.shape}, but must be [frames, atoms, 3].")
    frame_count, atom_count, _ = positions.shape
    if numbers.shape not in ((atom_count,), (frame_count, atom_count)):
        raise InputError(f"{names[0]} in {path.name} has shape {numbers.shape}, but there are {atom_count} atoms.")
    if numbers.dtype.kind not in "iuf" or not np.isin(numbers, range(1, len(chemical_symbols))).all():
        raise InputError(f"{names[0]} in {path.name} must hold atomic numbers from 1 to {len(chemical_symbols) - 1}.")
    numbers = np.broadcast_to(numbers.astype(np.int64), (frame_count, atom_count))

    graph_fields, node_fields = {}, {}
    for name, values in arrays.items():
        field_name = name if name in options.requested_fields else _FIELD_NAMES.get(name, name)
        has_frame_axis = values.shape[:1] == (frame_count,)
        is_forces = _FIELD_NAMES.get(name, name) == "forces"
        if (is_forces and values.shape != positions.shape) or (name in _FIELD_NAMES and not has_frame_axis):
            raise InputError(f"{name} in {path.name} has shape {values.shape}, but {names[1]} has {positions.shape}.")
        if name in names or not has_frame_axis or values.dtype.kind == "S":
            continue
        if values.shape[1:2] == (atom_count,):
            node_fields[field_name] = values
        else:
            graph_fields[field_name] = values.reshape(frame_count) if values.size == frame_count else values

    def make_frame(index: int) -> Frame:
        info = {name: values[index] for name, values in graph_fields.items()}
        atoms = Atoms(numbers[index], positions[index], info=info)
        atoms.arrays |= {name: values[index] for name, values in node_fields.items()}
        return Frame(f"frame {index + 1} of {path.name}", atoms)

    return pack_frames(map(make_frame, range(frame_count)), options)
