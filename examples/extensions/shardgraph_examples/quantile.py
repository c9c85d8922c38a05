"""Quantile regression, with the pinball loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from shardgraph.graphs import Schema
from shardgraph.train import Metric, Regression, TrainConfig


class QuantileRegression(Regression):
    """Predicts `quantiles` of each target, in the columns pred_TARGET_q0.1, pred_TARGET_q0.5 and so on."""

    def __init__(
        self,
        schema: Schema,
        config: TrainConfig,
        statistics: dict[str, Any],
        quantiles: Sequence[float] = (0.1, 0.5, 0.9),
    ) -> None:
        if not quantiles or not all(0 < quantile < 1 for quantile in quantiles):
            raise ValueError(f"quantiles must be a list of numbers between 0 and 1; got {quantiles}.")
        self.quantiles = np.array(quantiles)
        self.output_names = [f"q{quantile}" for quantile in quantiles]
        pinball = Metric(lambda labels, predictions: float(self.compute_pinball(predictions, labels).mean()), False)
        self.metrics = {"pinball": pinball, **Regression.metrics}
        super().__init__(schema, config, statistics)

    def get_default_metric(self) -> str:
        return "pinball"

    def compute_loss(self, outputs: Array, targets: Array) -> Array:
        return self.compute_pinball(outputs.reshape(*targets.shape, len(self.quantiles)), targets)

    def compute_pinball(self, predictions: Any, labels: Any) -> Any:
        """Returns the mean loss over the last axis of `predictions`, for NumPy or JAX arrays."""
        errors = labels[..., None] - predictions
        quantiles = self.quantiles.reshape((1,) * labels.ndim + (-1,))
        return (errors * (quantiles - (errors < 0))).mean(-1)
