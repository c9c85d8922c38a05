"""How far one node comes before or after another in their order."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.models.structure import GraphStructure

_MAX_EXACT_OFFSET = 4


def encode_relative_position(
    structure: GraphStructure, channels: int, dtype: DTypeLike
) -> Float[Array, "channels graphs rows nodes"]:
    """Returns a channel for each offset ±1, 2, 3, 4, 8, 16, ... Others are interpolated, or clipped to the last."""
    offset = structure.compute_offsets().astype(dtype)
    channels_per_direction = channels // 2
    step = jnp.minimum(abs(offset), _MAX_EXACT_OFFSET) + jnp.log2(jnp.maximum(abs(offset) / _MAX_EXACT_OFFSET, 1))
    signed = jnp.sign(offset) * jnp.minimum(step, channels_per_direction)
    centers = jnp.array(
        [center for center in range(-channels_per_direction, channels_per_direction + 1) if center], dtype
    ).reshape(-1, 1, 1, 1)
    return jnp.maximum(1 - abs(signed[None] - centers), 0)
