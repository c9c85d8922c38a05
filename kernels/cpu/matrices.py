"""Products, transposes and copies of small float32 matrices, for Numba kernels."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardgraph.kernels.cpu.abi import LANE_COUNT, TILE_STRIDE
from shardgraph.kernels.cpu.simd import (
    INT32_IR,
    INT64_IR,
    VECTOR_IR,
    Pointer,
    define_builtin,
    emit_broadcast,
    emit_intrinsic,
    emit_load,
    emit_store,
    jit,
)

# The accumulators of a block fill the registers: 12 of AVX2's 16, 24 of Arm's 32, or 12 with AVX-512.
_BLOCK_ROWS = 12 if binding.get_host_cpu_features().get("avx512f") else 6
_LAST_BLOCK_ROWS = 2 * _BLOCK_ROWS // 3
TRANSPOSE_BLOCK = 8

# Numba compiles a function again for each literal argument, but not for NumPy's scalars.
OVERWRITE: Any = np.False_
ACCUMULATE: Any = np.True_
STRIDE: Any = np.int64(TILE_STRIDE)
_UNIT_STRIDE: Any = np.int64(1)


class Matrix(NamedTuple):
    data: Pointer
    row_stride: int
    column_stride: int


@jit
def view_row_major(data: Pointer, stride: int) -> Matrix:
    return Matrix(data, stride, _UNIT_STRIDE)


@jit
def view_column_major(data: Pointer, stride: int) -> Matrix:
    return Matrix(data, _UNIT_STRIDE, stride)


@jit
def view_tile(tile: Pointer) -> Matrix:
    return view_row_major(tile, STRIDE)


@intrinsic(prefer_literal=True)
def _multiply_rows(
    typing_context: Any, block_rows: Any, out: Any, left: Any, right: Any, sizes: Any, accumulate: Any
) -> Any:
    """Computes `block_rows` rows of a product, one vector of columns at a time, in registers.

    `sizes` holds the first row and then the arguments of `multiply`. Rows past the last one repeat it.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out_data, out_stride, _ = cgutils.unpack_tuple(builder, values[1])
        left_data, left_stride, inner_stride = cgutils.unpack_tuple(builder, values[2])
        right_data, right_stride, _ = cgutils.unpack_tuple(builder, values[3])
        first_row, row_count, inner_count, column_count = cgutils.unpack_tuple(builder, values[4])
        last_row = builder.sub(row_count, INT64_IR(1))
        rows = [builder.add(first_row, INT64_IR(offset)) for offset in range(block_rows.literal_value)]
        rows = [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]
        out_rows = [builder.gep(out_data, [builder.mul(row, out_stride)]) for row in rows]
        left_rows = [builder.gep(left_data, [builder.mul(row, left_stride)]) for row in rows]
        accumulators = [cgutils.alloca_once(builder, VECTOR_IR) for _ in rows]

        with cgutils.for_range_slice(builder, INT64_IR(0), column_count, INT64_IR(LANE_COUNT)) as (column, _):
            for accumulator in accumulators:
                builder.store(VECTOR_IR(None), accumulator)
            with builder.if_then(values[5]):
                for accumulator, out_row in zip(accumulators, out_rows, strict=True):
                    builder.store(emit_load(builder, out_row, column), accumulator)
            with cgutils.for_range(builder, inner_count) as loop:
                vector = emit_load(builder, right_data, builder.add(builder.mul(loop.index, right_stride), column))
                inner_offset = builder.mul(loop.index, inner_stride)
                for accumulator, left_row in zip(accumulators, left_rows, strict=True):
                    factor = emit_broadcast(builder, builder.load(builder.gep(left_row, [inner_offset])))
                    builder.store(
                        emit_intrinsic(builder, "fmuladd", factor, vector, builder.load(accumulator)), accumulator
                    )
            for accumulator, out_row in zip(accumulators, out_rows, strict=True):
                emit_store(builder, out_row, column, builder.load(accumulator))
        return context.get_dummy_value()

    return types.void(block_rows, out, left, right, sizes, accumulate), emit


@jit
def multiply(
    out: Matrix, left: Matrix, right: Matrix, row_count: int, inner_count: int, column_count: int, accumulate: bool
) -> None:
    """Sets `out` to `left @ right`, or adds that to it if `accumulate`.

    The rows of `out` and `right` must be contiguous, with room for `column_count` rounded up to full vectors.
    """
    row = 0
    while row < row_count:
        remaining = row_count - row
        if remaining <= _LAST_BLOCK_ROWS or _BLOCK_ROWS < remaining <= 2 * _LAST_BLOCK_ROWS:
            _multiply_rows(_LAST_BLOCK_ROWS, out, left, right, (row, row_count, inner_count, column_count), accumulate)
            row += _LAST_BLOCK_ROWS
        else:
            _multiply_rows(_BLOCK_ROWS, out, left, right, (row, row_count, inner_count, column_count), accumulate)
            row += _BLOCK_ROWS


def _transpose_block(out: Pointer, out_stride: int, tile: Pointer) -> None:
    raise NotImplementedError("only in a kernel")


@define_builtin(_transpose_block, types.CPointer, types.Integer, types.CPointer, result=types.void)
def _emit_transpose_block(builder: Any, out: Any, out_stride: Any, tile: Any) -> None:
    """Transposes 8 × 8 floats. Loads move half a vector, so shuffles stay within 128 bits, where they are cheap."""
    half_type = ir.VectorType(ir.FloatType(), 4)

    def shuffle(x: Any, y: Any, *indices: int) -> Any:
        return builder.shuffle_vector(x, y, ir.VectorType(INT32_IR, len(indices))(list(indices)))

    for column in (0, 4):
        halves = [emit_load(builder, tile, INT64_IR(row * TILE_STRIDE + column), half_type) for row in range(8)]
        rows = [shuffle(halves[row], halves[row + 4], *range(8)) for row in range(4)]
        for _ in range(2):
            rows = [
                shuffle(rows[row], rows[row + 2], *(start + index for index in (0, 8, 1, 9, 4, 12, 5, 13)))
                for row in range(2)
                for start in (0, 2)
            ]
        for offset, vector in enumerate(rows):
            emit_store(builder, out, builder.mul(INT64_IR(column + offset), out_stride), vector)


@jit
def transpose_tile(out: Pointer, out_stride: int, tile: Pointer, row_count: int, column_count: int) -> None:
    """Writes the transpose of `tile` to `out`. Both must have room for multiples of `TRANSPOSE_BLOCK` each way."""
    for row in range(0, row_count, TRANSPOSE_BLOCK):
        for column in range(0, column_count, TRANSPOSE_BLOCK):
            _transpose_block(out + (column * out_stride + row), out_stride, tile + (row * TILE_STRIDE + column))


def _copy_half_vector(out: Pointer, source: Pointer) -> None:
    raise NotImplementedError("only in a kernel")


def zero_floats(out: Pointer, count: int) -> None:
    raise NotImplementedError("only in a kernel")


_HALF_COUNT = LANE_COUNT // 2
define_builtin(_copy_half_vector, types.CPointer, types.CPointer, result=types.void)(
    lambda builder, out, source: emit_store(
        builder, out, INT64_IR(0), emit_load(builder, source, INT64_IR(0), ir.VectorType(ir.FloatType(), _HALF_COUNT))
    )
)
define_builtin(zero_floats, types.CPointer, types.Integer, result=types.void)(
    lambda builder, out, count: cgutils.memset(builder, out, builder.mul(count, INT64_IR(4)), 0)
)


@jit
def copy_rows(out: Pointer, out_stride: int, source: Pointer, source_stride: int, row_count: int, length: int) -> None:
    """Copies exactly `length` floats of each row. The last vector of a row overlaps the one before it."""
    if LANE_COUNT <= length <= 2 * LANE_COUNT:  # The typical size of a molecule needs no inner loop.
        for row in range(row_count):
            out_row, source_row = out + row * out_stride, source + row * source_stride
            out_row[0, 0] = source_row[0, 0]
            out_row[0, length - LANE_COUNT] = source_row[0, length - LANE_COUNT]
        return
    for row in range(row_count):
        out_row, source_row = out + row * out_stride, source + row * source_stride
        if length < _HALF_COUNT:
            for index in range(length):
                out_row[index] = source_row[index]
        else:
            for index in range(0, length - _HALF_COUNT, _HALF_COUNT):
                _copy_half_vector(out_row + index, source_row + index)
            _copy_half_vector(out_row + (length - _HALF_COUNT), source_row + (length - _HALF_COUNT))
