"""Estimates the duration of a run: from its plan before it compiles, and from its first steps."""

import time

from shardgraph.parallel.logging import log_message
from shardgraph.train.planning import Plan
from shardgraph.train.planning.planner import get_sampling_stride
from shardgraph.train.training.callback import Callback, LoopState
from shardgraph.train.training.trainer import Trainer

# The roofline model assumes peak rates, and leaves out the optimizer and the host's work.
_ROOFLINE_SLOWDOWN = 2.0
_STEP_OVERHEAD_SECONDS = 0.005
_MEASUREMENT_SECONDS = 2.0
_MAX_MEASURED_STEP_COUNT = 50


class TimeEstimateCallback(Callback):
    """Logs how long the steps after `start_step` and their validations take.

    Args:
        trainer: Gives the number of steps.
        plan: The plan of training.
        validation_plan: The plan of validation, if the data has that split.
        start_step: The last step that is already finished.
    """

    def __init__(self, trainer: Trainer, plan: Plan, validation_plan: Plan | None, start_step: int) -> None:
        self._start_step = start_step
        self._step_count = trainer.total_steps - start_step
        self._planned_step_seconds = _ROOFLINE_SLOWDOWN * plan.estimate.seconds + _STEP_OVERHEAD_SECONDS
        self._validation_ratio = 0.0
        if validation_plan and plan.estimate.seconds:
            train_config = plan.config.train
            stride = get_sampling_stride(len(validation_plan.largest_shard.workload.n_node))
            interval = min(train_config.get_validation_interval(trainer.sampler.steps_per_epoch), self._step_count)
            self._validation_ratio = stride * validation_plan.estimate.seconds / (interval * plan.estimate.seconds)
        self._early_stopping_note = ", unless it stops early" if plan.config.train.patience else ""
        self._predictor = trainer.predictor
        self._overlaps_compilation = False
        self._step_start_time = 0.0
        self._durations: list[float] = []
        self._has_logged = False

    def log_planned_time(self) -> None:
        """Logs the estimate of the roofline model."""
        self._log_time(self._planned_step_seconds, "estimated", "; compilation comes first")

    def before_step(self, step: int) -> None:
        if self._has_logged:
            return
        # Validation compiles on the same cores. A short run is measured regardless, from its second half.
        is_first_half = 2 * (step - self._start_step) <= self._step_count
        self._overlaps_compilation = is_first_half and self._predictor.is_compiling
        self._step_start_time = time.perf_counter()

    def after_step(self, step: int, state: LoopState) -> None:
        # The first step also allocates memory and fills caches, and the second may have to wait for it.
        if self._has_logged or self._overlaps_compilation or step <= self._start_step + min(2, self._step_count - 1):
            return
        self._durations.append(time.perf_counter() - self._step_start_time)
        measured_seconds, measured_count = sum(self._durations), len(self._durations)
        max_count = min(_MAX_MEASURED_STEP_COUNT, self._step_count // 4)
        if measured_seconds >= _MEASUREMENT_SECONDS or measured_count >= max_count:
            self._has_logged = True
            self._log_time(measured_seconds / measured_count, "measured", "")

    def needs_result(self, step: int) -> bool:
        return False

    def _log_time(self, step_seconds: float, source: str, suffix: str) -> None:
        total = format_duration(step_seconds * self._step_count * (1 + self._validation_ratio))
        log_message(
            f"time: about {total} for {self._step_count:,} steps{self._early_stopping_note}, "
            f"{source} at {format_duration(step_seconds)} per step{suffix}"
        )


def format_duration(seconds: float) -> str:
    """Formats `seconds` in the largest unit of which it has at least two."""
    units = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("ms", 0.001))
    count = seconds / size
    return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"
