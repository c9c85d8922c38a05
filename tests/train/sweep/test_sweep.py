"""Sweeps that train tiny models."""

import csv
import json
from dataclasses import asdict

import jax
import numpy as np
import pytest
import yaml
from commands import run_cli

from shardgraph.common.errors import InputError
from shardgraph.graphs import load_dataset
from shardgraph.train import Callback, fit, load, run_sweep, write_report
from shardgraph.train.persistence.run_directory import RunDirectory

pytestmark = pytest.mark.slow
GRID = {"optim.lr": {"values": [0.003, 0.03, 0.3]}, "model.dropout": {"values": [0.0, 0.2]}}


@pytest.fixture(scope="module")
def make_sweep(make_tiny_config):
    def create_sections(run_dir, parameters, *overrides, **options):
        config = make_tiny_config(run_dir, "--model.layers=1", "--train.validate_every=2", *overrides)
        return json.loads(json.dumps(asdict(config))) | {"sweep": {"parameters": parameters, **options}}

    return create_sections


class CompilationCounter(Callback):
    """Counts the functions that were lowered before each run ended, whether or not they were in the disk cache."""

    def __init__(self):
        self.count, self.counts = 0, []

    def record_event(self, event, *_, **__):
        self.count += event == "/jax/core/compile/jaxpr_to_mlir_module_duration"

    def after_training(self, state):
        self.counts.append(self.count)


@pytest.fixture(scope="module")
def grid_sweep(make_sweep, tmp_path_factory):
    counter, loaded_configs = CompilationCounter(), []

    def load_and_record(config, *arguments, **options):
        loaded_configs.append(config)
        return load_dataset(config, *arguments, **options)

    jax.monitoring.register_event_duration_secs_listener(counter.record_event)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("shardgraph.train.training.run_cache.load_dataset", load_and_record)
        result = run_sweep(make_sweep(tmp_path_factory.mktemp("sweep"), GRID), callbacks=[counter])
    jax.monitoring.unregister_event_duration_listener(counter.record_event)
    return result, counter.counts, len(loaded_configs)


def read_table(run_dir):
    return list(csv.DictReader(RunDirectory(run_dir).storage.read("trials.csv").decode().splitlines()))


def test_trials_compile_and_read_the_data_once(grid_sweep):
    _, compilation_counts, load_count = grid_sweep
    assert compilation_counts[0] >= 3
    assert (compilation_counts, load_count) == ([compilation_counts[0]] * 6, 1)


def test_trial_equals_a_separate_run(grid_sweep, make_sweep, read_metric, tmp_path):
    result = grid_sweep[0]
    fit(make_sweep(tmp_path, GRID, "--optim.lr=0.03", "--model.dropout=0.2"))
    assert read_metric(result.run_dir / "trial-003") == read_metric(tmp_path)
    assert len({trial.score for trial in result.trials}) == 6


def test_best_trial_is_loaded_and_reported(grid_sweep, read_metric, tmp_path):
    run_dir = grid_sweep[0].run_dir
    scores = {path.name: min(dict(read_metric(path, "val/rmse")).values()) for path in run_dir.glob("trial-*")}
    assert {row["trial"]: float(row["score"]) for row in read_table(run_dir)} == scores
    best_name = min(scores, key=scores.get)
    assert load(run_dir).run_dir == run_dir / best_name
    write_report(run_dir, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"The best trial is {best_name}" in page
    assert 'class="importances"' in page
    assert all(name in page for name in scores)


def test_other_sweep_or_run_is_rejected(grid_sweep, make_sweep, read_directory_files):
    run_dir = grid_sweep[0].run_dir
    files = read_directory_files(run_dir)
    with pytest.raises(InputError, match=r"not comparable: train\.steps was 6 and is now 8"):
        run_sweep(make_sweep(run_dir, GRID, "--train.steps=8"))
    with pytest.raises(InputError, match=r"sweep\.json"):
        fit(make_sweep(run_dir, GRID))
    with pytest.raises(InputError, match="not a sweep"):
        run_sweep(make_sweep(run_dir / "trial-000", GRID))
    with pytest.raises(InputError, match="validation split, and the data has none"):
        run_sweep(make_sweep(run_dir, GRID, "--data.split=random", "--data.split_fractions=[1,0,0]"))
    assert read_directory_files(run_dir) == files


def test_sweep_on_gcs_survives_failures_and_an_interruption(grid_sweep, make_sweep, fake_gcs_server):
    class Interrupter(Callback):
        def after_step(self, step, state):
            if step == 5:
                raise KeyboardInterrupt

    class StartRecorder(Callback):
        def before_training(self, state):
            start_steps.append(state.progress.step)

    start_steps = []
    run_dir = "gs://bucket/sweep"
    parameters = {"optim.lr": {"values": [-1, 0.03, 1e30]}}
    config = make_sweep(run_dir, parameters, "--model.dropout=0.2", "--checkpoint.every=4", "--log.tensorboard=true")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(config, callbacks=[Interrupter()])
    assert [row["state"] for row in read_table(run_dir)] == ["failed", "running"]
    result = run_sweep(config, callbacks=[StartRecorder()])
    assert start_steps == [4, 0]
    assert [trial.state for trial in result.trials] == ["failed", "complete", "failed"]
    assert result.best_trial.score == grid_sweep[0].trials[3].score
    assert "optim.lr" in result.trials[0].error
    assert "not finite" in result.trials[2].error


def test_sweep_over_seeds_prunes_and_extends(make_sweep, read_metric, tmp_path):
    parameters = {"optim.lr": {"values": [0.03, 1e-6]}}
    config = make_sweep(tmp_path, parameters, "--run.seeds=2", "--optim.average=0", pruning=True, startup_trials=1)
    first_trial = run_sweep(config, overrides=["--sweep.trials=1"]).trials[0]
    scores = [min(dict(read_metric(tmp_path / f"trial-000/seed-{seed}", "val/rmse")).values()) for seed in (0, 1)]
    np.testing.assert_allclose([first_trial.score, first_trial.score_std], [np.mean(scores), np.std(scores, ddof=1)])
    result = run_sweep(config)
    assert [trial.state for trial in result.trials] == ["complete", "pruned"]
    assert result.trials[0].seconds == first_trial.seconds
    assert len(read_metric(tmp_path / "trial-001/seed-0")) < 6
    assert not (tmp_path / "trial-001/seed-1").exists()


def test_launched_sweep_matches_one_process(grid_sweep, make_sweep, tmp_path):
    parameters = {"optim.lr": {"values": [1e30, 0.03]}}
    config = make_sweep(tmp_path / "sweep", parameters, "--model.dropout=0.2", "--mesh.data=2")
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config))
    output = run_cli("launch", "local", "--processes=2", "--", "sweep", "sweep.yaml", cwd=tmp_path)
    assert f"Best: {tmp_path}/sweep/trial-001" in output.stdout
    rows = read_table(tmp_path / "sweep")
    assert [row["state"] for row in rows] == ["failed", "complete"]
    np.testing.assert_allclose(float(rows[1]["score"]), grid_sweep[0].trials[3].score, rtol=1e-3)
