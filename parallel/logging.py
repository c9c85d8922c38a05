"""Log messages on standard error, from the primary process only."""

from collections.abc import Mapping

from shardgraph.common.console import CONSOLE
from shardgraph.parallel import distributed


def log_message(message: str) -> None:
    """Prints `message` if this is the primary process."""
    if distributed.is_primary_process():
        CONSOLE.print(message)


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    """Formats `metrics` on one line. A value of None is shown as "undefined"."""
    return "  ".join(f"{name} {'undefined' if value is None else f'{value:.4g}'}" for name, value in metrics.items())
