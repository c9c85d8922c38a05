"""Dry runs, and the checks that every launcher runs before it creates or submits anything."""

import re
import socket

import pytest

from shardgraph.scripts.main import main
from shardgraph.train import fit

RUN_DIR_FLAG = "--run.dir=gs://bucket/run"
LAUNCHERS = [
    ["tpu-vm", "--target=v5e-4", "--zone=z", RUN_DIR_FLAG],
    ["gke", "--target=v5e-4", "--image=registry.example/shardgraph", RUN_DIR_FLAG],
    ["slurm", "--target=h100-4"],
    ["local", "--processes=4"],
]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda arguments: arguments[0])
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--data.targets=[nope]"], "nope"),
        (["--mesh.pair=3"], "does not fit"),
        (["--mesh.memory_gib=0.0001"], "would need"),
        (["--mesh.memory_gib=0.0001", "--dry-run"], "would need"),
    ],
)
def test_invalid_job_is_rejected_before_any_tool_runs(
    cluster, config_file, capsys, launcher, arguments, expected_message
):
    assert main(["launch", *launcher, str(config_file), *arguments]) == 2
    assert re.search(f"^error: .*{expected_message}", capsys.readouterr().err, re.MULTILINE)
    assert not (cluster / "calls").exists()


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda arguments: arguments[0])
def test_dry_run_prints_the_estimate_and_opens_no_connection(config_file, capsys, monkeypatch, launcher):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a dry run opened a connection"))
    assert main(["launch", *launcher, str(config_file), "--dry-run"]) == 0
    assert "Estimated time for 6 steps" in capsys.readouterr().err
    assert main(["launch", *launcher, str(config_file), "--dry-run", "--data.path=gs://bucket/my.csv"]) == 0
    assert "Not checked, as a dry run uses no network" in capsys.readouterr().err


def test_dry_runs_print_commands_and_write_nothing(cluster, capsys, tmp_path):
    dry_run = ["pod", "--dry-run", "--skip-checks"]
    assert main(["launch", "tpu-vm", *dry_run, "--target=v5p-256", "--zone=z", RUN_DIR_FLAG]) == 0
    assert main(["launch", "slurm", "--dry-run", "pod", "--target=h100-128", "--sbatch=--time=1:00"]) == 0
    assert main(["launch", "local", *dry_run, "--processes=3"]) == 0
    output = capsys.readouterr().out
    assert "--accelerator-type=v5p-256 --runtime-version=v2-alpha-tpuv5 --node-id=" in output
    assert "--nodes=16 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --mem-per-cpu=4G" in output
    assert output.count("SHARDGRAPH_PROCESSES=3") == output.count("pair_width: 64") == 3
    assert [path.name for path in (*tmp_path.iterdir(), *cluster.iterdir())] == ["cluster", "bin"]


def test_remote_data_is_checked_unless_access_is_denied(
    cluster, config_file, molecules, fake_gcs_server, capsys, monkeypatch
):
    fake_gcs_server.put("my.csv", molecules.read_bytes())
    arguments = ["launch", *LAUNCHERS[1], str(config_file), "--data.path=gs://bucket/my.csv", "--data.targets=[nope]"]
    assert main(arguments) == 2
    assert not (cluster / "calls").exists()

    def deny_access():
        raise PermissionError("No access")

    monkeypatch.setattr("shardgraph.common.gcs._get_client", deny_access)
    assert main(arguments) == 0
    assert capsys.readouterr().err.count("Not checked, as it cannot be read from here") == 2


def test_directory_of_a_different_run_is_rejected(make_tiny_config, config_file, tmp_path, capsys):
    fit(make_tiny_config(tmp_path / "run"))
    assert main(["launch", *LAUNCHERS[2], "--dry-run", f"--run.dir={tmp_path / 'run'}", "--train.steps=9"]) == 0
    assert main(["launch", *LAUNCHERS[2], "--dry-run", str(config_file), "--run.seed=1"]) == 2
    assert "holds a different run" in capsys.readouterr().err
