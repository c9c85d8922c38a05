"""The suite that every attention backend passes, against float64 NumPy."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from shardgraph.kernels import edge_attention
from shardgraph.kernels.attention.api import ATTENTION

# The GPU's kernels take only bfloat16, so they get rounded inputs, and its tolerance. Their interpreter is slow.
BFLOAT16_BACKEND = "pallas_gpu"
every_backend = pytest.mark.parametrize(
    "backend",
    [
        "xla",
        *(
            pytest.param(x.name, marks=pytest.mark.slow if x.name == BFLOAT16_BACKEND else ())
            for x in ATTENTION.backends
        ),
    ],
)
RESULT_NAMES = ("output", "dq", "dk", "dv", "dbias")


def make_case(queries, keys, *, batch=2, heads=4, kv_heads=2, size=16, seed=0):
    rng = np.random.default_rng(seed)
    q, doutput = rng.standard_normal((2, batch, heads, queries, size), np.float32)
    k, v = rng.standard_normal((2, batch, kv_heads, keys, size), np.float32)
    bias = rng.standard_normal((batch, heads, queries, keys), np.float32)
    key_mask = rng.random((batch, keys)) < 0.7
    key_mask[0, -1] = True
    return {"q": q, "k": k, "v": v, "bias": bias, "key_mask": key_mask, "doutput": doutput}


def compute_reference(q, k, v, bias, key_mask, doutput):
    """Returns the float64 output and gradients, computed one query at a time over its valid keys."""
    q, k, v, bias, doutput = (np.asarray(x, np.float64) for x in (q, k, v, bias, doutput))
    output, dq, dk, dv, dbias = (np.zeros_like(x) for x in (q, q, k, v, bias))
    scale = 1 / np.sqrt(q.shape[-1])
    for row in np.ndindex(q.shape[:3]):
        graph, head, _ = row
        valid_keys = np.flatnonzero((bias[row] != -np.inf) & (True if key_mask is None else key_mask[graph]))
        if valid_keys.size:
            keys = graph, head // (q.shape[1] // k.shape[1]), valid_keys
            logits = k[keys] @ q[row] * scale + bias[row][valid_keys]
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            output[row] = weights @ v[keys]
            dlogits = weights * ((v[keys] - output[row]) @ doutput[row])
            dbias[row][valid_keys] = dlogits
            dq[row] = dlogits @ k[keys] * scale
            dk[keys] += np.outer(dlogits, q[row]) * scale
            dv[keys] += np.outer(weights, doutput[row])
    return output, dq, dk, dv, dbias


def run_backend(backend, interpret=True, **case):
    return _run_backend(backend, interpret, **cast_for_backend(backend, case))


def cast_for_backend(backend, case):
    return case | {
        name: case[name].astype(jnp.bfloat16) for name in ("q", "k", "v", "doutput") if backend == BFLOAT16_BACKEND
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_backend(backend, interpret, *, q, k, v, bias, key_mask, doutput):
    attend = functools.partial(edge_attention, key_mask=key_mask, implementation=backend, interpret=interpret)
    output, vjp_fn = jax.vjp(attend, q, k, v, bias)
    return output, *vjp_fn(doutput)


def assert_matches_reference(results, case, tolerance=1e-4):
    if results[0].dtype == jnp.bfloat16 != case["q"].dtype:
        case, tolerance = cast_for_backend(BFLOAT16_BACKEND, case), 5e-2
    for name, actual, expected in zip(RESULT_NAMES, results, compute_reference(**case), strict=True):
        actual = np.asarray(actual, np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)


@every_backend
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "size"),
    [(1, 1, 1, 1, 1), (9, 37, 4, 2, 16), (129, 9, 3, 3, 5), (37, 129, 3, 1, 130), (300, 530, 4, 2, 8)],
)
def test_matches_float64(backend, queries, keys, heads, kv_heads, size):
    case = make_case(
        queries, keys, heads=heads, kv_heads=kv_heads, size=min(size, 64) if backend == BFLOAT16_BACKEND else size
    )
    assert_matches_reference(run_backend(backend, **case), case)


@every_backend
def test_calls_with_equal_blocks_and_different_shapes_do_not_share_a_kernel(backend):
    for nodes, kv_heads in [(256, 2), (512, 1)]:
        case = make_case(nodes, nodes, batch=1, heads=2, kv_heads=kv_heads, size=4)
        assert_matches_reference(run_backend(backend, **case), case)


@every_backend
def test_all_keys_are_valid_without_mask(backend):
    case = make_case(9, 37) | {"key_mask": None}
    assert_matches_reference(run_backend(backend, **case), case)


@every_backend
@pytest.mark.parametrize("bias_dtype", [jnp.bfloat16, jnp.float32])
def test_bfloat16_preserves_dtypes_and_accuracy(backend, bias_dtype):
    case = make_case(9, 530)
    case |= {name: case[name].astype(jnp.bfloat16) for name in ("q", "k", "v", "doutput")}
    # Near 60, bfloat16 logits would be a quarter apart.
    case["bias"] = (case["bias"] + 60).astype(bias_dtype)
    results = run_backend(backend, **case)
    assert [x.dtype for x in results] == [jnp.bfloat16] * 4 + [bias_dtype]
    assert_matches_reference(results, case, tolerance=1e-2)


@every_backend
@pytest.mark.parametrize("masked_value", [np.nan, np.inf, -np.inf, 3e38])
def test_masked_keys_do_not_affect_results(backend, masked_value):
    case = make_case(9, 37)
    mask = case["key_mask"]
    corrupted = {name: np.where(mask[:, None, :, None], case[name], masked_value) for name in "kv"}
    corrupted["bias"] = np.where(mask[:, None, None, :], case["bias"], masked_value)
    for actual, expected in zip(run_backend(backend, **case | corrupted), run_backend(backend, **case), strict=True):
        assert np.array_equal(actual, expected)


@every_backend
def test_fully_masked_graph_gives_zeros(backend):
    case = make_case(9, 37)
    case["key_mask"][1] = False
    for name in ("q", "k", "v", "bias"):
        case[name][1] = np.nan
    results = run_backend(backend, **case)
    assert not any(np.any(x[1]) for x in results)
    assert_matches_reference(results, case)


@every_backend
def test_minus_infinity_excludes_pairs_blocks_and_rows(backend):
    case = make_case(300, 530, size=8)
    case["bias"][:, :, 0] = -np.inf
    case["bias"][:, :, 1, :512] = -np.inf
    case["bias"][:, :, 2, 100:] = -np.inf
    case["bias"][:, :, 3, ::2] = -np.inf
    case["bias"][:, :, 4, 300:] += 100  # Overflows unless the running maximum is updated.
    assert_matches_reference(run_backend(backend, **case), case)


@every_backend
@pytest.mark.parametrize("bias_value", [-1e9, np.finfo(np.float32).min])
def test_weights_sum_to_one_with_very_negative_bias(backend, bias_value):
    case = make_case(9, 37)
    case["q"][:, :, 0] = 0
    case["bias"][:, :, 0] = bias_value
    assert_matches_reference(run_backend(backend, **case), case)


@every_backend
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), order=st.permutations(range(37)), shift=st.floats(-20, 20))
def test_output_is_invariant_to_key_order_and_constant_bias(backend, seed, order, shift):
    case = make_case(9, 37, seed=seed)
    permuted = {name: case[name][:, :, order] for name in "kv"}
    permuted |= {"bias": case["bias"][..., order] + shift, "key_mask": case["key_mask"][:, order]}
    output, dq, *_ = run_backend(backend, **case | permuted)
    actual, tolerance = np.array([output, dq], float), 5e-2 if backend == BFLOAT16_BACKEND else 1e-4
    np.testing.assert_allclose(actual, compute_reference(**cast_for_backend(backend, case))[:2], atol=tolerance)


@every_backend
def test_no_keys_gives_zeros(backend):
    q, k, bias = np.ones((1, 2, 3, 4)), np.ones((1, 2, 0, 4)), np.ones((1, 2, 3, 0))
    q, k = (x.astype(jnp.bfloat16) for x in (q, k))
    output = edge_attention(q, k, k, bias, implementation=backend, interpret=True)
    assert np.array_equal(output, np.zeros_like(q))


# The GPU's interpreter cannot run inside these. test_gpu.py compiles the complete step for it.
@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_gradients_through_shard_map_scan_and_checkpoint(backend):
    case = make_case(9, 37)
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("data", "pair"))
    rows, unsharded = P("data", None, "pair"), P("data")
    attend = jax.shard_map(
        functools.partial(edge_attention, implementation=backend, interpret=True),
        mesh=mesh,
        in_specs=(rows, unsharded, unsharded, rows, unsharded),
        out_specs=rows,
        check_vma=False,
    )

    def compute_loss(*inputs):
        layer = jax.checkpoint(lambda mean, _: (mean + attend(*inputs, case["key_mask"]) / 2, None))
        output, _ = jax.lax.scan(layer, jnp.zeros_like(inputs[0]), length=2)
        return (output * case["doutput"]).sum(), output

    differentiate = jax.jit(jax.grad(compute_loss, argnums=range(4), has_aux=True))
    gradients, output = differentiate(case["q"], case["k"], case["v"], case["bias"])
    assert_matches_reference((output, *gradients), case)


def test_tpu_kernels_have_no_races_or_uninitialized_reads(monkeypatch):
    # The interpreter creates a race detection state for each kernel, so the test records them all.
    race_states, create_state = [], tpu_interpreter.RaceDetectionState

    def record_state(**arguments):
        race_states.append(create_state(**arguments))
        return race_states[-1]

    monkeypatch.setattr(tpu_interpreter, "RaceDetectionState", record_state)
    # Two cores share the parallel axes in a random order, and fresh memory holds NaN.
    params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)
    case = make_case(257, 257, heads=2, kv_heads=1, size=8)
    assert_matches_reference(run_backend("pallas_tpu", params, **case), case)
    assert [state.races_found for state in race_states] == [False] * 3


def test_xla_preserves_float64():
    case = {name: x if x.dtype == bool else x.astype(np.float64) for name, x in make_case(9, 37).items()}
    with jax.enable_x64():
        assert_matches_reference(run_backend("xla", **case), case, tolerance=1e-12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"q": np.ones((4, 9, 16))}, "q must have 4 axes"),
        ({"q": np.ones((2, 4, 9, 16), int)}, "q must be floating-point"),
        ({"k": np.ones((2, 2, 37, 8))}, r"k must have the shape .* \(2, 2, 37, 16\)"),
        ({"v": np.ones((2, 2, 36, 16))}, "v must have the shape"),
        ({"bias": np.ones((2, 4, 37, 9))}, r"bias must have the shape .* \(2, 4, 9, 37\)"),
        ({"key_mask": np.ones((2, 9), bool)}, "key_mask must have the shape"),
        ({"key_mask": np.zeros((2, 37))}, "key_mask must be boolean"),
        (dict.fromkeys("kv", np.ones((2, 3, 37, 16))), r"heads \(4\) must be a multiple of kv_heads \(3\)"),
    ],
)
def test_edge_attention_rejects_invalid_inputs(overrides, message):
    case = make_case(9, 37) | overrides
    del case["doutput"]
    with pytest.raises(ValueError, match=message):
        inspect.unwrap(edge_attention)(**case)  # As users call it, without the tests' type checks.
