"""The graphs of a `GraphSet` as one graph with sparse matrices, from which subgraphs are cut."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from shardgraph.common.arithmetic import ceil_div
from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets

CORE_DIVISOR = 4
"""A part of the partition is this many times smaller than its subgraph. The other nodes are its halo."""


@dataclass(frozen=True)
class NodeLists:
    """The nodes of some subgraphs. A subgraph's core comes first, followed by its halo from near to far."""

    nodes: Int[np.ndarray, "subgraphs size"]
    """Indices into the nodes of a `SparseGraph`. Entries beyond `counts` are 0."""
    counts: Int[np.ndarray, " subgraphs"]
    core_counts: Int[np.ndarray, " subgraphs"]

    @property
    def node_mask(self) -> np.ndarray:
        """True for the valid entries of `nodes`."""
        return np.arange(self.nodes.shape[1]) < self.counts[:, None]

    def select_subgraphs(self, ids: np.ndarray | slice) -> "NodeLists":
        """Returns the subgraphs `ids`, in that order."""
        return NodeLists(self.nodes[ids], self.counts[ids], self.core_counts[ids])


class SparseGraph:
    """The disjoint union of `graphs`, whose edges are `directed` or listed in both directions."""

    def __init__(self, graphs: GraphSet, directed: bool) -> None:
        from shardgraph.graphs.subgraphs import growth  # Importing Numba would delay every command.

        self._kernels = growth
        is_complete = np.array_equal(graphs.ids, np.arange(len(graphs.packed.arrays["n_node"])))
        self.arrays: Mapping[str, np.ndarray] = graphs.packed.arrays if is_complete else graphs.packed.take(graphs.ids)
        self.directed = directed
        self.n_node = graphs.n_node.astype(np.int64)
        self.node_count = int(self.n_node.sum())
        edge_pairs = PairIndex(graphs.n_edge, np.stack([self.arrays["senders"], self.arrays["receivers"]]))
        senders, receivers = edge_pairs.compute_global_indices(self.n_node)
        # Edges are sorted, so an edge has the same index in this matrix and in `arrays`.
        self.edges = sparse.csr_array(
            (
                np.ones(len(senders), np.float32),
                receivers,
                compute_offsets(np.bincount(senders, minlength=self.node_count)),
            ),
            shape=(self.node_count, self.node_count),
        )
        neighbors = self.edges.maximum(self.edges.T) if directed else self.edges
        self.neighbors = sparse.csr_array(neighbors - sparse.diags_array(neighbors.diagonal()))
        """The symmetric adjacency matrix, without self-loops."""
        self.neighbors.sort_indices()
        self.degrees = np.diff(self.neighbors.indptr).astype(np.float32)
        self._neighbor_lists = _get_adjacency_lists(self.neighbors)
        self._edge_lists = _get_adjacency_lists(self.edges)

    @cached_property
    def diffusion(self) -> sparse.csr_array:
        """The adjacency matrix with self-loops, normalized symmetrically as in a GCN."""
        scales = sparse.diags_array((self.degrees + 1) ** -0.5)
        return sparse.csr_array(
            scales @ (self.neighbors + sparse.eye_array(self.node_count, dtype=np.float32)) @ scales
        )

    def partition_with_halos(self, size: int) -> NodeLists:
        """Returns subgraphs of at most `size` nodes, whose cores partition the nodes. A small graph stays whole."""
        part_counts = np.where(self.n_node <= size, 1, ceil_div(self.n_node, max(1, size // CORE_DIVISOR)))
        node_counts, divisors = self.n_node.repeat(part_counts), part_counts.repeat(part_counts)
        core_counts = node_counts // divisors + (compute_local_indices(part_counts) < node_counts % divisors)
        nodes = np.zeros((len(core_counts), size), np.int64)
        nodes[np.arange(size) < core_counts[:, None]] = self._kernels.partition_nodes(
            *self._neighbor_lists, compute_offsets(core_counts)
        )
        return NodeLists(nodes, self._kernels.add_halos(*self._neighbor_lists, nodes, core_counts), core_counts)

    def surround_pairs(self, pairs: Int[np.ndarray, "pairs 2"], size: int) -> NodeLists:
        """Returns, for each of `pairs`, a subgraph of at most `size` nodes whose core is that pair."""
        core_counts = 1 + (pairs[:, 0] != pairs[:, 1])
        nodes = np.zeros((len(pairs), size), np.int64)
        nodes[:, :2] = pairs * (np.arange(2) < core_counts[:, None])
        return NodeLists(nodes, self._kernels.add_halos(*self._neighbor_lists, nodes, core_counts), core_counts)

    def find_induced_edges(self, node_lists: NodeLists) -> Int[np.ndarray, "4 edges"]:
        """Returns the subgraph, the local sender, the local receiver and the index of each edge of `node_lists`."""
        return self._kernels.find_induced_edges(*self._edge_lists, node_lists.nodes, node_lists.counts).T

    def count_common_neighbors(self, pairs: Int[np.ndarray, "pairs 2"]) -> Float[np.ndarray, "pairs 2"]:
        """Returns the number of common neighbors of each of `pairs`, and its resource allocation index."""
        return self._kernels.count_common_neighbors(*self._neighbor_lists, np.ascontiguousarray(pairs))


def _get_adjacency_lists(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the structure of `matrix` in fixed dtypes, so that Numba compiles each kernel once."""
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
