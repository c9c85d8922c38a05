"""A hash of a graph with its features and coordinates that does not depend on how its nodes are numbered.

Color refinement (1-WL) identifies a graph if the nodes that share a color induce a forest, as in most molecules. Each
other component of those nodes, such as an entire regular graph, is also hashed by 2-FWL, the test that bounds the
model's expressiveness. Isomorphic graphs always have the same hash.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64
from scipy import sparse

from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.features.edges import coalesce_edges
from shardgraph.graphs.features.hashing import Hashes, hash_feature_rows, mix_bits, sum_segments

_MAX_REFINEMENT_ROUNDS = 64
_MAX_FWL_NODES = 512
"""A larger component is hashed by its colors alone, which keeps the time linear in the size of a dataset."""
_MAX_CLIQUE_NODES = 64
_MAX_BATCH_ELEMENTS = 2**18
_FACTOR_BITS = 20
"""A sum of `_MAX_FWL_NODES` products of two integers with this many bits is exact in float64."""
_DISTANCE_BINS = 2**9
"""Distances are rounded to the graph's radius divided by this, because a rotation changes their last digits."""
_BIN_OFFSET = 0.381966  # Keeps round numbers away from the boundaries of the bins.

type _Edges = Int[np.ndarray, "2 edges"]


def hash_graphs(graphs: RawGraphs, directed: bool) -> Hashes:
    """Returns a hash of each of `graphs`, which does not depend on the others. Edges may be in any order.

    Args:
        graphs: The graphs with all the features that the model receives.
        directed: If False, an edge equals its reverse.
    """
    n_node = graphs.n_node
    edge_colors = hash_feature_rows(graphs.edge_features, int(graphs.n_edge.sum()))
    graphs, _ = coalesce_edges(replace(graphs, edge_features={"color": edge_colors}), directed)
    edges = PairIndex(graphs.n_edge, graphs.edge_index).compute_global_indices(n_node)
    colors = hash_feature_rows(graphs.node_features, int(n_node.sum()))
    if graphs.pair_features:
        # A node's color includes the multiset of the values in its row.
        row_lengths = n_node.repeat(n_node)
        colors += sum_segments(mix_bits(hash_feature_rows(graphs.pair_features, int(row_lengths.sum()))), row_lengths)
    edge_colors = np.asarray(graphs.edge_features["color"])
    if graphs.positions is not None:
        node_distances, edge_lengths = _hash_distances(graphs.positions, n_node, edges)
        colors = colors + node_distances
        edge_colors = edge_colors + edge_lengths
    edge_colors = mix_bits(edge_colors)

    colors = _refine_colors(colors, n_node, edges, edge_colors, directed)
    colors += _hash_cyclic_components(colors, _find_shared_colors(colors, n_node), edges, edge_colors)
    return sum_segments(mix_bits(colors), n_node)


def _hash_distances(
    positions: Float[np.ndarray, "nodes dimensions"], n_node: Int[np.ndarray, " graphs"], edges: _Edges
) -> tuple[Hashes, UInt64[np.ndarray, " edges"]]:
    """Returns hashes of each node's distance from the centroid, with the graph's radius, and of each edge's length."""

    def round_to_bins(values: np.ndarray) -> np.ndarray:
        return np.floor(values * _DISTANCE_BINS + _BIN_OFFSET).astype(np.int64).view(np.uint64)

    graph_indices = np.arange(len(n_node)).repeat(n_node)
    distances = np.linalg.norm(positions, axis=1)
    radii = np.sqrt(np.bincount(graph_indices, distances**2) / n_node).clip(min=1e-12)[graph_indices]
    lengths = np.linalg.norm(positions[edges[0]] - positions[edges[1]], axis=1)
    node_hashes = mix_bits(mix_bits(round_to_bins(np.log(radii))) + round_to_bins(distances / radii))
    return node_hashes, mix_bits(round_to_bins(lengths / radii[edges[0]]))


def _make_color_keys(colors: Hashes, n_node: Int[np.ndarray, " graphs"]) -> Hashes:
    """Returns keys that are equal for equal `colors` in one graph, and that sort by graph first."""
    graph_indices = np.arange(len(n_node), dtype=np.uint64).repeat(n_node)
    index_bit_count = len(n_node).bit_length()
    return graph_indices << np.uint64(64 - index_bit_count) | colors >> np.uint64(index_bit_count)


def _count_colors(colors: Hashes, n_node: Int[np.ndarray, " graphs"]) -> UInt64[np.ndarray, " graphs"]:
    """Returns the number of distinct `colors` in each graph."""
    keys = np.sort(_make_color_keys(colors, n_node))
    is_first = np.ones(len(keys), np.uint64)
    is_first[1:] = keys[1:] != keys[:-1]
    return sum_segments(is_first, n_node)


def _find_shared_colors(colors: Hashes, n_node: Int[np.ndarray, " graphs"]) -> Bool[np.ndarray, " items"]:
    """Returns whether another node of the same graph has each node's color."""
    _, indices, counts = np.unique(_make_color_keys(colors, n_node), return_inverse=True, return_counts=True)
    return counts[indices] > 1


def _refine_colors(
    colors: Hashes, n_node: Int[np.ndarray, " graphs"], edges: _Edges, edge_colors: np.ndarray, directed: bool
) -> Hashes:
    """Runs 1-WL on each graph until its number of `colors` stops growing."""
    colors = mix_bits(colors)
    final_colors = colors.copy()
    node_indices = np.arange(len(colors))
    color_counts = _count_colors(colors, n_node)
    senders, receivers = edges
    edge_colors = edge_colors + (senders == receivers)
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        sums = mix_bits(colors, salt=1)
        np.add.at(sums, senders, mix_bits(colors[receivers] + edge_colors))
        if directed:
            np.add.at(sums, receivers, mix_bits(colors[senders] + edge_colors, salt=2))
        colors = final_colors[node_indices] = mix_bits(sums)

        previous_counts, color_counts = color_counts, _count_colors(colors, n_node)
        graph_mask = color_counts > previous_counts
        if not graph_mask.any():
            break
        if not graph_mask.all():  # Only the graphs that are not yet stable continue.
            node_mask = graph_mask.repeat(n_node)
            edge_mask = node_mask[senders]
            new_indices = np.cumsum(node_mask) - 1
            senders, receivers = new_indices[senders[edge_mask]], new_indices[receivers[edge_mask]]
            edge_colors = edge_colors[edge_mask]
            colors, node_indices = colors[node_mask], node_indices[node_mask]
            n_node, color_counts = n_node[graph_mask], color_counts[graph_mask]
    return final_colors


def _hash_cyclic_components(
    colors: Hashes, node_mask: Bool[np.ndarray, " items"], edges: _Edges, edge_colors: np.ndarray
) -> Hashes:
    """Returns for each node the hash of its component in the subgraph `node_mask`, or 0 if that has no cycle."""
    node_count = len(colors)
    edge_mask = node_mask[edges].all(axis=0) & (edges[0] != edges[1])
    edges, edge_colors = edges[:, edge_mask], edge_colors[edge_mask]
    adjacency = sparse.csr_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count))
    adjacency = adjacency + adjacency.T
    _, components = sparse.csgraph.connected_components(adjacency, directed=False)
    sizes = np.bincount(components)
    is_cyclic = np.bincount(components, np.diff(adjacency.indptr)) >= 2 * sizes

    local_indices = np.empty(node_count, np.int64)
    local_indices[np.argsort(components, kind="stable")] = compute_local_indices(sizes)
    # Row c has the nodes of component c, and the edges that start in it.
    nodes_by_component = _invert_assignment(components, len(sizes))
    edges_by_component = _invert_assignment(components[edges[0]], len(sizes))
    hashes = np.where(is_cyclic, sizes, 0).astype(np.uint64)
    for size in np.unique(sizes[is_cyclic & (sizes <= _MAX_FWL_NODES)]).tolist():
        selected = np.flatnonzero(is_cyclic & (sizes == size))
        batch_size = max(_MAX_BATCH_ELEMENTS // size ** (3 if size <= _MAX_CLIQUE_NODES else 2), 1)
        for batch in np.split(selected, range(batch_size, len(selected), batch_size)):
            pair_colors = np.zeros((len(batch), size, size), np.uint64)
            rows, edge_indices = edges_by_component[batch].nonzero()
            pair_colors[rows, *local_indices[edges[:, edge_indices]]] = edge_colors[edge_indices]
            if size <= _MAX_CLIQUE_NODES:
                pair_colors += _count_cliques(pair_colors != 0)
            rows, nodes = nodes_by_component[batch].nonzero()
            pair_colors[rows, local_indices[nodes], local_indices[nodes]] = colors[nodes]
            hashes[batch] = _hash_pair_colors(pair_colors)
    return hashes[components]


def _invert_assignment(row_indices: Int[np.ndarray, " items"], row_count: int) -> sparse.csr_array:
    """Returns a Boolean matrix of `row_count` rows, in which column i is True in the row `row_indices[i]`."""
    item_count = len(row_indices)
    return sparse.csr_array(
        (np.ones(item_count, bool), (row_indices, np.arange(item_count))), shape=(row_count, item_count)
    )


def _count_cliques(adjacency: Bool[np.ndarray, "batch nodes nodes"]) -> UInt64[np.ndarray, "batch nodes nodes"]:
    """Counts the edges among the common neighbors of each pair, which separates most strongly regular graphs."""
    matrix = adjacency.astype(np.float32)
    common_neighbors = matrix[:, :, None] * matrix[:, None]
    return np.einsum("bijk,bijk->bij", common_neighbors @ matrix[:, None], common_neighbors).astype(np.uint64)


def _hash_pair_colors(pair_colors: UInt64[np.ndarray, "batch nodes nodes"]) -> UInt64[np.ndarray, " batch"]:
    """Runs 2-FWL on each matrix of `pair_colors`. A round doubles the length of the walks that a color describes."""
    for _ in range(pair_colors.shape[-1].bit_length()):
        pair_colors = mix_bits(pair_colors)
        left = (pair_colors >> np.uint64(64 - _FACTOR_BITS)).astype(np.float64)
        right = (pair_colors & np.uint64(2**_FACTOR_BITS - 1)).astype(np.float64)
        pair_colors += (left @ right).astype(np.uint64)
    return mix_bits(pair_colors).sum(axis=(1, 2))
