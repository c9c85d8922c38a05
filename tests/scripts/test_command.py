import csv
import json
import shutil

import pytest
from commands import run_cli, start_cli

from shardgraph.scripts.main import main

SINGLE_DEVICE_OVERRIDES = ["--mesh.data=1", "--mesh.pair=1"]


def test_train_evaluate_and_predict_on_a_table(molecules, config_file, tmp_path, monkeypatch, capsys):
    data_path = shutil.copy(molecules, tmp_path / "my.csv")
    with data_path.open("a") as file:
        file.write("048,junk,1,1,1,0,,ring,test\n")
    train_result = run_cli(
        "train", config_file, "--data.path=my.csv", "--data.targets=[has_oxygen]", "--profile=2-3", cwd=tmp_path
    )
    assert all(fragment in train_result.stderr for fragment in ("binary", "given", "mesh", "attention xla"))
    assert all(fragment in train_result.stdout for fragment in ("test split", "majority class", "Next: "))
    assert list((tmp_path / "run/profiles/step-2").rglob("*.xplane.pb"))
    assert "line 50" in (tmp_path / "run/rejected.csv").read_text()

    monkeypatch.chdir(tmp_path)
    assert main(["evaluate", "run", "--step=last", "--json", *SINGLE_DEVICE_OVERRIDES]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("split", "step", "count", "skipped")] == ["test", 6, 9, 1]
    assert {"roc_auc", "accuracy"} <= result["metrics"].keys()

    data_path.unlink()
    (tmp_path / "run").rename(tmp_path / "moved")
    assert main(["predict", "moved", str(molecules), "--output=out.csv", *SINGLE_DEVICE_OVERRIDES]) == 0
    assert capsys.readouterr().out == ""
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [f"{index:03}" for index in range(48)]
    assert all(0 < float(row["pred_has_oxygen"]) < 1 for row in rows)


@pytest.mark.slow
def test_wandb_without_a_key_logs_every_attempt_offline(config_file, tmp_path):
    first_attempt = run_cli("train", config_file, "--log.wandb=true", cwd=tmp_path)
    assert "logging offline" in first_attempt.stderr
    run_cli("train", config_file, "--log.wandb=true", "--train.steps=8", cwd=tmp_path, WANDB_MODE="offline")
    attempts = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [b"graphs_per_second" in path.read_bytes() for path in attempts] == [True, True]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("--data.targets=[has_oxigen]", "has_oxygen"),
        ("--model.layer=3", "model.layers"),
        ("--optim.decay=step", "takes `linear` or `cosine` or `none` or `null`"),
        ("--mesh.data=25", "does not fit"),
        ("--mesh.platform=tpu", "TPU"),
        ("--model.attention=pallas_tpu", "needs a TPU"),
        ("--model.attention=flash", "no backend"),
        ("--data.path=absent.csv", "absent.csv"),
        ("--train.loss=focal", "train.loss"),
        ("--steps=3", "train.steps"),
        ("--run.dir=s3://bucket/run", "s3://bucket/run"),
        ("--profile=9-3", "log.profile"),
    ],
)
def test_input_error_prints_one_line_and_exits_with_2(config_file, tmp_path, capsys, override, expected_message):
    assert main(["train", str(config_file), override]) == 2
    output, message = capsys.readouterr()
    assert (output, message.count("\n")) == ("", 1)
    assert expected_message in message
    assert not (tmp_path / "run").exists()


def test_help_lists_config_keys_without_importing_jax(tmp_path):
    result = run_cli("train", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert "--model.pair_width" in result.stdout
    assert "Channels of a pair's state" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jsonargparse" in imported
    assert not {"jax", "numpy"} & imported


def test_closed_stdout_pipe_exits_without_traceback(molecules, tmp_path):
    process = start_cli("inspect", molecules, cwd=tmp_path)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)
    process.stderr.close()


@pytest.mark.slow
@pytest.mark.optimized
def test_cora_trains_with_sharded_rows_and_evaluates_on_any_mesh(public_data_directory, read_metric, tmp_path, capsys):
    model = ["--model.layers=1", "--model.pair_width=2", "--model.node_width=32", "--model.heads=2"]
    model.append("--model.input_dropout=0")  # The default would hide the decrease of the training loss.
    encodings = ["--model.random_walk_steps=2", "--model.shortest_path_hops=0"]
    four_devices = ["--mesh.cpu_devices=4", "--mesh.pair=4"]
    schedule = ["--train.steps=12", "--train.validate_every=6", "--log.every=1", "--optim.lr=0.02"]
    run_cli(
        "train",
        f"--data.path={public_data_directory / 'cora'}",
        *model,
        *encodings,
        *four_devices,
        *schedule,
        cwd=tmp_path,
    )
    losses = read_metric(tmp_path / "runs/cora")
    assert losses[-1][1] < losses[0][1] / 2
    results = []
    for mesh in (SINGLE_DEVICE_OVERRIDES, ["--mesh.data=1", "--mesh.pair=4"]):
        assert main(["evaluate", str(tmp_path / "runs/cora"), "--json", *mesh]) == 0
        results.append(json.loads(capsys.readouterr().out))
    unsharded, sharded = results
    assert unsharded["count"] == 1000
    assert unsharded["metrics"]["accuracy"] == sharded["metrics"]["accuracy"] > unsharded["baseline"]["accuracy"]


@pytest.mark.slow
def test_doctor_passes_and_removes_its_files(tmp_path, capsys):
    assert main(["doctor", "--mesh.cpu_devices=8", f"--run.dir={tmp_path}"]) == 0
    report = capsys.readouterr().out
    expected = "jax 0.12.2", "pallas_tpu, bfloat16, interpreted", "hybrid", "| ok | storage |", "| ok | training |"
    assert all(fragment in report for fragment in expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_reports_incorrect_fwl2_and_denied_gcs_access(monkeypatch, fake_gcs_server, capsys):
    monkeypatch.setattr("shardgraph.train.diagnostics.doctor.fwl2", lambda a, b, **_: a @ b.mT)
    fake_gcs_server.is_upload_forbidden = lambda name: True
    assert main(["doctor", "--mesh.cpu_devices=2", "--run.dir=gs://bucket/runs"]) == 1
    failed_checks = [
        line.split(" | ")[1] for line in capsys.readouterr().out.splitlines() if line.startswith("| FAILED")
    ]
    assert failed_checks == ["fwl2, ring", "fwl2, all_to_all", "fwl2, hybrid", "storage", "training"]
