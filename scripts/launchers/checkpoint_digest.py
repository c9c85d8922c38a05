"""Prints a digest that changes with each checkpoint under a run directory. The Slurm script detects progress by it."""

import sys
from pathlib import Path

from shardgraph.common import gcs
from shardgraph.scripts.launchers.job import compute_digest
from shardgraph.train.persistence.storage import MANIFEST_FILE


def compute_checkpoint_digest(run_dir: str) -> str:
    """Hashes the names of the complete checkpoints under `run_dir`, including those of its seeds and folds."""
    if gcs.is_gcs_url(run_dir):
        names = [name for name in gcs.list_objects(run_dir) if name.endswith(f"/{MANIFEST_FILE}")]
    else:
        # The digit excludes partial and quarantined checkpoints.
        names = list(map(str, Path(run_dir).expanduser().glob(f"**/checkpoints/[0-9]*/{MANIFEST_FILE}")))
    return compute_digest(*(name.encode() for name in sorted(names)))


if __name__ == "__main__":
    print(compute_checkpoint_digest(sys.argv[1]))
