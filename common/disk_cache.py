"""A content-addressed cache of directories. An entry is complete or absent, under kills and concurrent writers."""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import compute_checksum, sync_to_disk

DIRECTORY_VARIABLE = "SHARDGRAPH_CACHE"
_MANIFEST_FILE = ".manifest.json"
# A larger file is hashed only if its status change time differs from the recorded one. No write preserves that time.
_MAX_ALWAYS_HASHED_BYTES = 2**22
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RETENTION_SECONDS = 30 * 24 * 3600


def get_cache_directory() -> Path:
    """Returns `$SHARDGRAPH_CACHE`, or else the cache directory of the user."""
    return Path(os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("shardgraph")).expanduser()


def compute_cache_key(*parts: object) -> str:
    """Hashes `parts`, which must be serializable as JSON, apart from NumPy values."""
    return hashlib.sha256(json.dumps(parts, default=lambda value: value.tolist()).encode()).hexdigest()[:32]


@cache
def hash_source_files(*module_names: str, libraries: tuple[str, ...] = ()) -> str:
    """Returns a key that changes with the code that computes an entry, so that an upgrade finds no stale entry.

    Args:
        module_names: Absolute names of modules, or of packages, all of whose modules are hashed.
        libraries: Distributions whose versions are hashed.

    Raises:
        ModuleNotFoundError: One of `module_names` has no source file.
    """
    paths: list[Path] = []
    for name in module_names:
        spec = find_spec(name)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"Cannot hash {name}: it has no source file.", name=name)
        origin = Path(spec.origin)
        paths += sorted(origin.parent.rglob("*.py")) if spec.submodule_search_locations else [origin]
    versions = [distribution.version for name in libraries for distribution in distributions(name=name)]
    return compute_cache_key(list(map(compute_checksum, paths)), versions)


def is_complete(directory: Path) -> bool:
    """Returns whether every file of the entry at `directory` has its recorded size and checksum."""
    try:
        manifest = json.loads((directory / _MANIFEST_FILE).read_bytes())
        return all(_is_unchanged(directory / name, **description) for name, description in manifest["files"].items())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _describe_file(path: Path) -> dict[str, int | str]:
    """Returns the manifest's record of the file at `path`, which has the arguments of `_is_unchanged`."""
    status = path.stat()
    return {"size": status.st_size, "change_time": status.st_ctime_ns, "checksum": compute_checksum(path)}


def _is_unchanged(path: Path, size: int, change_time: int, checksum: str) -> bool:
    status = path.stat()
    if status.st_size != size:
        return False
    return (size > _MAX_ALWAYS_HASHED_BYTES and status.st_ctime_ns == change_time) or compute_checksum(path) == checksum


@contextmanager
def translate_full_disk_errors(directory: Path) -> Iterator[None]:
    """Re-raises the error of a full disk, which has no file name, as an `InputError` that names `directory`."""
    try:
        yield
    except OSError as error:
        is_short_numpy_write = error.errno is None and str(error).endswith(" written")
        if error.errno not in _FULL_DISK_ERRNOS and not is_short_numpy_write:
            raise
        is_in_cache = directory.is_relative_to(get_cache_directory())
        raise InputError(
            f"Cannot write {directory}: {error.strerror or os.strerror(errno.ENOSPC)}. Free some space, or set "
            f"{DIRECTORY_VARIABLE if is_in_cache else 'TMPDIR'} to a directory on another disk."
        ) from error


def find_entry(namespace: str, key: str) -> Path | None:
    """Returns the directory of the entry `key` in `namespace` if it is complete, and marks it as used."""
    if not is_complete(directory := get_cache_directory() / namespace / key):
        return None
    with suppress(OSError):
        os.utime(directory)
    return directory


@contextmanager
def get_or_create_entry(namespace: str, key: str | None, write_entry: Callable[[Path], object]) -> Iterator[Path]:
    """Yields the directory of the entry `key` in `namespace`, which `write_entry` fills on a miss.

    The directory is temporary if `key` is None or the cache is read-only.

    Raises:
        InputError: The disk is full.
    """
    if key and (directory := find_entry(namespace, key)):
        yield directory
    elif key and _is_writable(get_cache_directory() / namespace):
        with translate_full_disk_errors(get_cache_directory() / namespace):
            directory = _create_entry(namespace, key, write_entry)
        yield directory
    else:
        with TemporaryDirectory(prefix="shardgraph-") as temporary_directory:
            with translate_full_disk_errors(Path(temporary_directory)):
                write_entry(Path(temporary_directory))
            yield Path(temporary_directory)


def remove_entry(directory: Path) -> None:
    """Deletes the entry at `directory`, after marking it as incomplete."""
    (directory / _MANIFEST_FILE).unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def _create_entry(namespace: str, key: str, write_entry: Callable[[Path], object]) -> Path:
    from filelock import FileLock

    directory = get_cache_directory() / namespace / key
    partial_directory = directory.with_suffix(".partial")
    with FileLock(directory.with_suffix(".lock")):
        if find_entry(namespace, key):
            return directory
        _remove_expired_entries(get_cache_directory() / namespace.partition("/")[0], depth=1 + namespace.count("/"))
        remove_entry(directory)
        remove_entry(partial_directory)
        partial_directory.mkdir()
        try:
            write_entry(partial_directory)
            files = [path for path in partial_directory.rglob("*") if path.is_file()]
            sync_to_disk(files)
            descriptions = {str(path.relative_to(partial_directory)): _describe_file(path) for path in files}
            (partial_directory / _MANIFEST_FILE).write_text(json.dumps({"files": descriptions}))
            sync_to_disk([partial_directory / _MANIFEST_FILE])
            partial_directory.rename(directory)
        finally:
            remove_entry(partial_directory)
    return directory


@cache
def _remove_expired_entries(parent: Path, depth: int) -> None:
    """Runs once in a process. It matches only cache keys, because `parent` may be a directory of the user's."""
    for path in parent.glob("/".join(["[0-9a-f]" * 32] * depth) + "*/"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _RETENTION_SECONDS:
                remove_entry(path)
                path.with_suffix(".lock").unlink(missing_ok=True)
