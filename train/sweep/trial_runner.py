"""Trains the runs of one trial, and turns their validation scores, or their error, into its outcome."""

import itertools
import math
import statistics
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.kernels import BackendError
from shardgraph.parallel import distributed
from shardgraph.parallel.config import MeshError
from shardgraph.parallel.logging import log_message
from shardgraph.train.api import list_members
from shardgraph.train.config_loader import build_config
from shardgraph.train.persistence.metrics_log import read_validation_scores
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.sweep.config import SweepConfig
from shardgraph.train.sweep.search import Pruner
from shardgraph.train.sweep.state import SweepResult, Trial
from shardgraph.train.tasks.multitask import RELATIVE_ERROR
from shardgraph.train.training.callback import Callback, CallbackGroup, LoopState, check_callbacks
from shardgraph.train.training.run import create_setup, train_run
from shardgraph.train.training.run_cache import RunCache
from shardgraph.train.training.setup import TrainingSetup

_PROGRESS_PER_RUN = 100


@dataclass
class _ScoreTracker(Callback):
    """Follows the score of a trial through its runs, and stops a run if `pruner` says so."""

    pruner: Pruner | None
    finished_scores: list[float] = field(default_factory=list)
    is_pruned: bool = False

    def get_point(self, step: int, total_steps: int, best_score: float) -> tuple[int, float]:
        """Returns the point of `Trial.curve` for `step` of the current run."""
        progress = _PROGRESS_PER_RUN * len(self.finished_scores) + math.ceil(_PROGRESS_PER_RUN * step / total_steps)
        return progress, statistics.fmean([*self.finished_scores, best_score])

    def after_validation(self, step: int, state: LoopState) -> None:
        best_score = state.progress.best_score
        if self.pruner and best_score is not None and step < state.total_steps and not state.is_stopped_early:
            self.is_pruned = self.pruner.should_prune(*self.get_point(step, state.total_steps, best_score))
            if self.is_pruned:
                state.request_stop()


class TrialRunner:
    """Runs trials on every process, with shared datasets and executables.

    Args:
        config: The sweep.
        graphs: In-memory graphs, in place of `data.path`.
        callbacks: The user's hooks, for every run.
    """

    def __init__(self, config: SweepConfig, graphs: Mapping[str, Any] | None, callbacks: Sequence[Callback]) -> None:
        self._config = config
        self._graphs = graphs
        self._callbacks = check_callbacks(callbacks)
        self._cache = RunCache(varies_dropout="model.dropout" in config.parameters)
        base_config = config.base_config
        self._reference_setups = [
            TrainingSetup.from_config(member, graphs, load=self._cache.get_dataset_loader(member))
            for member in list_members(base_config).values() or [base_config]
        ]
        for setup in self._reference_setups:
            _check_validation_split(setup)
        _check_metric_is_fixed(self.reference_setup.task.metric_name, config.parameters)

    @property
    def reference_setup(self) -> TrainingSetup:
        """The setup of the first run of the config without its parameters. It defines the metric."""
        return self._reference_setups[0]

    def run_trial(self, trial: Trial, sweep: SweepResult) -> Trial:
        """Trains or resumes `trial` of `sweep`, and returns it with its outcome. Only process 0 gets its curve.

        An error of the storage or the network is raised, because it says nothing about the parameters.
        """
        start_time = time.monotonic()
        try:
            trial = self._train_runs(trial, sweep)
        except Exception as error:  # A user's class can raise anything for one set of parameters.
            is_distributed = distributed.get_process_count() > 1
            # After an error of its devices, a process cannot rejoin the others.
            if isinstance(error, OSError) or (is_distributed and isinstance(error, jax.errors.JaxRuntimeError)):
                raise
            message = str(error)
            if not isinstance(error, InputError | MeshError | BackendError):
                log_message(traceback.format_exc().rstrip())
                message = f"{type(error).__name__}: {message}".partition("\n")[0]
            if is_distributed and any(state != "failed" for state in distributed.all_gather_object("failed")):
                raise  # Only some of the processes failed.
            trial = replace(trial, state="failed", error=message)
        return replace(trial, seconds=time.monotonic() - start_time)

    def _train_runs(self, trial: Trial, sweep: SweepResult) -> Trial:
        directory = RunDirectory(f"{sweep.run_dir}/{trial.name}")
        # The default metric depends on the loss, which may be a parameter.
        fixed_values = {"run.dir": str(directory.path), "train.metric": sweep.metric}
        values = self._config.get_trial_values(trial.parameters) | fixed_values
        config = build_config(values)
        members = list_members(config)
        tracker = _ScoreTracker(Pruner(self._config, sweep) if self._config.pruning else None)
        callbacks = CallbackGroup([*self._callbacks, tracker])
        curve: dict[int, float] = {}
        for (name, member), reference in zip(members.items() or [("", config)], self._reference_setups, strict=True):
            setup = create_setup(member, self._graphs, values, self._cache)
            _check_comparable(setup, reference)
            result = train_run(setup, callbacks, self._cache)
            if result.progress.best_score is None:
                raise InputError(f"{member.run_dir} ended without a validation score for {sweep.metric}.")
            if name:
                distributed.broadcast_from_primary(partial(directory.record_members, [name]))
            for step, score in _read_best_scores(RunDirectory(member.run_dir), sweep.higher_is_better):
                curve.update([tracker.get_point(step, result.total_steps, score)])
            tracker.finished_scores.append(result.progress.best_score)
            if tracker.is_pruned:
                break
        scores = tracker.finished_scores
        return replace(
            trial,
            state="pruned" if tracker.is_pruned else "complete",
            score=statistics.fmean(scores),
            score_std=statistics.stdev(scores) if len(scores) > 1 else None,
            curve=list(curve.items()),
        )


def _read_best_scores(directory: RunDirectory, higher_is_better: bool) -> list[tuple[int, float]]:
    """Returns each validated step of a run with the best score up to it. The log includes earlier attempts."""
    scores = read_validation_scores(directory.storage) if distributed.is_primary_process() else {}
    return list(zip(scores, itertools.accumulate(scores.values(), max if higher_is_better else min), strict=True))


def _check_validation_split(setup: TrainingSetup) -> None:
    graphs = setup.dataset.splits.get("val")
    if graphs is None:
        raise InputError("A sweep ranks its trials on the validation split, and the data has none. See data.split.")
    if setup.task.score_baseline(graphs).metrics[setup.task.metric_name] is None:
        raise InputError(
            f"A sweep cannot rank its trials by {setup.task.metric_name}, which is not defined on the labels of the "
            "validation split. Choose another train.metric or data.split."
        )


def _check_metric_is_fixed(metric_name: str, parameter_keys: Iterable[str]) -> None:
    for key in parameter_keys:
        if metric_name == RELATIVE_ERROR and key.startswith(("train.target_weights", "train.loss")):
            raise InputError(
                f"The metric {RELATIVE_ERROR} depends on {key}, so the trials would not be comparable. "
                "Set train.metric to the metric of one target, as TARGET/METRIC."
            )


def _check_comparable(setup: TrainingSetup, reference: TrainingSetup) -> None:
    """Raises `InputError` unless `setup` scores the same validation items as `reference`, in the same direction."""
    metric_name = reference.task.metric_name
    if setup.task.metrics[metric_name].higher_is_better != reference.task.metrics[metric_name].higher_is_better:
        raise InputError(f"Its score is not comparable: its train.objective reverses the direction of {metric_name}.")
    if setup.dataset is reference.dataset:
        return
    actual, expected = setup.dataset.splits.get("val"), reference.dataset.splits["val"]
    if not (
        actual is not None
        and np.array_equal(actual.ids, expected.ids)
        and len(actual.groups) == len(expected.groups)
        and all(
            np.array_equal(a.labels, b.labels, equal_nan=True)
            for a, b in zip(actual.groups, expected.groups, strict=True)
        )
    ):
        raise InputError("Its score is not comparable: its parameters change the validation split or its labels.")
