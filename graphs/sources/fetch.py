"""Makes a source available as local files: downloads URLs, copies from GCS and verifies checksums."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

from shardgraph.common import disk_cache, gcs
from shardgraph.common.errors import InputError, suggest_closest_name
from shardgraph.common.filesystem import compute_checksum
from shardgraph.graphs.sources import paths
from shardgraph.graphs.sources.archives import unpack_archive

_CHECKSUM_FILE = ".sha256"


@contextmanager
def fetch_source(source: str, checksum: str | None = None, *, has_custom_reader: bool = False) -> Iterator[Path]:
    """Yields the local file or directory that holds the data of `source`. An archive is unpacked.

    Args:
        source: A local path, an HTTP URL or a `gs://` URL.
        checksum: The expected SHA-256 digest of the file.
        has_custom_reader: Whether files of any format count as data.

    Raises:
        InputError: `source` cannot be fetched, or reading it in the `with` block raises `OSError`. The message names
            `source`, not its temporary copy.
        ConnectionError: The server is unreachable, so a retry may succeed.
    """
    with ExitStack() as stack:
        temporary_directory = None
        try:
            if paths.is_http_url(source):
                path = stack.enter_context(_download_to_cache(source, checksum))
            elif gcs.is_gcs_url(source):
                temporary_directory = stack.enter_context(TemporaryDirectory())
                path = _copy_from_gcs(source.rstrip("/"), Path(temporary_directory), has_custom_reader)
            else:
                path = _resolve_local_path(source)
            if checksum and not paths.is_http_url(source):
                _verify_checksum(path, checksum)
            if paths.is_archive(path.name) and path.is_file():
                path = stack.enter_context(unpack_archive(path, has_custom_reader=has_custom_reader))
            yield path
        except InputError as error:
            if temporary_directory:
                parent_url = source.rstrip("/").rpartition("/")[0]
                raise InputError(str(error).replace(temporary_directory, parent_url)) from error
            raise
        except ConnectionError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {paths.redact_url(source)}: {error.strerror or error}.") from error


def _resolve_local_path(source: str) -> Path:
    """Returns `source` as an absolute path, after checking that it is a regular file or a directory."""
    path = Path(paths.make_absolute_path(source))
    if not path.exists():
        sibling_names = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"There is no file or directory {source}.{suggest_closest_name(path.name, sibling_names)}")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{source} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return path


def _verify_checksum(path: Path, expected: str) -> None:
    if path.is_dir():
        raise InputError(f"data.checksum applies to a single file, but {path.name} is a directory.")
    actual = compute_checksum(path)
    if actual != expected.lower().removeprefix("sha256:"):
        raise InputError(f"The SHA-256 of {path.name} is {actual}, but data.checksum is {expected}.")


def _copy_from_gcs(gcs_url: str, output_directory: Path, has_custom_reader: bool) -> Path:
    """Copies the data files under `gcs_url`, or else the object itself and its label table, to `output_directory`."""
    parent_url, _, name = gcs_url.rpartition("/")
    object_names = _list_data_objects(gcs_url, has_custom_reader)
    for object_name in object_names:
        gcs.download_object(gcs_url, object_name, output_directory / name)
    if not object_names:
        try:
            gcs.download_object(parent_url, name, output_directory)
        except FileNotFoundError:
            raise InputError(f"There is no data at {gcs_url}.") from None
        for label_file_name in paths.get_label_file_names(name):
            with suppress(FileNotFoundError):
                gcs.download_object(parent_url, label_file_name, output_directory)
    return output_directory / name


def _list_data_objects(gcs_url: str, has_custom_reader: bool) -> list[str]:
    if has_custom_reader:
        return [name for name in gcs.list_objects(gcs_url) if not paths.is_hidden(name)]
    nested_names = [
        f"{subdirectory}/{object_name}"
        for subdirectory in paths.DATA_SUBDIRECTORIES
        for object_name in gcs.list_objects(f"{gcs_url}/{subdirectory}")
    ]
    return list(filter(paths.is_dataset_member, [*gcs.list_objects(gcs_url, recursive=False), *nested_names]))


@contextmanager
def _download_to_cache(url: str, checksum: str | None) -> Iterator[Path]:
    """Yields the cached copy of `url`, which is downloaded if it is absent or corrupt."""
    name = PurePosixPath(unquote(urlsplit(url).path)).name
    if not (paths.is_data_file(name) or paths.is_archive(name)):
        raise InputError(f"{paths.redact_url(url)} must end in a file name that gives the format, such as data.csv.")

    def write_entry(entry_directory: Path) -> None:
        _download_file(url, entry_directory / name)
        if checksum:
            _verify_checksum(entry_directory / name, checksum)
        (entry_directory / _CHECKSUM_FILE).write_text(compute_checksum(entry_directory / name))

    key = disk_cache.compute_cache_key(url, checksum)
    cached_entry = disk_cache.find_entry("downloads", key)
    if cached_entry and compute_checksum(cached_entry / name) != (cached_entry / _CHECKSUM_FILE).read_text():
        disk_cache.remove_entry(cached_entry)
    with disk_cache.get_or_create_entry("downloads", key, write_entry) as entry_directory:
        yield entry_directory / name


def _download_file(url: str, output_path: Path) -> None:
    """Downloads `url` to `output_path`. `pooch.retrieve` is avoided because it logs the URL with its credentials."""
    import pooch
    import requests

    try:
        pooch.HTTPDownloader()(url, str(output_path), None)
    except requests.RequestException as error:
        cause = type(error).__name__
        if error.response is not None:
            cause = f"HTTP status {error.response.status_code}"
            error.response.close()
        is_retryable = isinstance(error, requests.ConnectionError | requests.Timeout)
        error_type = ConnectionError if is_retryable else InputError
        # The original message contains the unredacted URL.
        raise error_type(f"Cannot download {paths.redact_url(url)}: {cause}.") from None
