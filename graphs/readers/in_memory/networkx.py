"""Parses NetworkX's `Graph`, `DiGraph`, `MultiGraph` and `MultiDiGraph`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.shared.parsed_graph import (
    Fields,
    ParsedGraph,
    convert_fields,
    convert_to_builtin,
    pack_parsed_graphs,
    try_validate_graph,
)

_NODE_FEATURE_NAMES = ("node_feat", "x", "feat", "features")
_EDGE_FEATURE_NAMES = ("edge_attr", "weight")


def parse_graph(
    graph: Any, options: ReadOptions, node_feature_names: Sequence[str] = _NODE_FEATURE_NAMES
) -> ParsedGraph:
    """Parses a NetworkX graph. The edges of an undirected graph are added in both directions.

    Args:
        graph: The graph.
        options: An attribute that it names is a field and not a feature.
        node_feature_names: The first of these attributes that a node has gives the node features.
    """
    index_by_id = {node: index for index, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    reverse_edges = []
    if not graph.is_directed():
        reverse_edges = [(receiver, sender, data) for sender, receiver, data in edges if sender != receiver]
    edges += reverse_edges
    edge_index = [[index_by_id[edge[endpoint]] for edge in edges] for endpoint in (0, 1)]
    node_data = [data for _, data in graph.nodes(data=True)]
    edge_data = [data for *_, data in edges]
    node_key = _select_feature_attribute(node_data, node_feature_names, options)
    edge_key = _select_feature_attribute(edge_data, _EDGE_FEATURE_NAMES, options)
    node_features = {"node_feat": [_get_feature(data, node_key) for data in node_data]} if node_key else {}
    edge_features = {"edge_attr": [_get_feature(data, edge_key) for data in edge_data]} if edge_key else {}
    return ParsedGraph(
        graph_or_error=try_validate_graph(len(index_by_id), edge_index, node_features, edge_features),
        graph_fields=convert_fields(graph.graph),
        node_ids=list(graph),
        node_fields=[convert_fields(data, exclude=[node_key]) for data in node_data],
        edge_fields=[convert_fields(data, exclude=[edge_key]) for data in edge_data],
        directed=graph.is_directed(),
        reverse_edge_count=len(reverse_edges),
    )


def build_file_records(graphs: Sequence[Any], path: Path, format_name: str, options: ReadOptions) -> Records:
    """Converts the NetworkX graphs of a file to `Records`.

    In a file, scalar node attributes `x` and `y` are a drawing layout, and a `label` that is mostly unique is a node
    name. Neither becomes a feature or a label by default.

    Args:
        graphs: All graphs of the file.
        path: Names the file in messages.
        format_name: Names the format in messages.
        options: The options that the reader received.
    """
    has_layout = any(isinstance(x, int | float | str) for graph in graphs for _, x in graph.nodes(data="x"))
    has_node_names = all(_are_node_names([label for _, label in graph.nodes(data="label")]) for graph in graphs)
    node_feature_names = [name for name in _NODE_FEATURE_NAMES if not (has_layout and name == "x")]

    def format_location(row: int) -> str:
        return f"graph {row + 1} of {path.name}" if len(graphs) > 1 else f"the graph in {path.name}"

    parsed_graphs = [parse_graph(graph, options, node_feature_names) for graph in graphs]
    records = pack_parsed_graphs(parsed_graphs, format_location, format_name)
    structural_fields = records.structural_fields
    if has_layout:
        structural_fields += ("x", "y")
    if has_node_names:
        structural_fields += ("label",)
    keys: dict[str, Sequence[Any]] = {"graph": range(1, len(graphs) + 1)} if len(graphs) > 1 else {}
    return replace(records, structural_fields=structural_fields, key_columns=keys)


def _are_node_names(labels: Sequence[Any]) -> bool:
    distinct_strings = {label for label in labels if isinstance(label, str)}
    return 2 * len(distinct_strings) > len(labels) > 2


def _select_feature_attribute(rows: Sequence[Fields], candidates: Sequence[str], options: ReadOptions) -> str | None:
    """Returns the first of `candidates` that one of `rows` has and that `options` does not name."""
    field_names = set(options.requested_fields)
    return next((key for key in candidates if key not in field_names and any(key in row for row in rows)), None)


def _get_feature(data: Fields, key: str) -> Any:
    if key != "weight":
        return convert_to_builtin(data.get(key))
    # As in NetworkX's algorithms, a weight is numerical and defaults to 1.
    weight = convert_to_builtin(data.get(key, 1))
    return float(weight) if isinstance(weight, int) else weight
