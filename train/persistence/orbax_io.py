"""Configures Orbax for run directories. No other module imports Orbax."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers, type_handlers

TEMPORARY_SUFFIX: str = ocp.utils.TMP_DIR_SUFFIX
"""Ends the name of a local checkpoint until Orbax commits it. On GCS, Orbax writes under the final name."""
COMMIT_FILES = ("_CHECKPOINT_METADATA", "commit_success.txt")
"""Orbax writes these as it commits a checkpoint. A restore needs neither, so the manifest omits them."""
TRASH_DIRECTORY = ".deleted"
"""Orbax moves expired local checkpoints here, which is atomic, unlike a recursive delete."""

# Orbax logs the traceback of a failed save. `Manager.error` reports the same exception.
logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))


class _StepMetadata(ocp.step.Metadata):
    commit_timestamp = datetime.min  # No policy uses it, and reading it would take one request for each step.


@dataclass(frozen=True)
class _CommittedSteps(ocp.step.NameFormat):
    """Lists the given steps. Orbax's own listing omits GCS checkpoints of formats 1 to 3, which lack its marker."""

    steps: Sequence[int]

    def build_name(self, step: int) -> str:
        return str(step)

    def find_all(self, base_path: Any) -> Iterator[_StepMetadata]:
        return (self.find_step(base_path, step) for step in self.steps)

    def find_step(self, base_path: Any, step: int) -> _StepMetadata:
        return _StepMetadata(step, epath.Path(base_path) / str(step))


class Manager(ocp.CheckpointManager):
    """Orbax's manager, with the validation scores of the run's log as its metrics.

    Args:
        directory: The parent of the step directories, as an absolute path or a `gs://` URL.
        steps: The committed steps in `directory`.
        scores: The validation score of each step that has one.
        item_handlers: The handler of each tree that `save` takes.
        **options: Further fields of `ocp.CheckpointManagerOptions`.
    """

    error: BaseException | None = None
    """The failure of a background save. Orbax raises it only after a barrier that the other processes never reach."""

    def __init__(
        self,
        directory: str,
        steps: Sequence[int],
        scores: Mapping[int, float],
        item_handlers: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if directory.startswith("gs://") and (address := os.environ.get("STORAGE_EMULATOR_HOST")):
            _use_gcs_emulator(address)
        self._scores = scores
        manager_options = ocp.CheckpointManagerOptions(
            step_name_format=_CommittedSteps(steps),
            prevent_write_metrics=True,
            save_root_metadata=False,
            create=False,
            **options,
        )
        super().__init__(directory, options=manager_options, item_handlers=item_handlers)

    def metrics(self, step: int) -> float | None:
        return self._scores.get(step)

    def save_trees(self, step: int, trees: Mapping[str, Any], score: float | None) -> None:
        """Copies `trees` of `jax.Array`s to the host and writes them in the background. Every process calls this."""
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        self.save(step, args=ocp.args.Composite(**items), metrics=score, force=True)

    def _wait_for_checkpointers(self) -> None:
        try:
            super()._wait_for_checkpointers()
        except Exception as error:
            self.error = error
            raise


def make_reader_options(get_regret: Callable[[float], float]) -> dict[str, Any]:
    """Returns the options of a `Manager` that only selects the best step, and waits for no other process.

    Args:
        get_regret: Returns how much worse than the best a score is. The latest step of lowest regret is the best.
    """
    return {
        "best_fn": get_regret,
        "best_mode": "min",
        "enable_async_checkpointing": False,
        "multiprocessing_options": _make_local_options(),
    }


def make_writer_options(
    tree_names: Sequence[str],
    latest_count: int | None,
    get_regret: Callable[[float], float],
    primary_index: int,
    before_commit: Callable[[], None],
) -> dict[str, Any]:
    """Returns the options of a `Manager` that all processes save with.

    Args:
        tree_names: The subdirectories of a checkpoint.
        latest_count: How many of the latest checkpoints are retained beside the best. None retains all.
        get_regret: As for `make_reader_options`.
        primary_index: The `jax.process_index()` of the process that commits and deletes checkpoints.
        before_commit: Called on that process once all arrays are written. If it raises, Orbax neither commits
            the checkpoint nor deletes another.
    """
    processes = ocp.options.MultiprocessingOptions(primary_host=primary_index)
    # The parameters are small and replicated, so dividing each array among its replicas would only add requests.
    array_handler = type_handlers.ArrayHandler(primary_host=primary_index, use_replica_parallel=False)
    registry = type_handlers.create_type_handler_registry((jax.Array, array_handler))
    best = checkpoint_managers.BestN(
        get_metric_fn=get_regret, reverse=True, n=1, keep_checkpoints_without_metrics=False
    )
    return {
        "item_handlers": {
            name: ocp.PyTreeCheckpointHandler(multiprocessing_options=processes, type_handler_registry=registry)
            for name in tree_names
        },
        "multiprocessing_options": processes,
        "preservation_policy": checkpoint_managers.AnyPreservationPolicy(
            [checkpoint_managers.LatestN(latest_count), best]
        ),
        "async_options": ocp.options.AsyncOptions(post_finalization_callback=before_commit),
        "todelete_subdir": TRASH_DIRECTORY,
    }


def read_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of the tree in the local `directory` by name, without waiting for other processes."""
    path = epath.Path(directory)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_make_local_options())
    restore_args = dict.fromkeys(handler.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray))
    return dict(handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=restore_args)))


def _make_local_options() -> Any:
    return ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})


def _use_gcs_emulator(address: str) -> None:
    """Directs every client that Orbax uses to the emulator at `address`, and keeps them from seeking credentials."""
    import fsspec
    from orbax.checkpoint._src.path import gcs_utils

    os.environ.update(
        TENSORSTORE_GCS_HTTP_URL=address,
        GOOGLE_AUTH_TOKEN_FOR_TESTING="emulator",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
    fsspec.config.conf.setdefault("gcs", {})["token"] = "anon"
    # This gRPC client detects hierarchical namespaces and ignores the emulator. Orbax then asks the JSON API.
    gcs_utils._get_storage_control_client = lambda: None
