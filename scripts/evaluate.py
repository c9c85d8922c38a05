"""Evaluate a run on a split of its data, or on new data."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardgraph.common.errors import InputError
from shardgraph.scripts.arguments import add_run_arguments
from shardgraph.train.config_loader import parse_overrides

if TYPE_CHECKING:
    from shardgraph.train import Ensemble, TrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, step_help="best (the default), last, the step of a checkpoint, or all")
    parser.add_argument(
        "--split",
        help="train, val, test, an extra split or all; by default test, or all of a --data.path without splits",
    )
    parser.add_argument(
        "--data.path", metavar="FILE", help="other labeled data; the output counts the training graphs in it"
    )
    parser.add_argument(
        "--bootstrap",
        type=int,
        nargs="?",
        const=1000,
        default=0,
        metavar="N",
        help="add 95%% confidence intervals from N resamples (1000 if N is omitted)",
    )
    parser.add_argument(
        "--interval", type=float, metavar="LEVEL", help="the level of the prediction intervals to score (default: 0.9)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_command(options: argparse.Namespace, overrides: list[str]) -> None:
    """Prints the metrics of `options.run`, loaded with `overrides`."""
    config_values = parse_overrides(overrides)
    data_path = config_values.pop("data.path", None)
    runtime_overrides = [f"--{key}={_format_value(value)}" for key, value in config_values.items()]
    from shardgraph.train import TrainedModel, load

    evaluate_all_steps = options.step == "all"
    model = load(options.run, "last" if evaluate_all_steps else options.step, runtime_overrides)
    if not evaluate_all_steps:
        results = [model.evaluate(options.split, data_path, options.bootstrap, interval=options.interval)]
    elif isinstance(model, TrainedModel):
        results = [
            model.load_step(step).evaluate(options.split, data_path, options.bootstrap, interval=options.interval)
            for step in model.checkpoint_steps
        ]
    else:
        raise InputError(f"--step=all takes one run, such as {model.members[0].run_dir}.")
    if options.json:
        print(json.dumps({**results[-1], "steps": results} if evaluate_all_steps else results[0]))
    else:
        for result in results:
            print_scores(model, result)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _describe_overlap(result: dict[str, Any]) -> str | None:
    """Returns a line about the training items among those that `result` was computed on, if there may be any."""
    overlap_count, items = result["training_overlap"], f"{result['overlap_level']}s"
    if overlap_count is None:
        return f"overlap: unknown, because the run's training data is unavailable; these may be training {items}"
    if not overlap_count:
        return None
    return f"overlap: {overlap_count:,} of the evaluated {items} are training {items}, or copies of them"


def print_scores(model: "TrainedModel | Ensemble", result: dict[str, Any]) -> None:
    """Prints `result`, the output of `model.evaluate`, as an aligned table."""
    from shardgraph.graphs.labels.partners import PAIRS_TASK
    from shardgraph.parallel.logging import format_metrics

    members = result.get("members", [])
    skipped_suffix = f", {result['skipped']} skipped" if result["skipped"] else ""
    model_description = f"{len(members)} runs" if members else f"step {result['step']}"
    item_type = "sequence" if model.schema.task == PAIRS_TASK else model.schema.level
    print(f"{result['split']} split, {result['count']:,} {item_type}s{skipped_suffix}, {model_description}")
    if overlap_note := _describe_overlap(result):
        print(f"  {overlap_note}")
    rows: list[tuple[str, str]] = []

    def add_score_rows(label: str, scores: dict[str, Any]) -> None:
        rows.append((label, format_metrics(scores["metrics"])))
        if intervals := scores.get("intervals"):
            ranges = (f"{name} {bounds[0]:.4g} to {bounds[1]:.4g}" for name, bounds in intervals.items() if bounds)
            rows.append(("  95% interval", "  ".join(ranges)))

    for member in members:
        add_score_rows(f"{Path(member['run']).name}, step {member['step']}", member)
    add_score_rows("mean" if members else "model", result)
    if members:
        rows.append(("standard deviation", format_metrics(result["spread"])))
    if result.get("ensemble"):
        add_score_rows("ensemble", result["ensemble"])
    rows.append((f"predicting {model.task.baseline_name}", format_metrics(result["baseline"])))
    if "fingerprint_baseline" in result:
        rows.append(("fingerprints alone", format_metrics(result["fingerprint_baseline"])))
    if calibration := (result.get("ensemble") or result).get("calibration"):
        rows.append((f"{100 * calibration['level']:g}% prediction intervals", format_metrics(calibration["metrics"])))
    target_count = len(result.get("per_target", ()))
    if target_count > 1:
        defined_count = result["defined_targets"][model.task.metric_name]
        if not model.config.train.forces or model.task.metric_name == "relative_error":  # Force metrics are pooled.
            print(f"  {model.task.metric_name} is the mean over {defined_count} of {target_count} targets")
        rows += [(f"target {name}", format_metrics(metrics)) for name, metrics in result["per_target"].items()]
    label_width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"  {label:<{label_width}}  {text}")
