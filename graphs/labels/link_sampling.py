"""Edge masking and negative sampling for link prediction.

An edge that is to be predicted is removed from the input graph, so that no structural encoding can leak it.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.graph_set import EDGE_ARRAY_NAMES, GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.labels.splits import SPLITS, TRAIN, Split

_NEGATIVES_PER_EDGE = 32
_MIN_SUBGRAPH_NEGATIVES = 4096
"""With subgraphs, a split is scored against as many sampled negatives as it has edges, but at least this many."""
MAX_SCORED_PAIRS = 2**24
"""A split with more node pairs than this is scored against sampled negatives instead of all of them."""


def count_negatives_per_edge(has_subgraphs: bool) -> int:
    """Returns the number of negatives that training samples for each edge. With subgraphs, each needs its own."""
    return 1 if has_subgraphs else _NEGATIVES_PER_EDGE


@dataclass(frozen=True)
class _EdgeMasker:
    """An in-memory copy of some graphs, from which edges are masked and negatives are sampled."""

    graphs: GraphSet
    arrays: dict[str, np.ndarray]
    directed: bool

    @classmethod
    def from_graphs(cls, graphs: GraphSet, directed: bool) -> "_EdgeMasker":
        return cls(graphs, graphs.packed.take(graphs.ids), directed)

    @property
    def edges(self) -> PairIndex:
        return PairIndex(self.arrays["n_edge"], np.stack([self.arrays["senders"], self.arrays["receivers"]]))

    def compute_pair_keys(self, pairs: PairIndex) -> Int[np.ndarray, " pairs"]:
        """Returns an integer for each of `pairs`. In undirected graphs, a pair and its reverse have the same key."""
        return pairs.compute_keys(self.arrays["n_node"], self.directed)

    def is_candidate(self, pairs: PairIndex) -> Bool[np.ndarray, " pairs"]:
        """Returns which of `pairs` may have a label: no self-loop, and one direction of an undirected pair."""
        senders, receivers = pairs.node_indices
        return senders != receivers if self.directed else senders < receivers

    def select_candidate_edges(self, edge_mask: Bool[np.ndarray, " edges"]) -> PairIndex:
        """Returns the edges in `edge_mask` that may have a label."""
        edges = self.edges
        return edges.select_pairs(edge_mask & self.is_candidate(edges))

    def sample_edge_mask(self, fraction: float, rng: np.random.RandomState) -> Bool[np.ndarray, " edges"]:
        """Selects `fraction` of each graph's edges, rounded up. An undirected edge is selected in both directions."""
        edges = self.edges
        keys = self.compute_pair_keys(edges)
        is_candidate = self.is_candidate(edges)
        candidates = edges.select_pairs(is_candidate)
        graph_indices = candidates.graph_indices
        # Shuffles the candidates within each graph, and selects the first of them.
        order = np.lexsort([rng.random(len(graph_indices)), graph_indices])
        is_selected = compute_local_indices(candidates.counts) < fraction * candidates.counts[graph_indices]
        return np.isin(keys, keys[is_candidate][order[is_selected]])

    def select_negatives(self, pairs: PairIndex) -> PairIndex:
        """Returns the candidates among `pairs` that are not edges."""
        is_edge = np.isin(self.compute_pair_keys(pairs), self.compute_pair_keys(self.edges))
        return pairs.select_pairs(self.is_candidate(pairs) & ~is_edge)

    def sample_negatives(self, draw_counts: Int[np.ndarray, " graphs"], rng: np.random.RandomState) -> PairIndex:
        """Draws `draw_counts` uniform pairs from each graph with replacement, and returns the negatives among them."""
        node_counts = self.arrays["n_node"].repeat(draw_counts)
        node_indices = (rng.random((2, draw_counts.sum())) * node_counts).astype(np.int64)
        if not self.directed:
            node_indices = np.sort(node_indices, axis=0)
        return self.select_negatives(PairIndex(draw_counts, node_indices))

    def make_evaluation_negatives(self, rng: np.random.RandomState, sample_count: int | None = None) -> PairIndex:
        """Returns all the negatives, or else about `sample_count`: by default half of `MAX_SCORED_PAIRS`."""
        pair_counts = self.arrays["n_node"].astype(np.int64) ** 2
        sample_count = sample_count or MAX_SCORED_PAIRS // 2
        if pair_counts.sum() <= 2 * sample_count:
            return self.select_negatives(PairIndex.make_all_pairs(self.arrays["n_node"]))
        draw_counts = np.ceil(pair_counts * (sample_count / pair_counts.sum())).astype(np.int64)
        return self.sample_negatives(draw_counts, rng)

    def remove_edges(self, edge_mask: Bool[np.ndarray, " edges"]) -> GraphSet:
        """Returns the graphs without labels, and without the edges in `edge_mask`."""
        edge_arrays = {name: self.arrays[name][~edge_mask] for name in EDGE_ARRAY_NAMES}
        edge_arrays["n_edge"] = self.edges.select_pairs(~edge_mask).counts.astype(np.int32)
        graph_count = len(self.graphs)
        return GraphSet(
            self.graphs.pack_arrays(self.arrays | edge_arrays),
            ids=np.arange(graph_count),
            level="pair",
            labels=np.zeros((0, 1)),
            pairs=PairIndex.make_empty(graph_count),
        )

    def attach_labels(
        self, graphs: GraphSet, positive_mask: Bool[np.ndarray, " edges"], negatives: PairIndex
    ) -> GraphSet:
        """Returns `graphs` with the label 1 for the edges in `positive_mask` and the label 0 for `negatives`."""
        positives = self.select_candidate_edges(positive_mask)
        order = np.argsort(np.concatenate([positives.graph_indices, negatives.graph_indices]), kind="stable")
        node_indices = np.hstack([positives.node_indices, negatives.node_indices]).astype(np.int32)[:, order]
        labels = (order < positives.counts.sum()).astype(np.float64)[:, None]
        return replace(graphs, labels=labels, pairs=PairIndex(positives.counts + negatives.counts, node_indices))


@dataclass(frozen=True)
class LinkSampler:
    """Masks different edges of the training graphs at each step, and samples negatives for them."""

    graphs: GraphSet
    directed: bool
    mask_fraction: float
    """The fraction of each graph's edges to mask, from `data.hidden_edges`."""
    negatives_per_edge: int = _NEGATIVES_PER_EDGE

    @property
    def max_pair_counts(self) -> Int[np.ndarray, " graphs"]:
        """An upper bound on the number of labeled pairs that a step has for each graph."""
        edge_counts = self.graphs.n_edge if self.directed else self.graphs.n_edge // 2
        masked_counts = np.ceil(self.mask_fraction * edge_counts).astype(np.int64)
        return masked_counts * (1 + self.negatives_per_edge)

    @property
    def edge_odds(self) -> float:
        """The factor that converts the odds of an edge among a step's pairs into its odds among all pairs."""
        edge_count = max(int(self.graphs.n_edge.sum()), 1)
        pair_count = int((self.graphs.n_node.astype(np.int64) ** 2).sum())
        return self.mask_fraction * edge_count / pair_count

    def sample_batch(self, ids: Int[np.ndarray, " batch"], seed: int, step: int) -> GraphSet:
        """Returns the graphs `ids` in that order, masked and labeled as a pure function of `seed` and `step`."""
        rng = np.random.RandomState([seed, step, 1])
        masker = _EdgeMasker.from_graphs(replace(self.graphs, ids=self.graphs.ids[ids]), self.directed)
        edge_mask = masker.sample_edge_mask(self.mask_fraction, rng)
        positive_counts = masker.select_candidate_edges(edge_mask).counts
        # A held-out edge may be sampled as a negative. Excluding it would leak it.
        negatives = masker.sample_negatives(self.negatives_per_edge * positive_counts, rng)
        return masker.attach_labels(masker.remove_edges(edge_mask), edge_mask, negatives)


def make_link_splits(all_graphs: GraphSet, split: Split, config: DataConfig) -> tuple[dict[str, GraphSet], LinkSampler]:
    """Builds the splits for link prediction.

    Args:
        all_graphs: The dataset's graphs, with all their edges.
        split: An assignment of the graphs, or of the edges of a single graph.
        config: Supplies `directed`, `hidden_edges`, `split_seed` and the resolved `subgraph_nodes`.

    Returns:
        The labeled graphs of each split and of "all", with the positive edges removed, and the sampler to train on.
    """
    directed = bool(config.directed)

    def create_rng() -> np.random.RandomState:
        return np.random.RandomState(config.split_seed % 2**32)

    def make_negatives(masker: _EdgeMasker, edge_mask: np.ndarray, rng: np.random.RandomState) -> PairIndex:
        edge_count = int(edge_mask.sum()) // (1 if directed else 2)
        sample_count = max(edge_count, _MIN_SUBGRAPH_NEGATIVES) if config.subgraph_nodes else None
        return masker.make_evaluation_negatives(rng, sample_count)

    def create_sampler(graphs: GraphSet) -> LinkSampler:
        return LinkSampler(graphs, directed, config.hidden_edges, count_negatives_per_edge(bool(config.subgraph_nodes)))

    def mask_random_edges(graphs: GraphSet, negative_source: _EdgeMasker | None = None) -> GraphSet:
        masker = _EdgeMasker.from_graphs(graphs, directed)
        rng = create_rng()
        edge_mask = masker.sample_edge_mask(config.hidden_edges, rng)
        negatives = make_negatives(negative_source or masker, edge_mask, rng)
        return masker.attach_labels(masker.remove_edges(edge_mask), edge_mask, negatives)

    if split.field_level == "graph":
        unmasked = {name: all_graphs.select_graphs(split.assignment == index) for index, name in enumerate(SPLITS)}
        unmasked["all"] = all_graphs
        splits = {name: mask_random_edges(graphs) for name, graphs in unmasked.items()}
        return splits, create_sampler(unmasked["train"])

    masker = _EdgeMasker.from_graphs(all_graphs, directed)
    edge_keys = masker.compute_pair_keys(masker.edges)
    assigned_keys = masker.compute_pair_keys(all_graphs.pairs or masker.edges)
    held_out_masks = {
        name: np.isin(edge_keys, assigned_keys[split.assignment == SPLITS.index(name)]) for name in ("val", "test")
    }
    held_out_masks["all"] = np.isin(edge_keys, assigned_keys[split.assignment > TRAIN])
    training_graphs = masker.remove_edges(held_out_masks["all"])
    negatives = make_negatives(masker, held_out_masks["test"], create_rng())
    splits = {"train": mask_random_edges(training_graphs, negative_source=masker)}
    splits |= {name: masker.attach_labels(training_graphs, mask, negatives) for name, mask in held_out_masks.items()}
    return splits, create_sampler(training_graphs)


def list_candidate_links(graphs: GraphSet, directed: bool) -> PairIndex:
    """Returns every pair of distinct nodes in `graphs` that has no edge, in both directions only if `directed`."""
    return _EdgeMasker.from_graphs(graphs, directed).select_negatives(PairIndex.make_all_pairs(graphs.n_node))
