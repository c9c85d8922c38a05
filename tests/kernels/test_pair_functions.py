"""`pair_operands`, `pair_residual` and `pair_feed_forward` on every backend, against float64 NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from shardgraph.kernels import BackendError, pair_feed_forward, pair_operands, pair_residual

PAIR_SHAPE = (2, 5, 37)


def normalize_and_project(kernel, z):
    return np.einsum("io,i...->o...", kernel, z / np.sqrt((z * z).mean(0) + 1e-5))


def compute_operands(z, left, left_gate, right, right_gate, mask):
    a, b = (
        expit(normalize_and_project(gate, z)) * normalize_and_project(value, z)
        for value, gate in ((left, left_gate), (right, right_gate))
    )
    return np.stack([a * mask, b])


def compute_residual(z, product, gate, output, keep):
    return z + (1 if keep is None else keep) * expit(normalize_and_project(gate, z)) * normalize_and_project(
        output, product
    )


def compute_feed_forward(z, gate, value, output):
    return z + np.einsum(
        "io,i...->o...",
        output,
        expit(normalize_and_project(gate, z)) * normalize_and_project(gate, z) * normalize_and_project(value, z),
    )


def make_case(name, width, dtype):
    """Returns the function, its reference, its differentiable arguments and its constant arguments."""
    rng = np.random.default_rng(0)
    z, product = (3 * rng.normal(size=(2, width, *PAIR_SHAPE))).astype(dtype)
    z[:, 0, 0, 0] = product[:, 0, 0, 1] = 0

    def make_kernels(*shapes):
        return [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]

    square = (width, width)
    expanding = (width, 2 * width)
    keep = np.float32(2 * (rng.random((width, *PAIR_SHAPE[:2], 1)) < 0.5))
    return {
        "operands": (
            pair_operands,
            compute_operands,
            [z, *make_kernels(*[square] * 4)],
            [rng.random((2, 1, 37)) < 0.7],
        ),
        "residual": (pair_residual, compute_residual, [z, product, *make_kernels(square, square)], [None]),
        "dropout": (pair_residual, compute_residual, [z, product, *make_kernels(square, square)], [keep]),
        "feed_forward": (
            pair_feed_forward,
            compute_feed_forward,
            [z, *make_kernels(expanding, expanding, expanding[::-1])],
            [],
        ),
    }[name]


@pytest.mark.parametrize("name", ["operands", "residual", "dropout", "feed_forward"])
@pytest.mark.parametrize(
    ("backend", "width", "dtype", "tolerance"),
    [
        ("xla", 5, np.float32, 1e-4),
        ("xla", 16, jnp.bfloat16, 3e-2),
        ("numba", 5, np.float32, 1e-4),
        pytest.param("pallas_tpu", 8, np.float32, 1e-4, marks=pytest.mark.slow),
        *(pytest.param("pallas_gpu", width, jnp.bfloat16, 2e-2, marks=pytest.mark.slow) for width in (16, 64)),
    ],
)
def test_outputs_and_gradients_match_float64(name, backend, width, dtype, tolerance):
    function, reference, arrays, fixed = make_case(name, width, dtype)
    rng = np.random.default_rng(1)
    float64_arrays = [np.float64(x) for x in arrays]
    expected = reference(*float64_arrays, *fixed)
    cotangent = rng.normal(size=expected.shape).astype(dtype)

    @jax.jit
    def run_backend(*arrays):
        operation = partial(function, implementation=backend, interpret=True)
        output, vjp_fn = jax.vjp(lambda *inputs: jnp.asarray(operation(*inputs, *jax.device_put(fixed))), *arrays)
        return output, vjp_fn(cotangent)

    output, gradients = run_backend(*arrays)
    assert [x.dtype for x in (output, *gradients)] == [dtype, *(x.dtype for x in arrays)]
    np.testing.assert_allclose(np.float64(output), expected, atol=tolerance * np.abs(expected).max())
    for index, gradient in enumerate(map(np.float64, gradients)):
        # Central differences, along the gradient and along a random direction. Zero pairs are too steep for them.
        for direction in (gradient, rng.normal(size=gradient.shape)):
            step = np.where(float64_arrays[index] == 0, 0, direction)
            step *= 1e-5 / np.linalg.norm(step)
            ahead, behind = (
                reference(*float64_arrays[:index], float64_arrays[index] + s, *float64_arrays[index + 1 :], *fixed)
                for s in (step, -step)
            )
            slope = ((ahead - behind) * np.float64(cotangent)).sum() / 2
            error_scale = np.linalg.norm(gradient * step) * 3 + abs(slope)
            assert abs((gradient * step).sum() - slope) <= tolerance * error_scale


@pytest.mark.parametrize(
    ("width", "dtype", "message"),
    [(16, np.float32, "takes bfloat16, not float32"), (136, jnp.bfloat16, "up to 128 channels")],
)
def test_gpu_kernels_report_unsupported_inputs(width, dtype, message):
    function, _, arrays, _ = make_case("feed_forward", width, dtype)
    with pytest.raises(BackendError, match=message):
        function(*jax.device_put(arrays), implementation="pallas_gpu", interpret=True)
