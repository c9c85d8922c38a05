"""Runs a function of the pairs a few rows at a time, so that XLA stores its large intermediates only for those."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.kernels.numerics import upcast_to_float32
from shardgraph.models.config import ModelConfig

_ROW_AXIS = -2


class _Chunking(NamedTuple):
    """Sizes are in elements of the pair state."""

    max_unchunked: int
    chunk: int
    row_multiple: int


# A CPU's chunk and its intermediates should stay in the core's cache. An accelerator needs more to be busy.
_CPU_CHUNKING = _Chunking(2**18, 2**15, 1)
_ACCELERATOR_CHUNKING = _Chunking(2**25, 2**25, 8)

RowFunction = Callable[[Any, Any], Any]
"""`f(shared, per_row)`. Every array of `per_row` and of the result has rows second to last, and rows do not mix."""
MapRows = Callable[[RowFunction, Any, Any], Any]
"""Applies a row function, to all the rows at once or in chunks."""


def choose_chunk_rows(config: ModelConfig, platform: str, graphs: int, rows: int, nodes: int) -> int:
    """Returns how many of a device's `rows` XLA processes at once."""
    max_unchunked, chunk, multiple = _CPU_CHUNKING if platform == "cpu" else _ACCELERATOR_CHUNKING
    pair_count = graphs * rows * nodes
    if config.remat == "none" or pair_count <= (config.chunk_pairs or max_unchunked // config.pair_width):
        return rows
    chunk_count = ceil_div(pair_count, config.chunk_pairs or chunk // config.pair_width or 1)
    return min(rows, round_up(ceil_div(rows, chunk_count), multiple))


def apply_to_all_rows(function: RowFunction, shared: Any, per_row: Any) -> Any:
    """Returns `function(shared, per_row)`, without chunks."""
    return function(shared, per_row)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def map_row_chunks(function: RowFunction, chunk_rows: int, shared: Any, per_row: Any) -> Any:
    """Returns `function(shared, per_row)`, `chunk_rows` rows at a time. The backward pass recomputes each chunk."""

    def run_chunk(results: Any, start: Array) -> tuple[Any, None]:
        return _update_rows(results, function(shared, _slice_rows(per_row, start, chunk_rows)), start), None

    rows = jax.tree.leaves(per_row)[0].shape[_ROW_AXIS]
    chunk = jax.eval_shape(lambda: function(shared, _slice_rows(per_row, 0, chunk_rows)))
    empty = jax.tree.map(lambda x: lax.empty((*x.shape[:_ROW_AXIS], rows, x.shape[-1]), x.dtype), chunk)
    return lax.scan(run_chunk, empty, jnp.minimum(jnp.arange(0, rows, chunk_rows), rows - chunk_rows))[0]


def _run_forward(function: RowFunction, chunk_rows: int, shared: Any, per_row: Any) -> tuple[Any, tuple[Any, Any]]:
    return map_row_chunks(function, chunk_rows, shared, per_row), (shared, per_row)


def _run_backward(function: RowFunction, chunk_rows: int, inputs: tuple[Any, Any], cotangents: Any) -> tuple[Any, Any]:
    shared, per_row = inputs
    rows = jax.tree.leaves(per_row)[0].shape[_ROW_AXIS]

    def differentiate_chunk(gradients: tuple[Any, Any], first: Array) -> tuple[tuple[Any, Any], None]:
        start = jnp.minimum(first, rows - chunk_rows)
        chunk = _slice_rows(cotangents, start, chunk_rows)
        if rows % chunk_rows:
            # The last chunk overlaps the one before. It goes first, counts only its new rows, and is overwritten.
            is_new_row = (start + jnp.arange(chunk_rows) >= first)[:, None]
            chunk = jax.tree.map(lambda x: jnp.where(jnp.broadcast_to(is_new_row, x.shape), x, 0), chunk)
        dshared, dper_row = _select_floats(jax.vjp(function, shared, _slice_rows(per_row, start, chunk_rows))[1](chunk))
        return (
            jax.tree.map(jnp.add, gradients[0], dshared),
            _update_rows(gradients[1], dper_row, start),
        ), None

    zeros = jax.tree.map(lambda x: upcast_to_float32(jnp.zeros_like(x)), _select_floats(shared))
    empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), _select_floats(per_row))
    (dshared, dper_row), _ = lax.scan(
        differentiate_chunk, (zeros, empty), jnp.arange(0, rows, chunk_rows), reverse=True
    )
    return jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), dshared, _select_floats(shared)), dper_row


map_row_chunks.defvjp(_run_forward, _run_backward)


def _select_floats(tree: Any) -> Any:
    """Masks have no gradient."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)


def _slice_rows(tree: Any, start: Array | int, chunk_rows: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, chunk_rows, x.ndim + _ROW_AXIS), tree)


def _update_rows(tree: Any, chunk: Any, start: Array) -> Any:
    return jax.tree.map(
        lambda x, update: lax.dynamic_update_slice_in_dim(x, update, start, x.ndim + _ROW_AXIS), tree, chunk
    )
