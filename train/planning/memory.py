"""Estimates a device's peak memory in one step.

Residuals are counted. XLA's temporary buffers are a multiple of the pair state, fitted to executables that it compiled
for H100s and for CPUs. A TPU is assumed to behave like an H100, with tile padding.
"""

from typing import NamedTuple

from shardgraph.models.encodings import count_encoded_channels
from shardgraph.models.potential import has_pair_remat
from shardgraph.train.planning.workload import DeviceWorkload

_FLOAT32_BYTES = 4
# XLA's schedule of unrolled layers keeps the buffers of several layers' rings live at once.
_MAX_LIVE_RING_COUNT = 3
# A second derivative saves the residuals of the forward pass, of the first backward pass, and their cotangents.
_SECOND_ORDER_FACTOR = 3
# Copies of a channel of the distance encoding: it and its three derivatives, each with a sum over periodic images.
_JACOBIAN_BUFFER_COUNT = 8
_OPTIMIZER_MOMENT_COUNTS = {"muon": 1, "adamw": 2}


class BufferCounts(NamedTuple):
    """Number of live buffers per node pair, by dtype and width."""

    state: float = 0
    """Of width `pair_width`, in the compute dtype."""
    float32_state: float = 0
    """Of width `pair_width`, in float32."""
    heads: float = 0
    """Of width `heads`, in float32."""
    scalars: float = 0
    """Of width 1, in float32."""

    def count_bytes(self, shard: DeviceWorkload, row_count: int | None = None) -> float:
        """Returns the size of these buffers for `row_count` rows of `shard`, or for all its rows."""
        model = shard.config.model
        float32_count = self.float32_state * model.pair_width + self.heads * model.heads + self.scalars
        bytes_per_pair = self.state * model.pair_width * shard.itemsize + _FLOAT32_BYTES * float32_count
        return shard.count_pairs(row_count) * bytes_per_pair


class MemoryCoefficients(NamedTuple):
    """The fitted buffer counts of one XLA backend."""

    residuals: BufferCounts
    """Saved for each layer without rematerialization."""
    unchunked: BufferCounts
    """In the backward pass of one block."""
    in_product: BufferCounts
    """In a chunked block, during the 2-FWL product."""
    ring_buffer_count: float
    """Additional float32 copies of the pair state, where the product runs as a ring."""
    between_chunks: BufferCounts
    in_chunk: BufferCounts
    parameter_copy_count: float
    """The parameters, the gradient accumulator, one gradient, and temporaries."""
    fused: BufferCounts
    """In the backward pass of one fused layer, in an unrolled scan."""


_CPU_COEFFICIENTS = MemoryCoefficients(
    residuals=BufferCounts(state=22, float32_state=6.3, heads=0.3, scalars=19),
    unchunked=BufferCounts(state=19, float32_state=9, heads=1.3, scalars=15),
    in_product=BufferCounts(state=6.6, float32_state=3),
    ring_buffer_count=2.7,
    between_chunks=BufferCounts(state=5.4, float32_state=2, scalars=8),
    in_chunk=BufferCounts(state=17, float32_state=4, heads=2, scalars=11),
    parameter_copy_count=4,
    fused=BufferCounts(state=4),
)
_ACCELERATOR_COEFFICIENTS = MemoryCoefficients(
    residuals=BufferCounts(state=24, float32_state=5, heads=0.7, scalars=13),
    unchunked=BufferCounts(state=21.6, float32_state=2.6, heads=2.8, scalars=11),
    in_product=BufferCounts(state=8.7, float32_state=0.4, scalars=4),
    ring_buffer_count=1.1,
    between_chunks=BufferCounts(state=8.1),
    in_chunk=BufferCounts(state=15, heads=1, scalars=8),
    parameter_copy_count=3,
    fused=BufferCounts(state=3.5, heads=1),
)
_POTENTIAL_RESIDUALS = BufferCounts(state=16)
"""Those of a block of `model.architecture=potential`, fitted on a CPU."""


def estimate_peak_bytes(shard: DeviceWorkload) -> int:
    """Returns the peak memory of the device that runs `shard`."""
    coefficients = _CPU_COEFFICIENTS if shard.cluster.device_spec.platform == "cpu" else _ACCELERATOR_COEFFICIENTS
    model = shard.config.model
    workload = shard.workload
    pair_count = shard.count_pairs()
    channel_count = count_encoded_channels(model)
    # Encodings are computed in float32, then concatenated.
    encoding_bytes = pair_count * (channel_count * (_FLOAT32_BYTES + shard.itemsize) + 12)
    step_bytes = pair_count * channel_count * shard.itemsize + _estimate_temporary_bytes(shard, coefficients)
    step_bytes += 2 * _FLOAT32_BYTES * workload.pair_output_count * (pair_count + shard.graph_count * shard.shape.pairs)
    parameter_bytes: float = _FLOAT32_BYTES * workload.parameter_count
    step_bytes += _count_sequence_layer_bytes(shard)
    if workload.derivative_order:
        step_bytes += model.layers * _count_layer_residual_bytes(shard, coefficients)
    if workload.derivative_order == 2:
        step_bytes *= _SECOND_ORDER_FACTOR
    if model.cutoff and workload.has_forces:
        step_bytes += pair_count * _FLOAT32_BYTES * _JACOBIAN_BUFFER_COUNT * (model.distance_basis or 0)
    if workload.training:
        parameter_bytes *= coefficients.parameter_copy_count
    activation_bytes = max(encoding_bytes, step_bytes)
    return int(activation_bytes + _count_input_bytes(shard) + parameter_bytes + count_optimizer_state_bytes(shard))


def count_optimizer_state_bytes(shard: DeviceWorkload) -> int:
    """Returns the size of the optimizer state and the EMA parameters, which stay live while `shard` runs."""
    if not shard.workload.training:
        return 0
    optim = shard.config.optim
    copy_count = _OPTIMIZER_MOMENT_COUNTS[optim.name] + (1 if optim.average else 0)
    return _FLOAT32_BYTES * shard.workload.parameter_count * copy_count


def _count_sequence_layer_bytes(shard: DeviceWorkload) -> float:
    """Returns the residuals and the temporary buffers of the convolutions and of the products of the nodes."""
    model = shard.config.model
    live_layer_count = model.layers if shard.workload.training and model.remat != "blocks" else 1
    # A convolution saves its seven windows, and its input and output.
    node_channel_count = 10 * model.convolutions * model.node_width + 2 * model.product_rank * model.pair_width
    node_bytes = shard.graph_count * shard.row_count * node_channel_count * shard.itemsize
    pair_state_count = model.pair_convolution * (live_layer_count + 1) + bool(model.product_rank)
    return live_layer_count * node_bytes + BufferCounts(state=pair_state_count).count_bytes(shard)


def _count_layer_residual_bytes(shard: DeviceWorkload, coefficients: MemoryCoefficients) -> float:
    """Returns the bytes that one layer saves for the backward pass."""
    model = shard.config.model
    node_state_bytes = shard.graph_count * shard.row_count * model.node_width * shard.itemsize
    bias_bytes = shard.count_pairs() * model.heads * shard.itemsize if shard.is_fused else 0
    if model.remat == "blocks" or (model.remat == "pairs" and not has_pair_remat(model, shard.workload.has_forces)):
        return BufferCounts(state=1).count_bytes(shard) + bias_bytes + 3 * node_state_bytes
    residuals = BufferCounts(state=4)  # The pair state, both operands and the product.
    if model.is_potential:
        residuals = _POTENTIAL_RESIDUALS
    elif model.remat == "none" and not shard.is_fused:
        residuals = coefficients.residuals
    return residuals.count_bytes(shard) + bias_bytes + shard.gathered_bytes + 18 * node_state_bytes


def _estimate_temporary_bytes(shard: DeviceWorkload, coefficients: MemoryCoefficients) -> float:
    """Returns the temporary memory of the backward pass. Inference needs less, by an amount that is not fitted."""
    model = shard.config.model
    ring_matrix_count = sum(
        stage.padded_matrix_count for stage in shard.matmul_plan.stages if stage.group_size < shard.pair_axis_size
    )
    ring_fraction = ring_matrix_count / shard.matmul_plan.shape.matrix_count
    ring_bytes = BufferCounts(float32_state=coefficients.ring_buffer_count * ring_fraction).count_bytes(shard)
    if shard.is_fused:
        layer_bytes = coefficients.fused.count_bytes(shard)
        if shard.is_unrolled:
            return layer_bytes + min(model.layers, _MAX_LIVE_RING_COUNT) * ring_bytes
        # A scan copies a layer's residuals out of their stacks, and a rematerialized block recomputes them.
        residuals = BufferCounts(state=4 if model.remat == "blocks" else 2)
        return layer_bytes + residuals.count_bytes(shard) + ring_bytes
    if model.is_potential:  # A recomputed block has its residuals, which are otherwise counted for each layer.
        has_residuals = shard.workload.derivative_order and model.remat == "none"
        return ring_bytes + (0 if has_residuals else _POTENTIAL_RESIDUALS.count_bytes(shard))
    if shard.workload.derivative_order == 2 or (shard.workload.derivative_order and model.remat == "none"):
        return coefficients.residuals.count_bytes(shard)
    if not shard.is_chunked:
        return coefficients.unchunked.count_bytes(shard)
    return max(
        coefficients.in_product.count_bytes(shard) + ring_bytes,
        coefficients.between_chunks.count_bytes(shard)
        + coefficients.in_chunk.count_bytes(shard, shard.chunk_row_count),
    )


def _count_input_bytes(shard: DeviceWorkload) -> int:
    """Returns the size of the node features, and of the pair list and the embedded edge list, which are replicated."""
    workload = shard.workload
    node_element_count = shard.row_count * workload.node_feature_count
    edge_element_count = shard.shape.edges * (2 + workload.edge_feature_count + shard.config.model.pair_width)
    pair_element_count = 4 * shard.shape.pairs
    return _FLOAT32_BYTES * shard.graph_count * (node_element_count + edge_element_count + pair_element_count)
