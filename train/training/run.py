"""Starts or resumes one run.

The config passes through three stages. The *requested* config is the user's, with the stored options of a resumed run.
`setup.config` is *resolved*: it adds what the data determines. `plan.config` is *planned*: it adds the mesh and the
kernels, and is the one that is stored.
"""

import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import jax

from shardgraph.common.config_traits import Trait
from shardgraph.common.console import open_progress_bar
from shardgraph.common.errors import InputError
from shardgraph.graphs.subgraph_spec import SubgraphSpec
from shardgraph.models import Signature
from shardgraph.parallel import distributed
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_loader import flatten_config, read_config
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.execution.predictor import Predictor
from shardgraph.train.inference.trained_model import TrainedModel
from shardgraph.train.persistence.checkpoint_writer import CheckpointWriter
from shardgraph.train.persistence.checkpoints import CheckpointReader
from shardgraph.train.persistence.fingerprint_file import FINGERPRINTS_FILE, read_fingerprint_model
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.resume import apply_recorded_plan
from shardgraph.train.persistence.run_directory import REJECTED_FILE, RunDirectory
from shardgraph.train.persistence.storage.shared_access import check_shared_access
from shardgraph.train.persistence.stored_config import apply_inherited_options, list_fixed_keys, read_inherited_options
from shardgraph.train.planning import Plan, Workload
from shardgraph.train.planning.devices import (
    create_sharding_context,
    describe_hardware,
    plan_for_attached_devices,
    select_kernels,
    start_kernel_build,
)
from shardgraph.train.training.callback import Callback, CallbackGroup, LoopState
from shardgraph.train.training.checkpointing import CheckpointCallback
from shardgraph.train.training.finetuning import load_initial_params
from shardgraph.train.training.loop import run_training_loop
from shardgraph.train.training.profiler import ProfilerCallback
from shardgraph.train.training.run_cache import RunCache
from shardgraph.train.training.setup import TrainingSetup
from shardgraph.train.training.step_logger import StepLogger
from shardgraph.train.training.summary import log_summary
from shardgraph.train.training.termination import SignalHandler, Watchdog
from shardgraph.train.training.time_estimate import TimeEstimateCallback
from shardgraph.train.training.tracker import open_tracker
from shardgraph.train.training.trainer import Trainer
from shardgraph.train.training.validation import ValidationCallback, should_stop_early

_COMPILE_TIMEOUT_SECONDS = 3600
_MIN_STALL_SECONDS = 600
_STALL_STEP_COUNT = 50


@dataclass(frozen=True)
class RunResult:
    """A run that has finished or was stopped early."""

    setup: TrainingSetup
    plan: Plan
    predictor: Predictor
    progress: TrainingProgress
    total_steps: int


def fit_run(
    config: Config,
    graphs: Mapping[str, Any] | None,
    named_keys: Collection[str],
    callbacks: Sequence[Callback] = (),
    cache: RunCache | None = None,
) -> TrainedModel:
    """Trains one run, and returns the model of its best step.

    Args:
        config: The requested config.
        graphs: In-memory graphs, in place of `data.path`.
        named_keys: The options that the user named. A resumed run takes its other defaults from the stored config.
        callbacks: The user's hooks of the training loop.
        cache: The datasets and the executables of earlier runs.
    """
    cache = cache or RunCache()
    user_callbacks = CallbackGroup(callbacks)
    result = train_run(create_setup(config, graphs, named_keys, cache), user_callbacks, cache)
    metadata, dataset = result.setup.metadata, result.setup.dataset
    return TrainedModel(
        RunDirectory(config.run_dir),
        result.plan.config,
        metadata,
        "best",
        dataset,
        result.predictor,
        result.setup.cutter,
    )


def train_run(setup: TrainingSetup, user_callbacks: CallbackGroup, cache: RunCache) -> RunResult:
    """Trains or resumes the run of `setup`, with the executables in `cache`."""
    run_directory = RunDirectory(setup.config.run_dir)
    _check_processes_agree(setup, user_callbacks)
    setup, config_to_plan = _restore_previous_config(setup, run_directory)
    with _limit_compile_time(setup.config):  # Kernels are compiled to verify them.
        plan = plan_for_attached_devices(config_to_plan, setup.workload)
        validation_plan = _plan_validation(setup, plan)
    sharding_context = create_sharding_context(plan)
    executables = cache.get_executables(setup, plan, sharding_context)
    trainer = Trainer(setup, plan, executables.model, sharding_context, executables)
    log_summary(setup, plan, trainer)

    stop_signal = 0
    with run_directory.storage.locked() if distributed.is_primary_process() else nullcontext():
        check_shared_access(run_directory.storage)
        progress = TrainingProgress(
            **distributed.broadcast_from_primary(lambda: asdict(_open_run(run_directory, setup, plan, cache)))
        )
        if progress.step >= trainer.total_steps:
            log_message(f"{run_directory.path} is already at step {progress.step}. Raise --train.steps to extend it.")
        elif not should_stop_early(plan.config.train, progress):
            log_message(
                f"run: {run_directory.path}" + (f", resuming after step {progress.step}" if progress.step else "")
            )
            time_estimate = TimeEstimateCallback(trainer, plan, validation_plan, progress.step)
            time_estimate.log_planned_time()
            _start_trainer(trainer, setup, plan, run_directory, progress.step)
            validation_loader = None
            if validation_plan:
                validation_loader = trainer.predictor.prepare_loader(
                    setup.validation_graphs[0], validation_plan.buckets
                )
            stop_signal = _train_steps(
                trainer, setup, plan, run_directory, progress, validation_loader, time_estimate, user_callbacks
            )

    if stop_signal:
        signal_name = signal.Signals(stop_signal).name
        log_message(f"Stopped by {signal_name} and saved at step {progress.step}. The same command resumes.")
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
    if progress.step < trainer.total_steps and not should_stop_early(plan.config.train, progress):
        log_message(f"Stopped by a callback at step {progress.step}.")
    elif progress.step < trainer.total_steps:
        log_message(
            f"Stopped early at step {progress.step}: {progress.stale_validations} validation(s) did not improve on "
            "the best (train.patience)."
        )
    return RunResult(setup, plan, trainer.predictor, progress, trainer.total_steps)


def create_setup(
    config: Config, graphs: Mapping[str, Any] | None, named_keys: Collection[str], cache: RunCache
) -> TrainingSetup:
    """Loads the data of a run, and resolves its config. The arguments are those of `fit_run`."""
    if graphs is not None:  # They replace the stored path.
        named_keys = [*named_keys, "data.path"]
    values = flatten_config(config)
    detected_keys = get_keys_with_trait(Trait.DETECTED)
    named_keys = [key for key in named_keys if key not in detected_keys or values[key] is not None]
    inherited = distributed.broadcast_from_primary(lambda: read_inherited_options(config, named_keys))
    requested_config = apply_inherited_options(config, inherited)
    start_kernel_build(requested_config)
    fixed_keys = distributed.broadcast_from_primary(lambda: list_fixed_keys(config, named_keys))
    load = cache.get_dataset_loader(requested_config)
    return TrainingSetup.from_config(requested_config, graphs, load=load, named_keys=fixed_keys)


def _check_processes_agree(setup: TrainingSetup, user_callbacks: CallbackGroup) -> None:
    local_keys = get_keys_with_trait(Trait.HOST_LOCAL_PATH)
    options = {key: value for key, value in flatten_config(setup.config).items() if key not in local_keys}
    versions = {f"the version of {name}": version(name) for name in ("shardgraph", "jax")}
    inputs = {"the data": setup.metadata.fingerprint[:12], "the callbacks": user_callbacks.list_class_names()}
    distributed.require_agreement(versions | options | inputs)


def _restore_previous_config(setup: TrainingSetup, run_directory: RunDirectory) -> tuple[TrainingSetup, Config]:
    """Returns `setup` with a resumed run's model inputs, and its config with the plan for the same hardware."""
    hardware = describe_hardware(setup.config)

    def read_previous_attempt() -> tuple[Any, ...]:
        config, metadata = setup.config, setup.metadata
        if run_directory.check_resumable(config, metadata):
            previous_config, metadata = run_directory.read()
            if run_directory.read_hardware() == hardware:
                config = apply_recorded_plan(config, previous_config)
        # Every process takes the primary's projection: linear algebra rounds differently on other CPUs.
        subgraphs = metadata.schema.subgraphs
        return asdict(metadata.signature), subgraphs and asdict(subgraphs), asdict(config)

    signature, subgraphs, config = distributed.broadcast_from_primary(read_previous_attempt)
    return setup.replace_inputs(Signature(**signature), subgraphs and SubgraphSpec(**subgraphs)), read_config(config)


def _plan_validation(setup: TrainingSetup, plan: Plan) -> Plan | None:
    """Plans validation on the training mesh, so that a graph that is too large is rejected before the first epoch."""
    if "val" not in setup.dataset.splits:
        if plan.config.train.patience:
            raise InputError("train.patience requires a validation split, and the data has none.")
        return None
    return plan_for_attached_devices(
        plan.config, Workload.from_graphs(setup.validation_graphs[0], setup.unplanned_model, training=False)
    )


def _open_run(run_directory: RunDirectory, setup: TrainingSetup, plan: Plan, cache: RunCache) -> TrainingProgress:
    """Creates the run unless it exists, and returns the progress of its latest valid checkpoint."""
    # Checked again, now that the lock keeps other jobs from creating it.
    if not run_directory.check_resumable(plan.config, setup.metadata):
        run_directory.create(plan.config, setup.metadata, setup.dataset)
    if plan.config.train.has_fingerprint_model and not run_directory.storage.exists(FINGERPRINTS_FILE):
        run_directory.storage.write(FINGERPRINTS_FILE, cache.get_fingerprint_model(setup).to_bytes())
    if setup.dataset.rejected:
        log_message(
            f"{len(setup.dataset.rejected)} skipped record(s) are listed in {run_directory.path}/{REJECTED_FILE}"
        )
    return CheckpointReader(run_directory.storage).find_latest_checkpoint(quarantine=True)


def _start_trainer(trainer: Trainer, setup: TrainingSetup, plan: Plan, run_directory: RunDirectory, step: int) -> None:
    """Brings `trainer` to `step`, and records the plan of this attempt."""
    config = plan.config
    with _limit_compile_time(config):
        trainer.start(CheckpointReader(run_directory.storage), step)
    if config.finetune.run and not step:
        random_params = jax.device_get(trainer.state.params)
        trainer.set_params(load_initial_params(config.finetune, setup.metadata.schema, random_params))
    kernels = {key: [choice.implementation for choice in choices] for key, choices in select_kernels(plan).items()}
    hardware = describe_hardware(config)
    distributed.broadcast_from_primary(lambda: run_directory.record_attempt(config, hardware, kernels))


def _train_steps(
    trainer: Trainer,
    setup: TrainingSetup,
    plan: Plan,
    run_directory: RunDirectory,
    progress: TrainingProgress,
    validation_loader: BatchLoader | None,
    time_estimate: TimeEstimateCallback,
    user_callbacks: CallbackGroup,
) -> int:
    """Runs the loop with its callbacks, and returns the number of the signal that stopped any process, or 0."""
    config, storage = plan.config, run_directory.storage
    stall_seconds = config.run.stall_seconds or max(_MIN_STALL_SECONDS, _STALL_STEP_COUNT * plan.estimate.seconds)
    with SignalHandler() as signal_handler, Watchdog(stall_seconds) as watchdog:
        with ExitStack() as stack:
            tracker = stack.enter_context(open_tracker(run_directory, config, progress.step))
            state = LoopState(
                config, trainer.total_steps, progress, lambda: trainer.state.inference_params, tracker.log
            )
            writer = stack.enter_context(CheckpointWriter(storage, progress, config.checkpoint.keep))
            profiler = stack.enter_context(ProfilerCallback(storage, config.log.profile))
            show_progress = stack.enter_context(
                open_progress_bar(
                    "step",
                    progress.step,
                    trainer.total_steps,
                    enabled=distributed.is_primary_process(),
                    log_immediately=True,
                )
            )
            callbacks: list[Callback] = [signal_handler, watchdog, time_estimate, profiler]
            if validation_loader is not None:
                labeled_graphs = setup.validation_graphs[1]
                fingerprint_scores = None
                if config.train.fingerprints == "blend":
                    fingerprint_model = read_fingerprint_model(storage, setup.metadata.schema)
                    fingerprint_scores = fingerprint_model.compute_scores(labeled_graphs)
                callbacks.append(
                    ValidationCallback(
                        config.train,
                        trainer,
                        setup.task,
                        validation_loader,
                        labeled_graphs,
                        tracker,
                        watchdog,
                        fingerprint_scores,
                    )
                )
            callbacks.append(user_callbacks)
            callbacks.append(stack.enter_context(CheckpointCallback(config, trainer, writer, tracker, watchdog)))
            step_logger = StepLogger(trainer, progress, tracker, config.log.every, show_progress)
            run_training_loop(trainer, state, step_logger, callbacks)
            watchdog.restart("A save")
        watchdog.restart("")
        user_callbacks.after_training(state)
        # No process leaves before the primary has finished. A signal may also have come too late for the loop.
        return max(distributed.all_gather_object(state.stop_signal or signal_handler.get_request()))


def _limit_compile_time(config: Config) -> Watchdog:
    return Watchdog(max(_COMPILE_TIMEOUT_SECONDS, config.run.stall_seconds or 0), "Compiling")
