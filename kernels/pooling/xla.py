"""Pooling in plain JAX. No step holds more than a few copies of the input."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from shardgraph.kernels.numerics import get_accumulator_dtype


def pool_packed(
    x: Float[Array, "row_count width"], offsets: Integer[Array, " bounds"], mode: str
) -> Float[Array, "bounds-1 width"]:
    row_count, segments = len(x), len(offsets) - 1
    offsets = jnp.clip(offsets.astype(jnp.int32), 0, row_count)
    if mode in ("first", "last"):
        pooled = x.at[offsets[:-1] if mode == "first" else offsets[1:] - 1].get(mode="clip")
    else:
        # A row's segment is the number of offsets at or before it, less one. Padding gets -1 or
        # `segments`, and the reduction drops it.
        segment_of_row = jnp.zeros(row_count, jnp.int32).at[offsets].add(1, mode="drop").cumsum() - 1
        reduce = jax.ops.segment_max if mode == "max" else jax.ops.segment_sum
        upcast = x.astype(get_accumulator_dtype(x.dtype))
        pooled = reduce(upcast, segment_of_row, segments, indices_are_sorted=True, mode="drop")
    return _finalize_segments(pooled, jnp.diff(offsets), mode).astype(x.dtype)


def pool_padded(
    x: Float[Array, "segments length width"], mask: Bool[Array, "segments length"], mode: str
) -> Float[Array, "segments width"]:
    if mode in ("first", "last"):
        position = mask.argmax(axis=1) if mode == "first" else x.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
        pooled = jnp.take_along_axis(x, position[:, None, None], axis=1)[:, 0]
    else:
        reduce, neutral = (jnp.max, -jnp.inf) if mode == "max" else (jnp.sum, 0.0)
        upcast = x.astype(get_accumulator_dtype(x.dtype))
        pooled = reduce(jnp.where(mask[:, :, None], upcast, neutral), axis=1)
    return _finalize_segments(pooled, mask.sum(axis=1), mode).astype(x.dtype)


def _finalize_segments(
    pooled: Float[Array, "segments width"], counts: Integer[Array, " segments"], mode: str
) -> Float[Array, "segments width"]:
    """Turns sums into means where asked, and gives empty segments zeros."""
    if mode == "mean":
        pooled = pooled / jnp.maximum(counts, 1)[:, None].astype(pooled.dtype)
    return jnp.where(counts[:, None] > 0, pooled, 0)
