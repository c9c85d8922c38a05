"""Block sizes for the TPU attention kernels."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels.mosaic_tpu import LANES, count_tiled_bytes

# The longest (query, key) blocks to consider, best first. Long key blocks rescale the output less often.
_MAX_BLOCK_SHAPES = ((512, 1024), (512, 512), (256, 512), (256, 256), (128, 256), (128, 128))


@dataclass(frozen=True)
class Blocks:
    """The rows and columns of the bias that one grid step holds, and the VMEM that it may use."""

    queries: int
    keys: int
    vmem_budget: int


def estimate_vmem_bytes(block_queries: int, block_keys: int, head_size: int, dtype: DTypeLike) -> int:
    """Returns an upper estimate of one grid step's VMEM, for the forward kernel and both backward kernels."""
    query_rows = count_tiled_bytes(block_queries, head_size, dtype)
    key_rows = count_tiled_bytes(block_keys, head_size, dtype)
    pairs = count_tiled_bytes(block_queries, block_keys, jnp.float32)  # The bias may be float32 in any call.
    statistic = count_tiled_bytes(block_queries, LANES, jnp.float32)
    mask = count_tiled_bytes(1, block_keys, jnp.int32)
    accumulator = count_tiled_bytes(max(block_queries, block_keys), head_size, jnp.float32)

    # q, dq and the output's gradient; k, v, dk and dv; the bias and its gradient. The pipeline holds two
    # of each, and fetches one while the kernel reads the other.
    pipelined = 2 * (3 * query_rows + 4 * key_rows + 2 * pairs + 2 * statistic + mask)
    # Logits, weights, their two gradients and two transposes; two accumulators and their updates.
    return pipelined + 6 * pairs + 4 * accumulator


def choose_blocks(queries: int, keys: int, head_size: int, dtype: DTypeLike, budget: int) -> Blocks | None:
    """Returns the longest blocks that fit the budget, or None if even one tile does not."""
    for query_limit, key_limit in _MAX_BLOCK_SHAPES:
        if estimate_vmem_bytes(query_limit, key_limit, head_size, dtype) <= budget:
            return Blocks(_choose_block_length(queries, query_limit), _choose_block_length(keys, key_limit), budget)
    return None


def _choose_block_length(length: int, limit: int) -> int:
    """Returns the shortest block, in complete tiles, that covers `length` in as few steps as `limit` does."""
    length = max(length, 1)
    step_count = round_up(length, limit) // limit
    return round_up(length, step_count * LANES) // step_count
