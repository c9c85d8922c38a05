"""Adds a checksum to each entry of JAX's persistent compilation cache.

JAX writes an entry in place and never replaces one, so an entry that a kill or a full disk has truncated would cause a
warning and a compilation in every later process.
"""

import hashlib
from pathlib import Path
from typing import Any

from shardgraph.common.disk_cache import translate_full_disk_errors

_DIGEST_SIZE = hashlib.sha256().digest_size


class ChecksummedCache:
    """An implementation of JAX's `CacheInterface` that stores each value after its SHA-256 digest.

    Args:
        base_cache: JAX's cache of local files, which stores and evicts the entries.
    """

    def __init__(self, base_cache: Any) -> None:
        self._base_cache = base_cache
        self._path = Path(base_cache._path)  # JAX reads this attribute.

    def get(self, key: str) -> bytes | None:
        """Returns the value of `key`, or None if it is absent or corrupt. A corrupt entry is deleted."""
        entry = self._base_cache.get(key)
        if entry is None:
            return None
        digest, value = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        if hashlib.sha256(value).digest() == digest:
            return value
        for path in self._path.glob(f"{key}-*"):
            path.unlink(missing_ok=True)
        return None

    def put(self, key: str, value: bytes) -> None:
        """Stores `value` unless `key` has an entry. JAX reports an error here as a warning."""
        with translate_full_disk_errors(self._path):
            self._base_cache.put(key, hashlib.sha256(value).digest() + value)
