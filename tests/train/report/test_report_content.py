import re

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.train import TrainConfig, read_config
from shardgraph.train.inference.evaluation import SplitPredictions
from shardgraph.train.report.analysis import RunAnalysis, compute_confusion_matrix
from shardgraph.train.report.charts import plot_predictions
from shardgraph.train.report.page import _render_page
from shardgraph.train.tasks import fit_task


def make_analysis(steps_per_epoch, *overrides):
    rows = [{"step": 10, "epoch": 10 / steps_per_epoch, "loss": 1.0}]
    return RunAnalysis("run", read_config(None, overrides), rows)


def read_differences(page):
    rows = re.findall(
        r"<tr><th>(\w+\.\w+)</th>(.*)</tr>", page.partition('id="differences"')[2].partition("</table>")[0]
    )
    return {key: re.findall(r">([^<]+)</td>", cells) for key, cells in rows}


def test_resolved_step_counts_are_compared():
    page = _render_page([make_analysis(count, "--train.epochs=50", "--data.task=binary") for count in (7, 30)])
    assert read_differences(page) == {"train.steps": ["350", "1500"], "train.validate_every": ["7", "30"]}
    assert "regression" not in page


def test_equal_lengths_in_steps_and_in_epochs_do_not_differ():
    page = _render_page([make_analysis(7, "--train.epochs=50"), make_analysis(7, "--train.steps=350")])
    assert "The runs have the same config" in page


@pytest.mark.parametrize("class_count", [2, 4, 30])
def test_confusion_matrix_matches_scikit_learn(class_count):
    generator = np.random.default_rng(0)
    labels = generator.integers(class_count, size=300)
    probabilities = generator.dirichlet(np.ones(class_count), 300)
    predictions = probabilities[:, 1] if class_count == 2 else probabilities
    names, counts = compute_confusion_matrix(list(map(str, range(class_count))), labels.astype(float), predictions)
    retained_classes = [int(name) for name in names if name.isdecimal()]
    expected = confusion_matrix(labels, probabilities.argmax(axis=1), labels=retained_classes)
    np.testing.assert_array_equal(counts[: len(expected), : len(expected)], expected)
    assert (len(names), counts.sum()) == (min(class_count, 10), 300)


@pytest.mark.parametrize(("target", "shape"), [("has_oxygen", (48, 1)), ("kind", (48, 1, 3))])
def test_classes_get_confusion_matrix_and_curves(molecules, target, shape):
    dataset = load_dataset(DataConfig(path=str(molecules), targets=[target]))
    task = fit_task(dataset, TrainConfig())
    predictions = np.random.default_rng(0).random(shape)
    charts = plot_predictions(SplitPredictions(task, "all", dataset.all_graphs, predictions, 0, dataset.fingerprint))
    expected = [f"{target}: {name}" for name in ("confusion matrix", "ROC", "precision-recall")]
    assert [chart.title for chart in charts[:3]] == expected
