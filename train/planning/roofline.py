"""Counts the bytes that a device sends, and estimates its time with a roofline model at peak rates."""

from typing import NamedTuple

from shardgraph.train.planning.workload import DeviceWorkload

# Reads and writes of the pair state by a block's pairwise layers in one pass, with no matmul fused.
_UNFUSED_ACCESS_COUNT = 45
# The same for a fused layer: its prologue, its product and its epilogue.
_FUSED_FORWARD_ACCESS_COUNT = 4 + 3 + 3
_FUSED_BACKWARD_ACCESS_COUNT = 5 + 6 + 5
_FUSED_RECOMPUTE_ACCESS_COUNT = 4 + 3
# A scan zeroes the stack of each residual, and copies the residual into it and out again.
_SCAN_STACK_ACCESS_COUNT = 5
# The fraction of a block's pairwise FLOPs that precedes the 2-FWL product.
_PROLOGUE_FLOP_FRACTION = 1 / 3
# The backward passes of a 2-FWL product, by derivative order. Each is two products, which have backward passes too.
_BACKWARD_PASS_COUNTS = (0, 1, 4)


class RooflineEstimate(NamedTuple):
    """The communication volume and the time of one device."""

    sent_bytes: float
    compute_seconds: float
    memory_seconds: float
    communication_seconds: float
    seconds: float
    """The total, in which the three resources partly overlap."""

    @property
    def seconds_by_resource(self) -> dict[str, float]:
        """The time of each resource, by its key in `plan --json`."""
        return {
            "arithmetic": self.compute_seconds,
            "memory traffic": self.memory_seconds,
            "links": self.communication_seconds,
        }


def estimate_microbatch(shard: DeviceWorkload) -> RooflineEstimate:
    """Returns the estimate for running all the layers on `shard`, with the backward pass if it is training."""
    model = shard.config.model
    device_spec = shard.cluster.device_spec
    peak_flops = device_spec.get_peak_flops(shard.itemsize)
    derivative_order = shard.workload.derivative_order
    backward_count = _BACKWARD_PASS_COUNTS[derivative_order]
    forward_count = 1 + derivative_order if model.remat == "blocks" else 1

    pass_count = _count_forward_equivalents(shard)
    pair_sublayer_count = model.has_pair_update + model.pair_feed_forward
    multiply_adds_per_pair = 6 * pair_sublayer_count * model.pair_width**2
    if model.pairs_to_nodes:
        multiply_adds_per_pair += model.pair_width * model.heads + 2 * model.node_width
    node_matrix_count = 5 * model.pairs_to_nodes + 6 * model.node_feed_forward
    node_multiply_adds = shard.graph_count * shard.row_count * node_matrix_count * model.node_width**2
    dense_seconds = pass_count * 2 * (shard.count_pairs() * multiply_adds_per_pair + node_multiply_adds) / peak_flops
    memory_seconds = shard.count_pairs() * _count_bytes_per_pair(shard, pass_count) / device_spec.memory_bandwidth

    forward_cost = shard.matmul_plan.estimate_cost(shard.cluster)
    backward_cost = shard.matmul_plan.estimate_cost(shard.cluster, backward=True)
    sent_bytes, communication_seconds, exposed_seconds, product_flop_count = (
        forward_count * forward + backward_count * backward if model.has_pair_update else 0.0
        for forward, backward in zip(forward_cost, backward_cost, strict=True)
    )
    product_seconds = product_flop_count / peak_flops
    gathered_bytes = (forward_count + backward_count) * shard.gathered_bytes
    sent_bytes += gathered_bytes * (1 - 1 / shard.pair_axis_size)
    communication_seconds += _estimate_ring_seconds(shard, gathered_bytes, shard.pair_axis_size)

    overlapped_seconds = max(product_seconds, communication_seconds - exposed_seconds)
    layer_estimate = RooflineEstimate(
        sent_bytes,
        dense_seconds + product_seconds,
        memory_seconds,
        communication_seconds,
        max(dense_seconds, memory_seconds) + exposed_seconds + overlapped_seconds,
    )
    return RooflineEstimate(*(model.layers * value for value in layer_estimate))


def _count_forward_equivalents(shard: DeviceWorkload) -> float:
    """Returns the FLOPs of a block's dense layers, in multiples of one forward pass."""
    workload, remat = shard.workload, shard.config.model.remat
    if workload.has_forces:
        # The forces take one more pass, as they need no parameter gradients. Training differentiates both passes.
        return (6.0 if workload.training else 2.0) + (0 if remat == "none" else 2**workload.derivative_order - 1)
    if not workload.training:
        return 1.0
    pass_count = 3.0  # A backward pass costs two forward passes.
    if remat != "none" or shard.is_fused:  # The fused backward kernels always recompute.
        pass_count += 1
    if remat == "blocks" and (shard.is_chunked or shard.is_fused):
        pass_count += _PROLOGUE_FLOP_FRACTION
    return pass_count


def _count_bytes_per_pair(shard: DeviceWorkload, pass_count: float) -> float:
    """Returns one layer's memory traffic. `pass_count` is its FLOPs, in multiples of one forward pass."""
    model = shard.config.model
    state_bytes = model.pair_width * shard.itemsize
    xla_attention_bytes = 24 * model.heads
    if not shard.is_fused:
        return pass_count * (_UNFUSED_ACCESS_COUNT * state_bytes + xla_attention_bytes)
    access_count = _FUSED_FORWARD_ACCESS_COUNT
    attention_bytes = xla_attention_bytes if shard.attention_backend == "xla" else 2 * model.heads * shard.itemsize
    if shard.workload.training:
        attention_bytes *= 3
        access_count += _FUSED_BACKWARD_ACCESS_COUNT
        if model.remat == "blocks":
            access_count += _FUSED_RECOMPUTE_ACCESS_COUNT
        if not shard.is_unrolled:
            residual_count = 1 if model.remat == "blocks" else 4
            access_count += _SCAN_STACK_ACCESS_COUNT * residual_count
    return access_count * state_bytes + attention_bytes


def estimate_update(shard: DeviceWorkload) -> RooflineEstimate:
    """Returns the estimate for the all-reduce of the float32 gradients over the cluster of `shard`."""
    device_count = shard.cluster.device_count
    byte_count = 2 * 4 * shard.workload.parameter_count
    seconds = _estimate_ring_seconds(shard, byte_count, device_count)
    return RooflineEstimate(
        sent_bytes=byte_count * (1 - 1 / device_count),
        compute_seconds=0,
        memory_seconds=0,
        communication_seconds=seconds,
        seconds=seconds,
    )


def _estimate_ring_seconds(shard: DeviceWorkload, byte_count: float, device_count: int) -> float:
    """Returns the time of a ring all-gather or reduce-scatter of `byte_count` bytes over `device_count` devices."""
    cluster = shard.cluster
    link_costs = cluster.interconnect.get_link_costs(min(device_count, cluster.slice_device_count), 1)
    return (byte_count * link_costs.ring_hop + cluster.device_spec.latency_seconds) * (1 - 1 / device_count)
