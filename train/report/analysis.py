"""The scores and the error analysis of one run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from shardgraph.common.arithmetic import ceil_div
from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet
from shardgraph.graphs.containers.segments import make_segment_lookup
from shardgraph.train.calibration.scores import select_true_classes
from shardgraph.train.config import Config
from shardgraph.train.inference.evaluation import SplitPredictions
from shardgraph.train.inference.trained_model import TrainedModel, load_run
from shardgraph.train.persistence.metrics_log import read_rows
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.tasks import clip_to_bounds

WORST_CASE_COUNT = 15
_SIZE_BIN_COUNT = 8
_MAX_CONFUSION_CLASSES = 10


@dataclass
class RunAnalysis:
    """The data of one run in a report."""

    name: str
    config: Config
    """As stored in config.yaml."""
    metric_rows: list[dict[str, Any]]
    """The rows of `metrics.jsonl`."""
    step: int | None = None
    parameter_count: int | None = None
    model: TrainedModel | None = None
    split_predictions: SplitPredictions | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    """The result of `evaluate` on the split."""
    scoring_error: str | None = None
    """Why the run could not be scored. The report still shows its curves and its config."""

    def get_curve(self, key: str) -> list[tuple[int, float]]:
        """Returns the logged (step, value) pairs of the metric `key`."""
        return [(row["step"], row[key]) for row in self.metric_rows if row.get(key) is not None]

    def resolve_config(self) -> Config:
        """Returns `config` with the values that the run used for the defaults that config.yaml stores as null."""
        train = self.config.train
        if epochs := self.get_curve("epoch"):
            step, epoch = epochs[-1]
            steps_per_epoch = round(step / epoch)
            steps = train.get_total_steps(steps_per_epoch)
            train = replace(
                train,
                steps=steps,
                epochs=ceil_div(steps, steps_per_epoch),
                validate_every=train.get_validation_interval(steps_per_epoch),
            )
        model = replace(self.config.model, kv_heads=self.config.model.kv_head_count)
        return replace(self.config, train=train, model=model)


class SizeBin(NamedTuple):
    """The labels whose graph size, or degree, is in one range."""

    size_range: str
    mean_error: float
    label_count: int


class WorstCase(NamedTuple):
    """One of the predictions with the largest errors."""

    location: str
    item_name: str
    node_count: int
    target: str
    label: str | float
    prediction: str | float
    error: float
    graph_index: int = 0


def analyze_run(
    name: str, run_directory: RunDirectory, split: str | None, step: int | str, overrides: Sequence[str]
) -> RunAnalysis:
    """Reads and scores the run in `run_directory`, which the report calls `name`. See `write_report` for the rest."""
    analysis = RunAnalysis(name, config=run_directory.read()[0], metric_rows=read_rows(run_directory.storage))
    if not run_directory.storage.exists("checkpoints"):
        analysis.scoring_error = "It has no checkpoint yet."
        return analysis
    model = load_run(run_directory, step, overrides)
    analysis.model = model
    analysis.step = model.step
    analysis.parameter_count = model.parameter_count
    try:
        splits = model.list_splits()
    except InputError as error:
        analysis.scoring_error = str(error)
        return analysis
    split = split or next(candidate for candidate in ("test", "val", "train") if candidate in splits)
    split_predictions = model.predict_split(split)
    analysis.split_predictions = split_predictions
    analysis.scores = split_predictions.compute_result(model.step)
    return analysis


def compute_errors(split_predictions: SplitPredictions) -> Float[np.ndarray, "items targets"]:
    """Returns the absolute error, or the probability of the wrong classes. It is NaN where the label is missing."""
    labels, predictions = split_predictions.graphs.labels, split_predictions.point_predictions
    if predictions.ndim == 2:
        return np.abs(labels - clip_to_bounds(predictions, labels, split_predictions.graphs.bounds))
    return 1 - select_true_classes(predictions, labels)


def compute_normalized_errors(split_predictions: SplitPredictions) -> Float[np.ndarray, "items targets"]:
    """Returns `compute_errors`, in standard deviations if there are several regression targets, whose units differ."""
    errors = compute_errors(split_predictions)
    deviations = np.array(split_predictions.task.statistics.get("deviation", [1.0]))
    return errors / np.where(deviations, deviations, 1) if len(deviations) > 1 else errors


def compute_confusion_matrix(
    classes: Sequence[str], labels: np.ndarray, predictions: np.ndarray
) -> tuple[list[str], Int[np.ndarray, "true predicted"]]:
    """Returns the class names and the counts of a confusion matrix, in which the rarest of many classes are merged.

    Args:
        classes: The names of the classes of one target.
        labels: The index of the true class of each item.
        predictions: The probability of each class for each item, or only that of the positive class.
    """
    predicted_classes = predictions.argmax(axis=1) if predictions.ndim == 2 else predictions > 0.5
    class_indices = np.stack([labels, predicted_classes]).astype(int)
    names = list(classes)
    if len(names) > _MAX_CONFUSION_CLASSES:
        label_counts = np.bincount(class_indices[0], minlength=len(names))
        retained_indices = np.sort(np.argsort(-label_counts, kind="stable")[: _MAX_CONFUSION_CLASSES - 1])
        merged_indices = np.full(len(names), len(retained_indices))
        merged_indices[retained_indices] = range(len(retained_indices))
        class_indices = merged_indices[class_indices]
        names = [*(names[index] for index in retained_indices), f"{len(names) - len(retained_indices):,} others"]
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, tuple(class_indices), 1)
    return names, counts


def is_binned_by_degree(graphs: GraphSet) -> bool:
    """Returns whether `graphs` is a single graph with node or pair labels, which graph size cannot distinguish."""
    return len(graphs) == 1 and graphs.level != "graph"


def bin_errors_by_size(split_predictions: SplitPredictions) -> list[SizeBin]:
    """Returns the mean normalized error in quantile bins of the graph size, or for a single graph of the degree."""
    graphs = split_predictions.graphs
    if is_binned_by_degree(graphs):
        degrees = np.bincount(graphs.packed.take(graphs.ids)["senders"], minlength=graphs.n_node[0])
        item_sizes = degrees[graphs.pairs.node_indices].sum(axis=0) if graphs.pairs else degrees
    else:
        item_sizes = graphs.n_node.repeat(graphs.n_item)
    errors = compute_normalized_errors(split_predictions)
    item_indices, target_indices = np.nonzero(~np.isnan(errors))
    if not len(item_indices):
        return []
    sizes = item_sizes[item_indices]
    label_errors = errors[item_indices, target_indices]
    upper_bounds = np.unique(np.quantile(sizes, np.linspace(0, 1, _SIZE_BIN_COUNT + 1)[1:], method="lower"))
    bin_indices = np.searchsorted(upper_bounds, sizes)
    bins = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        size_range = "–".join(map(str, sorted({sizes[in_bin].min(), sizes[in_bin].max()})))
        bins.append(SizeBin(size_range, mean_error=float(label_errors[in_bin].mean()), label_count=int(in_bin.sum())))
    return bins


def find_worst_cases(split_predictions: SplitPredictions) -> list[WorstCase]:
    """Returns the items of `split_predictions` with the largest normalized errors, each with its worst target."""
    graphs, schema = split_predictions.graphs, split_predictions.task.schema
    errors = compute_errors(split_predictions)
    sort_keys = np.nan_to_num(compute_normalized_errors(split_predictions), nan=-1)
    get_graph_index = make_segment_lookup(graphs.n_item)
    predictions = split_predictions.point_predictions
    cases = []
    for item_index in np.argsort(-sort_keys.max(axis=1), kind="stable")[:WORST_CASE_COUNT]:
        target_index = int(sort_keys[item_index].argmax())
        if sort_keys[item_index, target_index] < 0:  # The remaining items have no label.
            break
        graph_index = get_graph_index(item_index)
        label = graphs.labels[item_index, target_index]
        prediction = predictions[item_index, target_index]
        classes = schema.classes[target_index]
        cases.append(
            WorstCase(
                location=graphs.format_location(graph_index),
                item_name=_format_item_name(graphs, graph_index, item_index, schema.symmetric),
                node_count=int(graphs.n_node[graph_index]),
                target=schema.targets[target_index],
                label=classes[int(label)] if classes else float(label),
                prediction=_format_predicted_class(prediction, classes) if classes else float(prediction),
                error=float(errors[item_index, target_index]),
                graph_index=graph_index,
            )
        )
    return cases


def _format_item_name(graphs: GraphSet, graph_index: int, item_index: int | np.integer, symmetric: bool) -> str:
    """Returns the user's ids of the nodes of the item `item_index`, or at the graph level the title of the record."""
    packed, graph_id = graphs.packed, graphs.ids[graph_index]
    if graphs.pairs:
        node_indices = list(graphs.pairs.node_indices[:, item_index])
    elif graphs.level == "node":
        node_indices = [item_index - graphs.item_offsets[graph_index]]
    else:
        return packed.get_text("titles", graph_id)
    names = [
        packed.get_text("node_names", packed.node_offsets[graph_id] + index) or str(index) for index in node_indices
    ]
    return (" – " if symmetric else " → ").join(names)


def _format_predicted_class(prediction: np.ndarray, classes: Sequence[str]) -> str:
    """Returns the most probable of `classes`. A scalar `prediction` is the probability of the positive class."""
    probabilities = prediction if np.ndim(prediction) else np.array([1 - prediction, prediction])
    return f"{classes[int(probabilities.argmax())]} ({probabilities.max():.1%})"
