"""The prologue, the epilogue and their backward passes on one tile of 64 pairs.

Values in registers are float32 [pairs, channels]. What lives longer than one stage is rounded to a tile in shared
memory, which bounds the registers at any width. The backward passes recompute the forward ones.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardgraph.kernels.constants import NORM_EPSILON
from shardgraph.kernels.mosaic_gpu import (
    DTYPE,
    WGMMA_LAYOUT,
    Ref,
    broadcast_per_column,
    broadcast_per_row,
    create_full,
    load_per_column,
    load_per_row,
    multiply,
    multiply_all,
)
from shardgraph.kernels.numerics import compute_sigmoid
from shardgraph.kernels.pairwise.gpu_parameters import Index, ParameterSlice
from shardgraph.kernels.pairwise.gpu_pipeline import Tile

_GATE_PATH, _PRODUCT_PATH = range(2)
OPERAND_NAMES = ("left", "right")


def run_prologue(tile: Tile) -> None:
    row_term = load_per_column(tile.rows["row_term"]).astype(jnp.float32)
    z = _load_tile(tile.pairs["z"]) + tile.columns["column_term"].astype(jnp.float32)
    z = jnp.where(tile.is_valid, z + broadcast_per_column(row_term, z), 0)
    _store_tile(tile.pairs["z_out"], z)
    x, _ = _apply_rms_norm(tile, z)

    def run_slice(operand: Ref, _: None, start: Index, value: ParameterSlice, gate: ParameterSlice) -> None:
        logits, values = multiply_all((x, gate.values), (x, value.values))
        _store_tile(_slice_channels(operand, start, value), compute_sigmoid(logits) * values)

    for name in OPERAND_NAMES:
        tile.parameters[name].fold_slices(partial(run_slice, tile.pairs[name]))


def run_prologue_backward(tile: Tile) -> None:
    (x,) = tile.buffers
    scale = _stage_rms_norm(tile, tile.pairs["z"], x)

    def run_slice(doperand: Ref, dx: Array, start: Index, value: ParameterSlice, gate: ParameterSlice) -> Array:
        logits, values = _project_tile(x, gate, value)
        dgate, dvalue = _differentiate_gate(logits, values, _load_tile(_slice_channels(doperand, start, value)))
        return _backpropagate(value, dvalue, x, _backpropagate(gate, dgate, x, dx))

    dx = _create_zeros(x)
    for name in OPERAND_NAMES:
        dx = tile.parameters[name].fold_slices(partial(run_slice, tile.pairs[f"d{name}"]), dx)
    dz = jnp.where(tile.is_valid, _load_tile(tile.pairs["dz_out"]) + _differentiate_rms_norm(tile, x, scale, dx), 0)
    _store_tile(tile.pairs["dz"], dz)
    _store_sum_of_pairs(tile.row_sums[0], dz)
    tile.column_sum[...] += dz


def run_epilogue(tile: Tile) -> None:
    state = _apply_update(tile, tile.pairs["z_out"])
    z = _apply_feed_forward(tile, state)
    _store_tile(tile.pairs["z_out"], z)
    if "readout" not in tile.parameters:
        return
    y, _ = _apply_rms_norm(tile, z)
    tile.parameters["readout"].fold_slices(
        lambda _, start, bias: _store_tile(tile.pairs["bias"], multiply(y, bias.values))
    )
    for mask, row_sum in zip(tile.masks, tile.row_sums, strict=True):
        _store_sum_of_pairs(row_sum, y.astype(jnp.float32) * _load_mask(mask, y))


def run_epilogue_backward(tile: Tile) -> None:
    """The output tile `dz` holds the running cotangent, and `dproduct` first holds the recomputed pairs."""
    state = _apply_update(tile, tile.pairs.get("dproduct"))
    if "readout" in tile.parameters:
        dz = _differentiate_readout(tile, _apply_feed_forward(tile, state)) + _load_tile(tile.pairs["dz_out"])
    else:
        dz = _load_tile(tile.pairs["dz_out"])
    _store_tile(tile.pairs["dz"], jnp.where(tile.is_valid, dz, 0))
    if "feed_forward" in tile.parameters:
        _differentiate_feed_forward(tile, state)
    if "update" in tile.parameters:
        _differentiate_update(tile)


def _apply_update(tile: Tile, destination: Ref) -> Ref:
    """Returns the tile that holds the pairs after the gated update: `destination`, or the input if there is none."""
    if "update" not in tile.parameters:
        return tile.pairs["z"]
    x, _ = _apply_rms_norm(tile, _load_tile(tile.pairs["z"]))
    y, _ = _apply_rms_norm(tile, _load_tile(tile.pairs["product"]))

    def run_slice(_: None, start: Index, gate: ParameterSlice, output: ParameterSlice) -> None:
        logits, values = multiply_all((x, gate.values), (y, output.values))
        increment = _apply_dropout(tile, compute_sigmoid(logits) * values, start)
        z = _load_tile(_slice_channels(tile.pairs["z"], start, gate))
        _store_tile(_slice_channels(destination, start, gate), z + increment)

    tile.parameters["update"].fold_slices(run_slice)
    return destination


def _differentiate_update(tile: Tile) -> None:
    x, y = tile.buffers
    x_scale = _stage_rms_norm(tile, tile.pairs["z"], x)
    y_scale = _stage_rms_norm(tile, tile.pairs["product"], y)

    def run_slice(
        paths: tuple[int, ...], gradients: list[Array], start: Index, *parameters: ParameterSlice
    ) -> list[Array]:
        gate, output = parameters
        logits, values = multiply_all((_load_operand(x), gate.values), (_load_operand(y), output.values))
        cotangent = _apply_dropout(tile, _load_tile(_slice_channels(tile.pairs["dz"], start, gate)), start)
        cotangents = _differentiate_gate(logits, values, cotangent)
        return [
            _backpropagate(parameters[path], cotangents[path], tile.buffers[path], gradient)
            for path, gradient in zip(paths, gradients, strict=True)
        ]

    # At the largest width the registers hold only one of the two gradients, so each has its own pass.
    for paths in [(_PRODUCT_PATH, _GATE_PATH)] if x.shape[0] <= 64 else [(_PRODUCT_PATH,), (_GATE_PATH,)]:
        gradients = tile.parameters["update"].fold_slices(partial(run_slice, paths), [_create_zeros(x) for _ in paths])
        if _PRODUCT_PATH in paths:
            _store_tile(tile.pairs["dproduct"], _differentiate_rms_norm(tile, y, y_scale, gradients[0]))
    _store_tile(
        tile.pairs["dz"], _differentiate_rms_norm(tile, x, x_scale, gradients[-1]) + _load_tile(tile.pairs["dz"])
    )


def _apply_feed_forward(tile: Tile, state: Ref) -> Array:
    """Returns the epilogue's output pairs. The padding is zeroed first, and the SwiGLU adds nothing to zeros."""
    z = jnp.where(tile.is_valid, _load_tile(state), 0)
    if "feed_forward" not in tile.parameters:
        return z
    x, _ = _apply_rms_norm(tile, z)

    def run_slice(z: Array, start: Index, gate: ParameterSlice, value: ParameterSlice, output: ParameterSlice) -> Array:
        logits, values = multiply_all((x, gate.values), (x, value.values))
        hidden = compute_sigmoid(logits) * logits * values
        return multiply(hidden.astype(DTYPE), output.values.T, z)

    return tile.parameters["feed_forward"].fold_slices(run_slice, z)


def _differentiate_feed_forward(tile: Tile, state: Ref) -> None:
    x, dz = tile.buffers[0], tile.pairs["dz"]
    scale = _stage_rms_norm(tile, state, x)

    def run_slice(
        dx: Array, start: Index, gate: ParameterSlice, value: ParameterSlice, output: ParameterSlice
    ) -> Array:
        (dhidden,) = _project_tile(dz, output)
        logits, values = _project_tile(x, gate, value)
        probabilities = compute_sigmoid(logits)
        silu = probabilities * logits
        dlogits = dhidden * values * (probabilities + silu * (1 - probabilities))
        # Rounded before the next product starts, so that they take half the registers during it.
        rounded = [x.astype(DTYPE) for x in (silu * values, dlogits, dhidden * silu)]
        hidden, dlogits, dvalues = lax.optimization_barrier(rounded)
        output.accumulate_gradient(hidden, dz)
        return _backpropagate(value, dvalues, x, _backpropagate(gate, dlogits, x, dx))

    dx = tile.parameters["feed_forward"].fold_slices(run_slice, _create_zeros(x))
    _store_tile(dz, _differentiate_rms_norm(tile, x, scale, dx) + _load_tile(dz))


def _differentiate_readout(tile: Tile, z: Array) -> Array:
    """Returns the gradient of the pairs `z` through the bias and the masked sums."""
    y = tile.buffers[0]
    normalized, scale = _apply_rms_norm(tile, z)
    _store_tile(y, normalized)
    dy = _create_zeros(y)
    for index, mask in enumerate(tile.masks):
        dsum = load_per_column(tile.rows[f"dsum_{index}"]).astype(jnp.float32)
        dy += _load_mask(mask, dy) * broadcast_per_column(dsum, dy)
    dbias = _load_operand(tile.pairs["dbias"])
    dy = tile.parameters["readout"].fold_slices(lambda dy, start, bias: _backpropagate(bias, dbias, y, dy), dy)
    return _differentiate_rms_norm(tile, y, scale, dy)


def _backpropagate(parameter: ParameterSlice, cotangent: Array, x: Ref, dx: Array) -> Array:
    """Accumulates the gradient of `parameter`, which projected the tile `x`, and returns `dx` plus that of `x`."""
    parameter.accumulate_gradient(cotangent, x)
    return multiply(cotangent, parameter.values.T, dx)


def _differentiate_gate(logits: Array, values: Array, cotangent: Array) -> tuple[Array, Array]:
    """Returns the gradients of both inputs of `sigmoid(logits) * values`."""
    probabilities = compute_sigmoid(logits)
    dvalues = cotangent * probabilities
    return (dvalues * (1 - probabilities) * values).astype(DTYPE), dvalues.astype(DTYPE)


def _project_tile(tile: Ref, *parameters: ParameterSlice) -> list[Array]:
    x = _load_operand(tile)
    return multiply_all(*((x, parameter.values) for parameter in parameters))


def _apply_rms_norm(tile: Tile, z: Array) -> tuple[Array, Array]:
    """Returns the normalized pairs, rounded, and the scale of each."""
    scale = lax.rsqrt((z * z).sum(1) * (1 / tile.channel_count) + NORM_EPSILON)
    return (z * broadcast_per_row(scale, z)).astype(DTYPE), scale


def _stage_rms_norm(tile: Tile, source: Ref, destination: Ref) -> Array:
    """Normalizes `source` into `destination`, and returns the scale of each pair."""
    normalized, scale = _apply_rms_norm(tile, _load_tile(source))
    _store_tile(destination, normalized)
    return scale


def _differentiate_rms_norm(tile: Tile, normalized: Ref, scale: Array, cotangent: Array) -> Array:
    x = _load_tile(normalized)
    radial = (cotangent * x).sum(1) * (1 / tile.channel_count)
    return (cotangent - x * broadcast_per_row(radial, x)) * broadcast_per_row(scale, x)


def _apply_dropout(tile: Tile, x: Array, start: Index) -> Array:
    if "dropout_scale" not in tile.rows:
        return x
    scale = load_per_column(tile.rows["dropout_scale"].at[pl.ds(start, x.shape[1])])
    return x * broadcast_per_column(scale.astype(jnp.float32), x)


def _slice_channels(tile: Ref, start: Index, parameter: ParameterSlice) -> Ref:
    """Returns the channels of `tile` that `parameter` outputs."""
    return tile.at[pl.ds(start, parameter.values.shape[1])]


def _load_operand(tile: Ref) -> Array:
    return plgpu.layout_cast(tile.T[...], WGMMA_LAYOUT)


def _load_tile(tile: Ref) -> Array:
    return _load_operand(tile).astype(jnp.float32)


def _store_tile(tile: Ref, values: Array) -> None:
    tile.T[...] = values.astype(DTYPE)


def _load_mask(mask: Ref, pairs: Array) -> Array:
    return broadcast_per_row(load_per_row(mask).astype(jnp.float32), pairs)


def _create_zeros(tile: Ref) -> Array:
    return create_full(tile.shape[::-1], 0)


def _store_sum_of_pairs(destination: Ref, x: Array) -> None:
    """A store to global memory must fill a cache line, so a narrow sum is repeated."""
    sums = plgpu.layout_cast(x.sum(0), WGMMA_LAYOUT.reduce(0))
    destination[...] = jnp.concatenate([sums] * (destination.shape[0] // x.shape[1]))
