import json
import shutil
import signal
from dataclasses import replace

import jax
import networkx as nx
import numpy as np
import pytest
from filelock import FileLock

from shardgraph.graphs import InputError
from shardgraph.scripts.main import main
from shardgraph.train import fit, load, read_config
from shardgraph.train.training.trainer import Trainer

OVERRIDES = ["--train.steps=12", "--train.validate_every=6", "--checkpoint.every=5"]


@pytest.fixture(scope="module")
def uninterrupted_run(make_tiny_config, tmp_path_factory):
    return fit(make_tiny_config(tmp_path_factory.mktemp("run"), *OVERRIDES))


@pytest.fixture
def run_directory_copy(uninterrupted_run, tmp_path):
    return shutil.copytree(uninterrupted_run.run_dir, tmp_path / "copy")


def test_nothing_is_compiled_after_the_first_epoch(make_tiny_config, tmp_path, monkeypatch, caplog):
    run_step, counts = Trainer.run_step, []

    def count_and_run_step(self, *arguments):
        counts.append(caplog.text.count("Compiling jit"))
        return run_step(self, *arguments)

    monkeypatch.setattr(Trainer, "run_step", count_and_run_step)
    with jax.log_compiles():
        fit(make_tiny_config(tmp_path, "--train.steps=12"))  # Three epochs, each with a validation and a save.
    assert counts[4] == counts[-1] > 0


def load_last_params(run_dir):
    return jax.device_get(jax.tree.leaves(load(run_dir, "last").module))


def interrupt_at_step(monkeypatch, interrupted_step):
    run_step = Trainer.run_step

    def run_step_or_interrupt(self, step, *arguments):
        if step == interrupted_step:
            raise KeyboardInterrupt
        return run_step(self, step, *arguments)

    monkeypatch.setattr(Trainer, "run_step", run_step_or_interrupt)


def test_run_directory_holds_the_log_and_the_resolved_config(uninterrupted_run):
    rows = [json.loads(line) for line in (uninterrupted_run.run_dir / "metrics.jsonl").read_text().splitlines()]
    training = [row for row in rows if "loss" in row]
    assert [row["step"] for row in training] == list(range(1, 13))
    assert all(row["graphs_per_second"] > 0 and row["time"] > 1e9 for row in training)
    assert 0 < sum(row["data_wait_seconds"] for row in training) < 60
    assert all(row["host_memory_bytes"] > 1e8 for row in training)
    config = read_config(uninterrupted_run.run_dir / "config.yaml")
    assert config == uninterrupted_run.config
    assert (config.data.task, config.data.split, config.train.metric) == ("regression", "given", "rmse")


@pytest.mark.parametrize("log_interval", [1, 4])
def test_resume_matches_the_uninterrupted_run_exactly(
    make_tiny_config, read_metric, uninterrupted_run, tmp_path, monkeypatch, log_interval
):
    config = make_tiny_config(tmp_path, *OVERRIDES, f"--log.every={log_interval}")
    with monkeypatch.context() as patch:
        interrupt_at_step(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            fit(config)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    fit(config)
    means = np.array(read_metric(uninterrupted_run.run_dir))[:, 1].reshape(-1, log_interval).mean(axis=1)
    np.testing.assert_allclose(
        read_metric(tmp_path), list(zip(range(log_interval, 13, log_interval), means, strict=True)), rtol=1e-12
    )
    assert read_metric(tmp_path, "val/rmse") == read_metric(uninterrupted_run.run_dir, "val/rmse")
    jax.tree.map(np.testing.assert_array_equal, load_last_params(tmp_path), load_last_params(uninterrupted_run.run_dir))


@pytest.mark.parametrize(
    ("number", "exception_type"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_signal_saves_the_current_step(
    make_tiny_config, read_metric, uninterrupted_run, tmp_path, monkeypatch, number, exception_type
):
    config, run_step = make_tiny_config(tmp_path, *OVERRIDES), Trainer.run_step

    def signal_and_run_step(self, step, *arguments):
        if step == 7:
            signal.raise_signal(number)
        return run_step(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(exception_type) as raised:
        patch.setattr(Trainer, "run_step", signal_and_run_step)
        fit(config)
    assert getattr(raised.value, "code", 143) == 143
    assert load(tmp_path, "last").step == read_metric(tmp_path)[-1][0] == 8
    fit(config)
    assert read_metric(tmp_path) == read_metric(uninterrupted_run.run_dir)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda directory: flip_bit(max(directory.glob("optimiser/**/d/*"), key=lambda path: path.stat().st_size)),
        lambda directory: shutil.rmtree(directory / "weights"),
        lambda directory: (directory / "manifest.json").write_bytes(b"\xff"),
    ],
)
def test_corrupt_latest_checkpoint_is_quarantined(
    make_tiny_config, read_metric, uninterrupted_run, run_directory_copy, capsys, corrupt
):
    corrupt(run_directory_copy / "checkpoints/12")
    assert load(run_directory_copy, "last").step == 10
    with pytest.raises(InputError, match="12 is corrupt"):
        load(run_directory_copy, 12)
    fit(make_tiny_config(run_directory_copy, *OVERRIDES))
    assert "was quarantined" in capsys.readouterr().err
    assert len(list(run_directory_copy.glob("checkpoints/damaged-12-*"))) == 1
    assert read_metric(run_directory_copy) == read_metric(uninterrupted_run.run_dir)
    jax.tree.map(
        np.testing.assert_array_equal, load_last_params(run_directory_copy), load_last_params(uninterrupted_run.run_dir)
    )


def test_resume_keeps_stored_options_that_are_not_named(make_tiny_config, tmp_path):
    fit(make_tiny_config(tmp_path, "--checkpoint.keep=all", "--checkpoint.every=2", "--train.steps=4"))
    stored = read_config(tmp_path / "config.yaml")
    assert main(["train", f"--run.dir={tmp_path}", "--train.steps=6"]) == 0
    assert read_config(tmp_path / "config.yaml") == replace(stored, train=replace(stored.train, steps=6))
    assert load(tmp_path).checkpoint_steps == [2, 4, 6]
    # A named value wins even if it is the default, and named epochs replace the stored steps.
    assert main(["train", f"--run.dir={tmp_path}", "--train.epochs=2", "--checkpoint.keep=2"]) == 0
    assert load(tmp_path).checkpoint_steps[-2:] == [6, 8]
    assert len(load(tmp_path).checkpoint_steps) <= 3


def test_log_survives_the_removal_of_checkpoints(make_tiny_config, read_metric, run_directory_copy):
    log = (run_directory_copy / "metrics.jsonl").read_text()
    shutil.rmtree(run_directory_copy / "checkpoints")
    fit(make_tiny_config(run_directory_copy, *OVERRIDES, "--train.steps=2"))
    assert [step for step, _ in read_metric(run_directory_copy)] == [1, 2]
    assert (run_directory_copy / "metrics-superseded.jsonl").read_text() == log


def test_checkpoints_are_saved_by_time_unless_an_interval_is_set(make_tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr("shardgraph.train.training.checkpointing._MAX_SAVE_INTERVAL_SECONDS", -1)
    overrides = ["--checkpoint.keep=all", "--train.validate_every=6"]
    assert fit(make_tiny_config(tmp_path / "by-time", *overrides)).checkpoint_steps == [2, 4, 6]
    assert fit(make_tiny_config(tmp_path / "by-step", *overrides, "--checkpoint.every=5")).checkpoint_steps == [5, 6]


@pytest.mark.slow
def test_plan_is_reused_on_the_same_hardware_only(make_tiny_config, run_directory_copy):
    def resume(steps, device_count, *overrides):
        automatic = ["--mesh.data=None", "--mesh.pair=None", f"--mesh.cpu_devices={device_count}"]
        config = fit(
            make_tiny_config(run_directory_copy, *OVERRIDES, *automatic, f"--train.steps={steps}", *overrides)
        ).config
        assert read_config(run_directory_copy / "config.yaml") == config
        return config.mesh.pair, config.mesh.schedule, config.model.remat, config.model.attention

    non_default = resume(13, 2, "--mesh.pair=2", "--mesh.schedule=all_to_all", "--model.remat=blocks")
    assert resume(14, 2) == non_default == (2, "all_to_all", "blocks", "xla")
    assert resume(15, 1) == (1, "ring", "pairs", "xla")


@pytest.mark.slow
def test_resume_may_use_another_mesh(make_tiny_config, read_metric, uninterrupted_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at_step(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            fit(make_tiny_config(tmp_path, *OVERRIDES))
    trained = fit(make_tiny_config(tmp_path, *OVERRIDES, "--mesh.data=2", "--mesh.pair=2"))
    np.testing.assert_allclose(read_metric(tmp_path), read_metric(uninterrupted_run.run_dir), atol=1e-3)
    smiles = ["CCO", "C", "[Na+].[Cl-]"]
    single_device = load(tmp_path, overrides=["--mesh.cpu_devices=1"]).predict(smiles)
    np.testing.assert_allclose(single_device, trained.predict(smiles), atol=1e-4, equal_nan=False)


def test_finished_run_is_unchanged_unless_extended(
    make_tiny_config, read_metric, read_directory_files, run_directory_copy
):
    before, losses = read_directory_files(run_directory_copy), read_metric(run_directory_copy)
    fit(make_tiny_config(run_directory_copy, *OVERRIDES))
    fit(make_tiny_config(run_directory_copy, *OVERRIDES, "--train.steps=3"))
    assert read_directory_files(run_directory_copy) == before
    fit(make_tiny_config(run_directory_copy, *OVERRIDES, "--train.steps=15"))
    assert read_metric(run_directory_copy)[:12] == losses
    assert [step for step, _ in read_metric(run_directory_copy)[12:]] == [13, 14, 15]
    assert load(run_directory_copy, "last").step == load(run_directory_copy).config.train.steps == 15


def test_best_checkpoint_is_retained(make_tiny_config, read_metric, tmp_path):
    # At this learning rate training diverges, so an early step is the best.
    overrides = ["--optim.lr=0.5", "--optim.decay=none", "--train.validate_every=1"]
    overrides += ["--optim.average=0", "--data.descriptors=false"]
    fit(make_tiny_config(tmp_path, *overrides, "--train.steps=5"))
    trained = fit(make_tiny_config(tmp_path, *overrides, "--train.steps=9"))
    best, _ = min(read_metric(tmp_path, "val/rmse"), key=lambda row: row[1])
    assert trained.step == best < 8
    assert trained.evaluate("val")["metrics"]["rmse"] == dict(read_metric(tmp_path, "val/blend/rmse"))[best]
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [best, 8, 9]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--model.pair_width=8", "model.pair_width was 4 and is now 8"),
        ("--run.seed=1", "run.seed was 0"),
        ("--data.targets=[constant]", "data.targets was"),
    ],
)
def test_resume_rejects_a_different_config(make_tiny_config, read_directory_files, run_directory_copy, change, cause):
    before = read_directory_files(run_directory_copy)
    with pytest.raises(InputError, match=cause):
        fit(make_tiny_config(run_directory_copy, *OVERRIDES, change, "--train.steps=20"))
    assert read_directory_files(run_directory_copy) == before


def test_data_may_move_but_not_change(make_tiny_config, read_directory_files, molecules, run_directory_copy, tmp_path):
    moved = tmp_path / "moved.csv"
    shutil.copy(molecules, moved)
    fit(make_tiny_config(run_directory_copy, *OVERRIDES, f"--data.path={moved}", "--train.steps=13"))
    before = read_directory_files(run_directory_copy)
    moved.write_text(moved.read_text().replace("1001.5", "1002.5"))
    with pytest.raises(InputError, match=r"moved\.csv has changed"):
        fit(make_tiny_config(run_directory_copy, *OVERRIDES, f"--data.path={moved}", "--train.steps=20"))
    with pytest.raises(InputError, match="has changed since training"):
        load(run_directory_copy).evaluate()
    assert read_directory_files(run_directory_copy) == before


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "training_hashes.bin"])
def test_fit_rejects_directory_with_foreign_files(make_tiny_config, read_directory_files, tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    before = read_directory_files(tmp_path)
    with pytest.raises(InputError, match=r"not a run directory|not Shardgraph"):
        fit(make_tiny_config(tmp_path))
    assert read_directory_files(tmp_path) == before


def test_fit_rejects_a_locked_directory(make_tiny_config, run_directory_copy):
    with FileLock(run_directory_copy / ".lock"), pytest.raises(InputError, match="Another process"):
        fit(make_tiny_config(run_directory_copy, *OVERRIDES, "--train.steps=20"))


def test_load_rejects_a_newer_format(run_directory_copy):
    stored = json.loads((run_directory_copy / "run.json").read_text())
    (run_directory_copy / "run.json").write_text(json.dumps(stored | {"format": stored["format"] + 1}))
    with pytest.raises(InputError, match="newer Shardgraph"):
        load(run_directory_copy)


def test_divergence_names_the_step_and_the_graphs(make_tiny_config, read_metric, tmp_path):
    with pytest.raises(InputError, match=r"not finite at step 2.*line \d+ of"):
        fit(make_tiny_config(tmp_path, "--optim.lr=1e30"))
    assert [step for step, _ in read_metric(tmp_path)] == [1]


def test_update_that_overflows_is_never_saved(make_tiny_config, tmp_path):
    with pytest.raises(InputError, match="not finite at step 1"):
        fit(make_tiny_config(tmp_path, "--optim.lr=3e38", "--optim.weight_decay=100", "--checkpoint.every=1"))
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_without_validation_best_is_last(make_tiny_config, tmp_path, capsys):
    pairs = [("C" * n, n + 0.5) for n in range(1, 9)]
    trained = fit(
        make_tiny_config(tmp_path, "--data.path=None", "--train.steps=60", "--checkpoint.every=30"), {"train": pairs}
    )
    assert '"best" means "last"' in capsys.readouterr().err
    assert trained.step == 60
    assert load(tmp_path, overrides=["--mesh.cpu_devices=1"]).evaluate("test", {"test": pairs})["metrics"]["r2"] > 0.8


@pytest.mark.slow
def test_node_labels_of_networkx_graphs_are_learned_with_sharded_rows(make_tiny_config, tmp_path):
    graphs = [nx.gnm_random_graph(n, 2 * n, seed=n) for n in [7, 9, 10, 11] * 4]
    for graph in graphs:
        nx.set_node_attributes(graph, {node: int(degree > 3) for node, degree in graph.degree}, "y")
    overrides = [
        "--data.path=None",
        "--mesh.pair=3",
        "--train.steps=60",
        "--optim.lr=0.02",
        "--train.validate_every=30",
    ]
    trained = fit(make_tiny_config(tmp_path, *overrides, "--train.precision=bfloat16"), {"train": graphs})
    new = [nx.star_graph(6), nx.path_graph(3)]
    assert (trained.predict(new)[:, 0] > 0.5).tolist() == [True] + [False] * 9
