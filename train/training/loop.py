"""The training loop. Validation, checkpoints, profiling and termination are its callbacks."""

import time
from collections import deque
from collections.abc import Sequence

import jax

from shardgraph.graphs.batching import prefetch
from shardgraph.train.execution.train_step import StepMetrics
from shardgraph.train.training.callback import Callback, LoopState, Request
from shardgraph.train.training.step_logger import StepLogger
from shardgraph.train.training.trainer import Trainer


def run_training_loop(
    trainer: Trainer, state: LoopState, step_logger: StepLogger, callbacks: Sequence[Callback]
) -> None:
    """Trains until the last step, or until `state.should_stop`. Every process makes the same decisions.

    Args:
        trainer: A started trainer.
        state: Its progress gives the last finished step. It is updated in place.
        step_logger: Receives the metrics of each step.
        callbacks: Called in order before and after each step.
    """

    def get_local_request() -> int:
        return max((callback.get_request() for callback in callbacks), default=Request.NONE)

    for callback in callbacks:
        callback.before_training(state)
    steps = range(state.progress.step + 1, trainer.total_steps + 1)
    inputs = prefetch(trainer.load_microbatches, steps)
    pending_metrics: deque[tuple[int, StepMetrics]] = deque()
    for step in steps:
        for callback in callbacks:
            callback.before_step(step)
        load_start = time.perf_counter()
        microbatches = next(inputs)
        step_logger.add_data_wait(time.perf_counter() - load_start)
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            pending_metrics.append((step, trainer.run_step(step, microbatches, get_local_request)))

        # Metrics are read one step late, which keeps the devices busy, unless something depends on this step's result.
        must_wait = (
            trainer.has_long_steps
            or step == trainer.total_steps
            or any(callback.needs_result(step) for callback in callbacks)
        )
        state.request = Request.NONE
        while len(pending_metrics) > (0 if must_wait or state.request else 1):
            state.loss, request = step_logger.record_step(*pending_metrics.popleft())
            state.request = max(state.request, request)

        with step_logger.pause_timer():
            for callback in callbacks:
                callback.after_step(step, state)
        if state.should_stop:
            break
