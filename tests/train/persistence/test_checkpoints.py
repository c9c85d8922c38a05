import json
import shutil

import numpy as np
import pytest

from shardgraph.train.persistence import checkpoint_writer, orbax_io
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.persistence.storage import open_storage

TREES = {"weights": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3), "count": np.int32(7)}}


@pytest.fixture
def save_checkpoints(replicate):
    def save(directory, scores, keep="all", sign=1):
        """Saves each step of `scores` in `directory`. A lower score is better if `sign` is 1."""
        storage = open_storage(directory)
        checkpoints = CheckpointReader(storage)
        progress = checkpoints.find_latest_checkpoint(quarantine=True)
        with CheckpointWriter(storage, progress, keep) as writer, storage.open_log("metrics.jsonl") as log_file:
            for progress.step, score in scores.items():
                if score is not None and (progress.best_score is None or sign * score <= sign * progress.best_score):
                    progress.best_step, progress.best_score = progress.step, score
                row = {"step": progress.step, "val/metric": score, "best/metric": progress.best_score}
                log_file.append(json.dumps(row) + "\n")
                writer.save(progress, replicate(TREES), score)
        return checkpoints

    return save


def test_arrays_round_trip_with_their_dtypes(save_checkpoints, tmp_path):
    actual = save_checkpoints(tmp_path, {1: None}).restore(1, TREES)
    for name, expected in TREES["weights"].items():
        np.testing.assert_array_equal(actual["weights"][name], np.asarray(expected), strict=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_retention_keeps_the_latest_and_the_best_across_attempts(save_checkpoints, tmp_path, caplog, sign):
    first_scores = {1: 5 * sign, 2: 0.0, 3: None, 4: 2 * sign}
    assert save_checkpoints(tmp_path, first_scores, keep=1, sign=sign).steps == [2, 4]
    (tmp_path / "metrics.jsonl").unlink()
    assert save_checkpoints(tmp_path, {5: 3 * sign}, keep=1, sign=sign).steps == [2, 5]
    checkpoints = save_checkpoints(tmp_path, {6: 0.0, 7: sign}, keep=1, sign=sign)
    assert checkpoints.resolve_step("best") == 6  # A tie goes to the later step.
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["6", "7"]
    assert not caplog.records  # Users would see Orbax's warnings.


def test_checkpoint_that_reads_back_differently_replaces_none(
    save_checkpoints, tmp_path, monkeypatch, read_directory_files, caplog
):
    save_checkpoints(tmp_path, {1: None, 2: None})
    expected = read_directory_files(tmp_path / "checkpoints")
    read_arrays = orbax_io.read_arrays
    monkeypatch.setattr(orbax_io, "read_arrays", lambda path: read_arrays(path) | {"count": np.int32(0)})
    with pytest.raises(OSError, match=r"Step 3 could not be saved.*weights/count"):
        save_checkpoints(tmp_path, {3: None}, keep=1)
    assert read_directory_files(tmp_path / "checkpoints") == expected
    assert "Traceback" not in caplog.text


def test_committed_checkpoint_without_arrays_is_quarantined(save_checkpoints, tmp_path, capsys):
    """A format 3 writer that was not JAX's process 0 produced these."""
    checkpoints = save_checkpoints(tmp_path, {1: None, 2: None})
    directory = tmp_path / "checkpoints/2"
    for path in [directory / "manifest.json", *directory.glob("weights/**/d/*")]:
        path.unlink()
    (directory / "manifest.json").write_text(json.dumps(checkpoint_writer.compute_checksums(directory)))
    assert checkpoints.find_latest_checkpoint(quarantine=True).step == 1
    assert "written without its arrays" in capsys.readouterr().err


@pytest.mark.parametrize("sign", [1, -1])
def test_corrupt_best_checkpoint_is_replaced_by_the_best_remaining(save_checkpoints, tmp_path, capsys, sign):
    checkpoints = save_checkpoints(tmp_path, {1: 3 * sign, 2: sign, 3: 2 * sign, 4: 4 * sign}, sign=sign)
    shutil.rmtree(tmp_path / "checkpoints/2/weights/d")

    assert checkpoints.resolve_step("best") == 3
    assert checkpoints.steps == [1, 2, 3, 4]
    assert checkpoints.find_latest_checkpoint(quarantine=True) == TrainingProgress(
        step=4, best_step=3, best_score=2 * sign
    )
    assert "Step 3 is the best that remains" in capsys.readouterr().err
    assert checkpoints.steps == [1, 3, 4]
    assert list(tmp_path.glob("checkpoints/damaged-2-*"))
    assert checkpoints.resolve_step("best") == 3
    (tmp_path / "metrics.jsonl").unlink()
    assert checkpoints.resolve_step("best") == 4


def test_experiment_keeps_its_trained_members(tmp_path):
    experiment = RunDirectory(tmp_path)
    experiment.record_members(["seed-0", "seed-1"])
    (tmp_path / "seed-0").mkdir()
    for name in ("run.json", "config.yaml"):
        (tmp_path / "seed-0" / name).touch()
    experiment.record_members(["seed-7"])
    assert experiment.list_members() == ["seed-0", "seed-7"]
