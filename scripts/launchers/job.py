"""The job that a launcher starts."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from shardgraph.common.class_import import IMPORT_PATH_VARIABLE, list_added_directories
from shardgraph.scripts.launchers.packages import UserPackages
from shardgraph.scripts.launchers.shell import Shell
from shardgraph.train.config import Config
from shardgraph.train.config_loader import build_config

CONFIG_FILE = "config.yaml"
# -P keeps the working directory off sys.path, where a user's models/ or train.py would shadow other packages.
PYTHON_COMMAND = (sys.executable, "-P")
SHARDGRAPH_COMMAND = (*PYTHON_COMMAND, "-m", "shardgraph.scripts.main")
_SUBCOMMANDS_WITHOUT_RUN = ("embed", "doctor")


@dataclass(frozen=True)
class Job:
    """A training run, or another subcommand.

    Attributes:
        config_values: The values that the user set, by `section.key`. A resumed run takes the others from its run
            directory.
        subcommand: The command line of a subcommand other than `train`, or empty for training.
        environment: Environment variables for every worker.
        packages: The user's code, which every worker receives.
        trusted_packages: The packages that a stored config may import on the workers.
        sweep_values: The `sweep` section by dotted key. Unless it is empty, the job is a sweep.
    """

    config_values: Mapping[str, Any]
    subcommand: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    packages: UserPackages = field(default_factory=UserPackages)
    trusted_packages: Sequence[str] = ()
    sweep_values: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def config(self) -> Config | None:
        """The training config, or None for another subcommand."""
        return None if self.subcommand else build_config(dict(self.config_values))

    @property
    def config_yaml(self) -> str:
        """`config_values` and `sweep_values` as the text of a config file."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in {**self.config_values, **self.sweep_values}.items():
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
        return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)

    @property
    def export_lines(self) -> str:
        """`environment` as lines of a shell script."""
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items())

    @property
    def name(self) -> str:
        """A name that is the same for every launch of one run, and valid for every scheduler."""
        identity = self.config.run_dir if self.config else shlex.join(self.subcommand)
        label = Path(identity).name if self.config else self.subcommand[0]
        slug = re.sub("[^a-z0-9]+", "-", label.lower())[:16].strip("-")
        return "-".join(filter(None, ["sg", slug, compute_digest(identity.encode())[:6]]))

    @property
    def output_directory(self) -> Path:
        """The directory of the generated files, relative to the working directory."""
        return Path(".shardgraph", self.name)

    @property
    def package_directory_name(self) -> str:
        """The directory of `packages`. It is named by content, so that a later launch cannot change a queued job."""
        return f"packages-{compute_digest(*(name.encode() + data for name, data in self.packages.files.items()))}"

    def write_packages(self, directory: Path, shell: Shell) -> None:
        """Writes `packages` to their subdirectory of `directory`, unless `shell` is a dry run."""
        if self.packages.files:
            shell.print_comment(f"{directory / self.package_directory_name} gets {', '.join(self.packages.names)}.")
        if not shell.dry_run:
            self.packages.write_files(directory / self.package_directory_name)

    def add_import_path(self, directory: Path, *, shares_file_system: bool) -> "Job":
        """Returns a copy whose workers import `packages` from where `write_packages` puts them in `directory`.

        With `shares_file_system`, they also find the modules that this process found beside the config file.
        """
        entries = [str(directory / self.package_directory_name)] if self.packages.files else []
        entries += list_added_directories() if shares_file_system else []
        variables = {IMPORT_PATH_VARIABLE: os.pathsep.join(entries)} if entries else {}
        return replace(self, environment={**self.environment, **variables})

    def make_arguments(self, config_file: str | Path) -> list[str]:
        """Returns the arguments of `shardgraph` on a worker that has `config_yaml` in `config_file`."""
        arguments = (
            ["sweep" if self.sweep_values else "train", str(config_file)] if self.config else list(self.subcommand)
        )
        if arguments[0] in _SUBCOMMANDS_WITHOUT_RUN:
            return arguments
        return [*arguments, *(f"--trust={package}" for package in self.trusted_packages)]


def compute_digest(*contents: bytes) -> str:
    """Returns a 12-digit hexadecimal hash of `contents`."""
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:12]
