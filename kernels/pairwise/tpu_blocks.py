"""Block sizes of the TPU pair kernels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.kernels.mosaic_tpu import LANES, count_tiled_bytes

# The largest (rows, columns) to consider, best first. A bfloat16 tile has 16 rows.
_MAX_BLOCK_SHAPES = ((16, 1024), (16, 512), (16, 256), (16, 128), (8, 128))


class Blocks(NamedTuple):
    """The pairs that one grid step holds, and the VMEM that it may use."""

    rows: int
    columns: int
    vmem_budget: int


def estimate_vmem_bytes(rows: int, columns: int, channels: int, hidden: int, dtype: DTypeLike) -> int:
    """Returns an upper estimate of a grid step's VMEM. The epilogue's backward kernel needs the most."""
    # z, the product, the cotangents of z and the bias, and two gradients. The pipeline holds two blocks of each.
    pipelined = 2 * 6 * channels * count_tiled_bytes(rows, columns, dtype)
    # What autodiff saves of the three norms, the gate and the SwiGLU, and the cotangents that are live beside them.
    intermediates = (16 * channels + 8 * max(hidden, 2 * channels)) * count_tiled_bytes(rows, columns, jnp.float32)
    # The kernels and their gradients, two blocks of each.
    parameters = 4 * count_tiled_bytes(4 * channels + 3 * hidden, channels, jnp.float32)
    return pipelined + intermediates + parameters


def choose_blocks(node_count: int, channels: int, hidden: int, dtype: DTypeLike, budget: int) -> Blocks | None:
    """Returns the largest blocks that fit `budget` and divide a row evenly, or None if even one tile does not fit."""
    for rows, max_columns in _MAX_BLOCK_SHAPES:
        if estimate_vmem_bytes(rows, max_columns, channels, hidden, dtype) <= budget:
            return Blocks(rows, round_up(ceil_div(node_count, ceil_div(node_count, max_columns)), LANES), budget)
    return None
