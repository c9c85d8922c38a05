"""The Numba backend of the pair layer: it arranges each CPU kernel's arrays and defines the custom VJPs."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from shardgraph.common.arithmetic import ceil_div, round_up
from shardgraph.kernels.cpu.abi import LANE_COUNT, TILE_STRIDE, KernelId
from shardgraph.kernels.cpu.library import call_kernel
from shardgraph.kernels.dispatch import Interpret, Kernel
from shardgraph.kernels.pairwise import xla
from shardgraph.kernels.pairwise.autodiff import define_prologue_vjp, define_vjp
from shardgraph.kernels.pairwise.layer import (
    EpilogueOutputs,
    FeedForward,
    GatedUpdate,
    PairLayer,
    PrologueOutputs,
    Readout,
)
from shardgraph.kernels.pairwise.spec import PairwiseSpec

# Each task has partial sums of its own. The tasks depend only on the shapes, so any number of cores gives one result.
_MIN_TASK_PAIRS = 4096
_MIN_TASK_ROWS = 16
_MAX_TASK_COUNT = 256
_SCRATCH_TILE_COUNT = 11
# XLA's matrix product is as fast beyond this.
_MAX_PRODUCT_NODES = 256


@cache
def make_layer(interpret: Interpret = False) -> PairLayer:
    """`interpret` applies only to Pallas."""
    return PairLayer(
        define_prologue_vjp(_run_prologue, _run_prologue_backward),
        _multiply_operands,
        define_vjp(xla.run_epilogue, _run_epilogue, _run_epilogue_backward),
    )


def _plan_tasks(z: Array) -> tuple[int, int]:
    """Returns the rows of a task, and the number of tasks."""
    _, graph_count, row_count, node_count = z.shape
    task_pairs = max(_MIN_TASK_PAIRS, graph_count * row_count * node_count // _MAX_TASK_COUNT)
    tasks_per_graph = ceil_div(row_count, max(_MIN_TASK_ROWS, task_pairs // node_count))
    task_rows = ceil_div(row_count, tasks_per_graph)
    return task_rows, graph_count * ceil_div(row_count, task_rows)


def _call_pair_kernel(
    kernel_id: KernelId,
    valid_shape: Array,
    z: Array,
    inputs: Sequence[Array | None],
    output_shapes: Sequence[tuple[int, ...]],
    projected_channels: int,
    stage_sizes: Sequence[int] = (),
) -> list[Array]:
    """`projected_channels` is the number of channels that the kernel projects to at once."""
    task_rows, task_count = _plan_tasks(z)
    padded_channels = round_up(len(z), LANE_COUNT)
    return call_kernel(
        kernel_id,
        [valid_shape.astype(jnp.int32), z, *inputs],
        output_shapes,
        [*z.shape, task_rows, padded_channels, *stage_sizes],
        task_count=task_count,
        scratch_floats=(_SCRATCH_TILE_COUNT * (padded_channels + 1) + projected_channels) * TILE_STRIDE,
        multiply_adds=z.size * max(projected_channels, 2 * len(z)),
    )


def _run_prologue(z: Array, row_term: Array, column_term: Array, kernels: Array, valid_shape: Array) -> PrologueOutputs:
    inputs = row_term, column_term.mT, kernels
    outputs = _call_pair_kernel(KernelId.PAIR_PROLOGUE, valid_shape, z, inputs, [z.shape] * 3, 4 * len(z))
    return PrologueOutputs(*(output.astype(z.dtype) for output in outputs))


def _run_prologue_backward(cotangents: PrologueOutputs, z: Array, *residuals: Array) -> tuple:
    _, _, kernels, valid_shape = residuals
    channels, graph_count, row_count, node_count = z.shape
    _, task_count = _plan_tasks(z)
    padded_channels = round_up(channels, LANE_COUNT)
    shapes = [
        z.shape,
        (graph_count, row_count, padded_channels),
        (task_count // graph_count, graph_count, node_count, padded_channels),
        (task_count, 4 * channels, padded_channels),
    ]
    dz, drow_term, dcolumn_terms, dkernels = _call_pair_kernel(
        KernelId.PAIR_PROLOGUE_BACKWARD, valid_shape, z, [kernels, *cotangents], shapes, 4 * channels
    )
    return dz, drow_term[..., :channels], dcolumn_terms.sum(0)[..., :channels], dkernels.sum(0)[:, :channels].T, None


def _call_epilogue_kernel(
    kernel_id: KernelId, inputs: tuple, cotangents: Sequence[Array | None], output_shapes: Sequence[tuple[int, ...]]
) -> list[Array]:
    z, update, feed_forward, readout, valid_shape = inputs
    product, gate, output, dropout_scale = update or [None] * 4
    bias, masks = readout or [None] * 2
    hidden_kernels: list[Array | None] = [None] * 2
    if feed_forward:
        hidden_kernels = [jnp.concatenate([feed_forward.gate, feed_forward.value], axis=1), feed_forward.output]
    hidden, heads = _get_stage_sizes(feed_forward, readout)
    arrays = [product, dropout_scale, masks, gate, output, *hidden_kernels, bias, *cotangents]
    stage_sizes = update is not None, dropout_scale is not None, hidden, heads
    return _call_pair_kernel(kernel_id, valid_shape, z, arrays, output_shapes, 3 * hidden + heads, stage_sizes)


def _get_stage_sizes(feed_forward: FeedForward | None, readout: Readout | None) -> tuple[int, int]:
    return len(feed_forward.output) if feed_forward else 0, readout.bias.shape[1] if readout else 0


def _run_epilogue(*inputs: Any) -> EpilogueOutputs:
    z, _, feed_forward, readout, _ = inputs
    _, heads = _get_stage_sizes(feed_forward, readout)
    shapes = [z.shape, (heads, *z.shape[1:]), (*z.shape[1:3], 2 if readout else 0, len(z))]
    outputs = _call_epilogue_kernel(KernelId.PAIR_EPILOGUE, inputs, (), shapes)
    return EpilogueOutputs(*(output.astype(z.dtype) for output in outputs[: 3 if readout else 1]))


def _run_epilogue_backward(cotangents: EpilogueOutputs, *inputs: Any) -> tuple:
    z, update, feed_forward, readout, _ = inputs
    channels, (hidden, heads) = len(z), _get_stage_sizes(feed_forward, readout)
    row_counts = [channels, channels, hidden, hidden, hidden, heads]
    shapes = [
        z.shape,
        z.shape if update else (0,),
        (_plan_tasks(z)[1], sum(row_counts), round_up(channels, LANE_COUNT)),
    ]
    dz, dproduct, gradients = _call_epilogue_kernel(KernelId.PAIR_EPILOGUE_BACKWARD, inputs, cotangents, shapes)
    dupdate_gate, dupdate_output, dgate, dvalue, doutput, dbias = lax.split(gradients.sum(0)[:, :channels], row_counts)
    return (
        dz,
        update and GatedUpdate(dproduct, dupdate_gate.T, dupdate_output.T),
        feed_forward and FeedForward(dgate.T, dvalue.T, doutput),
        readout and readout._replace(bias=dbias.T),
        None,
    )


def _multiply_operands(left: Array, right: Array, valid_shape: Array) -> Array:
    if left.shape[-1] > _MAX_PRODUCT_NODES:
        return xla.multiply_operands(left, right, valid_shape)
    return define_vjp(xla.multiply_operands, _run_product, _run_product_backward)(left, right, valid_shape)


def _run_product(
    left: Array, right: Array, valid_shape: Array, *, transposes_left: bool = False, transposes_right: bool = False
) -> Array:
    channels, graph_count, _, node_count = left.shape
    tile_size = round_up(node_count, LANE_COUNT) * TILE_STRIDE
    (product,) = call_kernel(
        KernelId.PAIR_PRODUCT,
        [valid_shape.astype(jnp.int32), left, right],
        [left.shape],
        [graph_count, node_count, transposes_left, transposes_right, tile_size],
        task_count=channels * graph_count,
        scratch_floats=3 * tile_size,
        multiply_adds=left.size * node_count,
    )
    return product.astype(left.dtype)


def _run_product_backward(cotangent: Array, left: Array, right: Array, valid_shape: Array) -> tuple:
    dleft = _run_product(cotangent, right, valid_shape, transposes_right=True)
    return dleft, _run_product(left, cotangent, valid_shape, transposes_left=True), None


def _get_unsupported_reason(spec: PairwiseSpec) -> str | None:
    return None if spec.dtype in (jnp.float32, jnp.bfloat16) else f"takes float32 or bfloat16, not {spec.dtype}"


def _make_verification_spec(spec: PairwiseSpec) -> PairwiseSpec:
    """The same machine code serves every size, dtype and stage, so one verification with all of them is enough."""
    return PairwiseSpec(5, jnp.dtype("float32"), 2, 19, 19, True, True, True, hidden=10, heads=3)


def _run_layer(*, interpret: Interpret, **inputs: Array) -> dict[str, Any]:
    return make_layer().run_stages(**inputs)


KERNELS = {"pair_layer": Kernel(_run_layer, _get_unsupported_reason, _make_verification_spec)}
