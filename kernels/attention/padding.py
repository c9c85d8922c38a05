"""Inputs as the kernels take them: padded to block multiples, with a key mask, and with zeros in masked keys."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels.attention.spec import AttentionSpec


def pad_to_blocks(
    q: Float[Array, "batch heads queries size"],
    k: Float[Array, "batch kv_heads keys size"],
    v: Float[Array, "batch kv_heads keys size"],
    bias: Float[Array, "batch heads queries keys"],
    key_mask: Bool[Array, "batch keys"] | None,
    block_queries: int,
    block_keys: int,
) -> tuple[Array, Array, Array, Array, Array]:
    """Pads to multiples of `block_queries` and `block_keys`, and returns `key_mask` as integers."""
    batch, _, queries, keys = bias.shape
    if key_mask is None:
        key_mask = jnp.ones((batch, keys), bool)
    else:
        # A weight of zero does not cancel NaN. The bias is far larger, so the kernels mask it as they go.
        k, v = (jnp.where(key_mask[:, None, :, None], x, 0) for x in (k, v))
    if bias.dtype not in (jnp.float32, jnp.bfloat16):
        bias = bias.astype(jnp.float32)

    unpadded, extra_queries, extra_keys = (0, 0), (0, -queries % block_queries), (0, -keys % block_keys)
    q = jnp.pad(q, (unpadded, unpadded, extra_queries, unpadded))
    k, v = (jnp.pad(x, (unpadded, unpadded, extra_keys, unpadded)) for x in (k, v))
    bias = jnp.pad(bias, (unpadded, unpadded, extra_queries, extra_keys))
    return q, k, v, bias, jnp.pad(key_mask.astype(jnp.int32), (unpadded, extra_keys))


def describe_padding_waste(spec: AttentionSpec, block_queries: int, block_keys: int) -> str | None:
    """Returns a reason to prefer XLA if under a quarter of the padded pairs would be valid."""
    padded_pairs = round_up(spec.queries, block_queries) * round_up(spec.keys, block_keys)
    is_wasteful = 4 * spec.queries * spec.keys < max(padded_pairs, 1)
    return "would work mostly on padding at this size" if is_wasteful else None
