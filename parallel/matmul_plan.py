"""The cost model of the sharded 2-FWL product, and the matmul plan of each schedule.

A plan divides the stack of matrices into stages. In a stage, each group of devices runs an all-to-all, which turns row
shards of all the matrices into larger shards of fewer matrices, and the groups then run a ring matmul. A group size of
1 gives the plain ring, and a single group needs no ring.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, get_args

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.parallel.config import MeshError, Schedule
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.parallel.topology import list_divisors

_MAX_CHUNK_COUNT = 4
_MIN_CHUNK_BYTES = 2**20
_MAX_PADDING_RATIO = 1.25


class MatmulShape(NamedTuple):
    """The shapes of one device's operands, [matrices, rows, nodes] and [matrices, rows, columns]."""

    matrix_count: int
    row_count: int
    node_count: int
    column_count: int
    itemsize: int


class MatmulStage(NamedTuple):
    """Consecutive matrices whose all-to-alls have the same group size."""

    matrix_count: int
    group_size: int

    @property
    def padded_matrix_count(self) -> int:
        return round_up(self.matrix_count, self.group_size)


class MatmulCost(NamedTuple):
    """The cost of one pass on one device."""

    sent_bytes: float
    communication_seconds: float
    exposed_seconds: float
    """The part of `communication_seconds` that no matmul overlaps: the all-to-alls of one chunk."""
    flop_count: float


@dataclass(frozen=True)
class MatmulPlan:
    """The stages in which `device_count` devices of the pair axis multiply operands of `shape`."""

    device_count: int
    shape: MatmulShape
    stages: tuple[MatmulStage, ...]

    @property
    def schedule(self) -> Schedule:
        group_sizes = {stage.group_size for stage in self.stages}
        if group_sizes <= {1}:
            return "ring"
        return "all_to_all" if group_sizes == {self.device_count} else "hybrid"

    @property
    def chunks(self) -> list[MatmulStage]:
        """The stages, subdivided so that one chunk can be sent while another is multiplied."""
        matrix_bytes = self.shape.row_count * self.shape.column_count * self.shape.itemsize
        chunks = []
        for stage in self.stages:
            chunk_count = 1
            if stage.group_size > 1:
                chunk_count = max(1, min(_MAX_CHUNK_COUNT, stage.matrix_count * matrix_bytes // _MIN_CHUNK_BYTES))
            chunk_size = ceil_div(stage.padded_matrix_count, stage.group_size * chunk_count) * stage.group_size
            for start in range(0, stage.matrix_count, chunk_size):
                chunks.append(MatmulStage(min(chunk_size, stage.matrix_count - start), stage.group_size))
        return chunks

    def estimate_cost(self, cluster: ClusterSpec, *, backward: bool = False) -> MatmulCost:
        """Returns the cost on `cluster` of the forward pass, or of the backward pass alone if `backward`."""
        _, row_count, node_count, column_count, itemsize = self.shape
        # The backward pass permutes the panels again, and also their gradients, in at least float32.
        ring_count = 2 if backward else 1
        ring_itemsize = itemsize + max(itemsize, 4) if backward else itemsize
        sent_bytes = ring_and_latency_seconds = all_to_all_seconds = flop_count = 0.0
        for stage in self.stages:
            link_costs = cluster.interconnect.get_link_costs(self.device_count, stage.group_size)
            hop_count = self.device_count // stage.group_size - 1
            stage_row_count = stage.padded_matrix_count * row_count
            all_to_all_bytes = stage_row_count * (node_count + 2 * column_count) * itemsize
            ring_bytes = hop_count * stage_row_count * column_count * ring_itemsize
            collective_count = hop_count * ring_count + (3 if stage.group_size > 1 else 0)

            sent_bytes += all_to_all_bytes * (1 - 1 / stage.group_size) + ring_bytes
            all_to_all_seconds += all_to_all_bytes * link_costs.all_to_all
            ring_and_latency_seconds += ring_bytes * link_costs.ring_hop
            ring_and_latency_seconds += cluster.device_spec.latency_seconds * collective_count
            flop_count += 2 * stage_row_count * node_count * column_count * ring_count
        return MatmulCost(
            sent_bytes=sent_bytes,
            communication_seconds=ring_and_latency_seconds + all_to_all_seconds,
            exposed_seconds=all_to_all_seconds / len(self.chunks),
            flop_count=flop_count,
        )


def check_schedule(schedule: str, pair_axis_size: int, channel_count: int) -> None:
    """Raises `MeshError` if `schedule` is unknown, or cannot shard `channel_count` over `pair_axis_size` devices."""
    if schedule not in get_args(Schedule):
        raise MeshError(f"Unknown schedule {schedule!r}. Choose from {', '.join(get_args(Schedule))}.")
    if schedule == "all_to_all" and pair_axis_size > channel_count:
        raise MeshError(
            f"The all_to_all schedule requires a channel for each device of the pair axis; got {channel_count} "
            f"channels and {pair_axis_size} devices. Use hybrid or auto."
        )


@cache
def select_matmul_plan(schedule: str, device_count: int, shape: MatmulShape, cluster: ClusterSpec) -> MatmulPlan:
    """Returns the fastest plan that `schedule` allows.

    Args:
        schedule: `hybrid` selects among the plans with all-to-alls, if there are any. `auto` also allows the ring.
        device_count: The size of the pair axis.
        shape: The shapes of one device's operands.
        cluster: Provides the interconnect and the peak FLOP/s.
    """
    matrix_count = shape.matrix_count

    def make_plan(*stages: MatmulStage) -> MatmulPlan:
        return MatmulPlan(device_count, shape, stages)

    def estimate_seconds(plan: MatmulPlan) -> float:
        costs = plan.estimate_cost(cluster), plan.estimate_cost(cluster, backward=True)
        peak_flops = cluster.device_spec.get_peak_flops(shape.itemsize)
        return sum(cost.communication_seconds + cost.flop_count / peak_flops for cost in costs)

    if schedule == "ring" or device_count == 1:
        return make_plan(MatmulStage(matrix_count, 1))
    if schedule == "all_to_all":
        # The remainder is a separate stage, so that padding copies only those matrices.
        remainder = matrix_count % device_count
        counts = (matrix_count - remainder, remainder)
        return make_plan(*(MatmulStage(count, device_count) for count in counts if count))
    plans = [
        make_plan(*_make_unpadded_stages(matrix_count, device_count, max_group_size))
        for max_group_size in list_divisors(device_count)
    ]
    # Only a plan without a ring has enough free memory for padding.
    padded_stage = MatmulStage(matrix_count, device_count)
    if padded_stage.padded_matrix_count <= _MAX_PADDING_RATIO * matrix_count:
        plans.append(make_plan(padded_stage))
    if schedule == "hybrid":
        plans = [plan for plan in plans if plan.schedule != "ring"] or plans
    return min(plans, key=estimate_seconds)


def _make_unpadded_stages(matrix_count: int, device_count: int, max_group_size: int) -> list[MatmulStage]:
    """Assigns as many matrices as possible to groups of `max_group_size`, and the remainder to smaller groups."""
    stages = []
    for group_size in reversed(list_divisors(device_count)):
        if group_size <= min(max_group_size, matrix_count):
            stages.append(MatmulStage(matrix_count - matrix_count % group_size, group_size))
            matrix_count %= group_size
    return stages
