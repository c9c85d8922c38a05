"""Runs the reader that `data.reader` names, and identifies its code and its inputs for the dataset cache."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from shardgraph.common import disk_cache
from shardgraph.common.class_import import get_package_name
from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import compute_checksum
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.interface import FileReader


def read_with_class(spec: ClassSpec, path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the records that the reader `spec` finds at `path`."""
    from shardgraph.graphs.readers import in_memory

    result: Any = spec.instantiate(FileReader).read(path, options)
    if isinstance(result, Records):
        result = [result]
    if not in_memory.is_graph(result) and not isinstance(result, Mapping):
        if not isinstance(result, Iterable) or isinstance(result, str):
            raise InputError(f"{spec.class_path}.read must yield graphs or Records, but returned {result!r}.")
        items = iter(result)
        try:
            first_item = next(items)
        except StopIteration:
            raise InputError(f"{spec.class_path}.read found no records in {path}.") from None
        result = chain([first_item], items)
        if isinstance(first_item, Records):
            yield from (_require_records(spec, chunk) for chunk in result)
            return
    yield from in_memory.read(result, options, path.name)


def compute_reader_key(spec: ClassSpec) -> str | None:
    """Hashes the source code of the reader `spec` and the files in its `init_args`.

    Returns None if the result of the reader cannot be cached: a script, a notebook or a function defines its class,
    which may therefore depend on any variable.
    """
    class_object: type = spec.import_class()
    module_file = getattr(sys.modules.get(class_object.__module__), "__file__", None)
    if class_object.__module__ == "__main__" or "<locals>" in class_object.__qualname__ or not module_file:
        return None
    file_checksums = list(map(compute_checksum, _list_argument_files(spec.init_args)))
    return disk_cache.compute_cache_key(_hash_imported_source(class_object), _hash_source(class_object), file_checksums)


def _require_records(spec: ClassSpec, chunk: Any) -> Records:
    if not isinstance(chunk, Records):
        raise InputError(f"{spec.class_path}.read yielded Records and then a {type(chunk).__name__}. Yield one type.")
    return chunk


def _hash_source(class_object: type) -> str:
    """Hashes the packages that define `class_object` and its bases. A lone module stands for its whole directory."""
    paths: set[Path] = set()
    package_names = {get_package_name(ancestor.__module__) for ancestor in class_object.__mro__}
    for name in package_names - sys.stdlib_module_names - {"shardgraph"}:
        module = sys.modules.get(name)
        if hasattr(module, "__path__"):
            paths.update(path for directory in module.__path__ for path in Path(directory).rglob("*.py"))  # type: ignore[union-attr]
        elif module_file := getattr(module, "__file__", None):
            paths.update(Path(module_file).parent.glob("*.py"))
    return disk_cache.compute_cache_key([compute_checksum(path) for path in sorted(paths) if path.is_file()])


# A process that imported a reader before an edit still runs the old code, and must not write the new code's entry.
_hash_imported_source = functools.cache(_hash_source)


def _list_argument_files(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_argument_files(item)
    elif isinstance(value, str):
        with suppress(OSError, RuntimeError):  # The string is too long for a path, or names no user after a tilde.
            if (path := Path(value).expanduser()).is_file():
                yield path
