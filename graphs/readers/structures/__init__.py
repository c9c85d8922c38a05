"""Readers of atomic structures and of proteins, which require the extra `structures`."""

from importlib.util import find_spec

from shardgraph.common.errors import InputError

if not (find_spec("ase") and find_spec("biotite")):
    raise InputError(
        "XYZ, CIF, PDB and MD17 files and ase.Atoms require ASE and Biotite. "
        "Install them with: pip install 'shardgraph[structures]'"
    )
