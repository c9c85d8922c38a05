"""Opens audio files on a local disk or in GCS."""

import hashlib
import io
import os
from pathlib import Path

from shardgraph.common import gcs
from shardgraph.common.errors import RecordError


def open_recording(path: str | os.PathLike[str]) -> io.BufferedIOBase:
    """Opens a local `path` or a gs:// URL for reading, and raises `RecordError` if it is missing or unreadable."""
    try:
        if str(path).startswith("gs://"):
            return io.BytesIO(gcs.read_object(str(path))[0])
        if not Path(path).is_file():
            raise FileNotFoundError
        return Path(path).open("rb")
    except FileNotFoundError:
        raise RecordError(f"names no file: there is no {path}") from None
    except PermissionError as error:
        raise RecordError(f"cannot be read: {error}") from error


def compute_recording_checksum(path: str) -> str:
    """Returns the SHA-256 digest of the file at `path`."""
    with open_recording(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
