"""Joins a backend's forward and backward kernels into differentiable operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from shardgraph.kernels.pairwise import xla


def define_vjp(
    reference: Callable[..., Any],
    run_forward: Callable[..., Any],
    run_backward: Callable[..., tuple],
    get_residuals: Callable[[tuple, Any], tuple] = lambda inputs, outputs: inputs,
) -> Callable[..., Any]:
    """Returns `run_forward` with `run_backward` as its VJP. Derivatives of higher order come from `reference`.

    Args:
        reference: The same function in plain JAX.
        run_forward: Takes the arguments of `reference`.
        run_backward: Takes the cotangents and then the residuals. It returns a gradient or None for each input.
        get_residuals: Maps the inputs and the outputs to inputs at which the function has the same derivative.
    """

    def run_reference_backward(cotangents: Any, *residuals: Any) -> tuple:
        return jax.vjp(reference, *residuals)[1](cotangents)

    def run_complete_backward(cotangents: Any, *residuals: Any) -> tuple:
        gradients = run_backward(cotangents, *residuals)
        return jax.tree.map(_complete_gradient, gradients, residuals, is_leaf=lambda x: x is None)

    def compute_outputs(*inputs: Any) -> tuple[Any, tuple]:
        outputs = _define_jvp(run_forward, reference)(*inputs)
        return outputs, get_residuals(inputs, outputs)

    def compute_gradients(residuals: tuple, cotangents: Any) -> tuple:
        return _define_jvp(run_complete_backward, run_reference_backward)(cotangents, *residuals)

    function = jax.custom_vjp(run_forward)
    function.defvjp(compute_outputs, compute_gradients)
    return function


def define_prologue_vjp(run_forward: Callable[..., Any], run_backward: Callable[..., tuple]) -> Callable[..., Any]:
    """The prologue saves its output `z`, which the epilogue saves too, so `run_backward` can ignore the node terms."""

    def get_residuals(inputs: tuple, outputs: Any) -> tuple:
        _, row_term, column_term, *rest = inputs
        return outputs.z, jnp.zeros_like(row_term), jnp.zeros_like(column_term), *rest

    return define_vjp(xla.run_prologue, run_forward, run_backward, get_residuals)


def _complete_gradient(gradient: Array | None, x: Array | None) -> Array | None:
    """Gives `gradient` the dtype of its input `x`. Masks and shapes have no gradient."""
    if x is None or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    return jnp.zeros_like(x) if gradient is None else gradient.astype(x.dtype)


def _define_jvp(kernel: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    def compute_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        def run_reference(*inputs: Any) -> Any:
            return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, reference(*inputs))

        return jax.jvp(run_reference, primals, tangents)

    function = jax.custom_jvp(kernel)
    function.defjvp(compute_jvp)
    return function
