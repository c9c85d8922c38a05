"""Split conformal prediction: intervals for regression, and sets of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs import GraphSet, Schema
from shardgraph.train.calibration.fitting import Calibration, compute_errors
from shardgraph.train.calibration.scores import expand_binary_probabilities, make_class_mask

DEFAULT_LEVEL = 0.9
_CONFIDENCE_BIN_COUNT = 10


def check_level(level: float) -> None:
    """Raises `InputError` unless `level` is a probability."""
    if not 0 < level < 1:
        raise InputError(f"The interval is {level:g}, but must be a probability between 0 and 1, such as 0.9.")


@dataclass(frozen=True)
class Intervals:
    """The intervals or sets of one target group that contain a new label with the probability `level`."""

    schema: Schema
    errors: list[Float[np.ndarray, " labels"]]
    """For each target, the sorted absolute errors on labels that were not trained on."""
    level: float

    @classmethod
    def from_members(
        cls, schema: Schema, members: Sequence[Calibration], has_same_labels: bool, level: float
    ) -> "Intervals":
        """Returns the intervals of the mean prediction of `members`.

        Unless they were validated on the same labels, their errors are pooled. That is conservative, because the mean
        prediction has smaller errors than a member.
        """
        errors = []
        for member_errors in zip(*(member.errors for member in members), strict=True):
            is_aligned = has_same_labels and len(set(map(len, member_errors))) == 1
            errors.append(np.sort(abs(np.mean(member_errors, axis=0) if is_aligned else np.concatenate(member_errors))))
        return cls(schema, errors, level)

    def compute_thresholds(self) -> Float[np.ndarray, " targets"]:
        """Returns the error that a new item exceeds with a probability of at most 1 - `level`.

        It is NaN for a target with too few errors.
        """
        ranks = (math.ceil(round((len(errors) + 1) * self.level, 9)) for errors in self.errors)
        return np.array(
            [
                errors[rank - 1] if rank <= len(errors) else np.nan
                for rank, errors in zip(ranks, self.errors, strict=True)
            ]
        )

    def check_error_count(self) -> None:
        """Raises `InputError` if no target has enough errors for `level`."""
        level = self.level
        if np.isnan(self.compute_thresholds()).all():
            raise InputError(
                f"An interval of {level:g} needs at least {math.ceil(round(level / (1 - level), 9)):,} validation "
                f"labels, but {quote_text(self.schema.targets[0])} has {len(self.errors[0]):,}. Choose a lower level, "
                "or train with a larger validation split."
            )

    def make_columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the bounds of the interval, or the set of classes, of each target of the point `predictions`."""
        thresholds = self.compute_thresholds()
        columns: dict[str, np.ndarray] = {}
        if self.schema.task == "regression":
            for target, values, threshold in zip(self.schema.targets, predictions.T, thresholds, strict=True):
                columns |= {f"lower_{target}": values - threshold, f"upper_{target}": values + threshold}
            return columns
        masks = self.select_classes(predictions, thresholds).swapaxes(0, 1)
        for target, classes, mask in zip(self.schema.targets, self.schema.classes, masks, strict=True):
            names = np.array(classes)
            columns[f"set_{target}"] = np.array(["|".join(names[row[: len(names)]]) for row in mask], str)
        return columns

    def select_classes(self, predictions: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Returns a mask of the classes whose error would be within `thresholds`, and of the most probable class."""
        probabilities = expand_binary_probabilities(predictions)
        is_most_probable = probabilities == probabilities.max(axis=-1, keepdims=True)
        return (~(1 - probabilities > thresholds[:, None]) | is_most_probable) & make_class_mask(self.schema)

    def score_coverage(self, graphs: GraphSet, predictions: np.ndarray) -> dict[str, dict[str, Any]]:
        """Returns, by target, how the intervals or sets cover the labels of `graphs`, and their size."""
        thresholds = self.compute_thresholds()
        errors = abs(compute_errors(self.schema, graphs, predictions))
        masks = None if self.schema.task == "regression" else self.select_classes(predictions, thresholds)
        results = {}
        for index, target in enumerate(self.schema.targets):
            rows = np.flatnonzero(np.isfinite(errors[:, index]))
            if not len(rows) or np.isnan(thresholds[index]):
                continue
            if masks is None:
                is_covered = errors[rows, index] <= thresholds[index]
                results[target] = {"coverage": float(is_covered.mean()), "width": 2 * float(thresholds[index])}
                continue
            labels, mask = graphs.labels[rows, index].astype(int), masks[rows, index]
            confidences, accuracies, counts = bin_by_confidence(labels, predictions[rows, index])
            results[target] = {
                "coverage": float(mask[np.arange(len(rows)), labels].mean()),
                "set_size": float(mask.sum(axis=1).mean()),
                "calibration_error": float(np.average(abs(confidences - accuracies), weights=counts)),
            }
        return results


def bin_by_confidence(labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the mean probability, the observed frequency and the item count of each bin that has items.

    Args:
        labels: The class index of each item of one target.
        predictions: The probability of the positive class, or those of all classes, of which the highest is binned.
    """
    is_binary = predictions.ndim == 1
    probabilities = predictions if is_binary else predictions.max(axis=1)
    outcomes = labels == (1 if is_binary else predictions.argmax(axis=1))
    bins = np.minimum(probabilities * _CONFIDENCE_BIN_COUNT, _CONFIDENCE_BIN_COUNT - 1).astype(int)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return np.bincount(bins, probabilities) / counts, np.bincount(bins, outcomes) / counts, counts
