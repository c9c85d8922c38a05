"""What a run writes and prints besides metrics.jsonl: deferred checkpoints, TensorBoard events and time estimates."""

import re
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardgraph.train import Callback
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.metrics_log import read_rows
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.training.run import fit_run
from shardgraph.train.training.run_cache import RunCache
from shardgraph.train.training.time_estimate import format_duration


@pytest.fixture(scope="module")
def train(make_tiny_config):
    cache = RunCache()

    def train_run(run_dir, *overrides, callbacks=()):
        config = make_tiny_config(run_dir, "--model.layers=1", "--train.validate_every=1", *overrides)
        return fit_run(config, None, (), callbacks, cache)

    return train_run


class Interrupter(Callback):
    def after_step(self, step, state):
        if step == 5:
            raise KeyboardInterrupt


@pytest.mark.slow
def test_short_run_writes_only_the_retained_checkpoints(train, tmp_path, monkeypatch):
    overrides = ["--train.steps=8", "--optim.lr=0.3", "--optim.average=0"]
    expected = train(tmp_path / "immediate", *overrides, "--checkpoint.every=1")
    saved_steps, save = [], CheckpointWriter.save

    def save_and_record(writer, progress, *arguments):
        saved_steps.append(progress.step)
        save(writer, progress, *arguments)

    monkeypatch.setattr(CheckpointWriter, "save", save_and_record)
    actual = train(tmp_path / "deferred", *overrides)
    assert expected.step < 7
    assert saved_steps == actual.checkpoint_steps == expected.checkpoint_steps
    assert actual.predict(["CCO"]) == expected.predict(["CCO"])

    saved_steps.clear()
    monkeypatch.setattr("shardgraph.train.training.checkpointing._DEFERRAL_SECONDS", -1)
    train(tmp_path / "long", "--train.steps=4")
    assert saved_steps == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("is_on_gcs", [False, True])
def test_tensorboard_reads_each_step_once_after_a_resume(train, tmp_path, fake_gcs_server, is_on_gcs):
    run_dir = "gs://bucket/runs/events" if is_on_gcs else tmp_path
    overrides = ["--log.tensorboard=true", "--checkpoint.every=3", "--train.validate_every=3"]
    with pytest.raises(KeyboardInterrupt):
        train(run_dir, *overrides, callbacks=[Interrupter()])
    train(run_dir, *overrides)
    rows = read_rows(RunDirectory(run_dir).storage)
    parent, _, name = str(run_dir).rpartition("/")
    with RunDirectory(parent).storage.fetch_directory(name) as directory:
        accumulator = EventAccumulator(str(directory), purge_orphaned_data=False).Reload()
    for tag, steps in {"loss": [1, 2, 3, 4, 5, 6], "val/rmse": [3, 6]}.items():
        events = accumulator.Scalars(tag)
        assert [event.step for event in events] == steps
        np.testing.assert_allclose([event.value for event in events], [row[tag] for row in rows if tag in row], 1e-6)


@pytest.mark.slow
def test_time_is_estimated_and_then_measured(train, tmp_path, capsys):
    class Delay(Callback):
        def before_step(self, step):
            time.sleep(0.3)

    train(tmp_path, "--train.steps=10", callbacks=[Delay()])
    estimated, measured = re.findall(r"time: about ([\d.]+) (\w+) for 10 steps, (\w+)", capsys.readouterr().err)
    assert (estimated[2], measured[1:]) == ("estimated", ("s", "measured"))
    assert 3 <= float(measured[0]) < 30


@pytest.mark.slow
def test_time_is_not_measured_while_validation_compiles(train, tmp_path, capsys, monkeypatch):
    class SlowStart(Callback):
        step = 0

        def before_step(self, step):
            time.sleep(2 if 3 <= step <= 4 else 0)

        def after_step(self, step, state):
            self.step = step

    callback = SlowStart()
    monkeypatch.setattr(
        "shardgraph.parallel.compilation.ExecutableCache.is_compiling", property(lambda _: callback.step < 4)
    )
    train(tmp_path, "--train.steps=20", callbacks=[callback])
    assert re.search(r"measured at [\d.,]+ (\w+) per step", capsys.readouterr().err)[1] == "ms"


def test_durations_use_a_readable_unit():
    assert list(map(format_duration, [0.042, 95, 150, 9000, 1e6])) == ["42 ms", "95 s", "2.5 min", "2.5 h", "12 days"]
