"""Attention with a bias for every pair of nodes."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Shaped

from shardgraph.kernels.attention import xla
from shardgraph.kernels.attention.spec import AttentionSpec, make_benchmark_spec, make_samples
from shardgraph.kernels.dispatch import Backend, Choice, Interpret, Operation
from shardgraph.kernels.numerics import as_mask

ATTENTION = Operation(
    name="edge_attention",
    reference=xla.compute_attention,
    make_samples=make_samples,
    backends=(
        Backend("pallas_tpu", platform="tpu", module="shardgraph.kernels.attention.pallas_tpu"),
        Backend("pallas_gpu", platform="gpu", module="shardgraph.kernels.attention.pallas_gpu"),
    ),
    make_benchmark_spec=make_benchmark_spec,
)


def edge_attention(
    q: Float[ArrayLike, "batch heads queries size"],
    k: Float[ArrayLike, "batch kv_heads keys size"],
    v: Float[ArrayLike, "batch kv_heads keys size"],
    bias: Float[ArrayLike, "batch heads queries keys"],
    key_mask: Shaped[ArrayLike, "batch keys"] | None = None,
    *,
    implementation: str = "auto",
    interpret: Interpret = False,
) -> Float[Array, "batch heads queries size"]:
    """Computes `softmax(q·k / sqrt(size) + bias) · v` over the valid keys, and zeros where there is none.

    Args:
        q: Queries. Head `h` reads key head `h // (heads // kv_heads)`.
        k: Keys.
        v: Values. The result has the common type of q, k and v.
        bias: Added to the scaled logits; -inf excludes a pair. It may be wider than q.
        key_mask: True for a valid key. Nothing that a masked key holds in k, v or bias, NaN included,
            reaches the result or the gradients.
        implementation: "auto", "xla", "pallas_tpu" or "pallas_gpu". A named backend never falls back.
        interpret: True, or the interpreter's own parameters, runs a Pallas kernel in an interpreter, on any device.

    Raises:
        BackendError: The backend does not exist, or cannot run this call here.
        ValueError: The shapes or types do not fit together.
    """
    q, k, v, bias = (jnp.asarray(x) for x in (q, k, v, bias))
    key_mask = None if key_mask is None else as_mask(key_mask, "key_mask")
    _check_inputs(q, k, v, bias, key_mask)
    dtype = jnp.result_type(q, k, v)
    choice = choose_attention(
        implementation,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        head_size=q.shape[3],
        dtype=dtype,
        queries=q.shape[2],
        keys=k.shape[2],
        batch=q.shape[0],
        interpret=interpret,
    )
    if bias.size == 0:
        return jnp.zeros_like(q, dtype)
    attend = ATTENTION.get_function(choice.implementation, interpret)
    return attend(q.astype(dtype), k.astype(dtype), v.astype(dtype), bias, key_mask)


def choose_attention(
    implementation: str,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike,
    queries: int,
    keys: int,
    batch: int = 1,
    interpret: Interpret = False,
) -> Choice:
    """Returns the backend that `edge_attention` uses at these sizes on one device, and why.

    "auto" takes a kernel only once it has matched the reference on this process's device, and been faster.
    The answer is cached, and may be asked for while tracing.

    Args:
        implementation: "auto", or the name of a backend.
        heads: Number of query heads.
        kv_heads: Number of key and value heads.
        head_size: Channels of each head.
        dtype: The dtype of the queries, keys and values.
        queries: Number of queries in each graph.
        keys: Number of keys in each graph.
        batch: Number of graphs.
        interpret: As in `edge_attention`.

    Raises:
        BackendError: The backend does not exist, or cannot run these sizes here.
    """
    spec = AttentionSpec(heads, kv_heads, head_size, jnp.dtype(dtype), queries, keys, batch)
    return ATTENTION.choose(implementation, spec, interpret)


def _check_inputs(q: Array, k: Array, v: Array, bias: Array, key_mask: Array | None) -> None:
    for name, x in {"q": q, "k": k, "v": v, "bias": bias}.items():
        if x.ndim != 4:
            raise ValueError(f"{name} must have 4 axes, batch and heads first; got the shape {x.shape}")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"{name} must be floating-point; got {x.dtype}")
    batch, heads, queries, size = q.shape
    kv_heads, keys = k.shape[1:3]
    for name, array, axes, shape in [
        ("k", k, "batch, kv_heads, keys, size", (batch, kv_heads, keys, size)),
        ("v", v, "batch, kv_heads, keys, size", (batch, kv_heads, keys, size)),
        ("bias", bias, "batch, heads, queries, keys", (batch, heads, queries, keys)),
        ("key_mask", key_mask, "batch, keys", (batch, keys)),
    ]:
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must have the shape [{axes}] = {shape}; got {array.shape}")
