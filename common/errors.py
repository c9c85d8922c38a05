"""Errors for invalid input, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid data, config or arguments. The message names the cause and needs no traceback."""


class RecordError(InputError):
    """One record cannot be converted to a graph. Readers catch it and store the reason with the record."""


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Returns the first `max_count` of `names`, quoted and comma-separated, and the number of the others."""
    quoted_names = [quote_text(name) for name in names]
    suffix = f" and {len(quoted_names) - max_count:,} more" if len(quoted_names) > max_count else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def quote_text(text: str, max_length: int = 60) -> str:
    """Returns `text` in quotes, truncated to `max_length` characters."""
    return repr(text if len(text) <= max_length else text[:max_length] + "...")


def suggest_closest_name(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the one of `choices` that is closest to `name`, or "" if none is close."""
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(name.casefold(), choice_by_casefold, n=1)
    return f" Did you mean {quote_text(choice_by_casefold[matches[0]])}?" if matches else ""
