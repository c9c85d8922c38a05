"""Bucketing: a few padded shapes that together fit a set of graphs with little padding.

A step's graphs are a random mix of sizes. They are sorted and run as several microbatches, each padded only to its
bucket, and the gradients are accumulated. Every bucket is one compiled executable.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from shardgraph.common.arithmetic import ceil_div, round_up, round_up_to_power_of_two

# A constant rather than the configured value, so that a longer run on the same data reuses the compiled executables.
_ASSUMED_EPOCH_COUNT = 25
_MAX_BOUNDARY_CANDIDATES = 256
# On a very large dataset every size would pay for its compilation, so a bucket must also save this fraction of work.
_MIN_SAVED_WORK_FRACTION = 0.01
_INFERENCE_NODE_MULTIPLE = 8
# Above this node count, padding costs more than compiling.
_MAX_ROUNDED_NODE_COUNT = 256
# During inference, spare capacity for the next chunk's edges is cheaper than recompiling.
_MIN_INFERENCE_EDGES_PER_NODE = 3


class Shape(NamedTuple):
    """The padded dimensions of a batch. Each distinct shape is compiled separately."""

    graphs: int
    """The number of graphs."""
    nodes: int
    """The number of nodes per graph."""
    edges: int
    """The number of edges per graph. An undirected edge between two nodes counts twice."""
    pairs: int = 0
    """The number of node pairs per graph that have labels or get predictions, for a pair-level task."""


class CompiledBucketHistory(NamedTuple):
    """The buckets of the previous chunks, when predictions are computed one chunk of graphs at a time."""

    compiled_shapes: tuple[Shape, ...] = ()
    """The shapes that are already compiled, and so cost nothing to reuse."""
    chunk_count: int = 0
    """The number of previous chunks. As many are assumed to follow, and to amortize the compilation of a new bucket."""


class BucketCosts(NamedTuple):
    """Fixed costs, as the number of node pairs that the devices process in the same time. The defaults suit a CPU."""

    compilation: int = 1_500_000
    """The cost of compiling one more bucket."""
    dispatch: int = 0
    """The cost of dispatching one more microbatch, regardless of its size."""


@dataclass(frozen=True)
class Buckets:
    """The buckets of one set of graphs."""

    node_counts: Int[np.ndarray, " graphs"]
    """The node count of each graph."""
    shapes: tuple[Shape, ...]
    """The shape of each bucket, in ascending order of node count."""

    @classmethod
    def fit(
        cls,
        n_node: Int[np.ndarray, " graphs"],
        n_edge: Int[np.ndarray, " graphs"],
        *,
        batch_size: int | None,
        pairs_per_device: int,
        graphs_per_device: int | None = None,
        data_axis_size: int = 1,
        pair_axis_size: int = 1,
        n_pair: Int[np.ndarray, " graphs"] | None = None,
        history: CompiledBucketHistory | None = None,
        costs: BucketCosts | None = None,
        pad_node_count: Callable[[int, int], int] = round_up,
    ) -> "Buckets":
        """Selects the buckets that minimize the estimated time of computation, compilation and dispatch.

        Args:
            n_node: The node count of each graph.
            n_edge: The edge count of each graph.
            batch_size: The number of graphs in a training step, or None for one inference pass over all the graphs.
            pairs_per_device: The maximum number of padded node pairs per device in a microbatch. A device always gets
                at least one graph.
            graphs_per_device: The number of graphs per device in a microbatch. It overrides `pairs_per_device`.
            data_axis_size: The size of the mesh axis over which graphs are sharded.
            pair_axis_size: The size of the mesh axis over which the rows of the pair state are sharded.
            n_pair: The number of labeled or predicted pairs of each graph, for a pair-level task.
            history: The buckets that were compiled for previous chunks of an inference input.
            costs: The fixed costs of a bucket and of a microbatch.
            pad_node_count: Maps a node count and `pair_axis_size` to the smallest valid padded node count.
        """
        history = history or CompiledBucketHistory()
        costs = costs or BucketCosts()
        node_counts = np.asarray(n_node, np.int64)
        graph_count = len(node_counts)
        graphs_per_step = min(batch_size or graph_count, graph_count)

        # Inference shapes come from a coarse grid, so that the next input finds its executables in the cache.
        rounded_counts = node_counts if batch_size else _round_node_counts(node_counts)
        distinct_counts, count_indices = np.unique(rounded_counts, return_inverse=True)
        distinct_padded_counts = np.array(
            [pad_node_count(max(count, 1), pair_axis_size) for count in distinct_counts.tolist()]
        )
        padded_counts = distinct_padded_counts[count_indices]

        reusable_shapes = [
            shape
            for shape in history.compiled_shapes
            if shape.graphs % data_axis_size == 0 and shape.nodes % pair_axis_size == 0
        ]
        pass_count = _ASSUMED_EPOCH_COUNT if batch_size else 1 + history.chunk_count
        # A bucket is compiled once, and adds about one dispatch to each step.
        bucket_cost = costs.compilation / pass_count + costs.dispatch * graph_count / graphs_per_step
        boundaries = select_bucket_boundaries(
            padded_counts, bucket_cost, [shape.nodes for shape in reusable_shapes], exponent=2
        )
        graph_fractions = np.bincount(np.searchsorted(boundaries, padded_counts)) / graph_count

        def count_device_slots(node_count: int, graph_fraction: float) -> int:
            """Returns the graphs per device of the bucket of `node_count` nodes, which holds `graph_fraction`."""
            max_slot_count = ceil_div(graphs_per_step, data_axis_size)
            if graphs_per_device:
                return min(graphs_per_device, max_slot_count)
            # Slots beyond the expected count hold smaller graphs or padding, but may save a second dispatch.
            spare_count = costs.dispatch // (data_axis_size * node_count**2)
            expected_count = int(graphs_per_step * graph_fraction / data_axis_size)
            slot_count = max(1, min(expected_count + spare_count, max_slot_count))
            if not batch_size:
                slot_count = round_up_to_power_of_two(slot_count)
            return max(1, min(pairs_per_device * pair_axis_size // node_count**2, slot_count))

        def compute_capacity(counts: np.ndarray, node_count: int, min_inference_count: int = 1) -> int:
            """Returns the padded length for the edge or pair `counts` of the graphs that fit in `node_count` nodes."""
            capacity = max(1, int(counts[padded_counts <= node_count].max()))
            return capacity if batch_size else round_up_to_power_of_two(max(capacity, min_inference_count))

        shapes = []
        for node_count, graph_fraction in zip(boundaries, graph_fractions, strict=True):
            shape = Shape(
                graphs=count_device_slots(node_count, graph_fraction) * data_axis_size,
                nodes=node_count,
                edges=compute_capacity(n_edge, node_count, _MIN_INFERENCE_EDGES_PER_NODE * node_count),
                pairs=0 if n_pair is None else compute_capacity(n_pair, node_count),
            )
            shapes.append(_prefer_compiled_shape(shape, reusable_shapes))
        return cls(node_counts, tuple(shapes))

    def split_into_microbatches(self, ids: Int[np.ndarray, " batch"]) -> Iterator[tuple[Shape, np.ndarray]]:
        """Splits a batch into microbatches, largest graphs first. Smaller graphs fill a bucket's spare slots.

        Args:
            ids: The indices of the graphs in the batch.

        Yields:
            The shape and the graph indices of each microbatch.
        """
        remaining_ids = ids[np.argsort(-self.node_counts[ids], kind="stable")]
        while len(remaining_ids):
            max_node_count = self.node_counts[remaining_ids[0]]
            shape = self.shapes[bisect_left(self.shapes, max_node_count, key=lambda bucket: bucket.nodes)]
            yield shape, remaining_ids[: shape.graphs]
            remaining_ids = remaining_ids[shape.graphs :]

    def compute_padding_efficiency(self, batches: list[np.ndarray]) -> float:
        """Returns the fraction of the computed node pairs that are not padding.

        Args:
            batches: The graph indices of each step.
        """
        valid_pair_count = sum(int((self.node_counts[ids] ** 2).sum()) for ids in batches)
        padded_pair_count = sum(
            shape.graphs * shape.nodes**2 for ids in batches for shape, _ in self.split_into_microbatches(ids)
        )
        return valid_pair_count / padded_pair_count


def _round_node_counts(node_counts: np.ndarray) -> np.ndarray:
    rounded_counts = round_up(node_counts, _INFERENCE_NODE_MULTIPLE)
    return np.where(node_counts <= _MAX_ROUNDED_NODE_COUNT, rounded_counts, node_counts)


def _prefer_compiled_shape(shape: Shape, compiled_shapes: list[Shape]) -> Shape:
    """Returns the largest of `compiled_shapes` that can replace `shape`, or else `shape`."""
    compatible_shapes = (
        candidate
        for candidate in compiled_shapes
        if candidate.nodes == shape.nodes and candidate.edges >= shape.edges and candidate.pairs >= shape.pairs
    )
    return max(compatible_shapes, default=shape)


def select_bucket_boundaries(
    sizes: Int[np.ndarray, " items"], bucket_cost: float, compiled_sizes: list[int], exponent: int
) -> list[int]:
    """Returns the padded sizes that minimize the total cost, in ascending order, by dynamic programming.

    Args:
        sizes: The unpadded size of each item.
        bucket_cost: The cost of each bucket that is not compiled yet.
        compiled_sizes: The padded sizes that are already compiled.
        exponent: An item costs `padded_size ** exponent`.
    """
    candidates = _list_boundary_candidates(sizes, compiled_sizes)
    bucket_cost = max(bucket_cost, _MIN_SAVED_WORK_FRACTION * float((sizes**exponent).sum()))

    # State i covers the `covered_counts[i]` items that fit in `candidates[i - 1]`. State 0 covers none.
    covered_counts = np.concatenate([[0], np.searchsorted(np.sort(sizes), candidates, side="right")])
    min_costs = np.zeros(len(covered_counts))
    predecessors = np.zeros(len(covered_counts), int)
    for state, padded_size in enumerate(candidates, start=1):
        work = (covered_counts[state] - covered_counts[:state]) * float(padded_size) ** exponent
        fixed_cost = 0.0 if padded_size in compiled_sizes else bucket_cost
        total_costs = min_costs[:state] + work + fixed_cost
        predecessors[state] = total_costs.argmin()
        min_costs[state] = total_costs.min()

    final_states = np.flatnonzero(covered_counts == len(sizes)).tolist()
    state = min(final_states, key=min_costs.__getitem__)
    boundaries = []
    while state:
        if covered_counts[state] > covered_counts[predecessors[state]]:
            boundaries.append(int(candidates[state - 1]))
        state = int(predecessors[state])
    return boundaries[::-1]


def _list_boundary_candidates(sizes: Int[np.ndarray, " items"], compiled_sizes: list[int]) -> np.ndarray:
    """Returns the distinct `sizes`, thinned geometrically if there are many, and the useful `compiled_sizes`."""
    candidates = np.unique(sizes)
    if len(candidates) > _MAX_BOUNDARY_CANDIDATES:
        grid = np.geomspace(candidates[0], candidates[-1], _MAX_BOUNDARY_CANDIDATES).round()
        candidates = np.unique(candidates[np.searchsorted(candidates, grid)])
    # The largest bucket may be an oversized one that is already compiled, if its padding costs less than compiling.
    max_size = min((size for size in compiled_sizes if size >= candidates[-1]), default=candidates[-1])
    return np.unique([*candidates, max_size, *(size for size in compiled_sizes if candidates[0] <= size <= max_size)])
