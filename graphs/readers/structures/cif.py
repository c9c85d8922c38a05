"""Reads crystal structures from CIF files. An mmCIF file, which has the same suffix, is read as a protein."""

import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.cif import CIFBlock, parse_cif
from ase.spacegroup.spacegroup import SpacegroupError

from shardgraph.common.errors import InputError, RecordError, format_names
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers import import_reader
from shardgraph.graphs.readers.shared.file_io import MAX_LINE_BYTES, open_file
from shardgraph.graphs.readers.structures.frames import Frame, pack_frames

_MMCIF_TAG = re.compile(rb"^\s*_atom_site\.(label|auth)_comp_id", re.MULTILINE | re.IGNORECASE)
_PARSER_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError, StopIteration),
    SpacegroupError,
)
_MIN_OCCUPANCY = 0.99


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields a record for each data block at `path` that has atoms, with the symmetry operations applied."""
    with open_file(path, binary=True, max_line_bytes=MAX_LINE_BYTES) as file:
        content = b"\n".join(file.read().removeprefix(b"\xef\xbb\xbf").splitlines())
    if _MMCIF_TAG.search(content):
        return import_reader("structures.mmcif").read(path, options)
    frames = _parse_frames(content, path, options)
    first_frame = next(frames, None)
    if first_frame is None:
        raise InputError(f"{path.name} has no data block with atom sites. It may be truncated.")
    return pack_frames(chain([first_frame], frames), options)


def _parse_frames(content: bytes, path: Path, options: ReadOptions) -> Iterator[Frame]:
    blocks = parse_cif(io.BytesIO(content))
    location = path.name
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                # ASE would skip such a row, and with it an atom.
                warnings.filterwarnings("error", "Wrong number")
                block = next(blocks, None)
        except (*_PARSER_ERRORS, UserWarning) as error:
            raise InputError(f"{location} is truncated or is not a valid CIF: {error!r}.") from error
        if block is None:
            return
        block_location = f"data_{block.name} of {path.name}"
        location = f"The block after {block_location}"
        if any(tag.startswith(("_atom_site", "_cell_length")) for tag in block):
            yield Frame(block_location, _try_convert_block(block, options))


def _try_convert_block(block: CIFBlock, options: ReadOptions) -> Atoms | str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _convert_block(block, options)
    except RecordError as error:
        return str(error)
    except _PARSER_ERRORS as error:
        return f"not a valid crystal structure: {error!r}"


def _convert_block(block: CIFBlock, options: ReadOptions) -> Atoms:
    """Returns the unit cell of `block`. Its `info` has the block's name, and the tags that `options` requests."""
    if missing_tags := [tag for tag in block.cell_tags if not isinstance(block.get(tag), int | float)]:
        raise RecordError(f"the cell is missing: there is no number for {format_names(missing_tags)}")
    if not block.has_structure():
        raise RecordError("the atom sites are missing or have no elements or coordinates")
    occupancies = np.atleast_1d(np.array(block.get("_atom_site_occupancy", []), object))
    for site, occupancy in enumerate(occupancies, start=1):
        if isinstance(occupancy, int | float) and occupancy < _MIN_OCCUPANCY:
            raise RecordError(
                f"site {site} has the occupancy {occupancy}, but disordered structures are not supported. "
                "Use an ordered supercell"
            )
    source = block.get_atoms(fractional_occupancies=False)
    tags = {name: block.get("_" + name.lower().removeprefix("_")) for name in (*options.targets, *options.features)}
    info = {"name": block.name} | {name: value for name, value in tags.items() if value not in (None, "?", ".")}
    return Atoms(source.numbers, source.positions, cell=source.cell, pbc=True, info=info)
