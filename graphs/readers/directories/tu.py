"""Reads datasets of the TUDataset collection: NAME_A.txt, NAME_graph_indicator.txt and so on."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.raw_graphs import Features, RawGraphs, split_into_columns
from shardgraph.graphs.containers.records import ReadOptions, Records, make_item_locator
from shardgraph.graphs.containers.segments import expand_ranges
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.array_files import LabelFile, NumericFile, check_graph_sizes, get_label_name
from shardgraph.graphs.readers.shared.file_io import find_file

LAYOUT = "a TU dataset's NAME_A.txt and NAME_graph_indicator.txt"
_INDICATOR_SUFFIX = "_graph_indicator.txt"

type _FileFinder = Callable[[str], Path | None]


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has a graph indicator file."""
    return bool(_list_indicator_files(directory))


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields all graphs in `directory` as one chunk."""
    indicator_path, *other_paths = _list_indicator_files(directory)
    if other_paths:
        raise InputError(f"{directory} holds several TU datasets. Put each in a separate directory.")
    dataset_name = indicator_path.name.partition(_INDICATOR_SUFFIX)[0]

    def find_dataset_file(stem: str) -> Path | None:
        return find_file(indicator_path.parent, [f"{dataset_name}_{stem}"], [".txt"])

    def format_location(graph: int) -> str:
        return f"graph {graph + 1} of {dataset_name}"

    graph_of_node = NumericFile(indicator_path).read_integers(1)[:, 0] - 1
    if not len(graph_of_node) or graph_of_node.min() < 0 or graph_of_node.max() >= len(graph_of_node):
        raise InputError(f"{indicator_path.name} must give each node's graph, numbered from 1.")
    edge_index = _read_edge_index(find_dataset_file("A"), graph_of_node, dataset_name)
    graph_of_edge = graph_of_node[edge_index[0]]
    n_node = np.bincount(graph_of_node)
    graph_count = len(n_node)
    n_edge = np.bincount(graph_of_edge, minlength=graph_count)
    check_graph_sizes(n_node, n_edge, format_location)

    # The files need not list nodes and edges graph by graph.
    node_order = np.argsort(graph_of_node, kind="stable")
    edge_order = np.argsort(graph_of_edge, kind="stable")
    local_node_index = np.empty_like(graph_of_node)
    local_node_index[node_order] = expand_ranges(np.zeros_like(n_node), n_node)

    node_features, node_fields = _read_features_and_fields(find_dataset_file, "node", node_order, options)
    edge_features, edge_fields = _read_features_and_fields(find_dataset_file, "edge", edge_order, options)
    graph_fields = _read_graph_fields(find_dataset_file, graph_count, options)
    yield Records(
        format="TU",
        table=Table.from_columns(graph_fields, graph_count, format_location),
        errors=[None] * graph_count,
        graphs=RawGraphs(n_node, n_edge, local_node_index[edge_index[:, edge_order]], node_features, edge_features),
        nodes=Table.from_columns(node_fields, len(node_order), make_item_locator("node", n_node, format_location)),
        edges=Table.from_columns(edge_fields, len(edge_order), make_item_locator("edge", n_edge, format_location)),
        key_columns={"graph": range(1, graph_count + 1)},
        node_ids=(node_order + 1).tolist(),
    )


def _list_indicator_files(directory: Path) -> list[Path]:
    pattern = f"[!.]*{_INDICATOR_SUFFIX}*"
    return sorted(directory.glob(pattern)) or sorted(directory.glob(f"raw/{pattern}"))


def _read_edge_index(path: Path | None, graph_of_node: np.ndarray, dataset_name: str) -> np.ndarray:
    """Returns the edges at `path` as [2, edges], with nodes numbered from 0 across all graphs."""
    if path is None:
        raise InputError(f"There is no {dataset_name}_A.txt, the list of edges.")
    edge_index = NumericFile(path).read_integers(2).T - 1
    is_out_of_range = ((edge_index < 0) | (edge_index >= len(graph_of_node))).any(axis=0)
    if is_out_of_range.any():
        row_number = is_out_of_range.argmax() + 1
        raise InputError(f"row {row_number} of {path.name} has a node outside 1 to {len(graph_of_node):,}.")
    crosses_graphs = graph_of_node[edge_index[0]] != graph_of_node[edge_index[1]]
    if crosses_graphs.any():
        raise InputError(f"row {crosses_graphs.argmax() + 1} of {path.name} joins nodes of two graphs.")
    return edge_index


def _read_features_and_fields(
    find_dataset_file: _FileFinder, level: str, row_order: np.ndarray, options: ReadOptions
) -> tuple[Features, dict[str, Any]]:
    """Reads the labels and attributes of `level` in `row_order`. Those that `options` names are fields."""
    features: Features = {}
    fields: dict[str, Any] = {}
    for name in (f"{level}_label", f"{level}_attribute"):
        if (path := find_dataset_file(f"{name}s")) is None:
            continue
        file = NumericFile(path)
        values = file.read_rows(len(row_order))[row_order]
        file.check_exhausted()
        if name in options.requested_fields:
            fields[name] = values.tolist()
        else:
            features |= split_into_columns(name, values if name.endswith("label") else values.astype(float))
    return features, fields


def _read_graph_fields(find_dataset_file: _FileFinder, graph_count: int, options: ReadOptions) -> dict[str, Any]:
    """Reads the graph labels and graph attributes. The first that exists becomes the label."""
    fields: dict[str, Any] = {}
    for name in ("graph_label", "graph_attribute"):
        if path := find_dataset_file(f"{name}s"):
            file = LabelFile(path, options)
            field_name = name if fields else get_label_name(options)
            fields[field_name] = file.read_rows(graph_count)
            file.check_exhausted()
    return fields
