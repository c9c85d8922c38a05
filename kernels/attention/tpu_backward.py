"""The backward TPU kernels, which recompute the weights block by block.

With `weights = exp(logits - row_max)` and `scaled_doutput = doutput / row_sum`:

    dlogits = weights * (scaled_doutput · vᵀ - delta),  where delta = Σ scaled_doutput * output
    dbias = dlogits                  dq = dlogits · k / sqrt(size)
    dv = weightsᵀ · scaled_doutput           dk = dlogitsᵀ · q / sqrt(size)

dq sums over keys while dk and dv sum over queries, so there is a kernel for each direction.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from shardgraph.kernels.attention.tpu_blocks import Blocks
from shardgraph.kernels.attention.tpu_tiles import (
    Grid,
    broadcast_statistic,
    compute_logits,
    make_block_specs,
    make_compiler_params,
    make_key_major_grid,
)
from shardgraph.kernels.dispatch import Interpret
from shardgraph.kernels.mosaic_tpu import LANES, Ref, multiply


def run_backward(
    inputs: tuple[Array, ...],
    output: Float[Array, "batch heads queries size"],
    row_max: Float[Array, "batch heads queries"],
    row_sum: Float[Array, "batch heads queries"],
    doutput: Float[Array, "batch heads queries size"],
    blocks: Blocks,
    interpret: Interpret,
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of q, k, v and the bias, given the inputs and the results of `run_forward`."""
    # Dividing here, once a row, spares the kernels a third statistic and a pass over every block.
    scaled_doutput = (doutput.astype(jnp.float32) / row_sum[..., None]).astype(output.dtype)
    delta = (scaled_doutput.astype(jnp.float32) * output.astype(jnp.float32)).sum(axis=-1)
    statistics = (jnp.broadcast_to(x[..., None], (*x.shape, LANES)) for x in (row_max, delta))
    operands = (*inputs, scaled_doutput, *statistics)
    dq, dbias = _compute_query_gradients(operands, blocks, interpret)
    dk, dv = _compute_key_gradients(operands, blocks, interpret)
    return dq, dk, dv, dbias


def _compute_query_gradients(operands: tuple[Array, ...], blocks: Blocks, interpret: Interpret) -> tuple[Array, ...]:
    q, k, _, bias = operands[:4]
    grid, specs = make_key_major_grid(q, k, blocks)
    return pl.pallas_call(
        functools.partial(_query_kernel, grid=grid),
        name="edge_attention_dq_dbias",
        grid=grid,
        in_specs=[*specs.inputs, specs.query_rows, specs.statistic, specs.statistic],
        out_specs=(specs.query_rows, specs.pairs),
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, bias)),
        scratch_shapes=[pltpu.VMEM((blocks.queries, q.shape[3]), jnp.float32)],
        compiler_params=make_compiler_params(grid, blocks),
        interpret=interpret,
    )(*operands)


def _compute_key_gradients(operands: tuple[Array, ...], blocks: Blocks, interpret: Interpret) -> tuple[Array, ...]:
    q, k = operands[:2]
    batch, kv_heads, keys, head_size = k.shape
    group = q.shape[1] // kv_heads
    # A block of keys stays in VMEM while every head of its group, and every query, is visited.
    grid = (batch, kv_heads, keys // blocks.keys, group, q.shape[2] // blocks.queries)
    specs = make_block_specs(blocks, head_size, lambda b, kv, j, member, i: (b, kv * group + member, kv, i, j))
    return pl.pallas_call(
        functools.partial(_key_kernel, grid=grid),
        name="edge_attention_dk_dv",
        grid=grid,
        in_specs=[*specs.inputs, specs.query_rows, specs.statistic, specs.statistic],
        out_specs=(specs.key_rows,) * 2,
        out_shape=(jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        scratch_shapes=[pltpu.VMEM((blocks.keys, head_size), jnp.float32)] * 2,
        compiler_params=make_compiler_params(grid, blocks),
        interpret=interpret,
    )(*operands)


def _query_kernel(*refs: Ref, grid: Grid) -> None:
    *operand_refs, dq_ref, dbias_ref, dq_sum_ref = refs
    k_ref = operand_refs[1]
    key_block = pl.program_id(3)

    @pl.when(key_block == 0)
    def initialize_outputs() -> None:
        dq_sum_ref[...] = jnp.zeros(dq_sum_ref.shape, jnp.float32)

    _, dlogits = _compute_weights_and_dlogits(*operand_refs)
    dbias_ref[...] = dlogits.astype(dbias_ref.dtype)
    dq_sum_ref[...] += multiply(dlogits, k_ref[...])

    @pl.when(key_block == grid[3] - 1)
    def write_outputs() -> None:
        dq_ref[...] = (dq_sum_ref[...] * dq_ref.shape[-1] ** -0.5).astype(dq_ref.dtype)


def _key_kernel(*refs: Ref, grid: Grid) -> None:
    *operand_refs, dk_ref, dv_ref, dk_sum_ref, dv_sum_ref = refs
    q_ref, *_, scaled_doutput_ref, _row_max_ref, _delta_ref = operand_refs
    step = pl.program_id(3) * grid[4] + pl.program_id(4)

    @pl.when(step == 0)
    def initialize_outputs() -> None:
        dk_sum_ref[...] = jnp.zeros(dk_sum_ref.shape, jnp.float32)
        dv_sum_ref[...] = jnp.zeros(dv_sum_ref.shape, jnp.float32)

    weights, dlogits = _compute_weights_and_dlogits(*operand_refs)
    # Transposed while they are float32 and complete tiles, as in the kernels that JAX ships.
    dk_sum_ref[...] += multiply(dlogits.T, q_ref[...])
    dv_sum_ref[...] += multiply(weights.T, scaled_doutput_ref[...])

    @pl.when(step == grid[3] * grid[4] - 1)
    def write_outputs() -> None:
        dk_ref[...] = (dk_sum_ref[...] * dk_ref.shape[-1] ** -0.5).astype(dk_ref.dtype)
        dv_ref[...] = dv_sum_ref[...].astype(dv_ref.dtype)


def _compute_weights_and_dlogits(
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    bias_ref: Ref,
    mask_ref: Ref,
    scaled_doutput_ref: Ref,
    row_max_ref: Ref,
    delta_ref: Ref,
) -> tuple[Float[Array, "queries keys"], Float[Array, "queries keys"]]:
    block_keys = k_ref.shape[0]
    weights = jnp.exp(
        compute_logits(q_ref, k_ref, bias_ref, mask_ref) - broadcast_statistic(row_max_ref[...], block_keys)
    )
    dweights = multiply(scaled_doutput_ref[...], v_ref[...], transpose_right=True)
    return weights, weights * (dweights - broadcast_statistic(delta_ref[...], block_keys))
