"""Lowers or compiles a planned step ahead of time (AOT), to compare the plan with the compiler's analysis."""

from dataclasses import replace
from typing import NamedTuple

from jax.sharding import use_abstract_mesh
from jax.stages import Lowered

from shardgraph.parallel.abstract_mesh import make_abstract_mesh, make_compile_only_mesh
from shardgraph.parallel.compilation import get_compiler_options, get_peak_bytes
from shardgraph.parallel.hlo import KernelCounts, count_kernels
from shardgraph.parallel.hlo_collectives import Collective, find_collectives
from shardgraph.parallel.sharding import ShardingContext
from shardgraph.train.planning.memory import count_optimizer_state_bytes
from shardgraph.train.planning.planner import Plan
from shardgraph.train.training.setup import TrainingSetup
from shardgraph.train.training.trainer import Trainer


class CompiledStep(NamedTuple):
    """The compiler's analysis of the gradient of the largest microbatch, and of the update."""

    peak_bytes: int
    """On one device: arguments, outputs and temporaries, and the optimizer state that is live meanwhile."""
    collectives: list[Collective]
    gradient_hlo: str
    kernels: KernelCounts
    """Meaningful only for a GPU."""

    @property
    def sent_bytes(self) -> int:
        return round(sum(collective.sent_bytes for collective in self.collectives))


def lower_step(setup: TrainingSetup, plan: Plan, context: ShardingContext | None = None) -> tuple[Lowered, Lowered]:
    """Lowers the gradient of the largest microbatch, and the update.

    Args:
        setup: The dataset, the task and the resolved config.
        plan: The plan for the target cluster.
        context: By default, an abstract mesh of the plan's shape.
    """
    shard = plan.largest_shard
    if context is None:
        mesh = make_abstract_mesh(plan.cluster, shard.data_axis_size, shard.pair_axis_size)
        context = ShardingContext(mesh, plan.config.mesh.schedule, plan.cluster)
    # `auto` has no device on which to verify a kernel, so the backends that it would choose are named.
    model_config = replace(plan.config.model, attention=shard.attention_backend, chains=shard.pair_backend)
    trainer = Trainer(setup, plan, setup.create_model(replace(plan.config, model=model_config)), context)
    platform = plan.cluster.device_spec.platform
    platforms = ("cuda" if platform == "gpu" else platform,)
    with use_abstract_mesh(context.mesh.abstract_mesh):
        gradient = trainer.step.accumulate_gradients.trace(*trainer.get_gradient_arguments(shard.shape))
        update = trainer.step.apply_update.trace(*trainer.get_update_arguments())
        return gradient.lower(lowering_platforms=platforms), update.lower(lowering_platforms=platforms)


def compile_step(setup: TrainingSetup, plan: Plan) -> CompiledStep:
    """Compiles the step of `setup` for the H100s or the simulated CPU devices of `plan`, and analyzes it."""
    shard = plan.largest_shard
    mesh = make_compile_only_mesh(plan.cluster, shard.data_axis_size, shard.pair_axis_size)
    context = ShardingContext(mesh, plan.config.mesh.schedule, plan.cluster)
    options = get_compiler_options(context)
    gradient, update = (lowered.compile(options) for lowered in lower_step(setup, plan, context))
    gradient_hlo = gradient.as_text() or ""
    update_hlo = update.as_text() or ""
    gradient_kernels = count_kernels(gradient_hlo)
    update_kernels = count_kernels(update_hlo)
    return CompiledStep(
        peak_bytes=max(get_peak_bytes(gradient) + count_optimizer_state_bytes(shard), get_peak_bytes(update)),
        collectives=find_collectives(gradient_hlo) + find_collectives(update_hlo),
        gradient_hlo=gradient_hlo,
        kernels=KernelCounts(
            launch_count=gradient_kernels.launch_count + update_kernels.launch_count,
            moved_bytes=gradient_kernels.moved_bytes + update_kernels.moved_bytes,
        ),
    )
