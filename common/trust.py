"""The packages that a stored config may import. Reading a config imports nothing: its consumers check it here."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from shardgraph.common.class_import import get_package_name
from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError

# The package that holds the built-in classes of each section's keys, which need no trust.
_BUILT_IN_PACKAGES = {
    "data": "shardgraph.graphs.readers",
    "model": "shardgraph.models",
    "train": "shardgraph.train.tasks",
    "optim": "shardgraph.train.execution",
}
_trusted_packages: ContextVar[tuple[str, ...]] = ContextVar("trusted_packages", default=())


def parse_package_names(packages: str | Iterable[str] | None) -> list[str]:
    """Returns the names in `packages`, each of which may be a comma-separated list, or raises `InputError`."""
    texts = [packages] if isinstance(packages, str) else packages or []
    names = [name.strip() for text in texts for name in str(text).split(",")]
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"A trusted package is named as in an import statement, such as my_package, not {name!r}.")
    return names


@contextmanager
def trust_packages(packages: str | Iterable[str] | None) -> Iterator[None]:
    """Lets stored configs import `packages` and their submodules, in this thread and until the block ends."""
    token = _trusted_packages.set((*_trusted_packages.get(), *parse_package_names(packages)))
    try:
        yield
    finally:
        _trusted_packages.reset(token)


def check_trust(values: Mapping[str, Any], source_name: str) -> None:
    """Raises `InputError` unless every class in `values` is built in or belongs to a trusted package.

    Args:
        values: The values of a stored config that will be used, by dotted key.
        source_name: The file of that config, for messages.
    """
    classes = [(key, class_path) for key, value in values.items() for class_path in list_class_paths(value)]
    untrusted = [(key, class_path) for key, class_path in classes if not _is_trusted(class_path, "shardgraph")]
    if untrusted:
        raise _make_trust_error(source_name, untrusted)
    # A module also exposes the classes that it imports, such as subprocess.Popen, so the defining module counts too.
    for key, class_path in classes:
        class_object: type = ClassSpec(class_path).import_class()
        definition_path = f"{class_object.__module__}.{class_object.__qualname__}"
        is_same_package = get_package_name(definition_path) == get_package_name(class_path) != "shardgraph"
        built_in_package = _BUILT_IN_PACKAGES[key.partition(".")[0]]
        if not (is_same_package or _is_trusted(definition_path, built_in_package)):
            raise _make_trust_error(source_name, [(f"{key} is {class_path}, which", definition_path)])


def list_class_paths(value: Any) -> Iterator[str]:
    """Yields every `class_path` in a flattened config value, including those inside `init_args`."""
    if isinstance(value, Mapping):
        if isinstance(value.get("class_path"), str):
            yield value["class_path"]
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from list_class_paths(item)


def _is_trusted(class_path: str, built_in_package: str) -> bool:
    return any(f"{class_path}.".startswith(f"{package}.") for package in (*_trusted_packages.get(), built_in_package))


def _make_trust_error(source_name: str, classes: list[tuple[str, str]]) -> InputError:
    descriptions = "; ".join(f"{key} is {class_path}" for key, class_path in classes)
    packages = sorted({get_package_name(class_path) for _, class_path in classes})
    if "shardgraph" in packages:
        return InputError(f"{source_name} names a class that is not one of that key's built-in ones: {descriptions}.")
    return InputError(
        f"{source_name} names code that you have not trusted: {descriptions}. If you trust it, pass "
        f"{' '.join(f'--trust={package}' for package in packages)}, or trusted_packages={packages} in Python."
    )
