"""Writes metrics to metrics.jsonl and, if enabled, to TensorBoard and Weights & Biases, on the primary process only."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardgraph.graphs.sources.paths import redact_url
from shardgraph.parallel import distributed
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config
from shardgraph.train.persistence.metrics_log import METRICS_FILE, truncate_rows
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.persistence.storage import LogFile

if TYPE_CHECKING:
    from shardgraph.train.training.event_log import EventLog

_WANDB_TIMEOUT_SECONDS = 30


@dataclass
class Tracker:
    """Logs rows to `file`, to the run `wandb` and to `event_log`. Each may be None."""

    file: LogFile | None = None
    wandb: Any = None
    event_log: "EventLog | None" = None

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Logs the row `values` of `step`. After a failure of wandb, only the files receive rows."""
        values = {name: np.asarray(value).tolist() for name, value in values.items()}  # Callbacks may pass arrays.
        row = {"step": step, **values, "time": time.time()}
        if self.file:
            self.file.append(json.dumps(row) + "\n")
        if self.event_log:
            self.event_log.append_row(row)
        if wandb := self.wandb:
            self.wandb = None
            with _suppress_wandb_errors():
                wandb.log({"step": step, **values})
                self.wandb = wandb

    def sync(self) -> None:
        """Returns once the rows in the file are durable."""
        if self.file:
            self.file.sync()


def get_sweep_trial_id() -> str | None:
    """Returns the run id that a wandb sweep agent assigned to this process, if any."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


@contextmanager
def open_tracker(run_directory: RunDirectory, config: Config, resumed_step: int) -> Iterator[Tracker]:
    """Yields the tracker of `run_directory`, whose log is first truncated to `resumed_step`."""
    if not distributed.is_primary_process():
        yield Tracker()
        return
    truncate_rows(run_directory.storage, resumed_step)
    with ExitStack() as stack:
        wandb = stack.enter_context(open_wandb_run(run_directory, config)) if config.log.wandb else None
        tracker = Tracker(stack.enter_context(run_directory.storage.open_log(METRICS_FILE)), wandb)
        if config.log.tensorboard:
            from shardgraph.train.training.event_log import open_event_log

            tracker.event_log = stack.enter_context(open_event_log(run_directory.storage))
        yield tracker


@contextmanager
def open_wandb_run(run_directory: RunDirectory, config: Config) -> Iterator[Any]:
    """Yields a wandb run for `run_directory` and `config`, or None. No failure of wandb ends or delays training."""
    run = None
    exit_code = 1
    with _suppress_wandb_errors():
        run = _start_wandb(run_directory, config)
    try:
        yield run
        exit_code = 0
    finally:
        if run:
            with _suppress_wandb_errors():
                run.finish(exit_code)


@contextmanager
def _suppress_wandb_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its service is another process, which can fail in any way.
        log_message(
            f"wandb failed ({type(error).__name__}: {error}). Training continues, and {METRICS_FILE} has everything."
        )


def _start_wandb(run_directory: RunDirectory, config: Config) -> Any:
    """Starts one wandb run per attempt, in one group, as wandb would drop the steps that a resume repeats."""
    import wandb

    redacted_data = replace(config.data, path=config.data.path and redact_url(config.data.path))
    path = Path(run_directory.path).resolve()
    options: dict[str, Any] = {
        "project": config.log.wandb_project,
        "group": f"{path.parent.name}/{path.name}" if path.name.startswith(("seed-", "fold-", "trial-")) else path.name,
        "dir": run_directory.path if isinstance(run_directory.path, Path) else None,
        "config": asdict(replace(config, data=redacted_data)),
        "reinit": "create_new",
        "settings": wandb.Settings(
            console="off", quiet=True, init_timeout=_WANDB_TIMEOUT_SECONDS, finish_timeout=_WANDB_TIMEOUT_SECONDS
        ),
    }
    try:
        is_online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(prompt=False):
            raise wandb.errors.UsageError("no key was found")
        run = wandb.init(**options)
    except wandb.Error as error:
        log_message(f"wandb: logging offline ({error}). Upload later with `wandb sync`.")
        run = wandb.init(**options, mode="offline")
    run.define_metric("*", step_metric="step")
    return run
