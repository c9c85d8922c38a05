"""Runs a tile function over all the pairs on a Hopper GPU.

A tile is 64 consecutive columns of one row. A block keeps its columns and walks down a range of rows, so a per-column
input is loaded once and a sum over the rows stays in shared memory. Sums that cross blocks are written as partial sums,
which XLA adds in a fixed order, so results are deterministic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.dispatch import Interpret
from shardgraph.kernels.mosaic_gpu import DTYPE, WGMMA_LAYOUT, WGMMA_ROWS, Ref, make_swizzle, make_swizzled_smem
from shardgraph.kernels.pairwise.gpu_parameters import BindGroups, Group, ParameterGroup, ParameterStorage, pad_width
from shardgraph.kernels.pairwise.padding import pad_node_count

_MAX_PIPELINE_BYTES = 48 * 2**10
_MAX_STAGE_COUNT = 3
_MIN_BLOCK_ROWS = 4
_MAX_BLOCK_ROWS = 64
_CACHE_LINE_FLOATS = 32


@dataclass(frozen=True)
class TileProgram:
    """A kernel's tile function and arrays."""

    name: str
    run_tile: Callable[["Tile"], None]
    valid_shape: Array
    parameters: dict[str, Group]
    pair_inputs: dict[str, Array]
    """Each is [channels, graphs, rows, nodes], and the first has the pair state's shape."""
    pair_outputs: dict[str, int]
    """The channel count of each."""
    masks: Sequence[Array] = ()
    """Each is [graphs, rows, nodes]."""
    row_inputs: dict[str, Array] = field(default_factory=dict)
    """Each is [graphs, rows, channels]."""
    column_inputs: dict[str, Array] = field(default_factory=dict)
    """Each is [graphs, nodes, channels]."""
    row_sum_count: int = 0
    has_column_sum: bool = False
    buffer_count: int = 0
    """Scratch tiles in shared memory."""
    has_parameter_gradients: bool = False


class Tile(NamedTuple):
    """What a tile function reads and writes. A pair array is a [channels, 64] reference to shared memory."""

    channel_count: int
    """Without the padding."""
    is_valid: Array
    pairs: dict[str, Ref]
    masks: Sequence[Ref]
    rows: dict[str, Ref]
    columns: dict[str, Array]
    row_sums: Sequence[Ref]
    column_sum: Ref
    buffers: Sequence[Ref]
    parameters: dict[str, ParameterGroup]


class TileResults(NamedTuple):
    pairs: dict[str, Array]
    row_sums: Array | None
    """[graphs, rows, sums, channels]."""
    column_sum: Array | None
    """[graphs, nodes, channels]."""
    parameter_gradients: dict[str, Group]


class _Grid(NamedTuple):
    graph: int
    column_tile: int
    row_range: int


def run_tiles(program: TileProgram, interpret: Interpret) -> TileResults:
    """Launches `program`. A pair array is copied only if its channel count or its node count needs padding."""
    channel_count, graph_count, row_count, node_count = next(iter(program.pair_inputs.values())).shape
    width, padded_node_count = pad_width(channel_count), pad_node_count(node_count)
    column_tile_count = ceil_div(node_count, WGMMA_ROWS)
    block_rows = _choose_block_rows(graph_count * column_tile_count, row_count, program.has_parameter_gradients)
    grid = _Grid(graph_count, column_tile_count, ceil_div(row_count, block_rows))

    def get_stored_shape(channels: int) -> tuple[int, int, int]:
        return round_up(channels, 8) if channels > 8 else channels, graph_count * row_count, padded_node_count

    def pad_to_shape(x: Array, shape: Sequence[int]) -> Array:
        return jnp.pad(x.astype(DTYPE), [(0, target - length) for length, target in zip(x.shape, shape, strict=True)])

    storage = ParameterStorage(program.parameters, program.has_parameter_gradients)
    inputs = {
        "valid_shape": program.valid_shape,
        "parameters": storage.flatten_groups(),
        "pairs": {
            name: pad_to_shape(lax.collapse(x, 1, 3), get_stored_shape(len(x)))
            for name, x in program.pair_inputs.items()
        },
        "masks": [pad_to_shape(lax.collapse(x, 0, 2), get_stored_shape(1)[1:]) for x in program.masks],
        "rows": {name: pad_to_shape(x, (graph_count, row_count, width)) for name, x in program.row_inputs.items()},
        "columns": {
            name: pad_to_shape(x, (graph_count, column_tile_count * WGMMA_ROWS, width))
            for name, x in program.column_inputs.items()
        },
    }
    partial_sum_shapes: dict[str, tuple[int, ...]] = {}
    if program.row_sum_count:
        sum_shape = program.row_sum_count, max(width, _CACHE_LINE_FLOATS)
        partial_sum_shapes["row_sums"] = (grid.column_tile, graph_count, row_count, *sum_shape)
    if program.has_column_sum:
        partial_sum_shapes["column_sum"] = (grid.row_range, graph_count, column_tile_count * WGMMA_ROWS, width)
    if program.has_parameter_gradients:
        partial_sum_shapes["gradients"] = (math.prod(grid), *storage.get_gradient_shape())
    outputs = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in partial_sum_shapes.items()}
    outputs |= {
        name: jax.ShapeDtypeStruct(get_stored_shape(count), DTYPE) for name, count in program.pair_outputs.items()
    }

    input_leaves, input_tree = jax.tree.flatten(inputs)

    def run_kernel(*refs: Ref, block_scratch: Any, parameter_scratch: Any) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(input_leaves)])
        output_refs = dict(zip(outputs, refs[len(input_leaves) :], strict=True))
        gradients = None
        if program.has_parameter_gradients:
            graph, column_tile, row_range = map(lax.axis_index, grid._fields)
            gradients = output_refs["gradients"].at[
                (graph * grid.column_tile + column_tile) * grid.row_range + row_range
            ]
        run_block = partial(_run_block, program, grid, block_rows, input_refs, output_refs, **block_scratch)
        storage.run_with_parameters(run_block, input_refs["parameters"], parameter_scratch, gradients)

    scratch = {"block_scratch": _make_scratch(program, width), "parameter_scratch": storage.make_scratch()}
    launch = mosaic_gpu.make_kernel(
        run_kernel, program.name, list(outputs.values()), grid._asdict(), scratch, interpret
    )
    results = dict(zip(outputs, launch(*input_leaves), strict=True))

    sums = {name: results[name].sum(0) for name in partial_sum_shapes}
    return TileResults(
        {
            name: results[name][:count, :, :node_count].reshape(count, graph_count, row_count, node_count)
            for name, count in program.pair_outputs.items()
        },
        sums["row_sums"][..., :channel_count] if program.row_sum_count else None,
        sums["column_sum"][:, :node_count, :channel_count] if program.has_column_sum else None,
        storage.split_gradients(sums["gradients"]) if program.has_parameter_gradients else {},
    )


def _choose_block_rows(strip_count: int, row_count: int, has_parameter_gradients: bool) -> int:
    """Returns the rows of a block, so that `strip_count` strips of 64 columns fill the GPU once or many times."""
    blocks_per_multiprocessor = 2 if has_parameter_gradients else 4
    range_count = max(1, mosaic_gpu.MULTIPROCESSOR_COUNT * blocks_per_multiprocessor // strip_count)
    block_rows = min(max(ceil_div(row_count, range_count), _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    return ceil_div(row_count, ceil_div(row_count, block_rows))


def _choose_stage_count(program: TileProgram) -> int:
    """Returns how many tiles of each input and output a block has in flight."""
    channel_counts = [*map(len, program.pair_inputs.values()), *program.pair_outputs.values()]
    stage_bytes = sum(2 * WGMMA_ROWS * pad_width(count) for count in channel_counts)
    return min(max(_MAX_PIPELINE_BYTES // stage_bytes, 1), _MAX_STAGE_COUNT)


def _make_scratch(program: TileProgram, width: int) -> dict[str, Any]:
    stage_count = _choose_stage_count(program)
    return {
        "buffers": [make_swizzled_smem((width, WGMMA_ROWS))] * program.buffer_count,
        "output_stages": {
            name: make_swizzled_smem((stage_count, pad_width(count), WGMMA_ROWS))
            for name, count in program.pair_outputs.items()
        },
        "column_sum": plgpu.SMEM((WGMMA_ROWS, width), jnp.float32) if program.has_column_sum else None,
    }


def _run_block(
    program: TileProgram,
    grid: _Grid,
    block_rows: int,
    inputs: dict[str, Any],
    outputs: dict[str, Ref],
    bind_groups: BindGroups,
    *,
    buffers: list[Ref],
    output_stages: dict[str, Ref],
    column_sum: Ref,
) -> None:
    channel_count, _, row_count, _ = next(iter(program.pair_inputs.values())).shape
    graph, column_tile, row_range = map(lax.axis_index, grid._fields)
    first_row, columns = row_range * block_rows, pl.ds(column_tile * WGMMA_ROWS, WGMMA_ROWS)

    column_inputs = {
        name: plgpu.load(ref.at[graph, columns], layout=WGMMA_LAYOUT, optimized=False)
        for name, ref in inputs["columns"].items()
    }
    valid_row_count = inputs["valid_shape"][graph, 0]
    valid_column_count = inputs["valid_shape"][graph, 1] - column_tile * WGMMA_ROWS
    if program.has_column_sum:
        column_sum[...] = mosaic_gpu.create_full(column_sum.shape, 0)
    mask_count, stage_count = len(program.masks), _choose_stage_count(program)
    # A copy reads zeros past the end of an array, and drops writes there. Only a traced index may go past the end.
    first_channel = lax.div(column_tile, grid.column_tile)

    def get_flat_row(step: Array) -> Array:
        return graph * row_count + first_row + step

    def run_step(indices: tuple[Array], *input_tiles: Ref) -> None:
        (step,) = indices
        row = first_row + step
        tiles = {name: stages.at[lax.rem(step, stage_count)] for name, stages in output_stages.items()}
        plgpu.wait_smem_to_gmem((stage_count - 1) * len(tiles), wait_read_only=True)
        column_indices = plgpu.broadcasted_iota(
            jnp.int32, (WGMMA_ROWS, pad_width(channel_count)), 0, layout=WGMMA_LAYOUT
        )
        tile = Tile(
            channel_count,
            is_valid=column_indices < valid_column_count * (row < valid_row_count).astype(jnp.int32),
            pairs=dict(zip(inputs["pairs"], input_tiles[mask_count:], strict=True)) | tiles,
            masks=input_tiles[:mask_count],
            rows={name: ref.at[graph, row] for name, ref in inputs["rows"].items()},
            columns=column_inputs,
            row_sums=[outputs["row_sums"].at[column_tile, graph, row, index] for index in range(program.row_sum_count)],
            column_sum=column_sum,
            buffers=buffers,
            parameters=bind_groups(lax.div(row, row_count)),
        )
        program.run_tile(tile)
        # Both fences also keep the pipeline from refilling an input that is still being read.
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()
        for name, source in tiles.items():
            channels = pl.ds(first_channel * source.shape[0], source.shape[0])
            plgpu.copy_smem_to_gmem(source, outputs[name].at[channels, get_flat_row(step), columns])

    mask_spec = plgpu.BlockSpec((None, WGMMA_ROWS), lambda step: (get_flat_row(step), column_tile))
    pair_specs = [
        plgpu.BlockSpec(
            (pad_width(ref.shape[0]), None, WGMMA_ROWS),
            lambda step: (first_channel, get_flat_row(step), column_tile),
            transforms=make_swizzle(WGMMA_ROWS),
        )
        for ref in inputs["pairs"].values()
    ]
    plgpu.emit_pipeline(
        run_step,
        grid=(jnp.minimum(block_rows, row_count - first_row),),
        in_specs=[mask_spec] * mask_count + pair_specs,
        max_concurrent_steps=stage_count,
    )(*inputs["masks"], *inputs["pairs"].values())
    mosaic_gpu.wait_for_gmem_copies()

    if program.has_column_sum:
        outputs["column_sum"][row_range, graph, columns] = plgpu.load(column_sum, layout=WGMMA_LAYOUT)
