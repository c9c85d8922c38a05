"""What a reader module defines. Readers are registered in `graphs/sources/formats.py`.

A file or directory reader that yields several chunks may also define `count_records(path) -> int | None`, the
approximate number of records, to get a progress bar.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from shardgraph.graphs.containers.records import ReadOptions, Records


@runtime_checkable
class FileReader(Protocol):
    """Reads a file or a directory: a class that `data.reader` names, or a module that is listed in `FILE_FORMATS`.

    Instead of `Records`, a class may yield NetworkX, PyG or jraph graphs, or (SMILES, label) pairs, or return a mapping
    from split names to those.
    """

    def read(self, path: Path, options: "ReadOptions", /) -> Iterator["Records"]:
        """Yields the records at `path` in one or more chunks. It may be called several times for one dataset.

        Args:
            path: A local path. Downloads and archives are already resolved, but a file may be gzipped.
            options: The field names that the config refers to.

        Raises:
            InputError: The input is malformed as a whole. A single invalid record goes in `Records.errors` instead.
        """
        ...


@runtime_checkable
class DirectoryReader(FileReader, Protocol):
    """A module that is listed in `DIRECTORY_READERS`."""

    LAYOUT: str
    """Describes the expected files, for the message about a directory that no reader accepts."""

    def can_read(self, directory: Path, /) -> bool:
        """Returns whether `directory` has this reader's layout."""
        ...


@runtime_checkable
class ExampleReader(Protocol):
    """A module that is listed in `EXAMPLES`."""

    def read(self, options: "ReadOptions", /, *sizes: int) -> Iterator["Records"]:
        """Yields the records of the example. `sizes` holds the value of N, if the example's name has one."""
        ...
