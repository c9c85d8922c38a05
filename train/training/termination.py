"""Ends a run early, on a signal or after a stall."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from shardgraph.parallel import failure
from shardgraph.parallel.environment import EXIT_RETRYABLE
from shardgraph.train.training.callback import Callback

_TICK_SECONDS = 0.25


class SignalHandler(Callback):
    """A context manager that turns SIGTERM and SIGINT into a request to save and stop. A second SIGINT interrupts."""

    def __init__(self) -> None:
        self._signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def get_request(self) -> int:
        return self._signal_number

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        previous_handler = self._previous_handlers[number]
        if number == self._signal_number == signal.SIGINT and callable(previous_handler):
            previous_handler(number, frame)
        self._signal_number = number


class Watchdog(Callback):
    """A context manager that aborts the job when an operation hangs. Nothing else interrupts a collective or a write.

    Args:
        timeout_seconds: The longest time between two calls of `restart`.
        operation: The operation that is timed from the start, as the subject of the error message.
    """

    def __init__(self, timeout_seconds: float, operation: str = "") -> None:
        self._timeout_seconds = timeout_seconds
        self._finished = threading.Event()
        self.restart(operation)

    def __enter__(self) -> Self:
        threading.Thread(target=self._enforce_timeout, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()

    def restart(self, operation: str) -> None:
        """Restarts the timer for `operation`."""
        self._operation = operation
        self._elapsed_seconds = 0.0

    def before_step(self, step: int) -> None:
        self.restart(f"Step {step}")

    def _enforce_timeout(self) -> None:
        # Counting ticks, and not reading a clock, excludes the time for which the job is suspended.
        while not self._finished.wait(_TICK_SECONDS):
            self._elapsed_seconds += _TICK_SECONDS
            if self._operation and self._elapsed_seconds > self._timeout_seconds:
                failure.abort_job(
                    EXIT_RETRYABLE,
                    f"error: {self._operation} made no progress for {self._timeout_seconds:g} s. Run the same command "
                    "to resume from the last checkpoint, with a larger --run.stall_seconds if it was only slow.",
                )
