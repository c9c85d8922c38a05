"""Converts graphs with per-node and per-edge attributes, such as those of NetworkX, PyG and jraph, to `Records`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardgraph.common.errors import RecordError
from shardgraph.graphs.containers.records import Records, make_item_locator
from shardgraph.graphs.containers.segments import expand_ranges
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.file_io import Locator
from shardgraph.graphs.readers.shared.graph_validation import ValidatedGraph, pack_graphs, validate_graph

type Fields = dict[str, Any]


@dataclass(frozen=True)
class ParsedGraph:
    """One record, with the fields that may become labels or named features.

    Attributes:
        graph_or_error: The graph, or the reason that the record has none.
        graph_fields: The graph-level fields.
        node_ids: The id of each node in the source. Defaults to the node indices.
        node_fields: The fields of each node, if there are any.
        edge_fields: The fields of each edge, if there are any.
        directed: Whether the source declares the graph as directed.
        reverse_edge_count: Number of trailing edges that the reader added as reverses of the source's edges.
    """

    graph_or_error: ValidatedGraph | str
    graph_fields: Fields = field(default_factory=dict)
    node_ids: Sequence[Any] = ()
    node_fields: Sequence[Fields] = ()
    edge_fields: Sequence[Fields] = ()
    directed: bool = False
    reverse_edge_count: int = 0


def try_validate_graph(
    node_count: int | None, edge_index: Any, node_features: Fields, edge_features: Fields
) -> ValidatedGraph | str:
    """Returns the result of `validate_graph` for the same arguments, or its error message."""
    try:
        return validate_graph(node_count, edge_index, node_features, edge_features)
    except RecordError as error:
        return str(error)


def pack_parsed_graphs(
    graphs: Sequence[ParsedGraph], format_location: Locator, format_name: str = "Python graphs"
) -> Records:
    """Concatenates parsed graphs into `Records`.

    Args:
        graphs: The records of one chunk, including invalid ones.
        format_location: Formats an index into `graphs` for messages.
        format_name: Names the format in messages.
    """
    table = Table.from_rows([graph.graph_fields for graph in graphs], format_location)
    records = pack_graphs(format_name, table, [graph.graph_or_error for graph in graphs])
    valid_graphs = [graphs[row] for row in records.valid_rows]
    n_node = records.graphs.n_node
    n_edge = records.graphs.n_edge
    node_ids: list[Any] = []
    node_rows: list[Fields] = []
    edge_rows: list[Fields] = []
    for graph, node_count, edge_count in zip(valid_graphs, n_node.tolist(), n_edge.tolist(), strict=True):
        node_ids += graph.node_ids or range(node_count)
        node_rows += graph.node_fields or [{}] * node_count
        edge_rows += graph.edge_fields or [{}] * edge_count
    node_locator = make_item_locator("node", n_node, records.valid_table.format_location)
    edge_locator = make_item_locator("edge", n_edge, records.valid_table.format_location)
    reverse_edge_counts = np.array([graph.reverse_edge_count for graph in valid_graphs], int)
    return replace(
        records,
        nodes=Table.from_rows(node_rows, node_locator),
        edges=Table.from_rows(edge_rows, edge_locator),
        # Numbers each graph's edges so that its first reverse edge is 0.
        reverse_edge_mask=expand_ranges(reverse_edge_counts - n_edge, n_edge) >= 0,
        node_ids=node_ids,
        directed=any(graph.directed for graph in valid_graphs),
    )


def make_label_fields(label: Any, targets: Sequence[str]) -> Fields:
    """Returns `label` as fields. Unless it is a mapping, its values are named after `targets`, or else "y"."""
    if isinstance(label, Mapping):
        return convert_fields(label)
    label = convert_to_builtin(label)
    if len(targets) > 1 and isinstance(label, list) and len(label) == len(targets):
        return dict(zip(targets, label, strict=True))
    return {targets[0] if len(targets) == 1 else "y": label}


def convert_to_builtin(value: Any) -> Any:
    """Returns `value` with its arrays and tuples converted to lists, recursively."""
    if isinstance(value, tuple | list):
        return [convert_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def convert_fields(fields: Mapping[Any, Any], exclude: Collection[str | None] = ()) -> Fields:
    """Returns `fields` with string keys and built-in values, without the keys in `exclude`."""
    return {str(name): convert_to_builtin(value) for name, value in fields.items() if name not in exclude}


def convert_columns_to_rows(arrays: Mapping[str, np.ndarray], row_count: int) -> list[Fields]:
    """Returns a dict for each of the `row_count` rows of `arrays`."""
    if not arrays:
        return [{}] * row_count
    columns = (values.tolist() for values in arrays.values())
    return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
