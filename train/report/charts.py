"""The charts of a report, each an SVG in a data URL. A browser runs no script in an SVG that an <img> displays."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from shardgraph.train.inference.evaluation import SplitPredictions
from shardgraph.train.report.analysis import (
    RunAnalysis,
    SizeBin,
    bin_errors_by_size,
    compute_confusion_matrix,
    is_binned_by_degree,
)

MAX_CHARTED_TARGETS = 12
MAX_SCATTER_POINTS = 2000
_MAX_CURVE_POINTS = 400
_MAX_CURVE_CLASSES = 10
_MAX_CLASS_NAME_LENGTH = 16
_MAX_LEGEND_RUNS = 10
_STYLE: Any = {
    "text.parse_math": False,  # A column name may contain dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


@dataclass
class Chart:
    """A rendered chart. The page displays the title, because it can wrap a long one."""

    title: str
    url: str


class _ClassCurve(NamedTuple):
    """The inputs of the ROC curve and the precision-recall curve of one class."""

    name: str
    is_positive: np.ndarray
    probabilities: np.ndarray


def plot_learning_curves(runs: Sequence[RunAnalysis]) -> list[Chart]:
    """Returns a chart of the training loss of `runs`, and one of each validation metric that selects a checkpoint."""
    charts = []
    for key in ["loss", *dict.fromkeys(f"val/{run.config.train.metric}" for run in runs)]:
        if any(run.get_curve(key) for run in runs):
            metric = key.removeprefix("val/")
            title = "Training loss" if key == "loss" else f"Validation {metric}"
            charts.append(render_chart(title, "step", metric, partial(_draw_curves, runs, key)))
    return charts


def plot_points(x_label: str, y_label: str, points: dict[str, list[tuple[Any, Any]]], is_logarithmic: bool) -> Chart:
    """Returns a scatter plot of the (x, y) `points` of each named series, whose x axis may be logarithmic."""

    def draw_points(axes: Any) -> None:
        for name, series in points.items():
            axes.scatter(*zip(*series, strict=True), s=18, label=name)
        if is_logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.legend()

    return render_chart(f"Effect of {x_label}", x_label, y_label, draw_points)


def _draw_curves(runs: Sequence[RunAnalysis], key: str, axes: Any) -> None:
    curves = []
    for index, run in enumerate(runs):
        curve = np.array(run.get_curve(key))
        if not len(curve):
            continue
        curves.append(curve)
        color = f"C{index}"
        segments = np.array_split(curve, min(len(curve), _MAX_CURVE_POINTS))
        steps, means = np.transpose([segment.mean(axis=0) for segment in segments])
        axes.plot(steps, means, color, marker="." if len(curve) < 3 else None, label=run.name)
        if key != "loss":
            axes.plot(*curve[curve[:, 0] == run.step].T, color, marker="o")
    values = np.concatenate(curves)[:, 1]
    if 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if len(runs) > 1 and len(curves) <= _MAX_LEGEND_RUNS:
        _add_legend(axes)


def plot_predictions(split_predictions: SplitPredictions) -> list[Chart]:
    """Returns the charts of each target of `split_predictions`, and a chart of the error by size.

    A regression target has a parity plot. Classes have a confusion matrix, ROC curves and precision-recall curves.
    """
    schema = split_predictions.task.schema
    point_predictions = split_predictions.point_predictions
    charts = []
    for index, target in enumerate(schema.targets[:MAX_CHARTED_TARGETS]):
        labels = split_predictions.graphs.labels[:, index]
        predictions = point_predictions[:, index]
        is_valid = ~np.isnan(labels) & np.isfinite(predictions).all(axis=tuple(range(1, predictions.ndim)))
        labels, predictions = labels[is_valid], predictions[is_valid]
        classes = schema.classes[index]
        if not len(labels):
            continue
        if schema.task == "regression":
            charts.append(_plot_parity(target, labels, predictions))
            continue
        charts.append(_plot_confusion_matrix(target, *compute_confusion_matrix(classes, labels, predictions)))
        if len(np.unique(labels)) > 1:
            curves = _select_class_curves(classes, labels, predictions)
            charts += [_plot_roc_curves(target, curves), _plot_precision_recall_curves(target, curves)]
    if bins := bin_errors_by_size(split_predictions):
        charts.append(_plot_error_by_size(split_predictions, bins))
    return charts


def _plot_parity(target: str, labels: np.ndarray, predictions: np.ndarray) -> Chart:
    sample = np.random.RandomState(0).permutation(len(labels))[:MAX_SCATTER_POINTS]
    sample_note = f" ({len(sample):,} of {len(labels):,})" if len(sample) < len(labels) else ""

    def draw_points(axes: Any) -> None:
        limits = [min(labels.min(), predictions.min()), max(labels.max(), predictions.max())]
        axes.plot(limits, limits, color="0.6", linewidth=1)
        axes.plot(labels[sample], predictions[sample], ".", markersize=5, alpha=0.5, markeredgewidth=0)

    return render_chart(f"{target}: predicted against true{sample_note}", "true", "predicted", draw_points)


def _plot_confusion_matrix(target: str, names: list[str], counts: np.ndarray) -> Chart:
    """Plots `counts`, with each cell shaded by its fraction of the row."""
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    tick_labels = [_shorten_class_name(name) for name in names]
    is_crowded = len(names) * max(map(len, tick_labels)) > 40

    def draw_cells(axes: Any) -> None:
        axes.grid(visible=False)
        axes.pcolor(fractions, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
        centers = np.arange(len(names)) + 0.5
        axes.set_xticks(centers, tick_labels, **({"rotation": 45, "ha": "right"} if is_crowded else {}))
        axes.set_yticks(centers, tick_labels)
        axes.invert_yaxis()
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.6 else "black"
            text = _abbreviate_count(count)
            axes.text(centers[column], centers[row], text, color=color, fontsize=8, ha="center", va="center")

    return render_chart(f"{target}: confusion matrix", "predicted", "true", draw_cells)


def _select_class_curves(classes: Sequence[str], labels: np.ndarray, predictions: np.ndarray) -> list[_ClassCurve]:
    """Returns the curve of the positive class, or one-vs-rest curves of the most frequent `classes`."""
    if predictions.ndim == 1:
        return [_ClassCurve(_shorten_class_name(classes[1]), labels == 1, predictions)]
    counts = np.bincount(labels.astype(int))
    return [
        _ClassCurve(_shorten_class_name(classes[index]), labels == index, predictions[:, index])
        for index in sorted(np.argsort(-counts).tolist()[:_MAX_CURVE_CLASSES])
        if counts[index]
    ]


def _shorten_class_name(name: str) -> str:
    return name if len(name) <= _MAX_CLASS_NAME_LENGTH else f"{name[: _MAX_CLASS_NAME_LENGTH - 1]}…"


def _plot_roc_curves(target: str, curves: list[_ClassCurve]) -> Chart:
    from sklearn.metrics import auc, roc_curve

    def draw_curves(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
        for name, is_positive, probabilities in curves:
            false_positive_rate, true_positive_rate, _ = roc_curve(is_positive, probabilities)
            area = auc(false_positive_rate, true_positive_rate)
            axes.plot(false_positive_rate, true_positive_rate, label=f"{name} (AUC {area:.3f})")
        _add_legend(axes, loc="lower right")

    return render_chart(f"{target}: ROC", "false positive rate", "true positive rate", draw_curves)


def _plot_precision_recall_curves(target: str, curves: list[_ClassCurve]) -> Chart:
    """Plots `curves`. A single one gets a horizontal line at the precision of random predictions."""
    from sklearn.metrics import average_precision_score, precision_recall_curve

    def draw_curves(axes: Any) -> None:
        if len(curves) == 1:
            axes.axhline(curves[0].is_positive.mean(), color="0.6", linewidth=1)
        for name, is_positive, probabilities in curves:
            precision, recall, _ = precision_recall_curve(is_positive, probabilities, drop_intermediate=True)
            label = f"{name} (AP {average_precision_score(is_positive, probabilities):.3f})"
            axes.plot(recall, precision, drawstyle="steps-post", label=label)
        axes.set_ylim(-0.05, 1.05)
        _add_legend(axes, loc="lower left")

    return render_chart(f"{target}: precision-recall", "recall", "precision", draw_curves)


def _plot_error_by_size(split_predictions: SplitPredictions, bins: list[SizeBin]) -> Chart:
    schema, graphs = split_predictions.task.schema, split_predictions.graphs
    if schema.task != "regression":
        y_label = "mean probability of a wrong class"
    elif len(schema.targets) > 1:
        y_label = "mean absolute error, in standard deviations"
    else:
        y_label = "mean absolute error"
    if is_binned_by_degree(graphs):
        title = "Error by degree"
        unit = "degrees of both nodes" if graphs.pairs else "degree"
    else:
        title = "Error by graph size"
        unit = "nodes"

    def draw_bars(axes: Any) -> None:
        tick_labels = [f"{size_bin.size_range}\n({_abbreviate_count(size_bin.label_count)})" for size_bin in bins]
        axes.bar(range(len(bins)), [size_bin.mean_error for size_bin in bins])
        axes.set_xticks(range(len(bins)), tick_labels, fontsize=8)
        axes.grid(axis="x", visible=False)

    return render_chart(title, f"{unit} (labels)", y_label, draw_bars)


def _abbreviate_count(count: int) -> str:
    return str(count) if count < 10_000 else f"{count / 1000:.0f}k"


def _add_legend(axes: Any, **options: Any) -> None:
    # The leading space stops Matplotlib from omitting a label that starts with an underscore.
    lines = [line for line in axes.lines if not line.get_label().startswith("_child")]
    axes.legend(lines, [f" {line.get_label()}" for line in lines], fontsize=8, **options)


def render_chart(title: str, x_label: str, y_label: str, draw_content: Callable[[Any], None]) -> Chart:
    """Calls `draw_content` with new axes, and returns the figure as a chart."""
    svg = io.BytesIO()
    # The browser renders the text, so a warning that Matplotlib's font lacks a glyph is irrelevant.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(4.8, 3.3), layout="constrained")
        draw_content(figure.add_subplot(xlabel=x_label, ylabel=y_label))
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")
