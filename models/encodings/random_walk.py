"""Relative random-walk probabilities (RRWP)."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.models.structure import GraphStructure


def encode_random_walk(
    structure: GraphStructure, steps: int, dtype: DTypeLike
) -> Float[Array, "steps graphs rows nodes"]:
    """Returns the probability that a walk from i is at j after 1, 2, ... `steps` steps."""
    degree = jnp.maximum(structure.degree, 1).astype(dtype)[:, None]

    def take_step(probabilities: Array, _: None) -> tuple[Array, Array]:
        probabilities = structure.multiply_by_adjacency(probabilities / degree)
        return probabilities, probabilities

    return lax.scan(take_step, structure.identity.astype(dtype), length=steps, unroll=structure.is_launch_bound)[1]
