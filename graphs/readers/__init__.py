"""Selects and runs the reader of a source.

`graphs/sources/formats.py` is the registry of readers, and `interface.py` describes what a reader defines.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.readers.interface import DirectoryReader, ExampleReader, FileReader
from shardgraph.graphs.sources.formats import DIRECTORY_READERS, EXAMPLES, find_file_format, list_file_suffixes
from shardgraph.graphs.sources.paths import get_base_directory

if TYPE_CHECKING:
    from shardgraph.graphs.containers.records import ReadOptions, Records


def read_source(
    graphs: Any, source: str | None, options: "ReadOptions", reader: ClassSpec | None = None
) -> Iterator["Records"]:
    """Yields records in one or more chunks.

    Args:
        graphs: In-memory graphs or SMILES strings, which are read if `source` is None.
        source: A local path, a URL or the name of an example.
        options: Passed to the reader.
        reader: The value of `data.reader`, which reads a path or a URL in place of the built-in readers.
    """
    from shardgraph.graphs.sources.fetch import fetch_source

    if source is None:
        yield from _finalize_chunks(import_reader("in_memory").read(graphs, options), options)
    elif source.startswith("example:"):
        yield from _read_example(source, options)
    else:
        with fetch_source(source, has_custom_reader=reader is not None) as path:
            yield from read_fetched_source(source, path, options, reader)


def read_fetched_source(
    source: str, path: Path, options: "ReadOptions", reader: ClassSpec | None = None
) -> Iterator["Records"]:
    """Reads `path`, the local copy of `source`, and records the directory that paths in the data are relative to."""
    from shardgraph.graphs.readers.custom import read_with_class

    base_directory = get_base_directory(source, path)
    chunks = read_with_class(reader, path, options) if reader else read_local_path(path, options)
    return (replace(chunk, base_directory=base_directory) for chunk in _finalize_chunks(chunks, options))


def read_local_path(path: Path, options: "ReadOptions") -> Iterator["Records"]:
    """Reads the file or directory `path` with the reader that its suffix or layout selects.

    Args:
        path: A local file or directory in one of the built-in formats.
        options: The options that a custom reader received.
    """
    reader = _select_directory_reader(path) if path.is_dir() else _select_file_reader(path)
    chunks = reader.read(path, options)
    if hasattr(reader, "count_records"):
        return _track_progress(chunks, path, reader.count_records)
    return chunks


def import_reader(module_name: str) -> Any:
    """Imports the reader `module_name`, which is relative to this package."""
    return import_module(f"{__name__}.{module_name}")


def _finalize_chunks(chunks: Iterator["Records"], options: "ReadOptions") -> Iterator["Records"]:
    """Applies the rules that all formats share to `chunks`: the limit on empty nodes, and split masks."""
    from shardgraph.graphs.readers.shared.node_limit import EmptyNodeCounter
    from shardgraph.graphs.readers.shared.split_masks import convert_split_masks

    node_counter = EmptyNodeCounter(options)
    for chunk in chunks:
        node_counter.add_records(chunk)
        yield convert_split_masks(chunk, options)


def _select_file_reader(path: Path) -> FileReader:
    file_format = find_file_format(path)
    if file_format is None:
        raise InputError(f"Cannot read {path.name}: the formats are {', '.join(list_file_suffixes())}, also with .gz.")
    return import_reader(file_format.module)


def _select_directory_reader(directory: Path) -> DirectoryReader:
    layouts = []
    for reader in map(import_reader, DIRECTORY_READERS):
        if reader.can_read(directory):
            return reader
        layouts.append(reader.LAYOUT)
    raise InputError(f"The directory {directory} must hold one of: {'; '.join(layouts)}.")


def _read_example(source: str, options: "ReadOptions") -> Iterator["Records"]:
    for name, module_name in EXAMPLES.items():
        if match := re.fullmatch(name.replace("N", "([0-9]{1,12})"), source):
            reader: ExampleReader = import_reader(module_name)
            return reader.read(options, *map(int, match.groups()))
    raise InputError(
        f"There is no {quote_text(source)}. The examples are {format_names(EXAMPLES)}, where N counts nodes or graphs."
    )


def _track_progress(
    chunks: Iterator["Records"], path: Path, count_records: Callable[[Path], int | None]
) -> Iterator["Records"]:
    """Yields `chunks`, and shows a progress bar for `path` if there is more than one."""
    first_chunk = next(chunks)
    record_count = len(first_chunk.errors)
    yield first_chunk
    del first_chunk  # Frees it before the next chunk is read.
    second_chunk = next(chunks, None)
    if second_chunk is None:
        return
    from shardgraph.common.console import open_progress_bar

    with open_progress_bar("record", record_count, count_records(path)) as update_progress:
        for chunk in chain([second_chunk], chunks):
            yield chunk
            record_count += len(chunk.errors)
            update_progress(record_count, f"of {path.name}")
