"""Metrics of one target."""

from types import ModuleType

import numpy as np

from shardgraph.train.tasks.base import Metric


def _import_sklearn_metrics() -> ModuleType:
    """Imports `sklearn.metrics` on first use, because the import takes a second."""
    import sklearn.metrics

    return sklearn.metrics


def _compute_mae(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.abs(labels - predictions).mean())


def _compute_rmse(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(((labels - predictions) ** 2).mean() ** 0.5)


def _compute_r2(labels: np.ndarray, predictions: np.ndarray) -> float | None:
    return float(_import_sklearn_metrics().r2_score(labels, predictions)) if np.ptp(labels) else None


def _get_class_probabilities(predictions: np.ndarray) -> np.ndarray:
    """Returns `predictions` as [items, classes]. Those of a binary task have no class axis."""
    return np.stack([1 - predictions, predictions], axis=1) if predictions.ndim == 1 else predictions


def _compute_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.mean(_get_class_probabilities(predictions).argmax(axis=1) == labels))


def _compute_f1(labels: np.ndarray, predictions: np.ndarray) -> float | None:
    average = "binary" if predictions.ndim == 1 else "macro"
    class_indices = _get_class_probabilities(predictions).argmax(axis=1)
    score = _import_sklearn_metrics().f1_score(labels.astype(int), class_indices, average=average, zero_division=np.nan)
    return None if np.isnan(score) else float(score)


def _compute_log_loss(labels: np.ndarray, predictions: np.ndarray) -> float:
    likelihoods = _get_class_probabilities(predictions)[np.arange(len(labels)), labels.astype(int)]
    return float(-np.log(np.maximum(likelihoods, np.finfo(float).eps)).mean())


def _make_ranking_metric(sklearn_name: str) -> Metric:
    """Wraps the function `sklearn_name`. A multiclass target gets its one-vs-rest mean over the classes present."""

    def compute_metric(labels: np.ndarray, predictions: np.ndarray) -> float | None:
        present_classes = np.unique(labels).astype(int)
        if len(present_classes) < 2:
            return None
        probabilities = _get_class_probabilities(predictions)
        compute_score = getattr(_import_sklearn_metrics(), sklearn_name)
        positive_classes = [1] if predictions.ndim == 1 else present_classes
        return float(np.mean([compute_score(labels == index, probabilities[:, index]) for index in positive_classes]))

    return Metric(compute_metric, higher_is_better=True, takes_point_predictions=True)


def compute_reciprocal_ranks(
    pair_index: np.ndarray, labels: np.ndarray, scores: np.ndarray, symmetric: bool
) -> np.ndarray:
    """Returns 1 / the rank of each positive pair among the negative pairs of its source node, and NaN for other pairs.

    A negative pair with an equal score adds half a rank.

    Args:
        pair_index: The node indices of the pairs, of shape [2, pairs].
        labels: 1 for a positive pair, 0 for a negative pair and NaN for an unlabeled pair.
        scores: The predicted score of each pair.
        symmetric: Whether pairs are unordered. The result is then the mean over both nodes as the source.
    """
    # A pair that is listed twice, or in both directions, counts as one negative.
    negatives = np.flatnonzero(labels == 0)
    sources, destinations = np.sort(pair_index[:, negatives], axis=0) if symmetric else pair_index[:, negatives]
    node_count = int(pair_index.max(initial=0)) + 1
    _, first_occurrences = np.unique(sources * node_count + destinations, return_index=True)
    negatives = negatives[first_occurrences]

    # Integer keys order the pairs by query node and then by score, so binary search counts the higher scores.
    unique_scores, score_indices = np.unique(scores, return_inverse=True)
    query_nodes = pair_index if symmetric else pair_index[:1]
    negative_keys = np.sort((query_nodes[:, negatives] * len(unique_scores) + score_indices[None, negatives]).ravel())
    is_positive = labels == 1
    node_keys = query_nodes[:, is_positive] * len(unique_scores)
    positive_keys = node_keys + score_indices[None, is_positive]
    node_ends = negative_keys.searchsorted(node_keys + len(unique_scores))
    tie_midpoints = (negative_keys.searchsorted(positive_keys) + negative_keys.searchsorted(positive_keys, "right")) / 2
    ranks = 1 + (node_ends - tie_midpoints)

    reciprocal_ranks = np.full(len(labels), np.nan)
    reciprocal_ranks[is_positive] = (1 / ranks).mean(axis=0)
    return reciprocal_ranks


def _compute_mrr(labels: np.ndarray, reciprocal_ranks: np.ndarray) -> float | None:
    return None if np.isnan(reciprocal_ranks).all() or labels.all() else float(np.nanmean(reciprocal_ranks))


MRR = Metric(_compute_mrr, higher_is_better=True, takes_ranks=True)
REGRESSION_METRICS = {
    "mae": Metric(_compute_mae, higher_is_better=False, takes_point_predictions=True),
    "rmse": Metric(_compute_rmse, higher_is_better=False, takes_point_predictions=True),
    "r2": Metric(_compute_r2, higher_is_better=True, takes_point_predictions=True),
}
CLASSIFICATION_METRICS = {
    "accuracy": Metric(_compute_accuracy, higher_is_better=True, takes_point_predictions=True),
    "roc_auc": _make_ranking_metric("roc_auc_score"),
    "average_precision": _make_ranking_metric("average_precision_score"),
    "f1": Metric(_compute_f1, higher_is_better=True, takes_point_predictions=True),
    "log_loss": Metric(_compute_log_loss, higher_is_better=False, takes_point_predictions=True),
}
