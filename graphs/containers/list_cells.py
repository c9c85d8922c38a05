"""Parsing of text cells that hold lists, such as `[0, 1, 0]` or `0.5, 1.5`, into the lists that JSON would give."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from shardgraph.graphs.containers.column import MISSING_MARKERS, is_number

_SAMPLE_CELL_COUNT = 100
_MAX_DEPTH = 4
_KEYWORDS = {"true", "false", "none"}
# A column of only these holds two flags, although each is also a number with a decimal comma.
_BINARY_VECTORS = ("0,0", "0,1", "1,0", "1,1")
# The `repr` of a NumPy or PyTorch array, and of a NumPy scalar.
_ARRAY_PATTERN = re.compile(r"(?:array|tensor)\((\[.*\])(?:,\s*dtype=[\w.]+)?\)", re.DOTALL)
_SCALAR_PATTERN = re.compile(r"np\.\w{1,16}\(([^()]*)\)")
# Spreadsheets write -1.5 as (1.5). A tuple of one element has a comma.
_PARENTHESIZED_VALUE_PATTERN = re.compile(r"\(\s*[^][(){},;\s]+\s*\)")
_TOKEN_PATTERN = re.compile(r"""[][(){}]|'[^']*'|"[^"]*"|[^][(){},;\s]+""")
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}


def has_text_lists(cells: Sequence[Any], *, requires_brackets: bool = False) -> bool:
    """Returns whether at least half of the first non-missing `cells` are lists that are written as text.

    Args:
        cells: The cells of one column.
        requires_brackets: Whether to exclude lists that are only separated numbers, such as `1 2 3`.
    """
    sample = list(islice((cell for cell in cells if not _is_missing(cell)), _SAMPLE_CELL_COUNT))
    texts = [cell.strip() for cell in sample if isinstance(cell, str)]
    list_count = sum(_is_bracketed_list(text) or (not requires_brackets and _is_bare_list(text)) for text in texts)
    if sample and not requires_brackets and _are_binary_vectors(cells):
        return True
    return 2 * list_count >= len(sample) > 0


def parse_list_cells(cells: Sequence[Any]) -> list[Any]:
    """Returns `cells` with each text as a list of texts, which may be nested, and each missing cell as None."""
    return [None if _is_missing(cell) else _parse_list(cell) if isinstance(cell, str) else cell for cell in cells]


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip() in MISSING_MARKERS)


def _are_binary_vectors(cells: Sequence[Any]) -> bool:
    # Unless both one-hot vectors occur, the cells are more likely numbers, such as 0.0 and 1.0.
    is_binary = all(cell in _BINARY_VECTORS or _is_missing(cell) for cell in cells)
    return is_binary and "0,1" in cells and "1,0" in cells


def _is_literal(token: str) -> bool:
    return is_number(token.lstrip("<>=")) or token in MISSING_MARKERS or token.casefold() in _KEYWORDS


def _is_bracketed_list(text: str) -> bool:
    """Returns whether `text` is a list of literals in brackets, unlike the SMILES `[Na+]` or the bin `(0, 5]`."""
    tokens = _tokenize_list(text)
    return _nest_tokens(tokens) is not None and all(token[0] in "[](){}'\"" or _is_literal(token) for token in tokens)


def _is_bare_list(text: str) -> bool:
    """Returns whether `text` is several separated numbers. `1,5` and `1 234` are one number each."""
    if is_number(text):
        return False
    tokens = _split_bare_list(text)
    return all(map(_is_literal, tokens)) and sum(map(is_number, tokens)) > 1


def _parse_list(cell: str) -> list[Any]:
    text = cell.strip()
    values = _nest_tokens(_tokenize_list(text))
    return _split_bare_list(text) if values is None else values


def _split_bare_list(text: str) -> list[str]:
    if ";" in text or "|" in text:  # The commas are then decimal marks.
        return [token.strip() for token in re.split(r"[;|]", text)]
    return [token for piece in text.split(",") for token in piece.split() or [""]]


def _tokenize_list(text: str) -> list[str]:
    """Returns the brackets and the elements of `text`, or no tokens unless it starts with a bracket."""
    if _PARENTHESIZED_VALUE_PATTERN.fullmatch(text):
        return []
    if array_match := _ARRAY_PATTERN.fullmatch(text):
        text = array_match[1]
    return _TOKEN_PATTERN.findall(_SCALAR_PATTERN.sub(r"\1", text)) if text[:1] in _CLOSING_BRACKETS else []


def _nest_tokens(tokens: Sequence[str]) -> list[Any] | None:
    """Returns the list that `tokens` spell, or None if they are not exactly one list with matching brackets."""
    root: list[Any] = []
    stack = [("", root)]
    for token in tokens:
        closing_bracket, values = stack[-1]
        if token in _CLOSING_BRACKETS:
            if len(stack) > _MAX_DEPTH:
                return None
            values.append([])
            stack.append((_CLOSING_BRACKETS[token], values[-1]))
        elif token == closing_bracket:
            stack.pop()
        elif token in _CLOSING_BRACKETS.values():
            return None
        else:
            values.append(None if token == "None" else token.strip("'\""))
    return root[0] if len(stack) == len(root) == 1 else None
