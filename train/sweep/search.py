"""Samples parameters, prunes trials and ranks parameters by importance, through Optuna.

Each function builds an in-memory study from the stored trials. The result therefore depends only on those trials and on
the seed, and a resumed sweep continues as an uninterrupted one does.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from shardgraph.train.sweep.config import SweepConfig, format_value
from shardgraph.train.sweep.space import Choice, Parameter, Range
from shardgraph.train.sweep.state import SweepResult, Trial

_MAX_TPE_SAMPLE_COUNT = 10
_MIN_PRUNING_PROGRESS = 25
_MIN_IMPORTANCE_TRIAL_COUNT = 3
_MAX_RANDOM_SAMPLE_COUNT = 200
_MIN_LOGARITHMIC_RATIO = 10


def sample_parameters(config: SweepConfig, sweep: SweepResult) -> dict[str, Any] | None:
    """Returns the parameter values of the next trial of `sweep`, or None if every combination has been tried."""
    candidates = _list_grid(config.parameters)
    if config.method != "grid":
        candidates = itertools.chain(_sample_candidates(config, sweep), candidates)
    # Training is deterministic, so a repeated combination would only repeat its score.
    previous_values = [trial.parameters for trial in sweep.trials]
    return next((values for values in candidates if values not in previous_values), None)


def count_combinations(parameters: Mapping[str, Parameter]) -> int | None:
    """Returns the size of the grid of `parameters`, or None if one is continuous."""
    sizes = [len(parameter.list_values() or ()) for parameter in parameters.values()]
    return math.prod(sizes) or None


class Pruner:
    """The median rule: a trial ends once its score is worse than the median of the complete ones at equal progress.

    Args:
        config: Gives the number of trials that must complete first.
        sweep: The earlier trials.
    """

    def __init__(self, config: SweepConfig, sweep: SweepResult) -> None:
        self._pruner = optuna.pruners.MedianPruner(config.startup_trials, _MIN_PRUNING_PROGRESS)
        self._complete_trials = [trial for trial in sweep.trials if trial.state == "complete"]
        self._higher_is_better = sweep.higher_is_better

    def should_prune(self, progress: int, score: float) -> bool:
        """Returns whether to end a trial that has reached `score` at `progress`, which is as in `Trial.curve`."""
        trials = []
        for trial in self._complete_trials:
            # Trials may validate at different steps.
            scores = [value for point, value in trial.curve if point <= progress]
            trials.append(create_trial(value=trial.score, intermediate_values={progress: scores[-1]} if scores else {}))
        with _create_study(self._higher_is_better, trials) as study:
            running_trial = create_trial(state=TrialState.RUNNING, intermediate_values={progress: score})
            return self._pruner.prune(study, running_trial)


def compute_importances(sweep: SweepResult) -> dict[str, float]:
    """Returns the fraction of the variance of the scores that each parameter explains, by fANOVA, in descending order.

    A pruned trial counts with the score that it reached. With too few trials or equal scores, the result is empty.
    """
    scored_trials = [trial for trial in sweep.trials if trial.score is not None]
    if len(scored_trials) < _MIN_IMPORTANCE_TRIAL_COUNT or len({trial.score for trial in scored_trials}) == 1:
        return {}
    parameters = {key: infer_parameter([t.parameters[key] for t in scored_trials]) for key in sweep.parameter_keys}
    trials = [_convert_trial(trial, parameters, TrialState.COMPLETE) for trial in scored_trials]
    with _create_study(sweep.higher_is_better, trials) as study:
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {key: float(importance) for key, importance in importances.items()}


def infer_parameter(values: Sequence[Any]) -> Parameter:
    """Returns a parameter that covers `values`, which may come from several search spaces."""
    if all(type(value) in (int, float) for value in values):
        low, high = min(values), max(values)
        return Range(low, high, is_logarithmic=low > 0 and high >= _MIN_LOGARITHMIC_RATIO * low, step=None)
    return Choice(list({format_value(value): value for value in values}.values()))


def _list_grid(parameters: Mapping[str, Parameter]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*(parameter.list_values() or () for parameter in parameters.values())):
        yield dict(zip(parameters, values, strict=True))


def _sample_candidates(config: SweepConfig, sweep: SweepResult) -> Iterator[dict[str, Any]]:
    parameters = config.parameters
    # A failed trial counts as pruned without a score, which TPE ranks last.
    trials = [
        _convert_trial(trial, parameters, TrialState.COMPLETE if trial.state == "complete" else TrialState.PRUNED)
        for trial in sweep.trials
        if config.contains_values(trial.parameters)
    ]
    distributions = {key: _create_distribution(parameter) for key, parameter in parameters.items()}
    seed = int(np.random.SeedSequence([config.seed, len(sweep.trials)]).generate_state(1)[0])
    samplers: list[tuple[Any, int]] = [(optuna.samplers.RandomSampler(seed), _MAX_RANDOM_SAMPLE_COUNT)]
    if config.method == "tpe":
        tpe = optuna.samplers.TPESampler(n_startup_trials=config.startup_trials, seed=seed)
        samplers.insert(0, (tpe, _MAX_TPE_SAMPLE_COUNT))
    for sampler, sample_count in samplers:
        for _ in range(sample_count):
            with _create_study(sweep.higher_is_better, trials, sampler) as study:
                sample = study.ask(distributions).params
            yield {
                key: parameter.values[sample[key]]
                if isinstance(parameter, Choice)
                else parameter.round_value(sample[key])
                for key, parameter in parameters.items()
            }


def _create_distribution(parameter: Parameter) -> BaseDistribution:
    """Returns the distribution of a range's value before rounding, or of the index of a choice."""
    if isinstance(parameter, Choice):
        return CategoricalDistribution(range(len(parameter.values)))
    margin = (parameter.step or 0) / 2  # Rounding then gives the bounds their full probability.
    return FloatDistribution(parameter.low - margin, parameter.high + margin, log=parameter.is_logarithmic)


def _convert_trial(trial: Trial, parameters: Mapping[str, Parameter], state: TrialState) -> FrozenTrial:
    values = trial.parameters
    return create_trial(
        state=state,
        value=trial.score if state == TrialState.COMPLETE else None,
        params={
            key: parameter.values.index(values[key]) if isinstance(parameter, Choice) else values[key]
            for key, parameter in parameters.items()
        },
        distributions={key: _create_distribution(parameter) for key, parameter in parameters.items()},
        intermediate_values=dict(trial.curve[-1:]),
    )


@contextmanager
def _create_study(higher_is_better: bool, trials: Sequence[FrozenTrial], sampler: Any = None) -> Iterator[optuna.Study]:
    """Yields a study of `trials`. Optuna's informational messages are off in the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize" if higher_is_better else "minimize", sampler=sampler)
        study.add_trials(trials)
        yield study
    finally:
        optuna.logging.set_verbosity(verbosity)
