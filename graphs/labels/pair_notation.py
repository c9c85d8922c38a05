"""The notations of the pairs of a sequence: a list of pairs of positions, and dot-bracket."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from jaxtyping import Int

from shardgraph.common.errors import RecordError, quote_text
from shardgraph.graphs.containers.list_cells import parse_list_cells

OPENING_BRACKETS = "([{<" + ascii_uppercase
CLOSING_BRACKETS = ")]}>" + ascii_lowercase
_UNPAIRED_CHARACTERS = ".,:_-~"
_EMPTY_LISTS = ("[]", "()", "{}")
_POSITION = re.compile(r"-?\d{1,9}(?:\.0*)?", re.ASCII)
_DASHED_PAIR = re.compile(r"(\d{1,9})[-:](\d{1,9})", re.ASCII)

type Pairs = Int[np.ndarray, "pairs 2"]
"""Zero-based node indices within one sequence."""


def parse_pairs(cell: Any, length: int, first_position: int) -> Pairs:
    """Returns the pairs in `cell`, which may repeat.

    Args:
        cell: A list of pairs, the text of one, or a dot-bracket string.
        length: The number of letters of the sequence.
        first_position: The number of the first letter in a list of pairs.

    Raises:
        RecordError: `cell` is invalid. The message continues a sentence whose subject is the column.
    """
    items = parse_pair_list(cell)
    if items is None:
        return _parse_dot_bracket(str(cell).strip(), length)
    last_position = first_position + length - 1
    pairs = []
    for item in items:
        if not is_position_pair(item):
            raise RecordError(f"has the entry {quote_text(str(item))}, but needs pairs of integers: [[1, 9], [2, 8]]")
        pair = [int(float(position)) for position in item]
        if min(pair) < first_position or max(pair) > last_position:
            hint = ". If the positions start at 0, set data.first_position=0" if min(pair) == 0 < first_position else ""
            raise RecordError(
                f"has the pair {pair}, which is out of range: the sequence has the positions {first_position} to "
                f"{last_position}{hint}"
            )
        if pair[0] == pair[1]:
            raise RecordError(f"has the pair {pair}, but a position cannot be its own partner")
        pairs.append(pair)
    return np.array(pairs, np.int64).reshape(len(pairs), 2) - first_position


def parse_pair_list(cell: Any) -> list[Any] | None:
    """Returns the entries of `cell` if it is a list, such as `[(1, 9), (2, 8)]` or `1-9 2-8`, and otherwise None."""
    if isinstance(cell, list):
        return cell
    text = str(cell).strip()
    if "".join(text.split()) in _EMPTY_LISTS:
        return []
    if not re.search(r"\d", text):
        return None
    if text[0] not in "[({at":  # The letters start array(...) and tensor(...).
        tokens = re.split(r"[\s,;]+", text.rstrip(",;"))
        return [list(match.groups()) if (match := _DASHED_PAIR.fullmatch(token)) else token for token in tokens]
    return parse_list_cells([text])[0]


def is_position_pair(item: Any) -> bool:
    """Returns whether `item` is a list of two integers, which may be text."""
    return isinstance(item, list) and len(item) == 2 and all(_POSITION.fullmatch(str(value)) for value in item)


def _parse_dot_bracket(text: str, length: int) -> Pairs:
    if len(text) != length:
        raise RecordError(f"has {len(text):,} characters of dot-bracket notation, but the sequence has {length:,}")
    stacks: list[list[int]] = [[] for _ in OPENING_BRACKETS]
    pairs = []
    for index, character in enumerate(text):
        if character in _UNPAIRED_CHARACTERS:
            continue
        if character in OPENING_BRACKETS:
            stacks[OPENING_BRACKETS.index(character)].append(index)
        elif character not in CLOSING_BRACKETS:
            raise RecordError(f"has {character!r} at character {index + 1}, which is not a dot or a bracket")
        elif stack := stacks[CLOSING_BRACKETS.index(character)]:
            pairs.append((stack.pop(), index))
        else:
            raise RecordError(f"has unbalanced brackets: {character!r} at character {index + 1} closes nothing")
    if open_indices := [index for stack in stacks for index in stack]:
        index = min(open_indices)
        raise RecordError(f"has unbalanced brackets: {text[index]!r} at character {index + 1} is never closed")
    return np.array(pairs, np.int64).reshape(len(pairs), 2)


def format_dot_bracket(pairs: Sequence[Sequence[int]], length: int) -> str | None:
    """Returns the dot-bracket string of `pairs`, or None if they cross too often for its 30 types of brackets.

    Each pair takes the first type in which it crosses no pair that starts before it.

    Args:
        pairs: Zero-based pairs (i, j) with i < j, in which no index occurs twice.
        length: The number of letters of the sequence.
    """
    characters = ["."] * length
    # For each type, the negated ends of its pairs that are still open. They ascend, because the pairs are nested.
    stacks: list[list[int]] = [[] for _ in OPENING_BRACKETS]
    for start, end in sorted(map(tuple, pairs)):
        for bracket_index, stack in enumerate(stacks):
            del stack[bisect_left(stack, -start) :]
            if not stack or end < -stack[-1]:
                stack.append(-end)
                characters[start], characters[end] = OPENING_BRACKETS[bracket_index], CLOSING_BRACKETS[bracket_index]
                break
        else:
            return None
    return "".join(characters)
