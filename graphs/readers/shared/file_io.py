"""Finds, opens and chunks files, which may be gzipped."""

import gzip
import io
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.records import RECORDS_PER_CHUNK, ReadOptions
from shardgraph.graphs.sources.formats import is_gzip

type Locator = Callable[[int], str]
"""Formats the location of a row for messages, as in "line 12 of my.csv"."""

MAX_LINE_BYTES = 2**26
MAX_DOCUMENT_LINE_BYTES = 2**28
"""The limit in JSON, GML and XML, where one line may hold an entire graph."""
_MAX_BLANK_BYTES = 2**22
_MAX_CHUNK_CHARACTERS = 2**23
_BUFFER_BYTES = 2**16


def find_file(directory: Path, stems: Collection[str], suffixes: Collection[str]) -> Path | None:
    """Returns the file in `directory` with one of `stems` and one of `suffixes`, in any case and optionally gzipped.

    Raises:
        InputError: Several files match.
    """
    names = {(stem + suffix).lower() for stem in stems for suffix in suffixes}
    children = directory.iterdir() if directory.is_dir() else ()
    matches = sorted(path for path in children if path.name.lower().removesuffix(".gz") in names)
    if len(matches) > 1:
        raise InputError(
            f"{directory} holds {format_names(path.name for path in matches)}. Keep only one of them there."
        )
    return matches[0] if matches else None


class _LineLimitedStream(io.RawIOBase):
    """Reads `file`, and raises `InputError` as soon as a line exceeds `max_line_bytes`, before it is held in memory."""

    def __init__(self, file: IO[bytes], name: str, max_line_bytes: int) -> None:
        self._file = file
        self._name = name
        self._max_line_bytes = max_line_bytes
        self._line_number = 1
        self._line_bytes = 0
        self._blank_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), _BUFFER_BYTES))
        last_line_end = max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._line_bytes = self._line_bytes + len(data) if last_line_end < 0 else len(data) - last_line_end - 1
        self._line_number += data.count(b"\n")
        if self._line_bytes > self._max_line_bytes:
            raise InputError(
                f"line {self._line_number} of {self._name} is too long: the limit is {self._max_line_bytes:,} bytes."
            )
        self._blank_bytes = self._blank_bytes + len(data) if data.isspace() else 0
        if self._blank_bytes > _MAX_BLANK_BYTES:
            raise InputError(
                f"{self._name} has too much consecutive whitespace: the limit is {_MAX_BLANK_BYTES:,} bytes."
            )
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_file(path: Path, *, binary: bool = False, max_line_bytes: int | None = None) -> Iterator[IO[Any]]:
    """Opens `path` for reading, and converts decoding and decompression errors to `InputError`.

    Args:
        path: The file, which is decompressed if its name ends in `.gz`.
        binary: Whether to read bytes instead of UTF-8 text.
        max_line_bytes: If set, a longer line raises `InputError`, and the stream is not seekable.
    """
    opener: Any = gzip.open if is_gzip(path) else open
    try:
        with opener(path, "rb") as file:
            if max_line_bytes:
                file = io.BufferedReader(_LineLimitedStream(file, path.name, max_line_bytes), _BUFFER_BYTES)
            with file if binary else io.TextIOWrapper(file, encoding="utf-8-sig") as stream:
                yield stream
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path.name} is not a valid gzip file: {error}.") from error


def read_lines(path: Path, max_line_bytes: int | None = MAX_LINE_BYTES) -> Iterator[str]:
    """Yields the lines of the UTF-8 file at `path`, which may be gzipped, with their line endings."""
    with open_file(path, max_line_bytes=max_line_bytes) as file:
        yield from file


def get_document_line_limit(options: ReadOptions) -> int | None:
    """Returns `max_line_bytes` for JSON, GML and XML under `options.version`."""
    return MAX_DOCUMENT_LINE_BYTES if options.version >= 2 else None


def count_lines(path: Path) -> int:
    """Returns the number of lines in the file at `path`, without holding a line in memory."""
    line_count = 0
    last_character = "\n"
    with open_file(path) as file:
        while text := file.read(_BUFFER_BYTES):
            line_count += text.count("\n")
            last_character = text[-1]
    return line_count + (last_character != "\n")


def make_line_locator(line_numbers: Iterable[int], path: Path, unit: str = "line") -> Locator:
    """Returns a function that formats a row index as "line 12 of my.csv".

    Args:
        line_numbers: The line on which each row starts.
        path: The file that the rows come from.
        unit: The word for a line, which is "row" in a spreadsheet.
    """
    packed_numbers = array("q", line_numbers)
    return lambda row: f"{unit} {packed_numbers[row]} of {path.name}"


def split_into_chunks[Item](
    items: Iterable[Item], get_size: Callable[[Item], int] = lambda _: 0
) -> Iterator[list[Item]]:
    """Yields `items` in lists of bounded length and total size. An empty input gives one empty list.

    Args:
        items: One item for each record.
        get_size: Returns the approximate size of an item, in characters.
    """
    chunk: list[Item] = []
    chunk_size = 0
    for item in items:
        if len(chunk) == RECORDS_PER_CHUNK or chunk_size > _MAX_CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            chunk_size = 0
        chunk.append(item)
        chunk_size += get_size(item)
    yield chunk
