"""Several tasks that one model learns together."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Metric, Scores, Task, check_choice, summarize_scores

RELATIVE_ERROR = "relative_error"
LOSS_SEPARATOR = "+"
"""Separates the names in `train.loss`, if the target groups have different losses."""


class MultiTask(Task):
    """Combines the tasks of several target groups. Labels, outputs and predictions are tuples, by group.

    Its default metric, `relative_error`, is the mean of each target's error divided by that of the baseline, weighted
    by `train.target_weights`. Unlike the errors themselves, these ratios have no units.

    Args:
        schema: That of the run, with all its groups.
        config: Selects the validation metric.
        tasks: The task of each group.
    """

    baseline_name = "a constant"

    def __init__(self, schema: Schema, config: TrainConfig, tasks: Sequence[Task]) -> None:
        self.schema = schema
        self._tasks = tuple(tasks)
        self.statistics = {"groups": [task.statistics for task in tasks]}
        loss_names = dict.fromkeys(task.loss_name for task in tasks)
        self.loss_name = LOSS_SEPARATOR.join(loss_names)
        choices = dict.fromkeys(name for task in tasks for name in task.losses) | loss_names
        for name in config.loss.split(LOSS_SEPARATOR) if config.loss else ():
            check_choice("train.loss", name, choices, "these targets")
            if name not in loss_names:
                raise InputError(f"train.loss={config.loss} names two losses for the same task. Remove {name}.")
        self.metrics = {RELATIVE_ERROR: Metric(lambda *_: None, higher_is_better=False)}
        self.metrics |= {name: metric for task in tasks for name, metric in task.metrics.items()}
        self._select_metric(config.metric)

    @property
    def groups(self) -> tuple[Task, ...]:
        return self._tasks

    def encode_labels(self, labels: Any) -> Any:
        return tuple(zip(*(task.encode_labels(values) for task, values in self._zip_groups(labels)), strict=True))

    def compute_loss(self, outputs: Any, targets: Any) -> Any:
        return tuple(task.compute_loss(*arguments) for task, *arguments in self._zip_groups(outputs, targets))

    def decode_outputs(self, outputs: Any) -> Any:
        return self.decode_groups(outputs)

    def get_baseline_prediction(self) -> Any:
        return tuple(task.get_baseline_prediction() for task in self.groups)

    def score_graph_set(self, graphs: GraphSet, predictions: Any) -> Scores:
        scores = [task.score_graph_set(*arguments) for task, *arguments in self._zip_groups(graphs.groups, predictions)]
        return self.combine_scores(scores, [group.labels for group in graphs.groups])

    def score_baseline(self, graphs: GraphSet) -> Scores:
        scores = [task.score_baseline(group) for task, group in self._zip_groups(graphs.groups)]
        return self.combine_scores(scores, [group.labels for group in graphs.groups])

    def combine_scores(self, scores: Sequence[Scores], labels: Sequence[np.ndarray]) -> Scores:
        per_target = {}
        ratios, weights = [], []
        for task, group_scores, group_labels in self._zip_groups(scores, labels):
            for index, (target, metrics) in enumerate(group_scores.per_target.items()):
                ratio = _compute_relative_error(task, index, group_labels[:, index], metrics)
                per_target[target] = {RELATIVE_ERROR: ratio, **metrics}
                if ratio is not None and task.target_weights[index]:
                    ratios.append(ratio)
                    weights.append(task.target_weights[index])
        combined = summarize_scores(scores[0].count, per_target, self.metrics)
        combined.metrics[RELATIVE_ERROR] = float(np.average(ratios, weights=weights)) if ratios else None
        combined.defined_targets[RELATIVE_ERROR] = len(ratios)
        return combined

    def _zip_groups(self, *values: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        return zip(self.groups, *values, strict=True)


def _compute_relative_error(
    task: Task, target_index: int, labels: np.ndarray, metrics: dict[str, float | None]
) -> float | None:
    """Returns the error in a target's `metrics` divided by the baseline's error on its `labels`, if both are defined.

    The error is the log loss of classes, and otherwise the default metric, or 1 minus it if higher is better.
    """
    name = "log_loss" if "log_loss" in metrics else task.get_default_metric()
    metric, score = task.metrics[name], metrics[name]
    if score is None or metric.takes_ranks:
        return None
    if task.schema.task == PAIRS_TASK:  # The baseline predicts no pairs, and so has an F1 score of about 0.
        return 1 - score
    labels = labels[~np.isnan(labels)]
    baseline = task.make_baseline_predictions(len(labels))
    if metric.takes_point_predictions:
        baseline = task.compute_point_predictions(baseline)
    baseline_score = metric.compute(labels, baseline[:, target_index])
    if baseline_score is None:
        return None
    error, baseline_error = (1 - score, 1 - baseline_score) if metric.higher_is_better else (score, baseline_score)
    return error / baseline_error if baseline_error > 0 else None
