"""Caches the structural encodings of a single-graph dataset on its devices."""

from typing import Any

import jax
from jax import Array

from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import Batch
from shardgraph.models.encodings import encode_structure
from shardgraph.models.structure import GraphStructure
from shardgraph.parallel import Rows, sharding
from shardgraph.train.execution.functional_model import FunctionalModel


class EncodingCache:
    """Holds the encodings of one graph. Node-level splits of a graph refer to the same arrays, and so to one entry."""

    def __init__(self, model: FunctionalModel, sharding_context: sharding.ShardingContext) -> None:
        def encode_batch(rows: Rows, batch: Batch) -> Array:
            structure = GraphStructure(batch, rows, model.signature.directed, model.config.window)
            return encode_structure(model.config, structure, model.precision)

        self.compute_encodings = sharding_context.jit_shard_map(
            encode_batch, (sharding.BATCH_SPECS,), sharding.PAIR_STATE_SPEC
        )
        self._has_forces = model.signature.has_forces  # Such a model differentiates its encodings.
        self._key: Any = None
        self._encodings: Array | None = None

    def get_abstract_encodings(self, graphs: GraphSet, batch: Batch) -> jax.ShapeDtypeStruct | None:
        """Returns the abstract value of the encodings of `batch`, or None unless `graphs` is a single graph."""
        return self.compute_encodings.eval_shape(batch) if len(graphs) == 1 and not self._has_forces else None

    def get_or_compute(self, graphs: GraphSet, batch: Batch) -> Array | None:
        """Returns the encodings of `batch`, or None if `graphs` has several graphs: the model then computes them."""
        if len(graphs) != 1 or self._has_forces:
            return None
        padded_node_count = batch.node_categories.shape[1]
        key = (graphs.packed, graphs.ids[0], padded_node_count)
        if self._encodings is None or self._key != key:
            self._encodings = None  # Frees the previous entry before the next one is allocated.
            self._encodings = self.compute_encodings(batch)
            self._key = key
        return self._encodings
