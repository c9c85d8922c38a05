"""Check the kernels, the schedules, the storage and training on the attached devices."""

import argparse

from shardgraph.common.errors import InputError
from shardgraph.scripts.arguments import add_help_argument
from shardgraph.train.config_loader import parse_overrides, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_help_argument(parser)
    parser.epilog = "--run.dir is the storage to check, by default the working directory. --mesh.* work as in train."


def run_command(options: argparse.Namespace, overrides: list[str]) -> int:
    """Prints a Markdown table of the checks under `overrides`, and returns 1 if any failed."""
    unexpected_keys = [key for key in parse_overrides(overrides) if not key.startswith(("mesh.", "run.dir"))]
    if unexpected_keys:
        raise InputError(f"doctor takes --run.dir and --mesh.*, not --{unexpected_keys[0]}.")
    from shardgraph.train.diagnostics.doctor import run_checks

    results = list(run_checks(read_config(None, overrides)))
    print("| result | check | detail |\n| --- | --- | --- |")
    for result in results:
        detail = " ".join(result.detail.split()).replace("|", "\\|")
        print(f"| {'ok' if result.passed else 'FAILED'} | {result.name} | {detail} |")
    failure_count = sum(not result.passed for result in results)
    print(f"\n{failure_count} check(s) failed." if failure_count else "\nAll checks passed.")
    return int(failure_count > 0)
