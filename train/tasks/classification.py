"""Binary classification, multiclass classification and link prediction."""

from abc import abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.labels.link_sampling import count_negatives_per_edge
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Labels, Statistics, Task
from shardgraph.train.tasks.metrics import CLASSIFICATION_METRICS, MRR, compute_reciprocal_ranks

_MASKED_LOGIT = -1e30


def _compute_cross_entropy(logits: Array, class_indices: Array) -> Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, class_indices.astype(jnp.int32))


def _compute_focal_loss(logits: Array, class_indices: Array) -> Array:
    """Returns the focal loss with gamma = 2: the cross-entropy times (1 - p)², for the true class's probability p."""
    negative_log_likelihood = _compute_cross_entropy(logits, class_indices)
    return jnp.expm1(-negative_log_likelihood) ** 2 * negative_log_likelihood


def _compute_class_weights(schema: Schema, config: TrainConfig, class_counts: np.ndarray) -> np.ndarray:
    """Returns the loss weights for `config.class_weights`, shaped [targets, classes] like `class_counts`."""
    if config.class_weights is None:
        return np.ones(class_counts.shape)
    if config.class_weights == "balanced":
        present_class_counts = np.maximum(np.count_nonzero(class_counts, axis=1, keepdims=True), 1)
        return class_counts.sum(axis=1, keepdims=True) / (present_class_counts * np.maximum(class_counts, 1))
    weights = np.array(config.class_weights, float)
    if len(weights) != class_counts.shape[1] or not np.all((weights >= 0) & (weights < np.inf)) or not weights.any():
        class_names = ", ".join(sorted(schema.classes, key=len)[-1])
        raise InputError(
            f"train.class_weights is {config.class_weights}, but needs a finite weight of 0 or more, not all 0, "
            f"for each class: {class_names}."
        )
    return np.broadcast_to(weights, class_counts.shape)


class _Classification(Task):
    losses: ClassVar = {"cross_entropy": _compute_cross_entropy, "focal": _compute_focal_loss}
    metrics = CLASSIFICATION_METRICS
    baseline_name = "the majority class"

    @classmethod
    def compute_statistics(cls, schema: Schema, config: TrainConfig, labels: Labels) -> Statistics:
        class_count = max(2, *map(len, schema.classes))
        class_counts = np.array(
            [np.bincount(column[~np.isnan(column)].astype(int), minlength=class_count) for column in labels.T]
        )
        class_weights = _compute_class_weights(schema, config, class_counts)
        return {"class_counts": class_counts.tolist(), "class_weights": class_weights.tolist()}

    @abstractmethod
    def compute_logits(self, outputs: Array | np.ndarray) -> Float[Array | np.ndarray, "*items targets classes"]:
        """Converts the model's `outputs` to one logit per target and class."""

    def encode_labels(self, labels: Labels) -> tuple[Labels, Labels]:
        class_indices = np.nan_to_num(labels).astype(int)
        weights = np.array(self.statistics["class_weights"])[np.arange(labels.shape[-1]), class_indices]
        return class_indices, np.where(np.isnan(labels), 0, weights)

    def compute_loss(self, outputs: Array, targets: Array) -> Array:
        return self.losses[self.loss_name](jnp.asarray(self.compute_logits(outputs)), targets)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        has_training_labels = np.any(self.statistics["class_counts"], axis=1, keepdims=True)
        return np.where(has_training_labels, softmax(self.compute_logits(outputs), axis=-1), np.nan)

    def get_baseline_prediction(self) -> np.ndarray:
        class_counts = np.array(self.statistics["class_counts"], float)
        label_counts = class_counts.sum(axis=1, keepdims=True)
        return class_counts / np.where(label_counts, label_counts, np.nan)


class BinaryClassification(_Classification):
    """Has one output per target. A prediction is the probability of the second class."""

    label_types: ClassVar[tuple[str, ...]] = ("binary",)

    def __init__(self, schema: Schema, config: TrainConfig, statistics: Statistics) -> None:
        # Link prediction on subgraphs samples few negatives for each node, and a rank among those would flatter it.
        if schema.pairs and not (schema.task == "link" and schema.subgraphs):
            self.metrics = self.metrics | {"mrr": MRR}
        super().__init__(schema, config, statistics)

    def get_default_metric(self) -> str:
        return "roc_auc" if "roc_auc" in self.metrics else super().get_default_metric()

    def compute_reciprocal_ranks(self, graphs: GraphSet, predictions: np.ndarray) -> Labels | None:
        if graphs.pairs is None:
            return None
        pair_index = graphs.pairs.compute_global_indices(graphs.n_node)
        target_ranks = [
            compute_reciprocal_ranks(pair_index, labels, scores, self.schema.symmetric)
            for labels, scores in zip(graphs.labels.T, predictions.T, strict=True)
        ]
        return np.stack(target_ranks, axis=1)

    def compute_logits(self, outputs: Array | np.ndarray) -> Array | np.ndarray:
        return outputs[..., None] * np.array([0, 1], np.float32).reshape(*[1] * outputs.ndim, 2)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return super().decode_outputs(outputs)[..., 1]

    def get_baseline_prediction(self) -> np.ndarray:
        return super().get_baseline_prediction()[..., 1]


class LinkPrediction(BinaryClassification):
    """Gives edges and negative samples equal total weight in training, then corrects the odds for the edge density."""

    label_types = ("link",)

    @classmethod
    def compute_statistics(cls, schema: Schema, config: TrainConfig, labels: Labels) -> Statistics:
        if config.class_weights is not None:
            raise InputError(
                f"train.class_weights is {config.class_weights}, but link prediction sets the weights of edges and "
                "negative samples itself. Leave it unset."
            )
        class_weights = [1 / count_negatives_per_edge(bool(schema.subgraphs)), 1.0]
        return super().compute_statistics(schema, config, labels) | {"class_weights": [class_weights]}

    def get_default_metric(self) -> str:
        return "mrr" if "mrr" in self.metrics else super().get_default_metric()

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return super().decode_outputs(outputs + np.log(self.statistics["edge_odds"]))


class MulticlassClassification(_Classification):
    """Predicts each class's probability. A target with fewer classes than the others is padded with zeros."""

    label_types = ("multiclass",)

    @property
    def output_count(self) -> int:
        return len(self.schema.targets) * max(map(len, self.schema.classes))

    def get_default_metric(self) -> str:
        return "accuracy" if "accuracy" in self.metrics else super().get_default_metric()

    def compute_logits(self, outputs: Array | np.ndarray) -> Array | np.ndarray:
        class_counts = np.array([max(1, len(classes)) for classes in self.schema.classes])
        is_valid_class = np.arange(class_counts.max()) < class_counts[:, None]
        mask = np.where(is_valid_class, 0, _MASKED_LOGIT).astype(np.float32)
        item_shape = outputs.shape[:-1]
        return outputs.reshape(*item_shape, *mask.shape) + mask.reshape(*[1] * len(item_shape), *mask.shape)

    def make_prediction_columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        columns = {}
        for target_index, (target, classes) in enumerate(zip(self.schema.targets, self.schema.classes, strict=True)):
            probabilities = predictions[:, target_index]
            class_indices = np.where(np.isnan(probabilities[:, 0]), len(classes), probabilities.argmax(axis=1))
            columns[f"pred_{target}"] = np.array([*classes, ""])[class_indices]
            columns |= {f"prob_{target}_{name}": probabilities[:, index] for index, name in enumerate(classes)}
        return columns

    def make_spread_columns(self, spread: np.ndarray) -> dict[str, np.ndarray]:
        columns = self.make_prediction_columns(spread)
        return {f"std_{name}": values for name, values in columns.items() if name.startswith("prob_")}
