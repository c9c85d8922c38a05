"""Finds, verifies and restores the checkpoints of a run. Any process may do so on its own."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from shardgraph.common.errors import InputError
from shardgraph.common.filesystem import compute_checksum
from shardgraph.parallel.logging import log_message
from shardgraph.train.persistence import orbax_io
from shardgraph.train.persistence.metrics_log import read_validation_scores
from shardgraph.train.persistence.progress import TrainingProgress
from shardgraph.train.persistence.storage import MANIFEST_FILE, Storage

CHECKPOINTS_DIRECTORY = "checkpoints"
PROGRESS_FILE = "progress.json"


class CorruptCheckpointError(InputError):
    """A checkpoint's files differ from its manifest."""


class CheckpointReader:
    """Reads the checkpoints in a run directory.

    Args:
        storage: The run directory.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @property
    def steps(self) -> list[int]:
        """The committed steps in ascending order."""
        names = self._storage.list_committed_directories(CHECKPOINTS_DIRECTORY)
        return sorted(int(name) for name in names if name.isdecimal())

    def find_latest_checkpoint(self, *, quarantine: bool = False) -> TrainingProgress:
        """Returns the progress of the latest valid checkpoint, or of step 0. Its `best_step` is valid too.

        Args:
            quarantine: Whether to move corrupt checkpoints to `damaged-*`. This requires the run directory's lock.
        """
        for step in reversed(self.steps):
            if progress := self._read_valid_progress(step, quarantine):
                return self._verify_best_step(progress, quarantine)
        return TrainingProgress()

    def resolve_step(self, step: int | str) -> int:
        """Returns the number of the checkpoint `step`, which may be "best" or "last".

        In a run without a validation score, "best" means "last".
        """
        if step in ("best", "last"):
            progress = self.find_latest_checkpoint()
            if not progress.step:
                raise InputError(f"{self._storage.path} has no checkpoint yet.")
            return progress.best_step if step == "best" and progress.best_step else progress.step
        names = [str(number) for number in self.steps]
        if str(step) not in names:
            raise InputError(f"There is no step {step}. Choose {', '.join(['best', 'last', *names])}.")
        return int(step)

    def read_progress(self, step: int) -> TrainingProgress:
        """Returns the progress that the checkpoint of `step` stores."""
        with self._fetch_verified(step) as directory:
            return _read_progress(directory)

    def restore(self, step: int, abstract_trees: Mapping[str, Any]) -> dict[str, Any]:
        """Returns trees of NumPy arrays from the checkpoint of `step`.

        Args:
            step: A committed step.
            abstract_trees: The expected structure and shapes, by subdirectory. A value of None is returned unchanged.
        """
        with self._fetch_verified(step) as directory:
            return {
                name: None if tree is None else _restore_tree(directory / name, tree)
                for name, tree in abstract_trees.items()
            }

    def restore_with_progress(self, step: int, tree_name: str, abstract_tree: Any) -> tuple[Any, TrainingProgress]:
        """Returns the tree `tree_name` and the progress of `step`, from one download of the checkpoint."""
        with self._fetch_verified(step) as directory:
            return _restore_tree(directory / tree_name, abstract_tree), _read_progress(directory)

    def read_arrays(self, step: int, tree_name: str) -> dict[str, Any]:
        """Returns the NumPy arrays of the tree `tree_name` of `step`, by the paths that `flatten_tree` gives."""
        with self._fetch_verified(step) as directory:
            return orbax_io.read_arrays(directory / tree_name)

    def _read_valid_progress(self, step: int, quarantine: bool) -> TrainingProgress | None:
        """Returns None, with a message, if the checkpoint of `step` is corrupt."""
        try:
            return self.read_progress(step)
        except CorruptCheckpointError as error:
            if quarantine:
                destination = f"{CHECKPOINTS_DIRECTORY}/damaged-{step}-{uuid.uuid4().hex[:6]}"
                self._storage.move_directory(f"{CHECKPOINTS_DIRECTORY}/{step}", destination)
                log_message(f"{error} It was quarantined as {destination}.")
            else:
                log_message(f"{error} It is skipped.")
            return None

    def _verify_best_step(self, progress: TrainingProgress, quarantine: bool) -> TrainingProgress:
        """Returns `progress` with the best valid checkpoint in place of a best step that is corrupt or missing."""
        best_score = progress.best_score
        if best_score is None or progress.best_step == progress.step:
            return progress
        scores = read_scores(self._storage, progress)
        candidates = [step for step in self.steps if step <= progress.step]
        while (step := _select_best_step(self._storage, candidates, scores, best_score)) is not None:
            if step == progress.step or self._read_valid_progress(step, quarantine):
                if step != progress.best_step:
                    log_message(f"The best step, {progress.best_step}, is lost. Step {step} is the best that remains.")
                return replace(progress, best_step=step, best_score=scores[step])
            candidates.remove(step)
        log_message(f'The best step, {progress.best_step}, is lost. No validated step remains, so "best" means "last".')
        return replace(progress, best_step=None, best_score=None)

    @contextmanager
    def _fetch_verified(self, step: int) -> Iterator[Path]:
        name = f"{CHECKPOINTS_DIRECTORY}/{step}"
        with self._storage.fetch_directory(name) as directory:
            if defect := _find_defect(directory):
                raise CorruptCheckpointError(f"The checkpoint {self._storage.path}/{name} is corrupt: {defect}.")
            yield directory


def get_checkpoints_url(storage: Storage) -> str:
    """Returns the checkpoints directory of `storage` in the form that Orbax requires."""
    root = storage.path.resolve() if isinstance(storage.path, Path) else storage.path
    return f"{root}/{CHECKPOINTS_DIRECTORY}"


def read_scores(storage: Storage, progress: TrainingProgress) -> dict[int, float]:
    """Returns the validation scores by step. The best one comes from `progress`, so it does not depend on the log."""
    scores = read_validation_scores(storage)
    if progress.best_step is not None and progress.best_score is not None:
        scores[progress.best_step] = progress.best_score
    return scores


def compute_regret(score: float, best_score: float) -> float:
    """Returns how much worse `score` is. None is better than `best_score`, so the metric's direction is immaterial."""
    return abs(score - best_score)


def compute_checksums(directory: Path) -> dict[str, str]:
    """Returns the checksum of each file under `directory` by relative path."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths}


def flatten_tree(tree: Any) -> dict[str, Any]:
    """Returns the leaves of `tree` by dotted path, so that the files depend on no library's container types."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _select_best_step(storage: Storage, steps: list[int], scores: dict[int, float], best_score: float) -> int | None:
    options = orbax_io.make_reader_options(lambda score: compute_regret(score, best_score))
    with orbax_io.Manager(get_checkpoints_url(storage), steps, scores, **options) as manager:
        return manager.best_step()


def _find_defect(directory: Path) -> str | None:
    """Describes how the checkpoint in `directory` differs from its manifest, if it does."""
    expected = {}
    with suppress(FileNotFoundError, ValueError, TypeError):
        expected = dict(json.loads((directory / MANIFEST_FILE).read_bytes()))
    if not expected:
        return f"{MANIFEST_FILE} is missing or has changed"
    actual = compute_checksums(directory)
    for name, checksum in expected.items():
        if actual.get(name) != checksum:
            return f"{name} is missing or has changed"
    if not any(name.startswith("weights/") and "/d/" in name for name in actual):
        return "it was written without its arrays"
    return None


def _read_progress(directory: Path) -> TrainingProgress:
    return TrainingProgress(**json.loads((directory / PROGRESS_FILE).read_bytes()))


def _restore_tree(directory: Path, abstract_tree: Any) -> Any:
    stored = orbax_io.read_arrays(directory)
    expected = flatten_tree(abstract_tree)
    if {name: x.shape for name, x in stored.items()} != {name: x.shape for name, x in expected.items()}:
        raise InputError(
            f"The arrays in the checkpoint's {directory.name}/ do not have the shapes that the run's config.yaml "
            "implies. Was that file edited?"
        )
    return jax.tree.unflatten(jax.tree.structure(abstract_tree), [stored[name] for name in expected])
