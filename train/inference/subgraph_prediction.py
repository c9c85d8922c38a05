"""Predicts the nodes or pairs of large graphs from their subgraphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.graphs.subgraphs import CutGraphs

type Predict = Callable[[GraphSet, tuple[str, ...]], dict[str, Any]]
"""Returns the predictions for a set of graphs under the key "outputs", and its embeddings at each of the levels."""


def predict_from_subgraphs(
    predict: Predict, cut_graphs: CutGraphs, graphs: GraphSet, levels: tuple[str, ...]
) -> dict[str, Any]:
    """Returns what `predict` would for `graphs` and `levels`, from the subgraphs of `cut_graphs`."""
    if "pair" in levels:
        raise InputError("This run was trained on subgraphs, so it has no embedding for every pair of a graph.")
    embeds_pairs = bool(levels and graphs.pairs)
    outputs, node_embeddings = _predict_items(predict, cut_graphs, graphs, embeds=bool(levels) and not embeds_pairs)
    if embeds_pairs:  # A node is embedded in the subgraph around the pair that it forms with itself.
        nodes = compute_local_indices(graphs.n_node)
        labels = np.zeros((len(nodes), 0))
        diagonal = GraphSet(graphs.packed, graphs.ids, "pair", labels, PairIndex(graphs.n_node, np.stack([nodes] * 2)))
        diagonal = replace(diagonal, extra_groups=(diagonal,) * len(graphs.extra_groups))
        _, node_embeddings = _predict_items(predict, cut_graphs, diagonal, embeds=True)
    results = {"outputs": outputs}
    if node_embeddings is not None:
        sums = np.add.reduceat(node_embeddings, compute_offsets(graphs.n_node)[:-1], dtype=np.float64)
        embeddings = {"node": node_embeddings, "graph": (sums / graphs.n_node[:, None]).astype(np.float32)}
        results |= {level: embeddings[level] for level in levels}
    return results


def _predict_items(
    predict: Predict, cut_graphs: CutGraphs, graphs: GraphSet, embeds: bool
) -> tuple[Any, np.ndarray | None]:
    """Returns the prediction of each item of `graphs`, and if `embeds`, the embedding of its node or its first node."""
    arrays: list[np.ndarray] = []
    for chunk in cut_graphs.iterate_chunks(graphs):
        results = predict(chunk.graphs, ("node",) if embeds else ())
        values = [outputs[chunk.rows] for outputs in unpack_groups(results["outputs"])]
        if embeds:
            values.append(results["node"][compute_offsets(chunk.graphs.n_node)[:-1] if graphs.pairs else chunk.rows])
        arrays = arrays or [np.empty((len(graphs.labels), *value.shape[1:]), value.dtype) for value in values]
        for array, value in zip(arrays, values, strict=True):
            array[chunk.source_rows] = value
    embeddings = arrays.pop() if embeds else None
    return pack_groups(arrays), embeddings
