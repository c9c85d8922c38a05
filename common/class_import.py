"""Imports the class that a dotted path names."""

import importlib
import inspect
import os
import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from shardgraph.common.errors import InputError, suggest_closest_name

IMPORT_PATH_VARIABLE = "SHARDGRAPH_IMPORT_PATH"
"""Directories in which a launched worker finds the user's packages, separated as in PATH."""

_registered_classes: dict[str, type] = {}
_added_directories: list[str] = []


def register_class(class_object: type) -> str:
    """Returns the path of `class_object`, which then resolves in this process even if a function defined the class."""
    class_path = f"{class_object.__module__}.{class_object.__qualname__}"
    _registered_classes[class_path] = class_object
    return class_path


def get_registered_class(class_path: str) -> type | None:
    """Returns the class that was last registered under `class_path`, if any."""
    return _registered_classes.get(class_path)


def get_package_name(class_path: str) -> str:
    """Returns the top-level package or module of `class_path`."""
    return class_path.partition(".")[0]


def add_import_directory(class_path: str, directory: Path) -> None:
    """Appends `directory` to `sys.path` if it has the package of `class_path` and that is not importable yet."""
    package_name, entry = get_package_name(class_path), str(directory.absolute())
    if package_name in sys.modules:
        return
    importlib.invalidate_caches()
    local_spec, installed_spec = PathFinder.find_spec(package_name, [entry]), find_spec(package_name)
    # Any directory is a namespace package, which has no origin and must not hide a module of the same name.
    if local_spec and not (installed_spec and installed_spec.origin) and entry not in sys.path:
        sys.path.append(entry)
        _added_directories.append(entry)


def list_added_directories() -> list[str]:
    """Returns the directories that `add_import_directory` has added, which a worker needs too."""
    return list(_added_directories)


def _add_launcher_directories(package_name: str) -> None:
    """Adds the directories of `IMPORT_PATH_VARIABLE`. A shipped `package_name` precedes an installed copy."""
    for directory in filter(None, os.environ.get(IMPORT_PATH_VARIABLE, "").split(os.pathsep)):
        entry = str(Path(directory).absolute())
        if entry not in sys.path:
            sys.path.append(entry)
        if package_name not in sys.modules and (local_spec := PathFinder.find_spec(package_name, [entry])):
            if getattr(find_spec(package_name), "origin", None) != local_spec.origin:
                sys.path.insert(0, entry)
            return


def import_class_path(class_path: str, base: type | None, registered_class: type | None = None) -> type[Any]:
    """Returns `registered_class`, or else the class at `class_path`, whose module may also be in the working directory.

    Raises:
        InputError: The import fails, or the class does not implement `base`, which is a class or a protocol.
    """
    class_object = registered_class or _resolve_class_path(class_path)
    if base is not None:
        _check_interface(class_object, class_path, base)
    if inspect.isabstract(class_object):
        method_names = ", ".join(sorted(class_object.__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{class_path} is abstract: it must implement {method_names}.")
    return class_object


def _resolve_class_path(class_path: str) -> type:
    """Imports the longest module that prefixes `class_path`, and looks up the remaining names, which are classes."""
    package_name, *names = class_path.split(".")
    if "<locals>" in names:
        raise InputError(
            f"{class_path} was defined inside a function, so it cannot be imported. Define the class and pass it to "
            "`fit` again in this process, or move it to a module and set its class_path in the run's config.yaml."
        )
    _add_launcher_directories(package_name)
    add_import_directory(class_path, Path())
    parent: Any = _import_module(package_name, class_path)
    if parent is None:
        raise InputError(
            f"Cannot import {class_path}: there is no module named {package_name}. Install its package, add it to "
            "PYTHONPATH, or run the command in the directory that contains it."
        )
    for index, name in enumerate(names, start=1):
        is_submodule = index < len(names) and isinstance(parent, ModuleType) and hasattr(parent, "__path__")
        if is_submodule and (module := _import_module(f"{parent.__name__}.{name}", class_path)):
            parent = module
            continue
        if not hasattr(parent, name):
            raise InputError(_describe_missing_name(class_path, parent, name))
        parent = getattr(parent, name)
        if not isinstance(parent, type):
            prefix = ".".join([package_name, *names[:index]])
            raise InputError(f"Cannot import {class_path}: {prefix} is a {type(parent).__name__}, not a class.")
    return parent


def _import_module(module_name: str, class_path: str) -> ModuleType | None:
    """Returns the module, or None if it does not exist. An error inside it becomes an `InputError`."""
    try:
        return importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module_name:
            return None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise InputError(
            f"Cannot import {class_path}: importing {module_name} raised {type(error).__name__}: {error}{location}"
        ) from error


def _describe_missing_name(class_path: str, parent: Any, name: str) -> str:
    if parent.__name__ == "__main__":
        return (
            f"Cannot import {class_path}: a script or a notebook defined {name}, and this process has not. Define the "
            "class before loading the run, or move it to a module and set its class_path in the run's config.yaml."
        )
    public_names = [candidate for candidate in dir(parent) if not candidate.startswith("_")]
    return f"Cannot import {class_path}: {parent.__name__} has no {name}." + suggest_closest_name(name, public_names)


def _check_interface(class_object: type, class_path: str, base: type) -> None:
    """Raises `InputError` unless `class_object` subclasses `base`, or has its methods if it is a protocol."""
    if not getattr(base, "_is_protocol", False):
        if not issubclass(class_object, base):
            raise InputError(f"{class_path} must be a subclass of {base.__module__}.{base.__qualname__}.")
        return
    for name, member in vars(base).items():
        is_method = inspect.isfunction(member) and (name == "__call__" or not name.startswith("_"))
        if is_method and not any(name in vars(ancestor) for ancestor in class_object.__mro__):
            raise InputError(f"{class_path} must have the method {name}, to implement {base.__qualname__}.")
