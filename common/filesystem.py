"""Checksums and durable writes of local files."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def compute_checksum(path: Path) -> str:
    """Returns the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_to_disk(paths: Iterable[Path]) -> None:
    """Calls fsync on each of `paths`. Without it, a later rename can reach the disk before the data does."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_partial_path(path: Path) -> Path:
    """Returns a unique hidden sibling of `path`, for a file or a directory that is being written or removed."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary sibling of `path`, at which the caller creates a file.

    If the block succeeds, that file is synced to disk and renamed to `path`. Otherwise it is removed, and `path` is
    unchanged. The parent directory of `path` must exist.
    """
    partial_path = make_partial_path(path)
    try:
        yield partial_path
        sync_to_disk([partial_path])
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
