"""Starts `jax.distributed`, and exchanges Python objects between the processes of a job.

Cluster detection runs only if an environment variable requests it. Every process must call the collectives of this
module in the same order.
"""

import atexit
import itertools
import json
import os
import signal
import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import jax

from shardgraph.parallel import failure
from shardgraph.parallel.config import MeshError
from shardgraph.parallel.environment import (
    CLUSTER_VARIABLE,
    COORDINATOR_VARIABLE,
    LAUNCHER_PID_VARIABLE,
    PROCESS_COUNT_VARIABLE,
    PROCESS_ID_VARIABLE,
    is_single_host_job,
)
from shardgraph.parallel.jax_internals import get_distributed_state, register_loopback_cpu_backend

# A killed process is detected after at most this time. JAX's default is 100 s.
_HEARTBEAT_TIMEOUT_SECONDS = 15
_BARRIER_TIMEOUT_SECONDS = 3600
_BARRIER_POLL_SECONDS = 0.05
_collective_ids = itertools.count()


def start_processes(*, replace_handlers: bool = False) -> None:
    """Joins the multi-process job that the `SHARDGRAPH_*` environment variables describe.

    Does nothing if they describe none, or if `jax.distributed` is already initialized. Otherwise it changes
    process-wide state, so that one failing process ends the job and leaves no other waiting in a collective:

    - It sets `sys.excepthook` and the handlers of SIGTERM and SIGINT, each only if it has Python's default value.
    - It turns off JAX's preemption service, which would take over SIGTERM.
    - It adds `--xla_gpu_shard_autotuning=false` to `XLA_FLAGS`, if a JAX plugin is installed and the flag is not set.
    - It registers a barrier to run at interpreter exit.

    Args:
        replace_handlers: Whether to replace a custom `sys.excepthook` and custom signal handlers too.
    """
    coordinator_address = os.environ.get(COORDINATOR_VARIABLE)
    detection_method = os.environ.get(CLUSTER_VARIABLE)
    if not (coordinator_address or detection_method) or jax.distributed.is_initialized():
        return
    # The training loop handles SIGTERM, in the same way for one process and for many.
    jax.config.update("jax_enable_preemption_service", False)
    _disable_sharded_autotuning()
    if LAUNCHER_PID_VARIABLE in os.environ:
        failure.start_launcher_monitor(int(os.environ[LAUNCHER_PID_VARIABLE]))

    signal_numbers = failure.list_replaceable_signals(include_custom=replace_handlers)
    for signal_number in signal_numbers:
        # A Python handler could not run until every process has joined.
        signal.signal(signal_number, signal.SIG_DFL)
    if coordinator_address:
        _connect_to_coordinator(coordinator_address)
    else:
        jax.distributed.initialize(
            cluster_detection_method=None if detection_method == "auto" else detection_method,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    failure.install_abort_handlers(signal_numbers, replace_excepthook=replace_handlers)
    stop_failure_monitor = failure.start_failure_monitor()

    @atexit.register
    def leave_job() -> None:
        if jax.distributed.is_initialized():
            failure.abort_on_uncaught_exception()
            # JAX's shutdown barrier, which runs next, would time out on a process that is still writing its results.
            wait_at_barrier()
        stop_failure_monitor()


def _disable_sharded_autotuning() -> None:
    """Stops XLA from sharding GPU autotuning over the processes, which waits 24 hours for one that had a cache hit."""
    flags = os.environ.get("XLA_FLAGS", "")
    if find_spec("jax_plugins") and "xla_gpu_shard_autotuning" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def _connect_to_coordinator(address: str) -> None:
    try:
        process_count = int(os.environ[PROCESS_COUNT_VARIABLE])
        process_index = int(os.environ[PROCESS_ID_VARIABLE])
    except (KeyError, ValueError):
        raise MeshError(
            f"{COORDINATOR_VARIABLE} is set, so {PROCESS_COUNT_VARIABLE} and {PROCESS_ID_VARIABLE} must be integers; "
            f"got {os.environ.get(PROCESS_COUNT_VARIABLE)!r} and {os.environ.get(PROCESS_ID_VARIABLE)!r}."
        ) from None
    use_loopback = is_single_host_job()
    jax.distributed.initialize(
        address,
        process_count,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if use_loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
    )
    if use_loopback:
        register_loopback_cpu_backend(broadcast_from_primary)


def get_process_count() -> int:
    """Returns the number of processes in the job, without initializing a JAX backend."""
    return get_distributed_state().num_processes


def get_process_index() -> int:
    """Returns this process's ID at the coordinator, which can differ from `jax.process_index()`."""
    return get_distributed_state().process_id


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes the run directory and the log messages."""
    return get_process_index() == 0


def all_gather_object(value: Any) -> list[Any]:
    """Returns the `value` of every process, in process order. With several processes, values pass through JSON.

    Raises:
        TimeoutError: A process did not make the same call within an hour.
    """
    process_count = get_process_count()
    if process_count == 1:
        return [value]
    client = get_distributed_state().client
    key_prefix = f"shardgraph/shared/{next(_collective_ids)}"
    client.key_value_set(f"{key_prefix}/{get_process_index()}", json.dumps(value))
    # Polls, because Python cannot handle a signal inside a blocking call.
    for _ in range(int(_BARRIER_TIMEOUT_SECONDS / _BARRIER_POLL_SECONDS)):
        entries = dict(client.key_value_dir_get(key_prefix))
        if len(entries) == process_count:
            return [json.loads(entries[f"{key_prefix}/{process_index}"]) for process_index in range(process_count)]
        time.sleep(_BARRIER_POLL_SECONDS)
    raise TimeoutError(
        f"Barrier timed out after {_BARRIER_TIMEOUT_SECONDS} s: {len(entries)} of {process_count} processes arrived."
    )


def wait_at_barrier() -> None:
    """Blocks until every process has made this call."""
    all_gather_object(None)


def broadcast_from_primary[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on the primary process only, and returns its JSON-serializable result on every process."""
    return all_gather_object(function() if is_primary_process() else None)[0]


def require_agreement(values: Mapping[str, Any]) -> None:
    """Raises `MeshError` on every process if `values` differ between processes. The message names the first key."""
    primary_values, *other_values = all_gather_object(dict(values))
    for process_index, actual_values in enumerate(other_values, start=1):
        for key, expected in primary_values.items():
            if actual_values.get(key) != expected:
                raise MeshError(
                    f"The processes disagree on {key}: process 0 has {expected}, "
                    f"and process {process_index} has {actual_values.get(key)}."
                )
