"""Extracts zip and tar archives into the cache."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardgraph.common import disk_cache
from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import compute_checksum
from shardgraph.graphs.sources.paths import LAYOUT_SUBDIRECTORIES, is_data_file, is_document


@contextmanager
def unpack_archive(archive: Path, *, has_custom_reader: bool = False) -> Iterator[Path]:
    """Yields the file or directory that holds the data of `archive`, which is extracted on a cache miss."""
    stem = archive.name.partition(".")[0] or "archive"

    def write_entry(entry_directory: Path) -> None:
        _extract_members(archive, entry_directory / stem)

    key = disk_cache.compute_cache_key(stem, compute_checksum(archive))
    with disk_cache.get_or_create_entry("archives", key, write_entry) as entry_directory:
        yield _find_data_root(entry_directory / stem, has_custom_reader)


def _find_data_root(path: Path, has_custom_reader: bool) -> Path:
    """Descends from `path` while there is a single child, because archives usually wrap their content."""
    while path.is_dir():
        children = [
            child
            for child in path.glob("[!._]*")
            if (has_custom_reader or child.is_dir() or is_data_file(child.name)) and not is_document(child.name)
        ]
        if len(children) != 1 or children[0].name in LAYOUT_SUBDIRECTORIES:
            break
        path = children[0]
    return path


def _extract_members(archive: Path, output_directory: Path) -> None:
    """Extracts `archive` into `output_directory`.

    `shutil.unpack_archive` and pooch's processors do not expose the extracted size, which must be checked first.
    """
    import tarfile
    import zipfile
    import zlib

    def check_free_space(byte_count: int) -> None:
        free_bytes = shutil.disk_usage(output_directory).free
        if byte_count > free_bytes:
            raise InputError(
                f"{archive.name} unpacks to {byte_count:,} bytes, "
                f"but {output_directory.parent} has only {free_bytes:,} bytes free."
            )

    output_directory.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                check_free_space(sum(member.file_size for member in zip_file.infolist()))
                zip_file.extractall(output_directory)
        else:
            with tarfile.open(archive) as tar_file:
                check_free_space(sum(member.size for member in tar_file))
                tar_file.extractall(output_directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"Cannot unpack {archive.name}: {' '.join(str(error).split())}.") from error
