"""`train.objective` and `train.target_weights`."""

import csv
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from labeled_graphs import make_labeled_records, write_records
from sklearn.metrics import mean_absolute_error, mean_pinball_loss

from shardgraph.common.class_spec import ClassSpec
from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.parallel import Rows
from shardgraph.train import TrainConfig, fit, write_report
from shardgraph.train.execution.loss import compute_loss_sum
from shardgraph.train.tasks import Metric, Regression, Task, fit_task


class Quantiles(Regression):
    def __init__(self, schema, config, statistics, quantiles=(0.1, 0.5, 0.9)):
        self.quantiles = np.array(quantiles)
        self.output_names = [f"q{quantile}" for quantile in quantiles]
        self.metrics = Regression.metrics | {"coverage": Metric(self.compute_coverage, higher_is_better=True)}
        super().__init__(schema, config, statistics)

    def compute_coverage(self, labels, predictions):
        return np.mean((predictions[:, 0] <= labels) & (labels <= predictions[:, -1]))

    def compute_loss(self, outputs, targets):
        errors = targets[..., None] - outputs.reshape(*targets.shape, -1)
        quantiles = np.broadcast_to(self.quantiles, errors.shape)
        return jnp.maximum(quantiles * errors, (quantiles - 1) * errors).mean(-1)


class SummedLoss(Regression):
    def compute_loss(self, outputs, targets):
        return ((outputs - targets) ** 2).sum(-1)


class Incomplete(Task):
    pass


@pytest.fixture(scope="module")
def load_targets(tmp_path_factory):
    path = write_records(tmp_path_factory.mktemp("objectives") / "graphs.jsonl", make_labeled_records())
    return lambda *targets: load_dataset(DataConfig(path=path, targets=list(targets)))


def test_several_outputs_per_target_are_decoded_scored_and_named(load_targets):
    dataset = load_targets("size", "mass")
    task = fit_task(dataset, TrainConfig(objective=ClassSpec.from_value(Quantiles), metric="mass/coverage"))
    graphs = dataset.splits["train"]
    outputs = np.sort(np.random.RandomState(0).normal(size=(len(graphs), 2, 3))).reshape(-1, task.output_count)
    predictions = task.decode_outputs(outputs)
    mass = graphs.labels[:, 1]
    np.testing.assert_allclose(predictions[:, 1], mass.mean() + mass.std() * outputs[:, 3:])
    losses = task.compute_loss(outputs, task.encode_labels(graphs.labels)[0])
    pinball = [mean_pinball_loss(mass, predictions[:, 1, index], alpha=q) for index, q in enumerate(task.quantiles)]
    assert losses[:, 1].mean() * mass.std() == pytest.approx(np.mean(pinball), 1e-5)
    scores = task.score_graph_set(graphs, predictions)
    assert scores.per_target["mass"]["mae"] == pytest.approx(mean_absolute_error(mass, predictions[:, 1, 1]))
    is_covered = (predictions[:, 1, 0] <= mass) & (mass <= predictions[:, 1, 2])
    assert scores.metrics["mass/coverage"] == pytest.approx(is_covered.mean())
    assert task.score_baseline(graphs).per_target["mass"]["rmse"] == pytest.approx(mass.std())
    assert task.decode_groups(outputs[:0]).shape == (0, 2, 3)
    columns = task.make_prediction_columns(predictions)
    np.testing.assert_array_equal(columns["pred_mass"], columns["pred_mass_q0.5"])


def test_loss_is_the_weighted_mean_over_targets_of_any_level(load_targets):
    dataset = load_targets("is_dense", "distances")
    task = fit_task(dataset, TrainConfig(target_weights={"distances": 3}, loss="mae"))
    assert task.loss_name == "cross_entropy+mae"
    classes, distances = (group.labels for group in dataset.splits["train"].groups)
    labels = [
        group.encode_weighted_labels(values) for group, values in zip(task.groups, (classes, distances), strict=True)
    ]
    outputs = jnp.ones(classes.shape), jnp.zeros(distances.shape)
    loss, weight = compute_loss_sum(task, Rows(), outputs, *zip(*labels, strict=True), (None, None))
    cross_entropy = np.log1p(np.exp(1 - 2 * classes)).mean()
    absolute_error = np.abs(distances - distances.mean()).mean() / distances.std()
    assert loss / weight == pytest.approx((cross_entropy + 3 * absolute_error) / 4, 1e-5)


def test_objective_replaces_only_the_task_that_it_supports(load_targets):
    task = fit_task(load_targets("role", "size"), TrainConfig(objective=ClassSpec.from_value(Quantiles)))
    assert [type(group).__name__ for group in task.groups] == ["MulticlassClassification", "Quantiles"]


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (["size", "mass"], {"target_weights": {"mas": 2}}, "Did you mean 'mass'"),
        (["size", "role"], {"target_weights": {"size": 0, "role": 0}}, "not all 0"),
        (["size", "role"], {"metric": "sise/mae"}, "Did you mean 'size'"),
        (["size", "role"], {"metric": "size/accuracy"}, "not supported for a regression task"),
        (["size", "role"], {"loss": "hinge"}, "train.loss=hinge"),
        (["role"], {"objective": ClassSpec.from_value(Quantiles)}, "is for the task 'regression'"),
        (["size"], {"objective": ClassSpec.from_value(SummedLoss)}, "one loss per label"),
        (["size"], {"objective": ClassSpec.from_value(Incomplete)}, "must implement compute_loss"),
    ],
)
def test_invalid_options_are_rejected(load_targets, targets, options, message):
    with pytest.raises(InputError, match=message):
        fit_task(load_targets(*targets), TrainConfig(**options))


@pytest.mark.slow
def test_quantile_objective_trains_predicts_and_reports(make_tiny_config, molecules, tmp_path):
    config = make_tiny_config(tmp_path / "run", "--model.layers=1", "--train.steps=60")
    objective = ClassSpec.from_value({"class_path": Quantiles, "init_args": {"quantiles": [0.05, 0.95]}})
    model = fit(replace(config, train=replace(config.train, objective=objective)))
    assert model.evaluate("train", bootstrap=20)["metrics"]["coverage"] > 0.7
    model.predict_file(molecules, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        row = next(csv.DictReader(file))
    assert float(row["pred_y_q0.05"]) < float(row["pred_y"]) < float(row["pred_y_q0.95"])
    write_report(tmp_path / "run", trusted_packages=[__name__.partition(".")[0]])
    assert "y: predicted against true" in (tmp_path / "run" / "report.html").read_text()
