"""The arithmetic of the CPU pair kernels, on tiles of [channels, pairs] that stay in a core's cache.

`pair_count` need not be a multiple of the vector length. Lanes past it hold arbitrary values that reach no output.
"""

from typing import NamedTuple

from shardgraph.kernels.constants import NORM_EPSILON
from shardgraph.kernels.cpu.abi import LANE_COUNT, TILE_STRIDE
from shardgraph.kernels.cpu.matrices import (
    ACCUMULATE,
    multiply,
    transpose_tile,
    view_column_major,
    view_row_major,
    view_tile,
)
from shardgraph.kernels.cpu.simd import Pointer, broadcast, jit, sigmoid, sqrt


class TileShape(NamedTuple):
    channels: int
    padded_channels: int
    """Rounded up to the vector length: the row length of a transposed tile and of a parameter's gradient."""
    pair_count: int


@jit
def project(
    out: Pointer, kernel: Pointer, x: Pointer, inputs: int, outputs: int, pair_count: int, accumulate: bool
) -> None:
    """Computes `kernel.T @ x` for a `kernel` of [inputs, outputs]."""
    multiply(view_tile(out), view_column_major(kernel, outputs), view_tile(x), outputs, inputs, pair_count, accumulate)


@jit
def project_back(
    out: Pointer, kernel: Pointer, cotangent: Pointer, inputs: int, outputs: int, pair_count: int, accumulate: bool
) -> None:
    """Computes `kernel @ cotangent` for a `kernel` of [inputs, outputs]."""
    multiply(
        view_tile(out), view_row_major(kernel, outputs), view_tile(cotangent), inputs, outputs, pair_count, accumulate
    )


@jit
def accumulate_gradient(
    gradient: Pointer, x: Pointer, row_count: int, y: Pointer, transposed: Pointer, shape: TileShape
) -> None:
    """Adds `x @ y.T` to `gradient`, which is [row_count, padded channels]. `transposed` is scratch for `y.T`."""
    stride = shape.padded_channels
    transpose_tile(transposed, stride, y, shape.channels, shape.pair_count)
    out, right = view_row_major(gradient, stride), view_row_major(transposed, stride)
    multiply(out, view_tile(x), right, row_count, shape.pair_count, shape.channels, ACCUMULATE)


@jit
def apply_rms_norm(out: Pointer, z: Pointer, shape: TileShape) -> None:
    """Normalizes `z` into `out`, and stores each pair's scale in one more row of `out`."""
    for pair in range(0, shape.pair_count, LANE_COUNT):
        square_sum = broadcast(0.0)
        for channel in range(shape.channels):
            square_sum += z[channel, pair] * z[channel, pair]
        out[shape.channels, pair] = 1.0 / sqrt(square_sum * (1 / shape.channels) + NORM_EPSILON)
    # In a loop of its own, this does not wait for each square root in turn.
    for pair in range(0, shape.pair_count, LANE_COUNT):
        scale = out[shape.channels, pair]
        for channel in range(shape.channels):
            out[channel, pair] = z[channel, pair] * scale


@jit
def add_rms_norm_gradient(dz: Pointer, normalized: Pointer, cotangent: Pointer, shape: TileShape) -> None:
    """Adds the gradient of the norm's input to `dz`, given the output of `apply_rms_norm` and its `cotangent`."""
    for pair in range(0, shape.pair_count, LANE_COUNT):
        radial = broadcast(0.0)
        for channel in range(shape.channels):
            radial += cotangent[channel, pair] * normalized[channel, pair]
        radial *= 1 / shape.channels
        scale = normalized[shape.channels, pair]
        for channel in range(shape.channels):
            dz[channel, pair] += (cotangent[channel, pair] - normalized[channel, pair] * radial) * scale


@jit
def apply_gate(out: Pointer, logits: Pointer, values: Pointer, row_count: int, pair_count: int) -> None:
    """Sets `out` to `sigmoid(logits) * values`, and replaces `logits` with their sigmoid."""
    for row in range(row_count):
        for pair in range(0, pair_count, LANE_COUNT):
            gate = sigmoid(logits[row, pair])
            logits[row, pair] = gate
            out[row, pair] = gate * values[row, pair]


@jit
def differentiate_gate(gates: Pointer, outputs: Pointer, cotangent: Pointer, row_count: int, pair_count: int) -> None:
    """Replaces the `gates` and `outputs` of `apply_gate` with the gradients of its logits and its values."""
    for row in range(row_count):
        for pair in range(0, pair_count, LANE_COUNT):
            gate, doutput = gates[row, pair], cotangent[row, pair]
            gates[row, pair] = doutput * outputs[row, pair] * (1.0 - gate)
            outputs[row, pair] = doutput * gate


@jit
def apply_swiglu(hidden: Pointer, logits: Pointer, values: Pointer, row_count: int, pair_count: int) -> None:
    """Sets `hidden` to `silu(logits) * values`, and replaces both inputs with its derivatives by them."""
    for row in range(row_count):
        for pair in range(0, pair_count, LANE_COUNT):
            logit, value = logits[row, pair], values[row, pair]
            gate = sigmoid(logit)
            silu = gate * logit
            hidden[row, pair] = silu * value
            logits[row, pair] = value * (gate + silu * (1.0 - gate))
            values[row, pair] = silu


@jit
def multiply_tiles(out: Pointer, x: Pointer, y: Pointer, row_count: int, pair_count: int) -> None:
    for row in range(row_count):
        for pair in range(0, pair_count, LANE_COUNT):
            out[row, pair] = x[row, pair] * y[row, pair]


@jit
def add_tile(out: Pointer, x: Pointer, row_count: int, pair_count: int) -> None:
    for row in range(row_count):
        for pair in range(0, pair_count, LANE_COUNT):
            out[row, pair] += x[row, pair]


@jit
def skip_rows(tile: Pointer, row_count: int) -> Pointer:
    return tile + row_count * TILE_STRIDE
