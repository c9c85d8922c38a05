"""Heat kernels of the normalized graph Laplacian, as a pair encoding."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from shardgraph.models import GraphStructure


class LaplacianEncoding:
    """Encodes exp(-t L) = Σ_k exp(-t λ_k) u_k u_kᵀ for each diffusion time t, with L = I - D^(-1/2) A D^(-1/2).

    Unlike the eigenvectors u_k, this depends on no choice of sign or basis. It is computed as a power series of the
    normalized adjacency matrix, so its rows can be sharded.
    """

    def __init__(self, times: Sequence[float] = (0.5, 1, 2, 4)) -> None:
        if not times or min(times) <= 0:
            raise ValueError(f"times must be a list of positive numbers; got {times}.")
        self.times = tuple(times)
        self.channel_count = len(times)

    def __call__(self, structure: GraphStructure, dtype: DTypeLike) -> Array:
        # The coefficients are Poisson probabilities with the mean t. Those after `term_count` sum to under 1e-6.
        term_count = math.ceil(max(self.times) + 6 * math.sqrt(max(self.times))) + 4
        coefficients = jax.scipy.stats.poisson.pmf(jnp.arange(term_count)[:, None], jnp.array([self.times], dtype))
        scale = jax.lax.rsqrt(jnp.maximum(structure.degree, 1).astype(dtype))[:, None]

        def add_term(state: tuple[Array, Array], coefficient: Array) -> tuple[tuple[Array, Array], None]:
            kernels, power = state
            kernels += coefficient[:, None, None, None] * power[None]
            return (kernels, structure.multiply_by_adjacency(power * scale) * scale), None

        identity = structure.identity.astype(dtype)
        kernels = jnp.zeros((self.channel_count, *identity.shape), dtype)
        return jax.lax.scan(add_term, (kernels, identity), coefficients)[0][0]
