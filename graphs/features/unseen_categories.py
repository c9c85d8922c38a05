"""Finds the inputs of prediction that have a category which did not occur in training."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.features.transform import FeatureTransform


def describe_unseen_categories(
    raw_graphs: RawGraphs, graphs: GraphSet, transforms: Mapping[str, FeatureTransform]
) -> np.ndarray | None:
    """Returns a message or "" for each row of `graphs.labels`, or None if no category is out of vocabulary.

    A node has a message if it or one of its edges or pairs has an unseen category, and a graph or a pair has one
    if any of its nodes does.

    Args:
        raw_graphs: The untransformed features of all of `graphs`, with coalesced edges.
        graphs: The same graphs, encoded.
        transforms: The transforms that encoded them, by "node", "edge" and "pair".
    """
    messages = [""]
    n_node = raw_graphs.n_node
    node_codes = np.zeros(n_node.sum(), np.int64)  # Indices into `messages`.
    features_by_level = {
        "pair": raw_graphs.pair_features,
        "edge": raw_graphs.edge_features,
        "node": raw_graphs.node_features,
    }
    for field_level, features in features_by_level.items():
        if not features:
            continue
        categories = graphs.packed.arrays[f"{field_level}_categories"]
        for name, rows in transforms[field_level].find_unseen_rows(categories).items():
            values, value_indices = np.unique(features[name][rows], return_inverse=True)
            node_codes[_get_node_indices(raw_graphs, field_level, rows)] = len(messages) + value_indices
            messages += [f"unseen category: {value!r} in the {field_level} feature {name}" for value in values.tolist()]
    if len(messages) == 1:
        return None
    if graphs.pairs:
        item_codes = node_codes[graphs.pairs.compute_global_indices(n_node)].max(axis=0)
    elif graphs.level == "node":
        item_codes = node_codes
    else:
        item_codes = np.maximum.reduceat(node_codes, graphs.packed.node_offsets[:-1])
    return np.array(messages, object)[item_codes]


def _get_node_indices(graphs: RawGraphs, field_level: str, rows: np.ndarray) -> Int[np.ndarray, "*ends rows"]:
    """Returns the node `rows` themselves, or both nodes of each of the edge or pair `rows`."""
    if field_level == "node":
        return rows
    is_edge = field_level == "edge"
    pairs = PairIndex(graphs.n_edge, graphs.edge_index) if is_edge else PairIndex.make_all_pairs(graphs.n_node)
    return pairs.compute_global_indices(graphs.n_node)[:, rows]
