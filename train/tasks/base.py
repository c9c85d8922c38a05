"""The interface of a task, and the scoring that all tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from shardgraph.common.errors import InputError, format_names, quote_text, suggest_closest_name
from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.graphs.features.transform import strip_component_index
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.potential import Potential

Labels = Float[np.ndarray, "*items targets"]
"""NaN marks a missing label. An item is a graph, a node or a pair."""
Statistics = dict[str, Any]
"""Statistics of the training labels. They are stored in run.json, so they have JSON types and fixed keys."""


def clip_to_bounds(predictions: Any, labels: Any, bounds: Any) -> Any:
    """Replaces each of `predictions` that satisfies its bound with the label, so that it has no error or gradient.

    Args:
        predictions: A NumPy or JAX array, in the same units as `labels`.
        labels: The exact values and the bounds' values.
        bounds: The value of `GraphSet.bounds` for `labels`. With None, `predictions` is returned.
    """
    if bounds is None:
        return predictions
    array_module = jnp if isinstance(predictions, Array) else np
    return array_module.where(bounds * (predictions - labels) > 0, labels, predictions)


class Metric(NamedTuple):
    """A function of one target's labels and predictions, which `train.metric` can select."""

    compute: Callable[[np.ndarray, np.ndarray], float | None]
    """Takes one target's non-missing labels and their predictions. Returns None if the metric is undefined."""
    higher_is_better: bool
    """Whether the best step is the one with the highest value."""
    takes_ranks: bool = False
    """Whether `compute` takes the result of `Task.compute_reciprocal_ranks` instead of the predictions."""
    takes_point_predictions: bool = False
    """Whether `compute` takes the result of `Task.compute_point_predictions` instead of the predictions."""


@dataclass(frozen=True)
class Scores:
    """The metrics of a split. The field names are keys of `evaluate --json`."""

    count: int
    """Number of graphs, nodes or pairs with at least one label, in the first target group."""
    metrics: dict[str, float | None]
    """Each metric's mean over the targets for which it is defined."""
    defined_targets: dict[str, int]
    """Number of targets in each of those means."""
    per_target: dict[str, dict[str, float | None]]


def summarize_scores(count: int, per_target: dict[str, dict[str, float | None]], names: Collection[str]) -> Scores:
    """Returns the `Scores` of `count` items, with the metrics `names` averaged over the targets of `per_target`.

    A name of the form TARGET/METRIC has the value of that target alone.
    """
    defined_values = {}
    for name in names:
        target, _, metric_name = name.rpartition("/")
        target_metrics = [per_target[target]] if target else per_target.values()
        defined_values[name] = [value for metrics in target_metrics if (value := metrics.get(metric_name)) is not None]
    return Scores(
        count=count,
        metrics={name: float(np.mean(values)) if values else None for name, values in defined_values.items()},
        defined_targets={name: len(values) for name, values in defined_values.items()},
        per_target=per_target,
    )


def check_choice(key: str, value: str, choices: Collection[str], subject: str) -> None:
    """Raises `InputError` unless the `value` of the config `key` is one of the `choices` that `subject` supports."""
    if value not in choices:
        raise InputError(f"{key}={value} is not supported for {subject}. Choose from {', '.join(choices)}.")


class Task(ABC):
    """The loss, the output decoding and the metrics of one type of label.

    `train.objective` names a subclass. Its `init_args` are passed to the constructor after these arguments.

    Args:
        schema: The targets and their classes.
        config: Selects the loss and the validation metric.
        statistics: The statistics of the training labels.

    Raises:
        InputError: The task does not support `config.loss` or `config.metric`.
    """

    label_types: ClassVar[tuple[str, ...]] = ("regression", "binary", "multiclass", "link")
    """The values of `data.task` that it supports. Other targets of the run keep their built-in task."""
    losses: ClassVar[dict[str, Callable[[Array, Array], Array]]] = {}
    """The values of `train.loss`. The first is the default."""
    metrics: dict[str, Metric]
    """The values of `train.metric`."""
    output_names: Sequence[str] = ()
    """If a target has several outputs, such as quantiles, their names. Each gets a column `pred_TARGET_NAME`."""
    baseline_name: ClassVar[str] = "a constant"
    """Describes the baseline prediction in messages and reports."""
    potential: Potential | None = None
    """In the task of a run with `train.energy`, the reference energies."""

    def __init__(self, schema: Schema, config: TrainConfig, statistics: Statistics) -> None:
        self.schema = schema
        self.statistics = statistics
        weights = config.target_weights or {}
        field_weights = {name: weight for name, weight in weights.items() if name in schema.target_fields}
        self.target_weights = np.array(
            [weights.get(name, field_weights.get(strip_component_index(name), 1)) for name in schema.targets], float
        )
        loss_names = list(self.losses) or [type(self).__name__]
        self.loss_name = config.loss or loss_names[0]
        check_choice("train.loss", self.loss_name, loss_names, f"a {schema.task} task")
        if not getattr(self, "metrics", None):
            raise InputError(f"train.objective ({type(self).__name__}) must define metrics, a dict of Metric by name.")
        self._select_metric(config.metric)

    def _select_metric(self, name: str | None) -> None:
        """Sets `metric_name` to `name`: None for the default, a key of `metrics`, or TARGET/METRIC."""
        self.metric_name = name or self.get_default_metric()
        target, _, metric_name = self.metric_name.rpartition("/")
        task_by_target = {target: task for task in self.groups for target in task.schema.targets}
        if target and target not in task_by_target:
            raise InputError(
                f"train.metric names {quote_text(target)}, which is not a target."
                f"{suggest_closest_name(target, list(task_by_target))} The targets are {format_names(task_by_target)}."
            )
        task = task_by_target[target] if target else self
        subject = "these targets" if len(task.groups) > 1 else f"a {task.schema.task} task"
        check_choice("train.metric", metric_name, task.metrics, subject)
        self.metrics = self.metrics | {self.metric_name: task.metrics[metric_name]}

    @property
    def groups(self) -> tuple["Task", ...]:
        """The task of each target group: this task alone, unless the targets differ in task or level."""
        return (self,)

    @property
    def output_count(self) -> int:
        """The number of outputs of the model for each graph, node or pair, over all the targets."""
        return len(self.schema.targets) * max(1, len(self.output_names))

    @classmethod
    def compute_statistics(cls, schema: Schema, config: TrainConfig, labels: Labels) -> Statistics:
        """Returns the statistics of the training split's `labels`, given the run's `schema` and `config`."""
        return {}

    def get_default_metric(self) -> str:
        """Returns the default of `train.metric`."""
        return next(iter(self.metrics))

    @abstractmethod
    def encode_labels(self, labels: Labels) -> tuple[Labels, Labels]:
        """Returns the loss targets and the loss weights of `labels`. Both are 0 where a label is missing."""

    @abstractmethod
    def compute_loss(self, outputs: Float[Array, "*items outputs"], targets: Array) -> Float[Array, "*items targets"]:
        """Returns the unweighted loss of each label, from the model's `outputs` and the encoded `targets`."""

    @abstractmethod
    def decode_outputs(self, outputs: Float[np.ndarray, "items outputs"]) -> Float[np.ndarray, "items targets ..."]:
        """Converts `outputs` to values in the original units, or probabilities. NaN for a target with no labels."""

    @abstractmethod
    def get_baseline_prediction(self) -> Float[np.ndarray, "targets ..."]:
        """Returns the constant prediction that ignores the input graph."""

    def encode_weighted_labels(self, labels: Labels) -> tuple[Labels, Labels]:
        """Returns the result of `encode_labels` for `labels`, with `train.target_weights` applied to the weights."""
        targets, weights = self.encode_labels(labels)
        return targets, weights * self.target_weights * self.statistics.get("label_scale", 1.0)

    def decode_groups(self, outputs: Any) -> Any:
        """Returns the result of `decode_outputs` for the `outputs` of each target group, which may have no rows."""
        return pack_groups(
            task.decode_outputs(values if len(values) else np.zeros((1, values.shape[1])))[: len(values)]
            for task, values in zip(self.groups, unpack_groups(outputs), strict=True)
        )

    def compute_point_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Returns what the built-in metrics, the report and the column `pred_TARGET` use of `predictions`.

        By default, that is the median of a regression target's several values, and otherwise `predictions` itself.
        """
        has_several_values = self.schema.task == "regression" and predictions.ndim == 3
        return np.median(predictions, axis=2) if has_several_values else predictions

    def make_baseline_predictions(self, item_count: int) -> np.ndarray:
        """Returns the baseline prediction for `item_count` items, in the shape of the model's predictions."""
        shape = self.decode_outputs(np.zeros((1, self.output_count))).shape[1:]
        baseline = np.asarray(self.get_baseline_prediction())
        baseline = baseline.reshape(baseline.shape + (1,) * (len(shape) - baseline.ndim))
        return np.broadcast_to(baseline, (item_count, *shape))

    def make_prediction_columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the output table's columns for `predictions`."""
        points = self.compute_point_predictions(predictions)
        point_columns = self._name_columns("pred", points) if points.ndim == 2 else {}
        return point_columns | self._name_columns("pred", predictions)

    def _name_columns(self, prefix: str, values: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a column for each target in `values`, or for each of a target's several values."""
        columns = {}
        for index, (target, classes) in enumerate(zip(self.schema.targets, self.schema.classes, strict=True)):
            if values.ndim == 2:
                columns[f"{prefix}_{target}"] = values[:, index]
                continue
            names = self.output_names or classes or range(values.shape[2])
            named_values = zip(names, values[:, index].T, strict=False)  # A target may have fewer classes than others.
            columns |= {f"{prefix}_{target}_{name}": column for name, column in named_values}
        return columns

    def make_spread_columns(self, spread: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the output table's columns for `spread`, the standard deviations of an ensemble's predictions."""
        return self._name_columns("std", spread)

    def compute_reciprocal_ranks(self, graphs: GraphSet, predictions: np.ndarray) -> Labels | None:
        """Returns the reciprocal rank of each pair of `graphs` under `predictions`, or None if no pairs are ranked."""
        return None

    def score_graph_set(self, graphs: GraphSet, predictions: np.ndarray) -> Scores:
        """Computes every metric of `predictions` against the labels and the bounds of `graphs`."""
        ranks = self.compute_reciprocal_ranks(graphs, predictions)
        return self.score_predictions(graphs.labels, clip_to_bounds(predictions, graphs.labels, graphs.bounds), ranks)

    def combine_scores(self, scores: Sequence[Scores], labels: Sequence[np.ndarray]) -> Scores:
        """Returns the scores of the run, from the `scores` of each of `groups` on its `labels`."""
        return scores[0]

    def score_baseline(self, graphs: GraphSet) -> Scores:
        """Computes every metric of the baseline prediction against the labels of `graphs`."""
        return self.score_graph_set(graphs, self.make_baseline_predictions(len(graphs.labels)))

    def score_predictions(self, labels: Labels, predictions: np.ndarray, ranks: Labels | None = None) -> Scores:
        """Computes every metric of `predictions`, or of their reciprocal `ranks`, over all non-missing `labels`."""
        if ranks is None:
            ranks = np.broadcast_to(np.nan, labels.shape)
        points = self.compute_point_predictions(predictions)
        per_target = {}
        for index, target in enumerate(self.schema.targets):
            has_label = ~np.isnan(labels[:, index])
            per_target[target] = self._score_target(
                *(values[has_label, index] for values in (labels, predictions, points, ranks))
            )
        return summarize_scores(int((~np.isnan(labels)).any(axis=1).sum()), per_target, self.metrics)

    def _score_target(
        self, labels: np.ndarray, predictions: np.ndarray, points: np.ndarray, ranks: np.ndarray
    ) -> dict[str, float | None]:
        metrics = {name: metric for name, metric in self.metrics.items() if "/" not in name}
        if not len(labels) or not np.isfinite(predictions).all():
            return dict.fromkeys(metrics)
        scores = {}
        for name, metric in metrics.items():
            values = ranks if metric.takes_ranks else points if metric.takes_point_predictions else predictions
            score = metric.compute(labels, values)
            scores[name] = None if score is None else float(score)
        return scores
