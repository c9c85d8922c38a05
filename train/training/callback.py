"""The interface between the training loop and what runs between its steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from shardgraph.common.errors import InputError
from shardgraph.parallel import distributed
from shardgraph.train.config import Config
from shardgraph.train.persistence.progress import TrainingProgress


class Request(IntEnum):
    """What a process asks of the job. A value between `SAVE` and `STOP` is a signal, which asks to save and exit."""

    NONE = 0
    SAVE = 1
    STOP = 128


@dataclass
class LoopState:
    """The state of a run, as callbacks see it. It is the same on every process."""

    config: Config
    """The run's config, with its defaults resolved."""
    total_steps: int
    """The number of the last step."""
    progress: TrainingProgress
    """Has `step`, the last finished step, and the `best_step` and `best_score` of the validations so far."""
    get_params: Callable[[], dict[str, Any]]
    """Returns the parameters for inference. The next step reuses their memory: copy them with `jax.device_get`."""
    log_metrics: Callable[[int, dict[str, Any]], None]
    """`log_metrics(step, {name: number})` writes a row to metrics.jsonl, and to wandb and TensorBoard if enabled."""
    loss: float | None = None
    """The training loss of the last finished step."""
    metrics: Mapping[str, float | None] | None = None
    """The validation metrics of the current step, if it has any."""
    score: float | None = None
    """The value of `train.metric` among them."""
    request: int = Request.NONE
    """The largest request of any process in the steps whose metrics were just read."""
    is_stopped_early: bool = False
    """Whether `train.patience` ends the run."""
    is_stopped_by_callback: bool = False
    """Whether all processes have agreed to end the run after a call of `request_stop`."""
    is_stop_requested: bool = False
    """Whether this process has called `request_stop`."""

    def request_stop(self) -> None:
        """Saves a checkpoint and ends the run normally after the current step. Training it again resumes it.

        In a job of several processes, a call on any of them is enough. Between validations, the job then runs one more
        step.
        """
        self.is_stop_requested = True

    @property
    def stop_signal(self) -> int:
        """The number of the signal that a process received, or 0."""
        return self.request if Request.SAVE < self.request < Request.STOP else 0

    @property
    def should_stop(self) -> bool:
        """Whether the current step is the last one of this attempt, for any reason but reaching `total_steps`."""
        return self.is_stopped_early or self.is_stopped_by_callback or bool(self.stop_signal)


class Callback:
    """Hooks of the training loop, which do nothing by default. Subclass it, and pass instances to `fit`.

    The hooks run on every process, and for each run of an experiment. Steps are numbered from 1.
    """

    def before_training(self, state: LoopState) -> None:
        """Runs before the first step. In a resumed run, `state.progress.step` is the step of its checkpoint.

        Args:
            state: The state of the run.
        """

    def before_step(self, step: int) -> None:
        """Runs before the inputs of a step are loaded.

        Args:
            step: The number of the step.
        """

    def after_step(self, step: int, state: LoopState) -> None:
        """Runs after a step and its validation, if any. `state.loss` is its loss.

        Args:
            step: The number of the step.
            state: The state of the run.
        """

    def after_validation(self, step: int, state: LoopState) -> None:
        """Runs after each validation. `state.metrics` has its metrics, and `state.score` that of `train.metric`.

        Args:
            step: The number of the validated step.
            state: The state of the run.
        """

    def after_training(self, state: LoopState) -> None:
        """Runs once the last checkpoint is saved, also if the run was stopped, but not after an error.

        Args:
            state: The state of the run.
        """

    def needs_result(self, step: int) -> bool:
        """Returns whether `after_step` must wait for a step to finish: by default, if the class overrides `after_step`.

        Waiting leaves the devices idle between steps. After False, `state.loss` may be that of the previous step. All
        processes must give the same answer.

        Args:
            step: The number of the step.
        """
        return type(self).after_step is not Callback.after_step

    def get_request(self) -> int:
        """Returns a request to save or stop, for the built-in callbacks. A step takes the maximum over processes."""
        return Request.NONE


def check_callbacks(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    """Returns the user's `callbacks`, or raises `InputError` unless each is an instance of `Callback`."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise InputError(f"callbacks must be a list of instances of shardgraph.train.Callback, not {callbacks!r}.")
    return callbacks


class CallbackGroup(Callback):
    """Runs the user's `callbacks` as one, and makes all processes agree on their requests to stop."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = check_callbacks(callbacks)
        self._state: LoopState | None = None

    def list_class_names(self) -> list[str]:
        """Returns the class name of each callback."""
        return [type(callback).__name__ for callback in self._callbacks]

    def before_training(self, state: LoopState) -> None:
        self._state = state
        for callback in self._callbacks:
            callback.before_training(state)

    def before_step(self, step: int) -> None:
        for callback in self._callbacks:
            callback.before_step(step)

    def needs_result(self, step: int) -> bool:
        return any(callback.needs_result(step) for callback in self._callbacks)

    def get_request(self) -> int:
        return Request.STOP if self._state and self._state.is_stop_requested else Request.NONE

    def after_step(self, step: int, state: LoopState) -> None:
        if not self._callbacks:
            return
        for callback in self._callbacks:
            callback.after_step(step, state)
            if state.metrics is not None:
                callback.after_validation(step, state)
        # An exchange between hosts is too slow for every step. The next step carries the request instead.
        if state.metrics is not None or (distributed.get_process_count() == 1 and state.progress.step == step):
            state.is_stopped_by_callback = any(distributed.all_gather_object(state.is_stop_requested))
        state.is_stopped_by_callback |= state.request == Request.STOP

    def after_training(self, state: LoopState) -> None:
        for callback in self._callbacks:
            callback.after_training(state)
