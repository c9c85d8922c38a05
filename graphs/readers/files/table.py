"""Reads a table, after detecting whether each row holds a molecule, a sequence, a graph or an edge."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.column import is_number
from shardgraph.graphs.containers.fields import make_missing_column_error
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.chemistry.reactions import reject_reaction_columns
from shardgraph.graphs.readers.chemistry.records import featurize_smiles_tables
from shardgraph.graphs.readers.files import edge_list, edge_table, json_lines
from shardgraph.graphs.readers.sequences.records import SEQUENCE_COLUMN_NAMES, SequenceTable, read_sequence_tables
from shardgraph.graphs.readers.shared.column_roles import (
    ENDPOINT_NAMES,
    find_endpoint_columns,
    find_standard_endpoint_columns,
)
from shardgraph.graphs.readers.tabular import count_rows, read_table_chunks

_COMMON_COLUMN_NAMES = ("smiles", "canonical_smiles", "molecule", "structure", "split")
"""These identify the header row. "y" is omitted, because a data row with the flag Y would match it."""
_SAMPLE_CELL_COUNT = 30

count_records = count_rows


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the molecules, the sequences, the graphs or the single graph of the table at `path`."""
    if options.sequence_column:
        names = [options.sequence_column, *SEQUENCE_COLUMN_NAMES, "split", *options.requested_fields]
        yield from read_sequence_tables(starmap(SequenceTable, read_table_chunks(path, names)), options)
        return
    smiles_names = [name for name in (options.smiles_column, options.preferred_smiles_column) if name]
    if not smiles_names and edge_list.is_edge_list(path, options):
        yield from edge_list.read(path, options)
        return
    expected_names = [*smiles_names, *_COMMON_COLUMN_NAMES, *options.requested_fields, *ENDPOINT_NAMES[0]]
    if options.version >= 2:
        expected_names += ["graph_id", "src_id", "dst_id"]
    chunks = read_table_chunks(path, expected_names)
    first_table, first_notes = next(chunks)
    chunks = chain([(first_table, first_notes)], chunks)
    has_smiles = smiles_names or any("smiles" in normalize_name(name) for name in first_table.names)
    if not smiles_names and _has_edge_index_lists(first_table):
        for chunk_index, (table, _) in enumerate(chunks):
            records = json_lines.convert_table(table)
            if chunk_index == 0:
                json_lines.check_zero_based(records, options)
            yield records
    elif not has_smiles and _has_edge_rows(first_table, options):
        tables, notes = zip(*chunks, strict=True)
        table = Table.concatenate(tables)
        endpoint_indices = find_endpoint_columns(table, options)
        edge_table.check_header(table, endpoint_indices, path)
        size_notes: tuple[str, ...] = ()
        if options.version >= 2:
            table, size_notes = edge_list.drop_size_row(table, endpoint_indices, path)
        records = edge_table.convert_table(table, endpoint_indices, path, options)
        yield replace(records, notes=notes[-1] + size_notes + records.notes)
    elif not has_smiles and _has_only_sequences(first_table):
        yield from read_sequence_tables(starmap(SequenceTable, chunks), options)
    else:
        reject_reaction_columns(first_table, options)
        smiles_column = first_table.names[_find_smiles_column(first_table, options, path)]
        yield from featurize_smiles_tables(chunks, smiles_column, options)


def _has_edge_index_lists(table: Table) -> bool:
    index = table.find_column("edge_index")
    return index is not None and any(isinstance(cell, list) for cell in table.cells[index])


def _has_edge_rows(table: Table, options: ReadOptions) -> bool:
    """Returns whether `table` has endpoint columns. Names such as start and end count only if it has no molecules."""
    if find_standard_endpoint_columns(table):
        return True
    if not find_endpoint_columns(table, options):
        return False
    text_indices = (index for index in range(len(table.names)) if not table.get_column(index).is_numeric)
    return not any(_contains_smiles(table, index) for index in text_indices)


def _has_only_sequences(table: Table) -> bool:
    """Returns whether `table` has a column of letters with a standard name for sequences, and none of SMILES."""
    index = table.find_first_column(SEQUENCE_COLUMN_NAMES)
    if index is None or table.get_column(index).is_numeric:
        return False
    return not any(_contains_smiles(table, index) for index in range(len(table.names)))


def _find_smiles_column(table: Table, options: ReadOptions, path: Path) -> int:
    """Returns the index of the SMILES column of `table`, by its name or else by its content."""
    from shardgraph.graphs.molecules.featurizer import is_smiles

    if options.smiles_column:
        if (index := table.find_column(options.smiles_column)) is None:
            raise make_missing_column_error(options.smiles_column, "SMILES", table.names)
        return index
    if (index := table.find_first_column([options.preferred_smiles_column or "smiles", "smiles"])) is not None:
        return index

    assigned_keys = set(map(normalize_name, (*options.targets, *options.features)))
    candidates = [index for index, name in enumerate(table.names) if normalize_name(name) not in assigned_keys]
    matches = [index for index in candidates if "smiles" in normalize_name(table.names[index])]
    if len(matches) != 1:
        matches = [index for index in matches or candidates if _contains_smiles(table, index)]
    if len(matches) > 1:
        names = format_names(table.names[index] for index in matches)
        raise InputError(f"Several columns of {path.name} hold SMILES: {names}. Choose with --data.smiles_column.")
    if not matches:
        if table.row_count == 0 and any(map(is_smiles, table.names)):
            raise _make_missing_header_error(path, table.names[0])
        raise InputError(
            f"No column of {path.name} holds SMILES: the columns are {format_names(table.names)}. Name it with "
            "--data.smiles_column, name a column of RNA, DNA or protein letters with --data.sequence_column or, for a "
            "graph, call the columns of its edges source and target."
        )
    name = table.names[matches[0]]
    if not name or is_smiles(name) or any(is_number(other) and "." in other for other in table.names):
        raise _make_missing_header_error(path, name)
    return matches[0]


def _contains_smiles(table: Table, index: int) -> bool:
    """Returns whether at least half of a sample of column `index` is valid SMILES."""
    from shardgraph.graphs.molecules.featurizer import is_smiles

    cells = [cell for cell in table.get_column(index).cells if cell]
    sample = list(dict.fromkeys(cells))[:_SAMPLE_CELL_COUNT]
    valid_cells = [cell for cell in sample if is_smiles(cell)]
    # Flags such as N, B or CI are also valid SMILES, but they are short and they repeat.
    are_flags = all(len(cell) <= 2 for cell in valid_cells) and len(sample) < len(cells)
    return 2 * len(valid_cells) >= len(sample) > 0 and not are_flags


def _make_missing_header_error(path: Path, first_cell: str) -> InputError:
    return InputError(
        f"{path.name} seems to have no header: its first row holds {quote_text(first_cell)}. "
        "Add a line of column names, such as smiles,y."
    )
