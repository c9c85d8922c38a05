"""Preprocessed graphs in packed arrays, and labeled subsets of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from shardgraph.graphs.containers.compact_columns import densify_matrix
from shardgraph.graphs.containers.pair_index import PairIndex, count_pairs
from shardgraph.graphs.containers.segments import compute_offsets, expand_ranges, make_segment_lookup

if TYPE_CHECKING:
    import jraph

NODE_ARRAY_NAMES = ("node_categories", "node_numbers", "node_positions", "node_order")
EDGE_ARRAY_NAMES = ("senders", "receivers", "edge_categories", "edge_numbers")
PAIR_ARRAY_NAMES = ("pair_categories", "pair_numbers")
"""Only data with pair features has them. Each has a row for each of a graph's N² pairs, in row-major order."""


def is_labeled(labels: Float[np.ndarray, "items targets"]) -> Bool[np.ndarray, " items"]:
    """Returns whether each row of `labels` has a label for at least one target."""
    return ~np.isnan(labels).all(axis=1)


@dataclass(frozen=True, eq=False)
class PackedGraphs:
    """Graphs whose nodes and edges are concatenated along the first axis, in memory or memory-mapped from the cache.

    Categorical features index one embedding table that all their columns share. Numerical features and coordinates
    are standardized. Any of these arrays may have zero columns. Edges are distinct, use node indices that are local
    to their graph, and are listed in both directions if the graph is undirected.
    """

    arrays: Mapping[str, np.ndarray]
    """`n_node`, `n_edge`, and the arrays of `NODE_ARRAY_NAMES`, `EDGE_ARRAY_NAMES` and `PAIR_ARRAY_NAMES`.
    Atomic structures also have `cells`, with one entry for each graph.
    If `node_numbers` is wide and mostly zero, it is a `scipy.sparse.csr_array`."""
    get_text: Callable[[str, int], str]
    """Returns a string by array name and index: a graph's "origins" ("line 12 of my.csv") or "titles" (its SMILES or
    name), or a node's "node_names"."""

    @cached_property
    def node_offsets(self) -> Int[np.ndarray, " graphs_plus_1"]:
        """The index of each graph's first node, followed by the total node count."""
        return compute_offsets(self.arrays["n_node"])

    @cached_property
    def edge_offsets(self) -> Int[np.ndarray, " graphs_plus_1"]:
        """The index of each graph's first edge, followed by the total edge count."""
        return compute_offsets(self.arrays["n_edge"])

    @cached_property
    def pair_offsets(self) -> Int[np.ndarray, " graphs_plus_1"]:
        """The index of each graph's first row in the arrays of pair features, followed by the total row count."""
        return compute_offsets(count_pairs(self.arrays["n_node"]))

    def take(self, ids: Int[np.ndarray, " graphs"]) -> dict[str, np.ndarray]:
        """Copies the arrays of the graphs `ids` into memory, with integers as int32.

        `node_numbers` stays sparse if it is. It must not be modified: if `ids` are all the graphs, it is not copied.
        """
        n_node = self.arrays["n_node"][ids]
        n_edge = self.arrays["n_edge"][ids]
        node_indices = expand_ranges(self.node_offsets[ids], n_node)
        edge_indices = expand_ranges(self.edge_offsets[ids], n_edge)
        is_complete = len(ids) == len(self.arrays["n_node"]) and np.array_equal(ids, np.arange(len(ids)))
        arrays = {
            name: self.arrays[name] if is_complete and name == "node_numbers" else self.arrays[name][node_indices]
            for name in NODE_ARRAY_NAMES
        }
        arrays |= {name: self.arrays[name][edge_indices] for name in EDGE_ARRAY_NAMES}
        if PAIR_ARRAY_NAMES[0] in self.arrays:
            pair_indices = expand_ranges(self.pair_offsets[ids], count_pairs(n_node))
            arrays |= {name: self.arrays[name][pair_indices] for name in PAIR_ARRAY_NAMES}
        if "cells" in self.arrays:
            arrays["cells"] = self.arrays["cells"][ids]
        if release_pages := getattr(self.arrays, "release_pages", None):
            release_pages()
        integer_arrays = {name: array.astype(np.int32) for name, array in arrays.items() if array.dtype.kind != "f"}
        return {"n_node": n_node, "n_edge": n_edge} | arrays | integer_arrays


@dataclass(frozen=True, eq=False)
class GraphSet:
    """A subset of a dataset's graphs, with their labels."""

    packed: PackedGraphs
    """The storage of all the dataset's graphs."""
    ids: Int[np.ndarray, " graphs"]
    """The index in `packed` of each graph."""
    level: str
    """What a row of `labels` belongs to: a "graph", a "node" or a "pair"."""
    labels: Float[np.ndarray, "items targets"]
    """Regression targets in their original units, or class indices, as float64. NaN where a label is missing or
    belongs to another split."""
    pairs: PairIndex | None = None
    """The node pair of each row of `labels`, if `level` is "pair"."""
    bounds: Int[np.ndarray, "items targets"] | None = None
    """1 where a label is a lower bound (`>10`), -1 where it is an upper bound (`<10`), and 0 where it is exact. It is
    None if the dataset has no bounds."""
    extra_groups: tuple["GraphSet", ...] = ()
    """If the targets differ in task or level, the same graphs with the labels of each target group after the first."""

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def from_groups(cls, groups: Iterable["GraphSet"]) -> "GraphSet":
        """Combines sets of the same graphs.

        Args:
            groups: The graphs with the labels of each target group.
        """
        first_group, *extra_groups = groups
        return replace(first_group, extra_groups=tuple(extra_groups))

    @property
    def groups(self) -> tuple["GraphSet", ...]:
        """For each target group, the graphs with its `level`, `labels`, `pairs` and `bounds`."""
        return (self, *self.extra_groups)

    @property
    def n_pair(self) -> Int[np.ndarray, " graphs"] | None:
        """The pair count of each graph, as a maximum over the pair-level target groups. Without any, it is None."""
        pair_counts = [group.pairs.counts for group in self.groups if group.pairs]
        return np.max(pair_counts, axis=0) if pair_counts else None

    @cached_property
    def n_node(self) -> Int[np.ndarray, " graphs"]:
        """The node count of each graph."""
        return self.packed.arrays["n_node"][self.ids]

    @cached_property
    def n_edge(self) -> Int[np.ndarray, " graphs"]:
        """The edge count of each graph. An undirected edge between two nodes counts twice."""
        return self.packed.arrays["n_edge"][self.ids]

    @cached_property
    def n_item(self) -> Int[np.ndarray, " graphs"]:
        """The number of rows of `labels` that belong to each graph."""
        if self.pairs:
            return self.pairs.counts
        return self.n_node if self.level == "node" else np.ones_like(self.n_node)

    @cached_property
    def item_offsets(self) -> Int[np.ndarray, " graphs_plus_1"]:
        """The index of each graph's first row of `labels`, followed by the total row count."""
        return compute_offsets(self.n_item)

    @cached_property
    def graphs(self) -> "jraph.GraphsTuple":
        """All the graphs, in memory. `nodes` and `edges` are dicts with the keys "categories" and "numbers"."""
        import jraph

        arrays = self.packed.take(self.ids)
        edge_pairs = PairIndex(self.n_edge, np.stack([arrays["senders"], arrays["receivers"]]))
        senders, receivers = edge_pairs.compute_global_indices(self.n_node).astype(np.int32)
        nodes = {"categories": arrays["node_categories"], "numbers": densify_matrix(arrays["node_numbers"].copy())}
        nodes |= {key: arrays[f"node_{key}"] for key in ("positions", "order") if arrays[f"node_{key}"].shape[1]}
        return jraph.GraphsTuple(
            nodes=nodes,
            edges={"categories": arrays["edge_categories"], "numbers": arrays["edge_numbers"]},
            receivers=receivers,
            senders=senders,
            globals=None,
            n_node=self.n_node,
            n_edge=self.n_edge,
        )

    def format_location(self, graph_index: int) -> str:
        """Returns the location of a graph in its source, such as "line 12 of my.csv".

        Args:
            graph_index: The index of the graph in this set.
        """
        return self.packed.get_text("origins", self.ids[graph_index])

    def pack_arrays(self, arrays: Mapping[str, np.ndarray]) -> PackedGraphs:
        """Returns a storage of only these graphs, which retains their locations and names.

        Args:
            arrays: The result of `packed.take(ids)`, in which features and edges may have been changed.
        """

        def get_source_text(name: str, index: int) -> str:
            if name != "node_names":
                return self.packed.get_text(name, self.ids[index])
            graph_index = make_segment_lookup(self.n_node)(index)
            local_index = index - packed.node_offsets[graph_index]
            return self.packed.get_text(name, self.packed.node_offsets[self.ids[graph_index]] + local_index)

        packed = PackedGraphs(arrays, get_source_text)
        return packed

    def select_graphs(self, graph_mask: Bool[np.ndarray, " graphs"]) -> "GraphSet":
        """Returns some of the graphs with their labels, in the same order.

        Args:
            graph_mask: True for each graph to retain.
        """
        item_mask = graph_mask.repeat(self.n_item)
        pairs = PairIndex(self.pairs.counts[graph_mask], self.pairs.node_indices[:, item_mask]) if self.pairs else None
        groups = tuple(group.select_graphs(graph_mask) for group in self.extra_groups)
        return replace(self._select_label_rows(item_mask), ids=self.ids[graph_mask], pairs=pairs, extra_groups=groups)

    def select_labels(self, item_mask: Bool[np.ndarray, " items"]) -> "GraphSet":
        """Returns the same graphs with the labels of only some nodes or pairs.

        Args:
            item_mask: True for each row of `labels` to retain. Other pairs are dropped, and other nodes get NaN.
                All the target groups must have the same items.
        """
        groups = tuple(group.select_labels(item_mask) for group in self.extra_groups)
        if self.pairs:
            pairs = self.pairs.select_pairs(item_mask)
            return replace(self._select_label_rows(item_mask), pairs=pairs, extra_groups=groups)
        return replace(self, labels=np.where(item_mask[:, None], self.labels, np.nan), extra_groups=groups)

    def _select_label_rows(self, item_mask: Bool[np.ndarray, " items"]) -> "GraphSet":
        bounds = None if self.bounds is None else self.bounds[item_mask]
        return replace(self, labels=self.labels[item_mask], bounds=bounds)
