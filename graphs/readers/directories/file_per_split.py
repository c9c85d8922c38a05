"""Reads a directory with a file, numbered shards or a subdirectory for each split."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.fields import find_field, make_missing_column_error
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS, SPLITS
from shardgraph.graphs.readers import import_reader, read_local_path
from shardgraph.graphs.readers.directories import file_per_graph
from shardgraph.graphs.readers.shared.file_io import find_file
from shardgraph.graphs.sources.formats import (
    STRUCTURE_SUFFIXES,
    XYZ_SUFFIXES,
    find_file_format,
    get_format_suffix,
    list_file_suffixes,
)
from shardgraph.graphs.sources.paths import SHARD_DIRECTORY, is_data_file

LAYOUT = "train, val and test files (such as train.csv or data/train-00000-of-00002.parquet)"
# A short number, as in train_0.csv, may be a fold. Joining folds would put test records in the training split.
_SHARD_NAME = re.compile(
    r"(?:(?P<prefix>.+?)[-_.])??"
    r"(?:(?P<index>\d{1,6})[-_]of[-_](?P<count>\d{1,6})|(?:part|shard|chunk)[-_.]?\d+|\d{4,6})(?:[-.].*)"
)
_SHARD_MARKER = re.compile(r"^[-_.]?(?:0|\d+[-_]of|part|shard|chunk)")

type _Group = tuple[str | None, list[Path]]
type _Sources = dict[str | None, list[Path]]
"""The files or the subdirectory of each split. The key is None for shards that name no split."""


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has shards, or a data file or a subdirectory that is named after a split."""
    return bool(_find_sources(directory)[0])


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the records of each split in `directory`. Each file must have all of `options.features`."""
    sources, notes = _find_sources(directory) if options.version >= 2 else (_find_split_files(directory), ())
    if not sources and file_per_graph.can_read(directory):
        yield from file_per_graph.read(directory, options)
        return
    for split, paths in (sources or _find_sources(directory)[0]).items():
        for path in paths:
            for chunk in read_local_path(path, options):
                for name in options.features:
                    if chunk.errors and not find_field(chunk, name):
                        raise make_missing_column_error(name, f"feature in {path.name}", chunk.field_names)
                chunk = replace(chunk.assign_split(split) if split else chunk, notes=notes + chunk.notes)
                yield chunk.add_file_key(path.name)


def _find_split_files(directory: Path) -> _Sources:
    """Returns the files that are named after a split. Structures count only if no other format does."""
    files: _Sources = {}
    for suffixes in (set(list_file_suffixes()).difference(STRUCTURE_SUFFIXES), set(STRUCTURE_SUFFIXES)):
        for split in SPLITS:
            stems = [name for name in SPLIT_BY_ALIAS if SPLIT_BY_ALIAS[name] == split]
            if path := find_file(directory, stems, suffixes):
                files[split] = [path]
        if files:
            break
    return files


def _find_sources(directory: Path) -> tuple[_Sources, tuple[str, ...]]:
    """Returns the sources in `directory`, or else in its `SHARD_DIRECTORY`, and a note about ignored shards."""
    files = _find_split_files(directory)
    shards_by_prefix = _group_shards(directory)
    groups: list[_Group] = list(files.items())
    ignored_names = []
    for prefix, paths in shards_by_prefix.items():
        if split := SPLIT_BY_ALIAS.get(re.split(r"[-_.]", prefix)[-1]):
            groups.append((split, paths))
        else:
            ignored_names.append(paths[0].name)
    trajectory_groups, trajectory_notes = _group_trajectories(directory, groups)
    groups += trajectory_groups
    if not groups:
        if file_per_graph.can_read(directory) and not any("-of-" in name for name in ignored_names):
            return {}, ()
        subdirectories = sorted(path for path in directory.glob("*/") if path.name in SPLIT_BY_ALIAS)
        groups = [(SPLIT_BY_ALIAS[path.name], [path]) for path in subdirectories]
    if not groups and shards_by_prefix:
        groups = [(None, paths) for paths in shards_by_prefix.values()]
        ignored_names = []
    if not groups and directory.name != SHARD_DIRECTORY and (directory / SHARD_DIRECTORY).is_dir():
        return _find_sources(directory / SHARD_DIRECTORY)

    sources: _Sources = {}
    for split, paths in sorted(groups, key=lambda group: (*SPLITS, None).index(group[0])):
        if split in sources:
            names = format_names([sources[split][0].name, paths[0].name])
            raise InputError(f"{directory} holds two sets of {split or 'data'} files: {names}. Keep only one there.")
        _check_shards_are_complete(paths)
        sources[split] = paths
    note = f"not read: the shards of {format_names(ignored_names)}, which are not named train, val or test"
    return sources, (*([note] if ignored_names else []), *trajectory_notes)


def _group_trajectories(directory: Path, groups: list[_Group]) -> tuple[list[_Group], tuple[str, ...]]:
    """Returns the files with a name such as train_300K.xyz that `groups` lack, and a note about unnamed ones."""
    used_paths = {path for _, paths in groups for path in paths}
    if not all(map(_is_trajectory, used_paths)):
        return [], ()
    new_groups: list[_Group] = []
    ignored_names = []
    for path in sorted(set(directory.glob("[!.]*")) - used_paths):
        splits = {SPLIT_BY_ALIAS.get(word) for word in re.split(r"[-_. ]", path.name.lower())} - {None}
        if len(splits) == 1 and _is_trajectory(path):
            new_groups.append((splits.pop(), [path]))
        elif get_format_suffix(path) in XYZ_SUFFIXES:
            ignored_names.append(path.name)
    note = f"not read: {format_names(ignored_names)}, without train, val or test in the name"
    return new_groups, (note,) if ignored_names and (groups or new_groups) else ()


def _is_trajectory(path: Path) -> bool:
    suffix = get_format_suffix(path)
    return suffix in XYZ_SUFFIXES or (suffix == ".npz" and import_reader("files.npz").is_trajectory(path))


def _group_shards(directory: Path) -> dict[str, list[Path]]:
    """Returns the shards in `directory` in numerical order, by the lowercase text before their number."""
    shards: dict[str, list[Path]] = {}
    paths = (path for path in directory.iterdir() if is_data_file(path.name) and not path.name.startswith("_"))
    for path in sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), path.name)):
        # my.sdf.csv is the label table of my.sdf.
        is_label_table = find_file_format(Path(path.name.removesuffix(".gz")).with_suffix(""))
        if (match := _SHARD_NAME.fullmatch(path.name.lower())) and not is_label_table:
            shards.setdefault(match["prefix"] or "", []).append(path)
    # A bare number may be a year or a size. Shard numbers start with zeros.
    return {
        prefix: paths for prefix, paths in shards.items() if _SHARD_MARKER.search(paths[0].name.lower()[len(prefix) :])
    }


def _check_shards_are_complete(paths: list[Path]) -> None:
    """Requires each shard that names such as train-00000-of-00003 announce, exactly once."""
    matches = [_SHARD_NAME.fullmatch(path.name.lower()) for path in paths]
    numbers = [(int(match["index"]), int(match["count"])) for match in matches if match and match["count"]]
    if not numbers:
        if len({find_file_format(path) and path.suffix.lower() for path in paths}) > 1:
            raise InputError(f"The shards {format_names(path.name for path in paths)} must have one format.")
        return
    first_index, shard_count = min(numbers)
    start = min(first_index, 1)
    if len(paths) != shard_count or sorted(numbers) != [(start + index, shard_count) for index in range(shard_count)]:
        raise InputError(
            f"{paths[0].name} is one of {shard_count} shards, but {paths[0].parent} holds {len(paths)}: "
            f"{format_names(path.name for path in paths)}. It must hold each shard exactly once."
        )
