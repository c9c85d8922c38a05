"""Attention in plain JAX: the reference for the kernels, and the backend on the CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shardgraph.kernels.numerics import get_accumulator_dtype, get_matmul_precision


def compute_attention(
    q: Float[Array, "batch heads queries size"],
    k: Float[Array, "batch kv_heads keys size"],
    v: Float[Array, "batch kv_heads keys size"],
    bias: Float[Array, "batch heads queries keys"],
    key_mask: Bool[Array, "batch keys"] | None,
) -> Float[Array, "batch heads queries size"]:
    batch, heads, queries, size = q.shape
    kv_heads, keys = k.shape[1:3]
    accumulator_dtype = get_accumulator_dtype(q.dtype)

    def multiply(subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(
            subscripts, left, right, precision=get_matmul_precision(q.dtype), preferred_element_type=accumulator_dtype
        )

    if key_mask is not None:
        # A weight of zero does not cancel NaN, in this pass or the backward one.
        k, v = (jnp.where(key_mask[:, None, :, None], x, 0) for x in (k, v))

    # Heads that share keys become extra query rows, so that k and v are never repeated.
    rows = (batch, kv_heads, heads // kv_heads * queries)
    logits = multiply("bhqd,bhkd->bhqk", q.reshape(*rows, size), k) * size**-0.5
    logits += bias.reshape(*rows, keys).astype(accumulator_dtype)
    if key_mask is not None:
        logits = jnp.where(key_mask[:, None, None, :], logits, -jnp.inf)

    # The maximum is finite even in a row of -inf, whose weights and sum are then zero.
    row_max = jnp.max(jax.lax.stop_gradient(logits), axis=-1, keepdims=True, initial=jnp.finfo(accumulator_dtype).min)
    weights = jnp.exp(logits - row_max)
    row_sum = weights.sum(axis=-1, keepdims=True)
    output = multiply("bhqk,bhkd->bhqd", weights.astype(v.dtype), v) / jnp.where(row_sum == 0, 1, row_sum)
    return output.reshape(q.shape).astype(q.dtype)
