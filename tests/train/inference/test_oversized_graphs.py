import csv

import numpy as np
import pytest

from shardgraph.graphs import InputError
from shardgraph.train import fit, load

pytestmark = pytest.mark.slow


def test_oversized_graphs_get_errors_and_other_rows_are_predicted(make_tiny_config, tmp_path):
    overrides = ["--data.folds=2", "--data.split=random"]  # The members then have different schemas.
    fit(make_tiny_config(tmp_path / "run", "--train.steps=1", "--model.layers=1", *overrides))
    model = load(tmp_path / "run", overrides=["--mesh.data=1", "--mesh.pair=1", "--mesh.memory_gib=0.5"])
    smiles = ["invalid", "C" * 3000, "CCO", "C" * 3500, "CCCN"]
    (tmp_path / "in.csv").write_text("\n".join(["smiles", *smiles]))
    model.predict_file(tmp_path / "in.csv", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [bool(row["error"]) for row in rows] == [True, True, False, True, False]
    assert "3,000 nodes" in rows[1]["error"]
    actual = [float(row["pred_y"]) for row in rows if row["pred_y"]]
    np.testing.assert_allclose(actual, model.predict(["CCO", "CCCN"])[:, 0], atol=1e-3)

    with pytest.raises(InputError, match="3,000 nodes"):
        model.predict(smiles[1:3])
    (tmp_path / "in.csv").write_text(f"smiles\n{smiles[1]}\n")
    with pytest.raises(InputError, match="3,000 nodes"):
        model.predict_file(tmp_path / "in.csv", tmp_path / "out.csv")
