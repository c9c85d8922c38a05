"""Show what is read from a file or a directory: counts, sizes, features, labels and rejected records."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.scripts.arguments import add_help_argument
from shardgraph.train.config_loader import parse_overrides, read_config

if TYPE_CHECKING:
    from shardgraph.graphs.dataset import Dataset

_MAX_LIST_LINES = 20
_MAX_CLASS_COUNTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="any value of data.path")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rejected record")
    add_help_argument(parser)
    parser.epilog = "--data.* work as in train, which then reads the dataset from the cache."


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Prints a summary of the dataset at `options.path`, loaded with `overrides`."""
    unexpected_keys = [key for key in parse_overrides(overrides) if not key.startswith("data.")]
    if unexpected_keys:
        raise InputError(f"inspect takes --data.*, not --{unexpected_keys[0]}.")
    config = read_config({"data": {"path": options.path}}, overrides).data
    from shardgraph.encoders import Embedder
    from shardgraph.graphs import load_dataset

    # Missing labels are an error only if `data.targets` or `data.inputs` is set.
    dataset = load_dataset(config, needs_labels=bool(config.targets or config.input_fields), embed=Embedder())
    if options.json:
        rejected = list(map(asdict, dataset.rejected))
        print(
            json.dumps(
                {**dataset.summary, "rejected": rejected, "problem": dataset.label_error, "notes": dataset.notes}
            )
        )
    else:
        print(_format_summary(dataset))


def _format_summary(dataset: "Dataset") -> str:
    summary = dataset.summary
    label_lines = [f"labels {quote_text(name)}: {_format_labels(labels)}" for name, labels in summary["labels"].items()]
    lines = [
        dataset.notes[0],
        f"counts: {summary['records']:,} record(s), {summary['graphs']:,} graph(s), {summary['nodes']:,} nodes, "
        f"{summary['edges']:,} edges as listed, {summary['distinct_edges']:,} distinct",
        "sizes: min {least:,}, median {median:,g}, mean {mean:,.1f}, max {most:,}".format(**summary["sizes"]),
        *(note for note in dataset.notes[1:] if not note.startswith("skipped:")),
        *_truncate_lines(label_lines, "targets"),
    ]
    if dataset.label_error:
        lines.append(f"not ready to train: {dataset.label_error}")
    lines.append(f"rejected: {len(dataset.rejected):,} record(s)")
    lines += _truncate_lines([f"  {rejection}" for rejection in dataset.rejected], "records")
    return "\n".join(lines)


def _truncate_lines(lines: list[str], plural_noun: str) -> list[str]:
    omitted_count = len(lines) - _MAX_LIST_LINES
    if omitted_count <= 0:
        return lines
    return [*lines[:_MAX_LIST_LINES], f"  and {omitted_count:,} more {plural_noun}, which --json lists"]


def _format_labels(labels: dict[str, Any]) -> str:
    """Formats `labels`, the statistics of one target."""
    text = f"{labels['count']:,} given, {labels['missing']:,} missing"
    if class_counts := labels.get("classes"):
        names = list(class_counts)
        text += "; " + ", ".join(f"{class_counts[name]:,} of {quote_text(name)}" for name in names[:_MAX_CLASS_COUNTS])
        if len(names) > _MAX_CLASS_COUNTS:
            text += f", and {format_names(names[_MAX_CLASS_COUNTS:], 3)}"
    elif labels["count"]:
        text += "; {least:.4g} to {most:.4g}, mean {mean:.4g} ± {deviation:.4g}".format(**labels)
    return text
