"""Executes a `MatmulPlan` inside `shard_map`: all-to-all from row shards to matrix shards, multiply, and back."""

from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from shardgraph.parallel.config import PAIR_AXIS
from shardgraph.parallel.matmul_plan import MatmulPlan, MatmulStage
from shardgraph.parallel.ring import Ring, ring_matmul


def run_matmul_plan(
    a: Float[Array, "matrices rows nodes"], b: Float[Array, "matrices rows columns"], plan: MatmulPlan, platform: str
) -> Float[Array, "matrices rows columns"]:
    """Returns this device's rows of `a @ b`, computed by `plan` on devices of `platform`.

    No chunk depends on another, so XLA overlaps the communication of one with the computation of the next.
    """
    chunks = plan.chunks
    if not chunks:  # The operands hold no matrices.
        return b
    if len(chunks) == 1:
        return _multiply_chunk(a, b, chunks[0], plan.device_count, platform)
    split_indices = list(accumulate(chunk.matrix_count for chunk in chunks[:-1]))
    products = [
        _multiply_chunk(left, right, chunk, plan.device_count, platform)
        for left, right, chunk in zip(jnp.split(a, split_indices), jnp.split(b, split_indices), chunks, strict=True)
    ]
    return jnp.concatenate(products)


def _multiply_chunk(a: Array, b: Array, chunk: MatmulStage, device_count: int, platform: str) -> Array:
    group_size = chunk.group_size
    ring = Ring(device_count // group_size, stride=group_size, unrolled=platform == "cpu")
    if group_size == 1:
        return ring_matmul(a, b, ring)
    groups = [list(range(start, start + group_size)) for start in range(0, device_count, group_size)]

    def run_all_to_all(x: Array, split_axis: int, concat_axis: int) -> Array:
        return lax.all_to_all(x, PAIR_AXIS, split_axis, concat_axis, axis_index_groups=groups, tiled=True)

    padding = ((0, chunk.padded_matrix_count - chunk.matrix_count), (0, 0), (0, 0))
    a = run_all_to_all(jnp.pad(a, padding), split_axis=0, concat_axis=1)
    b = run_all_to_all(jnp.pad(b, padding), split_axis=0, concat_axis=1)
    return run_all_to_all(ring_matmul(a, b, ring), split_axis=1, concat_axis=0)[: chunk.matrix_count]
