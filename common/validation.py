"""Checks of config fields and arguments."""

import math
from collections.abc import Collection

from shardgraph.common.errors import InputError


def require_at_least(config: object, section: str, minimum: float, *field_names: str) -> None:
    """Raises `InputError` unless each of the `field_names` of `config` is None or a finite number >= `minimum`.

    The message calls a field `section.name`.
    """
    for name in field_names:
        value = getattr(config, name)
        if value is not None and not minimum <= value < math.inf:
            raise InputError(f"{section}.{name} must be at least {minimum}, not {value}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises `InputError` unless `value`, that of the argument called `name`, is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
