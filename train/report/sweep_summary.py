"""The section of a report on the trials of a sweep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardgraph.train.report.charts import Chart, plot_points
from shardgraph.train.sweep.config import format_value
from shardgraph.train.sweep.space import Range
from shardgraph.train.sweep.state import SweepResult, Trial


@dataclass
class SweepSummary:
    """What `sweep.html` shows."""

    name: str
    sweep: SweepResult
    rows: list[tuple[Trial, list[str]]]
    """The ranked trials, each with its formatted parameter values."""
    importances: dict[str, float]
    charts: list[Chart]


def summarize_sweep(sweep: SweepResult) -> SweepSummary:
    """Returns the table, the importances and a chart for each parameter of `sweep`, which has a complete trial."""
    from shardgraph.train.sweep.search import compute_importances, infer_parameter  # Optuna is slow to import.

    charts = []
    scored_trials = [trial for trial in sweep.trials if trial.score is not None]
    for key in sweep.parameter_keys:
        parameter = infer_parameter([trial.parameters[key] for trial in scored_trials])
        points: dict[str, list[tuple[Any, Any]]] = {}
        for trial in sorted(scored_trials, key=lambda trial: trial.state):
            value = trial.parameters[key] if isinstance(parameter, Range) else format_value(trial.parameters[key])
            points.setdefault(trial.state, []).append((value, trial.score))
        is_logarithmic = isinstance(parameter, Range) and parameter.is_logarithmic
        charts.append(plot_points(key, f"validation {sweep.metric}", points, is_logarithmic))
    rows = [
        (trial, [format_value(trial.parameters[key]) for key in sweep.parameter_keys]) for trial in sweep.ranked_trials
    ]
    return SweepSummary(Path(sweep.run_dir).name, sweep, rows, compute_importances(sweep), charts)
