"""The user's own code, which `launch --package` copies for every worker.

The importable files are copied and not built, so that launching needs no build backend and no network.
"""

import tomllib
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from email.parser import BytesParser
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from shardgraph.common.errors import InputError

_MAX_PACKAGE_BYTES = 2**28
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_DEVELOPMENT_NAMES = ("tests", "test", "docs", "build", "setup", "conftest", "noxfile")


@dataclass(frozen=True)
class UserPackages:
    """The content of one directory on the import path of every worker.

    Attributes:
        files: The content of each file, by its path in that directory.
        requirements: The dependencies that the packages declare, except Shardgraph.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    requirements: Sequence[str] = ()

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> "UserPackages":
        """Reads each of `paths`: a project, a package directory, a module or a wheel."""
        files: dict[str, bytes] = {}
        requirements: list[str] = []
        for path_text in paths:
            try:
                package = _read_package(Path(path_text).expanduser().resolve())
                requirements += [
                    text for text in package.requirements if canonicalize_name(Requirement(text).name) != "shardgraph"
                ]
            except (InputError, OSError, zipfile.BadZipFile, tomllib.TOMLDecodeError, InvalidRequirement) as error:
                raise InputError(f"--package={path_text}: {error}") from error
            for name, content in package.files.items():
                if files.setdefault(name, content) != content:
                    raise InputError(f"--package={path_text} has {name}, which an earlier --package also has.")
        return cls(files, requirements)

    @property
    def names(self) -> list[str]:
        """The top-level packages and modules."""
        top_level_names = {PurePosixPath(name).parts[0].removesuffix(".py") for name in self.files}
        return sorted(filter(str.isidentifier, top_level_names))

    def write_files(self, directory: Path) -> None:
        """Writes the files under `directory`."""
        for name, content in self.files.items():
            if not (directory / name).is_file() or (directory / name).read_bytes() != content:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(content)


def _read_package(path: Path) -> UserPackages:
    if not path.exists():
        raise InputError("there is no such file or directory.")
    if path.suffix == ".whl":
        return _read_wheel(path)
    requirements: list[str] = []
    if path.is_file() and path.suffix != ".py":
        raise InputError("expected a project or package directory, a .py file or a wheel.")
    is_importable = path.is_file() or (path / "__init__.py").is_file()
    files = _list_files(path) if is_importable else _list_project_files(path)
    if (path / "pyproject.toml").is_file():
        project = tomllib.loads((path / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
        requirements = project.get("dependencies", [])
    if not files:
        raise InputError("it has no Python package or module.")
    _check_size(sum(file.stat().st_size for file in files.values()))
    return UserPackages({name: file.read_bytes() for name, file in files.items()}, requirements)


def _list_project_files(directory: Path) -> dict[str, Path]:
    """Returns the packages and modules of a project with a flat or a src layout, by their paths on import."""
    has_source_directory = (directory / "src").is_dir() and not (directory / "src/__init__.py").exists()
    files: dict[str, Path] = {}
    for child in sorted((directory / "src" if has_source_directory else directory).iterdir()):
        is_package = (child / "__init__.py").is_file() or (has_source_directory and child.is_dir())
        name = child.name.removesuffix(".py")
        if (is_package or child.suffix == ".py") and name.isidentifier() and name not in _DEVELOPMENT_NAMES:
            files |= _list_files(child)
    if directory.name.isidentifier() and not any((directory / name).exists() for name in _PROJECT_FILES):
        # The directory may itself be a package that has no __init__.py.
        files = {f"{directory.name}/{name}": file for name, file in files.items()} | files
    return files


def _list_files(path: Path) -> dict[str, Path]:
    """Returns the module or the files of the package at `path`, except hidden files, which may hold credentials."""
    if path.is_file():
        return {path.name: path}
    files = {}
    for directory, subdirectory_names, file_names in path.walk():
        subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith((".", "__pycache__"))]
        for file in (directory / name for name in file_names if not name.startswith(".")):
            if file.is_file():
                files[file.relative_to(path.parent).as_posix()] = file
    return dict(sorted(files.items()))


def _read_wheel(path: Path) -> UserPackages:
    with zipfile.ZipFile(path) as wheel:
        _check_size(sum(member.file_size for member in wheel.infolist()))
        files = {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    requirements = []
    for name, content in files.items():
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"the wheel has the path {name}, which is outside it.")
        if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
            requirements += BytesParser().parsebytes(content).get_all("Requires-Dist", [])
    return UserPackages(files, [text for text in requirements if "extra" not in text.partition(";")[2]])


def _check_size(byte_count: int) -> None:
    if byte_count > _MAX_PACKAGE_BYTES:
        raise InputError(f"it has {byte_count:,} bytes, but at most 256 MiB is sent. Move data out of the package.")
