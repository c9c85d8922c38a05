"""The Mosaic GPU attention kernels. Each pass reads the bias once, and stores no weights.

Arrays have one leading axis for the heads of all the graphs, and are padded to block multiples. The bias dominates
the traffic, so both kernels split the keys: a few hundred rows would otherwise leave most of the GPU idle.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.dispatch import Interpret
from shardgraph.kernels.mosaic_gpu import DTYPE, WGMMA_ROWS, Ref, broadcast_per_column, broadcast_per_row

_MIN_LOGIT = float(jnp.finfo(jnp.float32).min)
_TARGET_BLOCK_COUNT = 4 * mosaic_gpu.MULTIPROCESSOR_COUNT
_STAGE_COUNT = 3


@dataclass(frozen=True)
class KernelConfig:
    scale: float
    group: int
    """Heads that share their keys."""
    heads: int
    interpret: Interpret

    def compute_logits(self, q: Ref, k: Ref, bias: Ref, mask: Ref) -> Array:
        logits = mosaic_gpu.multiply(q, k.T) * self.scale + bias[...].astype(jnp.float32)
        is_valid = broadcast_per_column(mosaic_gpu.load_per_column(mask), logits) > 0
        return jnp.where(is_valid, logits, -jnp.inf)


def run_forward(
    config: KernelConfig, q: Array, k: Array, v: Array, bias: Array, mask: Array
) -> tuple[Array, Array, Array]:
    """Returns the float32 output, each row's maximum logit, and the reciprocal of its sum of weights."""
    heads, queries, size = q.shape
    keys = k.shape[1]
    block = 2 * WGMMA_ROWS if keys % (2 * WGMMA_ROWS) == 0 and size <= 32 else WGMMA_ROWS
    split_count = _choose_split_count(heads * queries // WGMMA_ROWS, keys // block)
    step_count = keys // block // split_count

    def kernel(
        q: Ref, k: Ref, v: Ref, bias: Ref, mask: Ref, partial_outputs: Ref, row_maxes: Ref, row_sums: Ref, q_tile: Ref
    ) -> None:
        head, tile, split = map(lax.axis_index, ("head", "tile", "split"))
        rows, key_head = pl.ds(tile * WGMMA_ROWS, WGMMA_ROWS), lax.div(head, config.group)
        mosaic_gpu.copy_to_smem([q.at[head, rows]], [q_tile])

        def run_step(_: Ref, k: Ref, v: Ref, bias: Ref, mask: Ref, carry: tuple[Array, Array, Array]) -> tuple:
            accumulator, previous_max, row_sum = carry
            logits = config.compute_logits(q_tile, k, bias, mask)
            plgpu.commit_smem()  # Or the pipeline's next copy may overtake these reads.
            row_max = jnp.maximum(previous_max, logits.max(1))
            weights, decay = jnp.exp(logits - broadcast_per_row(row_max, logits)), jnp.exp(previous_max - row_max)
            partial_output = mosaic_gpu.multiply(weights.astype(DTYPE), v)
            return (
                accumulator * broadcast_per_row(decay, accumulator) + partial_output,
                row_max,
                row_sum * decay + weights.sum(1),
            )

        key_spec = plgpu.BlockSpec((block, size), lambda index: (split * step_count + index, 0))
        specs = [
            *(key_spec, key_spec),
            plgpu.BlockSpec((WGMMA_ROWS, block), lambda index: (tile, split * step_count + index)),
            plgpu.BlockSpec((block,), lambda index: (split * step_count + index,)),
        ]
        initial_carry = (
            mosaic_gpu.create_full((WGMMA_ROWS, size), 0),
            mosaic_gpu.create_full((WGMMA_ROWS,), _MIN_LOGIT),
            mosaic_gpu.create_full((WGMMA_ROWS,), 0),
        )
        pipeline = plgpu.emit_pipeline(
            run_step, grid=(step_count,), in_specs=specs, max_concurrent_steps=_STAGE_COUNT, init_carry=initial_carry
        )
        results = pipeline(k.at[key_head], v.at[key_head], bias.at[head], mask.at[lax.div(head, config.heads)])
        for destination, values in zip((partial_outputs, row_maxes, row_sums), results, strict=True):
            destination[split, head, rows] = values

    outputs = [jax.ShapeDtypeStruct((split_count, heads, queries, *rest), jnp.float32) for rest in ((size,), (), ())]
    grid, scratch = (
        {"head": heads, "tile": queries // WGMMA_ROWS, "split": split_count},
        [plgpu.SMEM((WGMMA_ROWS, size), DTYPE)],
    )
    run = mosaic_gpu.make_kernel(kernel, "edge_attention", outputs, grid, scratch, config.interpret)
    partial_outputs, row_maxes, row_sums = run(q, k, v, bias, mask)
    row_max = row_maxes.max(0)
    rescales = jnp.exp(row_maxes - row_max)
    row_sum = (rescales * row_sums).sum(0)
    inverse_sum = 1 / jnp.where(row_sum == 0, 1, row_sum)
    return (rescales[..., None] * partial_outputs).sum(0) * inverse_sum[..., None], row_max, inverse_sum


def _choose_split_count(row_tiles: int, key_blocks: int) -> int:
    """Returns enough equal splits of the keys to occupy the GPU, provided that each still fills the pipeline."""
    max_count = max(1, min(pl.cdiv(_TARGET_BLOCK_COUNT, row_tiles), key_blocks // _STAGE_COUNT))
    return max(count for count in range(1, max_count + 1) if key_blocks % count == 0)


def run_backward(
    config: KernelConfig, inputs: tuple[Array, ...], results: tuple[Array, ...], cotangent: Array
) -> tuple:
    """Returns the gradients of k and v for each head, in float32, and that of the bias."""
    (q, k, v, bias, mask), (output, row_max, inverse_sum) = inputs, results
    (heads, queries, size), keys = q.shape, k.shape[1]

    def kernel(*refs: Ref) -> None:
        q, cotangent, bias, row_max, inverse_sum, delta, k, v, mask, dk, dv, dbias, *scratch = refs
        k_tile, v_tile, mask_tile, weights_tile, dlogits, dbias_tile = scratch
        head, tile = map(lax.axis_index, ("head", "tile"))
        key_head, graph = lax.div(head, config.group), lax.div(head, config.heads)
        columns = pl.ds(tile * WGMMA_ROWS, WGMMA_ROWS)
        mosaic_gpu.copy_to_smem(
            [k.at[key_head, columns], v.at[key_head, columns], mask.at[graph, columns]], scratch[:3]
        )

        def run_step(indices: tuple[Array], q: Ref, cotangent: Ref, bias: Ref, *rest: Ref) -> tuple[Array, Array]:
            *statistics, (dk_sum, dv_sum) = rest
            logits = config.compute_logits(q, k_tile, bias, mask_tile)
            row_max, inverse_sum, delta = (broadcast_per_row(mosaic_gpu.load_per_row(x), logits) for x in statistics)
            weights = jnp.exp(logits - row_max) * inverse_sum
            gradient = weights * (mosaic_gpu.multiply(cotangent, v_tile.T) - delta)
            # Both products sum over the queries, so their left operands are transposed in shared memory.
            weights_tile[...], dlogits[...] = weights.astype(DTYPE), gradient.astype(DTYPE)
            mosaic_gpu.wait_for_gmem_copies()
            dbias_tile[...] = gradient.astype(dbias_tile.dtype)
            mosaic_gpu.start_copy_to_gmem(
                dbias_tile, dbias.at[head, pl.ds(indices[0] * WGMMA_ROWS, WGMMA_ROWS), columns]
            )
            return dk_sum + mosaic_gpu.multiply(dlogits.T, q), dv_sum + mosaic_gpu.multiply(weights_tile.T, cotangent)

        specs = [plgpu.BlockSpec((WGMMA_ROWS, size), lambda index: (index, 0))] * 2
        specs += [plgpu.BlockSpec((WGMMA_ROWS, WGMMA_ROWS), lambda index: (index, tile))]
        specs += [plgpu.BlockSpec((WGMMA_ROWS,), lambda index: (index,))] * 3
        initial_carry = (mosaic_gpu.create_full((WGMMA_ROWS, size), 0),) * 2
        pipeline = plgpu.emit_pipeline(
            run_step,
            grid=(queries // WGMMA_ROWS,),
            in_specs=specs,
            max_concurrent_steps=_STAGE_COUNT,
            init_carry=initial_carry,
        )
        dk_sum, dv_sum = pipeline(*(x.at[head] for x in (q, cotangent, bias, row_max, inverse_sum, delta)))
        dk[head, columns], dv[head, columns] = dk_sum * config.scale, dv_sum
        mosaic_gpu.wait_for_gmem_copies()

    outputs = [jax.ShapeDtypeStruct((heads, keys, size), jnp.float32)] * 2
    outputs += [jax.ShapeDtypeStruct(bias.shape, bias.dtype)]
    scratch = [plgpu.SMEM((WGMMA_ROWS, size), DTYPE)] * 2 + [plgpu.SMEM((WGMMA_ROWS,), mask.dtype)]
    scratch += [plgpu.SMEM((WGMMA_ROWS, WGMMA_ROWS), dtype) for dtype in (DTYPE, DTYPE, bias.dtype)]
    grid = {"head": heads, "tile": keys // WGMMA_ROWS}
    run = mosaic_gpu.make_kernel(kernel, "edge_attention_backward", outputs, grid, scratch, config.interpret)
    return run(q, cotangent, bias, row_max, inverse_sum, (output * cotangent).sum(-1), k, v, mask)
