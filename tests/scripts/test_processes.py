"""Distributed jobs in separate processes on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import (
    make_job_environment,
    make_process_order_environment,
    run_cli,
    start_cli,
    start_processes,
    wait_for_exit,
    wait_until,
)

from shardgraph.scripts.main import main
from shardgraph.train import fit, load

pytestmark = pytest.mark.slow
LONG_RUN_OVERRIDES = ["--train.steps=100000", "--train.validate_every=100000"]
# The losses then do not depend on `train.steps`.
CONSTANT_LEARNING_RATE_OVERRIDES = ["--optim.warmup=0", "--optim.decay=none"]
SINGLE_DEVICE_OVERRIDES = ["--mesh.data=1", "--mesh.pair=1"]


def launch_local(process_count, *arguments, **options):
    """Runs `launch local` without the preflight checks, which would import JAX in one more process."""
    return run_cli("launch", "local", f"--processes={process_count}", "--skip-checks", *arguments, **options)


def wait_for_steps(run_dir, step_count=2):
    metrics_path = run_dir / "metrics.jsonl"
    wait_until(lambda: metrics_path.exists() and metrics_path.read_text().count("\n") >= step_count)


def list_checkpoint_steps(run_dir):
    return sorted(int(path.name) for path in run_dir.glob("checkpoints/[0-9]*"))


@pytest.fixture(scope="module")
def single_process_run(make_tiny_config, tmp_path_factory):
    return fit(make_tiny_config(tmp_path_factory.mktemp("run")))


@pytest.mark.parametrize(
    ("order", "mesh"),
    [
        ((1, 0), "--mesh.pair=2"),
        ((1, 2, 3, 0), "--mesh.data=4"),
        ((3, 2, 1, 0), "--mesh.data=2 --mesh.pair=2 --mesh.schedule=ring"),
        ((1, 2, 3, 0), "--mesh.pair=4 --mesh.schedule=all_to_all"),
        # Several devices in each process: a ring within one process, and a ring across processes.
        ((0, 1), "--mesh.data=2 --mesh.pair=3"),
        ((2, 0, 1), "--mesh.data=2 --mesh.pair=3"),
    ],
)
def test_any_process_order_matches_single_process_losses(
    single_process_run, config_file, read_metric, tmp_path, order, mesh
):
    result = launch_local(len(order), config_file, *mesh.split(), cwd=tmp_path, **make_process_order_environment(order))
    restored = load(tmp_path / "run", overrides=SINGLE_DEVICE_OVERRIDES)
    np.testing.assert_allclose(restored.predict(["CCO"]), single_process_run.predict(["CCO"]), atol=1e-3)
    for key in ("loss", "val/rmse"):
        np.testing.assert_allclose(
            read_metric(tmp_path / "run", key), read_metric(single_process_run.run_dir, key), atol=1e-3
        )
    assert result.stdout.count("test split") == 1
    assert set(re.findall(r"^\[(\d)\] ", result.stderr, re.MULTILINE)) == {"0"}


def test_order_hook_permutes_the_process_index(tmp_path):
    script = (
        "import jax; from shardgraph.parallel import distributed as p; p.start_processes(); print(jax.process_index())"
    )
    environment = (
        os.environ | make_job_environment(2) | make_process_order_environment((1, 0)) | {"JAX_PLATFORMS": "cpu"}
    )
    command = [sys.executable, "-Pc", script, "shardgraph.scripts.main"]
    workers = [
        subprocess.Popen(command, env=environment | {"SHARDGRAPH_PROCESS_ID": index}, stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    assert [wait_for_exit(worker).stdout.split()[-1] for worker in workers] == ["1", "0"]


def test_run_resumes_with_a_new_process_order_at_each_attempt(make_tiny_config, config_file, read_metric, tmp_path):
    overrides = [*CONSTANT_LEARNING_RATE_OVERRIDES, "--train.validate_every=2", "--checkpoint.keep=all"]
    expected = fit(make_tiny_config(tmp_path / "uninterrupted", *overrides))
    for step_count, order in ((2, (0, 1)), (6, (1, 0))):
        attempt_overrides = [*overrides, "--mesh.data=2", f"--train.steps={step_count}", "--log.profile=[4,4]"]
        launch_local(2, config_file, *attempt_overrides, cwd=tmp_path, **make_process_order_environment(order))
    np.testing.assert_allclose(read_metric(tmp_path / "run"), read_metric(expected.run_dir), atol=1e-3)
    restored = load(tmp_path / "run", overrides=SINGLE_DEVICE_OVERRIDES)
    for step in (2, 4, 6):
        np.testing.assert_allclose(*(run.load_step(step).predict(["CCO"]) for run in (restored, expected)), atol=1e-3)
    assert list(tmp_path.glob("run/profiles/step-4/**/*.xplane.pb"))


def test_evaluate_and_predict_with_more_processes_than_graphs(single_process_run, tmp_path):
    evaluate_arguments = "--", "evaluate", single_process_run.run_dir, "--json"
    result = json.loads(
        launch_local(2, *evaluate_arguments, cwd=tmp_path, **make_process_order_environment((1, 0))).stdout
    )
    assert result["metrics"] == pytest.approx(single_process_run.evaluate()["metrics"], abs=1e-3)
    (tmp_path / "one.csv").write_text("smiles\nCCO\n")
    predict_arguments = "--", "predict", single_process_run.run_dir, "one.csv", "--output=out.csv", "--mesh.data=4"
    launch_local(4, *predict_arguments, cwd=tmp_path, **make_process_order_environment((1, 2, 3, 0)))
    _, row = (tmp_path / "out.csv").read_text().splitlines()
    assert float(row.split(",")[1]) == pytest.approx(single_process_run.predict("CCO").item(), abs=1e-3)


def test_run_terminated_on_2_processes_resumes_on_1_and_on_4(
    make_tiny_config, config_file, read_metric, read_directory_files, tmp_path
):
    overrides = [*LONG_RUN_OVERRIDES, *CONSTANT_LEARNING_RATE_OVERRIDES, "--optim.lr=0.0001"]
    job = start_processes(*[["train", config_file, *overrides, "--mesh.data=2"]] * 2, cwd=tmp_path)
    try:
        wait_for_steps(tmp_path / "run")
        job[1].terminate()
        assert "saved at step" in "".join(wait_for_exit(process, expected_status=143).stderr for process in job)
    finally:
        for process in job:
            process.kill()
    stopped_step = read_metric(tmp_path / "run")[-1][0]
    assert list_checkpoint_steps(tmp_path / "run") == [stopped_step]

    step_count = stopped_step + 8
    overrides.append(f"--train.steps={step_count}")
    expected = read_metric(fit(make_tiny_config(tmp_path / "uninterrupted", *overrides)).run_dir)
    for process_count in (1, 4):
        run_dir = shutil.copytree(tmp_path / "run", tmp_path / f"on-{process_count}")
        launch_local(process_count, config_file, *overrides, f"--run.dir={run_dir}", cwd=tmp_path)
        np.testing.assert_allclose(read_metric(run_dir), expected, atol=1e-3)
    previous_files = read_directory_files(run_dir)
    result = launch_local(2, config_file, *overrides, f"--run.dir={run_dir}", cwd=tmp_path)
    assert f"already at step {step_count}" in result.stderr
    assert read_directory_files(run_dir) == previous_files


def test_launched_job_listens_on_loopback_holds_lock_and_saves_on_sigint(config_file, read_metric, tmp_path, capsys):
    launcher = start_cli("launch", "local", config_file, *LONG_RUN_OVERRIDES, "--mesh.data=2", cwd=tmp_path)
    try:
        wait_for_steps(tmp_path / "run")
        children = psutil.Process(launcher.pid).children()
        addresses = {connection.laddr.ip for child in children for connection in child.net_connections()}
        assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert main(["train", str(config_file), *LONG_RUN_OVERRIDES, *SINGLE_DEVICE_OVERRIDES]) == 2
        assert "Another process" in capsys.readouterr().err
    finally:
        launcher.send_signal(signal.SIGINT)
        wait_for_exit(launcher, expected_status=130)
    assert list_checkpoint_steps(tmp_path / "run") == [read_metric(tmp_path / "run")[-1][0]]
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("killed_process_index", "signal_number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_process_exits_within_30_seconds_of_killed_or_stopped_peer(
    config_file, tmp_path, killed_process_index, signal_number
):
    job = start_processes(*[["train", config_file, *LONG_RUN_OVERRIDES, "--mesh.data=2"]] * 2, cwd=tmp_path)
    try:
        wait_for_steps(tmp_path / "run")
        job[killed_process_index].send_signal(signal_number)
        assert wait_for_exit(
            job[1 - killed_process_index], expected_status=None, timeout_seconds=30
        ).returncode not in (0, 2)
    finally:
        job[killed_process_index].kill()
        wait_for_exit(job[killed_process_index], expected_status=None)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("--optim.lr=0.1", "disagree on optim.lr"),
        ("--data.path=other.csv", "disagree on the data"),
        ("--run.dir=elsewhere", "do not share the run directory"),
        ("--data.path=absent.csv", "absent.csv"),
    ],
)
def test_mismatch_between_processes_is_reported_once_before_training(
    config_file, molecules, tmp_path, override, expected_message
):
    (tmp_path / "other.csv").write_text(molecules.read_text().replace("1001.5", "1002.5"))
    job = start_processes(["train", config_file], ["train", config_file, override], cwd=tmp_path)
    assert "".join(wait_for_exit(process, expected_status=2).stderr for process in job).count(expected_message) == 1
    assert not (tmp_path / "run/config.yaml").exists()


def make_fault_environment(tmp_path, code):
    """Returns the environment in which `code` runs at the start of every `train` process."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import os, sys, time\nif 'train' in sys.orig_argv:\n    {code}\n")
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_crash_prints_one_traceback(config_file, tmp_path):
    code = """
        from shardgraph.train.training.trainer import Trainer
        if os.environ["SHARDGRAPH_PROCESS_ID"] == "1":
            original_method = Trainer.run_step
            Trainer.run_step = lambda self, step, *args: 1 / 0 if step == 3 else original_method(self, step, *args)
    """
    result = launch_local(
        2, config_file, "--mesh.data=2", cwd=tmp_path, expected_status=1, **make_fault_environment(tmp_path, code)
    )
    assert result.stderr.count("Traceback") == result.stderr.count("[1] ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [("trainer.Trainer.run_step", "Step 1 made no progress"), ("orbax_io.read_arrays", "A save made no progress")],
)
def test_stall_exits_with_retryable_status(config_file, tmp_path, target, expected_message):
    code = "from shardgraph.train.persistence import orbax_io; from shardgraph.train.training import trainer; "
    code += f"{target} = lambda *_: time.sleep(1000)"
    overrides = ["--run.stall_seconds=8", "--train.steps=5", "--mesh.cpu_devices=1"]
    environment = make_fault_environment(tmp_path, code)
    assert (
        expected_message
        in run_cli("train", config_file, *overrides, cwd=tmp_path, expected_status=42, **environment).stderr
    )


def test_full_disk_leaves_previous_checkpoint_intact(
    single_process_run, config_file, read_directory_files, tmp_path, capsys
):
    run_dir = shutil.copytree(single_process_run.run_dir, tmp_path / "run")
    previous_files = read_directory_files(run_dir / "checkpoints")
    # Limits each file to 16 KiB, which the parameters exceed.
    limit_file_size = ["bash", "-c", 'ulimit -f 16; exec "$@"', "-"]
    arguments = ["train", str(config_file), "--train.steps=9"]
    result = run_cli(
        *arguments, cwd=tmp_path, expected_status=2, command_prefix=limit_file_size, JAX_ENABLE_COMPILATION_CACHE="0"
    )
    assert "could not be saved" in result.stderr
    assert read_directory_files(run_dir / "checkpoints") == previous_files
    assert main([*arguments, *SINGLE_DEVICE_OVERRIDES]) == 0
    assert "resuming after step 6" in capsys.readouterr().err


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_failed_array_write_ends_every_process_before_the_barrier_timeout(
    config_file, fake_gcs_server, tmp_path, order
):
    """The order decides whether the process that writes the arrays is the one that commits them."""
    fake_gcs_server.is_upload_forbidden = lambda name: "/d/" in name
    overrides = ["--run.dir=gs://bucket/run", "--mesh.data=2"]
    result = launch_local(
        2, config_file, *overrides, cwd=tmp_path, expected_status=42, **make_process_order_environment(order)
    )
    assert result.stderr.count("could not be saved") == 1
    assert "Traceback" not in result.stderr
    assert not any(name.endswith("manifest.json") for name in fake_gcs_server.objects)


def test_run_on_gcs_resumes_after_launcher_is_killed(config_file, molecules, fake_gcs_server, tmp_path, capsys):
    fake_gcs_server.put("my.csv", molecules.read_bytes())
    overrides = ["--run.dir=gs://bucket/run", "--data.path=gs://bucket/my.csv", "--mesh.data=2", "--train.steps=48"]
    launcher = start_cli(
        "launch", "local", config_file, *overrides, cwd=tmp_path, **make_process_order_environment((1, 0))
    )
    wait_until(lambda: any(name.endswith("manifest.json") for name in list(fake_gcs_server.objects)))
    launcher.kill()
    wait_for_exit(launcher, expected_status=-9)
    time.sleep(1)
    assert "resuming after step" in launch_local(2, config_file, *overrides, cwd=tmp_path).stderr
    rows = map(json.loads, fake_gcs_server.get("run/metrics.jsonl").splitlines())
    assert [row["step"] for row in rows if "loss" in row] == list(range(1, 49))
    assert main(["evaluate", "gs://bucket/run", "--step=last", "--json", *SINGLE_DEVICE_OVERRIDES]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 48


def test_doctor_passes_on_two_processes(tmp_path):
    report = launch_local(
        2, "--", "doctor", "--mesh.cpu_devices=2", cwd=tmp_path, **make_process_order_environment((1, 0))
    ).stdout
    assert all(
        fragment in report
        for fragment in ("4 × cpu in 2 process(es)", "pair 4", "| ok | training |", "All checks passed")
    )


def test_randomly_killed_runs_end_bit_identical():
    script = Path(__file__).parents[2] / "benchmarks/faults.py"
    subprocess.run([sys.executable, script, "--kills=8", "--seed=1"], check=True)
