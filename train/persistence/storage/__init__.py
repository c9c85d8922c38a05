"""File access to a run directory, which is on a file system or under a `gs://` prefix."""

from pathlib import Path

from shardgraph.common.gcs import is_gcs_url
from shardgraph.train.persistence.storage.base import MANIFEST_FILE, LogFile, Storage
from shardgraph.train.persistence.storage.gcs import GcsStorage
from shardgraph.train.persistence.storage.local import LocalStorage


def open_storage(path: str | Path) -> Storage:
    """Returns the storage at `path`, a local directory or a `gs://` URL. It need not exist yet."""
    if is_gcs_url(path):
        return GcsStorage(str(path).rstrip("/"))
    return LocalStorage(Path(path).expanduser())


__all__ = ["MANIFEST_FILE", "LogFile", "Storage", "open_storage"]
