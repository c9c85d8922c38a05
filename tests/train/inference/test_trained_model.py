import csv

import numpy as np
import pytest
from sklearn import metrics

from shardgraph.graphs import InputError
from shardgraph.train import fit, load

TWO_DEVICE_OVERRIDES = ["--mesh.data=2", "--mesh.pair=1", "--train.microbatch_size=2"]


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def model(make_tiny_config, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    overrides = ["--data.targets=[y,constant]", "--train.steps=120", "--optim.lr=0.02", "--optim.average=0.9"]
    fit(make_tiny_config(run_directory, *overrides, "--train.validate_every=40"))
    return load(run_directory, overrides=TWO_DEVICE_OVERRIDES)


def test_predictions_are_in_original_units(model):
    result = model.evaluate()
    assert result["metrics"]["mae"] < result["baseline"]["mae"] / 2
    np.testing.assert_allclose(model.predict("CCCO"), [[1005.5, 7.5]], atol=0.7)


def test_logged_and_evaluated_rmse_match_scikit_learn(model, molecules, read_metric, tmp_path):
    model.predict_file(molecules, tmp_path / "out.csv")
    rows = [row for row in read_csv_rows(tmp_path / "out.csv") if row["split"] == "val"]
    labels = [[float(row["y"]), float(row["constant"])] for row in rows]
    predictions = [[float(row["pred_y"]), float(row["pred_constant"])] for row in rows]
    expected = pytest.approx(metrics.root_mean_squared_error(labels, predictions), abs=1e-4)
    assert model.evaluate("validation")["metrics"]["rmse"] == expected
    assert dict(read_metric(model.run_dir, "val/blend/rmse"))[model.step] == expected


@pytest.mark.parametrize("row_count", [1, 3, 5])
def test_each_row_is_predicted_once_and_in_order(model, row_count):
    smiles = ["CCO", "CCCCCC", "C", "CCCCO", "CC"][:row_count]
    np.testing.assert_allclose(model.predict(smiles), [model.predict(molecule)[0] for molecule in smiles], atol=1e-4)


def test_invalid_record_raises_in_predict_and_gives_error_row_in_predict_file(model, tmp_path):
    with pytest.raises(InputError, match="Input 1"):
        model.predict(["CC", "invalid"])
    for lines in (["CC", "invalid"], ["invalid"]):
        (tmp_path / "in.csv").write_text("\n".join(["smiles", *lines]))
        model.predict_file(tmp_path / "in.csv", tmp_path / "out.csv")
        actual = [(bool(row["pred_y"]), bool(row["error"])) for row in read_csv_rows(tmp_path / "out.csv")]
        assert actual == [(line == "CC", line == "invalid") for line in lines]


def test_new_data_without_splits_is_evaluated_as_one_split(model, tmp_path):
    (tmp_path / "new.csv").write_text("smiles,y,constant\nCC,1002.5,7.5\ninvalid,1,1\nCCO,1004.5,\n")
    result = model.evaluate(data=tmp_path / "new.csv")
    assert (result["split"], result["count"], result["skipped"]) == ("all", 2, 1)


def test_copy_of_training_data_keeps_its_random_split(make_tiny_config, molecules, tmp_path):
    table = "\n".join(line.rpartition(",")[0] for line in molecules.read_text().splitlines())
    for name in ("data.csv", "copy.csv"):
        (tmp_path / name).write_text(table)
    trained = fit(make_tiny_config(tmp_path / "run", f"--data.path={tmp_path / 'data.csv'}", "--data.targets=[kind]"))
    assert trained.evaluate(data=tmp_path / "copy.csv") == trained.evaluate()
    np.testing.assert_allclose(trained.predict(["CC", "CCO"]).sum(axis=2), [[1], [1]])


def test_load_and_evaluate_report_invalid_arguments(model, tmp_path):
    with pytest.raises(InputError, match="no step 7"):
        load(model.run_dir, step=7)
    with pytest.raises(InputError, match="no split 'tset'"):
        model.evaluate("tset")
    with pytest.raises(InputError, match=r"model\.layers belongs to the trained run"):
        load(model.run_dir, overrides=["--model.layers=1"])
    with pytest.raises(InputError, match="not a run"):
        load(tmp_path)
