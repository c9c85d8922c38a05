"""Runs a function of sharded rows on one device, with `jax.vmap` in place of the pair axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shardgraph.graphs.batching import Batch
from shardgraph.parallel.config import PAIR_AXIS
from shardgraph.parallel.rows import Rows
from shardgraph.parallel.sharding import BATCH_SPECS


def simulate_row_sharding(function: Callable[[Rows, Batch], Any], batch: Batch, device_count: int) -> Any:
    """Returns `function(rows, shard)` for each of `device_count` row shards of `batch`, stacked on a leading axis."""

    def stack_shards(spec: jax.P, array: Any) -> Any:
        if array is None:
            return None
        if PAIR_AXIS in spec:
            return jnp.stack(jnp.split(array, device_count, axis=tuple(spec).index(PAIR_AXIS)))
        return jnp.stack([array] * device_count)

    rows = Rows(device_count, "ring")
    shards = jax.tree.map(stack_shards, BATCH_SPECS, batch)
    return jax.vmap(lambda shard: function(rows, shard), axis_name=PAIR_AXIS)(shards)
