"""Validates the path of an output, and replaces the local file or GCS object atomically."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from shardgraph.common import gcs
from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import replace_atomically
from shardgraph.graphs.sources import paths
from shardgraph.graphs.sources.formats import XYZ_SUFFIXES, get_format_suffix, is_gzip

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": ",", ".tab": "\t", "": ","}
TABLE_SUFFIXES = (*DELIMITERS, ".parquet", ".xlsx")

type OutputPath = str | os.PathLike[str]


def check_output(source: Any, output: OutputPath, suffixes: Collection[str] = TABLE_SUFFIXES) -> None:
    """Raises `InputError` if an output cannot be written, or would overwrite an input under any of its names.

    Args:
        source: The input: a path, a URL or in-memory data.
        output: A local path or a gs:// URL.
        suffixes: The allowed suffixes. Those of delimited text and XYZ may be followed by .gz.
    """
    path = Path(output)
    suffix = get_format_suffix(path)
    has_valid_suffix = suffix in suffixes and (suffix in (*DELIMITERS, *XYZ_SUFFIXES) or not is_gzip(path))
    if not has_valid_suffix and not path.is_dir():
        raise InputError(f"The output {output} must end in {' or '.join(filter(None, suffixes))}.")
    if gcs.is_gcs_url(output):
        _check_gcs_output(str(source), str(output))
    else:
        _check_local_output(source, path)


def insert_output_tag(output: OutputPath, tag: str) -> str:
    """Returns `output` with `tag` before the suffix of its format: out.node.csv.gz for out.csv.gz and "node"."""
    path = Path(output)
    suffix_length = len(get_format_suffix(path)) + len(".gz") * is_gzip(path)
    stem_length = len(str(output)) - suffix_length
    return f"{str(output)[:stem_length]}.{tag}{str(output)[stem_length:]}"


def _check_gcs_output(source: str, url: str) -> None:
    input_urls = [source.rstrip("/"), *paths.get_label_file_names(source)]
    if any(f"{url}/".startswith(f"{input_url}/") for input_url in input_urls):
        raise InputError(f"The output {url} would overwrite the input, or be inside it. Choose another name.")


def _check_local_output(source: Any, path: Path) -> None:
    try:
        path = path.expanduser()
        if path.exists() and not path.is_file():
            raise InputError(f"The output {path} is not a file. Choose a name such as predictions.csv.")
        if path.exists() and any(path.samefile(file) for file in _list_local_input_files(source)):
            raise InputError(f"The output {path} would overwrite the input. Choose another name.")
        directory = _find_existing_ancestor(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot write {path}: {error}.") from error
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def _list_local_input_files(source: Any) -> list[Path]:
    location = paths.get_source_path(source)
    if not location or not paths.is_local(location):
        return []
    path = Path(paths.make_absolute_path(location))
    candidates = path.rglob("*") if path.is_dir() else paths.list_data_files(path).values()
    return [candidate for candidate in candidates if candidate.is_file()]


def _find_existing_ancestor(path: Path) -> Path:
    return next(parent for parent in path.resolve().parents if parent.exists())


def get_scratch_directory(output: OutputPath) -> Path | None:
    """Returns the directory for the temporary files of `output`, or None for the system's default.

    It is next to a local output, because the system's temporary directory may be in memory.
    """
    return None if gcs.is_gcs_url(output) else _find_existing_ancestor(Path(output).expanduser())


@contextmanager
def translate_write_errors(output: OutputPath) -> Iterator[None]:
    """Re-raises an `OSError` as an `InputError` that names `output`. A `ConnectionError` propagates unchanged."""
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror or error}.") from error


@contextmanager
def open_scratch_file(output: OutputPath) -> Iterator[IO[str]]:
    """Yields a temporary text file in the scratch directory of `output`."""
    with translate_write_errors(output):
        scratch_file = TemporaryFile("w+", dir=get_scratch_directory(output))  # noqa: SIM115
    try:
        yield scratch_file
    finally:
        # On a full disk, flushing the buffer fails again, which would replace the error that names `output`.
        with suppress(OSError):
            scratch_file.close()


@contextmanager
def replace_output(output: OutputPath) -> Iterator[Path]:
    """Yields a local path at which the caller creates a file. If the block succeeds, that file replaces `output`."""
    with translate_write_errors(output):
        if gcs.is_gcs_url(output):
            with TemporaryDirectory() as directory:
                local_path = Path(directory, "output")
                yield local_path
                gcs.upload_file(local_path, str(output))
        else:
            destination = Path(output).expanduser().resolve()
            destination.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(destination) as partial_path:
                yield partial_path
