"""The file of a run's fingerprint model."""

import zipfile
import zlib

from shardgraph.common.errors import InputError
from shardgraph.graphs import Schema
from shardgraph.train.calibration.fingerprint_model import FingerprintModel
from shardgraph.train.persistence.storage.base import Storage

FINGERPRINTS_FILE = "fingerprints.npz"


def read_fingerprint_model(storage: Storage, schema: Schema) -> FingerprintModel:
    """Returns the model in `storage`, whose run has `schema`."""
    try:
        return FingerprintModel.from_bytes(schema, storage.read(FINGERPRINTS_FILE) or b"")
    except (EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{storage.path}/{FINGERPRINTS_FILE} is missing or corrupt. Delete it if it exists, and repeat the run's "
            "train command, which writes it again."
        ) from error
