"""Reads a directory with one file for each graph or molecule."""

from collections.abc import Iterator
from itertools import batched, groupby
from pathlib import Path

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers import read_local_path
from shardgraph.graphs.sources.formats import FILE_FORMATS, STRUCTURE_SUFFIXES, get_format_suffix

FILES_PER_CHUNK = 128
_FORMATS = [file_format for file_format in FILE_FORMATS if file_format.supports_file_per_graph]
LAYOUT = f"a file for each graph ({', '.join(file_format.suffixes[0] for file_format in _FORMATS)})"


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has a file whose format sets `supports_file_per_graph`."""
    return bool(_list_graph_files(directory))


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the records of each file in `directory`, in the order of the file names."""
    paths = _list_graph_files(directory)
    chunks = (chunk.add_file_key(path.name) for path in paths for chunk in read_local_path(path, options))
    has_structures = get_format_suffix(paths[0]) in STRUCTURE_SUFFIXES
    # Preprocessing has a fixed cost for each chunk, and these directories may have 100,000 small files.
    for is_small, group in groupby(chunks, lambda chunk: has_structures and len(chunk.errors) == 1):
        yield from map(Records.concatenate, batched(group, FILES_PER_CHUNK if is_small else 1))


def _list_graph_files(directory: Path) -> list[Path]:
    suffixes = {suffix for file_format in _FORMATS for suffix in file_format.suffixes}
    paths = sorted(path for path in directory.glob("[!.]*") if get_format_suffix(path) in suffixes)
    # A directory of ligands often has the structure of their receptor too.
    return [path for path in paths if get_format_suffix(path) not in STRUCTURE_SUFFIXES] or paths
