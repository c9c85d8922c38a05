"""The files that TPU hosts receive: a wheel of the running code, constraints, the config, data and user packages."""

import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardgraph.common.class_import import get_package_name
from shardgraph.common.errors import InputError
from shardgraph.common.gcs import is_gcs_url
from shardgraph.common.trust import list_class_paths
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.sources.paths import is_archive, is_local, list_data_files
from shardgraph.scripts.launchers.job import CONFIG_FILE, Job, compute_digest
from shardgraph.scripts.launchers.shell import Shell
from shardgraph.scripts.launchers.wheel_builder import (
    format_constraints,
    get_wheel_filename,
    read_wheel_contents,
    write_wheel,
)

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAX_DATA_BYTES = 2**30


@dataclass(frozen=True)
class Bundle:
    """A job and the files that it needs.

    Attributes:
        job: The job, with local paths made relative to the bundle's directory.
        data_paths: The local path of each data file, by its path in the bundle.
    """

    job: Job
    data_paths: dict[str, Path]

    @classmethod
    def from_job(cls, job: Job) -> "Bundle":
        """Returns the bundle of `job`, and raises InputError if TPU hosts could not reach one of its paths."""
        job = job.add_import_path(Path(), shares_file_system=False)
        config = job.config
        if config is None:
            return cls(job, data_paths={})
        if not is_gcs_url(config.run_dir):
            raise InputError(
                f"run.dir={config.run_dir} is a local path, but TPU hosts share no disk, and lose theirs when "
                "preempted. Set --run.dir=gs://BUCKET/RUN."
            )
        if config.finetune.run and not is_gcs_url(config.finetune.run):
            raise InputError(f"TPU hosts cannot read finetune.run={config.finetune.run}. Copy that run to gs://.")
        data_path = config.data.path
        if not data_path:
            raise InputError("data.path is not set. Pass --data.path, also to resume: TPU hosts retain no copy.")
        data_paths = {}
        if is_local(data_path):
            from shardgraph.graphs.readers.files.split_file import list_adjacent_split_files  # It imports NumPy.

            local_path = Path(data_path).expanduser().absolute()
            files = list_data_files(local_path, has_custom_reader=config.data.reader is not None)
            files |= {path.name: path for path in list_adjacent_split_files(local_path, config.data)}
            data_paths = {f"data/{name}": path for name, path in files.items()}
            _check_data_size(data_path, list(data_paths.values()))
            data_path = f"data/{local_path.name}"
        _check_encoder_inputs(config.data)
        _check_packages_are_sent(job)
        config_values = {**job.config_values, "data.path": data_path, "mesh.platform": config.mesh.platform or "tpu"}
        if (split_file := config.data.split_file) and is_local(split_file):
            split_path = Path(split_file).expanduser().absolute()
            if not split_path.is_file():
                raise InputError(f"There is no file {split_file}. Check --data.split_file.")
            config_values["data.split_file"] = f"splits/{split_path.name}"
            data_paths[f"splits/{split_path.name}"] = split_path
        return cls(replace(job, config_values=config_values), data_paths)

    @property
    def requirement(self) -> str:
        """The pip requirement that installs the wheel, with its extras."""
        config = self.job.config
        # Without a config it is unknown whether the run has encoders, so the hosts get them if this machine has them.
        has_encoders = config.data.encoder_configs if config else find_spec("torchax")
        return f"./{get_wheel_filename()}[{'tpu,encoders' if has_encoders else 'tpu'}]"

    @property
    def pip_arguments(self) -> str:
        """The shell words that install the dependencies of the user's packages, and the wheel."""
        return " ".join([*map(shlex.quote, self.job.packages.requirements), f'"{self.requirement}"'])

    def compute_digest(self) -> str:
        """Returns a hash of every file of the bundle."""
        code = (name.encode() + content for name, content in read_wheel_contents().items())
        data = (name.encode() + path.read_bytes() for name, path in self.data_paths.items())
        texts = (self.job.config_yaml, format_constraints(), self.job.package_directory_name, self.pip_arguments)
        return compute_digest(*code, *data, *(text.encode() for text in texts))

    def write_files(self, directory: Path, shell: Shell) -> None:
        """Replaces the content of `directory` with the bundle, unless `shell` is a dry run."""
        filenames = [get_wheel_filename(), "constraints.txt", *self.data_paths]
        shell.print_comment(f"{directory} gets {', '.join(filenames)}, and:")
        if not shell.dry_run:
            shutil.rmtree(directory, ignore_errors=True)
            shell.write_file(directory / "constraints.txt", format_constraints())
            write_wheel(directory)
            for name, path in self.data_paths.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, directory / name)
        if self.job.config:
            shell.write_file(directory / CONFIG_FILE, self.job.config_yaml)
        self.job.write_packages(directory, shell)


def _check_data_size(data_path: str, files: list[Path]) -> None:
    if not files:
        raise InputError(f"There is no data at {data_path}. Check --data.path.")
    byte_count = sum(path.stat().st_size for path in files)
    if byte_count > _MAX_DATA_BYTES:
        raise InputError(
            f"data.path={data_path} has {byte_count:,} bytes, but at most 1 GiB is sent to TPU hosts. Copy it to gs://."
        )


def _check_packages_are_sent(job: Job) -> None:
    """Raises InputError if a class of `job` is in neither one of its packages nor a dependency of those."""
    required_distributions = {canonicalize_name(Requirement(text).name) for text in job.packages.requirements}
    for class_path in list_class_paths(job.config_values):
        name = get_package_name(class_path)
        if name not in ("shardgraph", *job.packages.names):
            distributions = map(canonicalize_name, packages_distributions().get(name, [name]))
            if required_distributions.isdisjoint(distributions):
                raise InputError(f"TPU hosts cannot import {class_path}. Send {name} to them with --package=PATH.")


def _check_encoder_inputs(data_config: DataConfig) -> None:
    """Raises InputError if `data_config` refers to local encoders or audio files, which are not bundled."""
    for encoder_config in data_config.encoder_configs.values():
        if Path(encoder_config.model).expanduser().is_dir():
            raise InputError(
                f"TPU hosts cannot read the directory {encoder_config.model}. Name a model on the Hugging Face Hub."
            )
    data_path = data_config.path or ""
    if data_config.audio and is_local(data_path) and not is_archive(data_path):
        raise InputError(
            f"TPU hosts are not sent audio files, which data.audio requires. Copy {data_path} and its audio files to "
            "gs://, or put them in an archive."
        )
