"""Parses CSV and its dialects."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.delimiter import DELIMITERS, detect_delimiter
from shardgraph.graphs.readers.shared.file_io import count_lines, read_lines
from shardgraph.graphs.readers.tabular.header_detection import (
    SAMPLE_ROW_COUNT,
    Row,
    TableWithNotes,
    build_table,
    build_table_chunks,
    find_header_by_names,
    get_row_width,
    take_sample,
)

# A cell may hold an entire document.
csv.field_size_limit(max(csv.field_size_limit(), 2**24))
_ANY_DELIMITER = re.compile(f"[{DELIMITERS}]")
_CELL_CONTENT = re.compile(rf'[^\s"{DELIMITERS}]')


def read_table_chunks(path: Path, expected_names: Collection[str], is_free_text: bool) -> Iterator[TableWithNotes]:
    """Implements `tabular.read_table_chunks` for delimited text."""
    head, remaining_lines = _read_head(path)
    candidate_rows = ((cell.strip('" \n') for cell in _ANY_DELIMITER.split(line)) for line in head)
    header_index = find_header_by_names(candidate_rows, expected_names)
    has_header = header_index is not None
    start = header_index or 0
    sample = list(islice(filter(str.strip, head[start:]), SAMPLE_ROW_COUNT))
    delimiter = detect_delimiter(sample, has_header=has_header) or ","
    return build_table_chunks(
        _parse_rows(chain(head[start:], remaining_lines), start + 1, delimiter, path),
        path,
        starts_at_header=has_header,
        has_title=any(map(str.strip, head[:start])),
        delimiter=delimiter,
        is_free_text=is_free_text,
    )


def count_rows(path: Path) -> int:
    """Returns the number of lines after the first, which approximates the number of rows of `path`."""
    return count_lines(path) - 1


def read_matrix(path: Path) -> Table:
    """Reads numbers without a header from `path`, which may also be space-delimited. Columns are numbered from 1."""
    head, remaining_lines = _read_head(path)
    first_line = next(line.strip() for line in head if line.strip())
    delimiter = detect_delimiter([first_line]) or (" " if " " in first_line else ",")
    all_rows = _parse_rows(chain(head, remaining_lines), 1, delimiter, path)
    rows = [(line_number, cells) for line_number, cells in all_rows if get_row_width(cells)]
    width = max(get_row_width(cells) for _, cells in rows)
    for line_number, cells in rows:
        if len(cells) < width:
            raise InputError(f"line {line_number} of {path.name} has {len(cells)} cells, but others have {width}.")
    return build_table([f"column {index + 1}" for index in range(width)], rows, delimiter, path)


def _read_head(path: Path) -> tuple[list[str], Iterator[str]]:
    """Returns the first lines of `path`, and an iterator over the others."""
    lines = read_lines(path)
    # The header may be the last line of the first sample, and the delimiter is detected from the lines below it.
    head = take_sample(lines, _CELL_CONTENT.search) + take_sample(lines, _CELL_CONTENT.search)
    if not any(map(_CELL_CONTENT.search, head)):
        raise InputError(f"{path.name} is empty.")
    return head, lines


def _parse_rows(lines: Iterable[str], first_line_number: int, delimiter: str, path: Path) -> Iterator[Row]:
    # Without `strict`, an unclosed quote would consume all later rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = first_line_number
    try:
        for cells in reader:
            yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {line_number} of {path.name} has an unexpected or unclosed quote ({error}).") from error
