"""Turns the metrics of each step into the training rows of the log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
import psutil

from shardgraph.common.errors import InputError
from shardgraph.train.execution.train_step import StepMetrics
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.training.tracker import Tracker
from shardgraph.train.training.trainer import Trainer

_MAX_LISTED_GRAPHS = 32


class DivergenceError(InputError):
    """A step's loss, gradient or update is not finite. Every process raises it at the same step."""


@dataclass
class _Interval:
    """Measurements since the last training row."""

    start_time: float = field(default_factory=time.perf_counter)
    graph_count: int = 0
    data_wait_seconds: float = 0.0


class StepLogger:
    """Advances `progress` with each finished step, and logs a row every `log_interval` steps.

    Args:
        trainer: The source of the steps.
        progress: Updated in place.
        tracker: Receives the rows.
        log_interval: The number of steps between rows.
        show_progress: Called with the step and a status text for each row.
    """

    def __init__(
        self,
        trainer: Trainer,
        progress: TrainingProgress,
        tracker: Tracker,
        log_interval: int,
        show_progress: Callable[[int, str], None],
    ) -> None:
        self._trainer = trainer
        self._progress = progress
        self._tracker = tracker
        self._log_interval = log_interval
        self._show_progress = show_progress
        self._interval = _Interval()

    def add_data_wait(self, seconds: float) -> None:
        """Records that the loop waited `seconds` for its inputs."""
        self._interval.data_wait_seconds += seconds

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Excludes the block from the throughput."""
        start_time = time.perf_counter()
        yield
        self._interval.start_time += time.perf_counter() - start_time

    def record_step(self, step: int, metrics: StepMetrics) -> tuple[float, int]:
        """Waits for the `metrics` of `step`, and returns its loss and the largest request of any process."""
        loss, gradient_norm, request = map(float, jax.device_get(metrics))
        graph_ids = self._trainer.sampler.sample_ids(step)
        if not math.isfinite(loss + gradient_norm):
            locations = [
                self._trainer.loader.graphs.format_location(graph_id) for graph_id in graph_ids[:_MAX_LISTED_GRAPHS]
            ]
            if len(graph_ids) > _MAX_LISTED_GRAPHS:
                locations.append("...")
            raise DivergenceError(
                f"The loss, its gradient or the update is not finite at step {step}, which was not applied. "
                f"Lower optim.lr, or check its graphs: {'; '.join(locations)}."
            )
        self._progress.step = step
        self._progress.unlogged_loss += loss
        self._progress.unlogged_steps += 1
        self._interval.graph_count += len(graph_ids)
        if step % self._log_interval == 0 or step == self._trainer.total_steps:
            self._log_row(step, gradient_norm)
        return loss, int(request)

    def _log_row(self, step: int, gradient_norm: float) -> None:
        interval, self._interval = self._interval, _Interval()
        row = {
            "loss": self._progress.unlogged_loss / self._progress.unlogged_steps,
            "graphs_per_second": interval.graph_count / (self._interval.start_time - interval.start_time),
            "data_wait_seconds": interval.data_wait_seconds,
            "gradient_norm": gradient_norm,
            "learning_rate": self._trainer.get_learning_rate(step),
            "epoch": step / self._trainer.sampler.steps_per_epoch,
            **_measure_memory(),
        }
        self._tracker.log(step, row)
        self._show_progress(step, f"loss {row['loss']:.4g}  {row['graphs_per_second']:.3g} graphs/s")
        self._progress.unlogged_loss = 0.0
        self._progress.unlogged_steps = 0


def _measure_memory() -> dict[str, int]:
    usage = {"host_memory_bytes": psutil.Process().memory_info().rss}
    device_statistics = jax.local_devices()[0].memory_stats() or {}
    if "peak_bytes_in_use" in device_statistics:
        usage["device_memory_bytes"] = device_statistics["peak_bytes_in_use"]
    return usage
