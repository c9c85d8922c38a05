"""Plans for the attached devices and selects their kernels. Every process makes the same choices."""

from dataclasses import replace

import numpy as np

from shardgraph.kernels import Choice
from shardgraph.kernels.cpu import machine_code
from shardgraph.models import ModelConfig
from shardgraph.parallel import distributed, make_mesh, start_devices
from shardgraph.parallel.machine import ClusterSpec, detect_cluster
from shardgraph.parallel.mesh import select_mesh_devices
from shardgraph.parallel.sharding import ShardingContext
from shardgraph.train.config import Config
from shardgraph.train.planning import Plan, Workload, check_memory_limit, select_plan
from shardgraph.train.planning.backends import OPERATIONS
from shardgraph.train.planning.invariance import warn_if_padding_dependent
from shardgraph.train.planning.planner import estimate_plan, verify_plan

_MIN_THREADED_PAIR_COUNT = 64**2


def describe_hardware(config: Config) -> str:
    """Returns the number and the type of the devices that `config` may use, and the number of processes."""
    devices = start_devices(config.mesh)
    return f"{len(devices)} × {devices[0].device_kind} in {distributed.get_process_count()} process(es)"


def start_kernel_build(config: Config) -> None:
    """Starts to compile the CPU kernels in the background, if `config` may use them."""
    if config.model.chains in ("auto", "numba") and start_devices(config.mesh)[0].platform == "cpu":
        machine_code.start_build()


def detect_attached_cluster(config: Config) -> ClusterSpec:
    """Returns the devices that `config` may use, with the smallest memory of any. Every process must call it."""
    cluster = detect_cluster(select_mesh_devices(config.mesh))
    return replace(cluster, memory_bytes=min(distributed.all_gather_object(cluster.memory_bytes)), is_attached=True)


def plan_for_attached_devices(config: Config, workload: Workload) -> Plan:
    """Returns the plan for `config` and `workload` on the attached devices. Every process must call it.

    Raises:
        MemoryLimitError: No plan fits in memory.
        BackendError: A backend that `config` names cannot run.
    """
    cluster = detect_attached_cluster(config)
    if workload.training:
        warn_if_padding_dependent(workload)
    plan = estimate_plan(config, workload, cluster)
    if _has_unconstrained_cpu_mesh(config, plan):
        # The CPU kernels are multithreaded, which needs no collectives and leaves no core idle. The node layers are a
        # large fraction of the time only for small graphs, and XLA runs those faster with a device for each core.
        unsharded_config = replace(config, mesh=replace(config.mesh, pair=1))
        mean_pair_count = np.square(workload.n_node, dtype=float).mean()
        width_factor = min(1, config.model.pair_width / ModelConfig.pair_width)  # Narrow pairs are less work.
        has_small_graphs = len(workload.n_node) > 1 and width_factor * mean_pair_count < _MIN_THREADED_PAIR_COUNT
        if not (has_small_graphs and (plan := select_plan(unsharded_config, workload, cluster)).fits):
            return plan_for_attached_devices(replace(config, mesh=replace(config.mesh, data=1, pair=1)), workload)
    else:
        plan = verify_plan(config, plan)
    check_memory_limit(config, plan)
    model = plan.config.model
    for backend_key, choices in select_kernels(plan).items():
        backends = [choice.implementation for choice in choices]
        # A kernel that failed verification, or was slower than XLA, on one host is used on none.
        if any(other != backends for other in distributed.all_gather_object(backends)) or set(backends) == {"xla"}:
            model = model.replace_backend_with_xla(backend_key)
        if backend_key == "chains" and plan.largest_shard.is_fused:
            largest_backend = backends[plan.buckets.shapes.index(plan.largest_shard.shape)]
            is_largest_fused = largest_backend != "xla" and model.chains != "xla"
            if not all(distributed.all_gather_object(is_largest_fused)):  # XLA needs more memory than was planned.
                return plan_for_attached_devices(
                    replace(config, model=config.model.replace_backend_with_xla(backend_key)), workload
                )
    return replace(plan, config=replace(plan.config, model=model))


def _has_unconstrained_cpu_mesh(config: Config, plan: Plan) -> bool:
    """Returns whether `plan` runs the CPU kernels in one process, on a mesh that `config` does not specify."""
    mesh = config.mesh
    is_unconstrained = (mesh.data, mesh.pair, mesh.cpu_devices, mesh.schedule) == (None, None, None, "auto")
    return is_unconstrained and plan.largest_shard.pair_backend == "numba" and distributed.get_process_count() == 1


def create_sharding_context(plan: Plan) -> ShardingContext:
    """Returns the `ShardingContext` of `plan` on the attached devices."""
    mesh = make_mesh(plan.config.mesh, group=plan.largest_shard.matmul_plan.stages[0].group_size)
    return ShardingContext(mesh, plan.config.mesh.schedule, plan.cluster)


def select_kernels(plan: Plan, model: ModelConfig | None = None) -> dict[str, list[Choice]]:
    """Returns the backend of each bucket of `plan`, by config key. `model` replaces the plan's requested backends."""
    model = model or plan.config.model
    bucket_specs = [replace(plan.largest_shard, shape=shape).kernel_specs for shape in plan.buckets.shapes]
    return {
        key: [operation.choose(getattr(model, key), specs[key], model.interpret) for specs in bucket_specs]
        for key, operation in OPERATIONS.items()
    }
