"""Runs a kernel and its reference on the attached device, and compares their outputs and gradients."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shardgraph.kernels.numerics import get_accumulator_dtype

# The largest error allowed, as a fraction of the largest reference value, by the bytes in an element.
_TOLERANCES = {2: 3e-2, 4: 1e-4, 8: 1e-4}


@dataclass(frozen=True)
class Sample:
    """A function's keyword arguments: those that have gradients, and the others."""

    differentiable: dict[str, np.ndarray]
    fixed: dict[str, np.ndarray] = field(default_factory=dict)


def verify_kernel(kernel: Callable[..., Any], reference: Callable[..., Any], samples: Iterable[Sample]) -> str | None:
    """Returns how `kernel` failed or differed from `reference` on one of `samples`, or None if it matched."""
    return next(filter(None, (_compare_functions(kernel, reference, sample) for sample in samples)), None)


def run_outside_trace[Result](function: Callable[[], Result]) -> Result:
    """Calls `function` eagerly on one local device, even if the caller is tracing inside jit or shard_map.

    JAX keeps the trace and the current mesh in thread-local state, so a new thread has neither.
    """
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(function).result()


def jit_with_gradients(function: Callable[..., Any], **jit_options: Any) -> Callable[[dict, dict], tuple[Any, dict]]:
    """Returns a jitted function of a sample's two fields, which gives the outputs and the gradients."""

    def make_cotangent(output: jax.Array) -> jax.Array:
        # Nonuniform, so that errors cannot cancel.
        phases = jax.lax.iota(np.float32, output.size).reshape(output.shape)
        return jax.lax.cos(phases).astype(output.dtype)

    def compute_gradients(differentiable: dict, fixed: dict) -> tuple[Any, dict]:
        outputs, vjp_fn = jax.vjp(lambda arrays: function(**arrays, **fixed), differentiable)
        return outputs, vjp_fn(jax.tree.map(make_cotangent, outputs))[0]

    return jax.jit(compute_gradients, **jit_options)


def _compare_functions(kernel: Callable[..., Any], reference: Callable[..., Any], sample: Sample) -> str | None:
    upcast = {name: x.astype(get_accumulator_dtype(x.dtype)) for name, x in sample.differentiable.items()}
    # The reference runs once, on small inputs, so on a CPU nearly all its time would go to LLVM's optimizer.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    expected_results = _compute_results(reference, Sample(upcast, sample.fixed), compiler_options=options)
    try:
        actual_results = _compute_results(kernel, sample)
    except Exception as error:  # Lowering, compiling and running share no narrower class of error.
        summary = str(error).strip().partition("\n")[0][:200]
        return f"failed to compile or run ({type(error).__name__}: {summary})"

    tolerance = max(_TOLERANCES[x.dtype.itemsize] for x in sample.differentiable.values())
    for name, expected in expected_results.items():
        actual = actual_results[name]
        if actual.shape != expected.shape:
            return f"gave the shape {actual.shape} for {name}, not {expected.shape}"
        relative_error = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1.0)
        if not relative_error <= tolerance:  # NaN fails too.
            return f"differed from the reference in {name} by {relative_error:.1e} (limit {tolerance:.0e})"
    return None


def _compute_results(function: Callable[..., Any], sample: Sample, **jit_options: Any) -> dict[str, np.ndarray]:
    """Returns the outputs and the gradients in float64, by their names in an error message."""
    outputs, gradients = jit_with_gradients(function, **jit_options)(sample.differentiable, sample.fixed)
    results = {f"the output{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(outputs)}
    results |= {f"the gradient of {name}": gradients[name] for name in sample.differentiable}
    return {name: np.asarray(result, np.float64) for name, result in results.items()}
