"""Reads a protein from an mmCIF file."""

from collections.abc import Iterator
from pathlib import Path

from biotite.structure import AtomArray
from biotite.structure.io import pdbx

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.structures.residues import read_protein


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the first model at `path` as one record, with the author's chain and residue ids, as in a PDB file."""
    yield read_protein(path, _parse_atoms, options)


def _parse_atoms(text: str) -> AtomArray:
    file = pdbx.CIFFile.deserialize(text)
    sites = file.block["atom_site"]
    # Biotite requires these columns, which the format does not.
    for name, default in {"pdbx_PDB_model_num": "1", "group_PDB": "ATOM"}.items():
        if name not in sites:
            sites[name] = [default] * sites.row_count
    return pdbx.get_structure(file, model=1, altloc="occupancy", extra_fields=["b_factor"], use_author_fields=True)
