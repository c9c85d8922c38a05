"""The fingerprint blend, intervals and contributions of trained runs."""

import base64
import csv
import json
import re
import shutil

import numpy as np
import pytest
from scipy.special import logit

from shardgraph.graphs import InputError, read_inputs
from shardgraph.graphs.batching import pad_graphs
from shardgraph.train import fit, load
from shardgraph.train.report import write_report

SMILES = ["CCO", "c1cc[nH]c1CCCl", "[NH4+]", "CCCCCCCC(=O)O"]
ATOM_COUNTS = [3, 8, 1, 10]


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def sum_by_molecule(values):
    return np.array([part.sum() for part in np.split(values, np.cumsum(ATOM_COUNTS)[:-1])])


@pytest.fixture(scope="module")
def model(make_tiny_config, tmp_path_factory):
    return fit(make_tiny_config(tmp_path_factory.mktemp("blend") / "run"))


def test_prediction_is_the_validated_blend(model, read_metric):
    weight = dict(read_metric(model.run_dir, "val/fingerprint_weight"))[model.step]
    assert 0.5 < weight < 1  # Six steps teach the network little.
    result = load(model.run_dir).evaluate("val")
    assert result["metrics"]["rmse"] == pytest.approx(dict(read_metric(model.run_dir, "val/blend/rmse"))[model.step])
    assert result["fingerprint_baseline"]["rmse"] < result["baseline"]["rmse"] / 2

    graphs = read_inputs(SMILES, model.schema).graphs
    network = model.task.decode_outputs(np.asarray(model.module(pad_graphs(graphs, range(len(SMILES)))), float))
    expected = (1 - weight) * network + weight * model._fingerprint_model.compute_scores(graphs)
    np.testing.assert_allclose(model.predict(SMILES), expected, atol=1e-4, rtol=0)


def test_blend_does_not_change_the_scores_that_select_the_step(model, make_tiny_config, read_metric, tmp_path):
    fit(make_tiny_config(tmp_path, "--train.fingerprints=none"))
    for key in ("val/rmse", "best/rmse"):
        assert read_metric(model.run_dir, key) == read_metric(tmp_path, key) != []


def test_fingerprints_are_fitted_to_a_validation_split_from_train(model, make_tiny_config, molecules, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text(molecules.read_text().replace(",val", ",train"))
    unsplit_model = fit(make_tiny_config(tmp_path / "run", f"--data.path={table}"))
    for run, fitted_count in ((model, 30), (unsplit_model, 39)):
        assert len(run._fingerprint_model.coefficients) == fitted_count
        assert len(run._fingerprint_model.training_coefficients) == run.evaluate("train")["count"]


def test_intervals_need_only_the_run_directory(model, molecules, tmp_path):
    labels = [(row["smiles"], float(row["y"])) for row in read_table(molecules) if row["split"] == "val"]
    errors = sorted(abs(model.predict([smiles for smiles, _ in labels])[:, 0] - [label for _, label in labels]))
    run_dir = shutil.copytree(model.run_dir, tmp_path / "run")
    config_file = run_dir / "config.yaml"
    config_file.write_text(config_file.read_text().replace(str(molecules), "missing.csv"))
    lower, upper = load(run_dir).predict_interval(SMILES, 0.8)
    np.testing.assert_allclose(upper - lower, 2 * errors[7], atol=1e-4)  # The rank is 0.8 × (9 + 1).
    np.testing.assert_allclose((upper + lower) / 2, model.predict(SMILES))
    with pytest.raises(InputError, match="at least 99 validation labels"):
        model.predict_interval(SMILES, 0.99)
    with pytest.raises(InputError, match="between 0 and 1"):
        model.predict_interval(SMILES, 90)

    (run_dir / "fingerprints.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="is missing or corrupt"):
        load(run_dir).predict(SMILES)


def test_file_has_one_split_with_intervals_and_contributions(model, molecules, tmp_path):
    output, contributions = tmp_path / "out.csv", tmp_path / "atoms.csv"
    errors = model.predict_file(molecules, output, interval=0.8, contributions=contributions, split="Testing")
    rows = read_table(output)
    assert [row["id"] for row in rows] == [row["id"] for row in read_table(molecules) if row["split"] == "test"]
    assert errors == [None] * len(rows)
    coverage = np.mean([float(row["lower_y"]) <= float(row["y"]) <= float(row["upper_y"]) for row in rows])
    assert model.evaluate("test", interval=0.8)["calibration"]["metrics"]["coverage"] == coverage

    atoms = read_table(contributions)
    sums = [sum(float(atom["contribution_y"]) for atom in atoms if atom["id"] == row["id"]) for row in rows]
    assert np.ptp(np.subtract([float(row["pred_y"]) for row in rows], sums)) < 1e-3 < np.ptp(sums)
    with pytest.raises(InputError, match="is in the split 'tset'"):
        model.predict_file(molecules, output, split="tset")
    assert read_table(output) == rows


def test_report_draws_the_worst_molecules(model, tmp_path):
    write_report(model.run_dir, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "fingerprints alone" in page
    assert "Coverage of intervals" in page
    images = re.findall(r'contributions to y</figcaption><img src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(images) == 6
    assert all("<ellipse" in base64.b64decode(image).decode() for image in images)


@pytest.mark.slow
def test_ensemble_of_classifiers(make_tiny_config, molecules, tmp_path, read_metric):
    ensemble = fit(make_tiny_config(tmp_path / "run", "--data.targets=[has_oxygen]", "--run.seeds=2"))
    member = ensemble.members[0]
    assert member.calibrations[0].temperature != 1
    logged_loss = dict(read_metric(member.run_dir, "val/blend/log_loss"))[member.step]
    assert member.evaluate("val")["metrics"]["log_loss"] == pytest.approx(logged_loss)
    sums = sum_by_molecule(member.compute_contributions(SMILES)["has_oxygen"])
    assert np.ptp(logit(member.predict(SMILES)[:, 0]) - sums) < 1e-3 < np.ptp(sums)

    ensemble.predict_file(molecules, tmp_path / "out.csv", interval=0.8, split="test")
    coverage = np.mean(
        [row["has_oxygen"] in row["set_has_oxygen"].split("|") for row in read_table(tmp_path / "out.csv")]
    )
    result = ensemble.evaluate(interval=0.8)
    assert result["ensemble"]["calibration"]["metrics"]["coverage"] == coverage
    assert json.loads(json.dumps(result))["fingerprint_baseline"] == member.evaluate()["fingerprint_baseline"]


@pytest.mark.slow
def test_contributions_of_the_network_to_mixed_targets(make_tiny_config, tmp_path):
    model = fit(make_tiny_config(tmp_path / "run", "--data.targets=[y,kind]"))
    assert model.config.train.fingerprints is None
    predictions, contributions = model.predict(SMILES), model.compute_contributions(SMILES)
    sums = sum_by_molecule(contributions["y"])
    assert np.ptp(predictions["y"] - sums) < 1e-4 < np.ptp(sums)
    sums = sum_by_molecule(contributions["kind_alkane"] - contributions["kind_ring"])
    assert np.ptp(np.log(predictions["kind"][:, 0] / predictions["kind"][:, 2]) - sums) < 1e-4 < np.ptp(sums)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "blend"),
        (["--model.pair_update=none"], "baseline"),
        (["--data.features=[has_oxygen]"], "baseline"),
        (["--data.split=random", "--data.split_fractions=[1,0,0]"], "baseline"),
        (["--train.fingerprints=none"], "none"),
    ],
)
def test_default_use_of_fingerprints(make_tiny_config, tmp_path, overrides, expected):
    from shardgraph.train.training.setup import TrainingSetup

    assert TrainingSetup.from_config(make_tiny_config(tmp_path, *overrides)).config.train.fingerprints == expected


def test_unsupported_options_are_rejected(make_tiny_config, tmp_path):
    with pytest.raises(InputError, match="is blend, but the graphs are not molecules"):
        fit(
            make_tiny_config(
                tmp_path, "--data.path=example:triangles-8", "--data.targets=[]", "--train.fingerprints=blend"
            )
        )
    with pytest.raises(InputError, match="no target has classes"):
        fit(make_tiny_config(tmp_path, "--train.scale_temperature=true"))
