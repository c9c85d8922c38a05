"""Config keys whose value is a class, a list of classes or a mapping, and the dotted keys that edit those values.

jsonargparse does not parse these values: it would import each class as it reads a config.
"""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.common.numpy_values import convert_numpy_values
from shardgraph.common.yaml_parsing import parse_yaml

NULL_VALUES = (None, "null", "None")  # Sweeps pass Python's spelling.
# YAML 1.1 reads a number with an exponent as a string, unless it has a decimal point and a signed exponent.
_EXPONENT_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


class Structure(Enum):
    """The kind of value of a config key."""

    CLASS = auto()
    CLASS_LIST = auto()
    MAPPING = auto()


def get_structure(field_type: Any) -> Structure | None:
    """Returns the structure of a field of `field_type`, or None for a scalar or a list of scalars."""
    field_type = _remove_none_type(field_type)
    if field_type is ClassSpec:
        return Structure.CLASS
    if get_origin(field_type) in (list, tuple, Sequence) and get_args(field_type)[0] is ClassSpec:
        return Structure.CLASS_LIST
    return Structure.MAPPING if get_origin(field_type) in (dict, Mapping) else None


def parse_structured_value(key: str, value: Any) -> Any:
    """Returns `value`, which is parsed as YAML if it is a string, with its exponent numbers as floats."""
    if isinstance(value, str):
        value = None if value in NULL_VALUES else parse_yaml(value, key)
    return _convert_numbers(value)


def update_structured_value(key: str, structure: Structure, current: Any, suffix: str, value: Any) -> Any:
    """Returns the value of `key` after a source has set `key + suffix` to `value`.

    Args:
        key: A config key, such as "model.block".
        structure: The structure of `key`.
        current: Its value in earlier sources, as this function returned it, or None.
        suffix: "" for the entire value, "+" to append to a list, or a path such as ".init_args.expansion".
        value: The parsed value.
    """
    path = suffix.removeprefix(".")
    try:
        if structure is Structure.CLASS:
            return _update_class(current, path, value)
        if structure is Structure.CLASS_LIST:
            return _update_class_list(current or [], path, value)
    except InputError as error:
        raise InputError(f"{key}{suffix}: {error}") from error
    return {**(current or {}), path: value} if path else value


def build_structured_value(field_type: Any, value: Any) -> Any:
    """Converts `value`, from `update_structured_value`, to `field_type`, or raises `TypeError`."""
    structure, value_type = get_structure(field_type), _remove_none_type(field_type)
    if value is None and value_type is not field_type:
        return None
    if structure is Structure.CLASS:
        return ClassSpec.from_value(value)
    if structure is Structure.CLASS_LIST:
        specs = map(ClassSpec.from_value, value or [])
        return list(specs) if get_origin(value_type) is list else tuple(specs)
    if not isinstance(value, Mapping | None):
        raise TypeError
    mapping = {str(name): item for name, item in (value or {}).items()}
    if get_args(value_type)[1] is not float:
        return mapping
    if not all(type(item) in (int, float) for item in mapping.values()):
        raise TypeError
    return {name: float(item) for name, item in mapping.items()}


def format_config_value(value: Any) -> str:
    """Formats a value of `flatten_config` for a message. A class reads as my_package.MyClass(size=4)."""
    if isinstance(value, Mapping) and value.keys() == {"class_path", "init_args"}:
        return str(ClassSpec(**value))
    if isinstance(value, tuple) or (isinstance(value, list) and any(isinstance(item, Mapping) for item in value)):
        return f"[{', '.join(map(format_config_value, value))}]"
    return str(value)


def _remove_none_type(field_type: Any) -> Any:
    members = [member for member in get_args(field_type) if member is not NoneType]
    return members[0] if get_origin(field_type) in (Union, UnionType) and len(members) == 1 else field_type


def _convert_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _convert_numbers(item) for name, item in value.items()}
    if not isinstance(value, type):
        value = convert_numpy_values(value)
    if isinstance(value, list):
        return list(map(_convert_numbers, value))
    return float(value) if isinstance(value, str) and _EXPONENT_NUMBER_PATTERN.fullmatch(value) else value


def _update_class(current: dict[str, Any] | None, path: str, value: Any) -> dict[str, Any] | None:
    """Returns `current` with `value` at `path`. Naming only the class keeps the arguments, if it is the same class."""
    has_only_arguments = isinstance(value, Mapping) and set(value) == {"init_args"}
    if path in ("", "class_path") and not (has_only_arguments and current):
        if value is None:
            return None
        spec = ClassSpec.from_value(value)
        if current and isinstance(value, str | type) and current["class_path"] == spec.class_path:
            return current
    elif current is None:
        raise InputError("no class is set. Name the class too, as in class_path: my_package.MyClass.")
    else:
        new_arguments = value["init_args"] if not path else value
        if path in ("", "init_args") and isinstance(new_arguments, Mapping):
            init_args = {**current["init_args"], **new_arguments}
        elif path in ("", "init_args"):
            init_args = new_arguments
        else:
            init_args = _set_nested_value(current["init_args"], path.removeprefix("init_args.").split("."), value)
        spec = ClassSpec.from_value({"class_path": current["class_path"], "init_args": init_args})
    return {"class_path": spec.class_path, "init_args": spec.init_args}


def _update_class_list(current: Sequence[dict[str, Any]], path: str, value: Any) -> list[dict[str, Any]]:
    """Returns `current` with `value` at `path`, which edits the last class unless it starts with an index."""
    classes: list[dict[str, Any] | None]
    if path in ("", "+"):
        items = value if isinstance(value, list | tuple) else [value]
        classes = [*(current if path else []), *(_update_class(None, "", item) for item in items)]
    else:
        index_text, _, item_path = path.partition(".")
        index, item_path = (int(index_text), item_path) if index_text.isdecimal() else (len(current) - 1, path)
        if not 0 <= index < len(current):
            raise InputError(f"the list has {len(current)} class(es). Name the class first. Indices start at 0.")
        classes = [*current[:index], _update_class(current[index], item_path, value), *current[index + 1 :]]
    return [item for item in classes if item is not None]


def _set_nested_value(mapping: Any, names: Sequence[str], value: Any) -> Any:
    if not names:
        return value
    mapping = mapping if isinstance(mapping, Mapping) else {}
    return {**mapping, names[0]: _set_nested_value(mapping.get(names[0]), names[1:], value)}
