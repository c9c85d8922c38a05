"""Checks that the processes of a job see the same storage."""

import time
import uuid

from shardgraph.common.errors import InputError
from shardgraph.parallel import distributed
from shardgraph.train.persistence.storage.base import Storage

# A network file system may be slow to show another host's file.
_VISIBILITY_TIMEOUT_SECONDS = 10
_TOKEN_FILE = ".shared"


def check_shared_access(storage: Storage) -> None:
    """Raises `InputError` unless every process can read what the primary process writes to `storage`."""
    if distributed.get_process_count() == 1:
        return

    def write_token() -> str:
        token = uuid.uuid4().hex
        storage.write(_TOKEN_FILE, token.encode())
        return token

    expected = distributed.broadcast_from_primary(write_token).encode()
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while storage.read(_TOKEN_FILE) != expected and time.monotonic() < deadline:
        time.sleep(0.5)
    visibilities = distributed.all_gather_object(storage.read(_TOKEN_FILE) == expected)
    distributed.broadcast_from_primary(lambda: storage.remove(_TOKEN_FILE))
    if not all(visibilities):
        raise InputError(
            f"The processes do not share the run directory {storage.path}: process {visibilities.index(False)} cannot "
            "see what process 0 wrote there. Use a gs:// URL, or a file system that every host mounts."
        )
