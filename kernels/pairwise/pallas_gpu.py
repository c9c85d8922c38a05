"""The Mosaic GPU backend of the pair layer: it arranges each kernel's arrays and defines the custom VJPs."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from shardgraph.kernels import mosaic_gpu
from shardgraph.kernels.dispatch import Interpret, Kernel
from shardgraph.kernels.mosaic_gpu import WGMMA_ROWS
from shardgraph.kernels.pairwise import gpu_tiles, xla
from shardgraph.kernels.pairwise.autodiff import define_prologue_vjp, define_vjp
from shardgraph.kernels.pairwise.gpu_parameters import SLICE_WIDTH, pack_group, pad_width, unpack_group
from shardgraph.kernels.pairwise.gpu_pipeline import TileProgram, run_tiles
from shardgraph.kernels.pairwise.gpu_tiles import OPERAND_NAMES
from shardgraph.kernels.pairwise.layer import (
    EpilogueOutputs,
    FeedForward,
    GatedUpdate,
    PairLayer,
    PrologueOutputs,
    Readout,
)
from shardgraph.kernels.pairwise.spec import PairwiseSpec

_MAX_CHANNELS = 128


@cache
def make_layer(interpret: Interpret) -> PairLayer:
    return PairLayer(
        define_prologue_vjp(partial(_run_prologue, interpret), partial(_run_prologue_backward, interpret)),
        xla.multiply_operands,
        define_vjp(xla.run_epilogue, partial(_run_epilogue, interpret), partial(_run_epilogue_backward, interpret)),
    )


def _pack_operand_kernels(kernels: Array) -> dict[str, Array]:
    """Returns a group with the value and the gate of each operand."""
    matrices = jnp.split(kernels, 4, axis=1)
    return {name: pack_group(matrices[index::2], pad_width(len(kernels))) for index, name in enumerate(OPERAND_NAMES)}


def _run_prologue(
    interpret: Interpret, z: Array, row_term: Array, column_term: Array, kernels: Array, valid_shape: Array
) -> PrologueOutputs:
    program = TileProgram(
        "pair_prologue",
        gpu_tiles.run_prologue,
        valid_shape,
        parameters=_pack_operand_kernels(kernels),
        pair_inputs={"z": z},
        pair_outputs=dict.fromkeys(("z_out", "left", "right"), len(z)),
        row_inputs={"row_term": row_term},
        column_inputs={"column_term": column_term},
    )
    return PrologueOutputs(*run_tiles(program, interpret).pairs.values())


def _run_prologue_backward(interpret: Interpret, cotangents: PrologueOutputs, z: Array, *residuals: Array) -> tuple:
    _, _, kernels, valid_shape = residuals
    program = TileProgram(
        "pair_prologue_backward",
        gpu_tiles.run_prologue_backward,
        valid_shape,
        parameters=_pack_operand_kernels(kernels),
        pair_inputs={"z": z, "dz_out": cotangents.z, "dleft": cotangents.left, "dright": cotangents.right},
        pair_outputs={"dz": len(z)},
        row_sum_count=1,
        has_column_sum=True,
        buffer_count=1,
        has_parameter_gradients=True,
    )
    pairs, row_sums, column_sum, gradients = run_tiles(program, interpret)
    assert row_sums is not None
    dvalues, dgates = zip(*(unpack_group(gradients[name], (len(z), len(z))) for name in OPERAND_NAMES), strict=True)
    dkernels = jnp.concatenate([*dvalues, *dgates], axis=1)
    return pairs["dz"], row_sums[:, :, 0], column_sum, dkernels, None


def _make_epilogue_program(
    z: Array, update: GatedUpdate | None, feed_forward: FeedForward | None, readout: Readout | None, valid_shape: Array
) -> TileProgram:
    parameters, pair_inputs, pair_outputs, row_inputs = {}, {"z": z}, {"z_out": len(z)}, {}
    if update:
        parameters["update"] = pack_group([update.gate, update.output], pad_width(len(z)))
        pair_inputs["product"] = update.product
        if update.dropout_scale is not None:
            row_inputs["dropout_scale"] = update.dropout_scale
    if feed_forward:
        parameters["feed_forward"] = pack_group([feed_forward.gate, feed_forward.value, feed_forward.output.T])
    if readout:
        parameters["readout"] = pack_group([readout.bias])
        pair_outputs["bias"] = readout.bias.shape[1]
    masks = list(readout.masks) if readout else []
    return TileProgram(
        "pair_epilogue",
        gpu_tiles.run_epilogue,
        valid_shape,
        parameters,
        pair_inputs,
        pair_outputs,
        masks,
        row_inputs,
        row_sum_count=len(masks),
    )


def _run_epilogue(interpret: Interpret, *inputs: Any) -> EpilogueOutputs:
    pairs, row_sums, *_ = run_tiles(_make_epilogue_program(*inputs), interpret)
    sums = None if row_sums is None else row_sums.astype(mosaic_gpu.DTYPE)
    return EpilogueOutputs(pairs["z_out"], pairs.get("bias"), sums)


def _run_epilogue_backward(interpret: Interpret, cotangents: EpilogueOutputs, *inputs: Any) -> tuple:
    z, update, feed_forward, readout, _ = inputs
    forward = _make_epilogue_program(*inputs)
    pair_inputs, row_inputs = forward.pair_inputs | {"dz_out": cotangents.z}, dict(forward.row_inputs)
    if cotangents.bias is not None and cotangents.sums is not None:
        pair_inputs["dbias"] = cotangents.bias
        row_inputs |= {f"dsum_{index}": dsum for index, dsum in enumerate(jnp.unstack(cotangents.sums, axis=2))}
    program = replace(
        forward,
        name="pair_epilogue_backward",
        run_tile=gpu_tiles.run_epilogue_backward,
        pair_inputs=pair_inputs,
        pair_outputs={f"d{name}": len(z) for name in forward.pair_inputs},
        row_inputs=row_inputs,
        row_sum_count=0,
        buffer_count=2,
        has_parameter_gradients=True,
    )
    pairs, _, _, gradients = run_tiles(program, interpret)
    dupdate = dfeed_forward = dreadout = None
    if update:
        dupdate = GatedUpdate(pairs["dproduct"], *unpack_group(gradients["update"], update.gate.shape))
    if feed_forward:
        dgate, dvalue, doutput = unpack_group(gradients["feed_forward"], feed_forward.gate.shape)
        dfeed_forward = FeedForward(dgate, dvalue, doutput.T)
    if readout:
        dreadout = readout._replace(bias=unpack_group(gradients["readout"], readout.bias.shape)[0])
    return pairs["dz"], dupdate, dfeed_forward, dreadout, None


def _get_unsupported_reason(spec: PairwiseSpec) -> str | None:
    if spec.dtype != mosaic_gpu.DTYPE:
        return f"takes bfloat16, not {spec.dtype}"
    if spec.channels > _MAX_CHANNELS:
        return f"takes up to {_MAX_CHANNELS} channels, not {spec.channels}"
    if spec.hidden > 2 * pad_width(spec.channels):
        return f"takes up to {2 * pad_width(spec.channels)} hidden channels at this width, not {spec.hidden}"
    if spec.heads > SLICE_WIDTH:
        return f"takes up to {SLICE_WIDTH} heads, not {spec.heads}"
    return None


def _make_verification_spec(spec: PairwiseSpec) -> PairwiseSpec:
    """Returns rows that are shorter than a tile, or else several tiles, with blocks that refill their pipelines."""
    graphs, nodes = (96, 40) if spec.nodes < WGMMA_ROWS else (6, 192)
    return replace(spec, graphs=graphs, rows=nodes, nodes=nodes)


def _run_layer(*, interpret: Interpret, **inputs: Array) -> dict[str, Any]:
    return make_layer(interpret).run_stages(**inputs)


KERNELS = {"pair_layer": Kernel(_run_layer, _get_unsupported_reason, _make_verification_spec)}
