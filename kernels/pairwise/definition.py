"""The equations of the prologue and the epilogue. XLA applies them to entire arrays, and a TPU kernel to one block.

Pair arrays have the columns last, and their other axes in the backend's order. Other inputs broadcast against them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from shardgraph.kernels.numerics import rms_norm, sigmoid, swiglu, upcast_to_float32


class MatrixOps(NamedTuple):
    """How a backend projects the channels of a pair array."""

    flatten: Callable[[Array], Array]
    """Returns a pair array as a matrix, [channels, pairs]."""
    unflatten: Callable[[Array], Array]
    project: Callable[[Array, Array], Array]
    """Returns the product of a kernel, [outputs, inputs], with such a matrix."""


def compute_prologue(
    ops: MatrixOps, is_valid: Array, z: Array, row_term: Array, column_term: Array, kernel: Array
) -> tuple[Array, Array, Array]:
    """Returns the pairs with the node terms added, and both operands of the 2-FWL product.

    `kernel` is [4 × channels, channels]: the left and the right values, and then their gates.
    """
    z = jnp.where(is_valid, z + (row_term + column_term), 0)
    values, gates = jnp.split(ops.project(kernel, rms_norm(ops.flatten(z), 0)), 2)
    left, right = jnp.split(sigmoid(gates) * values, 2)
    return z, ops.unflatten(left), ops.unflatten(right)


def compute_epilogue(
    ops: MatrixOps,
    is_valid: Array,
    z: Array,
    update: Sequence[Array | None] | None,
    feed_forward: Sequence[Array] | None,
    readout: tuple[Array, Sequence[Array]] | None,
) -> tuple[Array, Array | None, list[Array]]:
    """Returns the updated pairs, the attention bias, and the sum over the columns under each mask.

    Args:
        ops: The backend's projection.
        is_valid: False in the padding. No stage adds anything to a pair that is zero.
        z: The pairs.
        update: The product, the gate's kernel, the output's kernel, and the dropout scale or None.
        feed_forward: The input kernel, with the gates and then the values, and the output kernel.
        readout: The bias's kernel, and the masks.
    """
    state = ops.flatten(jnp.where(is_valid, z, 0))
    if update:
        product, gate, output, dropout_scale = update
        assert product is not None and gate is not None and output is not None
        product = ops.flatten(jnp.where(is_valid, product, 0))
        increment = sigmoid(ops.project(gate, rms_norm(state, 0))) * ops.project(output, rms_norm(product, 0))
        if dropout_scale is not None:
            increment *= ops.flatten(jnp.broadcast_to(dropout_scale, z.shape))
        state += increment
    if feed_forward:
        input_kernel, output_kernel = feed_forward
        gates, values = jnp.split(ops.project(input_kernel, rms_norm(state, 0)), 2)
        state += ops.project(output_kernel, swiglu(gates, values))
    if not readout:
        return ops.unflatten(state), None, []

    bias_kernel, masks = readout
    normalized = rms_norm(state, 0)
    bias = ops.project(bias_kernel, normalized)
    normalized = ops.unflatten(normalized)
    sums = [upcast_to_float32(jnp.where(mask, normalized, 0)).sum(-1) for mask in masks]
    return ops.unflatten(state), ops.unflatten(bias), sums
