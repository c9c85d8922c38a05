"""Lists of the node pairs that have labels or get predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets

MAX_LISTED_PAIRS = 2**27
"""The maximum length of a list of all the node pairs of some graphs, which is held in host memory."""


def count_pairs(n_node: Int[np.ndarray, " graphs"]) -> Int[np.ndarray, " graphs"]:
    """Returns the number of node pairs of graphs with `n_node` nodes."""
    return n_node.astype(np.int64) ** 2


@dataclass(frozen=True)
class PairIndex:
    """Node pairs of several graphs, in COO format and grouped by graph."""

    counts: Int[np.ndarray, " graphs"]
    """The pair count of each graph."""
    node_indices: Int[np.ndarray, "2 pairs"]
    """The two node indices of each pair, local to its graph."""

    @classmethod
    def make_empty(cls, graph_count: int) -> "PairIndex":
        """Returns an index with no pairs for `graph_count` graphs."""
        return cls(np.zeros(graph_count, np.int64), np.zeros((2, 0), np.int64))

    @classmethod
    def make_all_pairs(cls, n_node: Int[np.ndarray, " graphs"]) -> "PairIndex":
        """Returns all pairs of graphs with `n_node` nodes, in row-major order and including the diagonal."""
        counts = count_pairs(n_node)
        if counts.sum() > MAX_LISTED_PAIRS:
            raise InputError(
                f"These graphs have {counts.sum():,} pairs; at most {MAX_LISTED_PAIRS:,} can be listed. "
                "List the pairs that you need in pairs.csv or in edge_label_index."
            )
        return cls(counts, np.stack(np.divmod(compute_local_indices(counts), n_node.repeat(counts))))

    @classmethod
    def concatenate(cls, chunks: Sequence["PairIndex"]) -> "PairIndex":
        """Joins `chunks` along the graph axis."""
        return cls(
            np.concatenate([chunk.counts for chunk in chunks]), np.hstack([chunk.node_indices for chunk in chunks])
        )

    @property
    def graph_indices(self) -> Int[np.ndarray, " pairs"]:
        """The index of each pair's graph."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def select_pairs(self, pair_mask: Bool[np.ndarray, " pairs"]) -> "PairIndex":
        """Returns the pairs for which `pair_mask` is True."""
        selected_offsets = compute_offsets(pair_mask)[compute_offsets(self.counts)]
        return PairIndex(np.diff(selected_offsets), self.node_indices[:, pair_mask])

    def compute_global_indices(self, n_node: Int[np.ndarray, " graphs"]) -> Int[np.ndarray, "2 pairs"]:
        """Returns the pairs as indices into the concatenated nodes of graphs with `n_node` nodes."""
        return self.node_indices + compute_offsets(n_node)[:-1].repeat(self.counts)

    def compute_keys(self, n_node: Int[np.ndarray, " graphs"], ordered: bool) -> Int[np.ndarray, " pairs"]:
        """Returns a unique integer per pair of graphs with `n_node` nodes. Unless `ordered`, (i, j) equals (j, i)."""
        first, second = self.compute_global_indices(n_node)
        if not ordered:
            first, second = np.minimum(first, second), np.maximum(first, second)
        return first * int(n_node.sum()) + second
