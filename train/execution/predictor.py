"""The jitted forward pass over a `GraphSet`, which validation and inference both use."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import Batch, Buckets, Shape
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.parallel import Rows, sharding
from shardgraph.parallel.compilation import MAX_IN_FLIGHT_CALLS, ExecutableCache
from shardgraph.train.execution.batch_loader import BatchLoader
from shardgraph.train.execution.encoding_cache import EncodingCache
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.execution.loss import get_label_specs
from shardgraph.train.tasks import Task
from shardgraph.train.tasks.pairs import PAIR_MAP, reduce_pair_logits

# The number of node axes of an embedding, by level.
_NODE_AXIS_COUNTS = {"graph": 0, "node": 1, "pair": 2, PAIR_MAP: 2}


class Predictor:
    """Computes predictions and embeddings, with one executable per bucket.

    Args:
        model: The architecture.
        task: Decodes the model's outputs.
        sharding_context: The mesh to run on.
        levels: The levels to return embeddings for.
    """

    def __init__(
        self,
        model: FunctionalModel,
        task: Task,
        sharding_context: sharding.ShardingContext,
        levels: tuple[str, ...] = (),
    ) -> None:
        self._model = model
        self._task = task
        self._levels = levels
        self.sharding_context = sharding_context
        self.encoding_cache = EncodingCache(model, sharding_context)
        in_specs = (sharding.REPLICATED, sharding.BATCH_SPECS, sharding.LEVEL_SPECS["pair"], sharding.PAIR_STATE_SPEC)
        out_specs = {"outputs": get_label_specs(model.signature)}
        out_specs |= {level: sharding.EMBEDDING_SPECS[level] for level in levels}
        # Every process needs all of the outputs, to agree on the best step.
        forward = sharding_context.jit_shard_map(self._run_forward, in_specs, out_specs, replicate_outputs=True)
        self._executables = ExecutableCache(forward, sharding_context)

    def _run_forward(
        self, rows: Rows, params: Params, batch: Batch, pairs: Any, encodings: Array | None
    ) -> dict[str, Any]:
        module = self._model.bind_params(params)
        levels = [level for level in self._levels if level != PAIR_MAP]
        results = module.compute_outputs_and_embeddings(batch, levels, pairs=pairs, rows=rows, encoded=encodings)
        return results | reduce_pair_logits(
            self._task, results["outputs"], rows, batch.n_node, PAIR_MAP in self._levels
        )

    @property
    def is_compiling(self) -> bool:
        """Whether a compilation that `prepare_loader` started is still running."""
        return self._executables.is_compiling

    def prepare_loader(self, graphs: GraphSet, buckets: Buckets) -> BatchLoader:
        """Starts to compile an executable for each of `buckets`, and returns the batch loader of `graphs`."""
        loader = BatchLoader(graphs, buckets, self.sharding_context)
        for shape in buckets.shapes:
            batch = loader.get_abstract_batch(shape)
            encodings = self.encoding_cache.get_abstract_encodings(graphs, batch)
            key = _make_executable_key(graphs, shape)
            self._executables.start_compilation(
                key, self._model.abstract_params, batch, loader.get_abstract_pairs(shape), encodings
            )
        return loader

    def __call__(
        self, params: Params, loader: BatchLoader, on_progress: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """Returns the predictions under the key "outputs", and the embeddings by level, in the order of the graphs.

        Args:
            params: The model's parameters, replicated over the mesh.
            loader: The batch loader that was returned when its executables were requested.
            on_progress: Called before each microbatch.
        """
        graphs = loader.graphs
        results = allocate_results(self._model, graphs, self._levels)
        row_offsets = {level: compute_offsets(_count_embedding_rows(graphs, level)) for level in self._levels}

        def store_results(shape: Shape, ids: np.ndarray, padded: dict[str, Any]) -> None:
            group_outputs = map(unpack_groups, (results["outputs"], padded["outputs"]))
            for group, outputs, padded_outputs in zip(loader.groups, *group_outputs, strict=True):
                padding_index = group.get_padding_index(ids, shape)
                outputs[padding_index.source_indices] = padding_index.remove_padding(np.asarray(padded_outputs))
            for level, starts in row_offsets.items():
                for graph_id, embeddings in zip(ids, np.asarray(padded[level]), strict=False):
                    valid = embeddings[(slice(graphs.n_node[graph_id]),) * _NODE_AXIS_COUNTS[level]]
                    results[level][starts[graph_id] : starts[graph_id + 1]] = valid.reshape(-1, valid.shape[-1])

        pending: deque[tuple[Shape, np.ndarray, dict[str, Any]]] = deque()
        for shape, ids in loader.buckets.split_into_microbatches(np.arange(len(graphs))):
            on_progress()
            executable = self._executables[_make_executable_key(graphs, shape)]
            batch = loader.load_batch(ids, shape)
            pairs = loader.load_pairs(ids, shape)
            pending.append(
                (shape, ids, executable(params, batch, pairs, self.encoding_cache.get_or_compute(graphs, batch)))
            )
            if len(pending) > MAX_IN_FLIGHT_CALLS:
                store_results(*pending.popleft())
        while pending:
            store_results(*pending.popleft())
        predictions = self._task.decode_groups(results["outputs"])
        if potential := self._task.potential:
            predictions = potential.add_references(graphs, predictions)
        return results | {"outputs": predictions}


def allocate_results(model: FunctionalModel, graphs: GraphSet, levels: tuple[str, ...]) -> dict[str, Any]:
    """Returns uninitialized arrays for the outputs of `model` on `graphs`, and for its embeddings at `levels`."""
    groups = zip(graphs.groups, model.signature.heads, strict=True)
    results = {"outputs": pack_groups(np.empty((len(group.labels), head.outputs)) for group, head in groups)}
    for level in levels:
        width = {"pair": model.config.pair_width, PAIR_MAP: 1}.get(level, model.config.node_width)
        results[level] = np.empty((_count_embedding_rows(graphs, level).sum(), width), np.float32)
    return results


def _count_embedding_rows(graphs: GraphSet, level: str) -> np.ndarray:
    return graphs.n_node.astype(np.int64) ** _NODE_AXIS_COUNTS[level]


def _make_executable_key(graphs: GraphSet, shape: Shape) -> tuple[Shape, bool]:
    """Returns the cache key for `shape`. A single graph's executable takes the cached encodings as an argument."""
    return shape, len(graphs) == 1
