"""Regression."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from shardgraph.common.errors import InputError
from shardgraph.graphs import Schema
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Labels, Statistics, Task
from shardgraph.train.tasks.metrics import REGRESSION_METRICS


class Regression(Task):
    """Trains on standardized targets, and predicts in their original units.

    In a subclass with several outputs per target, the outputs of each target are consecutive.
    """

    label_types = ("regression",)
    losses: ClassVar = {
        "mse": optax.losses.squared_error,
        "mae": lambda outputs, targets: jnp.abs(outputs - targets),
        "huber": optax.losses.huber_loss,
    }
    metrics = REGRESSION_METRICS
    baseline_name = "the mean"

    @classmethod
    def compute_statistics(cls, schema: Schema, config: TrainConfig, labels: Labels) -> Statistics:
        if config.class_weights is not None:
            raise InputError("train.class_weights needs a binary or multiclass task, but this is regression.")
        columns = [column[~np.isnan(column)] for column in labels.T]
        return {
            "mean": [float(column.mean()) if len(column) else None for column in columns],
            "deviation": [float(column.std()) if len(column) and np.ptp(column) else 0.0 for column in columns],
        }

    def get_default_metric(self) -> str:
        name = self.loss_name if self.loss_name in self.metrics else "rmse"
        return name if name in self.metrics else super().get_default_metric()

    def encode_labels(self, labels: Labels) -> tuple[Labels, Labels]:
        std = np.array(self.statistics["deviation"])
        standardized = (labels - np.array(self.statistics["mean"], float)) / np.where(std, std, 1)
        has_label = ~np.isnan(labels)
        return np.where(has_label, standardized, 0), has_label.astype(float)

    def compute_loss(self, outputs: Array, targets: Array) -> Array:
        return self.losses[self.loss_name](outputs, targets)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        mean, std = (np.array(self.statistics[key], float) for key in ("mean", "deviation"))
        values_per_target = outputs.shape[1] // len(mean)
        if values_per_target == 1 and not self.output_names:
            return mean + outputs * std
        return mean[:, None] + outputs.reshape(len(outputs), len(mean), values_per_target) * std[:, None]

    def get_baseline_prediction(self) -> np.ndarray:
        return np.array(self.statistics["mean"], float)
