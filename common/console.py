"""The console on standard error, and its progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup is off, because messages contain the user's column and file names.
CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL_SECONDS = 15


@contextmanager
def open_progress_bar(
    unit: str, completed_count: int, total_count: int | None, *, enabled: bool = True, log_immediately: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update_progress(completed_count, status)`.

    It draws a bar if standard error is a terminal, and otherwise logs a line at intervals.

    Args:
        unit: What is counted, such as "step".
        completed_count: The count at which the bar starts.
        total_count: The final count, or None if it is unknown.
        enabled: Whether to print anything.
        log_immediately: Whether the first update logs a line without waiting for an interval.
    """
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    last_log_time = -float("inf") if log_immediately else time.monotonic()
    draws_bar = enabled and CONSOLE.is_terminal
    total_suffix = f"/{total_count}" if total_count else ""
    with Progress(*columns, console=CONSOLE, transient=True, refresh_per_second=2, disable=not draws_bar) as bar:
        task = bar.add_task("", completed=completed_count, total=total_count)

        def update_progress(completed_count: int, status: str) -> None:
            nonlocal last_log_time
            bar.update(task, completed=completed_count, description=status)
            if enabled and not draws_bar and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                CONSOLE.print(f"{unit} {completed_count}{total_suffix}  {status}")

        yield update_progress
