"""Validates the `init_args` of a class against the signature of its constructor."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from shardgraph.common.errors import InputError, suggest_closest_name

_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def bind_init_args(
    class_object: type,
    class_path: str,
    init_args: Mapping[str, Any],
    positional_count: int,
    keyword_names: Collection[str],
) -> dict[str, Any]:
    """Returns a copy of `init_args` in which each value has the annotated type of its parameter.

    Args:
        class_object: The class to construct.
        class_path: Its name in error messages.
        init_args: The keyword arguments from the config.
        positional_count: The number of positional arguments that the framework passes.
        keyword_names: The keyword arguments that the framework passes.

    Raises:
        InputError: An argument is unknown, missing or of the wrong type, or the constructor does not accept the
            framework's arguments.
    """
    signature = _get_constructor_signature(class_object)
    try:
        reserved = signature.bind_partial(*[None] * positional_count, **dict.fromkeys(keyword_names)).arguments
    except TypeError as error:
        keywords = "".join(f" and {name}=" for name in keyword_names)
        raise InputError(
            f"{class_path} is constructed with {positional_count} positional argument(s){keywords}, which its "
            f"__init__({', '.join(signature.parameters)}) does not accept: {error}."
        ) from error
    parameters = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind in _KEYWORD_KINDS and name not in reserved
    }
    has_variadic_keywords = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    converted = copy.deepcopy(dict(init_args))
    for name, value in converted.items():
        if name in keyword_names or name in reserved:
            raise InputError(f"init_args of {class_path} cannot set {name}, which Shardgraph passes.")
        if name in parameters:
            annotation = parameters[name].annotation
            try:
                converted[name] = _convert_value(value, annotation)
            except TypeError:
                raise InputError(
                    f"init_args.{name} of {class_path} must be {inspect.formatannotation(annotation)}, not {value!r}."
                ) from None
        elif not has_variadic_keywords:
            raise InputError(
                f"{class_path} has no argument {name}: it takes {', '.join(parameters) or 'no init_args'}."
                + suggest_closest_name(name, list(parameters))
            )
    missing = [name for name, item in parameters.items() if item.default is item.empty and name not in converted]
    if missing:
        raise InputError(f"{class_path} requires {', '.join(missing)} in its init_args.")
    return converted


def _get_constructor_signature(class_object: type[Any]) -> inspect.Signature:
    """Returns the signature of `__init__` without `self`. That of an NNX class itself is its metaclass's."""
    if class_object.__init__ is object.__init__ or class_object.__init__.__name__ == "_no_init_or_replace_init":
        constructor = class_object.__new__  # A named tuple has no __init__, and a protocol has a placeholder.
        if constructor is object.__new__:
            return inspect.Signature()
    else:
        constructor = class_object.__init__
    try:
        signature = inspect.signature(constructor, eval_str=True)
    except (NameError, AttributeError, TypeError):  # An annotation uses a name that only a type checker imports.
        signature = _get_unevaluated_signature(constructor)
    parameters = list(signature.parameters.values())
    return signature.replace(parameters=parameters[1:] if parameters[0].kind in _POSITIONAL_KINDS else parameters)


def _get_unevaluated_signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except NameError:  # Python 3.14 and later evaluate deferred annotations here.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _convert_value(value: Any, annotation: Any) -> Any:
    """Returns `value` as the type `annotation`, or raises `TypeError`. Types that YAML lacks are not checked."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        for member in sorted(arguments, key=lambda member: member is not type(value)):
            with suppress(TypeError):
                return _convert_value(value, member)
        raise TypeError
    if origin is Literal:
        is_valid = value in arguments
    elif origin in (list, tuple, Sequence):
        return _convert_sequence(value, origin, arguments)
    elif origin in (dict, Mapping):
        is_valid = isinstance(value, dict)
    elif (origin, type(value)) in ((float, int), (Path, str)):
        return origin(value)
    else:
        is_valid = origin not in (bool, int, float, str, NoneType, Path) or type(value) is origin
    if not is_valid:
        raise TypeError
    return value


def _convert_sequence(value: Any, origin: Any, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(value, list):
        raise TypeError
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        item_types = arguments
    else:
        item_types = (arguments[:1] or (Any,)) * len(value)
    if len(item_types) != len(value):
        raise TypeError
    items = list(map(_convert_value, value, item_types))
    return tuple(items) if origin is tuple else items
