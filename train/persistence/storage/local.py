"""Storage on a local or shared file system."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import make_partial_path, replace_atomically
from shardgraph.train.persistence.storage.base import LogFile

# The primary process of a failed job exits shortly after the others.
_LOCK_TIMEOUT_SECONDS = 3
_PARTIAL_DIRECTORY_PATTERNS = (".*.partial/", "*.orbax-checkpoint-tmp*/")


@dataclass(frozen=True)
class LocalStorage:
    """Implements `Storage` for the directory `path`."""

    path: Path

    def read(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if self.exists(name) else None

    def write(self, name: str, data: bytes) -> None:
        with replace_atomically(self.path / name) as temporary_path:
            temporary_path.write_bytes(data)

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.is_dir():  # Renamed first, so that no part of it remains under its name.
            shutil.rmtree(path.rename(make_partial_path(path)))
        else:
            path.unlink(missing_ok=True)

    def move_directory(self, source: str, destination: str) -> None:
        (self.path / source).rename(self.path / destination)

    def list_committed_directories(self, parent: str) -> list[str]:
        return [path.name for path in (self.path / parent).glob("*/") if "." not in path.name]

    def remove_partial_writes(self, parent: str) -> None:
        for pattern in _PARTIAL_DIRECTORY_PATTERNS:
            for path in (self.path / parent).glob(pattern):
                shutil.rmtree(path)

    @contextmanager
    def write_directory(self, name: str) -> Iterator[Path]:
        partial_path = make_partial_path(self.path.resolve() / name)
        partial_path.mkdir(parents=True)
        try:
            yield partial_path
            partial_path.rename(self.path / name)
        finally:
            shutil.rmtree(partial_path, ignore_errors=True)

    @contextmanager
    def fetch_directory(self, name: str) -> Iterator[Path]:
        yield (self.path / name).resolve()

    @contextmanager
    def open_log(self, name: str) -> Iterator[LogFile]:
        with (self.path / name).open("ab") as file:
            yield _LocalLogFile(file)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a directory. Choose another --run.dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def check_lock(self) -> None:
        """Does nothing: a file lock lasts as long as its process."""


@dataclass(frozen=True)
class _LocalLogFile:
    file: BinaryIO

    def append(self, line: str | bytes) -> None:
        self.file.write(line.encode() if isinstance(line, str) else line)
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())
