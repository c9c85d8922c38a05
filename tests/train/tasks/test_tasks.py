from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

from shardgraph.graphs import InputError
from shardgraph.train import OptimConfig, TrainConfig
from shardgraph.train.execution.optimizer import compute_learning_rate
from shardgraph.train.tasks import TASKS

RNG = np.random.default_rng(0)


def create_task(task_name, labels, classes=(), **options):
    targets = tuple("abc"[: labels.shape[1]])
    schema = SimpleNamespace(pairs=None, task=task_name, targets=targets, classes=classes or ((),) * len(targets))
    config = TrainConfig(**options)
    return TASKS[task_name](schema, config, TASKS[task_name].compute_statistics(schema, config, labels))


def compute_mean_loss(task, outputs, labels):
    targets, weights = task.encode_labels(labels)
    return float((weights * task.compute_loss(jnp.asarray(outputs), jnp.asarray(targets))).sum() / weights.sum())


@pytest.mark.parametrize(
    ("loss", "reference_loss"),
    [("mse", np.square), ("mae", np.abs), ("huber", lambda e: np.where(abs(e) < 1, e**2 / 2, abs(e) - 0.5))],
)
def test_regression_trains_on_standardized_targets_and_reports_original_units(loss, reference_loss):
    labels = 1000 + 5 * RNG.normal(size=(40, 1))
    outputs = RNG.normal(size=(40, 1))
    labels[::3] = np.nan
    task = create_task("regression", labels, loss=loss)
    has_label = ~np.isnan(labels)
    valid_labels = labels[has_label]
    predictions = task.decode_outputs(outputs)[has_label]
    np.testing.assert_allclose(predictions, valid_labels.mean() + valid_labels.std() * outputs[has_label])
    assert compute_mean_loss(task, outputs, labels) == pytest.approx(
        reference_loss((predictions - valid_labels) / valid_labels.std()).mean(), 1e-5
    )
    assert task.score_predictions(labels, task.decode_outputs(outputs)).metrics == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(valid_labels, predictions),
            "rmse": metrics.root_mean_squared_error(valid_labels, predictions),
            "r2": metrics.r2_score(valid_labels, predictions),
        }
    )


def test_constant_target_is_predicted_exactly():
    labels = np.full((7, 1), 0.1)
    task = create_task("regression", labels)
    np.testing.assert_allclose(task.decode_outputs(RNG.normal(size=(7, 1))), labels, rtol=1e-15)
    assert task.score_predictions(labels, labels).metrics == {"mae": 0, "rmse": 0, "r2": None}


def test_metrics_are_averaged_over_targets_that_define_them():
    labels = np.stack([np.arange(30) % 2, np.zeros(30), np.full(30, np.nan)], axis=1)
    task = create_task("binary", labels, (("0", "1"),) * 3)
    probabilities = task.decode_outputs(RNG.normal(size=(30, 3)))
    scores = task.score_predictions(labels, probabilities)
    assert scores.metrics["roc_auc"] == metrics.roc_auc_score(labels[:, 0], probabilities[:, 0])
    assert scores.per_target["a"]["f1"] == metrics.f1_score(labels[:, 0], probabilities[:, 0] > 0.5)
    assert (scores.count, scores.defined_targets["roc_auc"], scores.defined_targets["accuracy"]) == (30, 1, 2)
    assert np.isnan(probabilities[:, 2]).all()


@pytest.mark.parametrize(("task_name", "class_count", "output_count"), [("binary", 2, 1), ("multiclass", 3, 3)])
@pytest.mark.parametrize("balanced", [False, True])
def test_weighted_cross_entropy_matches_scikit_learn(task_name, class_count, output_count, balanced):
    labels = RNG.integers(0, 6, (50, 1)).clip(max=class_count - 1).astype(float)
    class_weights = [1.0, 2.0, 5.0][:class_count]
    task = create_task(
        task_name, labels, (tuple("xyz"[:class_count]),), class_weights="balanced" if balanced else class_weights
    )
    outputs = RNG.normal(size=(50, output_count))
    weights = compute_sample_weight("balanced" if balanced else dict(enumerate(class_weights)), labels[:, 0])
    expected = metrics.log_loss(labels[:, 0], task.decode_outputs(outputs)[:, 0], sample_weight=weights)
    assert compute_mean_loss(task, outputs, labels) == pytest.approx(expected, 1e-5)


def test_focal_loss_downweights_correct_predictions():
    labels = np.array([[1.0], [0.0]])
    task = create_task("binary", labels, (("0", "1"),), loss="focal")
    likelihoods = 1 / (1 + np.exp([-2.0, 2.0]))
    assert compute_mean_loss(task, np.full((2, 1), 2.0), labels) == pytest.approx(
        np.mean(-((1 - likelihoods) ** 2) * np.log(likelihoods))
    )


def test_multiclass_targets_may_have_different_classes():
    labels = np.stack([np.arange(30) % 3, np.arange(30) % 2], axis=1).astype(float)
    task = create_task("multiclass", labels, (("x", "y", "z"), ("no", "yes")))
    probabilities = task.decode_outputs(RNG.normal(size=(30, 6)))
    columns = task.make_prediction_columns(probabilities)
    np.testing.assert_allclose(columns["prob_b_no"] + columns["prob_b_yes"], 1)
    scores = task.score_predictions(labels, probabilities).per_target["a"]
    assert scores["accuracy"] == metrics.accuracy_score(list("xyz" * 10), columns["pred_a"])
    assert scores["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(labels[:, 0], probabilities[:, 0], multi_class="ovr")
    )


@pytest.mark.parametrize(
    ("task_name", "options", "message"),
    [
        ("regression", {"loss": "focal"}, "Choose from mse"),
        ("regression", {"class_weights": "balanced"}, "this is regression"),
        ("binary", {"metric": "mae"}, "Choose from accuracy"),
        ("binary", {"class_weights": [1.0]}, "each class: no, yes"),
    ],
)
def test_task_rejects_unsupported_options(task_name, options, message):
    with pytest.raises(InputError, match=message):
        create_task(task_name, np.array([[0.0], [1.0]]), (("no", "yes"),), **options)


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_learning_rate_warms_up_then_decays_and_stays_positive(decay):
    config = OptimConfig(lr=1.0, warmup=0.1, decay=decay)
    learning_rates = np.array([compute_learning_rate(config, step, 100) for step in range(1, 101)])
    assert np.array_equal(np.sign(np.diff(learning_rates)), [1] * 10 + [-1] * 89)
    assert (learning_rates.max(), compute_learning_rate(config, 1, 1)) == (1, 1)
    assert 0 < learning_rates[-1] < 0.02
