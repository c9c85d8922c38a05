"""The helices that the bases of an RNA or DNA sequence could form."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.graphs.features.alphabets import NUCLEOTIDES
from shardgraph.models.structure import GraphStructure

_REACH = 6
"""The number of stacked pairs that are examined on each side of a pair."""
_MIN_SEPARATION = 4
"""A hairpin loop has at least three unpaired bases."""
_STRENGTHS = {"GC": 1.0, "AU": 0.6, "GU": 0.3}
_DECAY = 0.75


def encode_stems(
    structure: GraphStructure, channels: int, dtype: DTypeLike
) -> Float[Array, "channels graphs rows nodes"]:
    """Returns the first `channels` of these, for the bases i and j, whose helix continues at (i + 1, j - 1).

    1. The strength of their pair: 1 for G-C, 0.6 for A-U, 0.3 for G-U, and 0 for any other or too short a loop.
    2. Whether they can pair.
    3. and 4. The summed strength of the consecutive pairs inside theirs, and outside.
    5. and 6. The same across mismatches, with a weight that decays with the distance.
    7. and later. Whether their helix has at least 3, 4, ... pairs.
    """
    # The first categorical feature is the letter, whose index 0 is for a masked or unknown one.
    letters = jnp.where(structure.row_mask, structure.node_categories[..., :1].sum(-1), 0)
    columns = jnp.pad(structure.rows.gather(letters, axis=1), ((0, 0), (_REACH, _REACH)))
    rows = lax.dynamic_slice_in_dim(columns, structure.row_ids[0], structure.row_count + 2 * _REACH, axis=1)
    offsets = jnp.arange(columns.shape[1])[None] - (structure.row_ids[0] + jnp.arange(rows.shape[1]))[:, None]
    strengths: Array = jnp.zeros((), dtype)
    for bases, pair_strength in _STRENGTHS.items():
        first, second = (NUCLEOTIDES.encode_letters(bases) + 1).tolist()
        for row_letter, column_letter in (first, second), (second, first):
            is_match = (rows == row_letter)[:, :, None] & (columns == column_letter)[:, None]
            strengths = jnp.where(is_match, pair_strength, strengths)
    # Without the barrier, XLA would repeat the comparisons for each shifted copy.
    strengths = lax.optimization_barrier(jnp.where(abs(offsets)[None] >= _MIN_SEPARATION, strengths, 0))

    own_offsets = offsets[None, _REACH:-_REACH, _REACH:-_REACH]

    def shift_strengths(step: int) -> Array:
        return strengths[:, _REACH + step :, _REACH - step :][:, : structure.row_count, : structure.node_count]

    def follow_helix(direction: int) -> tuple[Array, Array, Array]:
        """Returns the length and the strength of the consecutive pairs in `direction`, and the decaying sum."""
        is_unbroken = jnp.ones((), bool)
        length = helix_sum = decaying_sum = jnp.zeros((), dtype)
        for step in range(1, _REACH + 1):
            # A walk toward the diagonal ends there.
            stays_in_triangle = own_offsets * jnp.sign(own_offsets - 2 * direction * step) > 0
            neighbor = jnp.where(stays_in_triangle, shift_strengths(direction * step), 0)
            is_unbroken &= neighbor > 0
            length += is_unbroken
            helix_sum += jnp.where(is_unbroken, neighbor, 0)
            decaying_sum += _DECAY**step * neighbor
        return length, helix_sum / 2, decaying_sum

    forward, backward = follow_helix(1), follow_helix(-1)
    strength = shift_strengths(0)
    is_upper = own_offsets > 0
    encoded = [strength, (strength > 0).astype(dtype)]
    for forward_sum, backward_sum in zip(forward[1:], backward[1:], strict=True):
        encoded += [jnp.where(is_upper, forward_sum, backward_sum), jnp.where(is_upper, backward_sum, forward_sum)]
    helix_length = jnp.where(strength > 0, 1 + forward[0] + backward[0], 0)
    encoded += [(helix_length >= 3 + index).astype(dtype) for index in range(channels - len(encoded))]
    return jnp.stack(encoded[:channels])
