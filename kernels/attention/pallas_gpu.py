"""The Mosaic GPU backend of `edge_attention`: pads to block multiples and defines the custom VJP."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.attention.gpu_kernels import KernelConfig, run_backward, run_forward
from shardgraph.kernels.attention.padding import describe_padding_waste, pad_to_blocks
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.dispatch import Interpret, Kernel
from shardgraph.kernels.mosaic_gpu import WGMMA_ROWS

_HEAD_SIZES = (16, 32, 64)


def compute_attention(
    q: Float[Array, "batch heads queries size"],
    k: Float[Array, "batch kv_heads keys size"],
    v: Float[Array, "batch kv_heads keys size"],
    bias: Float[Array, "batch heads queries keys"],
    key_mask: Bool[Array, "batch keys"] | None,
    *,
    interpret: Interpret,
) -> Float[Array, "batch heads queries size"]:
    batch, heads, queries, size = q.shape
    config = KernelConfig(size**-0.5, heads // k.shape[1], heads, interpret)
    *vectors, bias, mask = pad_to_blocks(q, k, v, bias, key_mask, WGMMA_ROWS, WGMMA_ROWS)
    extra = min(x for x in _HEAD_SIZES if x >= size) - size
    q, k, v = (jnp.pad(jax.lax.collapse(x, 0, 2), ((0, 0), (0, 0), (0, extra))) for x in vectors)
    output = _attend(config, q, k, v, jax.lax.collapse(bias, 0, 2), mask)
    return output[:, :queries, :size].reshape(batch, heads, queries, size)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: KernelConfig, *inputs: Array) -> Array:
    return _attend_forward(config, *inputs)[0]


def _attend_forward(config: KernelConfig, *inputs: Array) -> tuple[Array, tuple]:
    results = run_forward(config, *inputs)
    return results[0].astype(mosaic_gpu.DTYPE), (inputs, results)


def _attend_backward(config: KernelConfig, residuals: tuple, cotangent: Array) -> tuple:
    (q, k, *_), results = residuals
    *key_gradients, dbias = run_backward(config, residuals[0], results, cotangent)
    dk, dv = (x.reshape(len(k), config.group, *k.shape[1:]).sum(1).astype(k.dtype) for x in key_gradients)
    # A block has only some of the keys, so this sum over all of them is left to XLA.
    grouped_dbias = dbias.astype(k.dtype).reshape(len(k), -1, k.shape[1])
    dq = jnp.matmul(grouped_dbias, k, preferred_element_type=jnp.float32).reshape(q.shape) * config.scale
    return dq.astype(q.dtype), dk, dv, dbias, None


_attend.defvjp(_attend_forward, _attend_backward)


def _get_unsupported_reason(spec: AttentionSpec) -> str | None:
    if spec.dtype != mosaic_gpu.DTYPE:
        return f"takes bfloat16, not {spec.dtype}"
    if spec.head_size > _HEAD_SIZES[-1]:
        return f"takes heads of up to {_HEAD_SIZES[-1]} channels, not {spec.head_size}"
    return None


def _make_verification_spec(spec: AttentionSpec) -> AttentionSpec:
    """The same width of block, more steps than the pipeline has stages, and some padding."""
    kv_heads, group = min(spec.kv_heads, 2), min(spec.heads // spec.kv_heads, 2)
    key_blocks = 7 if round_up(spec.keys, WGMMA_ROWS) % (2 * WGMMA_ROWS) else 14
    queries, keys = 4 * WGMMA_ROWS - 1, key_blocks * WGMMA_ROWS - 1
    return replace(spec, heads=kv_heads * group, kv_heads=kv_heads, queries=queries, keys=keys, batch=2)


_get_inefficiency_reason = partial(describe_padding_waste, block_queries=WGMMA_ROWS, block_keys=WGMMA_ROWS)
KERNELS = {
    "edge_attention": Kernel(
        compute_attention, _get_unsupported_reason, _make_verification_spec, _get_inefficiency_reason
    )
}
