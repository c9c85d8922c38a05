"""Reads a protein from a PDB file."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from biotite.structure import AtomArray
from biotite.structure.io.pdb import PDBFile

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.structures.residues import read_protein

_NON_ASCII_CHARACTER = re.compile(r"[^\x00-\x7f]")
"""Biotite takes the columns by byte offsets."""
_COORDINATES_END = 54
_OCCUPANCY_END = 60
_B_FACTOR_END = 66


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the first model at `path` as one record."""

    def parse_atoms(text: str) -> AtomArray:
        lines = []
        for line_number, line in enumerate(_NON_ASCII_CHARACTER.sub(" ", text).splitlines(), start=1):
            if line.startswith("ENDMDL"):
                break
            if line.startswith(("ATOM", "HETATM")):
                if len(line.rstrip()) < _COORDINATES_END:
                    raise InputError(f"line {line_number} of {path.name} is truncated: it ends before its coordinates.")
                # Many programs omit these columns, which Biotite requires.
                occupancy = line[_COORDINATES_END:_OCCUPANCY_END].strip() or "1"
                b_factor = line[_OCCUPANCY_END:_B_FACTOR_END].strip() or "nan"
                lines.append(f"{line[:_COORDINATES_END]}{occupancy:>6}{b_factor:>6}{line[_B_FACTOR_END:]}")
        if not lines:
            raise InputError(f"{path.name} has no ATOM records.")
        file = PDBFile.read(io.StringIO("\n".join(lines)))
        return file.get_structure(model=1, altloc="occupancy", extra_fields=["b_factor", "occupancy"])

    yield read_protein(path, parse_atoms, options)
