"""A column of text cells, and the parsing of its cells as numbers or categories."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, quote_text

FLOAT32_MAX = float(np.finfo(np.float32).max)

MISSING_MARKERS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
# In a categorical column these are valid values: "Na" is sodium, "none" a severity and "-" a test result.
_NUMERIC_MISSING_MARKERS = {marker.casefold() for marker in MISSING_MARKERS} | {"none", "-", "–", "—", "?", "."}

_THOUSANDS_SEPARATORS_BY_DECIMAL_MARK = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}


def _compile_number_pattern(decimal_mark: str, thousands_separators: str) -> re.Pattern[str]:
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{thousands_separators}]\d{{3}})+"
    mantissa = rf"(?:{grouped_digits}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return re.compile(rf"[-+−]?(?:(?:{mantissa})(?:e[-+]?\d+)?|inf|infinity)", re.IGNORECASE | re.ASCII)


_NUMBER_PATTERNS = {
    decimal_mark: _compile_number_pattern(decimal_mark, separators)
    for decimal_mark, separators in _THOUSANDS_SEPARATORS_BY_DECIMAL_MARK.items()
}
_FLOAT_LITERAL_TRANSLATIONS = {
    decimal_mark: str.maketrans(decimal_mark + "−", ".-", separators)
    for decimal_mark, separators in _THOUSANDS_SEPARATORS_BY_DECIMAL_MARK.items()
}


def _parse_numbers(cells: set[str], decimal_mark: str) -> dict[str, float]:
    """Returns the value of each of `cells` that is a number when it is read with `decimal_mark`."""
    pattern = _NUMBER_PATTERNS[decimal_mark]
    translation = _FLOAT_LITERAL_TRANSLATIONS[decimal_mark]
    return {cell: float(cell.translate(translation)) for cell in cells if pattern.fullmatch(cell)}


def _is_numeric_missing_marker(cell: str) -> bool:
    return cell.casefold() in _NUMERIC_MISSING_MARKERS


def is_number(text: str) -> bool:
    """Returns whether `text` is a number, with either a decimal point or a decimal comma."""
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def convert_to_text(cell: object) -> str:
    """Returns `cell`, a value from a file or from Python, as it would be written in a CSV file."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return "true" if cell else "false"
    return "" if cell is None else str(cell)


@dataclass(frozen=True)
class Column:
    """A named column of text cells."""

    name: str
    cells: Sequence[str]
    """The text of each row, without leading or trailing whitespace."""
    format_location: Callable[[int], str]
    """Maps a row index to its location in the source, for messages."""
    decimal_comma: bool = False
    """Whether the file's dialect uses a decimal comma, so that 1,234 means 1.234."""
    missing_markers: frozenset[str] = MISSING_MARKERS
    """The cells that are missing even among text."""

    @cached_property
    def is_numeric(self) -> bool:
        """Whether at least half of the non-missing cells are numbers. The rest are then errors, not categories."""
        if self._float_literal_values is not None:
            return True
        numeric_cells = set(filter(is_number, self._distinct_cells))
        text_cells = {cell for cell in self._distinct_cells - numeric_cells if not _is_numeric_missing_marker(cell)}
        if not text_cells:
            return True
        return sum(cell in numeric_cells for cell in self.cells) >= sum(cell in text_cells for cell in self.cells)

    @property
    def has_values(self) -> bool:
        """Whether any cell is not missing."""
        if self._float_literal_values is None:
            return any(self.categories)
        return not np.isnan(self._float_literal_values).all()

    @cached_property
    def has_decimal_marks(self) -> bool:
        """Whether any cell has a point or a comma between two digits."""
        return any(re.search(r"\d[.,]\d", cell) for cell in self._distinct_cells)

    @cached_property
    def numbers(self) -> Float[np.ndarray, " rows"]:
        """The cells as float64, with NaN where missing. Raises `InputError` for any other non-finite cell."""
        if self._float_literal_values is not None:
            return self._float_literal_values
        values = dict(self._values_by_cell)
        for cell in self._distinct_cells - values.keys():
            if _is_numeric_missing_marker(cell):
                values[cell] = np.nan
        if text_cells := self._distinct_cells - values.keys():
            raise self.make_cell_error(text_cells, "is not a number. Correct it, or leave the cell empty.")
        if overflowing_cells := {cell for cell, value in values.items() if abs(value) > FLOAT32_MAX}:
            raise self.make_cell_error(
                overflowing_cells, "is infinite or too large for float32. Correct it, or leave the cell empty."
            )
        values |= dict.fromkeys(MISSING_MARKERS, np.nan)
        return np.fromiter(map(values.__getitem__, self.cells), np.float64, len(self.cells))

    @cached_property
    def categories(self) -> list[str]:
        """The category name of each row: "" where missing, and the same name for 1, 1.0 and 1,0."""
        # Adding zero turns -0.0 into 0.0.
        names = {cell: f"{value + 0.0:.15g}" for cell, value in self._values_by_cell.items()}
        names |= dict.fromkeys(self.missing_markers, "")
        if self._values_by_cell and self.is_numeric:
            names |= {cell: "" for cell in self._distinct_cells if _is_numeric_missing_marker(cell)}
        names |= {cell: unicodedata.normalize("NFKC", cell) for cell in self._distinct_cells - names.keys()}
        return [names[cell] for cell in self.cells]

    def clear_invalid_numbers(self) -> tuple["Column", dict[int, str]]:
        """Returns a copy in which cells that are not finite numbers are empty, and an error message by row index."""
        if self._float_literal_values is not None:
            return self, {}
        invalid_cells = {
            cell
            for cell in self._distinct_cells
            if not _is_numeric_missing_marker(cell) and abs(self._values_by_cell.get(cell, np.inf)) > FLOAT32_MAX
        }
        errors = {
            row: f"{quote_text(cell)} in {quote_text(self.name)} is not a finite number"
            for row, cell in enumerate(self.cells)
            if cell in invalid_cells
        }
        return replace(self, cells=["" if cell in invalid_cells else cell for cell in self.cells]), errors

    def clear_rows(self, row_mask: Iterable[bool]) -> "Column":
        """Returns a copy in which the cells for which `row_mask` is True are empty."""
        return replace(self, cells=["" if masked else cell for cell, masked in zip(self.cells, row_mask, strict=True)])

    def make_cell_error(self, invalid_cells: set[str], message: str) -> InputError:
        """Returns an error with `message` for the first row that holds one of `invalid_cells`."""
        return self.make_row_error(next(row for row, cell in enumerate(self.cells) if cell in invalid_cells), message)

    def make_row_error(self, row: int, message: str) -> InputError:
        """Returns an error that gives the location and the cell of `row`, followed by `message`."""
        return InputError(
            f"{self.format_location(row)}: {quote_text(self.cells[row])} in {quote_text(self.name)} {message}"
        )

    @cached_property
    def _float_literal_values(self) -> Float[np.ndarray, " rows"] | None:
        """The values if every cell is empty or a float literal: a fast path that builds no table of distinct cells."""
        cells = self.cells
        if any(cell.strip("0123456789.+-eE") for cell in cells):
            return None
        try:
            values = np.fromiter((float(cell or "nan") for cell in cells), np.float64, len(cells))
        except ValueError:
            return None
        return None if (np.abs(values) > FLOAT32_MAX).any() else values

    @cached_property
    def _distinct_cells(self) -> set[str]:
        """The distinct cells that are not missing."""
        return set(self.cells) - self.missing_markers

    @cached_property
    def _values_by_cell(self) -> dict[str, float]:
        """The value of each distinct numeric cell. The unambiguous cells decide what 1,234 or 1.234 means."""
        point_values = _parse_numbers(self._distinct_cells, decimal_mark=".")
        if not any("," in cell for cell in self._distinct_cells):
            return point_values
        comma_values = _parse_numbers(self._distinct_cells, decimal_mark=",")
        point_only_cells = point_values.keys() - comma_values.keys()
        comma_only_cells = comma_values.keys() - point_values.keys()
        commas_are_decimal = not point_only_cells and (comma_only_cells or self.decimal_comma)
        ambiguous_cells = {
            cell
            for cell in point_values.keys() & comma_values.keys()
            if ("," in cell and not commas_are_decimal) or ("." in cell and comma_only_cells)
        }
        if ambiguous_cells:
            raise self.make_cell_error(
                ambiguous_cells,
                "could have a decimal mark or a thousands separator. "
                "Save the column with decimal points and no thousands separators.",
            )
        return comma_values | {
            cell: value for cell, value in point_values.items() if "," not in cell or cell in point_only_cells
        }
