"""Write a self-contained HTML report on one run, several runs or a sweep."""

import argparse

from shardgraph.scripts.arguments import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--split", help="train, val, test or all (default: the first of test, val and train present)")
    parser.add_argument("--output", metavar="FILE.html", help="the page (default: report.html in the first RUN)")


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Writes the report on `options.run`, loaded with `overrides`, and prints its path."""
    from shardgraph.train import write_report

    print(write_report(options.run, options.output, split=options.split, step=options.step, overrides=overrides))
