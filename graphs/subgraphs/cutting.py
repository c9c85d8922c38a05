"""Turns labeled large graphs into labeled subgraphs, and the subgraphs' predictions into those of the large graphs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.graphs.containers.graph_set import GraphSet, is_labeled
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices, compute_offsets
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.subgraphs.context import Context
from shardgraph.graphs.subgraphs.sparse_graph import NodeLists, SparseGraph
from shardgraph.graphs.subgraphs.store import SubgraphSource, SubgraphStore

_MAX_LABEL_REPEATS = 3
"""In training, a label counts in this many of the subgraphs that contain its node. A hub is in very many."""
_CHUNK_NODE_COUNT = 2**18


class SubgraphChunk(NamedTuple):
    """Subgraphs whose items `rows` stand for the items `source_rows` of the large graphs."""

    graphs: GraphSet
    rows: Int[np.ndarray, " items"]
    source_rows: Int[np.ndarray, " items"]


@dataclass(frozen=True, eq=False)
class CutGraphs:
    """Large graphs without labels, ready to be cut. Each method takes the same graphs with some of their labels."""

    source: SubgraphSource

    @classmethod
    def from_graphs(cls, graphs: GraphSet, schema: Schema) -> "CutGraphs":
        """Computes the context of `graphs`, as `schema.subgraphs` specifies."""
        spec = schema.subgraphs
        assert spec
        graph = SparseGraph(graphs, schema.directed)
        symmetric = all(group.symmetric for group in schema.groups)
        return cls(SubgraphSource(graph, Context.compute(graph, spec), spec, symmetric))

    def make_training_set(self, graphs: GraphSet) -> GraphSet:
        """Returns the subgraphs that have a label of `graphs`. The labels of a halo count too."""
        if graphs.pairs:
            return self._make_pair_set(graphs, np.flatnonzero(_find_labeled_items(graphs)))
        return self._make_labeled_node_set(graphs, self._repeat_indices < _MAX_LABEL_REPEATS)

    def make_validation_sets(self, graphs: GraphSet) -> tuple[GraphSet, GraphSet]:
        """Returns subgraphs that have each label of `graphs` once, and the graphs to score their predictions with."""
        if graphs.pairs:
            return self._make_pair_set(graphs, np.arange(len(graphs.labels))), graphs
        subgraphs = self._make_labeled_node_set(graphs, self._repeat_indices == 0)
        return subgraphs, subgraphs

    def iterate_chunks(self, graphs: GraphSet) -> Iterator[SubgraphChunk]:
        """Yields one or more chunks of bounded size, which together predict each item of `graphs` once."""
        chunk_size = max(1, _CHUNK_NODE_COUNT // self.source.spec.node_count)
        subgraph_count = len(graphs.labels) if graphs.pairs else len(self._partition.counts)
        for start in range(0, max(subgraph_count, 1), chunk_size):
            ids = np.arange(start, min(start + chunk_size, subgraph_count))
            if graphs.pairs:
                yield SubgraphChunk(self._make_pair_set(graphs, ids), ids - start, ids)
                continue
            node_lists = self._partition.select_subgraphs(ids)
            nodes = node_lists.nodes[node_lists.node_mask]
            is_core = compute_local_indices(node_lists.counts) < node_lists.core_counts.repeat(node_lists.counts)
            yield SubgraphChunk(self._make_node_set(graphs, ids, is_core), np.flatnonzero(is_core), nodes[is_core])

    @cached_property
    def _partition(self) -> NodeLists:
        return self.source.graph.partition_with_halos(self.source.spec.node_count)

    @cached_property
    def _repeat_indices(self) -> Int[np.ndarray, " entries"]:
        """For each node of each subgraph, the number of other subgraphs that have it nearer to their core."""
        partition = self._partition
        nodes = partition.nodes[partition.node_mask]
        halo_ranks = compute_local_indices(partition.counts) - partition.core_counts.repeat(partition.counts)
        repeat_indices = np.empty_like(nodes)
        repeat_indices[np.lexsort([halo_ranks, nodes])] = compute_local_indices(np.bincount(nodes))
        return repeat_indices

    @cached_property
    def _node_store(self) -> SubgraphStore:
        partition = self._partition
        edge_counts = []
        for ids in np.array_split(np.arange(len(partition.counts)), 1 + partition.nodes.size // _CHUNK_NODE_COUNT):
            subgraph_ids, *_ = self.source.graph.find_induced_edges(partition.select_subgraphs(ids))
            edge_counts.append(np.bincount(subgraph_ids, minlength=len(ids)))
        return SubgraphStore.create(
            self.source, partition.select_subgraphs, partition.counts, np.concatenate(edge_counts)
        )

    def _make_labeled_node_set(self, graphs: GraphSet, entry_mask: Bool[np.ndarray, " entries"]) -> GraphSet:
        """Returns the subgraphs in which `entry_mask` selects a labeled node of `graphs`, with those labels."""
        partition = self._partition
        entry_mask = entry_mask & _find_labeled_items(graphs)[partition.nodes[partition.node_mask]]
        has_labels = np.logical_or.reduceat(entry_mask, compute_offsets(partition.counts)[:-1])
        return self._make_node_set(graphs, np.flatnonzero(has_labels), entry_mask[has_labels.repeat(partition.counts)])

    def _make_node_set(self, graphs: GraphSet, ids: np.ndarray, label_mask: Bool[np.ndarray, " entries"]) -> GraphSet:
        node_lists = self._partition.select_subgraphs(ids)
        subgraphs = GraphSet(self._node_store, ids, "node", np.zeros((0, 0)))
        return _copy_labels(graphs, node_lists.nodes[node_lists.node_mask], subgraphs).select_labels(label_mask)

    def _make_pair_set(self, graphs: GraphSet, rows: Int[np.ndarray, " pairs"]) -> GraphSet:
        """Returns the subgraph around each of the pairs `rows` of `graphs`."""
        assert graphs.pairs
        graph_indices = graphs.item_offsets.searchsorted(rows, "right") - 1
        node_offsets = compute_offsets(self.source.graph.n_node)
        pairs = (graphs.pairs.node_indices[:, rows] + node_offsets[graph_indices]).T
        if self.source.symmetric:
            pairs = np.sort(pairs, axis=1)
        size = self.source.spec.node_count
        store = SubgraphStore.create(
            self.source,
            lambda ids: self.source.graph.surround_pairs(pairs[ids], size),
            n_node=np.full(len(rows), size),
            n_edge=np.full(len(rows), size**2),
        )
        local_pairs = np.stack([np.zeros(len(rows), np.int32), pairs[:, 0] != pairs[:, 1]])
        pair_index = PairIndex(np.ones(len(rows), np.int64), local_pairs)
        return _copy_labels(graphs, rows, GraphSet(store, np.arange(len(rows)), "pair", np.zeros((0, 0)), pair_index))


class GraphCutter:
    """Cuts graphs as `schema` specifies. It caches the last result, which all the splits of one graph share."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._last_entry: tuple[GraphSet, CutGraphs] | None = None

    def cut_graphs(self, graphs: GraphSet) -> CutGraphs:
        """Returns `CutGraphs.from_graphs` of `graphs`."""
        entry = self._last_entry
        if not (entry and entry[0].packed is graphs.packed and np.array_equal(entry[0].ids, graphs.ids)):
            entry = self._last_entry = None  # Frees the previous context before the next one is allocated.
            entry = self._last_entry = graphs, CutGraphs.from_graphs(graphs, self._schema)
        return entry[1]


def _find_labeled_items(graphs: GraphSet) -> Bool[np.ndarray, " items"]:
    return np.any([is_labeled(group.labels) for group in graphs.groups], axis=0)


def _copy_labels(graphs: GraphSet, rows: np.ndarray, subgraphs: GraphSet) -> GraphSet:
    """Returns `subgraphs` with the labels of the items `rows` of `graphs`, in every target group."""
    return GraphSet.from_groups(
        replace(subgraphs, labels=group.labels[rows], bounds=None if group.bounds is None else group.bounds[rows])
        for group in graphs.groups
    )
