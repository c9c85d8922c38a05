"""The 2-FWL product of small graphs on a CPU. It multiplies only the valid part of each matrix."""

import numpy as np

from shardgraph.kernels.cpu.abi import TILE_PAIRS, TILE_STRIDE
from shardgraph.kernels.cpu.matrices import (
    OVERWRITE,
    STRIDE,
    copy_rows,
    multiply,
    transpose_tile,
    view_column_major,
    view_row_major,
    view_tile,
    zero_floats,
)
from shardgraph.kernels.cpu.simd import Pointer, cast_pointer, jit, load_tuple


@jit
def run_product(arrays: Pointer, sizes: Pointer, task_index: int, scratch: Pointer) -> None:
    """Multiplies one matrix of each operand, either of which may be transposed. `scratch` has room for three tiles."""
    valid_shape, left, right, out = load_tuple(arrays, 4)
    graph_count, node_count, transposes_left, transposes_right, tile_size = load_tuple(sizes, 5)
    size = min(max(cast_pointer(valid_shape, np.int32)[2 * (task_index % graph_count) + 1], 0), node_count)
    offset = task_index * node_count * node_count
    left, right, out = left + offset, right + offset, out + offset
    left_matrix = view_column_major(left, node_count) if transposes_left else view_row_major(left, node_count)
    right_tile, out_tile, staging = scratch, scratch + tile_size, scratch + 2 * tile_size
    if size < node_count:
        zero_floats(out, node_count * node_count)

    for column in range(0, size, TILE_PAIRS):
        width = min(TILE_PAIRS, size - column)
        if transposes_right:
            for inner in range(0, size, TILE_PAIRS):
                length = min(TILE_PAIRS, size - inner)
                copy_rows(staging, STRIDE, right + (column * node_count + inner), node_count, width, length)
                transpose_tile(right_tile + inner * TILE_STRIDE, STRIDE, staging, width, length)
        else:
            copy_rows(right_tile, STRIDE, right + column, node_count, size, width)
        multiply(view_tile(out_tile), left_matrix, view_tile(right_tile), size, size, width, OVERWRITE)
        copy_rows(out + column, node_count, out_tile, STRIDE, size, width)
