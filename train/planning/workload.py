"""The sizes of the data and the model that a plan depends on, and one device's shard of a microbatch."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from shardgraph.common.arithmetic import round_up
from shardgraph.common.host import count_cores
from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import BucketCosts, Buckets, CompiledBucketHistory, Shape
from shardgraph.graphs.containers.graph_set import EDGE_ARRAY_NAMES, NODE_ARRAY_NAMES
from shardgraph.graphs.containers.raw_graphs import check_node_count
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.pairwise.padding import pad_node_count
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.models.pair_backend import make_pair_spec, should_unroll_layers
from shardgraph.models.row_chunking import choose_chunk_rows
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.parallel.matmul_plan import MatmulPlan, MatmulShape, select_matmul_plan
from shardgraph.train.config import Config
from shardgraph.train.execution.functional_model import FunctionalModel
from shardgraph.train.planning.backends import predict_backend


class _BucketingOptions(NamedTuple):
    pairs_per_device: int
    """A CPU is fastest while a microbatch stays in its cache. An accelerator needs many more pairs to be saturated."""
    costs: BucketCosts


_XLA_CPU_BUCKETING = _BucketingOptions(1536, BucketCosts())
# The CPU kernels work in tiles and skip the padding, so a padded pair costs little compared with compiling a bucket.
_FUSED_CPU_BUCKETING = _BucketingOptions(4096, BucketCosts(compilation=5_000_000))
_FUSED_CPU_INFERENCE_BUCKETING = _BucketingOptions(8192, BucketCosts(compilation=2_000_000))
# For one accelerator. The time of a microbatch of molecules is mostly the launch overhead of its many small kernels.
_ACCELERATOR_BUCKETING = _BucketingOptions(2**18, BucketCosts(compilation=2**29, dispatch=2**16))


@dataclass(frozen=True)
class Workload:
    """The sizes of a set of graphs and of the model that runs on them."""

    n_node: Int[np.ndarray, " graphs"]
    n_edge: Int[np.ndarray, " graphs"]
    largest_graph_name: str
    """For error messages."""
    node_feature_count: int
    edge_feature_count: int
    parameter_count: int
    """The number of model parameters."""
    training: bool
    n_pair: Int[np.ndarray, " graphs"] | None = None
    """For a pair-level task, the number of pairs that have labels or get predictions."""
    pair_output_count: int = 0
    """The number of values that the model returns for every pair: outputs and embedding channels."""
    masks_edges: bool = False
    """Whether each step masks different edges, as link prediction does."""
    bucket_history: CompiledBucketHistory | None = None
    """For chunked inference, the buckets that are already compiled."""
    model: FunctionalModel | None = None
    """With `graphs`, what is compiled and checked if the model has custom classes or an ablation."""
    graphs: GraphSet | None = None
    has_forces: bool = False
    """Whether the model's outputs need a backward pass, which training then differentiates again."""

    @classmethod
    def from_graphs(cls, graphs: GraphSet, model: FunctionalModel, *, training: bool) -> Self:
        """Returns the workload of running a model on a set of graphs.

        Args:
            graphs: The encoded graphs.
            model: Provides the numbers of parameters and of outputs.
            training: Whether each step has a backward pass and an update.
        """
        arrays = graphs.packed.arrays
        largest_graph_name = graphs.format_location(int(graphs.n_node.argmax()))
        node_feature_count = sum(arrays[name].shape[1] for name in NODE_ARRAY_NAMES)
        edge_feature_count = sum(arrays[name].shape[1] for name in EDGE_ARRAY_NAMES[2:])
        parameter_count = model.parameter_count
        n_pair = graphs.n_pair
        pair_output_count = sum(head.outputs for head in model.signature.heads if head.level == "pair")
        # The logits, their transpose and the probabilities.
        pair_output_count += 3 * any(head.lists_partners for head in model.signature.heads)
        # Pair features take as much memory as outputs, and so does the embedding of each categorical column.
        if "pair_numbers" in arrays:
            column_count = arrays["pair_categories"].shape[1]
            pair_output_count += arrays["pair_numbers"].shape[1] + column_count * model.config.pair_width
        return cls(
            graphs.n_node,
            graphs.n_edge,
            largest_graph_name,
            node_feature_count,
            edge_feature_count,
            parameter_count,
            training,
            n_pair,
            pair_output_count,
            model=model,
            graphs=graphs,
            has_forces=model.signature.has_forces,
        )

    def resize_graphs(self, node_count: int, graph_count: int) -> Self:
        """Returns a workload of equal-sized graphs that have the same mean degree.

        Args:
            node_count: The number of nodes in each graph.
            graph_count: The number of graphs.
        """
        check_node_count(node_count)
        total_node_count = int(self.n_node.sum())
        edge_count = min(node_count**2, round(node_count * int(self.n_edge.sum()) / max(1, total_node_count)))
        n_pair = None
        if self.n_pair is not None:
            is_dense = (self.n_pair == self.n_node.astype(np.int64) ** 2).all()
            pair_count = node_count**2 if is_dense else node_count * int(self.n_pair.sum()) // total_node_count
            n_pair = np.full(graph_count, pair_count)
        return replace(
            self,
            n_node=np.full(graph_count, node_count),
            n_edge=np.full(graph_count, edge_count),
            n_pair=n_pair,
            largest_graph_name="a graph",
        )

    @property
    def derivative_order(self) -> int:
        """How many times a step differentiates the model: once for training, and once for forces."""
        return self.training + self.has_forces

    @property
    def caches_encodings(self) -> bool:
        """Whether every step has the same single graph, whose structural encodings are then computed once."""
        return len(self.n_node) == 1 and not self.masks_edges and not self.has_forces

    def fit_buckets(self, config: Config, cluster: ClusterSpec, data_axis_size: int, pair_axis_size: int) -> Buckets:
        """Returns the buckets of these graphs.

        Args:
            config: Provides the batch sizes and the requested backends.
            cluster: Its platform determines the size of a microbatch and the cost of another bucket.
            data_axis_size: Divides the graph count of every bucket.
            pair_axis_size: Divides the node count of every bucket.
        """
        device_count = data_axis_size * pair_axis_size
        largest_shape = Shape(data_axis_size, round_up(max(1, int(self.n_node.max())), pair_axis_size), 1)
        pair_backend = DeviceWorkload(config, self, cluster, data_axis_size, pair_axis_size, largest_shape).pair_backend
        if cluster.device_spec.platform != "cpu":
            pairs_per_device, costs = _ACCELERATOR_BUCKETING
            costs = BucketCosts(*(cost * device_count for cost in costs))
        elif pair_backend == "xla":
            pairs_per_device, costs = _XLA_CPU_BUCKETING
        else:
            pairs_per_device, costs = _FUSED_CPU_BUCKETING if self.training else _FUSED_CPU_INFERENCE_BUCKETING
            pairs_per_device *= max(1, count_cores() // device_count)
        return Buckets.fit(
            self.n_node,
            self.n_edge,
            batch_size=config.train.batch_size if self.training else None,
            pairs_per_device=pairs_per_device,
            graphs_per_device=config.train.microbatch_size,
            data_axis_size=data_axis_size,
            pair_axis_size=pair_axis_size,
            n_pair=self.n_pair,
            history=self.bucket_history,
            pad_node_count=pad_node_count if pair_backend == "pallas_gpu" else round_up,
            costs=costs,
        )


@dataclass(frozen=True)
class DeviceWorkload:
    """One device's shard of a microbatch of `shape`."""

    config: Config
    workload: Workload
    cluster: ClusterSpec
    data_axis_size: int
    pair_axis_size: int
    shape: Shape

    @property
    def graph_count(self) -> int:
        return self.shape.graphs // self.data_axis_size

    @property
    def row_count(self) -> int:
        return self.shape.nodes // self.pair_axis_size

    @property
    def itemsize(self) -> int:
        return 2 if self.config.train.precision == "bfloat16" else 4

    @property
    def gathered_bytes(self) -> int:
        """The size of the arrays that a block all-gathers: keys, values, and the term that it adds to each column."""
        model = self.config.model
        channel_count = model.pair_width if model.nodes_to_pairs else 0
        if model.pairs_to_nodes:
            channel_count += 2 * model.kv_head_count * model.head_size
        return self.graph_count * self.shape.nodes * channel_count * self.itemsize

    @property
    def pair_spec(self) -> PairwiseSpec:
        model = self.config.model
        shape = (self.graph_count, self.row_count, self.shape.nodes)
        has_dropout = self.workload.training and model.dropout > 0
        return make_pair_spec(model, self.config.train.precision, shape, has_dropout=has_dropout)

    @property
    def attention_spec(self) -> AttentionSpec:
        model = self.config.model
        sizes = self.chunk_row_count, self.shape.nodes, self.graph_count
        return AttentionSpec(model.heads, model.kv_head_count, model.head_size, self.pair_spec.dtype, *sizes)

    @property
    def kernel_specs(self) -> dict[str, Hashable]:
        """By the config key that names their backend."""
        return {"attention": self.attention_spec, "chains": self.pair_spec}

    @cached_property
    def pair_backend(self) -> str:
        return predict_backend(self.config.model, "chains", self.pair_spec, self.cluster.device_spec)

    @cached_property
    def attention_backend(self) -> str:
        return predict_backend(self.config.model, "attention", self.attention_spec, self.cluster.device_spec)

    @property
    def is_fused(self) -> bool:
        return self.pair_backend != "xla"

    @property
    def is_unrolled(self) -> bool:
        return self.is_fused and should_unroll_layers(self.config.model)

    @cached_property
    def chunk_row_count(self) -> int:
        """The number of rows that the pairwise layers process at once."""
        if self.is_fused or self.config.model.is_potential:
            return self.row_count
        platform = self.cluster.device_spec.platform
        return choose_chunk_rows(self.config.model, platform, self.graph_count, self.row_count, self.shape.nodes)

    @property
    def is_chunked(self) -> bool:
        return self.chunk_row_count < self.row_count

    @cached_property
    def matmul_plan(self) -> MatmulPlan:
        shape = MatmulShape(
            matrix_count=self.graph_count * self.config.model.pair_width,
            row_count=self.row_count,
            node_count=self.shape.nodes,
            column_count=self.shape.nodes,
            itemsize=self.itemsize,
        )
        return select_matmul_plan(self.config.mesh.schedule, self.pair_axis_size, shape, self.cluster)

    def count_pairs(self, row_count: int | None = None) -> int:
        """Returns the pairs in `row_count` rows of each graph, or in all its rows, including a TPU's tile padding."""
        row_count = row_count or self.row_count
        column_count = self.shape.nodes
        if self.cluster.device_spec.platform == "tpu":
            row_count = round_up(row_count, 32 // self.itemsize)
            column_count = round_up(column_count, 128)
        return self.graph_count * row_count * column_count
