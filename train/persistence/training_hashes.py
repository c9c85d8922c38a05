"""The content hashes of a run's training items, by which an evaluation recognizes them in any data."""

import numpy as np

from shardgraph.graphs import Dataset
from shardgraph.graphs.features.hashing import Hashes
from shardgraph.train.persistence.storage.base import Storage

TRAINING_HASHES_FILE = "training_hashes.bin"
_DTYPE = np.dtype("<u8")


def write_training_hashes(storage: Storage, dataset: Dataset) -> None:
    """Writes the hashes of the training items of `dataset` to `storage`."""
    storage.write(TRAINING_HASHES_FILE, dataset.item_hashes.get_training_hashes().astype(_DTYPE).tobytes())


def read_training_hashes(storage: Storage) -> Hashes | None:
    """Returns the hashes in `storage`, or None if the file is truncated or absent, as it is in formats 1 to 3."""
    content = storage.read(TRAINING_HASHES_FILE)
    return np.frombuffer(content, _DTYPE) if content and len(content) % _DTYPE.itemsize == 0 else None
