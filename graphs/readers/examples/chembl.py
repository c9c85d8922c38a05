"""The 1,017 activities of ChEMBL assay 2321810, which RDKit's wheel ships for its Free-Wilson example."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import rdkit

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.chemistry import smi
from shardgraph.graphs.readers.shared.file_io import read_lines


def read(options: ReadOptions) -> Iterator[Records]:
    """Yields the molecules, with the columns `smiles`, `name` and `activity`."""
    directory = Path(rdkit.__file__).parent / "Contrib" / "FreeWilson" / "data"
    if not directory.is_dir():
        raise InputError("This build of RDKit lacks the example data. The wheel on PyPI has it: pip install rdkit.")
    (records,) = smi.read(directory / "CHEMBL2321810.smi", options)
    activity_rows = csv.DictReader(read_lines(directory / "CHEMBL2321810_act.csv"))
    activity_by_name = {row["Name"]: row["Act"] for row in activity_rows}
    smiles, names = records.table.cells
    cells = [smiles, names, [activity_by_name[name] for name in names]]
    yield replace(records, table=replace(records.table, names=["smiles", "name", "activity"], cells=cells))
