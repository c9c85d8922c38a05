"""Logs the summary that precedes training."""

from shardgraph.parallel.chips import GIB
from shardgraph.parallel.logging import log_message
from shardgraph.train.planning import Plan
from shardgraph.train.planning.devices import select_kernels
from shardgraph.train.training.setup import TrainingSetup
from shardgraph.train.training.trainer import Trainer

_MAX_SAMPLED_STEPS = 500


def log_summary(setup: TrainingSetup, plan: Plan, trainer: Trainer) -> None:
    """Logs the data of `setup`, the model, kernels, mesh and memory of `plan`, and the schedule of `trainer`."""
    config = plan.config
    for note in setup.dataset.notes:
        log_message(note)
    _log_data_defaults(setup)
    log_message(f"model: {setup.workload.parameter_count:,} parameters, computed in {config.train.precision}")
    _log_kernels(setup, plan)
    schedule = f", schedule {config.mesh.schedule}" if plan.largest_shard.pair_axis_size > 1 else ""
    log_message(f"mesh: data {config.mesh.data} × pair {config.mesh.pair} on {plan.cluster.name}{schedule}")
    log_message(
        f"memory: about {plan.peak_bytes / GIB:.2f} of {plan.cluster.memory_bytes / GIB:.1f} GiB per device, "
        f"remat {config.model.remat}"
    )
    steps_per_epoch = trainer.sampler.steps_per_epoch
    batches = [trainer.sampler.sample_ids(step + 1) for step in range(min(steps_per_epoch, _MAX_SAMPLED_STEPS))]
    log_message(
        f"training: {trainer.total_steps:,} steps, {steps_per_epoch:,} per epoch; {config.optim.name} on "
        f"{config.train.objective or config.train.loss}; {len(plan.buckets.shapes)} bucket(s), "
        f"padding efficiency {plan.buckets.compute_padding_efficiency(batches):.0%}"
    )
    validation_graphs = setup.dataset.splits.get("val")
    metric_name = setup.task.metric_name
    if validation_graphs is None:
        log_message('There is no validation split, so "best" means "last".')
    elif setup.task.score_baseline(validation_graphs).metrics[metric_name] is None:
        log_message(f'{metric_name} is not defined on the validation split\'s labels, so "best" means "last".')


def _log_data_defaults(setup: TrainingSetup) -> None:
    if spec := setup.metadata.schema.subgraphs:
        core = "one around each pair" if spec.is_around_pairs else "each a part of the graph with a halo"
        inputs = "true degrees" + (" and features propagated over the whole graph" if spec.propagates_features else "")
        log_message(
            f"subgraphs: {len(setup.training_graphs):,} to train on, of up to {spec.node_count} nodes, {core}, with "
            f"{inputs} (--data.subgraph_nodes=0 keeps the graph whole)"
        )
    if setup.data_defaults:
        log_message(
            f"defaults for this data: {' '.join(f'{key}={value}' for key, value in setup.data_defaults.items())}"
        )


def _log_kernels(setup: TrainingSetup, plan: Plan) -> None:
    for key, choices in select_kernels(plan, setup.config.model).items():
        reasons = {choice.implementation: choice.reason for choice in choices}
        if setup.metadata.signature.has_forces:
            reasons = {"xla": "forces need second derivatives"}
        if getattr(plan.config.model, key) == "xla" and set(reasons) != {"xla"}:
            reasons = {"xla": "as on another host or in the previous attempt"}
        log_message(f"kernels: {key} {'; '.join(f'{name} ({reason})' for name, reason in reasons.items())}")
