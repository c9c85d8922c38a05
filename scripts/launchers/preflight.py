"""The checks that every launcher runs before it creates or submits anything."""

import argparse
from dataclasses import replace

from shardgraph.parallel.machine import ClusterSpec
from shardgraph.scripts.launchers.job import Job
from shardgraph.scripts.launchers.shell import print_status


def run_preflight(job: Job, options: argparse.Namespace, cluster: ClusterSpec | None) -> None:
    """Raises InputError for a training job that the workers would reject, and otherwise prints its plan.

    Args:
        job: The job. Nothing is checked unless it trains.
        options: The launcher's options, of which `skip_checks` and `dry_run` are read.
        cluster: The hardware to plan for, or None if it is unknown.
    """
    if job.config is None or options.skip_checks:
        return
    import jax

    from shardgraph.train.diagnostics.preflight import check_training

    # The launcher must not claim an accelerator, or probe for one.
    jax.config.update("jax_platforms", "cpu")
    config = job.config
    if job.sweep_values:  # The config without the swept values is checked as a new run.
        config = replace(config, run=replace(config.run, dir=f"{config.run_dir.rstrip('/')}/preflight"))
    for line in check_training(config, job.config_values, cluster, use_network=not options.dry_run):
        print_status(line)
