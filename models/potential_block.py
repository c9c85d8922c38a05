"""The block of `model.architecture=potential`, for smooth and local functions of atomic positions.

Every update of a pair is a product with its own state or its radial basis, and no projection has a bias. So the pair
state goes to zero smoothly at the cutoff and stays zero in the padding, and distant atoms do not affect each other.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.kernels.numerics import (
    get_accumulator_dtype,
    get_matmul_precision,
    rms_norm,
    swiglu,
    upcast_to_float32,
)
from shardgraph.models.block import NodesToPairs
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.encodings.radial import SOFTENING_LENGTH
from shardgraph.models.layers import NODES, PAIRS, Projection, SwiGLU
from shardgraph.models.periodic_images import sum_periodic_images
from shardgraph.models.structure import GraphStructure

_RADIAL_DECAY_RATE = 2.5
_FIRST_DEGREE_HARMONIC_COUNT = 3
# A sum over a few dozen neighbors stays near 1. Dividing by their number would not be smooth.
_NEIGHBOR_SUM_SCALE = 0.25


class Geometry(NamedTuple):
    """Functions of the displacement of each pair, summed over its periodic images. They are zero past the cutoff."""

    radial: Float[Array, "distance_basis graphs rows nodes"]
    harmonics: Float[Array, "graphs rows harmonics nodes"]
    """The real spherical harmonics of degree 1 and 2 of the direction."""


def encode_geometry(config: ModelConfig, structure: GraphStructure, dtype: DTypeLike) -> Geometry:
    """Returns the geometry of this device's rows of `structure`, computed in at least float32 and cast to `dtype`."""
    cutoff, basis_size = config.cutoff, config.distance_basis
    assert cutoff and basis_size

    def encode_image(vectors: Array) -> Array:
        distances = jnp.sqrt(jnp.square(vectors).sum(0) + SOFTENING_LENGTH**2)
        fractions = jnp.minimum(distances / cutoff, 1)
        # It and its first two derivatives are zero at the cutoff.
        envelope = 1 - fractions**5 * (21 - fractions * (35 - 15 * fractions))
        # Polynomials of a decaying variable resolve bond lengths, and vary slowly between distant atoms.
        decay = jnp.exp(-_RADIAL_DECAY_RATE * fractions)
        radial = [3 * decay * values for values in _list_chebyshev_polynomials(2 * decay - 1, basis_size)]
        return jnp.stack([envelope * values for values in (*radial, *_list_harmonics(vectors / distances[None]))])

    channels = sum_periodic_images(encode_image, structure, cutoff, get_accumulator_dtype(dtype)).astype(dtype)
    return Geometry(channels[:basis_size], jnp.moveaxis(channels[basis_size:], 0, 2))


def _list_chebyshev_polynomials(x: Array, count: int) -> list[Array]:
    polynomials = [jnp.ones_like(x), x]
    while len(polynomials) < count:
        polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
    return polynomials[:count]


def _list_harmonics(directions: Array) -> list[Array]:
    """Returns harmonics whose dot product within a degree is the Legendre polynomial of the angle's cosine."""
    x, y, z = directions
    second_degree = [3**0.5 * values for values in (x * y, y * z, x * z, (x * x - y * y) / 2)]
    return [x, y, z, *second_degree, z * z - (x * x + y * y) / 2]


def remove_distance_encoding(config: ModelConfig) -> ModelConfig:
    """Returns the config of the embedding. The blocks of a potential read the distances from `Geometry` instead."""
    return replace(config, distance_basis=None) if config.is_potential else config


def _limit_norm(z: Array) -> Array:
    """Returns the pairs `z` with a root mean square below 1. Unlike RMSNorm, it keeps a small pair small."""
    upcast = upcast_to_float32(z)
    return (upcast * lax.rsqrt(1 + jnp.mean(upcast * upcast, 0, keepdims=True))).astype(z.dtype)


def _flatten_pairs(z: Pairs) -> Float[Array, "pair_width pairs"]:
    """A CPU's loops vectorize only along the last axis, and one row of a molecule is too short for that."""
    return lax.collapse(z, 1)


class _TriangleUpdate(nnx.Module):
    """The 2-FWL update, with a linear gate."""

    def __init__(self, width: int, scale: float) -> None:
        self.left, self.right, self.gate = (Projection(width, width, PAIRS) for _ in range(3))
        self.output = Projection(width, width, PAIRS, scale)

    def __call__(self, z: Pairs, context: BlockContext) -> Pairs:
        limited = _limit_norm(_flatten_pairs(z))
        left, right = (projection(limited).reshape(z.shape) for projection in (self.left, self.right))
        product = _flatten_pairs(context.structure.multiply_pairs(left, right))
        return self.output(_NEIGHBOR_SUM_SCALE * self.gate(limited) * product).reshape(z.shape)


class _AngleUpdate(nnx.Module):
    """Sums a node's pairs (i, k) with weights that are Legendre polynomials of the angle j-i-k.

    The sum over k is taken once for each harmonic, so the cost is quadratic and the rows do not interact.
    """

    def __init__(self, config: ModelConfig, scale: float) -> None:
        width = config.pair_width
        self.value, self.gate = (Projection(width, width, PAIRS) for _ in range(2))
        self.output = Projection(width, width, PAIRS, scale)
        self.left, self.right = (Projection(width, width, NODES) for _ in range(2))
        self.node_output = Projection(2 * width, config.node_width, NODES, scale)

    def __call__(self, z: Pairs, geometry: Geometry) -> tuple[Nodes, Pairs]:
        """Returns the updates of the nodes and of the pairs."""
        precision = get_matmul_precision(z.dtype)
        limited = _limit_norm(_flatten_pairs(z))
        values = self.value(limited).reshape(z.shape)
        moments = _NEIGHBOR_SUM_SCALE * jnp.einsum("cgij,gihj->gihc", values, geometry.harmonics, precision=precision)
        sums = _flatten_pairs(jnp.einsum("gihc,gihj->cgij", moments, geometry.harmonics, precision=precision))
        by_degree = jnp.split(self.left(moments) * self.right(moments), [_FIRST_DEGREE_HARMONIC_COUNT], axis=2)
        invariants = jnp.concatenate([products.sum(2) for products in by_degree], axis=-1)
        return self.node_output(invariants), self.output(self.gate(limited) * sums).reshape(z.shape)


class _PairFeedForward(nnx.Module):
    """SwiGLU without an expansion, after `_limit_norm`."""

    def __init__(self, width: int, scale: float) -> None:
        self.gate, self.value = (Projection(width, width, PAIRS) for _ in range(2))
        self.output = Projection(width, width, PAIRS, scale)

    def __call__(self, z: Pairs) -> Pairs:
        limited = _limit_norm(_flatten_pairs(z))
        return self.output(swiglu(self.gate(limited), self.value(limited))).reshape(z.shape)


class PotentialBlock(nnx.Module):
    """Updates the pairs from their distances, triangles and angles, and then each node from the sum of its pairs."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.distance_basis
        width, scale = config.pair_width, (2 * config.layers) ** -0.5
        self.radial_filter = Projection(config.distance_basis, width, PAIRS)
        self.nodes_to_pairs = nnx.data(NodesToPairs(config, 0.5**0.5) if config.nodes_to_pairs else None)
        self.pair_product = nnx.data(_TriangleUpdate(width, scale) if config.has_pair_update else None)
        self.angles = _AngleUpdate(config, scale)
        self.pair_feed_forward = nnx.data(_PairFeedForward(width, scale) if config.pair_feed_forward else None)
        self.pair_sums = Projection(width, config.node_width, NODES)
        self.node_feed_forward = nnx.data(SwiGLU(config.node_width, NODES, scale) if config.node_feed_forward else None)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext, geometry: Geometry) -> tuple[Nodes, Pairs]:
        """Returns the next node and pair states. The padding of `z` must be zero."""
        filters = self.radial_filter(geometry.radial)
        if self.nodes_to_pairs is not None:
            row_term, column_term = self.nodes_to_pairs(rms_norm(x, NODES), context)
            filters *= row_term + column_term
        z += filters
        if self.pair_product is not None:
            z += context.dropout(self.pair_product(z, context))
        angle_terms, pair_update = self.angles(z, geometry)
        z += pair_update
        if self.pair_feed_forward is not None:
            z += self.pair_feed_forward(z)
        sums = _NEIGHBOR_SUM_SCALE * jnp.moveaxis(z.sum(-1), 0, -1)
        x += context.dropout(angle_terms + self.pair_sums(sums))
        if self.node_feed_forward is not None:
            x += context.dropout(self.node_feed_forward(x))
        return x, z
