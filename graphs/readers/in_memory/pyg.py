"""Parses PyTorch Geometric's `Data` and `Batch`. They are duck-typed, so PyTorch is never imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.readers.shared.array_files import pop_split_columns
from shardgraph.graphs.readers.shared.graph_validation import PAIR_INDEX_FIELD, PAIR_LABEL_FIELD
from shardgraph.graphs.readers.shared.parsed_graph import (
    ParsedGraph,
    convert_columns_to_rows,
    convert_fields,
    try_validate_graph,
)


def is_pyg_data(item: Any) -> bool:
    """Returns whether `item` has the interface of PyG's `Data`."""
    return hasattr(type(item), "to_dict") and hasattr(type(item), "edge_stores")


def parse_graphs(item: Any, options: ReadOptions) -> Iterator[ParsedGraph]:
    """Yields each graph of `item`, a `Data` or a `Batch`. An attribute that `options` names is not a feature."""
    if hasattr(type(item), "to_homogeneous"):
        raise InputError("A HeteroData has several node types, which are not supported. Pass its to_homogeneous().")
    for data in item.to_data_list() if hasattr(type(item), "to_data_list") else [item]:
        yield _parse_data(data, options)


def _parse_data(data: Any, options: ReadOptions) -> ParsedGraph:
    attributes = {
        name: _convert_tensor(value, is_node_feature=name == "x" and name not in options.requested_fields)
        for name, value in data.to_dict().items()
        if name != "num_nodes"
    }
    edge_index = attributes.pop("edge_index", np.zeros((2, 0), np.int64))
    node_count = data.num_nodes or 0
    edge_count = np.shape(edge_index)[-1]

    def pop_features(name: str, candidates: tuple[str, ...]) -> dict[str, Any]:
        key = next((key for key in candidates if key in attributes and key not in options.requested_fields), None)
        return {name: attributes.pop(key)} if key else {}

    node_features = pop_features("node_feat", ("x", "z"))
    edge_features = pop_features("edge_attr", ("edge_attr", "edge_weight"))
    node_fields = {name: np.array(column) for name, column in pop_split_columns(attributes, node_count).items()}
    edge_fields = {}
    for name, value in list(attributes.items()):
        if not isinstance(value, np.ndarray) or not value.ndim:
            continue
        is_pair_field = name in (PAIR_INDEX_FIELD, PAIR_LABEL_FIELD)
        describes_pairs = is_pair_field and PAIR_INDEX_FIELD in attributes
        if name.startswith("edge_") and len(value) == edge_count and not describes_pairs:
            edge_fields[name] = attributes.pop(name)
        elif name == "pos" and len(value) == node_count:
            node_fields[name] = attributes.pop(name)
        elif len(value) == 1 and value.ndim == 2 and node_count > 1 and not is_pair_field:
            attributes[name] = value[0]  # Graph labels have shape [1, targets].
    return ParsedGraph(
        graph_or_error=try_validate_graph(node_count, edge_index, node_features, edge_features),
        graph_fields=convert_fields(attributes),
        node_fields=convert_columns_to_rows(node_fields, node_count),
        edge_fields=convert_columns_to_rows(edge_fields, edge_count),
    )


def _convert_tensor(value: Any, *, is_node_feature: bool) -> Any:
    """Returns `value` as a NumPy array if it is a tensor, and unchanged otherwise.

    A sparse matrix becomes a SciPy array if it `is_node_feature`.
    """
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    is_sparse = "sparse" in str(getattr(tensor, "layout", ""))
    if is_node_feature and is_sparse and (tensor.sparse_dim(), tensor.dim()) == (2, 2):
        entries = tensor.to_sparse_coo().coalesce()
        values = _convert_dense_tensor(entries.values())
        return sparse.coo_array((values, tuple(entries.indices().numpy())), shape=tuple(tensor.shape))
    return _convert_dense_tensor(tensor.to_dense())


def _convert_dense_tensor(tensor: Any) -> np.ndarray:
    # NumPy has no bfloat16. The other floats stay as they are only in float32, which saves a copy of large features.
    needs_cast = tensor.is_floating_point() and str(getattr(tensor, "dtype", "")) != "torch.float32"
    return (tensor.double() if needs_cast else tensor).numpy()
