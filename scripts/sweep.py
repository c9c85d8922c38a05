"""Search for the config with the best validation score. Running the same command again resumes it."""

import argparse
import shlex

from shardgraph.common.class_import import get_package_name
from shardgraph.common.trust import list_class_paths
from shardgraph.scripts.arguments import add_config_argument
from shardgraph.train.config_loader import build_config, flatten_config
from shardgraph.train.sweep.config import format_value, read_sweep_config

_MAX_PRINTED_TRIALS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.epilog = (
        "CONFIG has a section `sweep`, with the keys parameters, method (grid, random or tpe), trials, pruning, "
        "startup_trials and seed. Override them as in --sweep.trials=40 or "
        "--sweep.parameters.optim.lr='{values: [0.001, 0.01]}'."
    )


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Runs the sweep of `options.config` with `overrides`, and prints its best trials."""
    sweep_config = read_sweep_config(options.config, overrides)  # Reports a config error before JAX is imported.
    from shardgraph.train.sweep.driver import run_sweep
    from shardgraph.train.sweep.state import TRIALS_FILE

    sweep = run_sweep(options.config, overrides=overrides)
    ranked_trials = sweep.ranked_trials
    rows = [["trial", "state", f"val/{sweep.metric}", *sweep.parameter_keys]]
    for trial in ranked_trials[:_MAX_PRINTED_TRIALS]:
        score = "-" if trial.score is None else f"{trial.score:.4g}"
        rows.append(
            [trial.name, trial.state, score, *(format_value(trial.parameters[k]) for k in sweep.parameter_keys)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"All {len(ranked_trials)} trial(s): {sweep.run_dir}/{TRIALS_FILE}")
    print(f"Best: {sweep.run_dir}/{ranked_trials[0].name}")
    best_values = sweep_config.get_trial_values(ranked_trials[0].parameters)
    class_paths = list_class_paths(flatten_config(build_config(best_values)))
    trust_options = [f"--trust={name}" for name in sorted(set(map(get_package_name, class_paths)) - {"shardgraph"})]
    print(f"Next: {shlex.join(['shardgraph', 'report', str(sweep.run_dir), *trust_options])}")
