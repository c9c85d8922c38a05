"""The Pallas TPU backend of the pair layer. Its kernels apply the equations of `definition.py`, and their VJPs."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from shardgraph.common.arithmetic import round_up
from shardgraph.kernels.dispatch import Interpret, Kernel
from shardgraph.kernels.mosaic_tpu import DTYPES, SUBLANES, get_vmem_budget
from shardgraph.kernels.pairwise import xla
from shardgraph.kernels.pairwise.autodiff import define_prologue_vjp, define_vjp
from shardgraph.kernels.pairwise.definition import MatrixOps, compute_epilogue, compute_prologue
from shardgraph.kernels.pairwise.layer import (
    EpilogueOutputs,
    FeedForward,
    GatedUpdate,
    PairLayer,
    PrologueOutputs,
    Readout,
)
from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.kernels.pairwise.tpu_blocks import Blocks, choose_blocks
from shardgraph.kernels.pairwise.tpu_pipeline import BlockProgram, Layout, Operand, run_backward, run_forward

_MASK_NAMES = ("mask_0", "mask_1")
_SUM_NAMES = ("sum_0", "sum_1")


@cache
def make_layer(interpret: Interpret) -> PairLayer:
    return PairLayer(
        define_prologue_vjp(partial(_run_prologue, interpret), partial(_run_prologue_backward, interpret)),
        xla.multiply_operands,
        define_vjp(xla.run_epilogue, partial(_run_epilogue, interpret), partial(_run_epilogue_backward, interpret)),
    )


def _make_prologue_program(
    z: Array, row_term: Array, column_term: Array, kernels: Array, valid_shape: Array
) -> BlockProgram:
    def run_block(ops: MatrixOps, is_valid: Array, blocks: dict[str, Array]) -> dict[str, Array]:
        return PrologueOutputs(*compute_prologue(ops, is_valid, **blocks))._asdict()

    inputs = {
        "z": Operand(Layout.PAIRS, z),
        "row_term": Operand(Layout.PER_ROW, row_term),
        "column_term": Operand(Layout.PER_COLUMN, column_term.mT),
        "kernel": Operand(Layout.PARAMETER, kernels.T),
    }
    outputs = dict.fromkeys(PrologueOutputs._fields, inputs["z"])
    return BlockProgram("pair_prologue", run_block, valid_shape, inputs, outputs, _get_blocks(z, 0))


def _run_prologue(interpret: Interpret, *inputs: Array) -> PrologueOutputs:
    return PrologueOutputs(**run_forward(_make_prologue_program(*inputs), interpret))


def _run_prologue_backward(interpret: Interpret, cotangents: PrologueOutputs, *inputs: Array) -> tuple:
    gradients = run_backward(_make_prologue_program(*inputs), cotangents._asdict(), (), interpret)
    return gradients["z"], gradients["row_term"], gradients["column_term"].mT, gradients["kernel"].T, None


def _make_epilogue_program(
    z: Array, update: GatedUpdate | None, feed_forward: FeedForward | None, readout: Readout | None, valid_shape: Array
) -> BlockProgram:
    def run_block(ops: MatrixOps, is_valid: Array, blocks: dict[str, Array]) -> dict[str, Array]:
        new_z, bias, sums = compute_epilogue(
            ops,
            is_valid,
            blocks["z"],
            update and [blocks.get(name) for name in GatedUpdate._fields],
            feed_forward and (blocks["hidden_input"], blocks["hidden_output"]),
            readout and (blocks["bias_kernel"], [blocks[name] != 0 for name in _MASK_NAMES]),
        )
        return {"z": new_z} if bias is None else {"z": new_z, "bias": bias, **dict(zip(_SUM_NAMES, sums, strict=True))}

    inputs = {"z": Operand(Layout.PAIRS, z)}
    outputs = dict(inputs)
    if update:
        inputs["product"] = Operand(Layout.PAIRS, update.product)
        inputs["gate"] = Operand(Layout.PARAMETER, update.gate.T)
        inputs["output"] = Operand(Layout.PARAMETER, update.output.T)
        if update.dropout_scale is not None:
            inputs["dropout_scale"] = Operand(Layout.PER_ROW, update.dropout_scale)
    if feed_forward:
        inputs["hidden_input"] = Operand(Layout.PARAMETER, jnp.concatenate([feed_forward.gate.T, feed_forward.value.T]))
        inputs["hidden_output"] = Operand(Layout.PARAMETER, feed_forward.output.T)
    if readout:
        head_count = readout.bias.shape[1]
        inputs["bias_kernel"] = Operand(
            Layout.PARAMETER, jnp.pad(readout.bias.T, ((0, -head_count % SUBLANES), (0, 0)))
        )
        inputs |= {
            name: Operand(Layout.MASK, mask.astype(z.dtype))
            for name, mask in zip(_MASK_NAMES, readout.masks, strict=True)
        }
        outputs["bias"] = Operand(Layout.PAIRS, jax.ShapeDtypeStruct((head_count, *z.shape[1:]), z.dtype))
        outputs |= dict.fromkeys(
            _SUM_NAMES, Operand(Layout.PER_ROW, jax.ShapeDtypeStruct((*z.shape[1:3], len(z)), z.dtype))
        )
    blocks = _get_blocks(z, len(feed_forward.output) if feed_forward else 0)
    return BlockProgram("pair_epilogue", run_block, valid_shape, inputs, outputs, blocks)


def _run_epilogue(interpret: Interpret, *inputs: Any) -> EpilogueOutputs:
    outputs = run_forward(_make_epilogue_program(*inputs), interpret)
    if "bias" not in outputs:
        return EpilogueOutputs(outputs["z"])
    sums = jnp.stack([outputs[name] for name in _SUM_NAMES], axis=2)
    return EpilogueOutputs(outputs["z"], outputs["bias"], sums.astype(outputs["z"].dtype))


def _run_epilogue_backward(interpret: Interpret, cotangents: EpilogueOutputs, *inputs: Any) -> tuple:
    _, update, feed_forward, readout, _ = inputs
    named_cotangents = cotangents._asdict()
    if cotangents.sums is not None:
        named_cotangents |= zip(_SUM_NAMES, jnp.unstack(cotangents.sums, axis=2), strict=True)
    gradients = run_backward(
        _make_epilogue_program(*inputs), named_cotangents, ("dropout_scale", *_MASK_NAMES), interpret
    )
    dupdate = dfeed_forward = dreadout = None
    if update:
        dupdate = GatedUpdate(gradients["product"], gradients["gate"].T, gradients["output"].T)
    if feed_forward:
        dgate, dvalue = jnp.split(gradients["hidden_input"], 2)
        dfeed_forward = FeedForward(dgate.T, dvalue.T, gradients["hidden_output"].T)
    if readout:
        dreadout = readout._replace(bias=gradients["bias_kernel"][: readout.bias.shape[1]].T)
    return gradients["z"], dupdate, dfeed_forward, dreadout, None


def _get_blocks(z: Array, hidden: int) -> Blocks:
    blocks = choose_blocks(z.shape[3], len(z), hidden, z.dtype, get_vmem_budget())
    assert blocks, "_get_unsupported_reason checks the budget"
    return blocks


def _choose_spec_blocks(spec: PairwiseSpec) -> Blocks | None:
    return choose_blocks(spec.nodes, spec.channels, spec.hidden, spec.dtype, get_vmem_budget())


def _get_unsupported_reason(spec: PairwiseSpec) -> str | None:
    if spec.dtype not in DTYPES:
        return f"takes float32 or bfloat16, not {spec.dtype}"
    if spec.channels % SUBLANES or spec.hidden % SUBLANES:
        return f"takes channel counts that are multiples of {SUBLANES}, not {spec.channels} and {spec.hidden} hidden"
    if not _choose_spec_blocks(spec):
        return f"cannot fit {spec.channels} channels in {get_vmem_budget() >> 20} MiB of VMEM"
    return None


def _get_inefficiency_reason(spec: PairwiseSpec) -> str | None:
    blocks = _choose_spec_blocks(spec)
    assert blocks
    padded_pair_count = round_up(spec.rows, blocks.rows) * round_up(spec.nodes, blocks.columns)
    return "would work mostly on padding at this size" if 4 * spec.rows * spec.nodes < padded_pair_count else None


def _make_verification_spec(spec: PairwiseSpec) -> PairwiseSpec:
    """Returns up to two blocks of columns of the same width, the last of which extends past the array."""
    blocks = _choose_spec_blocks(spec)
    assert blocks
    node_count = min(round_up(spec.nodes, blocks.columns), 2 * blocks.columns) - 1
    return replace(spec, graphs=2, rows=node_count, nodes=node_count)


def _run_layer(*, interpret: Interpret, **inputs: Array) -> dict[str, Any]:
    return make_layer(interpret).run_stages(**inputs)


KERNELS = {"pair_layer": Kernel(_run_layer, _get_unsupported_reason, _make_verification_spec, _get_inefficiency_reason)}
