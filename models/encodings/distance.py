"""Distances between the nodes' positions, which no rotation, reflection or shift changes."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.common.errors import InputError
from shardgraph.models.encodings.radial import DEFAULT_CUTOFF, encode_radial
from shardgraph.models.structure import GraphStructure


def encode_distance(
    structure: GraphStructure, channels: int, dtype: DTypeLike, cutoff: float | None = None
) -> Float[Array, "channels graphs rows nodes"]:
    """Returns d / (1 + d), which bounds any distance and resolves short ones best, and then Gaussians along it.

    Atomic structures, which have cells and a unit of length, get `encode_radial` with `cutoff` instead.
    """
    if structure.cells.shape[1]:
        return encode_radial(structure, channels, dtype, cutoff or DEFAULT_CUTOFF)
    if cutoff:
        raise InputError(f"model.cutoff is {cutoff}, but the data is not atomic structures, such as XYZ or CIF files.")
    positions = jnp.where(structure.row_mask[..., None], structure.positions, 0).astype(dtype)
    squared = ((positions[:, :, None] - structure.rows.gather(positions, axis=1)[:, None]) ** 2).sum(-1)
    # The root has no slope at 0, which is on every diagonal.
    distances = jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0)
    bounded = (distances / (1 + distances))[None]
    centers = jnp.linspace(0, 1, channels - 1, endpoint=False, dtype=dtype).reshape(-1, 1, 1, 1)
    return jnp.concatenate([2 * bounded - 1, jnp.exp(-(((bounded - centers) * (channels - 1)) ** 2))])
