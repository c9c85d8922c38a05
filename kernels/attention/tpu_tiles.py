"""What the forward and backward TPU kernels share: how arrays are cut into blocks, and a block's logits."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from shardgraph.kernels.attention.tpu_blocks import Blocks
from shardgraph.kernels.mosaic_tpu import LANES, Ref, multiply

# Kernels take their grid as an argument. JAX 0.11.2 folds `pl.num_programs` into a kernel's cached trace
# and reuses that trace for other grids with the same blocks, which gives wrong results without an error.
Grid = tuple[int, ...]


@dataclass(frozen=True)
class Specs:
    """The block of each kind of array that one grid step sees."""

    query_rows: pl.BlockSpec  # [batch, heads, queries, size]
    key_rows: pl.BlockSpec  # [batch, kv_heads, keys, size]
    pairs: pl.BlockSpec  # [batch, heads, queries, keys]
    mask: pl.BlockSpec  # [batch, 1, keys]
    statistic: pl.BlockSpec  # [batch, heads, queries, LANES]: one number a query, repeated in every lane

    @property
    def inputs(self) -> list[pl.BlockSpec]:
        """For q, k, v, the bias and the mask, with which every kernel starts."""
        return [self.query_rows, self.key_rows, self.key_rows, self.pairs, self.mask]


def make_block_specs(blocks: Blocks, head_size: int, get_block_indices: Callable[..., tuple]) -> Specs:
    """`get_block_indices` maps a grid point to its (graph, head, key head, query block, key block)."""

    def make_block_spec(shape: tuple[int | None, ...], index_map: Callable[..., tuple]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *point: index_map(*get_block_indices(*point)))

    return Specs(
        query_rows=make_block_spec((None, None, blocks.queries, head_size), lambda b, h, kv, i, j: (b, h, i, 0)),
        key_rows=make_block_spec((None, None, blocks.keys, head_size), lambda b, h, kv, i, j: (b, kv, j, 0)),
        pairs=make_block_spec((None, None, blocks.queries, blocks.keys), lambda b, h, kv, i, j: (b, h, i, j)),
        mask=make_block_spec((None, 1, blocks.keys), lambda b, h, kv, i, j: (b, 0, j)),
        statistic=make_block_spec((None, None, blocks.queries, LANES), lambda b, h, kv, i, j: (b, h, i, 0)),
    )


def make_key_major_grid(q: Array, k: Array, blocks: Blocks) -> tuple[Grid, Specs]:
    """The grid (graph, head, query block, key block), and its blocks."""
    batch, heads, queries, head_size = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    grid = (batch, heads, queries // blocks.queries, keys // blocks.keys)
    return grid, make_block_specs(blocks, head_size, lambda b, h, i, j: (b, h, _divide(h, group), i, j))


def make_compiler_params(grid: Grid, blocks: Blocks) -> pltpu.CompilerParams:
    """Every grid has three independent axes, then those along which the kernel accumulates."""
    semantics = (pltpu.PARALLEL,) * 3 + (pltpu.ARBITRARY,) * (len(grid) - 3)
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=blocks.vmem_budget)


def compute_logits(q_ref: Ref, k_ref: Ref, bias_ref: Ref, mask_ref: Ref) -> Float[Array, "queries keys"]:
    logits = multiply(q_ref[...], k_ref[...], transpose_right=True) * q_ref.shape[-1] ** -0.5
    logits += bias_ref[...].astype(jnp.float32)
    # Integers are broadcast and then compared, so that no boolean vector changes its layout.
    is_valid = jnp.broadcast_to(mask_ref[...], logits.shape) != 0
    return jnp.where(is_valid, logits, -jnp.inf)


def broadcast_statistic(statistic: Float[Array, "queries lanes"], width: int) -> Float[Array, "queries {width}"]:
    """Repeats a per-query statistic across `width` columns."""
    return jnp.tile(statistic, (1, pl.cdiv(width, LANES)))[:, :width]


def _divide(index: Array, divisor: int) -> Array:
    # Indices are never negative, so the sign corrections of `//` are not needed.
    return jax.lax.div(index, jnp.int32(divisor))
