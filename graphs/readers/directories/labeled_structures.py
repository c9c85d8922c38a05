"""Reads a directory with a file for each structure and a table of labels, as datasets of crystals are published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table, make_component_names, normalize_name
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS, SPLITS
from shardgraph.graphs.readers import read_local_path
from shardgraph.graphs.readers.directories.file_per_graph import FILES_PER_CHUNK
from shardgraph.graphs.readers.tabular import read_table
from shardgraph.graphs.readers.tabular.delimited import read_matrix
from shardgraph.graphs.sources.formats import (
    DELIMITED_SUFFIXES,
    STRUCTURE_SUFFIXES,
    TABLE_SUFFIXES,
    get_format_stem,
    get_format_suffix,
)
from shardgraph.graphs.sources.paths import STRUCTURE_SUBDIRECTORIES, is_document

LAYOUT = "CIF, PDB or XYZ files with a table of labels that has a column of their names"


class _LabelTable(NamedTuple):
    path: Path
    table: Table
    id_index: int
    """The index of the column that names the files."""

    @property
    def split(self) -> str | None:
        """The split that the table is named after, if any."""
        return SPLIT_BY_ALIAS.get(get_format_stem(self.path).lower())


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has structure files, and a table that names some of them."""
    files = _index_structure_files(directory)
    return bool(files and _find_label_tables(directory, files, ()))


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields a record for each row of the table, or of the train, val and test tables."""
    files = _index_structure_files(directory)
    tables = _find_label_tables(directory, files, options.requested_fields)
    tables.sort(key=lambda labels: (*SPLITS, None).index(labels.split))
    if len(tables) > 1 and not all(labels.split for labels in tables):
        raise InputError(
            f"{directory} has several tables of labels: {format_names(labels.path.name for labels in tables)}. "
            "Keep one, or name them train, val and test."
        )
    table_paths = [_resolve_files(labels, files, directory) for labels in tables]
    unlisted_paths = sorted({path for paths in files.values() for path in paths}.difference(*table_paths))
    notes: tuple[str, ...] = ()
    if unlisted_paths and not options.is_prediction:
        notes = (f"not read: {format_names((path.name for path in unlisted_paths), 3)}, which no table lists",)
    for labels, paths in zip(tables, table_paths, strict=True):
        for rows in batched(range(len(paths)), FILES_PER_CHUNK):
            records = _add_labels(_read_files([paths[row] for row in rows], options), labels, rows)
            yield replace(records.assign_split(labels.split) if labels.split else records, notes=notes + records.notes)
    if options.is_prediction:
        yield from (_read_files([path], options) for path in unlisted_paths)


def _index_structure_files(directory: Path) -> dict[str, list[Path]]:
    """Returns the structure files by each lowercase name that a table may use, with and without the suffix."""
    files: dict[str, list[Path]] = {}
    for parent in (directory, *(directory / name for name in STRUCTURE_SUBDIRECTORIES)):
        for path in sorted(parent.glob("[!.]*")):
            if get_format_suffix(path) in STRUCTURE_SUFFIXES and get_format_stem(path).lower() not in SPLIT_BY_ALIAS:
                for name in {get_format_stem(path).lower(), path.name.lower(), path.name.lower().removesuffix(".gz")}:
                    files.setdefault(name, []).append(path)
    return files


def _make_file_key(cell: str) -> str:
    return cell.replace("\\", "/").rpartition("/")[2].lower()


def _find_label_tables(directory: Path, files: Mapping[str, list[Path]], names: Sequence[str]) -> list[_LabelTable]:
    """Returns the tables in `directory` with a column that names some of `files`. `names` identify the header."""
    tables = []
    for path in sorted(directory.glob("[!.~]*")):
        suffix = get_format_suffix(path)
        if suffix not in TABLE_SUFFIXES or is_document(path.name):
            continue
        try:
            table, _ = read_table(path, names)
        except InputError:
            if suffix == ".txt":  # It may be prose or a log.
                continue
            raise
        if suffix in DELIMITED_SUFFIXES and len(table.names) > 1 and _make_file_key(table.names[0]) in files:
            table = _read_table_without_header(path)
        scores = [
            sum(key in files for key in set(map(_make_file_key, table.get_column(index).cells)))
            for index in range(len(table.names))
        ]
        if any(scores):
            best_indices = [index for index, score in enumerate(scores) if score == max(scores)]
            # A column of row numbers matches numbered files as well as the column of their names does.
            named_indices = [index for index in best_indices if table.names[index] and table.names[index] != "index"]
            tables.append(_LabelTable(path, table, (named_indices or best_indices)[0]))
    return tables


def _read_table_without_header(path: Path) -> Table:
    """Reads a table such as CGCNN's id_prop.csv. Its columns are `id`, and then `y` or `y_0`, `y_1` and so on."""
    table = read_matrix(path)
    return replace(table, names=["id", *make_component_names("y", len(table.names) - 1)])


def _resolve_files(labels: _LabelTable, files: Mapping[str, list[Path]], directory: Path) -> list[Path]:
    """Returns the file that each row of `labels` names."""
    paths = []
    for row, cell in enumerate(labels.table.get_column(labels.id_index).cells):
        matches = files.get(_make_file_key(cell), [])
        matches = [path for path in matches if cell in (path.name, get_format_stem(path))] or matches
        if len(matches) != 1:
            actual = f"the files {format_names(path.name for path in matches)}" if matches else "no such file"
            raise InputError(
                f"{labels.table.format_location(row)} names {quote_text(cell)}, but {directory} has {actual}."
            )
        paths.append(matches[0])
    return paths


def _read_files(paths: Sequence[Path], options: ReadOptions) -> Records:
    chunks = []
    for path in paths:
        records = Records.concatenate(list(read_local_path(path, options)))
        if len(records.errors) != 1:
            raise InputError(f"{path.name} has {len(records.errors):,} structures, but a row of labels describes one.")
        chunks.append(records.add_file_key(path.name))
    return Records.concatenate(chunks)


def _add_labels(records: Records, labels: _LabelTable, rows: Sequence[int]) -> Records:
    """Returns `records` with the `rows` of `labels` as fields, which replace the files' fields of the same name."""
    table, file_table = labels.table.take(rows), records.table
    label_keys = set(map(normalize_name, table.names))
    file_table = file_table.select_columns(set(map(normalize_name, file_table.names)) - label_keys)
    merged_table = replace(
        table,
        names=[*table.names, *file_table.names],
        cells=[*table.cells, *file_table.cells],
        format_location=lambda row: f"{file_table.format_location(row)} ({table.format_location(row)})",
    )
    structural_fields = (*records.structural_fields, table.names[labels.id_index])
    return replace(records, table=merged_table, structural_fields=structural_fields)
