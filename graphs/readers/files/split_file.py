"""Reads a JSON or NPZ file with the indices of each split, and adds it to records as the field `split`."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.files.npz import load_arrays
from shardgraph.graphs.readers.shared.array_files import make_split_column
from shardgraph.graphs.readers.shared.file_io import MAX_DOCUMENT_LINE_BYTES, open_file
from shardgraph.graphs.sources.formats import get_format_suffix

SPLIT_FILE_SUFFIXES = (".json", ".npz")
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
PICKLE_REMEDY = "If you trust it, load it in Python, and save its arrays with numpy.savez('splits.npz', **splits)."
_SPLIT_FILE_STEM = re.compile(r"(?:.*[-_.])?splits?(?:[-_.].*)?")
_KEY_AFFIXES = re.compile(r"^(?:idx|index|indices)[-_]|[-_](?:idx|idxs|ids|index|indices)$")


def list_split_files(directory: Path, suffixes: tuple[str, ...] = SPLIT_FILE_SUFFIXES) -> list[Path]:
    """Returns the files in `directory` that have one of `suffixes` and a name such as splits or split_dict."""
    return sorted(
        path
        for path in directory.glob("[!.]*")
        if get_format_suffix(path) in suffixes and _SPLIT_FILE_STEM.fullmatch(path.name.lower())
    )


def list_adjacent_split_files(data_path: Path, config: DataConfig) -> list[Path]:
    """Returns the files of splits beside the file `data_path`, if `config` requires a given split by default names."""
    if config.split != "given" or config.split_column != DataConfig.split_column or not data_path.is_file():
        return []
    return [path for path in list_split_files(data_path.parent) if path != data_path]


def add_split_field(chunks: Iterator[Records], paths: list[Path], *, replaces_field: bool) -> Iterator[Records]:
    """Yields `chunks` with the split of each record, or of each node if there is only one graph.

    Args:
        chunks: All the records of a source. An invalid record has an index too.
        paths: The files of indices that were found. Exactly one is required, unless the records keep their split.
        replaces_field: Whether to apply the file to records that already define a split.

    Raises:
        InputError: The file is malformed, an index is out of range, or an item is in two splits.
    """
    first_chunks = list(islice(chunks, 2))
    first_chunk = first_chunks[0]
    has_split = first_chunk.splits or {"split", "split_0"} & set(map(normalize_name, first_chunk.field_names))
    if has_split and not replaces_field:
        yield from chain(first_chunks, chunks)
        return
    if len(paths) > 1:
        raise InputError(
            f"There are several files of splits: {format_names(path.name for path in paths)}. "
            "Set data.path to the data file, and data.split_file to one of them."
        )
    path = paths[0]
    indices = _read_split_indices(path)
    notes = (f"given split: {path.name} (data.split_file)",)
    if len(first_chunks) == len(first_chunk.errors) == len(first_chunk.valid_rows) == 1:
        node_count = int(first_chunk.graphs.n_node[0])
        nodes = first_chunk.nodes or Table([], [], node_count, "node {}".format)
        nodes = _set_split_column(nodes, make_split_column(indices.items(), node_count, path.name))
        yield replace(first_chunk, nodes=nodes, splits=None, notes=first_chunk.notes + notes)
        return

    offset = 0
    for chunk in chain(first_chunks, chunks):
        record_count = len(chunk.errors)
        local_indices = [
            (name, values[slice(*values.searchsorted([offset, offset + record_count]))])
            for name, values in indices.items()
        ]
        table = _set_split_column(chunk.table, make_split_column(local_indices, record_count, path.name, offset))
        yield replace(chunk, table=table, splits=None, notes=chunk.notes + notes)
        offset += record_count
    for name, values in indices.items():
        if values.size and values[-1] >= offset:
            raise InputError(
                f"The {name} split of {path.name} has the index {values[-1]:,}, but the data has {offset:,} records, "
                "which are numbered from 0."
            )


def _set_split_column(table: Table, cells: list[str]) -> Table:
    indices = [index for index, name in enumerate(table.names) if normalize_name(name) != "split"]
    return replace(
        table,
        names=[*(table.names[index] for index in indices), "split"],
        cells=[*(table.cells[index] for index in indices), cells],
    )


def _read_split_indices(path: Path) -> dict[str, Int[np.ndarray, " items"]]:
    """Returns the sorted indices in the file at `path`, by split name."""
    suffix = get_format_suffix(path)
    if suffix in PICKLE_SUFFIXES:
        raise InputError(f"{path.name} is a pickle, which is never opened because that can run code. {PICKLE_REMEDY}")
    if suffix not in SPLIT_FILE_SUFFIXES:
        raise InputError(f"data.split_file is {path.name}, but must be a .json or an .npz file.")
    if suffix == ".npz":
        content, pickled_names = load_arrays(path)
        if pickled_names:
            raise InputError(f"{format_names(pickled_names)} in {path.name} must be integers, not pickled objects.")
    else:
        with open_file(path, max_line_bytes=MAX_DOCUMENT_LINE_BYTES) as file:
            try:
                content = json.load(file)
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(f"{path.name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict) or not content:
        raise InputError(f'{path.name} must map each split to its indices, as in {{"train": [0, 2], "test": [1]}}.')
    return {
        _KEY_AFFIXES.sub("", key.strip().lower()): _convert_to_indices(values, f"{quote_text(key)} in {path.name}")
        for key, values in content.items()
    }


def _convert_to_indices(values: Any, location: str) -> Int[np.ndarray, " items"]:
    if isinstance(values, list) and all(type(value) in (int, float) for value in values):
        values = np.array(values, np.float64)
    is_vector = isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and values.squeeze().ndim <= 1
    if not is_vector or not ((values >= 0) & (values < 2**53) & (values == values.round())).all():
        raise InputError(f"{location} must be a list of indices, which are integers from 0.")
    return np.unique(values.astype(np.int64))
