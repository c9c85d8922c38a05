"""A run directory of each released format, with the results that its release computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardgraph.train import fit, load, read_config
from shardgraph.train.persistence.run_directory import FORMAT_VERSION
from shardgraph.train.persistence.storage import open_storage


@pytest.mark.parametrize(
    ("version", "run_dir"), [*((version, "run") for version in range(1, FORMAT_VERSION + 1)), (3, "gs://bucket/run")]
)
def test_released_run_predicts_evaluates_and_resumes(version, run_dir, fake_gcs_server, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "copy"))
    for path in filter(Path.is_file, Path("run").rglob("*")):
        fake_gcs_server.put(path.as_posix(), path.read_bytes())
    expected = json.loads(Path("expected.json").read_text())
    model = load(run_dir, overrides=["--mesh.data=1", "--mesh.pair=1"])
    np.testing.assert_allclose(model.predict(model.config.data.path)[:, 0], expected["predictions"], atol=1e-5)
    assert model.evaluate()["metrics"]["mae"] == pytest.approx(expected["test_mae"], abs=1e-5)

    overrides = [*expected["settings"], f"--run.dir={run_dir}", "--train.steps=4"]
    resumed = fit(read_config(None, overrides))
    rows = [json.loads(line) for line in open_storage(run_dir).read("metrics.jsonl").splitlines()]
    np.testing.assert_allclose([row["loss"] for row in rows if "loss" in row], expected["losses_to_step_4"], atol=1e-5)
    # Retention counts the stored checkpoint, of step 2, among the latest two.
    previous_step = max(row["step"] for row in rows if row["step"] == 2 or (row["step"] == 3 and "val/rmse" in row))
    assert set(resumed.checkpoint_steps) == {previous_step, 4, resumed.step}
