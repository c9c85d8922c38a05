"""Train a model. Running the same command again resumes it."""

import argparse
import re
import shlex
import sys

from shardgraph.common.class_import import get_package_name
from shardgraph.common.trust import list_class_paths
from shardgraph.scripts.arguments import add_config_argument, read_explicit_config_values
from shardgraph.scripts.evaluate import print_scores
from shardgraph.train.config_loader import flatten_config

_DEFAULT_PROFILE_STEPS = "5-7"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--profile",
        nargs="?",
        const=_DEFAULT_PROFILE_STEPS,
        metavar="FIRST-LAST",
        help=f"trace these steps ({_DEFAULT_PROFILE_STEPS} if omitted), as --log.profile does",
    )


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Trains `options.config` with `overrides`, and prints the final metrics."""
    if options.profile and not options.profile[0].isdigit() and options.config is None:
        # In `train --profile quickstart`, argparse takes CONFIG for the value of --profile.
        options.config = options.profile
        options.profile = _DEFAULT_PROFILE_STEPS
    if options.profile:
        overrides = [*overrides, f"--log.profile=[{re.sub('[-:]', ',', options.profile)}]"]
    config_values = read_explicit_config_values(options.config, overrides)
    from shardgraph.train import fit

    model = fit(config_values)
    split = next(name for name in ("test", "val", "train") if name in model.list_splits())
    print_scores(model, model.evaluate(split))
    packages = set(map(get_package_name, list_class_paths(flatten_config(model.config)))) - {"shardgraph"}
    predict_command = [
        sys.argv[0] if sys.argv[0].endswith("shardgraph") else "shardgraph",
        "predict",
        str(model.run_dir),
        str(model.config.data.path),
        "--output=predictions.csv",
        *(f"--trust={package}" for package in sorted(packages)),
    ]
    print(f"Next: {shlex.join(predict_command)}")
