"""The suite that every backend of the pair layer passes, against float64 equations that share no code with it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from shardgraph.kernels.pairwise.api import PAIR_LAYER, select_pair_layer
from shardgraph.kernels.pairwise.layer import FeedForward, GatedUpdate, Readout
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.models import ModelConfig
from shardgraph.models.pair_backend import make_pair_spec

slow = pytest.mark.slow
HEAD_COUNT = 3


def make_inputs(channels, rows, nodes, dtype, seed=0):
    """Returns the differentiable and the constant inputs of three graphs: full, padded and empty."""
    rng = np.random.default_rng(seed)
    shapes = {"z": (channels, 3, rows, nodes), "product": (channels, 3, rows, nodes)}
    shapes |= {"row_term": (3, rows, channels), "column_term": (3, nodes, channels)}
    inputs = {name: (3 * rng.normal(size=shape)).astype(dtype) for name, shape in shapes.items()}
    output_counts = {"operands": 4 * channels, "update_gate": channels, "update_output": channels, "bias": HEAD_COUNT}
    output_counts |= {"gate": 2 * channels, "value": 2 * channels}
    inputs |= {name: np.float32(rng.normal(size=(channels, n)) / channels**0.5) for name, n in output_counts.items()}
    inputs["output"] = np.float32(rng.normal(size=(2 * channels, channels)) / channels**0.5)
    constants = {
        "valid_shape": np.int32([[rows, nodes], [rng.integers(rows) + 1, rng.integers(nodes) + 1], [0, nodes]]),
        "dropout_scale": (2 * (rng.random((3, rows, channels)) < 0.5)).astype(dtype),
        "masks": rng.random((2, 3, rows, nodes)) < 0.3,
    }
    return inputs, constants


def run_layer(layer, inputs, constants):
    """Runs both kernels on independent inputs, as the rows of a sharded graph would."""
    valid_shape = constants["valid_shape"]
    prologue = layer.run_prologue(
        inputs["z"], inputs["row_term"], inputs["column_term"], inputs["operands"], valid_shape
    )
    update = GatedUpdate(inputs["product"], inputs["update_gate"], inputs["update_output"], constants["dropout_scale"])
    feed_forward = FeedForward(inputs["gate"], inputs["value"], inputs["output"])
    readout = Readout(inputs["bias"], constants["masks"])
    return *prologue, *layer.run_epilogue(inputs["z"], update, feed_forward, readout, valid_shape)


def run_equations(inputs, constants):
    def normalize(z):
        return z / jnp.sqrt((z**2).mean(0) + 1e-5)

    def project(kernel, z):
        return jnp.einsum("io,igrn->ogrn", kernel, z)

    is_valid = np.zeros(inputs["z"].shape[1:])
    for graph, (row_count, column_count) in enumerate(constants["valid_shape"]):
        is_valid[graph, :row_count, :column_count] = 1
    z = (
        inputs["z"]
        + inputs["row_term"].transpose(2, 0, 1)[..., None]
        + inputs["column_term"].transpose(2, 0, 1)[:, :, None]
    )
    left, right, left_gate, right_gate = jnp.split(project(inputs["operands"], normalize(z)), 4)
    prologue = z, left * jax.nn.sigmoid(left_gate), right * jax.nn.sigmoid(right_gate)

    z, scale = inputs["z"], np.float64(constants["dropout_scale"]).transpose(2, 0, 1)[..., None]
    gate = jax.nn.sigmoid(project(inputs["update_gate"], normalize(z)))
    z += scale * gate * project(inputs["update_output"], normalize(inputs["product"]))
    hidden = jax.nn.silu(project(inputs["gate"], normalize(z))) * project(inputs["value"], normalize(z))
    z += project(inputs["output"], hidden)
    sums = jnp.einsum("mgrn,cgrn->grmc", constants["masks"] * is_valid, normalize(z))
    return *(x * is_valid for x in (*prologue, z, project(inputs["bias"], normalize(z)))), sums


def compute_with_gradients(function, inputs, cotangents):
    outputs, vjp_fn = jax.vjp(function, inputs)
    return outputs, vjp_fn(tuple(x.astype(y.dtype) for x, y in zip(cotangents, outputs, strict=True)))[0]


def select_layer(backend, channels, dtype, interpret=True):
    spec = PairwiseSpec(channels, jnp.dtype(dtype), 3, 8, 8, True, True, True, 2 * channels, HEAD_COUNT)
    return select_pair_layer(backend, spec, interpret)


def assert_matches_float64(backend, channels, rows, nodes, dtype, interpret=True, seed=0):
    inputs, constants = make_inputs(channels, rows, nodes, dtype, seed)
    rng, pair_shape = np.random.default_rng(1), inputs["z"].shape
    shapes = [*[pair_shape] * 4, (HEAD_COUNT, *pair_shape[1:]), (3, rows, 2, channels)]
    cotangents = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    with jax.enable_x64():
        run_reference = jax.jit(partial(compute_with_gradients, partial(run_equations, constants=constants)))
        expected = jax.device_get(run_reference(jax.tree.map(np.float64, inputs), cotangents))
    run_backend = partial(run_layer, select_layer(backend, channels, dtype, interpret))
    actual = jax.jit(
        lambda inputs, constants: compute_with_gradients(partial(run_backend, constants=constants), inputs, cotangents)
    )(inputs, constants)
    assert {output.dtype for output in actual[0]} == {jnp.dtype(dtype)}
    tolerance = 1e-4 if dtype == np.float32 else 3e-2
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float64(x), y, atol=tolerance * max(np.abs(y).max(), 1), err_msg=str(path))


@pytest.mark.parametrize(
    ("backend", "channels", "rows", "nodes", "dtype"),
    [
        ("xla", 5, 7, 11, np.float32),
        ("xla", 16, 7, 11, jnp.bfloat16),
        # Several tasks for each graph, rows longer than a tile, and several threads.
        ("numba", 24, 67, 131, np.float32),
        ("numba", 16, 9, 37, jnp.bfloat16),
        ("pallas_tpu", 8, 19, 37, np.float32),
        pytest.param("pallas_tpu", 24, 21, 300, jnp.bfloat16, marks=slow),
        # Padded channels, rows shorter than a tile, and parameters in registers, in shared memory and streamed.
        pytest.param("pallas_gpu", 16, 5, 70, jnp.bfloat16, marks=slow),
        pytest.param("pallas_gpu", 20, 3, 37, jnp.bfloat16, marks=slow),
        pytest.param("pallas_gpu", 48, 3, 24, jnp.bfloat16, marks=slow),
        pytest.param("pallas_gpu", 128, 2, 64, jnp.bfloat16, marks=slow),
    ],
)
def test_outputs_and_gradients_match_float64(backend, channels, rows, nodes, dtype):
    assert_matches_float64(backend, channels, rows, nodes, dtype)


@settings(max_examples=6)
@given(channels=st.integers(2, 50), rows=st.integers(1, 40), nodes=st.integers(1, 140), seed=st.integers(0, 99))
def test_cpu_kernels_match_float64_at_any_size(channels, rows, nodes, seed):
    assert_matches_float64("numba", channels, rows, nodes, np.float32, seed=seed)


@slow
def test_tpu_kernels_ignore_uninitialized_memory_and_have_no_races(capsys):
    interpret = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, uninitialized_memory="nan")
    assert_matches_float64("pallas_tpu", 8, 19, 130, np.float32, interpret)
    assert "RACE" not in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["xla", "numba", "pallas_tpu"])
def test_prologue_ignores_nan_in_the_padding(backend):
    inputs, constants = make_inputs(8, 5, 9, np.float32)
    constants["valid_shape"][:] = 4, 7
    layer = select_layer(backend, 8, np.float32)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(arrays):
        return sum(jnp.sin(x).sum() for x in layer.run_prologue(*arrays, jnp.asarray(constants["valid_shape"])))

    arrays = [inputs[name] for name in ("z", "row_term", "column_term", "operands")]
    expected = jax.device_get(compute_loss(arrays))
    arrays[0][:, :, 4:] = arrays[0][..., 7:] = arrays[1][:, 4:] = arrays[2][:, 7:] = np.nan
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(compute_loss(arrays)), expected)


@settings(max_examples=8)
@given(node_count=st.sampled_from([1, 7, 37, 130, 256]), seed=st.integers(0, 99))
def test_cpu_product_matches_float64(node_count, seed):
    rng = np.random.default_rng(seed)
    sizes = np.int32([node_count, rng.integers(node_count + 1)])
    is_valid = np.maximum.outer(*[np.arange(node_count)] * 2) < sizes[:, None, None]
    left, right, cotangent = np.float32(rng.normal(size=(3, 3, 2, node_count, node_count)) * is_valid)
    multiply = partial(select_layer("numba", 3, np.float32).multiply_operands, valid_shape=jnp.stack([sizes] * 2, 1))
    product, vjp_fn = jax.vjp(multiply, jnp.asarray(left), jnp.asarray(right))
    left, right = np.float64(left), np.float64(right)
    expected = left @ right, cotangent @ right.mT, left.mT @ cotangent
    np.testing.assert_allclose([product, *vjp_fn(jnp.asarray(cotangent))], expected, atol=1e-4)


def test_cpu_kernels_support_second_derivatives_and_vmap():
    spec = make_pair_spec(ModelConfig(pair_width=3), np.float32, (2, 5, 5), has_dropout=True)
    sample = next(iter(PAIR_LAYER.make_samples(spec)))

    def compute_penalty_gradients(backend):
        def compute_energy(inputs):
            outputs = PAIR_LAYER.get_function(backend)(**inputs, **jax.device_put(sample.fixed))
            return sum(jnp.sin(x).sum() for x in outputs.values())

        penalty_gradient = jax.grad(lambda inputs: jnp.square(jax.grad(compute_energy)(inputs)["z"]).sum())
        batched_inputs = jax.tree.map(lambda x: np.stack([x, 0.5 * x]), sample.differentiable)
        return jax.jit(penalty_gradient)(sample.differentiable), jax.jit(jax.vmap(compute_energy))(batched_inputs)

    for actual, expected in zip(
        *(jax.tree.leaves(compute_penalty_gradients(x)) for x in ("numba", "xla")), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
