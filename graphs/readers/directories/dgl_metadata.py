"""Parses meta.yaml of DGL's `CSVDataset`, which names the tables of a dataset and their id columns."""

from pathlib import Path
from typing import Any, NamedTuple

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.common.yaml_parsing import parse_yaml
from shardgraph.graphs.readers.shared.delimiter import DELIMITERS
from shardgraph.graphs.readers.shared.file_io import open_file
from shardgraph.graphs.sources.paths import DGL_METADATA_FILE, list_data_files

_MAX_CHARACTERS = 2**16
_ID_KEYS = {"node_data": ("node_id",), "edge_data": ("src_id", "dst_id"), "graph_data": ()}


class TableSpec(NamedTuple):
    """A table of nodes, edges or graphs. A column name that is None or empty is detected."""

    path: Path
    id_names: tuple[str, ...] = ()
    """The column of the node ids, or the columns of the source and the target."""
    graph_id_name: str | None = None


def has_metadata(directory: Path) -> bool:
    """Returns whether `directory` has a meta.yaml that is DGL's."""
    return (directory / DGL_METADATA_FILE).is_file() and b"edge_data" in _read_content(directory)


def read_metadata(directory: Path) -> dict[str, TableSpec]:
    """Returns the specs of the "node" and "edge" tables of `directory`, and of its "graph" table if it has one."""
    content = _read_content(directory)
    if len(content) > _MAX_CHARACTERS:
        raise InputError(f"{DGL_METADATA_FILE} is too long: the limit is {_MAX_CHARACTERS:,} bytes.")
    metadata = parse_yaml(content, DGL_METADATA_FILE)
    if not isinstance(metadata, dict) or not (metadata.get("node_data") and metadata.get("edge_data")):
        raise InputError(f"{DGL_METADATA_FILE} needs the keys node_data and edge_data.")
    if metadata.get("separator", ",") not in (*DELIMITERS, "\\t"):
        raise InputError(f"The separator in {DGL_METADATA_FILE} must be a comma, a semicolon, a tab or a pipe.")
    return {
        key.removesuffix("_data"): _parse_entry(metadata[key], key, directory) for key in _ID_KEYS if metadata.get(key)
    }


def _read_content(directory: Path) -> bytes:
    with open_file(directory / DGL_METADATA_FILE, binary=True) as file:
        return file.read(_MAX_CHARACTERS + 1)


def _parse_entry(value: Any, key: str, directory: Path) -> TableSpec:
    entries = value if isinstance(value, list) else [value]
    if len(entries) > 1:
        raise InputError(
            f"{key} in {DGL_METADATA_FILE} lists {len(entries)} types, but heterogeneous graphs are not read. "
            "Merge them into one table with a column for the type, and name that column in data.features."
        )
    entry = entries[0]
    allowed_keys = ["file_name", "graph_id_field", *(f"{name}_field" for name in _ID_KEYS[key])]
    if not isinstance(entry, dict) or "file_name" not in entry:
        raise InputError(f"{key} in {DGL_METADATA_FILE} needs a file_name.")
    if any(not isinstance(entry.get(name, ""), str) for name in allowed_keys):
        raise InputError(f"In {key} of {DGL_METADATA_FILE}, {format_names(allowed_keys)} must be text.")
    path = directory / entry["file_name"]
    # Only these files are part of the cache key.
    if path not in list_data_files(directory).values():
        raise InputError(
            f"{DGL_METADATA_FILE} names {quote_text(entry['file_name'])}, which is not a table in {directory}."
        )
    id_names = tuple(entry[f"{name}_field"] for name in _ID_KEYS[key] if f"{name}_field" in entry)
    if id_names:
        id_names = tuple(entry.get(f"{name}_field", name) for name in _ID_KEYS[key])
    return TableSpec(path, id_names, entry.get("graph_id_field"))
