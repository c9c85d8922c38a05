"""Renders and writes the HTML page of a report."""

import os
import statistics
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from shardgraph.common.trust import trust_packages
from shardgraph.graphs import Schema
from shardgraph.graphs.sources.paths import redact_url
from shardgraph.graphs.writers.output_path import check_output, replace_output
from shardgraph.parallel import distributed
from shardgraph.train.api import list_run_directories, select_best_trial
from shardgraph.train.config import Config
from shardgraph.train.config_loader import flatten_config
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.report import charts
from shardgraph.train.report.analysis import RunAnalysis, WorstCase, analyze_run, find_worst_cases
from shardgraph.train.report.calibration import plot_calibration
from shardgraph.train.report.pair_maps import analyze_pairs
from shardgraph.train.report.sweep_summary import summarize_sweep
from shardgraph.train.sweep.state import SweepResult
from shardgraph.train.tasks.pairs import PairPrediction


def write_report(
    runs: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    split: str | None = None,
    step: int | str = "best",
    overrides: Sequence[str] = (),
    trusted_packages: Sequence[str] = (),
) -> str:
    """Writes a self-contained HTML report with the scores, learning curves, configs and largest errors of runs.

    Args:
        runs: One or more run directories. The directory of an experiment stands for all of its runs, and that of a
            sweep for its best trial, with a section on all the trials.
        output: A local path or gs:// URL that ends in .html. The default is report.html in the first of `runs`.
        split: The split to score. The default is the first of "test", "val" and "train" that a run has.
        step: The checkpoint to score: "best", "last" or a step number.
        overrides: Config overrides, such as `--mesh.data=1`, which apply to every run.
        trusted_packages: The packages that the configs of the runs may import.

    Returns:
        The path or URL of the report.
    """
    paths = [runs] if isinstance(runs, str | Path) else list(runs)
    sweeps = [sweep for path in paths if (sweep := SweepResult.read(RunDirectory(path)))]
    run_directories = {
        str(directory.path): directory for path in paths for directory in list_run_directories(select_best_trial(path))
    }
    output = str(output or f"{RunDirectory(paths[0]).path}/report.html")
    check_output(None, output, [".html", ".htm"])
    names = _strip_common_parent(list(run_directories))
    with trust_packages(trusted_packages):
        analyses = [
            analyze_run(name, directory, split, step, overrides)
            for name, directory in zip(names, run_directories.values(), strict=True)
        ]
    page = _render_page(analyses, sweeps)
    if distributed.is_primary_process():
        with replace_output(output) as path:
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return output


def _strip_common_parent(paths: list[str]) -> list[str]:
    absolute_paths = [Path(path).resolve() for path in paths]
    common_parent = os.path.commonpath([path.parent for path in absolute_paths])
    return [str(path.relative_to(common_parent)) for path in absolute_paths]


def _render_page(runs: list[RunAnalysis], sweeps: Sequence[SweepResult] = ()) -> str:
    config_values = _collect_config_values([run.resolve_config() for run in runs])
    differences = _select_differences(config_values)
    # The resolved step count of a fold depends on the size of its training split.
    stored_differences = _select_differences(_collect_config_values([run.config for run in runs]))
    are_replicates = len(runs) > 1 and differences.keys() & stored_differences.keys() <= {"run.seed", "data.fold"}
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_cell"] = _format_cell
    return environment.get_template("page.html").render(
        sweep_summaries=list(map(summarize_sweep, sweeps)),
        runs=runs,
        metric_names=list(dict.fromkeys(name for run in runs for name in run.scores.get("metrics", ()))),
        learning_curves=charts.plot_learning_curves(runs),
        run_details=[(run, _analyze_groups(run)) for run in runs if run.split_predictions],
        has_regression=any(
            "regression" in (run.config.data.task, *(run.config.data.target_tasks or {}).values()) for run in runs
        ),
        differences=differences,
        aggregates=_aggregate_metrics(runs) if are_replicates else {},
        common_config={key: values[0] for key, values in config_values.items() if key not in differences},
        max_charted_targets=charts.MAX_CHARTED_TARGETS,
    )


def _analyze_groups(run: RunAnalysis) -> list[tuple[Schema, list[charts.Chart], list[WorstCase], list[charts.Chart]]]:
    """Returns the schema, the charts, the worst cases and their molecules for each target group of `run`."""
    assert run.model and run.split_predictions
    details = []
    for group in run.split_predictions.groups:
        if isinstance(group.task, PairPrediction):
            group_charts, cases = analyze_pairs(group)
        else:
            group_charts, cases = [*charts.plot_predictions(group), *plot_calibration(group)], find_worst_cases(group)
        molecules = []
        if run.model.schema.smiles_column and group.task.schema.level == "graph":
            from shardgraph.train.report.molecules import draw_molecules  # It imports RDKit.

            molecules = draw_molecules(run.model, run.split_predictions.graphs, group.task.schema, cases)
        details.append((group.task.schema, group_charts, cases, molecules))
    return details


def _collect_config_values(run_configs: list[Config]) -> dict[str, list[str]]:
    """Returns the formatted value of each key in each of `run_configs`, without credentials and without `run.dir`."""
    configs = list(map(flatten_config, run_configs))
    for config in configs:
        config["data.path"] = config["data.path"] and redact_url(config["data.path"])
        del config["run.dir"]
    return {key: [_format_config_value(config[key]) for config in configs] for key in configs[0]}


def _select_differences(config_values: dict[str, list[str]]) -> dict[str, list[str]]:
    return {key: values for key, values in config_values.items() if len(set(values)) > 1}


def _aggregate_metrics(runs: list[RunAnalysis]) -> dict[str, dict[str, float]]:
    """Returns the mean and the standard deviation, over `runs`, of each metric that all of them have."""
    metrics_by_run = [run.scores.get("metrics", {}) for run in runs]
    values_by_name = {name: [metrics.get(name) for metrics in metrics_by_run] for name in metrics_by_run[0]}
    common_metrics = {name: values for name, values in values_by_name.items() if None not in values}
    return {
        "mean": {name: statistics.mean(values) for name, values in common_metrics.items()},
        "standard deviation": {name: statistics.stdev(values) for name, values in common_metrics.items()},
    }


def _format_config_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return "–" if value is None else str(value)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "–" if value is None else value
