"""The tpu-vm launcher against a fake gcloud that follows a script of states."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import fake_tools
import pytest
from commands import start_cli, wait_for_exit, wait_until

from shardgraph.scripts.main import main

LAUNCH = [
    "launch",
    "tpu-vm",
    "pod",
    "--skip-checks",
    "--target=v5e-16",
    "--zone=z",
    "--run.dir=gs://b/r",
    "--name=my-slice",
]
WATCH = [*LAUNCH, "--spot", "--watch", "--poll-seconds=0"]
DELETE_HINT = "To delete it: gcloud compute tpus queued-resources delete my-slice --force --quiet --zone=z"
WAITING, ACTIVE, PREEMPTED = ({"queue_state": state} for state in ("WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDED"))
FINISHED = ACTIVE | {"outcome": "0"}


def test_waiting_for_capacity_does_not_count_as_restart(cluster, capsys):
    fake_tools.update_state(cluster, "tpu", outcome="running", script=[*[WAITING] * 30, ACTIVE, FINISHED])
    assert main([*WATCH, "--max-restarts=0"]) == 0
    assert fake_tools.list_gcloud_changes(cluster) == ["create"]
    messages = capsys.readouterr().err.splitlines()
    assert messages.count("Waiting for my-slice: WAITING_FOR_RESOURCES.") == 1
    assert messages[0] == messages[-1] == DELETE_HINT


@pytest.mark.parametrize(("makes_progress", "expected_status", "request_count"), [(True, 0, 4), (False, 2, 2)])
def test_new_checkpoint_resets_the_restart_count(cluster, capsys, makes_progress, expected_status, request_count):
    attempts = [[ACTIVE, PREEMPTED | {"checkpoint": makes_progress * step}, PREEMPTED] for step in (1, 2, 3)]
    script = [change for attempt in attempts for change in attempt]
    fake_tools.update_state(cluster, "tpu", outcome="running", script=[*script, ACTIVE, FINISHED], checkpoint=0)
    assert main([*WATCH, "--max-restarts=1"]) == expected_status
    assert fake_tools.list_gcloud_changes(cluster) == ["create", *["delete", "create"] * (request_count - 1)]
    assert DELETE_HINT in capsys.readouterr().err.splitlines()[-2:]


@pytest.mark.parametrize(("failure_count", "expected_status"), [(3, 0), (30, 42)])
def test_gcloud_credential_failure_does_not_restart_the_job(cluster, capsys, failure_count, expected_status):
    failure = {"error": "ERROR: There was a problem refreshing your current auth tokens"}
    fake_tools.update_state(cluster, "tpu", outcome="running", script=[ACTIVE, *[failure] * failure_count, FINISHED])
    assert main([*WATCH, "--max-restarts=0"]) == expected_status
    assert sum("scp" in call for call in fake_tools.read_calls(cluster)) == 1
    assert DELETE_HINT in capsys.readouterr().err.splitlines()[-2:]


def test_slice_that_the_user_deleted_is_not_requested_again(cluster):
    fake_tools.update_state(cluster, "tpu", outcome="running", script=[ACTIVE, PREEMPTED | {"initiator": "USER"}])
    assert main(WATCH) == 2
    assert fake_tools.list_gcloud_changes(cluster) == ["create"]


@pytest.mark.parametrize("fields", [{"failing_verb": "scp"}, {"script": [{"queue_state": "FAILED"}]}])
def test_failed_start_prints_the_delete_command(cluster, capsys, fields):
    fake_tools.update_state(cluster, "tpu", **fields)
    assert main(LAUNCH) == 2
    assert capsys.readouterr().err.splitlines()[-2] == DELETE_HINT


@pytest.mark.parametrize(
    ("key", "agent", "expected_status"),
    [
        ("SHA256:gcloud", "SHA256:other", 2),
        (None, "SHA256:other", 2),
        ("SHA256:gcloud passphrase", None, 2),
        ("SHA256:gcloud passphrase", "SHA256:gcloud", 0),
        ("SHA256:gcloud", None, 0),
    ],
)
def test_ssh_key_is_checked_before_gcloud_runs(cluster, tmp_path, capsys, key, agent, expected_status):
    (tmp_path / ".ssh").mkdir()
    for path, content in ((tmp_path / ".ssh/google_compute_engine", key), (cluster / "agent", agent)):
        if content:
            path.write_text(content)
    fake_tools.update_state(cluster, "tpu", outcome="running")
    assert main(LAUNCH) == expected_status
    assert ("ssh-add " in capsys.readouterr().err) == bool(expected_status)
    assert any(call[0] == "gcloud" for call in fake_tools.read_calls(cluster)) != bool(expected_status)


def test_options_reach_gcloud_and_every_slice(cluster):
    fake_tools.update_state(cluster, "tpu", outcome="running")
    forwarded_flags = ["--reservation=ours", "--service-account=a@b", "--network=n", "--subnetwork=s", "--internal-ips"]
    assert main([*LAUNCH, *forwarded_flags, "--target=v4-16", "--slices=2", "--gcloud=--labels=team=graphs"]) == 0
    calls = fake_tools.read_calls(cluster)
    (create,) = (call for call in calls if "create" in call)
    expected_flags = ["--accelerator-type=v4-16", "--node-count=2", "--autocheckpoint-enabled", "--labels=team=graphs"]
    assert {*forwarded_flags, *expected_flags} <= set(create)
    assert sorted(call[5] for call in calls if "ssh" in call) == [
        "my-slice-0",
        "my-slice-0",
        "my-slice-1",
        "my-slice-1",
    ]
    assert all("--internal-ip" in call for call in calls if {"ssh", "scp"} & set(call))
    assert main([*LAUNCH, "--target=v4-16", "--slices=2", "--internal-ips", "--gcloud-ssh=--tunnel-through-iap"]) == 0
    assert "--internal-ip" not in fake_tools.read_calls(cluster)[-1]


@pytest.mark.parametrize(
    ("accelerator_type", "state", "expected_status", "expected_changes"),
    [
        ("v5litepod-16", "READY", 0, []),
        ("v5litepod-16", "PREEMPTED", 0, ["delete", "create"]),
        ("v6e-8", "PREEMPTED", 2, []),
    ],
)
def test_node_without_a_queued_resource_is_reused_if_it_matches(
    cluster, accelerator_type, state, expected_status, expected_changes
):
    fake_tools.update_state(
        cluster, "tpu", nodes=["my-slice"], type=accelerator_type, node_state=state, outcome="running"
    )
    assert main(LAUNCH) == expected_status
    assert fake_tools.list_gcloud_changes(cluster) == expected_changes


@pytest.mark.slow
def test_workers_stop_on_request_and_resume_after_preemption(
    cluster, config_file, molecules, fake_gcs_server, shell_metacharacters, tmp_path, capsys
):
    data_path = shutil.copy(molecules, tmp_path / f"{shell_metacharacters}.csv")
    command = ["launch", "tpu-vm", str(config_file), "--target=v5e-16", "--zone=z", "--spot", "--skip-checks"]
    command += [f"--env=NOTE={shell_metacharacters}", "--env=JAX_PLATFORMS=cpu", f"--data.path={data_path}"]
    command += ["--run.dir=gs://bucket/run", "--mesh.platform=cpu", "--mesh.data=2", "--checkpoint.every=10"]
    # With a constant learning rate, every attempt reuses the compiled train step whatever its `train.steps`.
    command += ["--optim.warmup=0", "--optim.decay=none", "--train.validate_every=100000"]

    def get_latest_step():
        manifests = [name for name in list(fake_gcs_server.objects) if name.endswith("manifest.json")]
        return max((int(name.split("/")[2]) for name in manifests), default=0)

    def read_worker_files(name):
        return [path.read_text() for path in sorted(cluster.glob(f"slice/*/shardgraph-jobs/*/{name}"))]

    try:
        assert main([*command, "--train.steps=100000"]) == 0
        (stop_command,) = re.findall("To stop it: (.*)", capsys.readouterr().err)
        wait_until(get_latest_step)
        subprocess.run(shlex.split(stop_command), check=True)
        wait_until(lambda: read_worker_files("status") == ["143\n"] * 2)
        assert all("/venv/site/shardgraph/" in log for log in read_worker_files("log"))

        stopped_step = get_latest_step()
        step_count = stopped_step + 100
        watcher = start_cli(*command, f"--train.steps={step_count}", "--watch", "--poll-seconds=1", cwd=tmp_path)
        wait_until(lambda: get_latest_step() > stopped_step)
        fake_tools.update_state(cluster, "tpu", queue_state="SUSPENDING")
        for pid in read_worker_files("pid"):
            os.kill(int(pid), signal.SIGTERM)
        wait_until(lambda: len(read_worker_files("status")) == 2)
        fake_tools.update_state(cluster, "tpu", queue_state="SUSPENDED")
        assert "has finished" in wait_for_exit(watcher).stderr
    finally:
        if not read_worker_files("status"):
            for pid in read_worker_files("pid"):
                os.kill(int(pid), signal.SIGKILL)
    assert fake_tools.list_gcloud_changes(cluster) == ["create", "delete", "create"]
    rows = map(json.loads, fake_gcs_server.get("run/metrics.jsonl").splitlines())
    assert [row["step"] for row in rows if "loss" in row] == list(range(1, step_count + 1))
    assert not list(tmp_path.rglob("injected"))
