"""Classifies and resolves sources. A source is a value of `data.path`: a local path, a URL or `example:NAME`."""

import glob
import os
import posixpath
import re
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from shardgraph.graphs.sources.formats import SDF_SUFFIXES, find_file_format, get_format_suffix

LAYOUT_SUBDIRECTORIES = ("raw", "split", "mapping")
"""The subdirectories of an OGB or TU dataset."""
SHARD_DIRECTORY = "data"
"""The subdirectory in which Hugging Face stores the shards of a dataset."""
_SPLIT_SUBDIRECTORIES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
STRUCTURE_SUBDIRECTORIES = ("structures", "cif", "cifs", "pdb", "pdbs", "xyz")
"""The subdirectories that may hold the files that a table of labels names."""
DATA_SUBDIRECTORIES = (*LAYOUT_SUBDIRECTORIES, SHARD_DIRECTORY, *_SPLIT_SUBDIRECTORIES, *STRUCTURE_SUBDIRECTORIES)
"""The only subdirectories of a dataset that a reader opens."""
DGL_METADATA_FILE = "meta.yaml"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")


def is_http_url(source: str) -> bool:
    """Returns whether `source` is an HTTP or HTTPS URL."""
    return source.startswith(("http://", "https://"))


def is_remote(source: str) -> bool:
    """Returns whether reading `source` uses the network."""
    return source.startswith("gs://") or is_http_url(source)


def is_local(source: str) -> bool:
    """Returns whether `source` is a path in the local file system."""
    return not (source.startswith("example:") or is_remote(source))


def is_archive(name: str) -> bool:
    """Returns whether `name` has the suffix of a zip or tar archive."""
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def is_document(name: str) -> bool:
    """Returns whether the file `name` describes a dataset, as README.txt, LICENSE and RELEASE_v1.txt do."""
    pattern = r"readme.*|licen[cs]e[^.]*|(licen[cs]e|release|requirements).*\.(txt|md|rst|pdf)"
    return bool(re.fullmatch(pattern, name, re.IGNORECASE))


def is_data_file(name: str) -> bool:
    """Returns whether `name` has the suffix of a registered format and is not a hidden file."""
    return find_file_format(Path(name)) is not None and not PurePosixPath(name).name.startswith(".")


def is_hidden(name: str) -> bool:
    """Returns whether the relative path `name` has a component that starts with a dot."""
    return any(part.startswith(".") for part in PurePosixPath(name).parts)


def is_dataset_member(name: str) -> bool:
    """Returns whether the reader of a directory could open the file `name`."""
    return is_data_file(name) or PurePosixPath(name).name == DGL_METADATA_FILE


def make_absolute_path(source: str) -> str:
    """Returns a local `source` as an absolute path, and any other `source` unchanged.

    Symbolic links are not resolved, because the name of the link may be all that identifies the format.
    """
    if not is_local(source):
        return source
    return str(Path(os.path.expanduser(source)).absolute())  # noqa: PTH111


def redact_url(source: str) -> str:
    """Returns `source` without the user information and query of an HTTP URL, which may hold credentials."""
    if not is_http_url(source):
        return source
    url = urlsplit(source)
    host = url.netloc.rpartition("@")[2]
    return f"{url.scheme}://{host}{url.path}"


def get_source_path(source: object) -> str | None:
    """Returns `source` as a string if it names a file, a directory, a URL or an example, and None otherwise.

    Dots and slashes do not identify a path, because a SMILES string may contain both.
    """
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if not isinstance(source, str) or not source:
        return None
    if not is_local(source) or find_file_format(Path(source)) or os.path.exists(make_absolute_path(source)):  # noqa: PTH110
        return source
    return None


def list_data_files(path: Path, *, has_custom_reader: bool = False) -> dict[str, Path]:
    """Returns every file that reading `path` could open, keyed by its path relative to `path.parent`.

    A custom reader may open any visible file in a directory, and beside a file, those that differ in the suffix.
    """
    if has_custom_reader and path.is_dir():
        files = [file for file in path.rglob("*") if not is_hidden(file.relative_to(path).as_posix())]
    elif has_custom_reader:
        files = [path, *path.parent.glob(f"{glob.escape(path.name.partition('.')[0] or path.name)}.*")]
    elif path.is_dir():
        nested_files = (file for name in DATA_SUBDIRECTORIES for file in (path / name).rglob("*"))
        files = [file for file in (*path.iterdir(), *nested_files) if is_dataset_member(file.name)]
    else:
        files = [path, *map(path.with_name, get_label_file_names(path.name))]
    return {file.relative_to(path.parent).as_posix(): file for file in sorted(files) if file.is_file()}


def get_base_directory(source: str, path: Path) -> str:
    """Returns the directory that relative paths in the data of `source` start from. `path` is its local copy."""
    if source.startswith("gs://") and not is_archive(source):
        return source.rstrip("/") if path.is_dir() else source.rpartition("/")[0]
    return str(path if path.is_dir() else path.parent)


def resolve_file_path(base_directory: str, name: str) -> str:
    """Resolves `name`, a path in the data that may have Windows separators, against `base_directory`."""
    name = name.replace("\\", "/")
    if name.startswith("gs://"):
        return name
    if base_directory.startswith("gs://") and not name.startswith("/"):
        return "gs://" + posixpath.normpath(f"{base_directory.removeprefix('gs://')}/{name}")
    return str(Path(base_directory, name))


def get_label_file_names(name: str) -> list[str]:
    """Returns the possible names of the label table of the SDF file `name`. Other formats have none."""
    if get_format_suffix(Path(name)) not in SDF_SUFFIXES:
        return []
    uncompressed_name = name.removesuffix(".gz")
    return [f"{uncompressed_name}.csv", f"{uncompressed_name}.csv.gz"]
