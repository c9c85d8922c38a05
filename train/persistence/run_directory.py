"""Reads and writes the config and the metadata of a run directory."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from shardgraph.common.errors import InputError
from shardgraph.graphs import Dataset
from shardgraph.train.config import Config
from shardgraph.train.config_loader import CONFIG_FILE, METADATA_FILE, dump_config_yaml, parse_config_yaml
from shardgraph.train.persistence.checkpoints import CHECKPOINTS_DIRECTORY
from shardgraph.train.persistence.fingerprint_file import FINGERPRINTS_FILE
from shardgraph.train.persistence.metadata import RunMetadata
from shardgraph.train.persistence.metrics_log import METRICS_FILE
from shardgraph.train.persistence.resume import list_differences
from shardgraph.train.persistence.storage import open_storage
from shardgraph.train.persistence.training_hashes import TRAINING_HASHES_FILE, write_training_hashes

FORMAT_VERSION = 6
"""An older format lacks some options and fields, whose defaults reproduce its behavior."""
HARDWARE_FILE = "hardware.json"
REJECTED_FILE = "rejected.csv"
EXPERIMENT_FILE = "experiment.json"
"""Lists the member runs of an experiment, whose directory has none of the other files."""
SWEEP_FILE = "sweep.json"
"""Lists the trials of a sweep, each of which is a run or an experiment in a subdirectory."""

_RESERVED_NAMES = (
    FINGERPRINTS_FILE,
    METRICS_FILE,
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILE,
    REJECTED_FILE,
    HARDWARE_FILE,
    EXPERIMENT_FILE,
    SWEEP_FILE,
    TRAINING_HASHES_FILE,
)
_CONFLICT_REMEDY = "Nothing was changed. Choose another --run.dir."


class RunDirectory:
    """The directory of a run, or of an experiment of several runs.

    Args:
        path: A local directory or a `gs://` URL, which need not exist yet.
    """

    def __init__(self, path: str | Path) -> None:
        self.storage = open_storage(path)
        self.path = self.storage.path

    def read(self) -> tuple[Config, RunMetadata]:
        """Returns the stored config and metadata. Pass the config's classes to `check_trust` before using them."""
        metadata = self._read_metadata()
        config = parse_config_yaml(self._read_required_file(CONFIG_FILE), f"{self.path}/{CONFIG_FILE}")
        # The config of format 1 lacks some options that the schema determines.
        return replace(config, data=metadata.schema.apply_to_config(config.data)), metadata

    def contains_run(self) -> bool:
        """Returns whether a run has been created here."""
        return self.storage.exists(METADATA_FILE) and self.storage.exists(CONFIG_FILE)

    def list_members(self) -> list[str]:
        """Returns the names of the member runs, or an empty list if this is not an experiment."""
        content = self.storage.read(EXPERIMENT_FILE)
        if not content:
            return []
        with self._parse_versioned_json(EXPERIMENT_FILE, content) as stored:
            return [Path(name).name for name in stored["members"]]

    def record_members(self, names: list[str]) -> None:
        """Adds `names` to the experiment. An existing member stays unless it was never trained."""
        stored_names = self.list_members()
        retained = [
            name for name in stored_names if name in names or RunDirectory(f"{self.path}/{name}").contains_run()
        ]
        members = list(dict.fromkeys([*retained, *names]))
        if members != stored_names:
            self._write_json(EXPERIMENT_FILE, {"format": FORMAT_VERSION, "members": members})

    def read_sweep(self) -> dict[str, Any] | None:
        """Returns what `record_sweep` stored, or None if this is not a sweep."""
        content = self.storage.read(SWEEP_FILE)
        if content is None:
            return None
        with self._parse_versioned_json(SWEEP_FILE, content) as stored:
            return {"best": stored["best"], "state": stored["state"]}

    def record_sweep(self, best: str | None, state: dict[str, Any]) -> None:
        """Stores the `state` of a sweep, and the directory name of its `best` trial."""
        self._write_json(SWEEP_FILE, {"format": FORMAT_VERSION, "best": best, "state": state})

    def find_best_trial(self) -> "RunDirectory | None":
        """Returns the directory of the best trial, or None if this is not a sweep."""
        sweep = self.read_sweep()
        if sweep is None:
            return None
        if not sweep["best"]:
            raise InputError(f"{self.path} is a sweep that has no completed trial. The same sweep command resumes it.")
        return RunDirectory(f"{self.path}/{Path(str(sweep['best'])).name}")

    def check_resumable(self, config: Config, metadata: RunMetadata) -> bool:
        """Returns whether the directory already holds the run of `config` and `metadata`.

        Raises:
            InputError: If it holds a different run, or foreign files that a run would overwrite.
        """
        if not self.storage.exists(METADATA_FILE):
            for name in _RESERVED_NAMES:
                if self.storage.exists(name):
                    raise InputError(f"{self.path} is not a run directory, but has a {name}. {_CONFLICT_REMEDY}")
            return False
        if not self.storage.exists(CONFIG_FILE) and not self.storage.exists(CHECKPOINTS_DIRECTORY):
            # `create` was killed between its two files, unless run.json is foreign, in which case this raises.
            self._read_metadata()
            return False
        if differences := list_differences(*self.read(), config, metadata):
            raise InputError(f"{self.path} holds a different run: {'; '.join(differences)}. {_CONFLICT_REMEDY}")
        return True

    def create(self, config: Config, metadata: RunMetadata, dataset: Dataset) -> None:
        """Writes `config`, `metadata`, and the rejected records and the training hashes of `dataset`."""
        # First, because this file marks the others as Shardgraph's.
        self._write_json(METADATA_FILE, {"format": FORMAT_VERSION, **metadata.to_dict()})
        if dataset.rejected:
            text = io.StringIO()
            csv.writer(text).writerows([("record", "reason"), *map(astuple, dataset.rejected)])
            self.storage.write(REJECTED_FILE, text.getvalue().encode())
        write_training_hashes(self.storage, dataset)
        self.storage.write(CONFIG_FILE, dump_config_yaml(config).encode())

    def record_attempt(self, config: Config, hardware: str, kernels: dict[str, list[str]]) -> None:
        """Stores the planned `config` of this attempt, with the `hardware` and the `kernels` that it runs on."""
        self.storage.remove(HARDWARE_FILE)
        self.storage.write(CONFIG_FILE, dump_config_yaml(config).encode())
        self._write_json(HARDWARE_FILE, {"hardware": hardware, **kernels})

    def read_hardware(self) -> str | None:
        """Returns the hardware of the previous attempt, or None if it is not recorded."""
        with suppress(ValueError, TypeError, KeyError):
            return json.loads(self.storage.read(HARDWARE_FILE) or "")["hardware"]
        return None

    def _read_metadata(self) -> RunMetadata:
        with self._parse_versioned_json(METADATA_FILE, self._read_required_file(METADATA_FILE)) as stored:
            return RunMetadata.from_dict(stored)

    def _read_required_file(self, name: str) -> bytes:
        content = self.storage.read(name)
        if content is None:
            if best_trial := self.find_best_trial():
                raise InputError(f"{self.path} is a sweep, not a run. Its best trial is {best_trial.path}.")
            raise InputError(f"{self.path} is not a run directory: it has no {name}.")
        return content

    @contextmanager
    def _parse_versioned_json(self, name: str, content: bytes) -> Iterator[dict[str, Any]]:
        """Yields the parsed `content` of the file `name`. A missing key in the block also counts as corruption."""
        try:
            stored = json.loads(content)
            if stored["format"] > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a newer Shardgraph. Upgrade to open it.")
            yield stored
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{self.path}/{name} is corrupt, or is not Shardgraph's: {error!r}") from error

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        self.storage.write(name, json.dumps(value).encode())
