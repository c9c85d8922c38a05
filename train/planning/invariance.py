"""Checks numerically, on tiny graphs, that the user's classes give the same result with any sharding and padding."""

from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import Batch, Shape, pad_graphs
from shardgraph.graphs.containers.target_groups import unpack_groups
from shardgraph.models import GraphStructure, Signature
from shardgraph.models.custom_modules import format_label
from shardgraph.models.encodings import create_encodings, encode_structure
from shardgraph.parallel import Rows
from shardgraph.parallel.logging import log_message
from shardgraph.parallel.simulation import simulate_row_sharding
from shardgraph.train.execution.functional_model import FunctionalModel, Params
from shardgraph.train.planning.workload import Workload

_DEVICE_COUNT = 2
# The axes have different sizes, so that no array broadcasts by accident. Both devices hold valid rows of both graphs.
_NODE_COUNTS = (13, 9)
_REFERENCE_SHAPE = Shape(graphs=3, nodes=14, edges=60)
_SINGLE_GRAPH_SHAPE = Shape(graphs=1, nodes=11, edges=41)
_MAX_LAYER_COUNT = 4
_PARAMETER_NOISE = 0.1
_RELATIVE_TOLERANCE = 3e-4

# By the label of a class and the index of one of its results, an array of [graphs, *node axes, channels].
type Results = dict[tuple[str, int], Any]


def find_sharding_error(workload: Workload) -> str | None:
    """Returns why the model of `workload` cannot run with sharded rows, or None if it can."""
    checker = _get_checker(workload)
    return checker.sharding_error if checker else None


def warn_if_padding_dependent(workload: Workload) -> None:
    """Logs a warning, once for a model, if a prediction of the model of `workload` depends on its padding or batch."""
    checker = _get_checker(workload)
    if checker and not checker.is_padding_checked:
        checker.is_padding_checked = True
        if error := checker.find_padding_error():
            log_message(f"Warning: {error}")


def _get_checker(workload: Workload) -> "_InvarianceChecker | None":
    model = workload.model
    if model is None or workload.graphs is None or not model.config.has_custom_classes:
        return None
    if model not in _CHECKERS:
        _CHECKERS[model] = _InvarianceChecker(model, workload.graphs)
    return _CHECKERS[model]


class _InvarianceChecker:
    """Compares the results of the classes of one model.

    Args:
        model: A model whose config names at least one class.
        graphs: Provides the feature columns of the tiny graphs.
    """

    def __init__(self, model: FunctionalModel, graphs: GraphSet) -> None:
        layer_count = min(model.config.layers, _MAX_LAYER_COUNT)
        config = replace(
            model.config, layers=layer_count, attention="xla", chains="xla", remat="none", chunk_pairs=None
        )
        self._model = FunctionalModel(config, model.signature, "float32")
        self.is_padding_checked = False
        self._batch = _make_batch(graphs, model.signature, _NODE_COUNTS, _REFERENCE_SHAPE)
        self._single_graph = _make_batch(graphs, model.signature, _NODE_COUNTS[-1:], _SINGLE_GRAPH_SHAPE)

    @cached_property
    def sharding_error(self) -> str | None:
        """Why the model cannot run with sharded rows, or None if it can."""
        expected, _ = self._reference

        def compute_shards(params: Params, batch: Batch) -> Results:
            return simulate_row_sharding(lambda *shard: self._compute_results(params, *shard), batch, _DEVICE_COUNT)

        try:
            stacks = self._run_function(compute_shards, self._batch)
        except InputError as error:
            return f"With its rows on {_DEVICE_COUNT} devices, {str(error).rstrip('.')}."
        for key, stack in stacks.items():
            reference = expected[key]
            # An array without a row axis is replicated, so each device's copy must be correct.
            for actual in stack if reference.ndim == 2 else [np.concatenate(stack, axis=1)]:
                difference = max(
                    _compute_difference(actual[index], reference[index], node_count)
                    for index, node_count in enumerate(_NODE_COUNTS)
                )
                if difference > _RELATIVE_TOLERANCE:
                    return (
                        f"With its rows on {_DEVICE_COUNT} devices, {key[0]} computes a different result "
                        f"(relative difference {difference:.2g})."
                    )
        return None

    def find_padding_error(self) -> str | None:
        """Returns how the padding or the other graphs of a batch affect a graph, or None if they do not."""
        expected, has_finite_gradients = self._reference
        if not has_finite_gradients:
            return (
                "The custom classes give gradients that are not finite on a small padded batch. Every value must be "
                "finite, also in the padding: a padding graph has n_node=0, and a padding row has no neighbors."
            )
        results = self._run_function(self._compute_unsharded_results, self._single_graph)
        for key, actual in results.items():
            difference = _compute_difference(actual[0], expected[key][len(_NODE_COUNTS) - 1], _NODE_COUNTS[-1])
            if difference > _RELATIVE_TOLERANCE:
                return (
                    f"The result of {key[0]} for a graph depends on its padding or on the other graphs of its batch "
                    f"(relative difference {difference:.2g}). Exclude the padding with row_mask, node_mask and "
                    "pair_mask."
                )
        return None

    @cached_property
    def _params(self) -> Params:
        """The initial parameters plus noise, without which a zero-initialized output would hide its branch."""
        rng = np.random.default_rng(0)
        params = jax.device_get(_jit_for_one_call(self._model.create_params)(0))
        return jax.tree.map(lambda x: x + rng.normal(0, _PARAMETER_NOISE, x.shape).astype(x.dtype), params)

    @cached_property
    def _reference(self) -> tuple[Results, bool]:
        """The results of the unsharded batch, and whether their gradient is finite."""

        def compute_reference(params: Params, batch: Batch) -> tuple[Results, Array]:
            results, vjp_fn = jax.vjp(lambda params: self._compute_unsharded_results(params, batch), params)
            gradients, _ = ravel_pytree(vjp_fn(results))
            return results, jnp.isfinite(gradients).all()

        return self._run_function(compute_reference, self._batch)

    def _run_function(self, function: Any, batch: Batch) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.device_get(_jit_for_one_call(function)(self._params, batch))

    def _compute_unsharded_results(self, params: Params, batch: Batch) -> Results:
        return self._compute_results(params, Rows(), batch)

    def _compute_results(self, params: Params, rows: Rows, batch: Batch) -> Results:
        """Returns the results of the encodings, the blocks and the heads, in the order in which they are computed."""
        config = self._model.config
        structure = GraphStructure(batch, rows, self._model.signature.directed, config.window)
        encoded = encode_structure(config, structure, jnp.float32)
        results: Results = OrderedDict()  # JAX would sort the keys of a dict.
        start = 1  # After the identity flag.
        for label, encoding in create_encodings(config).items():
            results[label, 0] = jnp.moveaxis(encoded[start : start + encoding.channel_count], 0, -1)
            start += encoding.channel_count
        module = self._model.bind_params(params)
        outputs = module.compute_outputs_and_embeddings(batch, ("node", "pair"), rows=rows, encoded=encoded)
        if config.block:
            label = format_label("block", config.block)
            results |= {(label, 0): outputs["node"], (label, 1): outputs["pair"]}
        if config.head:
            label = format_label("head", config.head)
            heads = zip(self._model.signature.heads, unpack_groups(outputs["outputs"]), strict=True)
            for index, (head, values) in enumerate(heads):
                results[label, index] = values[..., None] if head.lists_partners else values
        return results


_CHECKERS: WeakKeyDictionary[FunctionalModel, _InvarianceChecker] = WeakKeyDictionary()


def _jit_for_one_call(function: Any) -> Any:
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)


def _compute_difference(actual: np.ndarray, expected: np.ndarray, node_count: int) -> float:
    """Returns the largest difference between the valid entries of one graph, relative to the largest entry."""
    valid = (slice(node_count),) * (expected.ndim - 1)
    actual, expected = actual[valid], expected[valid]
    is_finite = np.isfinite(expected)
    if (np.isfinite(actual) != is_finite).any():
        return np.inf
    difference = np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)
    return float(difference / np.abs(expected[is_finite]).max(initial=np.finfo(np.float32).eps))


def _make_batch(graphs: GraphSet, signature: Signature, node_counts: tuple[int, ...], shape: Shape) -> Batch:
    """Returns random connected graphs with the columns of `graphs`. A graph depends only on its node count."""
    batch = jax.tree.map(np.array, pad_graphs(graphs, np.arange(0), shape))
    for index, node_count in enumerate(node_counts):
        rng = np.random.default_rng(node_count)
        children = np.arange(1, node_count)
        # A random tree, and two more edges to its last node, which close cycles.
        edges = [*zip(rng.integers(children), children, strict=True), (0, node_count - 1), (3, node_count - 1)]
        senders, receivers = np.unique([*edges, *(edge[::-1] for edge in edges)], axis=0).T
        edge_count = len(senders)
        batch.n_node[index], batch.n_edge[index] = node_count, edge_count
        batch.senders[index, :edge_count], batch.receivers[index, :edge_count] = senders, receivers
        for categories, item_count, vocabulary_size in (
            (batch.node_categories, node_count, signature.node_vocabulary),
            (batch.edge_categories, edge_count, signature.edge_vocabulary),
        ):
            categories[index, :item_count] = rng.integers(vocabulary_size or 1, size=(item_count, categories.shape[-1]))
        for numbers, item_count in (
            (batch.node_numbers, node_count),
            (batch.node_positions, node_count),
            (batch.edge_numbers, edge_count),
        ):
            numbers[index, :item_count] = rng.normal(size=(item_count, numbers.shape[-1]))
        batch.node_order[index, :node_count] = np.arange(node_count)[:, None]
    return batch
