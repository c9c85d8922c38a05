"""The limit on the nesting depth of JSON, GML and XML."""

from collections.abc import Callable, Iterable
from typing import Any

MAX_NESTING_DEPTH = 64
DEPTH_LIMIT_MESSAGE = f"nested too deeply: the limit is {MAX_NESTING_DEPTH} levels"


def _get_json_children(value: Any) -> Iterable[Any]:
    children = value.values() if isinstance(value, dict) else value
    return (child for child in children if isinstance(child, dict | list | tuple))


def exceeds_depth_limit(root: Any, get_children: Callable[[Any], Iterable[Any]] = _get_json_children) -> bool:
    """Returns whether the tree at `root`, traversed by `get_children`, is deeper than `MAX_NESTING_DEPTH`."""
    level = [root]
    for _ in range(MAX_NESTING_DEPTH):
        level = [child for value in level for child in get_children(value)]
    return bool(level)
