"""Selects pairs by their predicted probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from shardgraph.graphs.containers.pair_index import PairIndex, count_pairs
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets


class Candidates(NamedTuple):
    """The most probable partners of each node of some sequences, which is all of a map that leaves the devices."""

    positions: Int[np.ndarray, " nodes"]
    """The index of each node within its sequence."""
    partners: Int[np.ndarray, "nodes candidates"]
    probabilities: Float[np.ndarray, "nodes candidates"]
    """In descending order, and negative where a sequence has too few nodes."""

    @classmethod
    def from_predictions(cls, predictions: Float[np.ndarray, "nodes 1 values"]) -> "Candidates":
        """Unpacks `predictions`, whose last axis is the concatenation of the fields."""
        partners, probabilities = np.split(predictions[:, 0, 1:], 2, axis=1)
        return cls(predictions[:, 0, 0].astype(np.int64), partners.astype(np.int64), probabilities)

    @property
    def n_node(self) -> Int[np.ndarray, " graphs"]:
        return np.diff(np.flatnonzero(self.positions == 0), append=len(self.positions))

    def is_truncated(self, threshold: float) -> bool:
        """Returns whether a node may have more partners with a probability of at least `threshold` than are listed."""
        return bool((self.probabilities[:, -1] >= threshold).any())


class ScoredPairs(NamedTuple):
    """Pairs (i, j) with i < j, sorted by sequence, i and j."""

    pairs: PairIndex
    member_probabilities: Float[np.ndarray, "members pairs"]
    """The probabilities from each member of an ensemble."""

    @classmethod
    def from_candidates(cls, members: Sequence[Candidates], threshold: float) -> "ScoredPairs":
        """Returns the pairs whose mean probability over `members` is at least `threshold`.

        A pair that a member does not list counts as 0 for that member.
        """
        n_node = members[0].n_node
        stride = int(n_node.max(initial=1))
        member_keys = []
        for positions, partners, _ in members:
            first_nodes = (np.arange(len(positions)) - positions)[:, None] + np.minimum(positions[:, None], partners)
            member_keys.append(first_nodes * stride + np.maximum(positions[:, None], partners))
        listings = [(keys, member.probabilities) for keys, member in zip(member_keys, members, strict=True)]
        likely_keys = np.unique(np.concatenate([keys[values >= threshold] for keys, values in listings]))
        probabilities = np.zeros((len(members), len(likely_keys)))
        for row, (keys, values) in zip(probabilities, listings, strict=True):
            is_listed = np.isin(keys, likely_keys) & (values >= 0)
            row[likely_keys.searchsorted(keys[is_listed])] = values[is_listed]
        first_nodes, second_positions = np.divmod(likely_keys, stride)
        pair_counts = np.diff(first_nodes.searchsorted(compute_offsets(n_node)))
        pairs = PairIndex(pair_counts, np.stack([members[0].positions[first_nodes], second_positions]))
        return cls(pairs, probabilities).select_pairs(probabilities.mean(axis=0) >= threshold)

    @classmethod
    def from_maps(
        cls, maps: Float[np.ndarray, "members all_pairs"], n_node: Int[np.ndarray, " graphs"], threshold: float
    ) -> "ScoredPairs":
        """Returns the pairs with a mean of at least `threshold` in `maps`, the row-major matrices of `n_node` rows."""
        counts = count_pairs(n_node)
        is_likely = maps.mean(axis=0, dtype=np.float64) >= threshold
        likely_counts = np.diff(compute_offsets(is_likely)[compute_offsets(counts)])
        node_indices = np.stack(np.divmod(compute_local_indices(counts)[is_likely], n_node.repeat(likely_counts)))
        likely = cls(PairIndex(likely_counts, node_indices), maps[:, is_likely].astype(np.float64))
        return likely.select_pairs(node_indices[0] < node_indices[1])

    @property
    def probabilities(self) -> Float[np.ndarray, " pairs"]:
        return self.member_probabilities.mean(axis=0)

    def select_pairs(self, pair_mask: Bool[np.ndarray, " pairs"]) -> "ScoredPairs":
        """Returns the pairs for which `pair_mask` is True."""
        return ScoredPairs(self.pairs.select_pairs(pair_mask), self.member_probabilities[:, pair_mask])

    def select_one_partner(self, n_node: Int[np.ndarray, " graphs"]) -> "ScoredPairs":
        """Returns the pairs that are taken in descending order of probability unless one of their nodes is taken."""
        order = np.argsort(-self.probabilities, kind="stable")
        nodes = self.pairs.compute_global_indices(n_node)[:, order]
        is_taken = bytearray(int(n_node.sum()))
        is_selected = np.zeros(len(order), bool)
        for index, first, second in zip(order.tolist(), *nodes.tolist(), strict=True):
            if not (is_taken[first] or is_taken[second]):
                is_taken[first] = is_taken[second] = is_selected[index] = 1
        return self.select_pairs(is_selected)


def average_candidates(member_predictions: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the predictions with the most probable partners under the mean of `member_predictions`."""
    members = list(map(Candidates.from_predictions, member_predictions))
    positions, n_node, candidate_count = members[0].positions, members[0].n_node, members[0].partners.shape[1]
    scored = ScoredPairs.from_candidates(members, threshold=0)
    nodes, partners = scored.pairs.compute_global_indices(n_node).ravel(), scored.pairs.node_indices[::-1].ravel()
    probabilities = np.tile(scored.probabilities, 2)
    order = np.lexsort([-probabilities, nodes])
    ranks = compute_local_indices(np.bincount(nodes, minlength=len(positions)))
    order, ranks = order[ranks < candidate_count], ranks[ranks < candidate_count]
    averaged = np.full((2, len(positions), candidate_count), -1.0)
    averaged[:, nodes[order], ranks] = partners[order], probabilities[order]
    return np.hstack([positions[:, None], *averaged])[:, None]
