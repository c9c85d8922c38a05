"""Runs a function of one block of pairs, or its VJP, over all the pairs on a TPU.

Pair arrays stay [channels, graphs, rows, nodes] in HBM, the layout of the 2-FWL product. A kernel transposes its block
to [rows, channels, columns], and concatenates the rows into one matrix for the MXU. No array is padded: the last
blocks may extend past its end, where the mask of valid pairs discards what they read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.kernels.dispatch import Interpret
from shardgraph.kernels.mosaic_tpu import SUBLANES, Ref, multiply
from shardgraph.kernels.pairwise.definition import MatrixOps
from shardgraph.kernels.pairwise.tpu_blocks import Blocks


class Layout(Enum):
    """An array's axes in HBM. A block function sees a parameter as it is, and all else as [rows, channels, columns]."""

    PAIRS = auto()
    """[channels, graphs, rows, nodes]."""
    MASK = auto()
    """[graphs, rows, nodes]."""
    PER_ROW = auto()
    """[graphs, rows, channels]. As an output, it is a block's [rows, channels], summed over the blocks of a row."""
    PER_COLUMN = auto()
    """[graphs, channels, nodes]."""
    PARAMETER = auto()
    """[outputs, inputs]."""


class Operand(NamedTuple):
    layout: Layout
    array: Array | jax.ShapeDtypeStruct


@dataclass(frozen=True)
class BlockProgram:
    """A kernel's block function and arrays."""

    name: str
    run_block: Callable[[MatrixOps, Array, dict[str, Array]], dict[str, Array]]
    """Maps the mask of valid pairs and the blocks of `inputs` to the blocks of `outputs`, all in float32."""
    valid_shape: Array
    inputs: dict[str, Operand]
    """The one named "z" gives the shape of the pairs and the dtype of the matrix products."""
    outputs: dict[str, Operand]
    blocks: Blocks


def run_forward(program: BlockProgram, interpret: Interpret) -> dict[str, Array]:
    """Returns the arrays of `program.outputs`."""
    return _launch_kernel(program, program.name, partial(_apply_function, program), {}, program.outputs, interpret)


def run_backward(
    program: BlockProgram, cotangents: dict[str, Array], constant_names: tuple[str, ...], interpret: Interpret
) -> dict[str, Array]:
    """Returns the gradient of each input that is not in `constant_names`, given `cotangents` of the outputs."""
    gradients = {name: operand for name, operand in program.inputs.items() if name not in constant_names}

    def differentiate_block(is_valid: Array, blocks: dict[str, Array]) -> dict[str, Array]:
        def apply_function(variables: dict[str, Array]) -> dict[str, Array]:
            return _apply_function(program, is_valid, blocks | variables)

        _, vjp_fn = jax.vjp(apply_function, {name: blocks[name] for name in gradients})
        block_cotangents = {name: blocks[f"d{name}"] for name in program.outputs}
        for name, operand in program.outputs.items():
            if operand.layout is Layout.PAIRS:
                block_cotangents[name] = _mask_padding(is_valid, block_cotangents[name])
        return vjp_fn(block_cotangents)[0]

    extra_inputs = {f"d{name}": Operand(operand.layout, cotangents[name]) for name, operand in program.outputs.items()}
    return _launch_kernel(program, f"{program.name}_backward", differentiate_block, extra_inputs, gradients, interpret)


def _apply_function(program: BlockProgram, is_valid: Array, blocks: dict[str, Array]) -> dict[str, Array]:
    """Broadcasts the blocks of the inputs against the pairs, and calls the block function."""
    shape = blocks["z"].shape
    is_valid = _broadcast_mask(is_valid, shape)
    broadcast_axes = {Layout.MASK: (0, 2), Layout.PER_ROW: (0, 1), Layout.PER_COLUMN: (1, 2)}
    inputs = {}
    for name, (layout, _) in program.inputs.items():
        inputs[name] = blocks[name]
        if layout in broadcast_axes:
            inputs[name] = jnp.where(is_valid, lax.broadcast_in_dim(blocks[name], shape, broadcast_axes[layout]), 0)
    project = partial(_project, program.inputs["z"].array.dtype)
    return program.run_block(MatrixOps(_flatten_rows, partial(_unflatten_rows, shape[0]), project), is_valid, inputs)


def _broadcast_mask(is_valid: Array, shape: tuple[int, ...]) -> Array:
    # Numbers are broadcast and then compared, so that no boolean vector changes its layout.
    return lax.broadcast_in_dim(is_valid, shape, (0, 2)) != 0


def _mask_padding(is_valid: Array, pairs: Array) -> Array:
    return jnp.where(_broadcast_mask(is_valid, pairs.shape), pairs, 0)


def _flatten_rows(pairs: Array) -> Array:
    return jnp.concatenate(jnp.split(pairs, len(pairs)), axis=2).reshape(pairs.shape[1], -1)


def _unflatten_rows(row_count: int, matrix: Array) -> Array:
    return jnp.concatenate(jnp.split(matrix.reshape(1, *matrix.shape), row_count, axis=2))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(dtype: DTypeLike, kernel: Array, x: Array) -> Array:
    """Returns `kernel @ x` in float32. Unlike those of autodiff, its backward products also round to `dtype`."""
    return multiply(kernel, x.astype(dtype))


def _project_backward(dtype: DTypeLike, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    kernel, x = residuals
    return multiply(cotangent, x.astype(dtype), transpose_right=True), multiply(kernel.T, cotangent.astype(dtype))


_project.defvjp(lambda dtype, kernel, x: (multiply(kernel, x.astype(dtype)), (kernel, x)), _project_backward)


def _launch_kernel(
    program: BlockProgram,
    name: str,
    run_block: Callable[[Array, dict[str, Array]], dict[str, Array]],
    extra_inputs: dict[str, Operand],
    outputs: dict[str, Operand],
    interpret: Interpret,
) -> dict[str, Array]:
    inputs, blocks = program.inputs | extra_inputs, program.blocks
    _, graph_count, row_count, node_count = program.inputs["z"].array.shape
    grid = graph_count, ceil_div(row_count, blocks.rows), ceil_div(node_count, blocks.columns)

    def run_kernel(valid_shape: Ref, *refs: Ref) -> None:
        graph, row_block, column_block = map(pl.program_id, range(3))
        rows, columns = (lax.broadcasted_iota(jnp.int32, blocks[:2], axis) for axis in range(2))
        is_valid = rows + row_block * blocks.rows < valid_shape[2 * graph]
        is_valid &= columns + column_block * blocks.columns < valid_shape[2 * graph + 1]
        loaded = {
            key: _load_block(operand.layout, ref) for (key, operand), ref in zip(inputs.items(), refs, strict=False)
        }
        results = run_block(jnp.where(is_valid, 1.0, 0.0), loaded)
        for (key, operand), ref in zip(outputs.items(), refs[len(inputs) :], strict=True):
            _store_block(operand.layout, ref, results[key], column_block)

    output_shapes, output_specs = zip(
        *(_describe_output(operand, grid, blocks) for operand in outputs.values()), strict=True
    )
    results = pl.pallas_call(
        run_kernel,
        name=name,
        out_shape=output_shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[_make_block_spec(operand, blocks) for operand in inputs.values()],
            out_specs=output_specs,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=(pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY), vmem_limit_bytes=blocks.vmem_budget
        ),
        interpret=interpret,
    )(program.valid_shape.reshape(-1), *(operand.array for operand in inputs.values()))
    partial_sum_axes = {Layout.PER_COLUMN: (0,), Layout.PARAMETER: (0, 1)}
    return {
        key: result.sum(partial_sum_axes[operand.layout]) if operand.layout in partial_sum_axes else result
        for (key, operand), result in zip(outputs.items(), results, strict=True)
    }


def _load_block(layout: Layout, ref: Ref) -> Array:
    block = ref[...].astype(jnp.float32)
    if layout is not Layout.PAIRS:
        return block
    if missing_count := round_up(len(block), SUBLANES) - len(block):  # The bias may have fewer heads than a tile.
        block = jnp.concatenate([block, jnp.zeros((missing_count, *block.shape[1:]), jnp.float32)])
    return block.transpose(1, 0, 2)


def _store_block(layout: Layout, ref: Ref, block: Array, column_block: Array) -> None:
    if layout is Layout.PAIRS:
        ref[...] = block.transpose(1, 0, 2)[: ref.shape[0]].astype(ref.dtype)
    elif layout is Layout.PER_COLUMN:
        ref[...] = block
    else:

        @pl.when(column_block == 0)
        def initialize_sum() -> None:
            ref[...] = jnp.zeros(ref.shape, jnp.float32)

        ref[...] += block


def _make_block_spec(operand: Operand, blocks: Blocks) -> pl.BlockSpec:
    shape = operand.array.shape
    match operand.layout:
        case Layout.PAIRS:
            return pl.BlockSpec((shape[0], None, blocks.rows, blocks.columns), lambda g, i, j, _: (0, g, i, j))
        case Layout.MASK:
            return pl.BlockSpec((None, blocks.rows, blocks.columns), lambda g, i, j, _: (g, i, j))
        case Layout.PER_ROW:
            return pl.BlockSpec((None, blocks.rows, shape[2]), lambda g, i, j, _: (g, i, 0))
        case Layout.PER_COLUMN:
            return pl.BlockSpec((None, shape[1], blocks.columns), lambda g, i, j, _: (g, 0, j))
        case Layout.PARAMETER:
            return pl.BlockSpec(shape, lambda *_: (0, 0))


def _describe_output(
    operand: Operand, grid: tuple[int, ...], blocks: Blocks
) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
    """Sums are float32. Those that cross the parallel axes of the grid get leading axes of partial sums."""
    shape = operand.array.shape
    if operand.layout is Layout.PER_COLUMN:
        spec = pl.BlockSpec((None, None, shape[1], blocks.columns), lambda g, i, j, _: (i, g, 0, j))
        return jax.ShapeDtypeStruct((grid[1], *shape), jnp.float32), spec
    if operand.layout is Layout.PARAMETER:
        spec = pl.BlockSpec((None, None, *shape), lambda g, i, j, _: (g, i, 0, 0))
        return jax.ShapeDtypeStruct((*grid[:2], *shape), jnp.float32), spec
    dtype = operand.array.dtype if operand.layout is Layout.PAIRS else jnp.float32
    return jax.ShapeDtypeStruct(shape, dtype), _make_block_spec(operand, blocks)
