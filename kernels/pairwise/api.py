"""The pair layer's backends, and its stages as functions of their own.

In those functions pairs are [channels, ...], and a kernel is [inputs, outputs]. Pairs are RMS-normalized over their
channels, with no learned scale, before they are projected. `implementation` and `interpret` are as in `edge_attention`.
"""

import math
from functools import partial
from importlib import import_module
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from shardgraph.common.arithmetic import ceil_div
from shardgraph.kernels.dispatch import REFERENCE, Backend, Choice, Interpret, Operation
from shardgraph.kernels.numerics import upcast_to_float32
from shardgraph.kernels.pairwise import xla
from shardgraph.kernels.pairwise.layer import FeedForward, GatedUpdate, PairLayer
from shardgraph.kernels.pairwise.spec import PairwiseSpec, make_benchmark_spec, make_samples

AnyPairs = Float[Array, "channels *pairs"]
SquareKernel = Float[Array, "channels channels"]

PAIR_LAYER = Operation(
    name="pair_layer",
    reference=xla.LAYER.run_stages,
    make_samples=make_samples,
    backends=(
        Backend("numba", platform="cpu", module="shardgraph.kernels.pairwise.numba_cpu", is_autotuned=False),
        Backend("pallas_tpu", platform="tpu", module="shardgraph.kernels.pairwise.pallas_tpu"),
        Backend("pallas_gpu", platform="gpu", module="shardgraph.kernels.pairwise.pallas_gpu"),
    ),
    make_benchmark_spec=make_benchmark_spec,
)
# The functions below view any array of pairs as one graph with rows of this length, which suits every backend.
_ROW_LENGTH = 128


def select_pair_layer(implementation: str, spec: PairwiseSpec, interpret: Interpret = False) -> PairLayer:
    """Returns the operations of the backend that `implementation` resolves to for `spec`."""
    if not spec.graphs * spec.rows * spec.nodes:
        return xla.LAYER
    name = PAIR_LAYER.choose(implementation, spec, interpret).implementation
    if name == REFERENCE:
        return xla.LAYER
    return import_module(PAIR_LAYER.get_backend(name).module).make_layer(interpret)


def pair_operands(
    z: AnyPairs,
    left: SquareKernel,
    left_gate: SquareKernel,
    right: SquareKernel,
    right_gate: SquareKernel,
    mask: Bool[Array, "..."],
    *,
    implementation: str = "auto",
    interpret: Interpret = False,
) -> tuple[AnyPairs, AnyPairs]:
    """Returns `mask * sigmoid(left_gate(z)) * left(z)` and `sigmoid(right_gate(z)) * right(z)`.

    Args:
        z: The pairs, with the channels first. Each projection reads them after RMSNorm over the channels.
        left: Projection of the left operand. Every projection is `[inputs, outputs]`.
        left_gate: Projection of its gate.
        right: Projection of the right operand.
        right_gate: Projection of its gate.
        mask: True for a valid pair. It is broadcast to `z.shape[1:]`.
        implementation: "auto", "xla", "numba", "pallas_tpu" or "pallas_gpu". A named backend never falls back.
        interpret: As in `edge_attention`.
    """
    layer, pairs, valid_shape = _prepare_call(z, implementation, interpret, has_prologue=True)
    node_terms = (jnp.zeros((1, length, len(z)), z.dtype) for length in pairs.shape[2:])
    kernels = jnp.concatenate([left, right, left_gate, right_gate], axis=1)
    _, a, b = layer.run_prologue(pairs, *node_terms, kernels, valid_shape)
    return jnp.where(jnp.broadcast_to(mask, z.shape[1:])[None], _restore_shape(a, z), 0), _restore_shape(b, z)


def pair_residual(
    z: AnyPairs,
    product: AnyPairs,
    gate: SquareKernel,
    output: SquareKernel,
    keep: Float[Array, "..."] | None = None,
    *,
    implementation: str = "auto",
    interpret: Interpret = False,
) -> AnyPairs:
    """Returns `z + keep * sigmoid(gate(z)) * output(product)`.

    Args:
        z: The pairs, with the channels first. Each projection reads them after RMSNorm over the channels.
        product: The matrix product of the operands, with the shape of `z`. It is normalized in the same way.
        gate: Projection of the gate, `[inputs, outputs]`.
        output: Projection of the product.
        keep: The dropout scale, which is broadcast to `z` and gets no gradient. None applies no dropout.
        implementation: "auto", "xla", "numba", "pallas_tpu" or "pallas_gpu". A named backend never falls back.
        interpret: As in `edge_attention`.
    """
    layer, pairs, valid_shape = _prepare_call(z, implementation, interpret, has_update=True)
    update = GatedUpdate(_view_as_graph(product), gate, output)
    updated = _restore_shape(layer.run_epilogue(pairs, update, None, None, valid_shape).z, z)
    if keep is None:
        return updated
    increment = upcast_to_float32(updated) - z
    return (z + jnp.broadcast_to(lax.stop_gradient(keep), z.shape) * increment).astype(z.dtype)


def pair_feed_forward(
    z: AnyPairs,
    gate: Float[Array, "channels hidden"],
    value: Float[Array, "channels hidden"],
    output: Float[Array, "hidden channels"],
    *,
    implementation: str = "auto",
    interpret: Interpret = False,
) -> AnyPairs:
    """Returns `z + output(silu(gate(z)) * value(z))`, a SwiGLU with its residual connection.

    Args:
        z: The pairs, with the channels first. Each projection reads them after RMSNorm over the channels.
        gate: Projection to the hidden channels that pass through SiLU.
        value: Projection to the hidden channels that they multiply.
        output: Projection back to the channels of `z`.
        implementation: "auto", "xla", "numba", "pallas_tpu" or "pallas_gpu". A named backend never falls back.
        interpret: As in `edge_attention`.
    """
    layer, pairs, valid_shape = _prepare_call(z, implementation, interpret, hidden=len(output))
    return _restore_shape(layer.run_epilogue(pairs, None, FeedForward(gate, value, output), None, valid_shape).z, z)


def choose_chains(
    implementation: str, *, channels: int, hidden: int, dtype: DTypeLike, pairs: int, interpret: Interpret = False
) -> dict[str, Choice]:
    """Returns the backend that each of the three functions above uses on one device, and why.

    Args:
        implementation: "auto", or the name of a backend.
        channels: Channels of the pairs.
        hidden: Hidden channels of `pair_feed_forward`.
        dtype: The dtype of the pairs.
        pairs: Number of pairs.
        interpret: As in `edge_attention`.
    """
    make_spec = partial(_make_spec, channels, dtype, pairs)
    specs = {
        "pair_operands": make_spec(has_prologue=True),
        "pair_residual": make_spec(has_update=True),
        "pair_feed_forward": make_spec(hidden=hidden),
    }
    return {name: PAIR_LAYER.choose(implementation, spec, interpret) for name, spec in specs.items()}


def _make_spec(channels: int, dtype: DTypeLike, pair_count: int, **stages: Any) -> PairwiseSpec:
    return PairwiseSpec(channels, jnp.dtype(dtype), 1, _count_rows(pair_count), _ROW_LENGTH, **stages)


def _prepare_call(z: Array, implementation: str, interpret: Interpret, **stages: Any) -> tuple[PairLayer, Array, Array]:
    """Returns the backend for `stages`, `z` as one graph, and that graph's valid shape."""
    layer = select_pair_layer(implementation, _make_spec(len(z), z.dtype, math.prod(z.shape[1:]), **stages), interpret)
    pairs = _view_as_graph(z)
    return layer, pairs, jnp.array([pairs.shape[2:]], jnp.int32)


def _count_rows(pair_count: int) -> int:
    return max(1, ceil_div(pair_count, _ROW_LENGTH))


def _view_as_graph(z: Array) -> Float[Array, "channels 1 rows nodes"]:
    pair_count = math.prod(z.shape[1:])
    padding = _count_rows(pair_count) * _ROW_LENGTH - pair_count
    return jnp.pad(z.reshape(len(z), pair_count), ((0, 0), (0, padding))).reshape(len(z), 1, -1, _ROW_LENGTH)


def _restore_shape(pairs: Array, z: Array) -> Array:
    """The inverse of `_view_as_graph(z)`."""
    return pairs.reshape(len(z), -1)[:, : math.prod(z.shape[1:])].reshape(z.shape)
