"""Decides when the training loop saves a checkpoint."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from shardgraph.parallel import distributed
from shardgraph.train.config import Config
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.training.callback import Callback, LoopState, Request
from shardgraph.train.training.step_logger import DivergenceError
from shardgraph.train.training.termination import Watchdog
from shardgraph.train.training.tracker import Tracker
from shardgraph.train.training.trainer import Trainer

_MAX_SAVE_INTERVAL_SECONDS = 600
_DEFERRAL_SECONDS = 30
_MAX_DEFERRED_BYTES = 2**26


class _Snapshot(NamedTuple):
    """A checkpoint in host memory."""

    progress: TrainingProgress
    trees: dict[str, Any]
    score: float | None


@dataclass
class CheckpointCallback(Callback):
    """A context manager that saves at the interval of `config`, at each best step, on request, and when training ends.

    A short run would delete most of its checkpoints within seconds of writing them. So unless `config` asks for
    particular ones, those of the first `_DEFERRAL_SECONDS` wait in memory, and only the retained ones are written.
    """

    config: Config
    trainer: Trainer
    writer: CheckpointWriter
    tracker: Tracker
    watchdog: Watchdog
    _last_save_time: float = field(default_factory=time.monotonic, init=False)
    _snapshots: list[_Snapshot] = field(default_factory=list, init=False)
    _is_deferring: bool = field(default=False, init=False)

    def __enter__(self) -> Self:
        every, keep = self.config.checkpoint.every, self.config.checkpoint.keep
        state_bytes = sum(array.nbytes for array in jax.tree.leaves(self.trainer.state))
        self._is_deferring = every is None and keep != "all" and keep * state_bytes <= _MAX_DEFERRED_BYTES
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        # A save needs every process, and most errors are raised on only one.
        if isinstance(error, DivergenceError if distributed.get_process_count() > 1 else Exception):
            self._save_snapshots()

    def get_request(self) -> int:
        timeout = _DEFERRAL_SECONDS if self._is_deferring else _MAX_SAVE_INTERVAL_SECONDS
        is_overdue = time.monotonic() - self._last_save_time > timeout
        return Request.SAVE if is_overdue and self.config.checkpoint.every is None else Request.NONE

    def needs_result(self, step: int) -> bool:
        validation_interval = self.config.train.get_validation_interval(self.trainer.sampler.steps_per_epoch)
        return step % (self.config.checkpoint.every or validation_interval) == 0 or step == self.trainer.total_steps

    def after_step(self, step: int, state: LoopState) -> None:
        is_due = self.needs_result(step) or state.progress.best_step == step
        is_final = state.should_stop or step == self.trainer.total_steps
        is_requested = bool(state.request)
        if self._is_deferring:
            if is_due or is_final:
                self._take_snapshot(state)
            if is_requested or is_final:
                self._is_deferring = False
                self._save_snapshots()
        elif is_due or is_final or is_requested:
            self._save(state.progress, self.trainer.get_checkpoint_trees(), state.score)
        self.writer.raise_if_failed()

    def _take_snapshot(self, state: LoopState) -> None:
        trees = jax.tree.map(np.array, self.trainer.get_checkpoint_trees())
        snapshots = [*self._snapshots, _Snapshot(replace(state.progress), trees, state.score)]
        latest = [snapshot.progress for snapshot in snapshots[-int(self.config.checkpoint.keep) :]]
        # After a kill between two of the saves, the run resumes from the earlier one, and needs its best step.
        retained_steps = {step for progress in latest for step in (progress.step, progress.best_step)}
        self._snapshots = [snapshot for snapshot in snapshots if snapshot.progress.step in retained_steps]

    def _save_snapshots(self) -> None:
        snapshots, self._snapshots = self._snapshots, []
        for progress, trees, score in snapshots:
            self._save(progress, self.trainer.replicate(trees), score)

    def _save(self, progress: TrainingProgress, trees: dict[str, Any], score: float | None) -> None:
        self._last_save_time = time.monotonic()
        self.watchdog.restart("A save")
        self.tracker.sync()  # A resumed run keeps the rows up to its checkpoint, so they must be durable first.
        self.writer.save(progress, trees, score)
