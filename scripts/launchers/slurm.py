"""A Slurm job, which requeues itself when it is preempted or reaches its time limit.

The nodes must have access to this installation, the working directory, the data and the run directory.
"""

import argparse
import shlex
from pathlib import Path

from shardgraph.common.errors import InputError
from shardgraph.parallel.chips import H100
from shardgraph.parallel.environment import (
    COORDINATOR_VARIABLE,
    EXIT_USAGE_ERROR,
    PROCESS_COUNT_VARIABLE,
    PROCESS_ID_VARIABLE,
)
from shardgraph.parallel.machine import ClusterSpec, parse_target
from shardgraph.scripts.arguments import parse_count
from shardgraph.scripts.launchers.job import PYTHON_COMMAND, SHARDGRAPH_COMMAND, Job, compute_digest
from shardgraph.scripts.launchers.preflight import run_preflight
from shardgraph.scripts.launchers.shell import Shell, print_hint, print_status

_GPUS_PER_NODE = 8
_TRANSIENT_SBATCH_PATTERN = "Socket timed out|Unable to contact slurm controller|temporarily unavailable"
# Well under the two minutes between SIGTERM and the time limit, in which the job must also save and requeue.
_DIGEST_TIMEOUT_SECONDS = 20

# A task that is bound to its GPUs uses all that it sees. One that sees the node's GPUs takes that of its local rank.
_TASK_SCRIPT = f"""
export {PROCESS_COUNT_VARIABLE}="$SLURM_NTASKS" {PROCESS_ID_VARIABLE}="$SLURM_PROCID"
gpu_count=${{SLURM_GPUS_PER_TASK##*:}}
IFS=, read -ra visible_gpus <<<"$CUDA_VISIBLE_DEVICES"
if ((${{#visible_gpus[@]}} == 0 || ${{#visible_gpus[@]}} > ${{gpu_count:-1}})); then
    export JAX_LOCAL_DEVICE_IDS="$SLURM_LOCALID"
fi
exec "$@"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--target", "--accelerator", help="h100-N: one task for each GPU, on nodes with 8 GPUs")
    size.add_argument("--processes", type=parse_count, help="the task count; request any GPUs with --sbatch")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="FLAG", help="a flag for sbatch, as in --sbatch=--time=4:00:00"
    )
    parser.add_argument(
        "--max-restarts", type=int, default=20, help="the limit on requeues with no new checkpoint (default: 20)"
    )


def launch_job(job: Job, options: argparse.Namespace) -> int:
    """Submits `job` with the resources in `options`. It does not wait for the job to start."""
    shell = Shell(options.dry_run)
    directory = job.output_directory.absolute()
    cluster = parse_target(options.target) if options.target else None
    resource_flags = _make_resource_flags(cluster, options)
    run_preflight(job, options, cluster)
    job = job.add_import_path(directory, shares_file_system=True)
    job.write_packages(directory, shell)
    # Named by content, so that a later launch cannot change a job that is still in the queue.
    config_file = directory / f"config-{compute_digest(job.config_yaml.encode())}.yaml"
    if job.config:
        shell.write_file(config_file, job.config_yaml)
    shell.write_file(directory / "job.sh", _make_batch_script(job, config_file, options.max_restarts))
    command = [
        "sbatch",
        "--parsable",
        f"--job-name={job.name}",
        *resource_flags,
        "--requeue",
        "--signal=TERM@120",
        f"--output={job.output_directory / 'log'}",
        "--open-mode=append",
        *options.sbatch,
        str(directory / "job.sh"),
    ]
    if not shell.dry_run:
        # Printed before the request, which can be accepted although sbatch fails or is interrupted. For the same
        # reason a transient failure is not retried, which could submit the job twice.
        print_hint("cancel every submission of", ["scancel", f"--name={job.name}"])
    output = shell.run_command(*command, capture_output=True, transient_pattern=_TRANSIENT_SBATCH_PATTERN)
    if not shell.dry_run:
        job_id = output.partition(";")[0]
        print_status(f"Submitted job {job_id}.")
        print_hint("follow", ["tail", "-F", str(directory / "log")])
        print_hint("stop", ["scancel", job_id])
    return 0


def _make_resource_flags(cluster: ClusterSpec | None, options: argparse.Namespace) -> list[str]:
    """Returns the flags for the tasks of `cluster`, and for GPUs, cores and memory unless `options.sbatch` has them."""

    def get_default_flags(flag: str, *overriding_prefixes: str) -> list[str]:
        is_overridden = any(user_flag.startswith(overriding_prefixes) for user_flag in options.sbatch)
        return [] if is_overridden else [flag]

    flags = get_default_flags(f"--cpus-per-task={8 if cluster else 4}", "--cpus-per-", "-c")
    flags += get_default_flags("--mem-per-cpu=4G", "--mem=", "--mem-per-")
    if cluster is None:
        return [f"--ntasks={options.processes}", *flags]
    if cluster.device_spec is not H100:
        raise InputError(f"With Slurm, --target must be h100-N, not {options.target}. Otherwise pass --processes.")
    tasks_per_node = min(cluster.device_count, _GPUS_PER_NODE)
    gpu_flags = get_default_flags(f"--gpus-per-node={tasks_per_node}", "--gpus", "--gres=", "-G")
    return [
        f"--nodes={cluster.device_count // tasks_per_node}",
        f"--ntasks-per-node={tasks_per_node}",
        *gpu_flags,
        *flags,
    ]


def _make_batch_script(job: Job, config_file: Path, max_restarts: int) -> str:
    """Returns a script that runs `job`, and requeues it up to `max_restarts` times without a new checkpoint.

    The count is in a file beside `config_file`, because SLURM_RESTART_COUNT cannot be reset.
    """
    command = [*SHARDGRAPH_COMMAND, *job.make_arguments(config_file)]
    digest_command = ["true"]
    if job.config:
        digest_module = "shardgraph.scripts.launchers.checkpoint_digest"
        digest_command = ["timeout", str(_DIGEST_TIMEOUT_SECONDS), *PYTHON_COMMAND, "-m", digest_module]
        digest_command.append(job.config.run_dir)
    return f"""#!/bin/bash
{job.export_lines}# This script and task 0 both run on the first node. The port is below Linux's ephemeral range.
export {COORDINATOR_VARIABLE}="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))"
# In some releases of Slurm, srun does not inherit this from sbatch.
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"

compute_checkpoint_digest() {{ {shlex.join(digest_command)}; }}
state_file={shlex.quote(str(config_file.parent))}/failures-$SLURM_JOB_ID
if ((${{SLURM_RESTART_COUNT:-0}} == 0)) || [ ! -s "$state_file" ]; then
    echo "0 $(compute_checkpoint_digest)" >"$state_file"
fi
read -r failure_count digest <"$state_file"

srun --label --kill-on-bad-exit=0 bash -c {shlex.quote(_TASK_SCRIPT)} task {shlex.join(command)}
status=$?
if ((status == 0 || status == {EXIT_USAGE_ERROR})); then
    exit "$status"
fi

# The digest is empty if the run directory cannot be listed, which is no progress.
new_digest=$(compute_checkpoint_digest)
if [ -n "$new_digest" ] && [ "$new_digest" != "$digest" ]; then
    failure_count=0
    digest=$new_digest
fi
failure_count=$((failure_count + 1))
echo "$failure_count $digest" >"$state_file" || exit "$status"
if ((failure_count > {max_restarts})); then
    echo "Not requeueing after $failure_count failure(s) with no new checkpoint: --max-restarts={max_restarts}." >&2
    exit "$status"
fi
for delay in 0 1 5 15; do
    sleep "$delay"
    scontrol requeue "$SLURM_JOB_ID" && break
done
exit "$status"
"""
