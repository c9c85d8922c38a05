"""Selects the mesh shape and the rematerialization policy, and suggests a fix when no plan fits in memory."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.batching import Buckets, Sampler
from shardgraph.models.config import Remat
from shardgraph.models.potential import has_pair_remat
from shardgraph.parallel.chips import CPU, GIB, H100, V5E, V5P, DeviceSpec
from shardgraph.parallel.config import MeshConfig
from shardgraph.parallel.machine import ClusterSpec, create_cluster_spec, list_device_counts
from shardgraph.parallel.matmul_plan import check_schedule
from shardgraph.parallel.mesh import list_mesh_shapes
from shardgraph.train.config import Config
from shardgraph.train.planning.compiled_memory import measure_peak_bytes
from shardgraph.train.planning.invariance import find_sharding_error
from shardgraph.train.planning.memory import estimate_peak_bytes
from shardgraph.train.planning.roofline import RooflineEstimate, estimate_microbatch, estimate_update
from shardgraph.train.planning.workload import DeviceWorkload, Workload

# `remat=auto` selects a faster policy only if it needs at most this fraction of the memory. Other processes also use a
# CPU's memory.
_MAX_MEMORY_FRACTION = {"cpu": 0.4, "gpu": 0.8, "tpu": 0.7}
# A run compiles a second bucket for its memory only if the first needs more than this fraction.
_MIN_SIGNIFICANT_MEMORY_FRACTION = 0.05
_MAX_SAMPLED_STEP_COUNT = 8
_MAX_SAMPLED_GRAPH_COUNT = 1024


class MemoryLimitError(InputError):
    """No plan fits in the memory of the devices."""


@dataclass(frozen=True)
class Plan:
    """The choices for running a workload on a cluster, with their estimated memory and time."""

    config: Config
    """With `mesh.data`, `mesh.pair`, `mesh.schedule` and `model.remat` resolved."""
    buckets: Buckets
    largest_shard: DeviceWorkload
    """The microbatch that needs the most memory."""
    peak_bytes: int
    """On one device."""
    estimate: RooflineEstimate
    """For one training step. It describes the built-in block."""
    is_compiled: bool = False
    """Whether `peak_bytes` comes from the compiler."""

    @property
    def memory_source(self) -> Literal["fitted", "compiler", "inapplicable"]:
        """Where `peak_bytes` comes from. The fitted coefficients apply only to the complete built-in model."""
        if self.is_compiled:
            return "compiler"
        return "inapplicable" if self.config.model.has_custom_classes or self.config.model.is_ablated else "fitted"

    @property
    def cluster(self) -> ClusterSpec:
        return self.largest_shard.cluster

    @property
    def fits(self) -> bool:
        """Whether the estimated peak is within a device's memory."""
        return self.peak_bytes <= self.cluster.memory_bytes

    @property
    def bound(self) -> str:
        """The name of the resource that takes the most time."""
        seconds_by_resource = self.estimate.seconds_by_resource
        return max(seconds_by_resource, key=seconds_by_resource.__getitem__)


def select_plan(config: Config, workload: Workload, cluster: ClusterSpec) -> Plan:
    """Returns the fastest plan that fits in memory or, if none fits, the plan that needs the least memory.

    Args:
        config: The plan retains every mesh and remat option that this specifies.
        workload: The sizes of the graphs and of the model.
        cluster: The devices, all of which the plan uses.

    Raises:
        MeshError: The mesh or the schedule of `config` is invalid for `cluster`.
        InputError: `config` shards the rows, and one of its classes does not support that.
    """
    return verify_plan(config, estimate_plan(config, workload, cluster))


def verify_plan(config: Config, plan: Plan) -> Plan:
    """Returns `plan`, or another one for `config`, after checking it against a model that is not the built-in one."""
    workload, cluster = plan.largest_shard.workload, plan.cluster
    if plan.memory_source != "inapplicable" or workload.model is None:
        return plan
    if cluster.is_attached and plan.fits and not config.model.has_custom_classes:
        return plan  # An ablation needs no more memory than the complete model.
    if plan.largest_shard.pair_axis_size > 1 and (error := find_sharding_error(workload)):
        if list_mesh_shapes(config.mesh, cluster)[0][1] > 1:
            raise InputError(
                f"The rows of this model cannot be sharded, but the mesh has mesh.pair={plan.config.mesh.pair}. "
                f"{error} Use --mesh.pair=1, or let rows interact only through gather, sum_nodes and multiply_pairs "
                "of the context."
            )
        plan = estimate_plan(replace(config, mesh=replace(config.mesh, pair=1)), workload, cluster)

    compiled_plans = []
    for candidate, max_bytes in _list_candidates(config, plan):
        compiled_plan = _measure_plan(candidate)
        if compiled_plan is None:
            return plan
        if compiled_plan.peak_bytes <= max_bytes:
            return compiled_plan
        compiled_plans.append(compiled_plan)
    return min(compiled_plans, key=lambda plan: plan.peak_bytes)


def _list_candidates(config: Config, plan: Plan) -> Iterator[tuple[Plan, float]]:
    """Yields `plan` and then the plans for `config` that need less memory, each with the bytes that it may use."""
    workload, cluster = plan.largest_shard.workload, plan.cluster
    if config.model.remat == "auto":
        if plan.config.model.remat != "blocks":
            yield plan, _MAX_MEMORY_FRACTION[cluster.device_spec.platform] * cluster.memory_bytes
        config = replace(config, model=replace(config.model, remat="blocks"))
    pair_axis_size = plan.largest_shard.pair_axis_size
    for mesh_shape in _list_allowed_mesh_shapes(config, cluster):
        if mesh_shape[1] == pair_axis_size or (mesh_shape[1] > pair_axis_size and not find_sharding_error(workload)):
            yield _plan_for_mesh(config, workload, cluster, *mesh_shape), cluster.memory_bytes


def _measure_plan(plan: Plan) -> Plan | None:
    """Returns `plan` with the compiler's peak memory, or None if its devices have no compiler here."""
    measured_plans = []
    # A block whose memory grows faster than the pairs has its peak in the bucket with the most nodes.
    for shape in dict.fromkeys([plan.buckets.shapes[-1], plan.largest_shard.shape]):
        shard = replace(plan.largest_shard, shape=shape)
        peak_bytes = measure_peak_bytes(shard, plan.buckets)
        if peak_bytes is None:
            return None
        measured_plans.append(replace(plan, largest_shard=shard, peak_bytes=peak_bytes, is_compiled=True))
        if plan.cluster.is_attached and peak_bytes < _MIN_SIGNIFICANT_MEMORY_FRACTION * plan.cluster.memory_bytes:
            break
    return max(measured_plans, key=lambda plan: plan.peak_bytes)


def estimate_plan(config: Config, workload: Workload, cluster: ClusterSpec) -> Plan:
    """Returns the result of `select_plan` for the complete built-in model, without compiling anything."""
    if config.mesh.memory_gib:
        cluster = replace(cluster, memory_bytes=int(config.mesh.memory_gib * GIB))
    mesh_shapes = _list_allowed_mesh_shapes(config, cluster)
    plans = [_plan_for_mesh(config, workload, cluster, *mesh_shape) for mesh_shape in mesh_shapes]
    if feasible_plans := [plan for plan in plans if plan.fits]:
        return min(feasible_plans, key=lambda plan: plan.estimate.seconds)
    return min(plans, key=lambda plan: plan.peak_bytes)


def _list_allowed_mesh_shapes(config: Config, cluster: ClusterSpec) -> list[tuple[int, int]]:
    mesh_shapes = list_mesh_shapes(config.mesh, cluster)
    if config.mesh.schedule == "all_to_all":
        mesh_shapes = [shape for shape in mesh_shapes if shape[1] <= config.model.pair_width] or mesh_shapes
        check_schedule("all_to_all", mesh_shapes[0][1], config.model.pair_width)
    return mesh_shapes


def _plan_for_mesh(
    config: Config, workload: Workload, cluster: ClusterSpec, data_axis_size: int, pair_axis_size: int
) -> Plan:
    config = replace(config, mesh=replace(config.mesh, data=data_axis_size, pair=pair_axis_size))
    buckets = workload.fit_buckets(config, cluster, data_axis_size, pair_axis_size)
    last_shard = DeviceWorkload(config, workload, cluster, data_axis_size, pair_axis_size, buckets.shapes[-1])
    config = _resolve_schedule(last_shard)
    steps = _sample_steps(config, workload)
    microbatch_counts = Counter(shape for graph_ids in steps for shape, _ in buckets.split_into_microbatches(graph_ids))

    def make_plan(remat: Remat | bool) -> Plan:
        planned_config = replace(config, model=replace(config.model, remat=remat))
        shards = [replace(last_shard, config=planned_config, shape=shape) for shape in buckets.shapes]
        largest_shard = max(shards, key=estimate_peak_bytes)
        totals = np.zeros(len(RooflineEstimate._fields))
        for shard in shards:
            totals += np.array(estimate_microbatch(shard)) * microbatch_counts[shard.shape] / len(steps)
        if workload.training:
            totals += np.array(estimate_update(largest_shard))
        estimate = RooflineEstimate(*totals.tolist())
        return Plan(planned_config, buckets, largest_shard, estimate_peak_bytes(largest_shard), estimate)

    if config.model.remat != "auto":
        return make_plan(config.model.remat)
    min_memory_plan = make_plan("blocks")
    max_bytes = _MAX_MEMORY_FRACTION[cluster.device_spec.platform] * cluster.memory_bytes
    faster_plans = map(make_plan, _list_faster_remat_policies(min_memory_plan.largest_shard))
    return next((plan for plan in faster_plans if plan.peak_bytes <= max_bytes), min_memory_plan)


def _list_faster_remat_policies(shard: DeviceWorkload) -> list[Remat]:
    """Returns the policies that run `shard` faster than "blocks" does, fastest first."""
    if not shard.workload.derivative_order:
        return []
    if not shard.is_fused and not has_pair_remat(shard.config.model, shard.workload.has_forces):
        return ["none"]
    if shard.is_fused:  # "none" would save the same arrays.
        return ["pairs"]
    if shard.cluster.device_spec is CPU:
        # Measured: a CPU recomputes in its cache faster than it reads from memory.
        return ["pairs"] if shard.is_chunked else []
    return ["none", "pairs"]


def _resolve_schedule(shard: DeviceWorkload) -> Config:
    """Returns the config of `shard`, with `auto` replaced by the schedule of its matmul plan, to be recorded."""
    config = shard.config
    if config.mesh.schedule != "auto":
        return config
    schedule = shard.matmul_plan.schedule
    # The channels of several graphs may fill a group that the channels of one graph would not.
    if schedule == "all_to_all" and shard.pair_axis_size > config.model.pair_width:
        schedule = "hybrid"
    return replace(config, mesh=replace(config.mesh, schedule=schedule))


def get_sampling_stride(graph_count: int) -> int:
    """Returns k such that the estimate of an inference plan for `graph_count` graphs is that of every k-th graph."""
    return math.ceil(graph_count / _MAX_SAMPLED_GRAPH_COUNT)


def _sample_steps(config: Config, workload: Workload) -> list[np.ndarray]:
    """Returns the graph IDs of a few representative steps."""
    graph_count = len(workload.n_node)
    if not workload.training:
        return [np.arange(0, graph_count, get_sampling_stride(graph_count))]
    sampler = Sampler.from_node_counts(
        workload.n_node, config.train.batch_size, config.run.seed, config.train.subsample_nodes
    )
    return [sampler.sample_ids(step + 1) for step in range(min(sampler.steps_per_epoch, _MAX_SAMPLED_STEP_COUNT))]


def check_memory_limit(config: Config, plan: Plan) -> None:
    """Checks that a plan fits in device memory. It accepts a plan whose estimate does not apply to the model.

    Args:
        config: The requested config, from which the plan was made.
        plan: The plan to check.

    Raises:
        MemoryLimitError: It does not fit. The message names the largest graph and suggests a fix.
    """
    if plan.fits or plan.memory_source == "inapplicable":
        return
    workload = plan.largest_shard.workload
    cluster = plan.cluster
    raise MemoryLimitError(
        f"{workload.largest_graph_name} has {workload.n_node.max():,} nodes. This model would need about "
        f"{plan.peak_bytes / GIB:,.1f} GiB on each device of {cluster.name}, "
        f"which has {cluster.memory_bytes / GIB:,.1f} GiB. {suggest_memory_fix(config, plan)}"
    )


def suggest_memory_fix(config: Config, plan: Plan) -> str:
    """Returns a message that names the overrides, or else the smallest cluster, with which the workload would fit.

    Args:
        config: The requested config, from which the plan was made.
        plan: A plan that does not fit in memory.
    """
    workload = plan.largest_shard.workload
    cluster = plan.cluster
    if plan.memory_source != "fitted":  # The search below would compile the model for every candidate.
        error = find_sharding_error(workload)
        sharding_advice = f"Its rows cannot be sharded. {error}" if error else "So does a larger mesh.pair."
        return (
            "--train.microbatch_size=1, --model.remat=blocks, a smaller model.pair_width or fewer model.layers need "
            f"less memory. {sharding_advice}"
        )
    relaxed_config = replace(
        config,
        mesh=MeshConfig(memory_gib=config.mesh.memory_gib),
        model=replace(config.model, remat="auto", chunk_pairs=None),
        train=replace(config.train, microbatch_size=1),
    )
    relaxed_plan = select_plan(relaxed_config, workload, cluster)
    if relaxed_plan.fits:
        requested = _get_memory_options(config)
        suggested = _get_memory_options(replace(relaxed_config, mesh=relaxed_plan.config.mesh))
        if config.mesh.schedule == "auto":
            del suggested["mesh.schedule"]
        overrides = [f"--{key}={value}" for key, value in suggested.items() if value != requested[key]]
        return f"It fits on these devices with {' '.join(overrides)}."
    # Simulated devices share the host's memory, so adding more of them does not help.
    device_specs = (
        (H100, V5E, V5P) if cluster.device_spec is CPU and not config.mesh.memory_gib else (cluster.device_spec,)
    )
    candidates = [_find_smallest_cluster(relaxed_config, workload, device_spec) for device_spec in device_specs]
    meshes = " or ".join(f"{larger.name} with --mesh.pair={larger.device_count}" for larger in candidates if larger)
    advice = f"The smallest mesh that would do is {meshes}." if meshes else "No mesh of this device type would fit it."
    return f"{advice} A smaller model.pair_width or fewer model.layers need less memory."


def _get_memory_options(config: Config) -> dict[str, object]:
    """Returns the options of `config` that change the memory use, but not the model."""
    return {
        "mesh.data": config.mesh.data,
        "mesh.pair": config.mesh.pair,
        "mesh.schedule": config.mesh.schedule,
        "model.remat": config.model.remat,
        "model.chunk_pairs": config.model.chunk_pairs,
        "train.microbatch_size": config.train.microbatch_size,
    }


def _find_smallest_cluster(config: Config, workload: Workload, device_spec: DeviceSpec) -> ClusterSpec | None:
    """Returns the smallest cluster of `device_spec` on which `workload` fits with every device on the pair axis."""

    def fits_in_memory(device_count: int) -> bool:
        sharded_config = replace(config, mesh=replace(config.mesh, pair=device_count))
        return select_plan(sharded_config, workload, create_cluster_spec(device_spec, device_count)).fits

    device_counts = list_device_counts(device_spec)
    index = bisect_left(device_counts, True, key=fits_in_memory)
    return create_cluster_spec(device_spec, device_counts[index]) if index < len(device_counts) else None
