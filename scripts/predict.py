"""Write a run's predictions for every record of a file."""

import argparse
import re

from shardgraph.common.errors import InputError
from shardgraph.scripts.arguments import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("input", metavar="INPUT", help="data with the features of the run; labels are optional")
    parser.add_argument(
        "--output",
        metavar="FILE",
        required=True,
        help="the table to write: .csv, .tsv, .parquet or .xlsx; .dbn or .fasta for dot-bracket; .xyz for atoms",
    )
    parser.add_argument("--split", help="predict only the records that INPUT assigns to this split, such as test")
    parser.add_argument(
        "--interval",
        type=float,
        metavar="LEVEL",
        help="add conformal intervals that contain the label with this probability, such as 0.9, or sets of classes",
    )
    parser.add_argument("--contributions", metavar="FILE", help="also write a table of each node's contribution")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="write only the pairs with at least this probability (default for lists of pairs: train.pair_threshold)",
    )
    parser.add_argument("--one-partner", action="store_true", help="decode the likely pairs to one partner a node")
    parser.add_argument(
        "--dot-bracket",
        action="store_true",
        help="write one row a sequence, with its decoded pairs as a list and in dot-bracket notation",
    )
    parser.add_argument("--embeddings", metavar="FILE.npz", help="also write embeddings")
    parser.add_argument(
        "--levels", help="the embedding levels, a subset of graph,node,pair (default: graph and the task's level)"
    )


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Writes the predictions of `options.run`, loaded with `overrides`, to `options.output`."""
    if options.levels and not options.embeddings:
        raise InputError(f"--levels={options.levels} selects embeddings, so it requires --embeddings=FILE.npz.")
    from shardgraph.parallel.logging import log_message
    from shardgraph.train import load

    model = load(options.run, options.step, overrides)
    levels = re.findall(r"\w+", options.levels or "")
    errors = model.predict_file(
        options.input,
        options.output,
        options.embeddings,
        levels,
        threshold=options.threshold,
        one_partner=options.one_partner,
        dot_bracket=options.dot_bracket,
        interval=options.interval,
        contributions=options.contributions,
        split=options.split,
    )
    output_paths = " and ".join(filter(None, (options.output, options.embeddings, options.contributions)))
    message = f"Wrote {output_paths} from {len(errors):,} record(s)"
    if error_count := sum(error is not None for error in errors):
        message += f"; {error_count:,} could not be predicted, and their error column gives the reason"
    log_message(f"{message}.")
