"""Moves pairs between the arrays in memory and the tiles of the CPU kernels.

A task is a range of rows of one graph. Its valid pairs are numbered row by row, and a tile takes `TILE_PAIRS`
consecutive ones, so padding costs no arithmetic and short rows still fill the vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from shardgraph.kernels.cpu.abi import LANE_COUNT, TILE_PAIRS, TILE_STRIDE
from shardgraph.kernels.cpu.matrices import (
    STRIDE,
    copy_rows,
    zero_floats,
)
from shardgraph.kernels.cpu.simd import Pointer, broadcast, cast_pointer, jit, load_tuple

_FIRST_OFFSET: Any = np.int64(0)  # With a literal, Numba would compile `locate_segment` twice.


class Task(NamedTuple):
    graph: int
    first_row: int
    """Counted over the rows of all the graphs."""
    row_count: int
    node_count: int
    channel_stride: int
    valid_column_count: int
    valid_pair_count: int


@jit
def locate_task(sizes: Pointer, valid_shape: Pointer, index: int) -> Task:
    """`sizes` starts with the shape of the pairs and the rows of a task."""
    _, graph_count, row_count, node_count, task_rows = load_tuple(sizes, 5)
    graph, first_row = index % graph_count, index // graph_count * task_rows
    valid_rows, valid_columns = load_tuple(cast_pointer(valid_shape, np.int32) + 2 * graph, 2)
    task_rows = min(task_rows, row_count - first_row)
    valid_columns = min(max(valid_columns, 0), node_count)
    valid_pair_count = min(max(valid_rows - first_row, 0), task_rows) * valid_columns
    channel_stride = graph_count * row_count * node_count
    return Task(
        graph, graph * row_count + first_row, task_rows, node_count, channel_stride, valid_columns, valid_pair_count
    )


@jit
def count_tile_pairs(task: Task, start: int) -> int:
    """Returns the size of the tile whose first pair is `start`."""
    return min(TILE_PAIRS, task.valid_pair_count - start)


@jit
def locate_segment(task: Task, start: int, offset: int) -> tuple[int, int, int]:
    """Returns the row, the first column and the length of the run of one row that is at `offset` in a tile."""
    row = (start + offset) // task.valid_column_count
    column = start + offset - row * task.valid_column_count
    return task.first_row + row, column, min(task.valid_column_count - column, count_tile_pairs(task, start) - offset)


@jit
def load_pairs(tile: Pointer, array: Pointer, channel_count: int, task: Task, start: int) -> None:
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        row, column, length = locate_segment(task, start, offset)
        source = array + (row * task.node_count + column)
        copy_rows(tile + offset, STRIDE, source, task.channel_stride, channel_count, length)
        offset += length


@jit
def store_pairs(array: Pointer, tile: Pointer, channel_count: int, task: Task, start: int) -> None:
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        row, column, length = locate_segment(task, start, offset)
        out = array + (row * task.node_count + column)
        copy_rows(out, task.channel_stride, tile + offset, STRIDE, channel_count, length)
        offset += length


@jit
def zero_padding(array: Pointer, channel_count: int, task: Task) -> None:
    """Zeroes the task's rows of an output if they have any padding. Call it before storing the valid pairs."""
    pair_count = task.row_count * task.node_count
    if task.valid_pair_count < pair_count:
        for channel in range(channel_count):
            zero_floats(array + (channel * task.channel_stride + task.first_row * task.node_count), pair_count)


@jit
def load_per_row(tile: Pointer, array: Pointer, channel_count: int, task: Task, start: int) -> None:
    """Repeats `array`, [graphs, rows, channels], for each pair. A later segment overwrites what one overruns."""
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        row, _, length = locate_segment(task, start, offset)
        for channel in range(channel_count):
            value = broadcast(array[row * channel_count + channel])
            for pair in range(offset, offset + length, LANE_COUNT):
                tile[channel, pair] = value
        offset += length


@jit
def load_per_column(tile: Pointer, array: Pointer, channel_count: int, task: Task, start: int) -> None:
    """Repeats `array`, [graphs, channels, nodes], for each pair."""
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        _, column, length = locate_segment(task, start, offset)
        source = array + (task.graph * channel_count * task.node_count + column)
        copy_rows(tile + offset, STRIDE, source, task.node_count, channel_count, length)
        offset += length


@jit
def add_node_sums(
    row_sums: Pointer, column_sums: Pointer, transposed: Pointer, stride: int, task: Task, start: int
) -> None:
    """Adds each pair of `transposed`, [pairs, stride], to its row's and its column's sum, of the same stride."""
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        row, column, length = locate_segment(task, start, offset)
        for channel in range(0, stride, LANE_COUNT):
            row_sum = row_sums[0, row * stride + channel]
            for index in range(length):
                value = transposed[0, (offset + index) * stride + channel]
                column_sums[0, (column + index) * stride + channel] += value
                row_sum += value
            row_sums[0, row * stride + channel] = row_sum
        offset += length


@jit
def transfer_masked_sums(
    sums: Pointer, tile: Pointer, masks: Pointer, channel_count: int, task: Task, start: int, is_backward: bool
) -> None:
    """Adds each pair of `tile` that a mask selects to its row's sum, or if `is_backward`, that sum to the pair.

    `masks` is [2, graphs, rows, nodes] of booleans, few of which are set, and `sums` is [graphs, rows, 2, channels].
    """
    offset = _FIRST_OFFSET
    while offset < count_tile_pairs(task, start):
        row, column, length = locate_segment(task, start, offset)
        for mask_index in range(2):
            mask = cast_pointer(masks, np.uint8) + (mask_index * task.channel_stride + row * task.node_count + column)
            row_sum = sums + (2 * row + mask_index) * channel_count
            for index in range(length):
                if mask[index]:
                    pair = tile + (offset + index)
                    for channel in range(channel_count):
                        if is_backward:
                            pair[channel * TILE_STRIDE] += row_sum[channel]
                        else:
                            row_sum[channel] += pair[channel * TILE_STRIDE]
        offset += length
