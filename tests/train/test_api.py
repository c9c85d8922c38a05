"""Seeds, folds, ensembles, early stopping, fine-tuning, embeddings, hidden states and reports."""

import csv
import json
import shutil
from functools import partial
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from scipy import stats

from shardgraph.graphs import InputError, prediction_inputs
from shardgraph.graphs.readers.shared import file_io
from shardgraph.scripts.main import main
from shardgraph.train import Ensemble, fit, load, write_report

SINGLE_DEVICE_OVERRIDES = ["--mesh.data=1", "--mesh.pair=1"]
SMILES = ["CCO", "c1ccccc1", "CCCCN"]


@pytest.fixture(scope="module")
def ensemble(make_tiny_config, tmp_path_factory):
    overrides = ["--run.seeds=2", "--checkpoint.every=2", "--checkpoint.keep=all"]
    return fit(make_tiny_config(tmp_path_factory.mktemp("ensemble"), *overrides))


@pytest.fixture(scope="module")
def model(ensemble):
    return ensemble.members[0]


def test_ensemble_returns_mean_and_spread_of_members(ensemble, molecules, tmp_path):
    assert [member.config.run.seed for member in ensemble.members] == [0, 1]
    member_predictions = np.array([member.predict(SMILES) for member in ensemble.members])
    np.testing.assert_allclose(
        ensemble.predict_with_spread(SMILES), [member_predictions.mean(0), member_predictions.std(0, ddof=1)]
    )
    assert member_predictions.std(0).min() > 0

    ensemble.predict_file(molecules, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    result = ensemble.evaluate()
    errors = [member.evaluate()["metrics"]["mae"] for member in ensemble.members]
    assert result["metrics"]["mae"] == pytest.approx(np.mean(errors))
    assert result["spread"]["mae"] == pytest.approx(np.std(errors, ddof=1))
    assert all(float(row["std_y"]) > 0 for row in rows)
    mean_error = np.mean([abs(float(row["y"]) - float(row["pred_y"])) for row in rows])
    assert result["ensemble"]["metrics"]["mae"] == pytest.approx(mean_error, abs=1e-4)


def test_ensemble_members_may_differ_in_descriptors(model, make_tiny_config, tmp_path):
    other_model = fit(
        make_tiny_config(tmp_path, f"--data.descriptors={not model.schema.has_descriptors}", "--train.steps=1")
    )
    expected = (model.predict(SMILES) + other_model.predict(SMILES)) / 2
    for members in ([model, other_model], [other_model, model]):
        np.testing.assert_allclose(Ensemble(members).predict(SMILES), expected)


def test_experiment_and_single_run_cannot_use_same_directory(ensemble, make_tiny_config, read_directory_files):
    before = read_directory_files(ensemble.run_dir)
    assert isinstance(load(ensemble.run_dir), Ensemble)
    with pytest.raises(InputError, match=r"experiment\.json"):
        fit(make_tiny_config(ensemble.run_dir))
    with pytest.raises(InputError, match="holds a single run"):
        fit(make_tiny_config(ensemble.run_dir / "seed-0", "--run.seeds=2"))
    with pytest.raises(InputError, match=r"optim\.lr was"):
        fit(make_tiny_config(ensemble.run_dir, "--run.seeds=3", "--optim.lr=0.1"))
    assert read_directory_files(ensemble.run_dir) == before


@pytest.mark.slow
def test_folds_test_every_graph_and_have_no_ensemble_result(make_tiny_config, tmp_path, model):
    result = fit(
        make_tiny_config(tmp_path, "--data.split=random", "--data.folds=2", "--data.targets=[has_oxygen]")
    ).evaluate()
    assert (result["count"], result["ensemble"]) == (48, None)
    with pytest.raises(InputError, match="has the task binary"):
        load([model.run_dir, tmp_path / "fold-0"])


def test_evaluate_step_all_covers_every_checkpoint(model, read_metric, capsys):
    assert main(["evaluate", str(model.run_dir), "--step=all", "--split=val", "--json", *SINGLE_DEVICE_OVERRIDES]) == 0
    results = json.loads(capsys.readouterr().out)["steps"]
    rmse_by_step = {result["step"]: result["metrics"]["rmse"] for result in results}
    assert list(rmse_by_step) == [2, 4, 6]
    for step, value in read_metric(model.run_dir, "val/blend/rmse"):
        assert rmse_by_step[step] == pytest.approx(value, abs=1e-4)
    assert len(set(rmse_by_step.values())) == 3


def test_intervals_match_scipy_bootstrap(model):
    split = model.predict_split("train")
    errors = np.abs(split.predictions - split.graphs.labels)[:, 0]
    expected = stats.bootstrap([errors], np.mean, method="percentile", rng=0).confidence_interval
    assert split.compute_intervals(1000)["mae"] == pytest.approx(expected, abs=0.1 * (expected.high - expected.low))


def test_chunk_size_does_not_change_predictions_or_embeddings(model, tmp_path, monkeypatch):
    path = tmp_path / "in.csv"
    path.write_text("\n".join(["smiles", *SMILES[:2], "invalid", *SMILES[2:], *SMILES]))

    def predict_to_files(name):
        model.predict_file(path, tmp_path / f"{name}.csv", tmp_path / f"{name}.npz", ["graph", "node", "pair"])
        with np.load(tmp_path / f"{name}.npz") as arrays:
            return np.genfromtxt(tmp_path / f"{name}.csv", delimiter=",", skip_header=1)[:, 1], dict(arrays)

    predictions, embeddings = predict_to_files("unchunked")
    assert embeddings["n_node"].tolist() == [3, 6, 0, 5, 3, 6, 5]
    assert np.isnan(embeddings["graph"]).all(axis=1).tolist() == np.isnan(predictions).tolist()
    states = model.states(SMILES)[1]
    assert (states.nodes.shape, states.pairs.shape, states.attention.shape) == ((3, 6, 16), (3, 6, 6, 4), (2, 2, 6, 6))
    np.testing.assert_allclose(states.attention.sum(-1), 1, atol=1e-5)
    nodes, pairs = (x[-1] / np.sqrt((x[-1] ** 2).mean(-1, keepdims=True) + 1e-5) for x in states[:2])
    np.testing.assert_allclose(embeddings["node"][3:9], nodes, atol=1e-4)
    np.testing.assert_allclose(embeddings["graph"][1], nodes.mean(0), atol=1e-4)
    np.testing.assert_allclose(embeddings["pair"][9:45], pairs.reshape(36, 4), atol=1e-4)

    monkeypatch.setattr(file_io, "RECORDS_PER_CHUNK", 2)
    monkeypatch.setattr(prediction_inputs, "_CHUNK_RECORD_COUNT", 4)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), predict_to_files("chunked"), (predictions, embeddings))


def test_early_stopping_ends_run_and_rerun_changes_nothing(
    make_tiny_config, tmp_path, read_metric, read_directory_files
):
    config = make_tiny_config(
        tmp_path,
        "--train.steps=50",
        "--optim.lr=0",
        "--optim.average=0",
        "--train.validate_every=2",
        "--train.patience=3",
    )
    fit(config)
    assert [step for step, _ in read_metric(tmp_path, "val/rmse")] == [2, 4, 6, 8]
    before = read_directory_files(tmp_path)
    fit(config)
    assert read_directory_files(tmp_path) == before
    with pytest.raises(InputError, match="requires a validation split"):
        fit(
            make_tiny_config(
                tmp_path / "new", "--train.patience=1", "--data.split=random", "--data.split_fractions=[1,0,0]"
            )
        )


@pytest.mark.slow
def test_finetuning_preserves_frozen_params_and_resumes_without_source_run(model, tmp_path):
    source = shutil.copytree(model.run_dir, tmp_path / "source")
    graphs = {"train": [("CCO", "a"), ("CCBr", "b"), ("CCN", "c"), ("BrCO", "b")]}
    config = {
        "finetune": {"run": source, "freeze": 1},
        "train": {"steps": 3},
        "mesh": {"data": 1, "pair": 1},
        "run": {"dir": tmp_path / "tuned"},
    }
    with pytest.raises(InputError, match=r"model\.layers is 3, but"):
        fit(config | {"model": {"layers": 3}}, graphs)
    finetuned = fit(config, graphs)
    assert finetuned.predict("CC").shape == (1, 1, 3)
    assert 35 in set(finetuned.schema.nodes.categories["element"]) - set(model.schema.nodes.categories["element"])
    # Bromine is out of vocabulary in the source run, and chlorine occurs only in the source run's data.
    before = model.states("BrCCCl")[0].nodes
    after = finetuned.states("BrCCCl")[0].nodes
    np.testing.assert_allclose(after[:2], before[:2], atol=1e-6)
    assert np.abs(after[2] - before[2]).max() > 1e-3
    shutil.rmtree(source)
    assert fit(config | {"train": {"steps": 4}}, graphs).step == 4


def test_wandb_failure_does_not_abort_run(make_tiny_config, tmp_path, monkeypatch, read_metric):
    class FailingWandbRun:
        def log(self, _):
            raise BrokenPipeError

        finish = log

    monkeypatch.setattr("shardgraph.train.training.tracker._start_wandb", lambda *_: FailingWandbRun())
    fit(make_tiny_config(tmp_path, "--log.wandb=true"))
    assert len(read_metric(tmp_path)) == 6


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.texts = []
        with open(path, encoding="utf-8") as file:  # noqa: PTH123
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_report_compares_runs_is_self_contained_and_escapes_html(ensemble, make_tiny_config, molecules, tmp_path):
    name = "<script>alert(1)</script> $x^$"
    path = tmp_path / "<b>.csv"
    path.write_text(molecules.read_text().replace("has_oxygen", name))
    other_model = fit(make_tiny_config(tmp_path / "other", f"--data.path={path}", f"--data.targets=['{name}']"))
    page = ParsedPage(
        write_report(
            [ensemble.run_dir, other_model.run_dir], tmp_path / "report.html", overrides=SINGLE_DEVICE_OVERRIDES
        )
    )
    assert not page.tags & {"script", "b"}
    assert all(url.startswith("data:") for url in page.urls)
    assert {name, f"{name}: ROC", "y: predicted against true", "Error by graph size"} <= set(page.texts)
    assert page.texts.index("run.seed") < page.texts.index("Shared settings") < page.texts.index("model.layers")

    split = ensemble.members[0].predict_split()
    max_error_index = int(np.abs(split.predictions - split.graphs.labels).argmax())
    assert next(text for text in page.texts if text.startswith("line ")) == split.graphs.format_location(
        max_error_index
    )
    assert f"{split.compute_result(0)['metrics']['mae']:.4g}" in page.texts

    path.unlink()
    assert any("was not scored" in text for text in ParsedPage(write_report(other_model.run_dir)).texts)


def test_spreadsheet_csv_export_gives_same_losses(model, make_tiny_config, molecules, read_metric, tmp_path):
    header, *rows = molecules.read_text().replace(",", ";").replace(".", ",").splitlines()
    lines = ["\ufeffResults of the assay;;", "", header.upper(), *rows[:9], ";;;", *rows[9:], ""]
    (tmp_path / "saved.csv").write_bytes("\r\n".join(lines).encode())
    fit(make_tiny_config(tmp_path / "run", f"--data.path={tmp_path}/saved.csv"))
    assert read_metric(tmp_path / "run") == read_metric(model.run_dir)
