"""Reads the ids in tables of nodes, edges and graphs, and finds the rows that are neither."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain

import numpy as np
from jaxtyping import Int

from shardgraph.common.errors import quote_text
from shardgraph.graphs.containers.column import MISSING_MARKERS, Column, is_number
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.table import Table, normalize_name

NUMERIC_ID = re.compile(r"[-+]?\d+(?:\.\d*|,00?)?(?:[eE][-+]?\d{1,2})?", re.ASCII)
_SUMMARY_LABEL = re.compile(r"(?:(?:grand|sub)[ -]?)?(?:totals?|sum|average|mean|count)(?:[ :(].*)?", re.IGNORECASE)
_MAX_TEXT_ROW_COUNT = 5
_MAX_MISSPELLING_COUNT = 2


def normalize_ids(columns: Sequence[Column], options: ReadOptions) -> list[Column]:
    """Returns `columns`, which refer to the same items, in Unicode's NFC, and with 7.0 as 7 if all are integers.

    Raises:
        InputError: Some ids are not integers, and one integer is written in both ways.
    """
    if options.version < 2:
        return list(columns)
    ids = set(chain.from_iterable(column.cells for column in columns))
    if composed_ids := {text: unicodedata.normalize("NFC", text) for text in ids if not text.isascii()}:
        columns = [replace(column, cells=[composed_ids.get(cell, cell) for cell in column.cells]) for column in columns]
    other_ids = {text for text in ids if text and not text.removeprefix("-").isdecimal()}
    numbers = {text: Decimal(text.replace(",", ".")) for text in other_ids if NUMERIC_ID.fullmatch(text)}
    integers = {text: str(int(value)) for text, value in numbers.items() if len(text) < 64 and value == int(value)}
    if not integers:
        return list(columns)
    if len(integers) == len(other_ids):
        return [replace(column, cells=[integers.get(cell, cell) for cell in column.cells]) for column in columns]
    for column in columns:
        # An id such as 1E3 among text ids is not a number.
        if duplicates := {text for text in integers.keys() & column.cells if "." in text and integers[text] in ids}:
            raise column.make_cell_error(duplicates, "also occurs as an integer. Write each id in one way.")
    return list(columns)


def check_id_spellings(columns: Sequence[Column], options: ReadOptions) -> None:
    """Raises `InputError` if an id in `columns` is probably a misspelling, such as one "anna" among several "Anna".

    Many such ids show that letter case and punctuation are significant, so they are accepted.
    """
    if options.version < 2:
        return
    id_counts = Counter(chain.from_iterable(column.cells for column in columns))
    most_common_by_key: dict[str, str] = {}
    variants = {}
    for text, count in id_counts.most_common():
        key = unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
        most_common = most_common_by_key.setdefault(key, text)
        if most_common != text and len(key) > 2:
            variants[text] = most_common if count == 1 < id_counts[most_common] else None
    if len(variants) > _MAX_MISSPELLING_COUNT or not all(variants.values()):
        return
    for text, most_common_id in variants.items():
        raise next(column for column in columns if text in column.cells).make_cell_error(
            {text},
            f"occurs once, and resembles the id {quote_text(str(most_common_id))}. Spell them alike or, if they are "
            "two nodes, list both in a nodes.csv beside an edges.csv.",
        )


def drop_summary_rows(
    table: Table, id_indices: Sequence[int], options: ReadOptions, known_ids: Collection[str] = ()
) -> tuple[Table, tuple[str, ...]]:
    """Returns `table` without trailing rows such as "Total", and a note for each.

    Args:
        table: A table of nodes, edges or graphs.
        id_indices: The indices of its id columns.
        options: Supplies the version.
        known_ids: Ids that another table refers to, whose rows are therefore data.

    Raises:
        InputError: A row could be either data or a title, a unit or a total.
    """
    if options.version < 2:
        return table, ()
    columns = [table.get_column(index) for index in id_indices]
    id_counts = Counter(chain.from_iterable(map(set, zip(*(column.cells for column in columns), strict=True))))
    text_ids = {text for text in id_counts if text and not NUMERIC_ID.fullmatch(text)}
    unique_text_ids = {
        text for text in text_ids if (id_counts[text] == 1 or text in MISSING_MARKERS) and text not in known_ids
    }
    has_numeric_ids = all(map(_SUMMARY_LABEL.fullmatch, text_ids))

    notes: tuple[str, ...] = ()
    row_count = table.row_count
    while row_count > 1 and (label := _find_summary_label(table, row_count - 1)):
        row = row_count - 1
        ids = [column.cells[row] for column in columns]
        if "" not in ids and label in unique_text_ids and not has_numeric_ids:
            raise columns[ids.index(label)].make_row_error(
                row, "could be an id or a summary. Delete the row, or move it up if it is data."
            )
        if not ("" in ids or label in unique_text_ids or all(_is_column_sum(column, row) for column in columns)):
            break
        notes += (f"summary row: {table.format_location(row)} ({quote_text(label)}) is ignored",)
        row_count = row
    for row in _find_unusual_rows(columns, row_count, text_ids, unique_text_ids):
        column = next(column for column in columns if column.cells[row] in text_ids)
        # An isolated node with a label that other nodes have is data.
        has_common_value = any(cells[row] and cells.count(cells[row]) > 1 for cells in table.cells)
        if len(columns) > 1 or _SUMMARY_LABEL.fullmatch(column.cells[row]) or not has_common_value:
            raise column.make_row_error(
                row,
                "is text, but the other ids are numbers. Delete the line if it is a title, a unit or a total. "
                "If it is data, give it a numeric id.",
            )
    return table.take(range(row_count)) if notes else table, notes


def number_by_first_occurrence(column: Column) -> tuple[list[str], Int[np.ndarray, " rows"]]:
    """Returns the distinct graph ids of `column`, and the index into them of each row."""
    if "" in column.cells:
        raise column.make_cell_error({""}, "is empty, but every row needs the id of its graph.")
    index_by_id: dict[str, int] = {}
    indices = [index_by_id.setdefault(cell, len(index_by_id)) for cell in column.cells]
    return list(index_by_id), np.array(indices, np.int64)


def drop_columns(table: Table, indices: Collection[int | None]) -> Table:
    """Returns `table` without the columns at `indices`."""
    return table.select_columns(
        {normalize_name(name) for index, name in enumerate(table.names) if index not in indices}
    )


def _find_summary_label(table: Table, row: int) -> str | None:
    """Returns the text of `row`, if that is a word such as "Total" and all its other cells are numbers or empty."""
    cells = [cells[row].strip() for cells in table.cells if isinstance(cells[row], str)]
    texts = [cell for cell in cells if cell.strip("-") and not is_number(cell)]
    return texts[0] if len(texts) == 1 and _SUMMARY_LABEL.fullmatch(texts[0]) else None


def _is_column_sum(column: Column, row: int) -> bool:
    cells = column.cells[: row + 1]
    if row < 4 or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    return sum(map(int, cells[:row])) == int(cells[row])


def _find_unusual_rows(
    columns: Sequence[Column], row_count: int, text_ids: set[str], unique_text_ids: set[str]
) -> Iterator[int]:
    """Yields the rows, below `row_count`, that resemble a title or a total in a table whose other ids are numbers."""
    if not text_ids:
        return
    rows = sorted({row for column in columns for row in range(row_count) if column.cells[row] in text_ids})
    if len(rows) > min(_MAX_TEXT_ROW_COUNT, row_count // 3):
        return
    for row in rows:
        if unique_text_ids.issuperset(column.cells[row] for column in columns if column.cells[row] in text_ids):
            yield row
