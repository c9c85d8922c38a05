"""The slurm launcher, against fake tools that run the generated batch script."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import fake_tools
import pytest
from commands import wait_until

from shardgraph.scripts.launchers import slurm
from shardgraph.scripts.launchers.checkpoint_digest import compute_checkpoint_digest
from shardgraph.scripts.main import main

LAUNCH = ["launch", "slurm", "--processes=2", "--sbatch=--time=10", "--skip-checks"]
TRAIN = [*LAUNCH, "pod", "--run.dir=run"]
FINISHED = {"status": 0}


def list_called_tools(cluster):
    return [call[0] for call in fake_tools.read_calls(cluster)]


@pytest.mark.parametrize(
    ("variables", "expected_device"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, "5"),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, "all"),
        ({"CUDA_VISIBLE_DEVICES": "5"}, "all"),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, "all"),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_PER_TASK": "1"}, "5"),
    ],
)
def test_task_selects_a_visible_gpu(variables, expected_device):
    command = ["bash", "-c", slurm._TASK_SCRIPT, "task", "bash", "-c", "echo ${JAX_LOCAL_DEVICE_IDS:-all}"]
    output = subprocess.check_output(command, env=os.environ | variables | {"SLURM_LOCALID": "5"}, text=True)
    assert output.strip() == expected_device


def test_sbatch_flags_replace_default_resources(capsys):
    flags = ["--sbatch=--gpus-per-task=1", "--sbatch=--mem=0", "--sbatch=--cpus-per-gpu=2"]
    assert main(["launch", "slurm", "--dry-run", "--target=h100-8", *flags, "--", "doctor"]) == 0
    assert "--nodes=1 --ntasks-per-node=8 --requeue" in capsys.readouterr().out


def test_pending_and_preemption_by_slurm_do_not_count_as_restarts(cluster, capsys):
    assert main([*TRAIN, "--max-restarts=1"]) == 0
    assert "To stop it: scancel" in capsys.readouterr().err
    preempted = {"status": 143, "preempted": True}
    events = [*["pending"] * 30, preempted, *["pending"] * 30, preempted, {"status": 42}, FINISHED]
    assert fake_tools.run_slurm_job(cluster, events) == [-signal.SIGTERM, -signal.SIGTERM, 42, 0]


@pytest.mark.parametrize(
    ("saves_checkpoints", "expected_statuses"), [(True, [143, 42, 0]), (False, [143, 42])], ids=["progress", "stuck"]
)
def test_new_checkpoint_resets_restart_count(cluster, tmp_path, saves_checkpoints, expected_statuses):
    events = [{"status": 143}, {"status": 42}, FINISHED]
    if saves_checkpoints:
        events[1]["checkpoint"] = "run/checkpoints/4"
    assert main([*TRAIN, "--max-restarts=1"]) == 0
    assert fake_tools.run_slurm_job(cluster, events) == expected_statuses
    (log,) = tmp_path.glob(".shardgraph/*/log")
    assert ("Not requeueing after 2 failure(s)" in log.read_text()) != saves_checkpoints


def test_checkpoint_digest_changes_only_with_complete_checkpoints(fake_gcs_server, tmp_path):
    def write_file(name):
        fake_gcs_server.put(f"run/{name}", b"")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    for name, is_progress in (
        ("seed-0/checkpoints/4/progress.json", False),
        ("seed-0/checkpoints/4/manifest.json", True),
    ):
        previous = {run_dir: compute_checkpoint_digest(run_dir) for run_dir in ("gs://bucket/run", str(tmp_path))}
        write_file(name)
        for run_dir, digest in previous.items():
            assert (compute_checkpoint_digest(run_dir) != digest) == is_progress


def test_failed_requeue_is_retried_and_input_error_is_not_requeued(cluster):
    fake_tools.inject_failures(cluster, "scontrol", ["Socket timed out on send/recv operation"])
    assert main([*LAUNCH, "--", "doctor"]) == 0
    assert fake_tools.run_slurm_job(cluster, [{"status": 42}, {"status": 2}, FINISHED]) == [42, 2]
    assert list_called_tools(cluster) == ["sbatch", "srun", "scontrol", "scontrol", "srun"]


@pytest.mark.parametrize(
    ("message", "expected_status"), [("Socket timed out on send/recv operation", 42), ("Invalid partition name", 2)]
)
def test_failed_sbatch_is_not_retried_and_prints_cancel_command(cluster, capsys, message, expected_status):
    fake_tools.inject_failures(cluster, "sbatch", [f"sbatch: error: Batch job submission failed: {message}"])
    assert main(TRAIN) == expected_status
    stderr = capsys.readouterr().err
    assert message in stderr
    assert f"scancel --name={fake_tools.read_state(cluster, 'slurm')['name']}\n" in stderr
    assert list_called_tools(cluster) == ["sbatch"]


@pytest.mark.slow
def test_job_resumes_after_sigterm_and_ends_after_input_error(
    cluster, config_file, read_metric, shell_metacharacters, tmp_path
):
    run_dir = tmp_path / shell_metacharacters
    overrides = ["--mesh.data=2", "--train.steps=100", "--train.validate_every=100", "--checkpoint.every=10"]
    assert main([*LAUNCH, str(config_file), f"--run.dir={run_dir}", *overrides, "--env=JAX_PLATFORMS=cpu"]) == 0
    with ThreadPoolExecutor(1) as executor:
        statuses = executor.submit(fake_tools.run_slurm_job, cluster)
        wait_until(lambda: statuses.done() or list(run_dir.glob("checkpoints/[0-9]*")))
        assert not statuses.done()
        os.kill(fake_tools.read_state(cluster, "slurm")["task_pid"], signal.SIGTERM)
    assert statuses.result() == [143, 0]
    assert [step for step, _ in read_metric(run_dir)] == list(range(1, 101))

    assert main([*LAUNCH, "--env=JAX_PLATFORMS=cpu", "--", "evaluate", str(run_dir), "--split=tset"]) == 0
    assert fake_tools.run_slurm_job(cluster) == [2]
    assert "no split 'tset'" in next(tmp_path.glob(".shardgraph/*evaluate*/log")).read_text()
    assert list_called_tools(cluster) == ["sbatch", "srun", "scontrol", "srun", "sbatch", "srun"]
    assert not list(tmp_path.rglob("injected"))
