import json
import shutil
import threading

import jax
import numpy as np
import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError
from google.cloud.storage import Client

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.scripts.main import main
from shardgraph.train import fit, load
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.storage import lease, open_storage

RUN_URL = "gs://bucket/runs/a"
OVERRIDES = ["--train.steps=9", "--train.validate_every=3", "--checkpoint.every=3"]


@pytest.fixture(autouse=True)
def _shorten_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.2)


def parse_losses(text):
    return [(row["step"], row["loss"]) for row in map(json.loads, text.splitlines()) if "loss" in row]


@pytest.mark.slow
def test_run_on_gcs_matches_a_local_run(make_tiny_config, molecules, fake_gcs_server, tmp_path, capsys):
    local_model = fit(make_tiny_config(tmp_path / "run", *OVERRIDES))
    fake_gcs_server.put("data/my.csv", molecules.read_bytes())
    config = make_tiny_config(RUN_URL, *OVERRIDES, "--data.path=gs://bucket/data/my.csv")

    # Everything of step 6 is written but its manifest.
    fake_gcs_server.is_upload_forbidden = lambda name: name.endswith("/6/manifest.json")
    with pytest.raises(ConnectionError, match="Step 6 could not be saved"):
        fit(config)
    assert any("/checkpoints/6/" in name for name in fake_gcs_server.objects)
    assert load(RUN_URL, "last").step == 3
    fake_gcs_server.is_upload_forbidden = lambda name: False
    fit(config)
    assert "resuming after step 3" in capsys.readouterr().err

    assert parse_losses(fake_gcs_server.get("runs/a/metrics.jsonl")) == parse_losses(
        (tmp_path / "run/metrics.jsonl").read_bytes()
    )
    model = load(RUN_URL, overrides=["--mesh.cpu_devices=1"])
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(trained.module) for trained in (model, local_model)))
    assert model.evaluate() == local_model.evaluate()
    model.predict_file("gs://bucket/data/my.csv", "gs://bucket/out.csv")
    local_model.predict_file(molecules, tmp_path / "out.csv")
    assert fake_gcs_server.get("out.csv") == (tmp_path / "out.csv").read_bytes()
    with pytest.raises(InputError, match="overwrite the input"):
        model.predict_file("gs://bucket/data/my.csv", "gs://bucket/data/my.csv")

    fake_gcs_server.put("runs/a/checkpoints/9/progress.json", b"{}")
    fit(config)
    assert "quarantined" in capsys.readouterr().err
    assert any("/checkpoints/damaged-9" in name for name in fake_gcs_server.objects)
    assert parse_losses(fake_gcs_server.get("runs/a/metrics.jsonl")) == parse_losses(
        (tmp_path / "run/metrics.jsonl").read_bytes()
    )


def test_prefix_is_read_as_a_directory(molecules, fake_gcs_server, tmp_path):
    for split in ("train", "test"):
        fake_gcs_server.put(f"set/{split}.csv", molecules.read_bytes())
        shutil.copy(molecules, tmp_path / f"{split}.csv")
    fake_gcs_server.put("set/old/train.csv", b"junk")
    remote, local = (load_dataset(DataConfig(path=path, targets=["y"])) for path in ("gs://bucket/set/", tmp_path))
    assert remote.fingerprint == local.fingerprint
    with pytest.raises(InputError, match="gs://bucket/nothing"):
        load_dataset(DataConfig(path="gs://bucket/nothing"))


def test_lease_excludes_others_until_its_holder_dies(fake_gcs_server):
    with (
        open_storage(RUN_URL).locked(),
        pytest.raises(InputError, match="Another process"),
        open_storage(RUN_URL).locked(),
    ):
        pass
    assert not fake_gcs_server.objects
    fake_gcs_server.put("runs/a/.lock", b"a killed run")
    with open_storage(RUN_URL).locked():
        assert fake_gcs_server.get("runs/a/.lock") != b"a killed run"


def test_exactly_one_contender_takes_an_expired_lease(fake_gcs_server):
    fake_gcs_server.put("runs/a/.lock", b"a killed run")
    outcomes, barrier = [], threading.Barrier(4)

    def try_lock():
        try:
            with open_storage(RUN_URL).locked():
                outcomes.append("held")
                barrier.wait(30)
        except InputError:
            outcomes.append("rejected")
            barrier.wait(30)

    threads = [threading.Thread(target=try_lock) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(outcomes) == ["held", "rejected", "rejected", "rejected"]


def test_replaced_lease_holder_cannot_write(fake_gcs_server):
    storage = open_storage(RUN_URL)
    with storage.locked():
        fake_gcs_server.put("runs/a/.lock", b"another holder")
        with pytest.raises(InputError, match="Another process"):
            storage.write("config.yaml", b"")
    assert list(fake_gcs_server.objects) == ["runs/a/.lock"]


def test_download_rejects_object_name_outside_its_directory(fake_gcs_server):
    fake_gcs_server.put("runs/a/checkpoints/1/../../escaped", b"")
    with (
        pytest.raises(InputError, match="cannot be a file's name"),
        open_storage(RUN_URL).fetch_directory("checkpoints/1"),
    ):
        pass


def test_checkpoint_with_objects_over_8_mib_round_trips(fake_gcs_server, replicate):
    trees = {"weights": {"kernel": np.random.default_rng(0).random((2048, 2048), np.float32)}}
    storage = open_storage(RUN_URL)
    with CheckpointWriter(storage, TrainingProgress()) as writer:
        writer.save(TrainingProgress(step=1), replicate(trees))
    assert max(len(data) for data, _ in fake_gcs_server.objects.values()) > 8 * 2**20
    # Google's client, which moves the directory, uploads an object of that size by another protocol than Orbax.
    storage.move_directory("checkpoints/1", "checkpoints/2")
    assert fake_gcs_server.resumable_upload_count
    np.testing.assert_equal(CheckpointReader(storage).restore(2, trees), trees)


def test_failed_array_upload_is_retryable_and_deletes_nothing(fake_gcs_server, replicate):
    storage, trees = open_storage(RUN_URL), replicate({"weights": {"kernel": np.ones(3, np.float32)}})
    with (
        pytest.raises(ConnectionError, match="Step 2 could not be saved"),
        CheckpointWriter(storage, TrainingProgress(), keep=1) as writer,
    ):
        writer.save(TrainingProgress(step=1), trees)
        fake_gcs_server.is_upload_forbidden = lambda name: "/2/weights/" in name and "/d/" in name
        writer.save(TrainingProgress(step=2), trees)
    assert CheckpointReader(storage).steps == [1]
    fake_gcs_server.is_upload_forbidden = lambda name: False
    with CheckpointWriter(storage, TrainingProgress(step=1), keep=1) as writer:
        writer.save(TrainingProgress(step=2), trees)
    assert {name.split("/")[3] for name in fake_gcs_server.objects if not name.endswith("checkpoints/")} == {"2"}


class FailingCredentials(Credentials):
    def __init__(self, errors):
        super().__init__()
        self.errors = errors

    def refresh(self, request):
        if self.errors:
            raise self.errors.pop()
        self.token = "token"


@pytest.mark.parametrize(
    ("errors", "status"),
    [
        ([RefreshError(TransportError("metadata server timed out"))] * 2, None),
        ([RefreshError("internal_failure", retryable=True), TransportError("connection reset")], None),
        ([RefreshError(TransportError("metadata server timed out"))] * 100, 42),
        ([RefreshError("invalid_grant")] * 100, 2),
    ],
)
def test_only_transient_credential_failures_are_retried(fake_gcs_server, monkeypatch, errors, status):
    client = Client(project="project", credentials=FailingCredentials(list(errors)))
    monkeypatch.setattr("shardgraph.common.gcs._get_client", lambda: client)
    monkeypatch.setattr("shardgraph.common.gcs._REFRESH_RETRY_SECONDS", (0, 0, 0))
    if status:
        assert main(["evaluate", RUN_URL]) == status
    else:
        open_storage(RUN_URL).write("file", b"content")
        assert fake_gcs_server.get("runs/a/file") == b"content"
