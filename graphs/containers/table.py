"""Named columns as a reader parsed them, before any is selected as a target or a feature."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.column import Column, convert_to_text


def normalize_name(name: str) -> str:
    """Returns the column name `name` case-folded, with each run of whitespace or underscores as one underscore."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def make_component_names(name: str, width: int) -> list[str]:
    """Returns the column names of a field `name` with `width` values per row: `name` itself, or `name_0`, ..."""
    return [name] if width == 1 else [f"{name}_{index}" for index in range(width)]


@dataclass(frozen=True)
class Table:
    """A column-major table whose cells are strings or JSON values."""

    names: Sequence[str]
    """The column names, which may repeat, as they may in a file."""
    cells: Sequence[Sequence[Any]]
    """The cells, indexed by column and then by row."""
    row_count: int
    """The number of rows."""
    format_location: Callable[[int], str]
    """Maps a row index to its location in the source, such as "line 12 of my.csv"."""
    decimal_comma: bool = False
    """Whether the file's dialect uses a decimal comma."""

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]], format_location: Callable[[int], str]) -> "Table":
        """Builds a table from one dict per row.

        Args:
            rows: The cells of each row by column name. An absent key gives the cell None.
            format_location: Maps a row index to its location in the source.
        """
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        return cls(names, [[row.get(name) for row in rows] for name in names], len(rows), format_location)

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, Sequence[Any]], row_count: int, format_location: Callable[[int], str]
    ) -> "Table":
        """Builds a table from one sequence per column.

        Args:
            columns: The cells of each column by name. It may be empty.
            row_count: The length of every column.
            format_location: Maps a row index to its location in the source.
        """
        return cls(list(columns), list(columns.values()), row_count, format_location)

    @classmethod
    def concatenate(cls, tables: Sequence["Table"]) -> "Table":
        """Joins the rows of `tables`, matching columns by normalized name. Cells of absent columns are None."""
        starts = [0, *accumulate(table.row_count for table in tables)]
        row_count = starts[-1]
        # A column's key is its normalized name and the number of previous columns with that name in its table.
        names: dict[tuple[str, int], str] = {}
        cells: dict[tuple[str, int], list[Any]] = {}
        for table, start in zip(tables, starts, strict=False):
            normalized_names = [normalize_name(name) for name in table.names]
            for index, (name, column_cells) in enumerate(zip(table.names, table.cells, strict=True)):
                key = (normalized_names[index], normalized_names[:index].count(normalized_names[index]))
                if key not in names:
                    names[key] = name
                    cells[key] = [None] * row_count
                cells[key][start : start + table.row_count] = column_cells

        # The closure must not reference `tables`, which would keep their cells alive.
        location_formatters = [table.format_location for table in tables]

        def format_row_location(row: int) -> str:
            table_index = bisect_right(starts, row) - 1
            return location_formatters[table_index](row - starts[table_index])

        decimal_comma = all(table.decimal_comma for table in tables)
        return cls(list(names.values()), list(cells.values()), row_count, format_row_location, decimal_comma)

    def take(self, rows: Sequence[int] | np.ndarray) -> "Table":
        """Returns the rows with the indices `rows`, which retain their locations in the source."""
        format_source_location = self.format_location
        cells = [[column_cells[row] for row in rows] for column_cells in self.cells]
        return Table(self.names, cells, len(rows), lambda row: format_source_location(rows[row]), self.decimal_comma)

    def select_columns(self, normalized_names: Collection[str]) -> "Table":
        """Returns the columns in `normalized_names`. Strings are interned, because the result is long-lived."""
        indices = [index for index, name in enumerate(self.names) if normalize_name(name) in normalized_names]
        return replace(
            self,
            names=[self.names[index] for index in indices],
            cells=[_intern_strings(self.cells[index]) for index in indices],
        )

    def find_column(self, name: str) -> int | None:
        """Returns the index of the column `name`, or None. An exact match takes precedence over a normalized one."""
        matches = [index for index, candidate in enumerate(self.names) if candidate == name]
        if not matches:
            matches = [
                index for index, candidate in enumerate(self.names) if normalize_name(candidate) == normalize_name(name)
            ]
        if any(self.cells[index] != self.cells[matches[0]] for index in matches[1:]):
            conflicting_names = format_names(self.names[index] for index in matches)
            raise InputError(f"Several columns could be {quote_text(name)}: {conflicting_names}. Rename all but one.")
        return matches[0] if matches else None

    def find_first_column(self, names: Iterable[str]) -> int | None:
        """Returns the column index of the first of `names` that exists, or None."""
        return next((index for name in names if (index := self.find_column(name)) is not None), None)

    def get_column(self, index: int, name: str | None = None) -> Column:
        """Returns the column `index` as text, optionally renamed to `name`."""
        return self._make_column(name or self.names[index], self.cells[index])

    def expand_column(self, index: int, name: str) -> list[Column]:
        """Returns the field `index` as columns named after `name`: one, or one per element if its cells are lists."""
        if not any(isinstance(cell, list) for cell in self.cells[index]):
            return [self.get_column(index, name)]
        rows = [_flatten_cell(cell) for cell in self.cells[index]]
        reference_row = next((row for row, values in enumerate(rows) if values), 0)
        width = len(rows[reference_row]) or 1
        for row, values in enumerate(rows):
            if values and len(values) != width:
                raise InputError(
                    f"{self.format_location(row)}: {quote_text(name)} has {len(values)} values, "
                    f"but it has {width} at {self.format_location(reference_row)}."
                )
        columns = zip(*(values or [None] * width for values in rows), strict=True)
        return list(map(self._make_column, make_component_names(name, width), columns))

    def _make_column(self, name: str, cells: Sequence[Any]) -> Column:
        try:
            texts = list(map(str.strip, cells))
        except TypeError:
            texts = [convert_to_text(cell).strip() for cell in cells]
        return Column(name, texts, self.format_location, self.decimal_comma)


def _intern_strings(cells: Sequence[Any]) -> list[Any]:
    interned: dict[str, str] = {}
    return [interned.setdefault(cell, cell) if isinstance(cell, str) else cell for cell in cells]


def _flatten_cell(cell: Any) -> list[Any]:
    values = [] if cell is None else [cell]
    while any(isinstance(value, list) for value in values):
        values = [element for value in values for element in (value if isinstance(value, list) else [value])]
    return values
