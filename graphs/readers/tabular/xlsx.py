"""Parses Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import openpyxl

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.readers.shared.file_io import open_file
from shardgraph.graphs.readers.tabular.header_detection import (
    Row,
    TableWithNotes,
    build_table_chunks,
    find_header_by_names,
    get_row_width,
    take_sample,
)

_MAX_SHEET_BYTES = 2**30


class _Sheet(NamedTuple):
    title: str
    header_index: int | None
    sample: list[Row]
    remaining_rows: Iterator[Row]


def read_table_chunks(path: Path, expected_names: Collection[str], is_free_text: bool) -> Iterator[TableWithNotes]:
    """Implements `tabular.read_table_chunks` for workbooks. A formula gives its saved value.

    Reads the first sheet that has one of `expected_names`, or else the first that is not empty.
    """
    with open_file(path, binary=True) as file:
        try:
            byte_count = max((member.file_size for member in zipfile.ZipFile(file).infolist()), default=0)
            if byte_count > _MAX_SHEET_BYTES:
                raise InputError(
                    f"A sheet of {path.name} unpacks to {byte_count:,} bytes; the limit is {_MAX_SHEET_BYTES:,}. "
                    "Save it as CSV."
                )
            # openpyxl warns about the styles and extensions that it ignores.
            with warnings.catch_warnings(action="ignore"):
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield from _read_workbook(workbook, path, expected_names, is_free_text)
        except InputError:
            raise
        except (zipfile.BadZipFile, KeyError, ParseError, ValueError) as error:
            raise InputError(f"{path.name} is not a valid, unprotected .xlsx workbook ({error}).") from error


def _read_workbook(
    workbook: Any, path: Path, expected_names: Collection[str], is_free_text: bool
) -> Iterator[TableWithNotes]:
    sheets = list(_sample_sheets(workbook, expected_names))
    if not sheets:
        raise InputError(f"{path.name} is empty.")
    sheet = next((sheet for sheet in sheets if sheet.header_index is not None), sheets[0])
    sheet_notes = (f"sheet: {quote_text(sheet.title)}, of {len(sheets)} in {path.name}",) if len(sheets) > 1 else ()
    start = sheet.header_index or 0
    width = max(get_row_width(cells) for _, cells in sheet.sample[start:])
    rows = chain(sheet.sample[start:], sheet.remaining_rows)
    chunks = build_table_chunks(
        ((row_number, cells + [""] * (width - len(cells))) for row_number, cells in rows),
        path,
        starts_at_header=sheet.header_index is not None,
        has_title=any(get_row_width(cells) for _, cells in sheet.sample[:start]),
        is_free_text=is_free_text,
    )
    for table, notes in chunks:
        yield table, sheet_notes + notes


def _sample_sheets(workbook: Any, expected_names: Collection[str]) -> Iterator[_Sheet]:
    """Yields each non-empty sheet of `workbook`, with its first rows read."""
    for worksheet in workbook.worksheets:
        rows = _read_rows(worksheet)
        sample = take_sample(rows, lambda row: get_row_width(row[1]))
        if any(get_row_width(cells) for _, cells in sample):
            header_index = find_header_by_names((cells for _, cells in sample), expected_names)
            yield _Sheet(worksheet.title, header_index, sample, rows)


def _read_rows(worksheet: Any) -> Iterator[Row]:
    worksheet.reset_dimensions()  # Some applications declare a smaller range than they fill.
    for row_number, row in enumerate(worksheet.iter_rows(), start=1):
        cells = list(map(_format_cell, row))
        yield row_number, cells[: get_row_width(cells)]


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return f"{value:0{len(cell.number_format)}}"  # Zero-padded as displayed, such as 007.
    return convert_to_text(value)
