"""The interface of a pair layer: everything in a block that reads or writes the pair state.

Only the 2-FWL product (the triangle multiplicative update) mixes different pairs. The *prologue* is all the work before
it, and the *epilogue* all the work after it, so that a backend can fuse each into one kernel.

A kernel is [inputs, outputs], and projects pairs that are RMS-normalized over their channels, with no learned scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

Pairs = Float[Array, "channels graphs rows nodes"]
ValidShape = Int[Array | np.ndarray, "graphs 2"]
"""The number of valid rows and of valid columns in each graph. Outputs and gradients are zero in the padding."""


class GatedUpdate(NamedTuple):
    """Adds `dropout_scale * sigmoid(gate(z)) * output(product)` to the pairs."""

    product: Pairs
    gate: Float[Array, "channels channels"]
    output: Float[Array, "channels channels"]
    dropout_scale: Float[Array, "graphs rows channels"] | None = None
    """It gets no gradient."""


class FeedForward(NamedTuple):
    """Adds the SwiGLU `output(silu(gate(z)) * value(z))` to the pairs."""

    gate: Float[Array, "channels hidden"]
    value: Float[Array, "channels hidden"]
    output: Float[Array, "hidden channels"]


class Readout(NamedTuple):
    """Computes what the nodes read from the normalized pairs: an attention bias, and two masked sums of each row."""

    bias: Float[Array, "channels heads"]
    masks: Bool[Array | np.ndarray, "2 graphs rows nodes"]


class PrologueOutputs(NamedTuple):
    z: Pairs
    """With the node terms added. It goes to the epilogue, so that one kernel adds both of its cotangents."""
    left: Pairs
    right: Pairs


class EpilogueOutputs(NamedTuple):
    z: Pairs
    bias: Float[Array, "heads graphs rows nodes"] | None = None
    sums: Float[Array, "graphs rows 2 channels"] | None = None


class PairLayer(NamedTuple):
    """One backend's operations. Their signatures are those in `xla.py`."""

    run_prologue: Callable[..., PrologueOutputs]
    multiply_operands: Callable[..., Array]
    run_epilogue: Callable[..., EpilogueOutputs]
    is_fused: bool = True
    """Whether the prologue and the epilogue store no large intermediates, so that they need no row chunking."""

    def run_stages(self, z: Pairs, valid_shape: ValidShape, **inputs: Array) -> dict[str, Any]:
        """Runs the stages whose `inputs` are given, on unsharded graphs. This is what `auto` verifies and times."""
        outputs = {}
        product = inputs.get("product")
        if "operand_kernels" in inputs:
            node_terms = inputs["row_term"], inputs["column_term"]
            z, left, right = self.run_prologue(z, *node_terms, inputs["operand_kernels"], valid_shape)
            outputs = {"left": left, "right": right}
            if "update_gate" in inputs:
                product = self.multiply_operands(left, right, valid_shape)

        update = feed_forward = readout = None
        if product is not None:
            update = GatedUpdate(product, inputs["update_gate"], inputs["update_output"], inputs.get("dropout_scale"))
        if "gate" in inputs:
            feed_forward = FeedForward(inputs["gate"], inputs["value"], inputs["output"])
        if "bias" in inputs:
            readout = Readout(inputs["bias"], inputs["masks"])
        if update or feed_forward or readout:
            return self.run_epilogue(z, update, feed_forward, readout, valid_shape)._asdict()
        return outputs
