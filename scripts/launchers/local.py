"""Several processes on this machine, which communicate over loopback."""

import argparse
import os
import queue
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from shardgraph.parallel.chips import CPU
from shardgraph.parallel.config import MeshConfig
from shardgraph.parallel.environment import (
    COORDINATOR_VARIABLE,
    LAUNCHER_PID_VARIABLE,
    LOOPBACK_ADDRESS,
    PROCESS_COUNT_VARIABLE,
    PROCESS_ID_VARIABLE,
)
from shardgraph.parallel.machine import ClusterSpec, create_cluster_spec
from shardgraph.scripts.arguments import parse_count
from shardgraph.scripts.launchers.job import CONFIG_FILE, SHARDGRAPH_COMMAND, Job
from shardgraph.scripts.launchers.preflight import run_preflight
from shardgraph.scripts.launchers.shell import Shell, print_status

# After one process has failed, the others normally exit by themselves within this time.
_GRACE_PERIOD_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--processes", type=parse_count, default=2, help="the process count; with GPUs, one for each (default: 2)"
    )


def launch_job(job: Job, options: argparse.Namespace) -> int:
    """Runs `job` in `options.processes` child processes, and returns the first nonzero exit status, or 0."""
    run_preflight(job, options, _get_cpu_cluster(job.config.mesh, options.processes) if job.config else None)
    shell = Shell(options.dry_run)
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as probe:
        address = f"{LOOPBACK_ADDRESS}:{probe.getsockname()[1]}"
    job_variables = {COORDINATOR_VARIABLE: address, PROCESS_COUNT_VARIABLE: str(options.processes)}
    with TemporaryDirectory() as directory:
        job = job.add_import_path(Path(directory), shares_file_system=True)
        job.write_packages(Path(directory), shell)
        environments = [
            {**job.environment, **job_variables, PROCESS_ID_VARIABLE: str(index), "JAX_LOCAL_DEVICE_IDS": str(index)}
            for index in range(options.processes)
        ]
        config_file = Path(directory, CONFIG_FILE)
        command = [*SHARDGRAPH_COMMAND, *job.make_arguments(config_file)]
        if job.config:
            shell.write_file(config_file, job.config_yaml)
        if not shell.dry_run:
            return _run_processes(command, environments)
    for environment in environments:
        assignments = [f"{name}={value}" for name, value in environment.items()]
        shell.print_lines(f"{shlex.join(['env', *assignments, *command])} &")
    return 0


def _get_cpu_cluster(mesh: MeshConfig, process_count: int) -> ClusterSpec | None:
    """Returns the CPU devices of `process_count` processes under `mesh`, or None if they may use accelerators."""
    has_accelerator_plugin = find_spec("jax_plugins") or find_spec("libtpu")
    if has_accelerator_plugin and not (mesh.cpu_devices or mesh.platform == "cpu"):
        return None
    return create_cluster_spec(CPU, process_count * (mesh.cpu_devices or mesh.count_devices_per_process(process_count)))


def _run_processes(command: list[str], environments: list[dict[str, str]]) -> int:
    """Runs `command` once in each of `environments`, and returns the first nonzero exit status, or 0."""
    children: list[subprocess.Popen[bytes]] = []
    exited_indices: queue.SimpleQueue[int] = queue.SimpleQueue()

    def forward_signal(signal_number: int, _: object = None) -> None:
        for child in children:
            child.send_signal(signal_number)

    def monitor_child(index: int) -> None:
        _forward_stderr(index, children[index].stderr)
        children[index].wait()
        exited_indices.put(index)

    with ExitStack() as cleanup:
        for index, environment in enumerate(environments):
            child = subprocess.Popen(
                command,
                env=os.environ | environment | {LAUNCHER_PID_VARIABLE: str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                # Outside the terminal's process group, so that each child receives a Ctrl-C once, from this process.
                start_new_session=True,
            )
            children.append(cleanup.enter_context(child))
            cleanup.callback(child.kill)
            threading.Thread(target=monitor_child, args=(index,), daemon=True).start()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handler = signal.signal(signal_number, forward_signal)
            cleanup.callback(signal.signal, signal_number, previous_handler)

        status = 0
        with suppress(queue.Empty):
            for _ in children:
                index = exited_indices.get(timeout=_GRACE_PERIOD_SECONDS if status else None)
                return_code = children[index].returncode
                if return_code < 0 and not status:
                    # A killed process cannot report its failure, and the others would only report a lost connection.
                    forward_signal(signal.SIGKILL)
                    print_status(f"Process {index} was terminated by {signal.Signals(-return_code).name}.")
                status = status or (128 - return_code if return_code < 0 else return_code)
        return status


def _forward_stderr(process_index: int, stream: IO[bytes] | None) -> None:
    """Copies each line of `stream` to stderr, prefixed with `process_index`."""
    with suppress(ValueError):  # The stream is closed during cleanup.
        for line in stream or ():
            with suppress(OSError):
                sys.stderr.write(f"[{process_index}] {line.decode(errors='replace')}")
                sys.stderr.flush()
