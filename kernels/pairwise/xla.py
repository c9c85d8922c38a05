"""The pair layer in plain JAX: the reference for the kernels, and the backend where none of them applies."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from shardgraph.kernels.numerics import get_matmul_precision
from shardgraph.kernels.pairwise.definition import MatrixOps, compute_epilogue, compute_prologue
from shardgraph.kernels.pairwise.layer import (
    EpilogueOutputs,
    FeedForward,
    GatedUpdate,
    PairLayer,
    Pairs,
    PrologueOutputs,
    Readout,
    ValidShape,
)


def run_prologue(
    z: Pairs,
    row_term: Float[Array, "#graphs #rows channels"],
    column_term: Float[Array, "#graphs #nodes channels"],
    kernels: Float[Array, "channels 4*channels"],
    valid_shape: ValidShape,
) -> PrologueOutputs:
    """Adds the node terms to `z`, and computes each operand of the 2-FWL product as `sigmoid(gate(z)) * value(z)`.

    Args:
        z: The pairs. The padding may hold anything.
        row_term: Added to every pair of its row.
        column_term: Added to every pair of its column.
        kernels: The left value, the right value, the left gate and the right gate, concatenated.
        valid_shape: Where the padding starts.
    """
    node_terms = expand_per_row(row_term), expand_per_column(column_term)
    is_valid = _make_valid_mask(valid_shape, z)
    return PrologueOutputs(*compute_prologue(_make_matrix_ops(z), is_valid, z, *node_terms, kernels.T))


def multiply_operands(left: Pairs, right: Pairs, valid_shape: ValidShape) -> Pairs:
    """Returns the 2-FWL product of unsharded operands that are zero in the padding."""
    return jnp.matmul(left, right, precision=get_matmul_precision(left.dtype))


def run_epilogue(
    z: Pairs,
    update: GatedUpdate | None,
    feed_forward: FeedForward | None,
    readout: Readout | None,
    valid_shape: ValidShape,
) -> EpilogueOutputs:
    """Applies `update`, `feed_forward` and `readout` to `z` in this order, and skips any that is None.

    The padding of `z` and of the product must be finite.
    """
    stages = _arrange_stages(update, feed_forward, readout)
    z, bias, sums = compute_epilogue(_make_matrix_ops(z), _make_valid_mask(valid_shape, z), z, *stages)
    return EpilogueOutputs(z, bias, jnp.stack(sums).transpose(2, 3, 0, 1).astype(z.dtype) if sums else None)


def _arrange_stages(update: GatedUpdate | None, feed_forward: FeedForward | None, readout: Readout | None) -> tuple:
    """Returns the arguments of `run_epilogue` in the layout that `compute_epilogue` takes."""
    dropout_scale = None
    if update and update.dropout_scale is not None:
        dropout_scale = expand_per_row(lax.stop_gradient(update.dropout_scale))
    return (
        update and (update.product, update.gate.T, update.output.T, dropout_scale),
        feed_forward and (jnp.concatenate([feed_forward.gate.T, feed_forward.value.T]), feed_forward.output.T),
        readout and (readout.bias.T, jnp.split(readout.masks, len(readout.masks))),
    )


def expand_per_row(x: Float[Array, "graphs rows channels"]) -> Float[Array, "channels graphs rows 1"]:
    return jnp.moveaxis(x, -1, 0)[:, :, :, None]


def expand_per_column(x: Float[Array, "graphs nodes channels"]) -> Float[Array, "channels graphs 1 nodes"]:
    return jnp.moveaxis(x, -1, 0)[:, :, None, :]


def project_channels(
    kernel: Float[Array, "outputs inputs"], x: Float[Array, "inputs pairs"]
) -> Float[Array, "outputs pairs"]:
    return jnp.matmul(kernel.astype(x.dtype), x, precision=get_matmul_precision(x.dtype))


def _make_matrix_ops(z: Pairs) -> MatrixOps:
    # A CPU's loops vectorize only along the last axis, and one row of a small graph is too short for that.
    return MatrixOps(lambda x: x.reshape(len(x), -1), lambda x: x.reshape(len(x), *z.shape[1:]), project_channels)


def _make_valid_mask(valid_shape: ValidShape, z: Pairs) -> Bool[Array, "1 graphs rows nodes"]:
    is_valid_row = jnp.arange(z.shape[2]) < valid_shape[:, :1]
    is_valid_column = jnp.arange(z.shape[3]) < valid_shape[:, 1:]
    return (is_valid_row[:, :, None] & is_valid_column[:, None, :])[None]


LAYER = PairLayer(run_prologue, multiply_operands, run_epilogue, is_fused=False)
