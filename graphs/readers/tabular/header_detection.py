"""Finds the header among the rows of a CSV file or a spreadsheet, and builds tables from the rows below it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.shared.file_io import make_line_locator, split_into_chunks

SAMPLE_ROW_COUNT = 50
_ESTIMATED_CELL_CHARACTERS = 16

type Row = tuple[int, list[str]]
"""The number of the line on which the row starts, and its cells."""
type TableWithNotes = tuple[Table, tuple[str, ...]]
"""A table, and messages for the user about how it was parsed."""


def find_header_by_names(rows: Iterable[Iterable[str]], expected_names: Collection[str]) -> int | None:
    """Returns the index of the row, among the first of `rows`, that has the most `expected_names`, if any has one."""
    expected_keys = set(map(normalize_name, expected_names)) - {""}
    best_index = None
    best_score = (0, False)
    for index, row in enumerate(islice(rows, SAMPLE_ROW_COUNT)):
        keys = set(map(normalize_name, row)) - {""}
        match_count = len(keys & expected_keys)
        score = (match_count, len(keys) > 1)
        if match_count and score > best_score:
            best_index = index
            best_score = score
    return best_index


def build_table_chunks(
    rows: Iterator[Row],
    path: Path,
    *,
    starts_at_header: bool,
    has_title: bool,
    delimiter: str = "",
    is_free_text: bool = False,
) -> Iterator[TableWithNotes]:
    """Yields the rows below the header as one or more tables.

    Args:
        rows: The parsed rows of the file.
        path: Names the file in messages.
        starts_at_header: Whether the first row is the header. Otherwise the header is found by its width.
        has_title: Whether the caller skipped non-empty rows above `rows`.
        delimiter: The delimiter of the file. It is empty for a spreadsheet.
        is_free_text: Whether a cell may start like a comment or equal the header.
    """
    sample = take_sample(rows, lambda row: get_row_width(row[1]))
    header_index = 0 if starts_at_header else _find_header_by_width(sample)
    header_line, header = sample[header_index]
    names = [name.strip() for name in header]
    header_width = get_row_width(names)
    notes: tuple[str, ...] = ()
    if has_title or any(get_row_width(cells) for _, cells in sample[:header_index]):
        unit = "line" if delimiter else "row"
        notes += (f"header: {unit} {header_line} of {path.name}; what is above it is ignored",)

    # Short rows are reported once. In a spreadsheet they are normal.
    should_report_short_rows = bool(delimiter)
    data_rows = _filter_data_rows(chain(sample[header_index + 1 :], rows), header, is_free_text)
    for chunk in split_into_chunks(data_rows, lambda row: len(row[1]) * _ESTIMATED_CELL_CHARACTERS):
        short_line = next((line_number for line_number, cells in chunk if 0 < len(cells) < header_width), None)
        if short_line and should_report_short_rows:
            should_report_short_rows = False
            notes += (f"short rows: from line {short_line} of {path.name}; absent cells are missing",)
        yield build_table(names, chunk, delimiter, path), notes


def take_sample[Item](items: Iterator[Item], has_content: Callable[[Item], object]) -> list[Item]:
    """Consumes and returns the first `items`, until `SAMPLE_ROW_COUNT` of them satisfy `has_content`."""
    sample = []
    content_count = 0
    for item in items:
        sample.append(item)
        content_count += bool(has_content(item))
        if content_count == SAMPLE_ROW_COUNT:
            break
    return sample


def get_row_width(cells: Sequence[str]) -> int:
    """Returns the number of `cells`, without trailing empty ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def build_table(names: list[str], rows: Sequence[Row], delimiter: str, path: Path) -> Table:
    """Returns `rows` as a table, without the columns that have neither a name nor a value.

    Args:
        names: The column names.
        rows: The data rows. Short rows are padded in place.
        delimiter: The delimiter of the file. It is empty for a spreadsheet.
        path: Names the file in messages.

    Raises:
        InputError: A row has more values than there are `names`.
    """
    for line_number, cells in rows:
        if len(cells) == len(names):
            continue
        width = get_row_width(cells)
        if width > len(names) and delimiter:
            raise InputError(
                f"line {line_number} of {path.name} has {width} cells for {len(names)} columns. "
                f"A value with {delimiter!r} in it, such as a name or a decimal comma, needs quotes."
            )
        if width > len(names):
            raise InputError(f"row {line_number} of {path.name} has a value to the right of the header's last column.")
        cells[:] = (cells + [""] * len(names))[: len(names)]
    columns = list(zip(*(cells for _, cells in rows), strict=True)) or [()] * len(names)
    retained_indices = [index for index, name in enumerate(names) if name or any(columns[index])]
    return Table(
        [names[index] for index in retained_indices],
        [columns[index] for index in retained_indices],
        len(rows),
        make_line_locator((line_number for line_number, _ in rows), path, "line" if delimiter else "row"),
        decimal_comma=delimiter == ";",
    )


def _find_header_by_width(rows: Sequence[Row]) -> int:
    """Returns the index of the first of `rows` with over half the most common number of values. A title has fewer."""
    value_counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    # A tie goes to the count that occurs last.
    most_common_count = Counter(count for count in reversed(value_counts) if count).most_common(1)[0][0]
    return next(index for index, count in enumerate(value_counts) if 2 * count > most_common_count)


def _filter_data_rows(rows: Iterable[Row], header: list[str], is_free_text: bool) -> Iterator[Row]:
    """Yields `rows` without empty rows, comments, and the copies of `header` that concatenating files leaves."""
    pending_rows: list[Row] = []
    for row in rows:
        cells = row[1]
        if cells == header and not (is_free_text and len(header) == 1):
            continue
        may_be_comment = len(cells) != len(header) or (get_row_width(cells) == 1 and not is_free_text)
        is_comment = may_be_comment and bool(cells) and cells[0].startswith("# ")
        if get_row_width(cells) and not is_comment:
            yield from pending_rows
            yield row
            pending_rows = []
        elif len(header) == 1:
            # In a table of one column, an empty line between other rows is an empty cell.
            pending_rows.append(row)
