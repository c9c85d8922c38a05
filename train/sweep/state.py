"""The trials of a sweep, as `sweep.json` and `trials.csv` store them."""

import csv
import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardgraph.common.errors import InputError
from shardgraph.graphs.writers.table import escape_formula
from shardgraph.train.persistence.run_directory import SWEEP_FILE, RunDirectory
from shardgraph.train.sweep.config import format_value

TRIALS_FILE = "trials.csv"


@dataclass
class Trial:
    """One set of parameter values, and its outcome."""

    number: int
    """Its index in the sweep, from 0."""
    parameters: dict[str, Any]
    """The value of each swept key."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    """A trial that was interrupted stays "running"."""
    score: float | None = None
    """The best validation score, or the mean of those of its seeds and folds."""
    score_std: float | None = None
    """The standard deviation over its seeds and folds."""
    seconds: float = 0.0
    """The duration of its last attempt."""
    error: str | None = None
    """Why it failed."""
    curve: list[tuple[int, float]] = field(default_factory=list, repr=False)
    """Pairs of progress and the score that it had reached then. Progress counts 100 for each of its runs."""

    @property
    def name(self) -> str:
        """The name of its directory."""
        return f"trial-{self.number:03}"


@dataclass
class SweepResult:
    """The trials of a sweep. `run_sweep` returns it."""

    metric: str
    """The validation metric that ranks the trials."""
    higher_is_better: bool
    """The direction of `metric`."""
    base_values: dict[str, Any] = field(repr=False)
    """The config values that a later attempt must also have, by dotted key."""
    data_fingerprint: str = field(repr=False)
    """The hash of the data that a later attempt must also have."""
    parameter_keys: list[str]
    """The swept config keys."""
    run_dir: str | Path
    """The directory of the sweep."""
    trials: list[Trial] = field(default_factory=list)
    """In the order in which they started."""

    @classmethod
    def read(cls, directory: RunDirectory) -> "SweepResult | None":
        """Returns the sweep that is stored in a directory, or None if it holds none.

        Args:
            directory: Any run directory.
        """
        stored = directory.read_sweep()
        if stored is None:
            return None
        try:
            trials = [Trial(**trial) for trial in stored["state"]["trials"]]
            for trial in trials:
                for key in set(trial.parameters) ^ set(stored["state"]["parameter_keys"]):
                    raise KeyError(key)
            return cls(**stored["state"] | {"trials": trials, "run_dir": directory.path})
        except (KeyError, TypeError) as error:
            raise InputError(f"{directory.path}/{SWEEP_FILE} is corrupt: {error!r}") from error

    @property
    def ranked_trials(self) -> list[Trial]:
        """The complete trials from best to worst, then the pruned ones, then the others."""
        sign = -1 if self.higher_is_better else 1
        return sorted(
            self.trials, key=lambda trial: (trial.state != "complete", trial.score is None, sign * (trial.score or 0))
        )

    @property
    def best_trial(self) -> Trial | None:
        """The complete trial with the best score, or the first of several, or None if no trial is complete."""
        return next((trial for trial in self.ranked_trials if trial.state == "complete"), None)

    def write(self, directory: RunDirectory) -> None:
        """Replaces `sweep.json` and `trials.csv`.

        Args:
            directory: The directory of the sweep, whose lock this process holds.
        """
        best_trial = self.best_trial
        state = {name: value for name, value in asdict(self).items() if name != "run_dir"}
        directory.record_sweep(best_trial.name if best_trial else None, state)
        text = io.StringIO()
        rows: list[list[Any]] = [
            ["trial", "state", *self.parameter_keys, "score", "score_std", "metric", "best", "seconds", "error"]
        ]
        for trial in self.trials:
            values = [format_value(trial.parameters[key]) for key in self.parameter_keys]
            outcome = [trial.score, trial.score_std, f"val/{self.metric}", format_value(trial is best_trial)]
            rows.append([trial.name, trial.state, *values, *outcome, round(trial.seconds, 1), trial.error])
        csv.writer(text).writerows([escape_formula(x) if isinstance(x, str) else x for x in row] for row in rows)
        directory.storage.write(TRIALS_FILE, text.getvalue().encode(errors="backslashreplace"))
