"""The values that one config key takes in a sweep, parsed from the spelling of wandb's sweeps."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args, get_type_hints

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError, suggest_closest_name
from shardgraph.common.numpy_values import convert_numpy_values
from shardgraph.train.config_loader import SECTIONS

_OPTION_NAMES = ("value", "values", "min", "max", "distribution", "q")
_RANGE_DISTRIBUTIONS = (
    *("uniform", "int_uniform", "q_uniform"),
    *("log_uniform_values", "q_log_uniform_values", "log_uniform", "q_log_uniform"),
)
_SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Choice:
    """One of a list of values."""

    values: list[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def list_values(self) -> Sequence[Any] | None:
        """Returns every value."""
        return self.values


@dataclass(frozen=True)
class Range:
    """A number from `low` to `high`, both inclusive, that is a multiple of `step` if that is set."""

    low: float
    high: float
    is_logarithmic: bool
    step: float | None

    def __contains__(self, value: Any) -> bool:
        return type(value) in (int, float) and self.low <= value <= self.high

    def list_values(self) -> Sequence[Any] | None:
        """Returns every value, or None if the range is continuous."""
        if self.step is None:
            return None
        if isinstance(self.step, int):
            return range(int(self.low), int(self.high) + 1, self.step)
        count = round((self.high - self.low) / self.step) + 1
        return [self.round_value(self.low + index * self.step) for index in range(count)]

    def round_value(self, value: float) -> float:
        """Returns the closest value of the range. It has few digits, so that it can be copied to a command line."""
        if self.step is not None:
            value = _multiply(round(value / self.step), self.step)
        else:
            value = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        return min(max(value, self.low), self.high)


type Parameter = Choice | Range


def parse_parameter(key: str, options: Any) -> Parameter:
    """Returns the parameter that `options`, such as `{"min": 0, "max": 0.3}`, describes for the config `key`."""
    name = f"sweep.parameters.{key}"
    if not isinstance(options, Mapping) or not options:
        raise InputError(f"{name} must be a mapping such as {{values: [1, 2]}} or {{min: 1, max: 2}}, not {options!r}.")
    for option in options:
        if option not in _OPTION_NAMES:
            raise InputError(
                f"{name} has the unknown option {option}. It takes {', '.join(_OPTION_NAMES)}."
                + suggest_closest_name(str(option), _OPTION_NAMES)
            )
    options = {option: convert_numpy_values(value) for option, value in options.items()}
    names = options.keys() - {"distribution"}
    distribution = options.get("distribution")
    if names == {"value"} and distribution in (None, "constant"):
        return Choice([_convert_to_json(name, options["value"])])
    if names == {"values"} and distribution in (None, "categorical"):
        values = options["values"]
        if not isinstance(values, list) or not values:
            raise InputError(f"{name}.values must be a list of at least one value, not {values!r}.")
        values = _convert_to_json(name, values)
        return Choice([value for index, value in enumerate(values) if value not in values[:index]])
    if names - {"q"} == {"min", "max"}:
        return _parse_range(key, options)
    raise InputError(f"{name} takes either value, or values, or min and max with a distribution, not {dict(options)}.")


def _convert_to_json(name: str, value: Any) -> Any:
    """Returns `value` in the types that a trial is stored in. A class becomes a mapping with its `class_path`."""
    try:
        return json.loads(json.dumps(value, default=lambda item: asdict(ClassSpec.from_value(item)), allow_nan=False))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} has a value that is not finite, or that a config cannot hold: {value!r}.") from error


def _parse_range(key: str, options: Mapping[str, Any]) -> Range:
    name = f"sweep.parameters.{key}"
    for option in options.keys() - {"distribution"}:
        if type(options[option]) not in (int, float) or not math.isfinite(options[option]):
            raise InputError(f"{name}.{option} must be a finite number, not {options[option]!r}.")
    low, high, step = options["min"], options["max"], options.get("q")
    if low > high:
        raise InputError(f"{name}.min ({low}) must not be above max ({high}).")
    if step is not None and step <= 0:
        raise InputError(f"{name}.q must be positive, not {step}.")
    distribution = options.get("distribution") or "uniform"
    if distribution not in _RANGE_DISTRIBUTIONS:
        raise InputError(f"{name}.distribution must be one of {', '.join(_RANGE_DISTRIBUTIONS)}, not {distribution!r}.")
    if distribution.endswith("log_uniform"):
        if low > 0 and high <= 1:
            raise InputError(
                f"{name}: as in wandb, {distribution} takes the natural logarithms of the bounds. "
                f"For values from {low} to {high}, use {distribution}_values."
            )
        low, high = math.exp(low), math.exp(high)
    is_logarithmic = "log" in distribution
    if is_logarithmic and low <= 0:
        raise InputError(f"{name}.min must be positive for {distribution}, not {low}.")

    key_types = _get_key_types(key)
    if key_types and {int, float}.isdisjoint(key_types):
        raise InputError(f"{name} has a range, but {key} takes no number. List its values.")
    if key_types:
        is_integer = int in key_types and float not in key_types
    else:  # An argument of a class.
        is_integer = "distribution" not in options and type(low) is type(high) is int
    if step is None and (is_integer or distribution.startswith(("int_", "q_"))):
        step = 1
    if step is None:
        return Range(float(low), float(high), is_logarithmic, None)
    step = int(step) if step == int(step) else step
    first_index, last_index = math.ceil(round(low / step, 9)), math.floor(round(high / step, 9))
    if first_index > last_index:
        raise InputError(f"{name} has no multiple of {step} from min ({low}) to max ({high}).")
    return Range(_multiply(first_index, step), _multiply(last_index, step), is_logarithmic, step)


def _get_key_types(key: str) -> tuple[Any, ...]:
    """Returns the types that the config `key` takes, or none for a part of its value."""
    section, _, name = key.partition(".")
    field_type = get_type_hints(SECTIONS[section]).get(name)
    return get_args(field_type) or (field_type,) if field_type else ()


def _multiply(index: int, step: float) -> float:
    """Returns `index * step` without its rounding error: 0.3 for 3 * 0.1."""
    return index * step if isinstance(step, int) else float(f"{index * step:.12g}")
