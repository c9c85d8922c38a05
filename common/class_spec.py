"""The class that a config key names, and the arguments of its constructor."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from shardgraph.common.class_import import get_registered_class, import_class_path, register_class
from shardgraph.common.errors import InputError, suggest_closest_name
from shardgraph.common.init_args import bind_init_args
from shardgraph.common.numpy_values import convert_numpy_values

_SPEC_KEYS = ("class_path", "init_args")


@dataclass(frozen=True)
class ClassSpec:
    """A class and the keyword arguments of its constructor. Creating a `ClassSpec` imports nothing."""

    class_path: str
    """The module and the name of the class, such as "my_package.MyBlock"."""
    init_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments. Each is a number, a string, a boolean, None, or a list or dict of those."""

    def __post_init__(self) -> None:
        names = self.class_path.split(".") if isinstance(self.class_path, str) else []
        if len(names) < 2 or not all(name.isidentifier() or name == "<locals>" for name in names):
            raise InputError(
                f"class_path must be a module and a class, such as my_package.MyClass, not {self.class_path!r}."
            )
        if not isinstance(self.init_args, Mapping):
            raise InputError(
                f"init_args of {self.class_path} must map argument names to values, not {self.init_args!r}."
            )
        object.__setattr__(self, "init_args", _convert_to_plain_data(self.init_args, f"{self.class_path}: init_args"))
        # Not a field, so it is not stored. A trained model keeps its class when a notebook defines the name again.
        object.__setattr__(self, "_registered_class", get_registered_class(self.class_path))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClassSpec):
            return NotImplemented
        is_redefined = len({vars(spec)["_registered_class"] for spec in (self, other)} - {None}) > 1
        return (self.class_path, self.init_args) == (other.class_path, other.init_args) and not is_redefined

    def __hash__(self) -> int:
        return hash((self.class_path, frozenset(self.init_args)))

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in self.init_args.items())
        return f"{self.class_path}({arguments})" if arguments else self.class_path

    @classmethod
    def from_value(cls, value: Any) -> "ClassSpec":
        """Converts any spelling of a class that a config accepts.

        Args:
            value: A class path, a class, a `functools.partial` of a class with keyword arguments, a `ClassSpec`, or a
                mapping with `class_path` (a path or a class) and optionally `init_args`.
        """
        if isinstance(value, ClassSpec):
            return value
        if isinstance(value, functools.partial) and isinstance(value.func, type) and not value.args:
            value = {"class_path": value.func, "init_args": value.keywords}
        elif isinstance(value, str | type):
            value = {"class_path": value}
        if not isinstance(value, Mapping):
            raise InputError(
                f"Expected a class, a class path or a mapping with class_path and init_args, not a value of type "
                f"{type(value).__name__}. Pass the arguments of a class as init_args, and not an instance."
            )
        for key in value:
            if key not in _SPEC_KEYS:
                raise InputError(
                    f"A class takes the keys class_path and init_args, not {key}. Arguments belong in init_args."
                    + suggest_closest_name(str(key), _SPEC_KEYS)
                )
        if "class_path" not in value:
            raise InputError("class_path is missing. Name the class, as in class_path: my_package.MyClass.")
        class_path, init_args = value["class_path"], value.get("init_args")
        return cls(
            register_class(class_path) if isinstance(class_path, type) else class_path,
            {} if init_args is None else init_args,
        )

    def import_class[T](self, base: type[T] | None = None) -> type[T]:
        """Returns the class.

        Args:
            base: A class that it must subclass, or a protocol whose methods it must have.

        Raises:
            InputError: The class cannot be imported, or does not implement `base`.
        """
        return import_class_path(self.class_path, base, vars(self)["_registered_class"])

    def instantiate[T](self, base: type[T] | None, /, *args: Any, **kwargs: Any) -> T:
        """Returns an instance of the class.

        Args:
            base: As in `import_class`.
            *args: The positional arguments that the framework passes.
            **kwargs: The keyword arguments that the framework passes, in addition to `init_args`.

        Raises:
            InputError: As in `import_class`, or the arguments do not match the signature of the constructor.
        """
        imported_class = self.import_class(base)
        init_args = bind_init_args(imported_class, self.class_path, self.init_args, len(args), kwargs.keys())
        try:
            return imported_class(*args, **kwargs, **init_args)
        except TypeError as error:  # A constructor with **kwargs passed an argument on to its base class.
            if any(f"unexpected keyword argument '{name}'" in str(error) for name in init_args):
                raise InputError(f"init_args of {self.class_path} has an unknown argument: {error}") from error
            raise


def _convert_to_plain_data(value: Any, name: str) -> Any:
    """Returns a copy of `value` that YAML and JSON can store. An `InputError` calls it `name`."""
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise InputError(f"{name} has the key {key!r}, but keys must be strings. In YAML, quote it.")
        return {key: _convert_to_plain_data(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, PurePath):
        return str(value)
    if not isinstance(value, type):
        value = convert_numpy_values(value)
    if isinstance(value, list):
        return [_convert_to_plain_data(item, name) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(
        f"{name} has a value of type {type(value).__name__}, which config.yaml cannot store. "
        "Use numbers, strings, booleans, null, and lists or mappings of those."
    )
