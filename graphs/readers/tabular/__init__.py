"""Parses tables with a header from CSV, Parquet and Excel files. `files/table.py` interprets their rows."""

from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.tabular.header_detection import TableWithNotes
from shardgraph.graphs.sources.formats import EXCEL_SUFFIXES, PARQUET_SUFFIXES, get_format_suffix

_PARSER_BY_SUFFIX = dict.fromkeys(PARQUET_SUFFIXES, "parquet") | dict.fromkeys(EXCEL_SUFFIXES, "xlsx")


def read_table_chunks(
    path: Path, expected_names: Collection[str], *, is_free_text: bool = False
) -> Iterator[TableWithNotes]:
    """Yields a table in one or more chunks, each with the notes accumulated so far.

    Args:
        path: A CSV, Parquet or Excel file.
        expected_names: Column names that identify the header row and the worksheet. None of them is required.
        is_free_text: Whether a cell may start like a comment or equal the header, so that such rows are retained.
    """
    return _import_parser(path).read_table_chunks(path, expected_names, is_free_text)


def read_table(path: Path, expected_names: Collection[str]) -> TableWithNotes:
    """Returns the entire table at `path` and its notes. `expected_names` identify the header row."""
    tables, notes = zip(*read_table_chunks(path, expected_names), strict=True)
    return Table.concatenate(tables), notes[-1]


def count_rows(path: Path) -> int | None:
    """Returns the approximate number of rows of the table at `path`, or None if it is unknown without parsing."""
    parser = _import_parser(path)
    return parser.count_rows(path) if hasattr(parser, "count_rows") else None


def _import_parser(path: Path) -> Any:
    return import_module(f"{__name__}.{_PARSER_BY_SUFFIX.get(get_format_suffix(path), 'delimited')}")
