"""Reads a directory with one data file and the indices of its splits, as benchmarks are published."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers import read_local_path
from shardgraph.graphs.readers.files.split_file import (
    PICKLE_REMEDY,
    PICKLE_SUFFIXES,
    add_split_field,
    list_split_files,
)
from shardgraph.graphs.sources.paths import is_data_file, is_document

LAYOUT = "one data file with the indices of its splits (such as data.csv and splits.json)"


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has a file of splits, and one data file there or in raw/."""
    has_split_file = list_split_files(directory) or list_split_files(directory, PICKLE_SUFFIXES)
    return bool(has_split_file) and len(_list_data_files(directory)) == 1


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the records of the data file in `directory`, with their splits."""
    chunks = read_local_path(_list_data_files(directory)[0], options)
    if split_files := list_split_files(directory):
        return add_split_field(chunks, split_files, replaces_field=False)
    note = f"not read: {list_split_files(directory, PICKLE_SUFFIXES)[0].name}, being a pickle. {PICKLE_REMEDY}"
    return (replace(chunk, notes=(*chunk.notes, note)) for chunk in chunks)


def _list_data_files(directory: Path) -> list[Path]:
    split_files = list_split_files(directory)
    return [
        path
        for path in (*directory.iterdir(), *directory.glob("raw/*"))
        if is_data_file(path.name) and path not in split_files and not is_document(path.name)
    ]
