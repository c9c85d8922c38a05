"""Records a JAX trace of the steps in `log.profile`."""

from contextlib import ExitStack
from typing import Self

import jax

from shardgraph.parallel import distributed
from shardgraph.parallel.logging import log_message
from shardgraph.train.persistence.storage import Storage
from shardgraph.train.training.callback import Callback, LoopState


class ProfilerCallback(Callback):
    """A context manager that traces the primary process's devices.

    Args:
        storage: The run directory, which receives the trace under `profiles/`.
        steps: The first and the last traced step. An empty list turns tracing off.
    """

    def __init__(self, storage: Storage, steps: list[int]) -> None:
        self._storage = storage
        self._steps = range(steps[0], steps[-1] + 1) if steps else range(0)
        self._trace_stack = ExitStack()
        self._has_started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._trace_stack.close()
        if self._steps and not self._has_started:
            log_message(f"No trace was recorded: steps {self._steps[0]} to {self._steps[-1]} were not run.")

    def before_step(self, step: int) -> None:
        if step in self._steps and not self._has_started and distributed.is_primary_process():
            self._has_started = True
            name = f"profiles/step-{step}"
            self._trace_stack.callback(log_message, f"trace: {self._storage.path}/{name}")
            self._storage.remove(name)
            directory = self._trace_stack.enter_context(self._storage.write_directory(name))
            self._trace_stack.enter_context(jax.profiler.trace(directory))

    def needs_result(self, step: int) -> bool:
        return step in self._steps[-1:]

    def after_step(self, step: int, state: LoopState) -> None:
        if self.needs_result(step):
            self._trace_stack.close()
