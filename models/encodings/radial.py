"""A smooth radial basis of the distances between atoms, summed over the periodic images inside a cutoff."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.models.periodic_images import sum_periodic_images
from shardgraph.models.structure import GraphStructure

DEFAULT_CUTOFF = 6.0
SOFTENING_LENGTH = 0.1
"""In Å. Distances enter as sqrt(d² + this²), which is smooth where two atoms coincide."""


def encode_radial(
    structure: GraphStructure, channels: int, dtype: DTypeLike, cutoff: float
) -> Float[Array, "channels graphs rows nodes"]:
    """Returns an envelope, and its products with Gaussians of the distance, each summed over the images of a pair.

    The envelope and its first two derivatives are zero at `cutoff`.
    """
    return sum_periodic_images(
        lambda vectors: expand_distances((vectors**2).sum(0), channels, cutoff), structure, cutoff, dtype
    )


def expand_distances(squared: Float[Array, "graphs rows nodes"], channels: int, cutoff: float) -> Array:
    """Returns the basis of the `squared` distances. Its centers are evenly spaced in log(1 + d)."""
    envelope = (1 - jnp.minimum(squared / cutoff**2, 1) ** 2) ** 3
    scaled = jnp.log1p(jnp.sqrt(squared + SOFTENING_LENGTH**2)) * ((channels - 1) / math.log1p(cutoff))
    centers = jnp.arange(1, channels, dtype=squared.dtype).reshape(-1, 1, 1, 1)
    gaussians = jnp.exp(-0.5 * (scaled[None] - centers) ** 2)
    return jnp.concatenate([envelope[None], envelope[None] * gaussians])
