"""Fits, at each validation, how the network's predictions are combined with fingerprints and scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.train.calibration.scores import (
    Scores,
    compute_negative_log_likelihood,
    convert_to_predictions,
    convert_to_scores,
    expand_binary_probabilities,
    select_true_classes,
)
from shardgraph.train.tasks import Task, clip_to_bounds

# The network keeps a part in every prediction, and so in the contributions of nodes.
_FINGERPRINT_WEIGHTS = np.arange(10) / 10
# A few dozen labels barely estimate the best weight. It is near 0.75 on activities, and near 0.25 on the physical
# properties that get descriptors. The heavy tails of Student's t let clear evidence override either prior.
_WEIGHT_LOCATION, _WEIGHT_LOCATION_WITH_DESCRIPTORS = 0.75, 0.25
_WEIGHT_SCALE, _WEIGHT_DEGREES_OF_FREEDOM = 0.1, 3
_TEMPERATURES = 2 ** np.arange(-1, 4.1, 0.125)
# The standard deviation of a normal prior around a temperature of 1.
_LOG_TEMPERATURE_DEVIATION = 0.5
_MAX_FITTED_SCORES = 50_000
_MAX_STORED_ERRORS = 20_000
_MIN_STORED_ERRORS_PER_TARGET = 200
_MAX_STORED_ERRORS_PER_TARGET = 2000


@dataclass(frozen=True)
class Calibration:
    """What a validation fitted for one target group. The field names are keys of a checkpoint's progress.json."""

    fingerprint_weight: float = 0.0
    """The weight of the fingerprint model's scores. The network's have the rest."""
    temperature: float = 1.0
    """Divides the logits."""
    errors: list[list[float]] = field(default_factory=list)
    """For each target and held-out label: the prediction minus the label, or the probability of the wrong classes."""

    def combine_scores(self, network_scores: Scores, fingerprint_scores: Scores | None) -> Scores:
        """Returns the final scores. Being linear, it also combines the contributions to scores."""
        if fingerprint_scores is not None and (weight := self.fingerprint_weight):
            network_scores = (1 - weight) * network_scores + weight * fingerprint_scores
        return network_scores / self.temperature

    def apply(self, schema: Schema, predictions: np.ndarray, fingerprint_scores: Scores | None) -> np.ndarray:
        """Returns the final predictions for the targets of `schema`, from the network's `predictions`."""
        if not self.fingerprint_weight and self.temperature == 1:
            return predictions
        scores = self.combine_scores(convert_to_scores(predictions, schema), fingerprint_scores)
        return convert_to_predictions(scores, schema)


def supports_calibration(schema: Schema) -> bool:
    """Returns whether the target group `schema` has labels that held-out data can calibrate."""
    return schema.task in ("regression", "binary", "multiclass") and not schema.is_masked


def fit_calibrations(
    task: Task, graphs: GraphSet, predictions: Any, fingerprint_scores: Scores | None, scales_temperature: bool
) -> list[Calibration]:
    """Returns the calibration of each target group.

    Args:
        task: The run's task.
        graphs: The validation split.
        predictions: The network's predictions for `graphs`.
        fingerprint_scores: The fingerprint model's scores for `graphs`, if the run averages them with the network's.
        scales_temperature: Whether classes get a temperature.
    """
    calibrations = []
    for group_task, group, values in zip(task.groups, graphs.groups, unpack_groups(predictions), strict=True):
        schema = group_task.schema
        calibration = Calibration()
        if supports_calibration(schema):
            has_temperature = scales_temperature and schema.task != "regression"
            if has_temperature or fingerprint_scores is not None:
                calibration = _select_calibration(schema, group, values, fingerprint_scores, has_temperature)
            points = group_task.compute_point_predictions(calibration.apply(schema, values, fingerprint_scores))
            calibration = replace(calibration, errors=_sample_errors(schema, group, points))
        calibrations.append(calibration)
    return calibrations


def apply_calibrations(
    calibrations: Sequence[Calibration], schema: Schema, predictions: Any, fingerprint_scores: Scores | None
) -> Any:
    """Applies `calibrations`, which are empty if there has been no validation, to `predictions` for `schema`."""
    if not calibrations:
        return predictions
    groups = zip(calibrations, schema.groups, unpack_groups(predictions), strict=True)
    return pack_groups(calibration.apply(group, values, fingerprint_scores) for calibration, group, values in groups)


def compute_errors(schema: Schema, graphs: GraphSet, predictions: np.ndarray) -> np.ndarray:
    """Returns the values of `Calibration.errors` as [items, targets], with NaN where `graphs` has no label."""
    if schema.task == "regression":
        return clip_to_bounds(predictions, graphs.labels, graphs.bounds) - graphs.labels
    return 1 - select_true_classes(expand_binary_probabilities(predictions), graphs.labels)


def _select_calibration(
    schema: Schema, graphs: GraphSet, predictions: np.ndarray, fingerprint_scores: Scores | None, has_temperature: bool
) -> Calibration:
    """Returns the weight and the temperature with the highest posterior probability, given the labels of `graphs`."""
    labeled_rows = np.flatnonzero(is_labeled(graphs.labels))
    rows = _sample_rows(labeled_rows, max(_MIN_STORED_ERRORS_PER_TARGET, _MAX_FITTED_SCORES // predictions[0].size))
    labels, bounds = graphs.labels[rows], None if graphs.bounds is None else graphs.bounds[rows]
    network_scores = convert_to_scores(predictions[rows], schema)
    other_scores = None if fingerprint_scores is None else fingerprint_scores[rows]
    weight_location = _WEIGHT_LOCATION_WITH_DESCRIPTORS if schema.has_descriptors else _WEIGHT_LOCATION

    def compute_cost(calibration: Calibration) -> float:
        scores = clip_to_bounds(calibration.combine_scores(network_scores, other_scores), labels, bounds)
        squared_distance = ((calibration.fingerprint_weight - weight_location) / _WEIGHT_SCALE) ** 2
        weight_penalty = (_WEIGHT_DEGREES_OF_FREEDOM + 1) * np.log1p(squared_distance / _WEIGHT_DEGREES_OF_FREEDOM)
        temperature_penalty = (np.log(calibration.temperature) / _LOG_TEMPERATURE_DEVIATION) ** 2
        return compute_negative_log_likelihood(scores, labels, schema) + (weight_penalty + temperature_penalty) / 2

    weights = [0.0] if fingerprint_scores is None else _FINGERPRINT_WEIGHTS.tolist()
    temperatures = _TEMPERATURES.tolist() if has_temperature else [1.0]
    return min((Calibration(*values) for values in product(weights, temperatures)), key=compute_cost)


def _sample_errors(schema: Schema, graphs: GraphSet, predictions: np.ndarray) -> list[list[float]]:
    """Returns a bounded sample of each target's errors. Runs with the same labels sample the same rows."""
    max_count = np.clip(
        _MAX_STORED_ERRORS // len(schema.targets), _MIN_STORED_ERRORS_PER_TARGET, _MAX_STORED_ERRORS_PER_TARGET
    )
    errors = compute_errors(schema, graphs, predictions)
    return [column[_sample_rows(np.flatnonzero(np.isfinite(column)), int(max_count))].tolist() for column in errors.T]


def _sample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows if len(rows) <= max_count else np.random.default_rng(0).choice(rows, max_count, replace=False)
