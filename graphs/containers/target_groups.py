"""Values that a run has once for each target group: the targets that share a task and a field level.

With one group, such a value is used as it is. With several, it is a tuple with one element for each group.
"""

from collections.abc import Iterable
from typing import Any


def pack_groups(values: Iterable[Any]) -> Any:
    """Returns the only one of `values`, or a tuple of several."""
    groups = tuple(values)
    return groups[0] if len(groups) == 1 else groups


def unpack_groups(value: Any) -> tuple[Any, ...]:
    """Returns the elements of `value`, a result of `pack_groups`."""
    return value if type(value) is tuple else (value,)
