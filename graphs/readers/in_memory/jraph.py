"""Parses a `jraph.GraphsTuple` of one graph or of a batch."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jraph
import numpy as np
from scipy import sparse

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.compact_columns import Matrix, convert_to_csr, densify_matrix
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.table import normalize_name
from shardgraph.graphs.features.coordinates import DEFAULT_COORDINATES
from shardgraph.graphs.labels.targets import DEFAULT_TARGETS
from shardgraph.graphs.readers.shared.parsed_graph import (
    Fields,
    ParsedGraph,
    convert_columns_to_rows,
    convert_fields,
    make_label_fields,
    try_validate_graph,
)

_UNNAMED = ""
"""The key of an array that is not in a dict."""

type _Arrays = dict[str, Matrix]


def parse_graphs(batch: jraph.GraphsTuple, options: ReadOptions) -> Iterator[ParsedGraph]:
    """Yields each graph of `batch`. Node and edge arrays are features, except labels and those that `options` names."""
    n_node = np.ravel(batch.n_node).tolist()
    n_edge = np.ravel(batch.n_edge).tolist()
    senders = np.ravel([] if batch.senders is None else batch.senders)
    receivers = np.ravel([] if batch.receivers is None else batch.receivers)
    if not all(isinstance(count, int) and count >= 0 for count in n_node + n_edge):
        raise InputError("A GraphsTuple's n_node and n_edge must be arrays of non-negative integers.")
    if len(n_node) != len(n_edge) or not len(senders) == len(receivers) == sum(n_edge):
        raise InputError("A GraphsTuple's n_node, n_edge, senders and receivers do not agree in length.")

    coordinate_names = DEFAULT_COORDINATES if options.coordinates is None else ()
    field_keys = set(map(normalize_name, (*options.requested_fields, *coordinate_names, *DEFAULT_TARGETS, "split")))
    node_arrays = _convert_to_arrays(batch.nodes, sum(n_node), "nodes")
    edge_arrays = _convert_to_arrays(batch.edges, sum(n_edge), "edges")
    graph_arrays = _convert_to_arrays(batch.globals, len(n_node), "globals")
    node_features, node_fields = _partition_arrays(node_arrays, field_keys, "node_feat")
    edge_features, edge_fields = _partition_arrays(edge_arrays, field_keys, "edge_attr")
    label_keys = set(map(normalize_name, options.targets or DEFAULT_TARGETS))
    has_node_or_edge_labels = any(normalize_name(name) in label_keys for name in (*node_fields, *edge_fields))
    graph_labels = None if has_node_or_edge_labels else graph_arrays.get(_UNNAMED)

    edge_index = np.stack([senders, receivers])
    node_rows = edge_rows = slice(0, 0)
    for graph, (node_count, edge_count) in enumerate(zip(n_node, n_edge, strict=True)):
        node_rows = slice(node_rows.stop, node_rows.stop + node_count)
        edge_rows = slice(edge_rows.stop, edge_rows.stop + edge_count)
        if graph_labels is None:
            graph_fields = convert_fields(_select_rows(graph_arrays, graph), exclude=[_UNNAMED])
        else:
            graph_fields = make_label_fields(graph_labels[graph], options.targets)
        yield ParsedGraph(
            graph_or_error=try_validate_graph(
                node_count,
                edge_index[:, edge_rows] - np.int64(node_rows.start),
                _select_rows(node_features, node_rows),
                _select_rows(edge_features, edge_rows),
            ),
            graph_fields=graph_fields,
            node_fields=convert_columns_to_rows(_select_rows(node_fields, node_rows), node_count),
            edge_fields=convert_columns_to_rows(_select_rows(edge_fields, edge_rows), edge_count),
        )


def _convert_to_arrays(tree: Any, row_count: int, attribute: str) -> _Arrays:
    """Converts `tree`, the value of the GraphsTuple's `attribute`, to a dict of arrays with `row_count` rows each."""
    message = f"A GraphsTuple's {attribute} must be an array, or a dict of arrays, of {row_count} rows."
    arrays = {}
    for name, leaf in (tree if isinstance(tree, Mapping) else {_UNNAMED: tree}).items():
        if leaf is None:
            continue
        try:
            array = convert_to_csr(leaf) if sparse.issparse(leaf) else np.asarray(leaf)
        except ValueError:
            raise InputError(message) from None
        if attribute == "globals" and row_count == 1 and array.shape[:1] != (1,):
            array = array[None]  # The label of a single graph often lacks the leading axis.
        if array.shape[:1] != (row_count,):
            raise InputError(message)
        arrays[str(name)] = densify_matrix(array) if attribute == "globals" else array
    return arrays


def _partition_arrays(arrays: _Arrays, field_keys: Collection[str], default_name: str) -> tuple[_Arrays, _Arrays]:
    """Splits `arrays` into features and fields. A single feature is renamed to `default_name`, as in other formats."""
    fields = {name: densify_matrix(values) for name, values in arrays.items() if normalize_name(name) in field_keys}
    features = {name: values for name, values in arrays.items() if name not in fields}
    if len(features) == 1:
        features = {default_name: next(iter(features.values()))}
    return features, fields


def _select_rows(arrays: _Arrays, rows: int | slice) -> Fields:
    return {name: values[rows] for name, values in arrays.items()}
