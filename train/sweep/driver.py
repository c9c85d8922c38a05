"""`run_sweep`. The primary process samples and stores the trials, and every process trains them."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from shardgraph.common.config_traits import Trait
from shardgraph.common.errors import InputError
from shardgraph.common.trust import trust_packages
from shardgraph.graphs.dataset import materialize_iterators
from shardgraph.parallel import distributed, start_devices
from shardgraph.parallel.compilation import enable_compilation_cache
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_classes import check_classes
from shardgraph.train.config_loader import ConfigSource, flatten_config
from shardgraph.train.persistence.run_directory import EXPERIMENT_FILE, METADATA_FILE, RunDirectory
from shardgraph.train.planning.devices import start_kernel_build
from shardgraph.train.sweep.config import SweepConfig, format_value, read_sweep_config
from shardgraph.train.sweep.search import count_combinations, sample_parameters
from shardgraph.train.sweep.state import TRIALS_FILE, SweepResult, Trial
from shardgraph.train.sweep.trial_runner import TrialRunner
from shardgraph.train.training.callback import Callback

_CONFLICT_REMEDY = "Nothing was changed. Choose another --run.dir."


def run_sweep(
    config: ConfigSource | None,
    graphs: Mapping[str, Any] | None = None,
    *,
    overrides: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    trusted_packages: Collection[str] = (),
) -> SweepResult:
    """Searches for the config with the best validation score, or resumes or extends the sweep in the run directory.

    Args:
        config: A dict of sections or the path of a YAML file, with a `sweep` section, or any config that `fit` takes
            if `overrides` has that section.
        graphs: In-memory data, as for `fit`.
        overrides: Command-line arguments, such as `["--sweep.trials=40"]`.
        callbacks: Hooks of the training loop, for the runs of every trial.
        trusted_packages: The packages that the stored config of `finetune.run` may import.

    Returns:
        The trials. `load(result.run_dir)` loads the best one.

    Raises:
        InputError: The config or the data is invalid, the run directory holds something else, or every trial failed.
        KeyboardInterrupt: As for `fit`.
        SystemExit: As for `fit`.
    """
    with trust_packages(trusted_packages):
        return _run_trials(read_sweep_config(config, overrides), graphs, callbacks)


def _run_trials(
    sweep_config: SweepConfig, graphs: Mapping[str, Any] | None, callbacks: Sequence[Callback]
) -> SweepResult:
    base_config = sweep_config.base_config
    check_classes(base_config)
    start_devices(base_config.mesh)
    enable_compilation_cache()
    start_kernel_build(base_config)
    distributed.require_agreement({"sweep.pruning": [sweep_config.pruning, sweep_config.startup_trials]})
    runner = TrialRunner(sweep_config, materialize_iterators(graphs), callbacks)
    directory = RunDirectory(base_config.run_dir)
    task = runner.reference_setup.task
    sweep = SweepResult(
        metric=task.metric_name,
        higher_is_better=task.metrics[task.metric_name].higher_is_better,
        base_values=_get_fixed_values(base_config, sweep_config),
        data_fingerprint=runner.reference_setup.metadata.fingerprint,
        parameter_keys=list(sweep_config.parameters),
        run_dir=directory.path,
    )
    with directory.storage.locked() if distributed.is_primary_process() else nullcontext():
        stored_trials = distributed.broadcast_from_primary(lambda: list(map(asdict, _read_trials(directory, sweep))))
        sweep.trials = [Trial(**trial) for trial in stored_trials]
        while pending := distributed.broadcast_from_primary(lambda: _start_trial(sweep_config, sweep, directory)):
            trial = Trial(**pending)
            _log_trial_start(sweep_config, trial)
            outcome = asdict(runner.run_trial(trial, sweep))
            trial = Trial(**distributed.all_gather_object(outcome)[0])
            sweep.trials[trial.number : trial.number + 1] = [trial]
            result = trial.error if trial.score is None else f"val {sweep.metric} {trial.score:.4g}"
            log_message(f"{trial.name} {trial.state}: {result}")
    if not sweep.best_trial:
        raise InputError(
            f"No trial completed; {directory.path}/{TRIALS_FILE} has their errors. "
            f"{sweep.trials[0].name}: {sweep.trials[0].error}"
        )
    return sweep


def _get_fixed_values(base_config: Config, sweep_config: SweepConfig) -> dict[str, Any]:
    """Returns, as JSON types, the values that affect the scores and are not at their defaults."""
    scored_keys = {"train.validate_every", "train.patience", *get_keys_with_trait(Trait.TRAINING_LENGTH)}
    free_keys = (get_keys_with_trait(Trait.MUTABLE_ON_RESUME) - scored_keys) | sweep_config.parameters.keys()
    defaults = flatten_config(Config())
    values = {k: v for k, v in flatten_config(base_config).items() if k not in free_keys and v != defaults[k]}
    return json.loads(json.dumps(values))


def _read_trials(directory: RunDirectory, sweep: SweepResult) -> list[Trial]:
    """Returns the stored trials, or raises `InputError` unless new trials of `sweep` are comparable with them."""
    stored = SweepResult.read(directory)
    if stored is None:
        for name in (METADATA_FILE, EXPERIMENT_FILE, TRIALS_FILE):
            if directory.storage.exists(name):
                raise InputError(f"{directory.path} is not a sweep, but has a {name}. {_CONFLICT_REMEDY}")
        return []
    differences = []
    if set(stored.parameter_keys) != set(sweep.parameter_keys):
        differences.append(f"sweep.parameters had {stored.parameter_keys} and now has {sweep.parameter_keys}")
    for key in sorted(stored.base_values.keys() | sweep.base_values.keys()):
        previous, current = (result.base_values.get(key, "the default") for result in (stored, sweep))
        if previous != current:
            differences.append(f"{key} was {previous} and is now {current}")
    if not differences and stored.data_fingerprint != sweep.data_fingerprint:
        differences.append("the data has changed")
    if not differences and stored.metric != sweep.metric:
        differences.append(f"the metric was {stored.metric} and is now {sweep.metric}")
    if differences:
        raise InputError(
            f"{directory.path} holds a different sweep, whose scores are not comparable: {'; '.join(differences)}. "
            f"{_CONFLICT_REMEDY}"
        )
    if not stored.best_trial:  # If every trial fails, the cause is rarely in the parameters.
        return [Trial(trial.number, trial.parameters) for trial in stored.trials]
    return stored.trials


def _start_trial(config: SweepConfig, sweep: SweepResult, directory: RunDirectory) -> dict[str, Any] | None:
    """Stores `sweep` with its next trial, and returns the fields of that trial, or None if the sweep is finished."""
    for unfinished in sweep.trials:  # This also keeps a stored class that the user has not named from being imported.
        if unfinished.state == "running" and not config.contains_values(unfinished.parameters):
            unfinished.state, unfinished.error = "failed", "Its values were removed from sweep.parameters."
    trial = next((trial for trial in sweep.trials if trial.state == "running"), None)
    if trial is None and (config.trials is None or len(sweep.trials) < config.trials):
        parameters = sample_parameters(config, sweep)
        if parameters is not None:
            trial = Trial(len(sweep.trials), parameters)
            sweep.trials.append(trial)
        elif config.trials:
            log_message(f"\nEvery combination of sweep.parameters has been tried, in {len(sweep.trials)} trial(s).")
    sweep.write(directory)
    return asdict(trial) if trial else None


def _log_trial_start(config: SweepConfig, trial: Trial) -> None:
    trial_count = min(filter(None, [config.trials, count_combinations(config.parameters)]))
    values = " ".join(f"{key}={format_value(value)}" for key, value in trial.parameters.items())
    log_message(f"\n{trial.name} ({trial.number + 1} of {max(trial_count, trial.number + 1)}): {values}")
