"""The tasks of the CPU pair kernels. `numba_cpu.py` gives each its arrays and sizes, in the order unpacked here.

A task adds the parameters' gradients to partial sums of its own, as [outputs, padded channels] for each projection.
"""

from typing import NamedTuple

from shardgraph.kernels.cpu.abi import TILE_PAIRS, TILE_STRIDE
from shardgraph.kernels.cpu.matrices import (
    ACCUMULATE,
    OVERWRITE,
    transpose_tile,
    zero_floats,
)
from shardgraph.kernels.cpu.simd import Pointer, jit, load_tuple
from shardgraph.kernels.pairwise.cpu_tiles import (
    TileShape,
    accumulate_gradient,
    add_rms_norm_gradient,
    add_tile,
    apply_gate,
    apply_rms_norm,
    apply_swiglu,
    differentiate_gate,
    multiply_tiles,
    project,
    project_back,
    skip_rows,
)
from shardgraph.kernels.pairwise.cpu_transfers import (
    Task,
    add_node_sums,
    count_tile_pairs,
    load_pairs,
    load_per_column,
    load_per_row,
    locate_task,
    store_pairs,
    transfer_masked_sums,
    zero_padding,
)


class _Scratch(NamedTuple):
    """A thread's tiles. Each has a row more than the padded channels, except the last two."""

    z: Pointer
    dz: Pointer
    normalized_z: Pointer
    normalized_product: Pointer
    normalized_update: Pointer
    normalized_output: Pointer
    gates: Pointer
    increment: Pointer
    dropout_scale: Pointer
    temporary: Pointer
    transposed: Pointer
    projections: Pointer
    """The remainder: the projections of the prologue, or those of the feed-forward stage and the bias."""


@jit
def _split_scratch(scratch: Pointer, padded_channels: int) -> _Scratch:
    size = (padded_channels + 1) * TILE_STRIDE
    return _Scratch(
        scratch,
        scratch + size,
        scratch + 2 * size,
        scratch + 3 * size,
        scratch + 4 * size,
        scratch + 5 * size,
        scratch + 6 * size,
        scratch + 7 * size,
        scratch + 8 * size,
        scratch + 9 * size,
        scratch + 10 * size,
        scratch + 11 * size,
    )


@jit
def _compute_operands(tiles: _Scratch, kernels: Pointer, shape: TileShape) -> None:
    """From `tiles.z`, fills `tiles.projections` with both operands and then their gates."""
    channels, _, pair_count = shape
    apply_rms_norm(tiles.normalized_z, tiles.z, shape)
    project(tiles.projections, kernels, tiles.normalized_z, channels, 4 * channels, pair_count, OVERWRITE)
    apply_gate(
        tiles.projections, skip_rows(tiles.projections, 2 * channels), tiles.projections, 2 * channels, pair_count
    )


@jit
def run_prologue(arrays: Pointer, sizes: Pointer, task_index: int, scratch: Pointer) -> None:
    valid_shape, z, row_term, column_term, kernels, z_out, left, right = load_tuple(arrays, 8)
    channels, _, _, _, _, padded_channels = load_tuple(sizes, 6)
    task, tiles = locate_task(sizes, valid_shape, task_index), _split_scratch(scratch, padded_channels)
    for output in (z_out, left, right):
        zero_padding(output, channels, task)
    for start in range(0, task.valid_pair_count, TILE_PAIRS):
        pair_count = count_tile_pairs(task, start)
        load_pairs(tiles.z, z, channels, task, start)
        load_per_row(tiles.temporary, row_term, channels, task, start)
        add_tile(tiles.z, tiles.temporary, channels, pair_count)
        load_per_column(tiles.temporary, column_term, channels, task, start)
        add_tile(tiles.z, tiles.temporary, channels, pair_count)
        store_pairs(z_out, tiles.z, channels, task, start)
        _compute_operands(tiles, kernels, TileShape(channels, padded_channels, pair_count))
        store_pairs(left, tiles.projections, channels, task, start)
        store_pairs(right, skip_rows(tiles.projections, channels), channels, task, start)


@jit
def run_prologue_backward(arrays: Pointer, sizes: Pointer, task_index: int, scratch: Pointer) -> None:
    valid_shape, z, kernels, dz_out, dleft, dright, dz, drow_term, dcolumn_terms, gradients = load_tuple(arrays, 10)
    channels, _, _, node_count, _, padded_channels = load_tuple(sizes, 6)
    task, tiles = locate_task(sizes, valid_shape, task_index), _split_scratch(scratch, padded_channels)
    dkernels = gradients + task_index * 4 * channels * padded_channels
    dcolumn_term = dcolumn_terms + task_index * node_count * padded_channels
    zero_floats(dkernels, 4 * channels * padded_channels)
    zero_floats(dcolumn_term, node_count * padded_channels)
    zero_floats(drow_term + task.first_row * padded_channels, task.row_count * padded_channels)
    zero_padding(dz, channels, task)
    for start in range(0, task.valid_pair_count, TILE_PAIRS):
        pair_count = count_tile_pairs(task, start)
        shape = TileShape(channels, padded_channels, pair_count)
        load_pairs(tiles.z, z, channels, task, start)
        _compute_operands(tiles, kernels, shape)
        for index in range(2):
            load_pairs(tiles.temporary, dright if index else dleft, channels, task, start)
            operand = skip_rows(tiles.projections, index * channels)
            differentiate_gate(skip_rows(operand, 2 * channels), operand, tiles.temporary, channels, pair_count)
        accumulate_gradient(dkernels, tiles.projections, 4 * channels, tiles.normalized_z, tiles.transposed, shape)
        project_back(tiles.temporary, kernels, tiles.projections, channels, 4 * channels, pair_count, OVERWRITE)
        load_pairs(tiles.z, dz_out, channels, task, start)
        add_rms_norm_gradient(tiles.z, tiles.normalized_z, tiles.temporary, shape)
        store_pairs(dz, tiles.z, channels, task, start)
        transpose_tile(tiles.transposed, padded_channels, tiles.z, channels, pair_count)
        add_node_sums(drow_term, dcolumn_term, tiles.transposed, padded_channels, task, start)


class _Epilogue(NamedTuple):
    """The inputs of the epilogue. A stage that is absent has empty arrays and a size of 0."""

    z: Pointer
    product: Pointer
    dropout_scale: Pointer
    masks: Pointer
    gate_kernel: Pointer
    product_kernel: Pointer
    hidden_kernel: Pointer
    """[channels, 2 × hidden]: the gates and then the values."""
    output_kernel: Pointer
    bias_kernel: Pointer
    has_update: int
    has_dropout: int
    hidden: int
    heads: int


@jit
def run_epilogue(arrays: Pointer, sizes: Pointer, task_index: int, scratch: Pointer, is_backward: bool) -> None:
    """The next three arrays are the outputs, or if `is_backward` their cotangents, which the gradients follow."""
    valid_shape = arrays[0]
    inputs = _Epilogue(*(load_tuple(arrays + 1, 9) + load_tuple(sizes + 6, 4)))
    z_out, bias, sums, dz, dproduct, gradients = load_tuple(arrays + 10, 6)
    channels, _, _, _, _, padded_channels = load_tuple(sizes, 6)
    task, tiles = locate_task(sizes, valid_shape, task_index), _split_scratch(scratch, padded_channels)
    if is_backward:
        gradient_size = (2 * channels + 3 * inputs.hidden + inputs.heads) * padded_channels
        gradients = gradients + task_index * gradient_size
        zero_floats(gradients, gradient_size)
        zero_padding(dz, channels, task)
        zero_padding(dproduct, channels * inputs.has_update, task)
    else:
        zero_padding(z_out, channels, task)
        zero_padding(bias, inputs.heads, task)
        if inputs.heads:
            zero_floats(sums + task.first_row * 2 * channels, task.row_count * 2 * channels)

    for start in range(0, task.valid_pair_count, TILE_PAIRS):
        shape = TileShape(channels, padded_channels, count_tile_pairs(task, start))
        _compute_epilogue(inputs, tiles, shape, task, start)
        bias_tile = skip_rows(tiles.projections, 3 * inputs.hidden)
        if not is_backward:
            store_pairs(z_out, tiles.z, channels, task, start)
            if inputs.heads:
                project(
                    bias_tile,
                    inputs.bias_kernel,
                    tiles.normalized_output,
                    channels,
                    inputs.heads,
                    shape.pair_count,
                    OVERWRITE,
                )
                store_pairs(bias, bias_tile, inputs.heads, task, start)
                transfer_masked_sums(sums, tiles.normalized_output, inputs.masks, channels, task, start, is_backward)
            continue

        load_pairs(tiles.dz, z_out, channels, task, start)
        if inputs.heads:
            load_pairs(bias_tile, bias, inputs.heads, task, start)
            dbias_kernel = gradients + (2 * channels + 3 * inputs.hidden) * padded_channels
            _backpropagate(
                inputs.bias_kernel, dbias_kernel, bias_tile, inputs.heads, tiles.normalized_output, tiles, shape
            )
            transfer_masked_sums(sums, tiles.temporary, inputs.masks, channels, task, start, is_backward)
            add_rms_norm_gradient(tiles.dz, tiles.normalized_output, tiles.temporary, shape)
        if inputs.hidden:
            _differentiate_feed_forward(inputs, gradients + 2 * channels * padded_channels, tiles, shape)
        if inputs.has_update:
            _differentiate_update(inputs, gradients, tiles, shape)
            store_pairs(dproduct, tiles.z, channels, task, start)
        store_pairs(dz, tiles.dz, channels, task, start)


@jit
def _compute_epilogue(inputs: _Epilogue, tiles: _Scratch, shape: TileShape, task: Task, start: int) -> None:
    """Leaves the new pairs in `tiles.z`, and in the other tiles what the backward pass needs."""
    channels, _, pair_count = shape
    load_pairs(tiles.z, inputs.z, channels, task, start)
    if inputs.has_update:
        load_pairs(tiles.normalized_product, inputs.product, channels, task, start)
        apply_rms_norm(tiles.normalized_product, tiles.normalized_product, shape)
        project(
            tiles.increment, inputs.product_kernel, tiles.normalized_product, channels, channels, pair_count, OVERWRITE
        )
        apply_rms_norm(tiles.normalized_z, tiles.z, shape)
        project(tiles.gates, inputs.gate_kernel, tiles.normalized_z, channels, channels, pair_count, OVERWRITE)
        apply_gate(tiles.increment, tiles.gates, tiles.increment, channels, pair_count)
        increment = tiles.increment
        if inputs.has_dropout:
            load_per_row(tiles.dropout_scale, inputs.dropout_scale, channels, task, start)
            increment = tiles.temporary
            multiply_tiles(increment, tiles.increment, tiles.dropout_scale, channels, pair_count)
        add_tile(tiles.z, increment, channels, pair_count)
    if inputs.hidden:
        apply_rms_norm(tiles.normalized_update, tiles.z, shape)
        project(
            tiles.projections,
            inputs.hidden_kernel,
            tiles.normalized_update,
            channels,
            2 * inputs.hidden,
            pair_count,
            OVERWRITE,
        )
        hidden = skip_rows(tiles.projections, 2 * inputs.hidden)
        apply_swiglu(hidden, tiles.projections, skip_rows(tiles.projections, inputs.hidden), inputs.hidden, pair_count)
        project(tiles.z, inputs.output_kernel, hidden, inputs.hidden, channels, pair_count, ACCUMULATE)
    if inputs.heads:
        apply_rms_norm(tiles.normalized_output, tiles.z, shape)


@jit
def _differentiate_feed_forward(inputs: _Epilogue, gradients: Pointer, tiles: _Scratch, shape: TileShape) -> None:
    channels, padded_channels, pair_count = shape
    hidden = skip_rows(tiles.projections, 2 * inputs.hidden)
    doutput_kernel = gradients + 2 * inputs.hidden * padded_channels
    accumulate_gradient(doutput_kernel, hidden, inputs.hidden, tiles.dz, tiles.transposed, shape)
    project_back(hidden, inputs.output_kernel, tiles.dz, inputs.hidden, channels, pair_count, OVERWRITE)
    for derivative in (tiles.projections, skip_rows(tiles.projections, inputs.hidden)):
        multiply_tiles(derivative, derivative, hidden, inputs.hidden, pair_count)
    _backpropagate(
        inputs.hidden_kernel, gradients, tiles.projections, 2 * inputs.hidden, tiles.normalized_update, tiles, shape
    )
    add_rms_norm_gradient(tiles.dz, tiles.normalized_update, tiles.temporary, shape)


@jit
def _differentiate_update(inputs: _Epilogue, gradients: Pointer, tiles: _Scratch, shape: TileShape) -> None:
    """Leaves the gradient of the product in `tiles.z`."""
    channels, padded_channels, pair_count = shape
    cotangent = tiles.dz
    if inputs.has_dropout:
        cotangent = tiles.temporary
        multiply_tiles(cotangent, tiles.dz, tiles.dropout_scale, channels, pair_count)
    differentiate_gate(tiles.gates, tiles.increment, cotangent, channels, pair_count)
    _backpropagate(inputs.gate_kernel, gradients, tiles.gates, channels, tiles.normalized_z, tiles, shape)
    add_rms_norm_gradient(tiles.dz, tiles.normalized_z, tiles.temporary, shape)
    dproduct_kernel = gradients + channels * padded_channels
    _backpropagate(
        inputs.product_kernel, dproduct_kernel, tiles.increment, channels, tiles.normalized_product, tiles, shape
    )
    zero_floats(tiles.z, channels * TILE_STRIDE)
    add_rms_norm_gradient(tiles.z, tiles.normalized_product, tiles.temporary, shape)


@jit
def _backpropagate(
    kernel: Pointer, dkernel: Pointer, cotangent: Pointer, outputs: int, x: Pointer, tiles: _Scratch, shape: TileShape
) -> None:
    """Adds to the gradient of `kernel`, which projected `x`, and leaves the gradient of `x` in `tiles.temporary`."""
    accumulate_gradient(dkernel, cotangent, outputs, x, tiles.transposed, shape)
    project_back(tiles.temporary, kernel, cotangent, shape.channels, outputs, shape.pair_count, OVERWRITE)
