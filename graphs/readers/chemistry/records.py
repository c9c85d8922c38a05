"""Builds `Records` from tables of molecules."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.molecules.arrays import MoleculeArrays
from shardgraph.graphs.molecules.worker_pool import featurize_chunks
from shardgraph.graphs.readers.tabular.header_detection import TableWithNotes


def featurize_smiles_tables(
    tables: Iterable[TableWithNotes], smiles_column: str, options: ReadOptions
) -> Iterator[Records]:
    """Yields the records of each of `tables`, with a graph for each valid SMILES in `smiles_column`."""
    chunks = (((table, notes), table.get_column(table.names.index(smiles_column)).cells) for table, notes in tables)
    for (table, notes), molecules in featurize_chunks(chunks, options):
        yield replace(build_molecule_records("SMILES", table, smiles_column, molecules, options), notes=notes)


def build_molecule_records(
    format_name: str, table: Table, smiles_column: str, molecules: MoleculeArrays, options: ReadOptions
) -> Records:
    """Combines `table` with `molecules`, the featurizer's output for its rows."""
    return Records(
        format=format_name,
        table=table,
        errors=[error or None for error in molecules.texts["errors"]],
        graphs=molecules.to_graphs(),
        structural_fields=(smiles_column,),
        smiles_column=smiles_column,
        scaffolds=list(map(sys.intern, molecules.texts["scaffolds"])) if options.scaffolds else None,
    )
