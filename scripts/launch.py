"""Start a job on many processes or hosts. Running the same command again resumes it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from shardgraph.common.errors import InputError
from shardgraph.scripts.arguments import (
    add_config_argument,
    add_help_argument,
    parse_environment_variable,
    read_explicit_config_values,
)
from shardgraph.scripts.launchers import gke, local, slurm, tpu_vm
from shardgraph.scripts.launchers.job import Job
from shardgraph.scripts.launchers.packages import UserPackages
from shardgraph.train.config_loader import collect_sweep_values
from shardgraph.train.sweep.config import read_sweep_config

LAUNCHERS = {"local": local, "tpu-vm": tpu_vm, "gke": gke, "slurm": slurm}
_LAUNCHABLE_SUBCOMMANDS = ("sweep", "evaluate", "predict", "embed", "doctor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_help_argument(parser)
    subparsers = parser.add_subparsers(dest="launcher", required=True)
    for name, launcher in LAUNCHERS.items():
        summary = (launcher.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary, add_help=False, allow_abbrev=False)
        add_config_argument(subparser)
        subparser.add_argument(
            "--dry-run", action="store_true", help="print the files and commands instead of writing and running them"
        )
        subparser.add_argument(
            "--skip-checks", action="store_true", help="skip the preflight checks of the data and the memory plan"
        )
        subparser.add_argument(
            "--env",
            type=parse_environment_variable,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="an environment variable for every worker; may be repeated",
        )
        subparser.add_argument(
            "--package",
            action="append",
            default=[],
            metavar="PATH",
            help="your own code, for every worker: a project, package, module or wheel; may be repeated",
        )
        launcher.add_arguments(subparser)
        subparser.epilog = (
            f"To run one of {', '.join(_LAUNCHABLE_SUBCOMMANDS)} instead of train, end with `--` and that command. "
            "A CONFIG with a sweep section runs that sweep."
        )


def run_command(options: argparse.Namespace, overrides: list[str]) -> int:
    """Launches `options.subcommand`, or else a sweep or training with `overrides`, and returns the exit status."""
    subcommand = options.subcommand
    if subcommand and (subcommand[0] not in _LAUNCHABLE_SUBCOMMANDS or options.config or overrides):
        raise InputError(
            f"After `--`, expected one of {', '.join(_LAUNCHABLE_SUBCOMMANDS)} and all of its arguments, "
            "with no CONFIG or --section.key before `--`."
        )
    is_sweep = subcommand[:1] == ["sweep"]
    if is_sweep:  # Its config and its data are sent to the workers, like those of a training run.
        sweep_options, overrides = options.parsed_subcommand
        subcommand, options.config, options.trust = [], sweep_options.config, options.trust + sweep_options.trust
    packages = UserPackages.from_paths(options.package)
    with _make_importable(packages):
        config_values, sweep_values = collect_sweep_values(options.config, overrides)
        if is_sweep or sweep_values:
            config_values = read_explicit_config_values(read_sweep_config(options.config, overrides).base_values, [])
        elif not subcommand:
            config_values = read_explicit_config_values(options.config, overrides)
        job = Job(config_values, subcommand, dict(options.env), packages, options.trust, sweep_values)
        return LAUNCHERS[options.launcher].launch_job(job, options)


@contextmanager
def _make_importable(packages: UserPackages) -> Iterator[None]:
    """Lets the preflight checks import the same copy of `packages` as the workers."""
    with TemporaryDirectory() as directory:
        packages.write_files(Path(directory))
        sys.path.insert(0, directory)
        try:
            yield
        finally:
            sys.path.remove(directory)
