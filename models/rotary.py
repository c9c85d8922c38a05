"""Rotary embeddings: queries and keys are rotated by their nodes' positions, so that logits depend only on offsets."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from shardgraph.kernels.numerics import upcast_to_float32

_ROPE_BASE = 10_000


def apply_rope(
    x: Float[Array, "graphs heads rows size"], sequence_positions: Float[Array, "graphs rows"], channels: int
) -> Float[Array, "graphs heads rows size"]:
    """Rotates the first `channels` of each head, pairing channel i with channel i + channels / 2."""
    first, second, rest = jnp.split(upcast_to_float32(x), [channels // 2, channels], axis=-1)
    frequencies = _ROPE_BASE ** -(np.arange(0, channels, 2) / channels)
    positions = sequence_positions[:, None, :, None].astype(first.dtype)
    angles = positions * frequencies.astype(first.dtype)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], axis=-1).astype(x.dtype)
