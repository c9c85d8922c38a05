"""Converts predictions to and from scores, in which models are averaged and contributions add up.

The scores of a regression are its predictions. Those of classes are logits, of the shape [items, targets, classes].
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_softmax

from shardgraph.graphs import Schema
from shardgraph.train.tasks.base import Labels

type Scores = Float[np.ndarray, "items targets *classes"]

_MIN_PROBABILITY = np.finfo(np.float64).eps


def expand_binary_probabilities(predictions: np.ndarray) -> Float[np.ndarray, "items targets classes"]:
    """Returns the probability of every class, from `predictions` that may have only that of the positive class."""
    return np.stack([1 - predictions, predictions], axis=-1) if predictions.ndim == 2 else predictions


def convert_to_scores(predictions: np.ndarray, schema: Schema) -> Scores:
    """Returns the scores of `predictions`, which are for the targets of `schema`."""
    if schema.task == "regression":
        return predictions
    return np.log(expand_binary_probabilities(predictions).clip(min=_MIN_PROBABILITY))


def convert_to_predictions(scores: Scores, schema: Schema) -> np.ndarray:
    """Returns the predictions that have `scores`, in the shape of `Task.decode_outputs` for `schema`."""
    if schema.task == "regression":
        return scores
    probabilities = np.exp(_normalize_scores(scores, schema))
    return probabilities[..., 1] if schema.task == "binary" else probabilities


def compute_negative_log_likelihood(scores: Scores, labels: Labels, schema: Schema) -> float:
    """Returns that of `labels` under `scores`, up to a constant. Each regression target has normal errors."""
    if schema.task != "regression":
        return -float(np.nansum(select_true_classes(_normalize_scores(scores, schema), labels)))
    squared_errors = (scores - labels) ** 2
    label_counts = np.count_nonzero(~np.isnan(squared_errors), axis=0)
    return float(label_counts @ np.log(np.nansum(squared_errors, axis=0) + np.finfo(np.float64).tiny) / 2)


def select_true_classes(values: Float[np.ndarray, "items targets classes"], labels: Labels) -> Labels:
    """Returns the element of `values` for the class of each of `labels`, or NaN if the label is missing."""
    selected = np.take_along_axis(values, np.nan_to_num(labels).astype(int)[..., None], axis=-1)[..., 0]
    return np.where(np.isnan(labels), np.nan, selected)


def make_class_mask(schema: Schema) -> Bool[np.ndarray, "targets classes"]:
    """Returns which scores of each target of `schema` belong to a class, and are not padding."""
    class_counts = np.array([max(2 if schema.task == "binary" else 1, len(classes)) for classes in schema.classes])
    return np.arange(class_counts.max()) < class_counts[:, None]


def _normalize_scores(scores: Scores, schema: Schema) -> Scores:
    return log_softmax(np.where(make_class_mask(schema), scores, -np.inf), axis=-1)
