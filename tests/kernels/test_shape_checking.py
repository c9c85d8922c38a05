"""The test suite checks shape annotations at run time."""

import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from shardgraph.kernels import segment_pool
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.models.rotary import apply_rope


def test_axis_sizes_must_agree_between_arguments():
    x = jnp.ones((1, 2, 5, 4))
    assert apply_rope(x, jnp.ones((1, 5)), 2).shape == x.shape
    # Without the check, one position would broadcast over the five rows.
    with pytest.raises(TypeCheckError, match="sequence_positions"):
        apply_rope(x, jnp.ones((1, 1)), 2)


def test_array_dtypes_are_checked():
    with pytest.raises(TypeCheckError, match="offsets"):
        segment_pool(jnp.ones((4, 2)), jnp.array([0.0, 4.0]))


def test_dataclass_fields_are_checked():
    with pytest.raises(TypeCheckError, match="channels"):
        PairwiseSpec("16", jnp.dtype("float32"), 1, 8, 8)
