"""Runs with several target groups, masked features and pair features."""

import csv

import jax
import numpy as np
import pytest
from labeled_graphs import make_labeled_records, write_records
from sklearn import metrics

from shardgraph.train import Ensemble, fit, load, write_report

pytestmark = pytest.mark.slow


def read_table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def records():
    records = make_labeled_records()
    for record in records[::7]:
        del record["distances"]
    for record in records[::6]:
        record["size"] = None
    return records


@pytest.fixture(scope="module")
def make_config(make_tiny_config, records, tmp_path_factory):
    path = write_records(tmp_path_factory.mktemp("targets") / "graphs.jsonl", records)
    options = (
        f"--data.path={path}",
        "--data.targets=[is_dense,size,role,distances]",
        "--data.features=[affinity,relation]",
        "--train.target_weights={distances: 0.5}",
        "--model.layers=1",
        "--optim.decay=none",
        "--optim.warmup=0",
    )
    return lambda run_dir, *overrides: make_tiny_config(run_dir, *options, *overrides)


@pytest.fixture(scope="module")
def model(make_config, tmp_path_factory):
    return fit(make_config(tmp_path_factory.mktemp("targets") / "run"))


def test_sharded_rows_and_a_resume_give_the_same_losses(model, make_config, read_metric, tmp_path):
    fit(make_config(tmp_path / "run", "--mesh.data=2", "--mesh.pair=2", "--train.steps=3"))
    fit(make_config(tmp_path / "run", "--mesh.data=2", "--mesh.pair=2"))
    np.testing.assert_allclose(read_metric(tmp_path / "run"), read_metric(model.run_dir), rtol=1e-4)


def test_metrics_match_scikit_learn(model, records, tmp_path):
    test_records = [record for record in records if record["split"] == "test" and "distances" in record]
    path = write_records(tmp_path / "test.jsonl", test_records)
    loaded = load(model.run_dir)
    predictions, result = loaded.predict(path), loaded.evaluate(path, bootstrap=20)
    distances = np.concatenate([np.ravel(record["distances"]) for record in test_records])
    is_dense = [record["is_dense"] for record in test_records]
    rmse = metrics.root_mean_squared_error(distances, predictions["distances"])
    training = [record["distances"] for record in records if record["split"] == "train" and "distances" in record]
    training_mean = np.concatenate(list(map(np.ravel, training))).mean()
    per_target = result["per_target"]
    assert per_target["distances"]["rmse"] == pytest.approx(rmse, 1e-4)
    assert per_target["distances"]["relative_error"] == pytest.approx(
        rmse / np.sqrt(np.mean((distances - training_mean) ** 2)), 1e-4
    )
    assert per_target["is_dense"]["log_loss"] == pytest.approx(
        metrics.log_loss(is_dense, predictions["is_dense"]), 1e-4
    )
    ratios = [per_target[name]["relative_error"] for name in ("is_dense", "size", "role", "distances")]
    assert result["metrics"]["relative_error"] == pytest.approx(np.average(ratios, weights=[1, 1, 1, 0.5]))
    assert result["baseline"]["relative_error"] == pytest.approx(1)
    assert result["intervals"]["relative_error"][0] < result["intervals"]["relative_error"][1]


def test_each_level_gets_a_table_and_a_report_section(model, records, tmp_path):
    keys = ("num_nodes", "edge_index", "node_feat", "affinity", "relation")
    inputs = [{key: record[key] for key in keys} for record in records[:3]]
    inputs[1]["affinity"] = [["x"] * 6] * 6
    errors = model.predict_file(write_records(tmp_path / "new.jsonl", inputs), tmp_path / "out.csv")
    assert [error is None for error in errors] == [True, False, True]
    graphs, nodes, pairs = (read_table(tmp_path / name) for name in ("out.csv", "out.node.csv", "out.pair.csv"))
    assert [len(graphs), len(nodes), len(pairs)] == [3, 5 + 1 + 7, 25 + 1 + 49]
    assert {"pred_is_dense", "pred_size"} <= graphs[0].keys()
    assert {"pred_role", "prob_role_hub"} <= nodes[0].keys()
    rows, expected = model.predict_pairs(write_records(tmp_path / "one.jsonl", inputs[:1]))
    assert rows[1] == (0, 0, 1)
    np.testing.assert_allclose([float(row["pred_distances"]) for row in pairs[:25]], expected[:, 0], rtol=1e-4)
    write_report(model.run_dir, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "distances: predicted against true" in page
    assert "role: confusion matrix" in page


def test_ensemble_averages_every_group(model, records, tmp_path):
    members = [model, model.load_step("last")]
    members[1]._restored = members[1]._restored._replace(params=jax.tree.map(lambda x: x / 2, model._restored.params))
    ensemble = Ensemble(members)
    path = write_records(tmp_path / "new.jsonl", records[1:3])
    means, deviations = ensemble.predict_with_spread(path)
    for name, mean in means.items():
        first, second = (member.predict(path)[name] for member in members)
        np.testing.assert_allclose(mean, (first + second) / 2)
        np.testing.assert_allclose(deviations[name], abs(first - second) / 2**0.5, atol=1e-12)
    assert ensemble.evaluate("val")["ensemble"]["per_target"].keys() == means.keys()


def test_model_learns_a_label_that_only_a_pair_feature_determines(make_config, tmp_path):
    options = "--data.targets=[signal]", "--train.target_weights=null", "--train.steps=80", "--model.dropout=0"
    assert fit(make_config(tmp_path / "run", *options)).evaluate("test")["metrics"]["r2"] > 0.7


def test_pretraining_learns_resumes_and_initializes_a_labeled_run(make_tiny_config, read_metric, tmp_path):
    options = "--data.targets=[]", "--data.task=masked", "--model.layers=1", "--optim.decay=none", "--optim.warmup=0"
    pretrained = fit(make_tiny_config(tmp_path / "masked", *options, "--train.steps=60"))
    assert pretrained.evaluate("train")["metrics"]["relative_error"] < 0.9
    best_score = min(score for _, score in read_metric(tmp_path / "masked", "val/relative_error"))
    assert load(tmp_path / "masked").evaluate("val")["metrics"]["relative_error"] == pytest.approx(best_score, 1e-4)
    write_report(tmp_path / "masked")
    for step_count in (3, 6):
        fit(make_tiny_config(tmp_path / "resumed", *options, f"--train.steps={step_count}"))
    assert read_metric(tmp_path / "resumed") == read_metric(tmp_path / "masked")[:6]

    finetuning = f"--finetune.run={tmp_path / 'masked'}", "--model.layers=1", "--finetune.freeze=all"
    finetuned = fit(make_tiny_config(tmp_path / "labeled", *finetuning))
    assert finetuned.schema.targets == ("y",)
    np.testing.assert_allclose(finetuned.embed(["CCO"]), pretrained.embed(["CCO"]), atol=1e-5)
