"""A disk cache of embeddings, keyed by the digest of the encoded content."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardgraph.common import disk_cache

_KEYS_FILE = "keys.npy"
_VALUES_FILE = "values.npy"


class EmbeddingCache:
    """The embeddings of the encoder and options that `encoder_key` identifies. Each write is one cache entry."""

    def __init__(self, encoder_key: str) -> None:
        self._namespace = f"embeddings/{encoder_key}"
        self._entry_and_row_by_key: dict[str, tuple[str, int]] = {}
        for keys_path in (disk_cache.get_cache_directory() / self._namespace).glob(f"{'?' * 32}/{_KEYS_FILE}"):
            if disk_cache.is_complete(keys_path.parent):
                self._index_entry(keys_path.parent.name, np.load(keys_path).astype(str).tolist())

    def read_embeddings(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the embeddings of those `keys` that are cached."""
        rows_by_entry: dict[str, dict[str, int]] = {}
        for key in self._entry_and_row_by_key.keys() & keys:
            entry_key, row = self._entry_and_row_by_key[key]
            rows_by_entry.setdefault(entry_key, {})[key] = row
        embeddings: dict[str, np.ndarray] = {}
        for entry_key, row_by_key in rows_by_entry.items():
            if directory := disk_cache.find_entry(self._namespace, entry_key):
                values = np.load(directory / _VALUES_FILE, mmap_mode="r")
                embeddings |= zip(row_by_key, values[list(row_by_key.values())], strict=True)
        return embeddings

    def write_embeddings(self, embeddings: dict[str, np.ndarray]) -> None:
        """Stores `embeddings`, which maps content keys to arrays of one shape, as a new entry."""
        keys = list(embeddings)
        if not keys:
            return

        def write_entry(directory: Path) -> None:
            np.save(directory / _KEYS_FILE, np.array(keys, bytes))
            np.save(directory / _VALUES_FILE, np.stack(list(embeddings.values())))

        entry_key = disk_cache.compute_cache_key(keys)
        with disk_cache.get_or_create_entry(self._namespace, entry_key, write_entry):
            self._index_entry(entry_key, keys)

    def _index_entry(self, entry_key: str, keys: list[str]) -> None:
        self._entry_and_row_by_key |= {key: (entry_key, row) for row, key in enumerate(keys)}
