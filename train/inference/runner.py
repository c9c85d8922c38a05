"""Plans, compiles and runs the forward pass on the attached devices."""

import hashlib
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import CompiledBucketHistory, Shape
from shardgraph.parallel import distributed, sharding
from shardgraph.train.config import Config
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.execution.predictor import Predictor, allocate_results
from shardgraph.train.planning import MemoryLimitError, Plan, Workload, select_plan
from shardgraph.train.planning.devices import (
    create_sharding_context,
    detect_attached_cluster,
    plan_for_attached_devices,
)
from shardgraph.train.tasks import Task

type BucketHistory = list[tuple[Shape, ...]]
"""The bucket shapes of each chunk of an input so far. They are already compiled, so the planner prefers them."""


class OversizedGraphError(MemoryLimitError):
    """The graphs with at least `min_node_count` nodes do not fit in memory."""

    def __init__(self, message: str, min_node_count: int = 0) -> None:
        super().__init__(message)
        self.min_node_count = min_node_count


class InferenceRunner:
    """Runs a model on any `GraphSet`, and caches the executables. It holds no parameters, so steps can share it.

    Args:
        config: The run's config. What it leaves open is planned for each `GraphSet`.
        model: The architecture.
        task: Decodes the model's outputs.
        predictor: A predictor that is already compiled for `config`, to start the cache with.
    """

    def __init__(self, config: Config, model: FunctionalModel, task: Task, predictor: Predictor | None = None) -> None:
        self._config = config = replace(config, model=model.config)
        self._model = model
        self._task = task
        self._predictors: dict[Hashable, Predictor] = {}
        if predictor:
            self._predictors[_make_cache_key(config, predictor.sharding_context, levels=())] = predictor

    def has_same_computation(self, other: "InferenceRunner") -> bool:
        """Returns whether `other` gives the same predictions for the same parameters."""
        return (
            self._config.model == other._config.model
            and self._model.precision == other._model.precision
            and self._model.signature == other._model.signature
            and self._config.train.objective == other._config.train.objective
            and self._task.statistics == other._task.statistics
        )

    def share_executables(self, other: "InferenceRunner") -> None:
        """Adopts the executable cache of `other`, which must have the same computation."""
        self._predictors = other._predictors

    def predict(
        self, params: Params, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory
    ) -> dict[str, Any]:
        """Returns the predictions under the key "outputs", and the embeddings by level.

        Args:
            params: The model's parameters, on the host.
            graphs: The same graphs in every process.
            levels: The levels to return embeddings for.
            bucket_history: The bucket shapes of `graphs` are appended to it.

        Raises:
            OversizedGraphError: Some of `graphs` do not fit in memory.
        """
        require_same_graphs(graphs)
        if not len(graphs):
            results = allocate_results(self._model, graphs, levels)
            return results | {"outputs": self._task.decode_groups(results["outputs"])}
        try:
            plan = plan_for_attached_devices(self._config, self._make_workload(graphs, levels, bucket_history))
        except MemoryLimitError as error:
            min_node_count = self._find_smallest_oversized_node_count(graphs, levels, bucket_history)
            raise OversizedGraphError(str(error), min_node_count) from None
        bucket_history.append(plan.buckets.shapes)
        predictor = self._get_or_create_predictor(plan, levels)
        device_params = predictor.sharding_context.put_global_arrays(sharding.REPLICATED, params)
        return predictor(device_params, predictor.prepare_loader(graphs, plan.buckets))

    def _find_smallest_oversized_node_count(
        self, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory
    ) -> int:
        """Bisects the node counts of `graphs`, the largest of which is known not to fit in memory."""
        cluster = detect_attached_cluster(self._config)

        def exceeds_memory(node_count: int) -> bool:
            workload = self._make_workload(graphs.select_graphs(graphs.n_node <= node_count), levels, bucket_history)
            return not select_plan(self._config, workload, cluster).fits

        node_counts = np.unique(graphs.n_node).tolist()
        return node_counts[bisect_left(node_counts, True, hi=len(node_counts) - 1, key=exceeds_memory)]

    def _make_workload(self, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory) -> Workload:
        workload = Workload.from_graphs(graphs, self._model, training=False)
        pair_output_count = workload.pair_output_count
        if "pair" in levels:
            pair_output_count += self._config.model.pair_width
        compiled_shapes = tuple(dict.fromkeys(chain.from_iterable(bucket_history)))
        history = CompiledBucketHistory(compiled_shapes, len(bucket_history))
        return replace(workload, pair_output_count=pair_output_count, bucket_history=history)

    def _get_or_create_predictor(self, plan: Plan, levels: tuple[str, ...]) -> Predictor:
        sharding_context = create_sharding_context(plan)
        key = _make_cache_key(plan.config, sharding_context, levels)
        if key not in self._predictors:
            model = FunctionalModel(plan.config.model, self._model.signature, self._model.precision)
            self._predictors[key] = Predictor(model, self._task, sharding_context, levels)
        return self._predictors[key]


def _make_cache_key(config: Config, sharding_context: sharding.ShardingContext, levels: tuple[str, ...]) -> Hashable:
    return sharding_context, config.model.attention, config.model.chains, levels


def require_same_graphs(graphs: GraphSet) -> None:
    """Raises an error unless every process passes the same `graphs`."""
    if distributed.get_process_count() > 1:
        digest = hashlib.sha256(graphs.ids.tobytes())
        array: Any  # A NumPy array, or a CSR matrix.
        for array in graphs.packed.arrays.values():
            for part in (array.data, array.indices, array.indptr) if sparse.issparse(array) else (array,):
                digest.update(np.ascontiguousarray(part))
        distributed.require_agreement({"the graphs": digest.hexdigest()[:12]})
