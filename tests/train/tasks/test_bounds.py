"""Labels such as `>10` in the loss and in the metrics."""

import json

import jax
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.train import fit
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks import TASKS, clip_to_bounds

LABELS = np.array([10.0, 10, 2, 2, 5])
BOUNDS = np.array([1, 1, -1, -1, 0])
PREDICTIONS = np.array([12.0, 7, 1, 4, 6])
ERRORS = np.array([0, -3, 0, 2, 1])


def write_graphs(path, labels):
    records = [
        {"edge_index": [[0], [1]], "node_feat": [feature, feature], "y": label, "split": "train"}
        for feature, label in labels
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_satisfied_bound_has_no_gradient():
    def compute_loss(predictions):
        return ((clip_to_bounds(predictions, LABELS, BOUNDS) - LABELS) ** 2).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(PREDICTIONS), 2 * ERRORS)


def test_satisfied_bound_has_no_error_in_metrics(tmp_path):
    path = write_graphs(tmp_path / "graphs.jsonl", enumerate([">10", ">10", "<2", "<2", "5"]))
    dataset = load_dataset(DataConfig(path=path))
    graphs, task_class = dataset.splits["train"], TASKS["regression"]
    statistics = task_class.compute_statistics(dataset.schema, TrainConfig(), graphs.labels)
    scores = task_class(dataset.schema, TrainConfig(), statistics).score_graph_set(graphs, PREDICTIONS[:, None])
    assert scores.metrics["mae"] == pytest.approx(np.abs(ERRORS).mean())
    assert scores.metrics["rmse"] == pytest.approx(np.mean(ERRORS**2) ** 0.5)


@pytest.mark.slow
def test_training_ignores_satisfied_bounds(tmp_path):
    path = write_graphs(tmp_path / "graphs.jsonl", [(0, "10"), (0, ">0"), (1, "2"), (1, "<12")])
    config = {
        "data": {"path": path},
        "model": {"layers": 1, "pair_width": 4, "node_width": 16},
        "train": {"steps": 150, "batch_size": 4},
        "optim": {"lr": 0.02},
        "mesh": {"data": 2, "pair": 2},
        "run": {"dir": str(tmp_path / "run")},
    }
    # As exact values, the labels of either type of graph would have a mean of 5 or 7.
    np.testing.assert_allclose(fit(config).predict(path)[:, 0], [10, 10, 2, 2], atol=1)
