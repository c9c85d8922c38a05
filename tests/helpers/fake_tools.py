"""Fakes of gcloud, kubectl, Slurm and the other tools that the launchers call. Scripts run on this machine.

The fakes of gcloud and Slurm accept only flags that their vendors document. All keep their state in the directory
$FAKE_CLUSTER, which the functions here take as `cluster`. As with the actual tools, `kubectl apply` and `sbatch` only
submit: a test then plays the scheduler with `simulate_job_set` or `run_slurm_job`.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

_WORKER_COUNT = 2
_SSH_SWITCHES = "internal-ip tunnel-through-iap"
# The flags that take a value, and the switches, of each gcloud command.
_GCLOUD_FLAGS = {
    ("queued-resources", "create"): (
        "accelerator-type runtime-version node-id node-count node-prefix reservation service-account network "
        "subnetwork labels",
        "spot reserved internal-ips autocheckpoint-enabled",
    ),
    ("queued-resources", "describe"): ("", ""),
    ("queued-resources", "delete"): ("", "force"),
    ("tpu-vm", "describe"): ("", ""),
    ("tpu-vm", "delete"): ("", ""),
    ("tpu-vm", "ssh"): ("worker command", _SSH_SWITCHES),
    ("tpu-vm", "scp"): ("worker", _SSH_SWITCHES),
}
_ALPHA_FLAGS = ("reservation", "autocheckpoint_enabled", "tunnel_through_iap")
_SBATCH_FLAGS = (
    "job-name nodes ntasks ntasks-per-node gpus-per-node cpus-per-task mem-per-cpu signal output open-mode time"
)


def install_tools(cluster):
    """Writes the fake executables to `cluster`, and returns the environment in which they shadow the actual ones."""
    (cluster / "bin").mkdir(parents=True)
    for tool in _TOOLS:
        # The fakes need only the standard library, and start faster without `site`.
        (cluster / "bin" / tool).write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" {tool} "$@"\n')
        (cluster / "bin" / tool).chmod(0o755)
    return {"PATH": f"{cluster / 'bin'}:{os.environ['PATH']}", "FAKE_CLUSTER": str(cluster)}


def read_calls(cluster):
    """Returns the command line of every call to a fake, in order."""
    return [json.loads(line) for line in (cluster / "calls").read_text().splitlines()]


def list_gcloud_changes(cluster):
    """Returns the verbs of gcloud's create and delete calls, in order."""
    gcloud_calls = [call for call in read_calls(cluster) if call[0] == "gcloud"]
    return [verb for call in gcloud_calls for verb in call[:6] if verb in ("create", "delete")]


def read_state(cluster, name):
    """Returns the state `name` ("tpu", "slurm" or "failures"), which is empty until it is first updated."""
    path = cluster / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def update_state(cluster, name, /, **fields):
    """Atomically merges `fields` into the state `name`."""
    temporary_path = cluster / f"{name}.{os.getpid()}.partial"
    temporary_path.write_text(json.dumps(read_state(cluster, name) | fields))
    temporary_path.replace(cluster / f"{name}.json")


def inject_failures(cluster, tool, messages):
    """Makes the next calls of kubectl, sbatch or scontrol fail with `messages` in turn. None lets a call succeed."""
    update_state(cluster, "failures", **{tool: messages})


def simulate_job_set(cluster, events):
    """Applies the failure policies of the submitted JobSet to `events`, as the Job and JobSet controllers do.

    Args:
        cluster: The state directory.
        events: Each is "pending" for a poll at which the pods are unschedulable, "preempted" for a pod that is
            evicted and killed, or the exit status of the first pod that exits.

    Returns:
        The final state, and the number of restarts that counted toward `maxRestarts`.
    """
    import yaml

    spec = yaml.safe_load((cluster / "jobset.yaml").read_text())["spec"]
    job_spec = spec["replicatedJobs"][0]["template"]["spec"]
    restart_count = 0
    for event in events:
        if event == 0:
            return "Completed", restart_count
        failure = _get_job_failure(job_spec, event)
        if failure is None:
            continue
        action = _get_job_set_action(spec["failurePolicy"]["rules"], *failure)
        if action == "RestartJobSetAndIgnoreMaxRestarts":
            continue
        if action == "FailJobSet" or restart_count >= spec["failurePolicy"]["maxRestarts"]:
            return "Failed", restart_count
        restart_count += 1
    return "Active", restart_count


def _get_job_failure(job_spec, event):
    """Returns the reason and the message with which `event` fails a Job, or None if it does not."""
    if event == "pending":
        # A deadline also runs while the pods are unschedulable.
        return ("DeadlineExceeded", "") if "activeDeadlineSeconds" in job_spec else None
    exit_code = 137 if event == "preempted" else event
    for index, rule in enumerate(job_spec["podFailurePolicy"]["rules"]):
        assert rule["action"] == "FailJob"
        suffix = f"matching FailJob rule at index {index}"
        if event == "preempted" and {"type": "DisruptionTarget", "status": "True"} in rule.get("onPodConditions", []):
            return "PodFailurePolicy", f"Pod default/pod has condition DisruptionTarget {suffix}"
        if exit_code in rule.get("onExitCodes", {}).get("values", []):
            return "PodFailurePolicy", f"Container main for pod default/pod failed with exit code {exit_code} {suffix}"
    assert job_spec["backoffLimit"] == 0
    return "BackoffLimitExceeded", "Job has reached the specified backoff limit"


def _get_job_set_action(rules, reason, message):
    for rule in rules:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if reason in rule["onJobFailureReasons"] and any(re.search(pattern, message) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"


def run_slurm_job(cluster, events=None):
    """Runs the batch script of the last submitted job until it exits without being requeued.

    Args:
        cluster: The state directory.
        events: None to run the tasks. Otherwise, what happens at each poll of the scheduler: "pending" if no nodes
            are free, or else a dict that replaces the tasks. It has their exit `status`, and optionally the path of
            a `checkpoint` that they write, and `preempted`, with which Slurm kills and requeues the job by itself.

    Returns:
        The exit status of each attempt.
    """
    job = read_state(cluster, "slurm")
    statuses = []
    for event in [None] * 5 if events is None else events:
        if event == "pending":
            continue
        is_requeued = bool(event and event.get("preempted") and job["is_requeueable"])
        update_state(cluster, "slurm", event=event, is_requeued=is_requeued)
        environment = job["environment"] | {"SLURM_RESTART_COUNT": str(len(statuses))}
        with Path(job["directory"], job["output"]).open("a") as log:
            result = subprocess.run(
                ["bash", job["script"]], cwd=job["directory"], env=environment, stdout=log, stderr=log
            )
        statuses.append(result.returncode)
        if not read_state(cluster, "slurm")["is_requeued"]:
            break
    return statuses


def _parse_flags(arguments, value_flags, switches=""):
    """Returns the options and the positional arguments, and fails on a flag outside `value_flags` and `switches`."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in value_flags.split():
        parser.add_argument(f"--{flag}")
    for flag in switches.split():
        parser.add_argument(f"--{flag}", action="store_true")
    options, positionals = parser.parse_known_args(arguments)
    assert not any(argument.startswith("-") for argument in positionals), positionals
    return options, positionals


def _exit_on_injected_failure(cluster, tool):
    if messages := read_state(cluster, "failures").get(tool):
        inject_failures(cluster, tool, messages[1:])
        if messages[0]:
            sys.exit(messages[0])


def _run_gcloud(cluster, arguments):
    """Reads and updates the state "tpu". Each describe call applies the next entry of its `script`."""
    tpu = read_state(cluster, "tpu")
    if arguments[:2] == ["storage", "ls"]:
        print(tpu.get("checkpoint", ""))
        return
    is_alpha = arguments[0] == "alpha"
    arguments = arguments[1:] if is_alpha else arguments
    *prefix, group, verb = arguments[:4]
    assert prefix == ["compute", "tpus"]
    value_flags, switches = _GCLOUD_FLAGS[group, verb]
    options, names = _parse_flags(arguments[4:], f"zone project format {value_flags}", f"quiet {switches}")
    assert is_alpha or not any(vars(options).get(name) for name in _ALPHA_FLAGS)
    if verb in ("ssh", "scp"):
        _run_on_workers(cluster, tpu, verb, options, names)
        return
    try:
        _apply_request(cluster, tpu, group, verb, options, names[0])
    finally:
        if verb != "describe" or "script" in tpu:
            update_state(cluster, "tpu", **tpu)


def _apply_request(cluster, tpu, group, verb, options, name):
    if verb == "create":
        assert not tpu.get("nodes") and not tpu.get("queue_state")
        nodes = [options.node_id or f"{options.node_prefix}-{index}" for index in range(int(options.node_count or 1))]
        tpu |= {"nodes": nodes, "type": options.accelerator_type, "queue_state": "ACTIVE", "node_state": "READY"}
        return
    if (group, verb) == ("queued-resources", "describe") and tpu.get("nodes") and tpu.get("script"):
        change = tpu["script"].pop(0)
        if "error" in change:
            sys.exit(change["error"])
        tpu |= change
    exists = tpu.get("queue_state") if group == "queued-resources" else name in tpu.get("nodes", [])
    if not exists:
        sys.exit(f"ERROR: (gcloud.compute.tpus.{group}.{verb}) NOT_FOUND: Resource was not found")
    if verb == "delete":
        tpu |= {"nodes": [], "queue_state": None}
        shutil.rmtree(cluster / "slice", ignore_errors=True)
    elif group == "tpu-vm":
        print(json.dumps({"acceleratorType": tpu["type"], "state": tpu["node_state"]}))
    else:
        state = {"state": tpu["queue_state"], "stateInitiator": tpu.get("initiator", "SERVICE")}
        print(json.dumps({"state": state, "tpu": {"nodeSpec": [{"node": {"acceleratorType": tpu["type"]}}]}}))


def _run_on_workers(cluster, tpu, verb, options, names):
    assert names[-1].removesuffix(":") in tpu["nodes"]
    if tpu["node_state"] != "READY" or tpu.get("failing_verb") == verb:
        sys.exit("ERROR: failed to connect")
    if "outcome" in tpu:  # Nothing is run, and the job is reported in this state.
        print(tpu["outcome"] if options.worker == "0" else "")
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job_environment = os.environ | {"SHARDGRAPH_COORDINATOR": address, "SHARDGRAPH_PROCESSES": str(_WORKER_COUNT)}
    for worker in range(_WORKER_COUNT) if options.worker == "all" else [options.worker]:
        directory = cluster / f"slice/{worker}"
        directory.mkdir(parents=True, exist_ok=True)
        if verb == "scp":
            shutil.copy(names[0], directory)
            continue
        environment = job_environment | {"HOME": str(directory), "SHARDGRAPH_PROCESS_ID": str(worker)}
        if status := subprocess.run(["bash", "-c", options.command], cwd=directory, env=environment).returncode:
            sys.exit(status)


def _run_ssh_add(cluster, arguments):
    """Lists the fingerprint in the file `agent`."""
    assert arguments == ["-l"]
    if not (cluster / "agent").exists():
        sys.exit("The agent has no identities.")
    print(f"256 {(cluster / 'agent').read_text()} comment (ED25519)")


def _run_ssh_keygen(cluster, arguments):
    """Reads a key file that holds its fingerprint, followed by "passphrase" if it has one."""
    tokens = Path(arguments[-1]).read_text().split()
    if "-y" in arguments and "passphrase" in tokens:
        sys.exit("incorrect passphrase supplied to decrypt private key")
    print(f"256 {tokens[0]} comment (ED25519)")


def _run_kubectl(cluster, arguments):
    _exit_on_injected_failure(cluster, "kubectl")
    options, (verb, *_) = _parse_flags(arguments, "namespace filename cascade", "ignore-not-found")
    if verb == "apply":
        shutil.copyfile(options.filename, cluster / "jobset.yaml")
    else:
        assert verb == "delete"
        (cluster / "jobset.yaml").unlink(missing_ok=True)


def _run_python3(cluster, arguments):
    """Unpacks the wheel instead of installing it. Its dependencies are those of this environment."""
    if arguments[:4] != ["-m", "uv", "pip", "install"]:
        return
    venv = Path("../venv").resolve()
    shutil.unpack_archive(arguments[-1].partition("[")[0], venv / "site", "zip")
    code = "import sys, shardgraph.scripts.main as m; print(m.__file__, flush=True); sys.exit(m.command())"
    executable = venv / "bin/shardgraph"
    executable.parent.mkdir(exist_ok=True)
    executable.write_text(f'#!/bin/sh\nPYTHONPATH="{venv}/site" exec "{sys.executable}" -Pc "{code}" "$@"\n')
    executable.chmod(0o755)


def _run_sbatch(cluster, arguments):
    """Queues the job before an injected failure, like a request whose reply times out."""
    options, (script,) = _parse_flags(arguments, _SBATCH_FLAGS, "parsable requeue")
    variables = {"SLURM_JOB_ID": str(os.getpid()), "SLURMD_NODENAME": "127.0.0.1", "SLURM_NTASKS": options.ntasks}
    update_state(
        cluster,
        "slurm",
        name=options.job_name,
        script=script,
        directory=str(Path.cwd()),
        output=options.output,
        is_requeueable=options.requeue,
        environment=os.environ | variables,
    )
    _exit_on_injected_failure(cluster, "sbatch")
    print(f"{os.getpid()};cluster")


def _run_srun(cluster, arguments):
    command_index = arguments.index("bash")
    _parse_flags(arguments[:command_index], "kill-on-bad-exit", "label")
    if event := read_state(cluster, "slurm")["event"]:
        if checkpoint := event.get("checkpoint"):
            Path(checkpoint).mkdir(parents=True)
            Path(checkpoint, "manifest.json").touch()
        if event.get("preempted"):
            os.kill(os.getppid(), signal.SIGTERM)  # The parent is the batch script.
        sys.exit(event["status"])
    ranks = map(str, range(int(os.environ["SLURM_NTASKS"])))
    tasks = [
        subprocess.Popen(arguments[command_index:], env=os.environ | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in ranks
    ]
    update_state(cluster, "slurm", task_pid=tasks[0].pid)
    sys.exit(max(task.wait() for task in tasks))


def _run_scontrol(cluster, arguments):
    assert arguments == ["requeue", os.environ["SLURM_JOB_ID"]]
    _exit_on_injected_failure(cluster, "scontrol")
    update_state(cluster, "slurm", is_requeued=read_state(cluster, "slurm")["is_requeueable"])


_TOOLS = {
    "docker": lambda *_: None,
    "gcloud": _run_gcloud,
    "kubectl": _run_kubectl,
    "python3": _run_python3,
    "sbatch": _run_sbatch,
    "scontrol": _run_scontrol,
    "srun": _run_srun,
    "ssh-add": _run_ssh_add,
    "ssh-keygen": _run_ssh_keygen,
}

if __name__ == "__main__":
    state_directory = Path(os.environ["FAKE_CLUSTER"])
    with (state_directory / "calls").open("a") as call_log:
        print(json.dumps(sys.argv[1:]), file=call_log)
    _TOOLS[sys.argv[1]](state_directory, sys.argv[2:])
