"""Saves checkpoints in the background through Orbax's `CheckpointManager`, which also deletes the expired ones.

All processes take part in a save. The primary process then reads the arrays back and writes the manifest. Only after
that is the checkpoint committed and an older one deleted.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import sync_to_disk
from shardgraph.parallel import distributed
from shardgraph.train.persistence import orbax_io
from shardgraph.train.persistence.checkpoints import (
    CHECKPOINTS_DIRECTORY,
    PROGRESS_FILE,
    CheckpointReader,
    compute_checksums,
    compute_regret,
    flatten_tree,
    get_checkpoints_url,
    read_scores,
)
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.storage import MANIFEST_FILE, Storage

_POLL_SECONDS = 0.01


class CheckpointWriter:
    """A context manager that saves checkpoints. Every process makes the same calls, and the primary holds the lock.

    Args:
        storage: The run directory.
        progress: That of the latest checkpoint.
        keep: How many of the latest checkpoints are retained beside the best, or "all".
    """

    def __init__(self, storage: Storage, progress: TrainingProgress, keep: int | str = 2) -> None:
        self._storage = storage
        self._progress = replace(progress)
        self._latest_count = keep if isinstance(keep, int) else None
        self._is_primary = distributed.is_primary_process()
        self._manager: orbax_io.Manager | None = None
        self._expected_trees: dict[str, dict[str, np.ndarray]] = {}

    def __enter__(self) -> Self:
        self._remove_uncommitted()
        return self

    def __exit__(self, *_: object) -> None:
        # After a failure, closing would wait for the other processes.
        if self._manager and not self._manager.error:
            self.wait()
            self._manager.close()

    def save(self, progress: TrainingProgress, trees: Mapping[str, Any], score: float | None = None) -> None:
        """Starts saving the checkpoint of `progress.step`, once the previous one is committed.

        Args:
            progress: The counters to store.
            trees: Trees of replicated `jax.Array`s by subdirectory. A value of None is omitted.
            score: The validation score of this step, if it has one.
        """
        self.wait()
        flat_trees = {name: flatten_tree(tree) for name, tree in trees.items() if tree is not None}
        previous_progress, self._progress = self._progress, replace(progress)
        if self._is_primary:
            self._storage.check_lock()
            self._expected_trees = jax.tree.map(np.array, flat_trees)
        with self._translate_errors():
            self._manager = self._manager or self._create_manager(list(flat_trees), previous_progress)
            self._manager.save_trees(progress.step, flat_trees, score)

    def wait(self) -> None:
        """Returns once the last save is committed and the expired checkpoints are deleted."""
        if not self._manager:
            return
        while self._manager.is_saving_in_progress():
            self.raise_if_failed()
            time.sleep(_POLL_SECONDS)
        self.raise_if_failed()
        with self._translate_errors():
            self._manager.wait_until_finished()
        if self._is_primary and isinstance(self._storage.path, Path):
            sync_to_disk([self._storage.path / CHECKPOINTS_DIRECTORY])
            self._storage.remove(f"{CHECKPOINTS_DIRECTORY}/{orbax_io.TRASH_DIRECTORY}")

    def raise_if_failed(self) -> None:
        """Raises the error of a background save, without waiting for one that is in progress."""
        if self._manager and self._manager.error:
            with self._translate_errors():
                raise self._manager.error

    def _create_manager(self, tree_names: Sequence[str], previous_progress: TrainingProgress) -> orbax_io.Manager:
        def get_regret(score: float) -> float:
            return compute_regret(score, self._progress.best_score or 0.0)

        # A TPU slice assigns `jax.process_index()` anew at each start, so the primary process may have any.
        primary_index = distributed.broadcast_from_primary(jax.process_index)
        options = orbax_io.make_writer_options(tree_names, self._latest_count, get_regret, primary_index, self._verify)
        # Only the primary process deletes checkpoints, so only it needs to know the existing ones.
        steps = CheckpointReader(self._storage).steps if self._is_primary else []
        scores = read_scores(self._storage, previous_progress) if self._is_primary else {}
        return orbax_io.Manager(get_checkpoints_url(self._storage), steps, scores, **options)

    def _verify(self) -> None:
        """Compares the written arrays with the saved ones, then writes the progress and the manifest."""
        is_local = isinstance(self._storage.path, Path)
        name = f"{CHECKPOINTS_DIRECTORY}/{self._progress.step}{orbax_io.TEMPORARY_SUFFIX if is_local else ''}"
        self._storage.write(f"{name}/{PROGRESS_FILE}", json.dumps(asdict(self._progress)).encode())
        with self._storage.fetch_directory(name) as directory:
            for tree_name, expected in self._expected_trees.items():
                actual = orbax_io.read_arrays(directory / tree_name)
                for key, array in expected.items():
                    if key not in actual or actual[key].tobytes() != array.tobytes():
                        raise OSError(f"the array {tree_name}/{key} has other values when it is read back")
            checksums = compute_checksums(directory)
            if is_local:
                sync_to_disk(list(directory.rglob("*")))
        checksums = {file: value for file, value in checksums.items() if not file.endswith(orbax_io.COMMIT_FILES)}
        self._storage.write(f"{name}/{MANIFEST_FILE}", json.dumps(checksums).encode())

    def _remove_uncommitted(self) -> None:
        if self._is_primary:
            self._storage.remove_partial_writes(CHECKPOINTS_DIRECTORY)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # TensorStore raises ValueError for a full disk, and gcsfs has its own types.
            cause = str(error).partition(" [")[0][:300]
            message = f"Step {self._progress.step} could not be saved, but earlier checkpoints are intact: {cause}"
            if not isinstance(self._storage.path, Path):
                # The lock was written with the same credentials, so a retry can be expected to succeed.
                raise ConnectionError(message) from error
            if not isinstance(error, OSError | ValueError) or isinstance(error, TimeoutError):
                raise
            with suppress(OSError):
                self._remove_uncommitted()
            raise OSError(message) from error
