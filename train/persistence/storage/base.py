"""The interface of a run's storage. Writes are atomic: after a crash, a file is complete or absent."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

MANIFEST_FILE = "manifest.json"
"""Commits a directory on GCS, which cannot rename one. It is written last and removed first."""


class LogFile(Protocol):
    """A file that is only appended to."""

    def append(self, line: str | bytes) -> None:
        """Appends `line`: text that ends in a newline, or a binary record."""

    def sync(self) -> None:
        """Returns once every appended line is durable."""


class Storage(Protocol):
    """A directory. Each `name` is a path relative to it, with forward slashes."""

    @property
    def path(self) -> Path | str:
        """The local directory, or the `gs://` URL."""

    def read(self, name: str) -> bytes | None:
        """Returns the content of the file `name`, or None if it does not exist."""

    def write(self, name: str, data: bytes) -> None:
        """Replaces the file `name` with `data` atomically."""

    def exists(self, name: str) -> bool:
        """Returns whether there is a file or a directory `name`."""

    def remove(self, name: str) -> None:
        """Removes the file or directory `name`, if it exists."""

    def move_directory(self, source: str, destination: str) -> None:
        """Renames the directory `source` to `destination`."""

    def list_committed_directories(self, parent: str) -> list[str]:
        """Returns the names of the completely written directories in `parent`."""

    def remove_partial_writes(self, parent: str) -> None:
        """Removes the directories in `parent` that a killed process left partly written or partly removed."""

    def write_directory(self, name: str) -> AbstractContextManager[Path]:
        """Yields an empty local directory, which becomes `name` unless the block raises."""

    def fetch_directory(self, name: str) -> AbstractContextManager[Path]:
        """Yields a local directory with the files of `name`, for reading."""

    def open_log(self, name: str) -> AbstractContextManager[LogFile]:
        """Opens the file `name` for appending."""

    def locked(self) -> AbstractContextManager[None]:
        """Holds the exclusive write lock, or raises `InputError` if a live process holds it."""

    def check_lock(self) -> None:
        """Raises `InputError` if this process took the lock and another has since taken it over."""
