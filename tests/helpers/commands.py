"""Runs the installed `shardgraph` command in child processes that reach nothing but loopback."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

_EXECUTABLE = Path(sys.executable).with_name("shardgraph")
_REPOSITORY_ROOT = Path(__file__).parents[2]
_OFFLINE_WANDB_ENVIRONMENT = {
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


def make_process_order_environment(order):
    """Returns the environment in which process i of `launch local` has the `jax.process_index()` order[i]."""
    hook_directory = str(_REPOSITORY_ROOT / "benchmarks/process_order")
    python_path = os.pathsep.join(filter(None, [hook_directory, os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": python_path, "PROCESS_ORDER": ",".join(map(str, order))}


def make_job_environment(process_count):
    """Returns the variables that `process_count` processes share, with a coordinator on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {"SHARDGRAPH_COORDINATOR": f"127.0.0.1:{port}", "SHARDGRAPH_PROCESSES": str(process_count)}


def start_cli(*arguments, cwd, command_prefix=(), **environment):
    """Starts `command_prefix shardgraph arguments` in `cwd`, with `environment` added and no wandb key."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
    return subprocess.Popen(
        [*command_prefix, _EXECUTABLE, *map(str, arguments)],
        env=inherited | _OFFLINE_WANDB_ENVIRONMENT | {"HOME": str(cwd), "JAX_PLATFORMS": "cpu"} | environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_processes(*argument_lists, cwd):
    """Starts one distributed job in `cwd` without a launcher, with a process for each of `argument_lists`."""
    environment = make_job_environment(len(argument_lists))
    return [
        start_cli(*arguments, cwd=cwd, **environment, SHARDGRAPH_PROCESS_ID=str(index))
        for index, arguments in enumerate(argument_lists)
    ]


def wait_for_exit(process, expected_status=0, timeout_seconds=900):
    """Waits for `process`, asserts its `expected_status` unless that is None, and returns its output."""
    try:
        stdout, stderr = process.communicate(timeout=timeout_seconds)
    finally:
        process.kill()
    assert expected_status is None or process.returncode == expected_status, (process.returncode, stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_cli(*arguments, expected_status=0, **options):
    """Runs `start_cli(*arguments, **options)` to completion, and asserts its `expected_status`."""
    return wait_for_exit(start_cli(*arguments, **options), expected_status)


def read_doc_sections(page):
    """Returns the text of each section of the file `page` in docs/, by its second-level heading."""
    _, *sections = re.split(r"^## ", (_REPOSITORY_ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(section.split("\n", 1) for section in sections)


def run_doc_section(section, directory):
    """Runs the Python and shell code blocks of `section` in order, in `directory`."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            subprocess.run([sys.executable, "-c", code], cwd=directory, check=True)
            continue
        for line in code.splitlines():
            run_cli(*shlex.split(line)[1:], cwd=directory)
            for output_path in re.findall(r"--(?:output|embeddings)=(\S+)", line):
                assert (directory / output_path).stat().st_size


def wait_until(condition, timeout_seconds=300):
    """Polls `condition` until it returns a true value, and fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.02)
