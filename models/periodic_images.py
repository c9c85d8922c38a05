"""Sums a function of the displacement between two atoms over the periodic images inside a cutoff.

The number of images depends on the cells of a batch, so the loop over them has a dynamic length, and one executable
serves all cells. Its derivatives are such loops too, which makes the memory independent of the number of images.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from shardgraph.models.structure import GraphStructure

type _Vectors = Float[Array, "3 graphs rows nodes"]
type _Cells = Float[Array, "graphs 3 3"]
type _ImageFunction = Callable[[_Vectors, _Vectors], Float[Array, "*channels graphs rows nodes"]]
"""Takes the displacement of one image of each pair, and its offset in cell vectors."""


def sum_periodic_images(
    function: Callable[[_Vectors], Array], structure: GraphStructure, cutoff: float, dtype: DTypeLike
) -> Float[Array, "*channels graphs rows nodes"]:
    """Returns the sum of `function` over the images of each pair. An atom's own images count, but not the atom.

    The result is zero in the padding, and is differentiable to any order in the positions and the cells.

    Args:
        function: Maps displacements from rows to columns to `[*channels, graphs, rows, nodes]`, pair by pair. It must
            be zero beyond `cutoff`, and must not close over traced values, such as parameters.
        structure: Atomic structures, which have cells.
        cutoff: In Å.
        dtype: The dtype to compute in.
    """
    positions = jnp.where(structure.row_mask[..., None], structure.positions, 0).astype(dtype)
    displacements = jnp.moveaxis(structure.rows.gather(positions, axis=1)[:, None] - positions[:, :, None], -1, 0)
    cells = jnp.where(structure.n_node[:, None, None] > 0, structure.cells, 0).astype(dtype)

    # Along each axis, the images inside the cutoff have fractional coordinates of at most `reach`.
    reciprocal = _compute_reciprocal_vectors(lax.stop_gradient(cells))
    reach = cutoff * jnp.linalg.norm(reciprocal, axis=-1)
    fractions = _multiply_vectors(lax.stop_gradient(displacements), reciprocal.mT)
    first_offsets = jnp.ceil(-reach.T[..., None, None] - fractions).astype(jnp.int32)
    image_counts = jnp.floor(2 * reach).astype(jnp.int32) + 1

    masks = structure.pair_mask, structure.identity
    return _sum_images(lambda vectors, _: function(vectors), displacements, cells, first_offsets, image_counts, *masks)


def _compute_reciprocal_vectors(cells: _Cells) -> _Cells:
    """Returns the rows whose products with a displacement are its fractional coordinates, or zeros if not periodic."""
    is_open = ~cells.any(axis=-1)
    gram = jnp.matmul(cells, cells.mT, precision="highest") + is_open[..., None] * jnp.eye(3, dtype=cells.dtype)[None]
    adjugate = jnp.cross(jnp.roll(gram, -1, axis=1), jnp.roll(gram, -2, axis=1))
    determinant = (gram[:, 0] * adjugate[:, 0]).sum(-1)
    return jnp.matmul(adjugate, cells, precision="highest") / determinant[:, None, None]


def _multiply_vectors(vectors: _Vectors, matrices: _Cells) -> _Vectors:
    """Returns the product of each of the row `vectors` with the matrix of its graph."""
    first, second, third = (vectors[axis, None] * matrices[:, axis].T[..., None, None] for axis in range(3))
    return first + second + third


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_images(
    function: _ImageFunction,
    displacements: _Vectors,
    cells: _Cells,
    first_offsets: Int[Array, "3 graphs rows nodes"],
    image_counts: Int[Array, "graphs 3"],
    pair_mask: Bool[Array, "graphs rows nodes"],
    identity: Bool[Array, "graphs rows nodes"],
) -> Array:
    """Returns the sum of `function` over a box of `image_counts` images that starts at `first_offsets`."""
    strides = jnp.cumprod(image_counts, axis=1) // image_counts
    total_counts = image_counts.prod(axis=1)

    def compute_image(index: Array | int) -> Array:
        offsets = first_offsets + (index // strides % image_counts).T[..., None, None]
        is_image = pair_mask & (index < total_counts)[:, None, None] & ~(identity & ~offsets.any(axis=0))
        offsets = offsets.astype(displacements.dtype)
        values = function(displacements + _multiply_vectors(offsets, cells), offsets)
        return jnp.where(jnp.broadcast_to(is_image, values.shape), values, 0)

    return lax.fori_loop(1, total_counts.max(), lambda index, sums: sums + compute_image(index), compute_image(0))


def _differentiate_image_sum(function: _ImageFunction, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def compute_gradients(vectors: _Vectors, offsets: _Vectors) -> Array:
        def differentiate_along(direction: Array) -> Array:
            tangent = jnp.broadcast_to(direction[:, None, None, None], vectors.shape)
            return jax.jvp(lambda x: function(x, offsets), (vectors,), (tangent,))[1]

        return jnp.stack([differentiate_along(direction) for direction in jnp.eye(3, dtype=vectors.dtype)], axis=-4)

    def compute_cell_gradients(vectors: _Vectors, offsets: _Vectors) -> Array:
        gradients = compute_gradients(vectors, offsets)
        return jnp.stack([gradients * jnp.broadcast_to(offset, gradients.shape) for offset in offsets], axis=-5)

    def contract(gradients: Array, tangent: Any) -> Array:
        summed_axes = tuple(range(-tangent.ndim, -3))
        return (gradients * jnp.broadcast_to(tangent, gradients.shape)).sum(summed_axes)

    ddisplacements, dcells, *_ = tangents
    sums = _sum_images(function, *primals)
    terms = []
    if not isinstance(ddisplacements, SymbolicZero):
        terms.append(contract(_sum_images(compute_gradients, *primals), ddisplacements))
    if not isinstance(dcells, SymbolicZero):
        dcells = jnp.moveaxis(dcells, 0, -1)[..., None, None]
        terms.append(contract(_sum_images(compute_cell_gradients, *primals), dcells))
    return sums, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(sums)


_sum_images.defjvp(_differentiate_image_sum, symbolic_zeros=True)
