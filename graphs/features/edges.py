"""Coalescing and symmetrization of edges, which are the same for every format."""

from collections import Counter
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import Features, RawGraphs
from shardgraph.graphs.containers.segments import compute_offsets


def coalesce_edges(graphs: RawGraphs, directed: bool) -> tuple[RawGraphs, Counter[str]]:
    """Sorts the edges and removes duplicates. The result does not depend on the order of the input edges.

    Of duplicate edges, the one whose features sort first is retained. A self-loop is retained once.

    Args:
        graphs: The graphs as they were read.
        directed: If False, an edge without a reverse edge gets one with the same features.

    Returns:
        The graphs, and the counts of "distinct", "one_way" and "repeated" edges and of "self_loops".
    """
    edges = PairIndex(graphs.n_edge, graphs.edge_index)
    node_count = max(int(graphs.n_node.sum()), 1)
    senders, receivers = edges.compute_global_indices(graphs.n_node)
    keys = senders * node_count + receivers

    # For each output edge, the index of the input edge that supplies its features.
    source_indices = _sort_distinct_edges(keys, graphs.edge_features)
    duplicate_count = len(keys) - len(source_indices)
    keys = keys[source_indices]

    one_way_count = 0
    if not directed and len(source_indices):
        senders, receivers = np.divmod(keys, node_count)
        reverse_keys = receivers * node_count + senders
        # With sorted operands, the search and the merge read memory sequentially, and take linear time.
        reverse_order = np.argsort(reverse_keys)
        reverse_keys = reverse_keys[reverse_order]
        is_one_way = keys[np.searchsorted(keys, reverse_keys).clip(max=len(keys) - 1)] != reverse_keys
        one_way_count = int(is_one_way.sum())
        keys = np.concatenate([keys, reverse_keys[is_one_way]])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        source_indices = np.concatenate([source_indices, source_indices[reverse_order[is_one_way]]])[order]

    node_offsets = compute_offsets(graphs.n_node)
    n_edge = np.diff(keys.searchsorted(node_offsets * node_count))
    edge_index = np.empty((2, len(keys)), np.int64)
    np.divmod(keys, node_count, out=(edge_index[0], edge_index[1]))
    edge_index -= node_offsets[:-1].repeat(n_edge)
    edge_index = edge_index.astype(graphs.edge_index.dtype, copy=False)
    edge_features = {name: values[source_indices] for name, values in graphs.edge_features.items()}
    coalesced = replace(graphs, n_edge=n_edge, edge_index=edge_index, edge_features=edge_features)
    self_loop_count = int((edge_index[0] == edge_index[1]).sum())
    distinct_count = len(source_indices) if directed else (len(source_indices) + self_loop_count) // 2
    return coalesced, Counter(
        distinct=distinct_count, one_way=one_way_count, repeated=duplicate_count, self_loops=self_loop_count
    )


def _sort_distinct_edges(keys: Int[np.ndarray, " edges"], features: Features) -> Int[np.ndarray, " distinct_edges"]:
    """Returns, for each distinct value of `keys` in ascending order, the edge whose `features` sort first."""
    order = np.argsort(keys)
    is_first = np.diff(keys[order], prepend=-1) != 0
    if features and not is_first.all():
        is_duplicated = ~is_first | np.append(~is_first[1:], False)
        duplicates = np.sort(order[is_duplicated])
        sort_keys = [*(values[duplicates] for values in reversed(features.values())), keys[duplicates]]
        order[is_duplicated] = duplicates[np.lexsort(sort_keys)]
    return order[is_first]
