"""Failure propagation: when one process of a job fails, every process exits with the same status.

The first process to fail stores its exit status in the coordinator's key-value store, which the others poll.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

import jax

from shardgraph.parallel.environment import EXIT_RETRYABLE
from shardgraph.parallel.jax_internals import get_distributed_state

_POLL_SECONDS = 0.2
_EXIT_STATUS_KEY = "shardgraph/failure"
# Never released: the first thread to acquire it ends the process.
_exit_lock = threading.RLock()


def abort_job(status: int, message: str) -> NoReturn:
    """Ends every process of the job. It can be called from any thread.

    Args:
        status: The exit status. If another process has already failed, its status is used instead.
        message: Printed to standard error, by the first process to fail only.
    """
    _exit_lock.acquire()
    state = get_distributed_state()
    if state.num_processes > 1:
        try:
            state.client.key_value_set(_EXIT_STATUS_KEY, str(status))
        except jax.errors.JaxRuntimeError:
            if (first_status := _read_exit_status()) is not None:
                _exit_process(first_status)
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
    _exit_process(status)


def list_replaceable_signals(*, include_custom: bool) -> list[signal.Signals]:
    """Returns those of SIGTERM and SIGINT that have Python's default handler, or both if `include_custom`."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can set a handler.
        return []
    return [
        signal_number
        for signal_number in (signal.SIGTERM, signal.SIGINT)
        if include_custom or signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler)
    ]


def install_abort_handlers(signal_numbers: Sequence[signal.Signals], *, replace_excepthook: bool) -> None:
    """Aborts the job on `signal_numbers` and on an uncaught exception.

    A custom `sys.excepthook` is retained unless `replace_excepthook`.
    """
    for signal_number in signal_numbers:
        signal.signal(signal_number, _abort_on_signal)
    if replace_excepthook or sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda _, error, __: abort_job(*_describe_crash(error))


def abort_on_uncaught_exception() -> None:
    """Aborts the job if the interpreter is exiting on an exception that a custom `sys.excepthook` has reported."""
    error = getattr(sys, "last_exc", None)
    is_interactive = hasattr(sys, "ps1")  # An interactive session continues after an exception.
    if error is not None and not is_interactive:
        status, _ = _describe_crash(error)
        abort_job(status, f"error: process {get_distributed_state().process_id} raised {type(error).__name__}.")


def start_failure_monitor() -> Callable[[], None]:
    """Starts a thread that ends this process when another has failed, and returns a function that stops the thread."""
    stop_event = threading.Event()

    def poll_exit_status() -> None:
        while not stop_event.wait(_POLL_SECONDS):
            if (status := _read_exit_status()) is not None:
                _exit_lock.acquire()
                _exit_process(status)

    thread = threading.Thread(target=poll_exit_status, daemon=True)
    thread.start()

    def stop_monitor() -> None:
        stop_event.set()
        thread.join()

    return stop_monitor


def start_launcher_monitor(launcher_pid: int) -> None:
    """Starts a thread that ends this process when its parent, `launcher_pid`, has exited.

    An orphaned process would continue to train, and its lock on the run directory would block a restart.
    """

    def poll_parent_pid() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(_POLL_SECONDS)
        os._exit(EXIT_RETRYABLE)

    threading.Thread(target=poll_parent_pid, daemon=True).start()


def _abort_on_signal(signal_number: int, frame: FrameType | None) -> NoReturn:
    abort_job(128 + signal_number, f"Stopped by {signal.Signals(signal_number).name}.")


def _describe_crash(error: BaseException) -> tuple[int, str]:
    """Returns the exit status and the message for the uncaught exception `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted."
    state = get_distributed_state()
    if state.num_processes > 1 and _is_lost_connection(error):
        message = f"error: process {state.process_id} lost its connection to a peer. Run the same command to resume."
        return EXIT_RETRYABLE, message
    return 1, "".join(traceback.format_exception(error)).rstrip()


def _is_lost_connection(error: BaseException) -> bool:
    if not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return False
    return "gloo" in str(error).lower() or str(error).startswith("UNAVAILABLE")


def _read_exit_status() -> int | None:
    """Returns the exit status of the first process that failed, or None if none has."""
    # The client is None after `jax.distributed.shutdown()`.
    with contextlib.suppress(jax.errors.JaxRuntimeError, AttributeError):
        return int(get_distributed_state().client.key_value_try_get(_EXIT_STATUS_KEY))
    return None


def _exit_process(status: int) -> NoReturn:
    """Exits with `status` and skips Python's cleanup, which would wait for collectives that can never finish."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    state = get_distributed_state()
    if state.num_processes > 1:
        # The first process to fail needs time to print its message. Process 0 serves the exit status to the others,
        # so it exits last.
        time.sleep(_POLL_SECONDS * (8 if state.process_id == 0 else 2))
    os._exit(status)
