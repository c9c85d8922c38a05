"""The Pallas TPU backend of `edge_attention`: pads to block multiples and defines the custom VJP."""

import dataclasses
import functools

import jax
from jaxtyping import Array, Bool, Float

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels.attention.padding import describe_padding_waste, pad_to_blocks
from shardgraph.kernels.attention.spec import AttentionSpec
from shardgraph.kernels.attention.tpu_backward import run_backward
from shardgraph.kernels.attention.tpu_blocks import Blocks, choose_blocks
from shardgraph.kernels.attention.tpu_forward import run_forward
from shardgraph.kernels.dispatch import BackendError, Interpret, Kernel
from shardgraph.kernels.mosaic_tpu import DTYPES, get_vmem_budget


def compute_attention(
    q: Float[Array, "batch heads queries size"],
    k: Float[Array, "batch kv_heads keys size"],
    v: Float[Array, "batch kv_heads keys size"],
    bias: Float[Array, "batch heads queries keys"],
    key_mask: Bool[Array, "batch keys"] | None,
    *,
    interpret: Interpret,
) -> Float[Array, "batch heads queries size"]:
    _, heads, queries, head_size = q.shape
    kv_heads, keys = k.shape[1:3]
    blocks = _choose_blocks(AttentionSpec(heads, kv_heads, head_size, q.dtype, queries, keys))
    *padded, mask = pad_to_blocks(q, k, v, bias, key_mask, blocks.queries, blocks.keys)
    attend, inputs = functools.partial(_attend, blocks, interpret), (*padded, mask[:, None, :])
    if interpret is True:
        # Each step of the plain interpreter costs time in proportion to the arrays' total size, so a
        # batch in one call would take quadratic time.
        output = jax.lax.map(lambda graph: attend(*(x[None] for x in graph))[0], inputs)
    else:
        output = attend(*inputs)
    return output[:, :, :queries]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(blocks: Blocks, interpret: Interpret, *inputs: Array) -> Array:
    return _attend_forward(blocks, interpret, *inputs)[0]


def _attend_forward(blocks: Blocks, interpret: Interpret, *inputs: Array) -> tuple[Array, tuple]:
    q, k, v, bias, mask = inputs
    output, row_max, row_sum = run_forward(q, k, v, bias, mask, blocks, interpret)
    return output, (inputs, output, row_max, row_sum)


def _attend_backward(blocks: Blocks, interpret: Interpret, residuals: tuple, doutput: Array) -> tuple:
    inputs, output, row_max, row_sum = residuals
    return *run_backward(inputs, output, row_max, row_sum, doutput, blocks, interpret), None


_attend.defvjp(_attend_forward, _attend_backward)


def _choose_blocks(spec: AttentionSpec) -> Blocks:
    if spec.dtype not in DTYPES:
        raise BackendError(f"takes float32 or bfloat16, not {spec.dtype}")
    budget = get_vmem_budget()
    blocks = choose_blocks(spec.queries, spec.keys, spec.head_size, spec.dtype, budget)
    if blocks is None:
        raise BackendError(f"cannot fit heads of size {spec.head_size} in {budget >> 20} MiB of VMEM")
    return blocks


def _get_unsupported_reason(spec: AttentionSpec) -> str | None:
    try:
        _choose_blocks(spec)
    except BackendError as error:
        return str(error)
    return None


def _get_inefficiency_reason(spec: AttentionSpec) -> str | None:
    blocks = _choose_blocks(spec)
    return describe_padding_waste(spec, blocks.queries, blocks.keys)


def _make_verification_spec(spec: AttentionSpec) -> AttentionSpec:
    """Two steps along each axis of the grid exercise all that more would."""
    blocks = _choose_blocks(spec)
    kv_heads, group = min(spec.kv_heads, 2), min(spec.heads // spec.kv_heads, 2)
    return dataclasses.replace(
        spec,
        batch=2,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        # One less than a block multiple: sizes with the same blocks share a verification, which still has padding.
        queries=min(round_up(spec.queries, blocks.queries), 2 * blocks.queries) - 1,
        keys=min(round_up(spec.keys, blocks.keys), 2 * blocks.keys) - 1,
    )


KERNELS = {
    "edge_attention": Kernel(
        compute_attention, _get_unsupported_reason, _make_verification_spec, _get_inefficiency_reason
    )
}
