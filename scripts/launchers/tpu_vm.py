"""TPU VMs, queued or reused through gcloud.

Workers run detached. A preempted slice cannot start again, so it is deleted and queued again.
"""

import argparse
import re
import shlex
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardgraph.common.errors import InputError
from shardgraph.parallel.environment import CLUSTER_VARIABLE, EXIT_USAGE_ERROR
from shardgraph.scripts.arguments import parse_count
from shardgraph.scripts.launchers.bundle import PYTHON_VERSION, Bundle
from shardgraph.scripts.launchers.job import CONFIG_FILE, Job
from shardgraph.scripts.launchers.preflight import run_preflight
from shardgraph.scripts.launchers.shell import CommandError, Shell, print_hint, print_status
from shardgraph.scripts.launchers.ssh_agent import check_ssh_key
from shardgraph.scripts.launchers.tpu_slices import TPU_API_NAMES, SliceState, TpuSlices
from shardgraph.scripts.launchers.tpu_target import count_hosts, parse_tpu_target

_MAX_FAILED_POLLS = 30
# The outcomes that end a watch, each with its exit status and its description.
_FINAL_OUTCOMES = {
    "0": (0, "has finished"),
    "stopped": (0, "was stopped"),
    str(EXIT_USAGE_ERROR): (EXIT_USAGE_ERROR, "failed with an input error: see its log"),
    "deleted": (EXIT_USAGE_ERROR, "lost its slice, which was deleted"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", "--accelerator", required=True, help="one slice: v4-N, v5e-N, v5p-N or v6e-N")
    parser.add_argument("--slices", type=parse_count, default=1, help="the slice count (default: 1)")
    parser.add_argument("--zone", required=True, help="the zone of the slices")
    parser.add_argument("--project", help="the Google Cloud project (default: gcloud's)")
    parser.add_argument("--name", help="the slice to reuse or create (default: derived from run.dir)")
    capacity = parser.add_mutually_exclusive_group()
    capacity.add_argument("--spot", action="store_true", help="use Spot VMs")
    capacity.add_argument("--reserved", action="store_true", help="use any of the project's reservations")
    capacity.add_argument("--reservation", help="use this reservation")
    parser.add_argument("--service-account", help="the workers' service account, which must write the run directory")
    parser.add_argument("--network", help="the VPC network of the workers")
    parser.add_argument("--subnetwork", help="the subnetwork of the workers")
    parser.add_argument("--internal-ips", action="store_true", help="give the workers no external address")
    parser.add_argument(
        "--gcloud", action="append", default=[], metavar="FLAG", help="a flag for queued-resources create"
    )
    parser.add_argument(
        "--gcloud-ssh", action="append", default=[], metavar="FLAG", help="a flag for tpu-vm ssh and scp"
    )
    parser.add_argument("--watch", action="store_true", help="keep polling, and restart after a preemption or a crash")
    parser.add_argument("--poll-seconds", type=float, default=60, help="the polling interval (default: 60)")
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=20,
        help="the limit on restarts with no new checkpoint, with --watch (default: 20)",
    )


def launch_job(job: Job, options: argparse.Namespace) -> int:
    """Starts `job` on the slices that `options` describe. With `options.watch`, it returns the job's exit status."""
    slice_spec = parse_tpu_target(options.target)
    bundle = Bundle.from_job(job)
    name = options.name or job.name
    if slice_spec.device_spec not in TPU_API_NAMES:
        raise InputError(f"--target={options.target} is offered only on GKE. Use `shardgraph launch gke`.")
    if not re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", name):
        raise InputError(f"--name is {name!r}; expected lower-case letters, digits and hyphens.")
    shell = Shell(options.dry_run)
    if count_hosts(slice_spec) > 1 and not shell.dry_run:
        check_ssh_key(options.gcloud_ssh)
    run_preflight(job, options, slice_spec.with_slices(options.slices))
    slices = TpuSlices(shell, options, name, slice_spec)
    deployment = _Deployment(slices, job, _write_archive(bundle, shell))

    state = slices.get_state()
    # Printed before the request, which can be accepted although gcloud fails or is interrupted.
    deployment.print_delete_commands()
    try:
        deployment.request_slices(state)
        if options.watch and not shell.dry_run:
            return deployment.watch_job()
        deployment.start_job()
        return 0
    finally:
        if not shell.dry_run:
            deployment.print_delete_commands()


@dataclass(frozen=True)
class _Deployment:
    """Installs, starts and watches `job` on `slices`, from the local file `archive`."""

    slices: TpuSlices
    job: Job
    archive: Path

    @property
    def remote_directory(self) -> str:
        """The job's directory on each worker, relative to the home directory."""
        return f"shardgraph-jobs/{self.job.name}"

    def print_delete_commands(self) -> None:
        for command in self.slices.make_delete_commands():
            print_hint("delete", command)

    def request_slices(self, state: SliceState) -> None:
        """Queues the slices unless, in `state`, they exist or are pending."""
        shell = self.slices.shell
        is_lost = state in (SliceState.LOST, SliceState.DELETED_BY_USER)
        shell.print_comment("If it was preempted or has failed:")
        if is_lost or shell.dry_run:
            self.slices.delete_slices()
        shell.print_comment("Then, or if there is none:")
        if is_lost or state is SliceState.ABSENT:
            self.slices.create_slices()

    def start_job(self) -> None:
        """Waits for the slices, installs the job on every worker, and starts it."""
        slices = self.slices
        shell = slices.shell
        shell.print_comment("When it is ready:")
        if not shell.dry_run:
            self._wait_until_ready()
        with ThreadPoolExecutor(1 if shell.dry_run else len(slices.node_names)) as pool:
            list(pool.map(self._install_job, slices.node_names))
            list(pool.map(self._start_workers, slices.node_names))
        stop_script = f"cd {self.remote_directory} && touch stopped && {{ flock -n ../lock true || kill $(cat pid); }}"
        follow_script = f"tail -F {self.remote_directory}/log"
        print_hint("follow", slices.make_ssh_command(slices.node_names[0], follow_script, worker="0"))
        print_hint("stop", slices.make_ssh_command(slices.node_names[0], stop_script))

    def watch_job(self) -> int:
        """Starts the job, restarts it after each failure, and returns an exit status when it ends."""
        options = self.slices.options
        failure_count = 0
        checkpoints = self._list_checkpoints()
        print_status("Watching. Ctrl-C ends the watch, and leaves the job and its slices as they are.")
        while True:
            try:
                if failure_count:
                    self.request_slices(self._query_with_retries(self.slices.get_state))
                self.start_job()
                while (outcome := self._query_with_retries(self._get_outcome)) == "running":
                    time.sleep(options.poll_seconds)
            except _SliceDeletedError:
                outcome = "deleted"
            except CommandError as error:
                outcome = str(error)
            if outcome in _FINAL_OUTCOMES:
                status, description = _FINAL_OUTCOMES[outcome]
                print_status(f"The job {description}.")
                return status
            previous_checkpoints = checkpoints
            checkpoints = self._list_checkpoints() or previous_checkpoints
            failure_count = failure_count + 1 if checkpoints == previous_checkpoints else 1
            if failure_count > options.max_restarts:
                raise InputError(
                    f"Not restarting after {failure_count} failure(s) with no new checkpoint: "
                    f"--max-restarts={options.max_restarts}. Last outcome: {outcome}"
                )
            print_status(f"Restarting ({outcome}).")
            time.sleep(options.poll_seconds)

    def _wait_until_ready(self) -> None:
        slices = self.slices
        printed_message = None
        while (state := self._query_with_retries(slices.get_state)) is SliceState.PENDING:
            if slices.status_message != printed_message:
                printed_message = slices.status_message
                print_status(f"Waiting for {slices.name}: {printed_message}.")
            time.sleep(slices.options.poll_seconds)
        if state is SliceState.LOST:
            raise CommandError(f"{slices.name} is {slices.status_message}.")
        if state is not SliceState.READY:
            raise _SliceDeletedError(f"{slices.name} was deleted before it was ready.")

    def _install_job(self, node_name: str) -> None:
        # The lock gives one job at a time the chips. Its timeout outlasts the workers of a job that has just failed.
        wait_for_lock = "flock -w 30 ../lock true || { echo 'A job is still running on this slice.' >&2; exit 1; }"
        install = f"tar -xzf ~/{self.archive.name} && rm -f status stopped && bash install.sh"
        script = f"mkdir -p {self.remote_directory} && cd {self.remote_directory} || exit; {wait_for_lock}; {install}"
        self.slices.shell.run_command(*self.slices.make_scp_command(node_name, str(self.archive)))
        self.slices.shell.run_command(*self.slices.make_ssh_command(node_name, script))

    def _start_workers(self, node_name: str) -> None:
        script = f"cd {self.remote_directory} && setsid --fork flock -n ../lock bash run.sh >>log 2>&1 </dev/null"
        self.slices.shell.run_command(*self.slices.make_ssh_command(node_name, script))

    def _get_outcome(self) -> str:
        """Returns running, stopped, deleted, lost, or the exit status of the first worker."""
        slices = self.slices
        state = slices.get_state()
        if state is not SliceState.READY:
            return {SliceState.PENDING: "running", SliceState.LOST: "lost"}.get(state, "deleted")
        # Maintenance can replace a worker's disk.
        script = (
            f"cd {self.remote_directory} 2>/dev/null || {{ echo lost; exit; }}; "
            "if ! flock -n ../lock true; then echo running; "
            "elif [ -e stopped ]; then echo stopped; "
            "else cat status 2>/dev/null || echo lost; fi"
        )
        command = slices.make_ssh_command(slices.node_names[0], script, worker="0")
        return slices.shell.run_command(*command, capture_output=True)

    def _list_checkpoints(self) -> str:
        """Returns a listing that changes with each checkpoint, or "" if there is none or gcloud fails."""
        from shardgraph.train.persistence.storage import MANIFEST_FILE

        if self.job.config:
            with suppress(CommandError):
                pattern = f"{self.job.config.run_dir.rstrip('/')}/**/{MANIFEST_FILE}"
                return self.slices.shell.run_command("gcloud", "storage", "ls", pattern, capture_output=True)
        return ""

    def _query_with_retries[Value](self, query: Callable[[], Value]) -> Value:
        """Returns the result of `query`. A failure of gcloud is retried, and does not count as a restart."""
        for _ in range(_MAX_FAILED_POLLS):
            try:
                return query()
            except CommandError as error:
                print_status(str(error))
                time.sleep(self.slices.options.poll_seconds)
        raise ConnectionError(f"gcloud failed {_MAX_FAILED_POLLS} times in a row. The job may still be running.")


class _SliceDeletedError(InputError):
    """The user deleted the slices, so they are not requested again."""


def _write_archive(bundle: Bundle, shell: Shell) -> Path:
    """Writes `bundle` and the workers' scripts through `shell`, and returns the path of their tar archive."""
    name = bundle.job.name
    directory = bundle.job.output_directory
    bundle.write_files(directory / "bundle", shell)
    shell.write_file(directory / "bundle/install.sh", _make_install_script(bundle))
    shell.write_file(directory / "bundle/run.sh", _make_run_script(bundle.job))
    archive = directory / f"{name}.tar.gz"
    shell.print_comment(f"{archive} is an archive of {directory / 'bundle'}.")
    if not shell.dry_run:
        shutil.make_archive(str(directory / name), "gztar", directory / "bundle")
    return archive


def _make_install_script(bundle: Bundle) -> str:
    return f"""#!/bin/bash
set -e
{bundle.job.export_lines}# The image's Python is too old, so uv installs another.
python3 -m pip install --quiet --user uv
[ -x ../venv/bin/python ] || python3 -m uv venv --quiet --python {PYTHON_VERSION} ../venv
python3 -m uv pip install --quiet --python ../venv/bin/python --constraint constraints.txt \\
    --reinstall-package shardgraph {bundle.pip_arguments}
"""


def _make_run_script(job: Job) -> str:
    return f"""#!/bin/bash
{job.export_lines}{CLUSTER_VARIABLE}=gcetpu ../venv/bin/shardgraph {shlex.join(job.make_arguments(CONFIG_FILE))} &
echo $! >pid
wait $!
echo $? >status
"""
