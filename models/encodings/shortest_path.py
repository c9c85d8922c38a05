"""Shortest-path length."""

from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.models.structure import GraphStructure


def encode_shortest_path(
    structure: GraphStructure, hops: int, dtype: DTypeLike
) -> Float[Array, "hops graphs rows nodes"]:
    """Returns whether j is exactly 1, 2, ... `hops` hops from i. A pair that is further apart has only zeros."""

    def take_hop(reached: Array, _: None) -> tuple[Array, Array]:
        next_reached = reached | (structure.multiply_by_adjacency(reached.astype(dtype)) > 0)
        return next_reached, next_reached & ~reached

    return lax.scan(take_hop, structure.identity, length=hops, unroll=structure.is_launch_bound)[1].astype(dtype)
