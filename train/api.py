"""`fit` and `load`, for a single run or for an experiment: a directory with one run per seed and fold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from shardgraph.common.errors import InputError
from shardgraph.common.trust import trust_packages
from shardgraph.graphs.dataset import materialize_iterators
from shardgraph.parallel import distributed, start_devices
from shardgraph.parallel.compilation import enable_compilation_cache
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config
from shardgraph.train.config_classes import check_classes
from shardgraph.train.config_loader import ConfigSource, collect_config_values, read_config
from shardgraph.train.inference.ensemble import Ensemble
from shardgraph.train.inference.trained_model import TrainedModel, load_run
from shardgraph.train.persistence.run_directory import METADATA_FILE, SWEEP_FILE, RunDirectory
from shardgraph.train.training.callback import Callback
from shardgraph.train.training.run import fit_run
from shardgraph.train.training.run_cache import RunCache
from shardgraph.train.training.tracker import Tracker, get_sweep_trial_id, open_wandb_run


def fit(
    config: ConfigSource,
    graphs: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    trusted_packages: Collection[str] = (),
) -> TrainedModel | Ensemble:
    """Trains a model, or resumes from the latest checkpoint in the run directory.

    Args:
        config: A `Config`, a dict of sections, the name of a preset or the path of a YAML file. A resumed run keeps
            the stored value of each key that `config` does not set. A `Config` sets the keys that differ from their
            defaults. A key such as `model.block` also takes a class itself, or a `functools.partial` of one.
        graphs: In-memory data to use instead of `data.path`: `{"train": [...], "val": [...], "test": [...]}`, with
            lists of `GraphsTuple`s, NetworkX graphs, PyG graphs or (SMILES, label) pairs.
        callbacks: Instances of subclasses of `Callback`, whose hooks the training loop calls. They are not stored.
        trusted_packages: The packages that the stored config of a resumed run or of `finetune.run` may import. The
            classes that `config` names need no trust.

    Returns:
        The model at its best step, or an `Ensemble` if `run.seeds` or `data.folds` is set.

    Raises:
        InputError: The config or the data is invalid, or the run directory holds a different run.
        KeyboardInterrupt: The process received SIGINT (Ctrl-C). A checkpoint has been saved.
        SystemExit: The process received SIGTERM. A checkpoint has been saved, and the exit status is 143.
    """
    with trust_packages(trusted_packages):
        explicit_keys = () if isinstance(config, Config) else collect_config_values(config, ())
        return _fit_config(read_config(config), graphs, explicit_keys, callbacks)


def _fit_config(
    config: Config, graphs: Mapping[str, Any] | None, explicit_keys: Collection[str], callbacks: Sequence[Callback]
) -> TrainedModel | Ensemble:
    check_classes(config)
    start_devices(config.mesh)
    enable_compilation_cache()
    trial_name = get_sweep_trial_id()
    if trial_name:
        config = replace(_move_to_subdirectory(config, trial_name), log=replace(config.log, wandb=True))
    member_configs = list_members(config)
    if not member_configs:
        return fit_run(config, graphs, explicit_keys, callbacks)

    directory = RunDirectory(config.run_dir)
    if directory.storage.exists(METADATA_FILE):
        raise InputError(f"{directory.path} holds a single run. Nothing was changed. Choose another --run.dir.")
    if directory.storage.exists(SWEEP_FILE):
        raise InputError(f"{directory.path} holds a sweep. Nothing was changed. Choose another --run.dir.")
    graphs = materialize_iterators(graphs)
    cache = RunCache()
    models = []
    for run_number, (name, member_config) in enumerate(member_configs.items(), start=1):
        log_message(f"\n{name}: run {run_number} of {len(member_configs)}")
        if trial_name:
            # A trial is one wandb run, which reports the metrics of the ensemble and not those of each member.
            member_config = replace(member_config, log=replace(config.log, wandb=False))
        models.append(fit_run(member_config, graphs, explicit_keys, callbacks, cache))
        distributed.broadcast_from_primary(lambda: directory.record_members(list(member_configs)))
    ensemble = Ensemble(models, directory.path)
    if trial_name and "val" in ensemble.list_splits():
        _report_to_sweep(ensemble, directory, config)
    return ensemble


def load(
    run_dir: str | Path | Sequence[str | Path],
    step: int | str = "best",
    overrides: list[str] | None = None,
    *,
    trusted_packages: Collection[str] = (),
) -> TrainedModel | Ensemble:
    """Loads a trained run for inference on the attached devices.

    Args:
        run_dir: The directory of a run or of an experiment, or a list of such directories. The directory of a sweep
            stands for its best trial.
        step: "best", "last", or the number of a step that has a checkpoint.
        overrides: Command-line arguments, such as `["--mesh.pair=4"]`. They may set the mesh, the kernel backends, the
            precision, the microbatch size, the reader and the location of an encoder.
        trusted_packages: The packages that the run's config may import, such as `["my_package"]`. A class of a script
            or a notebook belongs to "__main__".

    Returns:
        A `TrainedModel` for a single run, and an `Ensemble` for an experiment or several runs.

    Raises:
        InputError: `run_dir` is not a run directory, `step` has no checkpoint, `overrides` sets another key, or
            the run has a class of a package that is not trusted.
    """
    paths = [run_dir] if isinstance(run_dir, str | Path) else list(run_dir)
    paths = [select_best_trial(path) for path in paths]
    directories = [directory for path in paths for directory in list_run_directories(path)]
    with trust_packages(trusted_packages):
        models = [load_run(directory, step, overrides or []) for directory in directories]
    if len(models) == 1 and not RunDirectory(paths[0]).list_members():
        return models[0]
    return Ensemble(models, RunDirectory(paths[0]).path if len(paths) == 1 else None)


def select_best_trial(path: str | Path) -> str | Path:
    """Returns `path`, or the path of its best trial if it is a sweep."""
    best_trial = RunDirectory(path).find_best_trial()
    if best_trial is None:
        return path
    log_message(f"{path} is a sweep. Using its best trial, {best_trial.path}.")
    return best_trial.path


def list_run_directories(path: str | Path) -> list[RunDirectory]:
    """Returns the run directory at `path`, or those of its members if it is an experiment."""
    directory = RunDirectory(path)
    members = [RunDirectory(f"{directory.path}/{name}") for name in directory.list_members()]
    for member in members:
        if not member.contains_run():
            raise InputError(
                f"{member.path} has not been trained yet. The same train command finishes {directory.path}."
            )
    return members or [directory]


def list_members(config: Config) -> dict[str, Config]:
    """Returns the config of each run of an experiment by directory name, or {} if `config` is a single run's."""
    folds: dict[str, int | None] = {"": config.data.fold}
    if config.data.folds and config.data.fold is None:
        folds = {f"fold-{fold}": fold for fold in range(config.data.folds)}
    seeds = {"": config.run.seed}
    if config.run.seeds:
        seeds = {f"seed-{seed}": seed for seed in config.run.all_seeds}

    member_configs = {}
    for (fold_name, fold), (seed_name, seed) in product(folds.items(), seeds.items()):
        if name := "-".join(filter(None, (fold_name, seed_name))):
            data = replace(config.data, fold=fold)
            run = replace(config.run, seed=seed, seeds=None)
            member_configs[name] = _move_to_subdirectory(replace(config, data=data, run=run), name)
    return member_configs


def _move_to_subdirectory(config: Config, name: str) -> Config:
    """Returns a copy of `config` whose run directory is the subdirectory `name` of the current one."""
    return replace(config, run=replace(config.run, dir=f"{config.run_dir.rstrip('/')}/{name}"))


def _report_to_sweep(ensemble: Ensemble, directory: RunDirectory, config: Config) -> None:
    """Logs the validation metrics of `ensemble` as the result of the current wandb sweep trial."""
    metrics = ensemble.evaluate("val")["metrics"]
    if distributed.is_primary_process():
        row = {f"val/{name}": value for name, value in metrics.items()}
        row[f"best/{ensemble.task.metric_name}"] = metrics[ensemble.task.metric_name]
        with open_wandb_run(directory, config) as run:
            Tracker(wandb=run).log(0, row)
