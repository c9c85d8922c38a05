"""Reads one column of text or of file paths, from a plain table or from graphs, as the input of an encoder."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs import readers
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.fields import drop_reverse_edges, make_missing_column_error, require_field
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.files.json_lines import MISSING_EDGE_INDEX_MESSAGE
from shardgraph.graphs.readers.tabular import read_table_chunks
from shardgraph.graphs.sources.fetch import fetch_source
from shardgraph.graphs.sources.formats import TABLE_SUFFIXES, get_format_suffix
from shardgraph.graphs.sources.paths import get_base_directory

_CHUNKS_PER_BATCH = 8


def read_column(source: str, name: str) -> Iterator[tuple[Column, str]]:
    """Yields a column in batches, each with the directory that paths in its cells are relative to.

    Args:
        source: A local path or a URL.
        name: A column, or a field of the graphs, edges or nodes. A cell that holds a list, such as the turns of a
            conversation, gives one cell for each element.
    """
    with fetch_source(source) as path:
        is_table = path.is_file() and get_format_suffix(path) in TABLE_SUFFIXES
        chunks = _read_table_column(path, name) if is_table else _read_record_field(path, name)
        for batch in batched(chunks, _CHUNKS_PER_BATCH):
            yield Table.concatenate(batch).get_column(0), get_base_directory(source, path)


def _read_table_column(path: Path, name: str) -> Iterator[Table]:
    for table, _ in read_table_chunks(path, [name], is_free_text=True):
        index = table.find_column(name)
        if index is None:
            raise make_missing_column_error(name, "encoder", table.names)
        yield _flatten_column(table, index, name)


def _read_record_field(path: Path, name: str) -> Iterator[Table]:
    for records in readers.read_local_path(path, ReadOptions(features=[name], is_prediction=True)):
        index = records.table.find_column(name)
        for row, error in enumerate(records.errors):
            # A record without a valid graph may still have the field, but one that failed to parse does not.
            if not error or error.startswith(MISSING_EDGE_INDEX_MESSAGE):
                continue
            if index is None or records.table.cells[index][row] is None:
                raise InputError(f"{records.table.format_location(row)}: {error}.")
        if index is not None:
            yield _flatten_column(records.table, index, name)
        elif records.errors:
            field = require_field(records, name, ["edge", "node"], "encoder")
            yield _flatten_column(drop_reverse_edges(records, field), field.column_index, name)


def _flatten_column(table: Table, index: int, name: str) -> Table:
    """Returns column `index` of `table` as a table of one column `name`, with a row for each list element."""
    format_location = table.format_location
    cell_lists = [cell if isinstance(cell, list) else [cell] for cell in table.cells[index]]
    source_rows = [row for row, cell_list in enumerate(cell_lists) for _ in cell_list]
    cells = [cell for cell_list in cell_lists for cell in cell_list]
    for row, cell in zip(source_rows, cells, strict=True):
        if isinstance(cell, list | dict):
            raise InputError(f"{format_location(row)}: {quote_text(name)} must hold text, or a list of texts.")
    return Table([name], [cells], len(cells), lambda row: format_location(source_rows[row]))
