"""The forward TPU kernel: an online softmax that visits each block of the bias once."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from shardgraph.kernels.attention.tpu_blocks import Blocks
from shardgraph.kernels.attention.tpu_tiles import (
    Grid,
    broadcast_statistic,
    compute_logits,
    make_compiler_params,
    make_key_major_grid,
)
from shardgraph.kernels.dispatch import Interpret
from shardgraph.kernels.mosaic_tpu import LANES, Ref, multiply


def run_forward(
    q: Float[Array, "batch heads queries size"],
    k: Float[Array, "batch kv_heads keys size"],
    v: Float[Array, "batch kv_heads keys size"],
    bias: Float[Array, "batch heads queries keys"],
    mask: Int[Array, "batch 1 keys"],
    blocks: Blocks,
    interpret: Interpret,
) -> tuple[
    Float[Array, "batch heads queries size"],
    Float[Array, "batch heads queries"],
    Float[Array, "batch heads queries"],
]:
    """Returns the output, each row's maximum logit, and its sum of `exp(logit - row_max)` (1 in an empty row).

    The two stay apart because `row_max + log(row_sum)` would round the sum away under a bias like -1e9.
    """
    grid, specs = make_key_major_grid(q, k, blocks)
    statistic = jax.ShapeDtypeStruct((*q.shape[:3], LANES), jnp.float32)
    output, row_max, row_sum = pl.pallas_call(
        functools.partial(_forward_kernel, grid=grid),
        name="edge_attention_forward",
        grid=grid,
        in_specs=specs.inputs,
        out_specs=[specs.query_rows, specs.statistic, specs.statistic],
        out_shape=[jax.ShapeDtypeStruct(q.shape, q.dtype), statistic, statistic],
        scratch_shapes=[pltpu.VMEM((blocks.queries, q.shape[3]), jnp.float32)],
        compiler_params=make_compiler_params(grid, blocks),
        interpret=interpret,
    )(q, k, v, bias, mask)
    return output, row_max[..., 0], row_sum[..., 0]


def _forward_kernel(
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    bias_ref: Ref,
    mask_ref: Ref,
    output_ref: Ref,
    row_max_ref: Ref,
    row_sum_ref: Ref,
    sum_ref: Ref,
    *,
    grid: Grid,
) -> None:
    key_block = pl.program_id(3)
    block_keys, head_size = k_ref.shape

    @pl.when(key_block == 0)
    def initialize_outputs() -> None:
        # A finite maximum keeps `logit - row_max` at -inf, not NaN, until the row meets a valid key.
        row_max_ref[...] = jnp.full(row_max_ref.shape, jnp.finfo(jnp.float32).min, jnp.float32)
        row_sum_ref[...] = jnp.zeros(row_sum_ref.shape, jnp.float32)
        sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)

    logits = compute_logits(q_ref, k_ref, bias_ref, mask_ref)
    previous_max = row_max_ref[...]
    row_max = jnp.maximum(previous_max, logits.max(axis=1, keepdims=True))
    weights = jnp.exp(logits - broadcast_statistic(row_max, block_keys))
    decay = jnp.exp(previous_max - row_max)
    row_max_ref[...] = row_max
    row_sum_ref[...] = decay * row_sum_ref[...] + weights.sum(axis=1, keepdims=True)
    sum_ref[...] = broadcast_statistic(decay, head_size) * sum_ref[...] + multiply(weights, v_ref[...])

    @pl.when(key_block == grid[3] - 1)
    def write_outputs() -> None:
        row_sum = row_sum_ref[...]
        row_sum = jnp.where(row_sum == 0.0, 1.0, row_sum)
        row_sum_ref[...] = row_sum
        output_ref[...] = (sum_ref[...] * broadcast_statistic(1.0 / row_sum, head_size)).astype(output_ref.dtype)
