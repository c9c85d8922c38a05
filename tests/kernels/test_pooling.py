"""Packed and padded pooling against float64 NumPy."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardgraph.kernels import POOL_MODES, segment_pool

every_mode = pytest.mark.parametrize("mode", POOL_MODES)
SEGMENT_COUNT, ROW_COUNT, WIDTH = 4, 13, 3
seeds = st.integers(0, 2**16)


def compute_pooling_weights(rows, mode):
    """Returns each entry's weight in its segment's result, which is also its gradient."""
    position = np.indices(rows.shape)[0]
    is_selected = {
        "max": rows == rows.max(axis=0, initial=-np.inf),
        "first": position == 0,
        "last": position == len(rows) - 1,
    }.get(mode, np.ones(rows.shape))
    return is_selected / (1 if mode == "sum" else np.maximum(is_selected.sum(axis=0), 1))


@functools.partial(jax.jit, static_argnums=0)
def pool_with_gradient(mode, x, doutput, offsets=None, mask=None):
    output, vjp_fn = jax.vjp(lambda x: segment_pool(x, offsets, mode, mask=mask), x)
    return output, *vjp_fn(doutput)


def assert_matches_reference(mode, seed, shape, members, **layout):
    """`members` holds each segment's index into x. Every other row is NaN."""
    rng = np.random.default_rng(seed)
    x, gradient, output = np.full(shape, np.nan), np.zeros(shape), np.zeros((SEGMENT_COUNT, WIDTH))
    doutput = rng.normal(size=output.shape)
    for segment, index in enumerate(members):
        x[index] = rows = rng.integers(-3, 2, x[index].shape) / 3  # Few values, so maxima tie.
        output[segment] = (compute_pooling_weights(rows, mode) * rows).sum(axis=0)
        gradient[index] = compute_pooling_weights(rows, mode) * doutput[segment]
    for actual, expected in zip(pool_with_gradient(mode, x, doutput, **layout), (output, gradient), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


@every_mode
@given(seed=seeds, bounds=st.lists(st.integers(0, ROW_COUNT), min_size=SEGMENT_COUNT + 1, max_size=SEGMENT_COUNT + 1))
@example(seed=0, bounds=[0, 0, ROW_COUNT, ROW_COUNT, ROW_COUNT])
@example(seed=0, bounds=[ROW_COUNT] * 5)
def test_packed_matches_float64_with_traced_offsets(mode, seed, bounds):
    offsets = np.sort(bounds)
    members = map(slice, offsets[:-1], offsets[1:])
    assert_matches_reference(mode, seed, (ROW_COUNT, WIDTH), members, offsets=offsets)


@every_mode
@given(seed=seeds, length=st.integers(0, ROW_COUNT))
def test_padded_matches_float64_with_any_mask(mode, seed, length):
    left_aligned = np.arange(ROW_COUNT) < length
    scattered = np.random.default_rng(seed).random(ROW_COUNT) < 0.5
    mask = np.stack([left_aligned, left_aligned[::-1], scattered, np.zeros(ROW_COUNT, bool)])
    assert_matches_reference(mode, seed, (SEGMENT_COUNT, ROW_COUNT, WIDTH), enumerate(mask), mask=mask)


def test_default_mode_is_mean():
    x = np.array([[1.0], [3.0], [8.0], [10.0]])
    assert segment_pool(x, [0, 2, 4]).tolist() == segment_pool(x.reshape(2, 2, 1)).tolist() == [[2], [9]]


@every_mode
def test_no_rows_gives_zeros(mode):
    assert np.array_equal(segment_pool(np.ones((0, 3)), [0, 0, 0], mode), np.zeros((2, 3)))
    assert np.array_equal(segment_pool(np.ones((2, 0, 3)), mode=mode), np.zeros((2, 3)))


@pytest.mark.parametrize(("mode", "expected"), [("sum", 4096), ("mean", 1)])
def test_bfloat16_accumulates_in_float32(mode, expected):
    x = np.ones((4096, 1), jnp.bfloat16)  # A bfloat16 sum of ones stops growing at 256.
    pool = jax.jit(segment_pool, static_argnames="mode")
    for pooled in (pool(x, np.array([0, 4096]), mode), pool(x[None], mode=mode)):
        assert pooled.dtype == jnp.bfloat16
        assert pooled.item() == expected


def test_small_segment_retains_precision_after_large_segment():
    x = np.array([[1e12], [1e12], [1e-3], [2e-3]], np.float32)
    np.testing.assert_allclose(segment_pool(x, [0, 2, 4], "sum"), [[2e12], [3e-3]], rtol=1e-6)


@every_mode
def test_memory_is_linear_forward_and_backward(mode):
    row_count, segment_count, width = 2**16, 2**12, 8
    x, doutput = (jax.ShapeDtypeStruct((rows, width), jnp.float32) for rows in (row_count, segment_count))
    offsets = jax.ShapeDtypeStruct((segment_count + 1,), jnp.int32)
    temporary_bytes = pool_with_gradient.lower(mode, x, doutput, offsets).compile().memory_analysis().temp_size_in_bytes
    # One byte for each row and segment would be 128 copies of x.
    assert temporary_bytes <= 6 * row_count * width * 4


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4, 2), {"offsets": [0, 4], "mode": "median"}, "unknown pooling mode 'median'; choose from mean"),
        ((4, 2), {}, "pass either"),
        ((4, 2), {"offsets": [0, 4], "mask": np.ones(4, bool)}, "pass either"),
        ((1, 4, 2), {"offsets": [0, 4]}, "pass either"),
        ((4, 2), {"offsets": np.array([0.0, 4.0])}, "integers"),
        ((4, 2), {"offsets": [0, 3, 2]}, "never decrease"),
        ((4, 2), {"offsets": [0, 2**32 + 1]}, "between 0 and the 4 rows"),
        ((1, 4, 2), {"mask": np.ones((4, 1), bool)}, "mask must have the shape"),
        ((1, 4, 2), {"mask": np.ones((1, 4))}, "mask must be boolean"),
    ],
)
def test_segment_pool_rejects_invalid_inputs(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        inspect.unwrap(segment_pool)(np.ones(shape), **arguments)  # Without the tests' type checks.
