"""Checks without the devices what `fit` would reject: the config, the data, the run directory and the memory plan."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.batching import Sampler
from shardgraph.graphs.encoder_config import ColumnEmbeddings, EncoderConfig
from shardgraph.graphs.sources.paths import is_remote
from shardgraph.parallel.chips import GIB
from shardgraph.parallel.machine import ClusterSpec
from shardgraph.train.api import list_members
from shardgraph.train.config import Config
from shardgraph.train.config_classes import check_classes
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.persistence.stored_config import apply_inherited_options, list_fixed_keys, read_inherited_options
from shardgraph.train.planning import Workload, check_memory_limit, select_plan
from shardgraph.train.training.setup import TrainingSetup

_PLACEHOLDER_WIDTH = 384


def check_training(
    config: Config, named_keys: Collection[str], cluster: ClusterSpec | None, *, use_network: bool
) -> Iterator[str]:
    """Yields the lines of a report on whether training can start. Of an experiment, it checks the first run.

    Args:
        config: The run or the experiment.
        named_keys: The config keys that the user set, which a resumed run does not inherit from its run directory.
        cluster: The hardware to plan for, or None if it is unknown.
        use_network: Whether to read data and run directories that are not on this host.

    Raises:
        InputError: `fit` would reject `config`.
    """
    check_classes(config)
    members = list(list_members(config).values()) or [config]
    can_read_run = use_network or not is_remote(config.run_dir)
    config = members[0]
    try:
        if can_read_run:
            config = apply_inherited_options(config, read_inherited_options(config, named_keys))
            named_keys = list_fixed_keys(config, named_keys)
    except (PermissionError, ConnectionError) as error:
        can_read_run = False
        yield f"Not checked, as it cannot be read from here: the run directory. {error}"
    has_remote_input = is_remote(config.data.path or "") or is_remote(config.finetune.run or "")
    if has_remote_input and not use_network:
        yield "Not checked, as a dry run uses no network: the data and the memory plan."
        return
    try:
        setup = TrainingSetup.from_config(config, embed=_make_placeholder_embeddings, named_keys=named_keys)
    except (InputError, PermissionError, ConnectionError) as error:
        is_unreachable = isinstance(error, OSError) or isinstance(error.__cause__, PermissionError)
        if not (has_remote_input and is_unreachable):
            raise
        yield f"Not checked, as it cannot be read from here: the data and the memory plan. {error}"
        return
    if can_read_run and not config.data.encoder_configs:  # The fingerprint depends on the encoders' outputs.
        RunDirectory(config.run_dir).check_resumable(setup.config, setup.metadata)
    split_sizes = ", ".join(f"{len(graphs):,} {split}" for split, graphs in setup.dataset.splits.items())
    yield f"data: {split_sizes} graphs"
    if cluster is None:
        yield "Not checked, as the hardware is unknown: the memory plan."
    else:
        yield _check_plan(setup, cluster, len(members))


def _check_plan(setup: TrainingSetup, cluster: ClusterSpec, run_count: int) -> str:
    """Checks that `setup` fits on `cluster`, and returns the plan with the estimated time of `run_count` runs."""
    plan = select_plan(setup.config, setup.workload, cluster)
    check_memory_limit(setup.config, plan)
    if "val" in setup.dataset.splits:
        validation = Workload.from_graphs(setup.dataset.splits["val"], setup.unplanned_model, training=False)
        check_memory_limit(plan.config, select_plan(plan.config, validation, cluster))
    train = plan.config.train
    sampler = Sampler.from_node_counts(setup.training_graphs.n_node, train.batch_size, 0, train.subsample_nodes)
    step_count = run_count * train.get_total_steps(sampler.steps_per_epoch)
    duration = timedelta(seconds=max(1, round(step_count * plan.estimate.seconds)))
    return (
        f"plan: data {plan.largest_shard.data_axis_size} × pair {plan.largest_shard.pair_axis_size} "
        f"on {cluster.name}, about "
        f"{plan.peak_bytes / GIB:,.1f} of {plan.cluster.memory_bytes / GIB:,.1f} GiB a device. "
        f"Estimated time for {step_count:,} steps: {duration} at peak rates, without compilation and validation."
    )


def _make_placeholder_embeddings(
    encoder_config: EncoderConfig, cells: Sequence[str | None], on_error: Callable[[int, str], None]
) -> ColumnEmbeddings:
    """Replaces the encoders, which would be downloaded and run over all the data."""
    return ColumnEmbeddings(
        np.zeros((len(cells), _PLACEHOLDER_WIDTH), np.float32), replace(encoder_config, version=""), ""
    )
