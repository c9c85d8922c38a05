"""Backend selection: `auto` verifies and autotunes a kernel, and a named backend never falls back."""

import dataclasses
import logging
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from shardgraph.kernels import BackendError, Choice, autotuning, choose_attention, dispatch, edge_attention
from shardgraph.kernels.attention import pallas_tpu, xla
from shardgraph.kernels.attention.api import ATTENTION
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.dispatch import Backend
from shardgraph.kernels.verification import Sample

SIZES = {"heads": 2, "kv_heads": 1, "head_size": 8, "dtype": np.dtype("float32"), "queries": 100, "keys": 120}
SPEC = AttentionSpec(**SIZES)


@pytest.fixture
def make_attention(monkeypatch, request, tmp_path):
    """`make_attention(**functions)` returns an operation with those CPU backends, all measured as faster than XLA."""

    monkeypatch.setenv("SHARDGRAPH_CACHE", str(tmp_path))
    monkeypatch.setattr(
        autotuning, "measure_runtime", lambda function, _: 2e-3 if function is xla.compute_attention else 1e-3
    )

    def create_operation(**functions):
        backends = []
        for name, run in functions.items():
            module = f"{request.node.name}_{name}"
            kernel = dataclasses.replace(pallas_tpu.KERNELS["edge_attention"], run=run)
            monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(KERNELS={"edge_attention": kernel}))
            backends.append(Backend(name, "cpu", module))
        return dataclasses.replace(ATTENTION, backends=tuple(backends))

    return create_operation


def attend_correctly(*, interpret, **inputs):
    return xla.compute_attention(**inputs)


def attend_with_scaled_bias(q, k, v, bias, key_mask, *, interpret):
    return xla.compute_attention(q, k, v, bias * q.shape[-1] ** -0.5, key_mask)


def attend_without_bias_gradient(q, k, v, bias, key_mask, *, interpret):
    return xla.compute_attention(q, k, v, jax.lax.stop_gradient(bias), key_mask)


def attend_with_masked_values(q, k, v, bias, key_mask, *, interpret):
    return xla.compute_attention(q, k, v, bias, key_mask) + 0 * v.sum()


def test_auto_selects_xla_on_cpu_and_logs_once_at_debug_level(caplog):
    operation = dataclasses.replace(ATTENTION, name="logged_once")
    with caplog.at_level(logging.DEBUG, "shardgraph"):
        for queries in (5, 5, 500):
            operation.choose("auto", AttentionSpec(**SIZES | {"queries": queries}))
    reason = "pallas_tpu needs a TPU; pallas_gpu needs a GPU"
    assert choose_attention("auto", **SIZES) == Choice("xla", reason)
    assert ("shardgraph", logging.DEBUG, f"logged_once uses xla: {reason}") in caplog.record_tuples
    assert caplog.text.count("logged_once") == 1


def test_auto_verifies_and_uses_interpreted_kernel_while_tracing():
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def attend(q, k, bias):
        return edge_attention(q, k, k, bias, interpret=True)

    shapes = [(2, 2, 100, 8), (2, 1, 120, 8), (2, 2, 100, 120)]
    assert "pallas_call" in str(attend.trace(*map(jnp.ones, shapes)).jaxpr)
    choice = choose_attention("auto", **SIZES, interpret=True)
    assert choice.reason.startswith("pallas_tpu matched the reference's outputs and gradients in the interpreter")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (attend_with_scaled_bias, "differed from the reference in the output"),
        (attend_without_bias_gradient, "differed from the reference in the gradient of bias"),
        (attend_with_masked_values, "differed from the reference in the output by nan"),
        (pallas_tpu.compute_attention, "failed to compile or run"),  # Not interpreted, and this is no TPU.
    ],
)
def test_auto_rejects_a_faulty_kernel_with_a_warning(make_attention, caplog, kernel, message):
    choice = make_attention(faulty=kernel).choose("auto", SPEC)
    assert choice.implementation == "xla"
    assert choice.reason.startswith(f"faulty {message}")
    assert caplog.record_tuples == [("shardgraph", logging.WARNING, f"edge_attention uses xla: {choice.reason}")]


def test_auto_falls_back_to_next_kernel_in_bfloat16(make_attention):
    spec = dataclasses.replace(SPEC, dtype=np.dtype(jnp.bfloat16))
    choice = make_attention(faulty=attend_with_scaled_bias, correct=attend_correctly).choose("auto", spec)
    assert choice.implementation == "correct"
    assert "faulty differed" in choice.reason


def test_sizes_with_equal_blocks_share_one_verification(make_attention):
    calls = []

    def record_call(*, interpret, **inputs):
        calls.append(inputs["q"].shape)
        return xla.compute_attention(**inputs)

    operation = make_attention(counted=record_call)
    choices = {operation.choose("auto", dataclasses.replace(SPEC, queries=n)) for n in (100, 100, 128)}
    reason = "counted matched the reference's outputs and gradients on cpu; xla took 2 ms, counted took 1 ms"
    assert choices == {Choice("counted", reason)}
    assert len(calls) == 1


def test_auto_selects_and_caches_fastest_backend(make_attention, monkeypatch):
    def attend_slowly(*, interpret, **inputs):
        return xla.compute_attention(**inputs)

    operation = make_attention(slow=attend_slowly, fast=attend_correctly)
    times = {attend_slowly: 3, attend_correctly: 1, xla.compute_attention: 2}
    monkeypatch.setattr(autotuning, "measure_runtime", lambda function, _: times[getattr(function, "func", function)])
    assert operation.choose("auto", SPEC).implementation == "fast"
    assert dataclasses.replace(operation, backends=operation.backends[:1]).choose("auto", SPEC).implementation == "xla"

    times[attend_correctly] = 4
    dispatch._choose_automatically.cache_clear()  # As in a new process.
    assert operation.choose("auto", SPEC).implementation == "fast"
    assert operation.choose("auto", dataclasses.replace(SPEC, batch=3)).implementation == "xla"


def test_measure_runtime_includes_backward_pass_and_is_infinite_on_failure():
    backward_calls = []

    @jax.custom_vjp
    def apply_identity(x):
        return x

    apply_identity.defvjp(
        lambda x: (x, None), lambda _, x: (jax.debug.callback(lambda: backward_calls.append(1)), x)[1:]
    )
    assert autotuning.measure_runtime(apply_identity, Sample({"x": np.ones(3, np.float32)})) > 0
    jax.effects_barrier()
    assert len(backward_calls) == 1 + 3 * 10
    assert autotuning.measure_runtime(lambda x: x @ np.ones(2), Sample({"x": np.ones(3, np.float32)})) == np.inf


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"queries": 9, "keys": 37}, "mostly on padding"), ({"dtype": "float16"}, "not float16")],
)
def test_auto_selects_xla_for_unsuitable_calls(overrides, reason):
    choice = choose_attention("auto", **SIZES | overrides, interpret=True)
    assert choice.implementation == "xla"
    assert reason in choice.reason


def test_named_backend_is_used_for_tiny_graph():
    sizes = SIZES | {"queries": 1}
    assert choose_attention("xla", **sizes) == Choice("xla", "requested by name")
    assert choose_attention("pallas_tpu", **sizes, interpret=True).implementation == "pallas_tpu"


@pytest.mark.parametrize(
    ("implementation", "dtype", "interpret", "message"),
    [
        ("pallas_tpu", "float32", False, "pallas_tpu needs a TPU, but the device is cpu"),
        ("pallas_tpu", "float16", True, "pallas_tpu takes float32 or bfloat16, not float16"),
        ("pallas_gpu", "float32", True, "pallas_gpu takes bfloat16, not float32"),
        ("triton", "float32", True, "no backend 'triton'; choose from auto, xla, pallas_tpu, pallas_gpu"),
    ],
)
def test_named_backend_never_falls_back(implementation, dtype, interpret, message):
    x = np.ones((1, 1, 2, 2), dtype)
    with pytest.raises(BackendError, match=message):
        edge_attention(x, x, x, x, implementation=implementation, interpret=interpret)


def test_cpu_path_never_imports_pallas():
    script = (
        "import sys, jax, numpy; from shardgraph.kernels import edge_attention;"
        "jax.config.update('jax_platforms', 'cpu');"
        "jax.eval_shape(edge_attention, *[numpy.ones((1, 1, 2, 2), 'float32')] * 4);"
        "print('jax.experimental.pallas' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
