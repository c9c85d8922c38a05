"""Reads datasets of the Open Graph Benchmark (OGB): the directories raw/, split/ and optionally mapping/."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.raw_graphs import RawGraphs, split_into_columns
from shardgraph.graphs.containers.records import ReadOptions, Records, make_item_locator
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS
from shardgraph.graphs.readers.shared.array_files import (
    LabelFile,
    NumericFile,
    check_edge_index,
    check_graph_sizes,
    get_label_name,
    make_split_column,
)
from shardgraph.graphs.readers.shared.file_io import count_lines, find_file, split_into_chunks
from shardgraph.graphs.readers.tabular import read_table_chunks

LAYOUT = "OGB's raw/ directory"
_FEATURE_NAMES = {"node": "node_feat", "edge": "edge_attr"}


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has OGB's list of node counts."""
    return _find_raw_file(directory, "num-node-list") is not None


def count_records(directory: Path) -> int:
    """Returns the number of graphs in `directory`."""
    return count_lines(_require_raw_file(directory, "num-node-list"))


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graphs in `directory` in chunks."""
    n_node, n_edge = _read_graph_sizes(directory)
    edge_file = NumericFile(_require_raw_file(directory, "edge"))
    feature_files = {
        level: NumericFile(path) for level in ("node", "edge") if (path := _find_raw_file(directory, f"{level}-feat"))
    }
    label_files = {
        level: LabelFile(path, options)
        for level in ("graph", "node")
        if (path := _find_raw_file(directory, f"{level}-label"))
    }
    has_node_split = len(n_node) == 1 and "node" in label_files
    split_columns, notes = _read_splits(directory, int(n_node[0]) if has_node_split else len(n_node))
    mapping_rows = _read_mapping_rows(directory, len(n_node))

    graph_offset = 0
    for edge_counts in split_into_chunks(n_edge.tolist(), lambda edge_count: 8 * edge_count):
        graph_count = len(edge_counts)
        chunk = slice(graph_offset, graph_offset + graph_count)
        format_location = partial(_format_location, directory, graph_offset)
        row_counts = {"graph": graph_count, "node": int(n_node[chunk].sum()), "edge": sum(edge_counts)}
        edge_index = edge_file.read_integers(2, row_counts["edge"]).T
        check_edge_index(edge_index, n_node[chunk], n_edge[chunk], format_location)
        features = {
            level: split_into_columns(_FEATURE_NAMES[level], file.read_rows(row_counts[level]))
            for level, file in feature_files.items()
        }

        mapping = Table.from_rows(list(islice(mapping_rows, graph_count)), format_location)
        fields: dict[str, dict[str, Any]] = {"graph": dict(zip(mapping.names, mapping.cells, strict=True)), "node": {}}
        for level, label_file in label_files.items():
            fields[level][get_label_name(options)] = label_file.read_rows(row_counts[level])
        if has_node_split:
            fields["node"] |= split_columns
        else:
            fields["graph"] |= {name: column[chunk] for name, column in split_columns.items()}

        node_locator = make_item_locator("node", n_node[chunk], format_location)
        yield Records(
            format="OGB",
            table=Table.from_columns(fields["graph"], graph_count, format_location),
            errors=[None] * graph_count,
            graphs=RawGraphs(
                n_node[chunk], n_edge[chunk], edge_index, features.get("node", {}), features.get("edge", {})
            ),
            nodes=Table.from_columns(fields["node"], row_counts["node"], node_locator),
            key_columns={"graph": range(chunk.start, chunk.stop)},
            notes=notes,
        )
        graph_offset = chunk.stop
    for numeric_file in (edge_file, *feature_files.values()):
        numeric_file.check_exhausted()
    for label_file in label_files.values():
        label_file.check_exhausted()


def _format_location(directory: Path, graph_offset: int, row: int) -> str:
    return f"graph {graph_offset + row} of {directory.name}"


def _find_raw_file(directory: Path, stem: str) -> Path | None:
    return find_file(directory / "raw", [stem], [".csv"]) or find_file(directory, [stem], [".csv"])


def _require_raw_file(directory: Path, stem: str) -> Path:
    if (path := _find_raw_file(directory, stem)) is None:
        raise InputError(f"{directory} has no raw/{stem}.csv.")
    return path


def _read_graph_sizes(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the node count and the edge count of each graph in `directory`."""
    n_node = NumericFile(_require_raw_file(directory, "num-node-list")).read_integers(1)[:, 0]
    n_edge = NumericFile(_require_raw_file(directory, "num-edge-list")).read_integers(1)[:, 0]
    if len(n_node) != len(n_edge):
        raise InputError(
            f"{directory} has node counts for {len(n_node):,} graphs, but edge counts for {len(n_edge):,}."
        )
    check_graph_sizes(n_node, n_edge, partial(_format_location, directory, 0))
    return n_node, n_edge


def _read_splits(directory: Path, item_count: int) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    """Returns a column for each subdirectory of split/, and notes. The first is "split"; others keep their names."""
    columns: dict[str, list[str]] = {}
    notes: tuple[str, ...] = ()
    for split_directory in sorted((directory / "split").glob("[!.]*/")):
        split_indices = [
            (split, np.ravel(NumericFile(path).read_integers(1)))
            for stem, split in SPLIT_BY_ALIAS.items()
            if (path := find_file(split_directory, [stem], [".csv"]))
        ]
        if not split_indices:
            continue
        source = f"split/{split_directory.name}"
        column_name = split_directory.name if columns else "split"
        columns[column_name] = make_split_column(split_indices, item_count, source)
        notes = notes or (f"given split: {source} (data.split_column)",)
    return columns, notes


def _read_mapping_rows(directory: Path, graph_count: int) -> Iterator[dict[str, Any]]:
    """Yields the SMILES, id and named labels of each molecule, if mapping/mol.csv has `graph_count` rows."""
    path = find_file(directory / "mapping", ["mol"], [".csv"])
    if path and count_lines(path) == graph_count + 1:
        for table, _ in read_table_chunks(path, ["smiles"]):
            yield from (dict(zip(table.names, row, strict=True)) for row in zip(*table.cells, strict=True))
