"""Parallel featurization of chunks of molecules, with a disk cache."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from shardgraph.common import disk_cache
from shardgraph.graphs.containers.lookahead import iterate_with_lookahead
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.molecules.arrays import FeaturizerOptions, MoleculeArrays

_CACHE_NAMESPACE = "molecules"
# One process reads the file, and cannot keep more than about this many workers busy.
_MAX_WORKERS = 32
# A smaller chunk takes less time to featurize than to write to the cache.
_MIN_CACHED_MOLECULES = 64
_PARENT_POLL_INTERVAL_SECONDS = 0.5


def featurize_chunks[Chunk](
    chunks: Iterable[tuple[Chunk, Sequence[str]]], options: ReadOptions, *, is_mol_block: bool = False
) -> Iterator[tuple[Chunk, MoleculeArrays]]:
    """Featurizes chunks of molecules on all cores. Two chunks per worker are read ahead, which bounds the memory.

    Args:
        chunks: Pairs of an arbitrary value, which is passed through, and the SMILES or mol blocks to featurize.
        options: Selects scaffolds and descriptors. Nothing is written to the cache during prediction.
        is_mol_block: Whether the inputs are mol blocks instead of SMILES.

    Yields:
        The value and the molecules of each chunk, in order.
    """
    uses_coordinates = options.coordinates is None or bool(options.coordinates)
    keeps_hydrogens = is_mol_block and uses_coordinates and options.version >= 3
    featurizer_options = FeaturizerOptions(
        is_mol_block, options.scaffolds, options.descriptors, options.version, keeps_hydrogens
    )
    source_hash = disk_cache.hash_source_files("shardgraph.graphs.molecules", libraries=("rdkit",))
    chunks = iter(chunks)
    first_chunks = list(islice(chunks, 2))
    worker_count = _count_workers() if len(first_chunks) > 1 else 1
    with ExitStack() as stack:
        # The pool starts at the first cache miss.
        get_pool = cache(lambda: _start_pool(worker_count, stack))

        def submit_chunk(texts: Sequence[str]) -> Callable[[], MoleculeArrays]:
            """Returns a function that loads, computes or waits for the molecules of `texts`."""
            cache_key = disk_cache.compute_cache_key(texts, featurizer_options, source_hash)
            if entry_directory := disk_cache.find_entry(_CACHE_NAMESPACE, cache_key):
                return partial(MoleculeArrays.load, entry_directory)
            should_cache = not options.is_prediction and len(texts) >= _MIN_CACHED_MOLECULES
            task = partial(_featurize_and_cache, texts, featurizer_options, cache_key if should_cache else None)
            return get_pool().submit(task).result if worker_count > 1 else task

        submitted = ((chunk, submit_chunk(texts)) for chunk, texts in chain(first_chunks, chunks))
        for chunk, get_molecules in iterate_with_lookahead(submitted, 2 * worker_count):
            yield chunk, get_molecules()


def _featurize_and_cache(texts: Sequence[str], options: FeaturizerOptions, cache_key: str | None) -> MoleculeArrays:
    """Featurizes `texts`, and writes the result to the cache unless `cache_key` is None."""
    from shardgraph.graphs.molecules.featurizer import featurize_molecules

    molecules = featurize_molecules(texts, options)
    if cache_key is None:
        return molecules
    with disk_cache.get_or_create_entry(_CACHE_NAMESPACE, cache_key, molecules.save):
        return molecules


def _start_pool(worker_count: int, stack: ExitStack) -> Any:
    """Starts `worker_count` processes, which are killed when `stack` closes."""
    # With multiprocessing, "fork" would copy the locks of JAX's threads, and "spawn" would rerun the user's script.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(worker_count, initializer=_initialize_worker, initargs=(os.getpid(),))
    stack.callback(pool.shutdown, kill_workers=True)
    return pool


def _initialize_worker(parent_pid: int) -> None:
    """Makes this worker ignore SIGINT, and exit when the process `parent_pid` does."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C signals the process group, and the parent handles it.
    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _count_workers() -> int:
    from loky import cpu_count  # Unlike the affinity mask, it respects a container's CPU quota.

    return min(cpu_count(), _MAX_WORKERS)
