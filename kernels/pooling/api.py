"""One vector for each segment of rows: the nodes of a graph, or the tokens of a sequence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from shardgraph.kernels.numerics import as_mask
from shardgraph.kernels.pooling import xla

POOL_MODES = ("mean", "sum", "max", "first", "last")


def segment_pool(
    x: Float[ArrayLike, "*rows width"],
    offsets: Integer[ArrayLike, " bounds"] | Sequence[int] | None = None,
    mode: str = "mean",
    *,
    mask: Shaped[ArrayLike, "*rows"] | None = None,
) -> Float[Array, "segments width"]:
    """Pools each segment's rows. An empty segment gives zeros, and padding may hold anything, even NaN.

    Args:
        x: Packed, `[row_count, width]`, or padded, `[segments, length, width]`.
        offsets: For packed input, `[segments + 1]` and never decreasing: segment `s` is
            `x[offsets[s]:offsets[s + 1]]`, and the other rows are padding. May be traced.
        mode: "mean", "sum", "max", "first" or "last". Rows that tie for a maximum share its gradient.
        mask: For padded input, `[segments, length]`, True for a valid row. Without it every row is valid.

    Raises:
        ValueError: The mode is unknown, or the arguments do not fit together.
    """
    x = jnp.asarray(x)
    if mode not in POOL_MODES:
        raise ValueError(f"unknown pooling mode {mode!r}; choose from {', '.join(POOL_MODES)}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x must be floating-point; got {x.dtype}")

    if x.ndim == 2 and offsets is not None and mask is None:
        offsets = _as_offsets(offsets, row_count=len(x))
        if x.size == 0:
            return jnp.zeros((len(offsets) - 1, x.shape[1]), x.dtype)
        with jax.named_scope("segment_pool"):
            return xla.pool_packed(x, offsets, mode)

    if x.ndim == 3 and offsets is None:
        mask = jnp.ones(x.shape[:2], bool) if mask is None else as_mask(mask, "mask")
        if mask.shape != x.shape[:2]:
            raise ValueError(f"mask must have the shape [segments, length] = {x.shape[:2]}; got {mask.shape}")
        if x.size == 0:
            return jnp.zeros((len(x), x.shape[2]), x.dtype)
        with jax.named_scope("segment_pool"):
            return xla.pool_padded(x, mask, mode)

    raise ValueError(
        "pass either x [row_count, width] with offsets, or x [segments, length, width] with a mask; "
        f"x has the shape {x.shape}"
    )


def _as_offsets(offsets: ArrayLike | Sequence[int], row_count: int) -> Array:
    # Known values are checked on the host, before JAX can truncate them to 32 bits.
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(offsets))
    array = jnp.asarray(offsets) if is_traced else np.asarray(offsets)
    if array.ndim != 1 or array.size == 0 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"offsets must be [segments + 1] integers; got {array.dtype} of shape {array.shape}")
    if not is_traced and (array[0] < 0 or array[-1] > row_count or (array[1:] < array[:-1]).any()):
        raise ValueError(f"offsets must never decrease, and must lie between 0 and the {row_count} rows of x")
    return jnp.asarray(array)
