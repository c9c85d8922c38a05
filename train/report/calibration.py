"""The charts that compare a run's stated uncertainty with its errors."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardgraph.train.calibration.fitting import supports_calibration
from shardgraph.train.calibration.intervals import Intervals, bin_by_confidence
from shardgraph.train.inference.evaluation import SplitPredictions
from shardgraph.train.report.charts import MAX_CHARTED_TARGETS, Chart, render_chart

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def plot_calibration(group: SplitPredictions) -> list[Chart]:
    """Returns, for one target group, the coverage of its intervals, or a reliability diagram of its probabilities."""
    schema = group.task.schema
    if schema.task == "regression":
        return _plot_coverage(group, group.intervals[0]) if group.intervals and group.intervals[0] else []
    if not supports_calibration(schema):
        return []
    labels, predictions = (values[:, :MAX_CHARTED_TARGETS] for values in (group.graphs.labels, group.point_predictions))
    is_valid = ~np.isnan(labels) & np.isfinite(predictions).all(axis=tuple(range(2, predictions.ndim)))
    if not is_valid.any():
        return []
    probabilities, frequencies, _ = bin_by_confidence(labels[is_valid], predictions[is_valid])
    subject = "the positive class" if schema.task == "binary" else "the predicted class"
    return [_plot_against_diagonal("Calibration", f"probability of {subject}", "frequency", probabilities, frequencies)]


def _plot_coverage(group: SplitPredictions, intervals: Intervals) -> list[Chart]:
    coverages = {}
    for level in _LEVELS:
        if results := replace(intervals, level=level).score_coverage(group.graphs, group.point_predictions):
            coverages[level] = np.mean([result["coverage"] for result in results.values()])
    if not coverages:
        return []
    return [_plot_against_diagonal("Coverage of intervals", "level", "coverage", [*coverages], [*coverages.values()])]


def _plot_against_diagonal(title: str, x_label: str, y_label: str, expected: Any, observed: Any) -> Chart:
    def draw_curve(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
        axes.plot(expected, observed, marker="o", markersize=4)

    return render_chart(title, x_label, y_label, draw_curve)
