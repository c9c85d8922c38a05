"""The rules by which text is categorical, which labels and features share."""

import re

from shardgraph.graphs.containers.column import Column, is_number

LOW_CARDINALITY = 20
"""A column with at most this many distinct values may hold categories, however rarely they repeat."""

_LETTERS_PATTERN = re.compile(r"[^\W\d_]+")
# Letters whose case has a meaning: at most two (Co, CO), SMILES (ccc, CCC), or element symbols in mixed case (CoO).
_CASE_SENSITIVE_PATTERN = re.compile(r"..?|[bcnopsBCNOPS]+|(?=.*[a-z])(?:[A-Z][a-z]?)+")
_QUANTITY_PATTERN = re.compile(
    r"[<>≤≥~=]{0,2} ?(?P<currency>[$€£¥] ?)?[-+−]?(?P<number>\.?\d[\d.,]*+(?:[eE][-+]?\d++)?)"
    r"(?P<unit>\s?(?!(?:st|nd|rd|th)\b)(?:[^\W\d_]|[%‰°℃℉$€£¥/]).*)?"
)


def make_category_key(name: str) -> str:
    """Returns the same key for all spellings of the category `name`. It case-folds words, but not formulas."""

    def fold_word(match: re.Match[str]) -> str:
        return match[0] if _CASE_SENSITIVE_PATTERN.fullmatch(match[0]) else match[0].casefold()

    return _LETTERS_PATTERN.sub(fold_word, name.removesuffix(".") or name)


def has_too_many_categories(category_count: int, value_count: int) -> bool:
    """Returns whether `value_count` values with `category_count` distinct ones repeat too rarely to be categories."""
    return category_count > max(LOW_CARDINALITY, value_count / 2)


def find_cells_with_units(column: Column) -> set[str]:
    """Returns the cells of `column` that are a number with a unit, such as `5 mg`, if most cells are quantities.

    Two codes such as `2D` and `3D`, ordinals such as `1st`, and ranges such as `18-25` are not quantities.
    """
    matches = {cell: match for cell in set(column.cells) if (match := _QUANTITY_PATTERN.fullmatch(cell))}
    cells = {cell for cell, match in matches.items() if (match["unit"] or match["currency"]) and not is_number(cell)}
    is_code = len({match["number"] for match in matches.values()}) <= 2 and all(cell.isalnum() for cell in cells)
    quantity_count = sum(cell in matches for cell in column.cells)
    return cells if not is_code and 2 * quantity_count > sum(map(bool, column.categories)) else set()
