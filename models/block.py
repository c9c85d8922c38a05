"""One layer: nodes to pairs, the 2-FWL update (the triangle multiplicative update), and pairs to nodes.

Only the 2-FWL product mixes rows. The work on the pairs before it and after it is a prologue and an epilogue, which a
fused backend runs as one kernel each, and XLA in chunks of rows.
"""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int

from shardgraph.kernels import edge_attention
from shardgraph.kernels.numerics import rms_norm, sigmoid, upcast_to_float32
from shardgraph.kernels.pairwise import xla
from shardgraph.kernels.pairwise.layer import FeedForward, GatedUpdate, PairLayer, Readout
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.layers import NODES, PAIRS, Projection, SwiGLU, apply_projections, sample_params, sum_projections
from shardgraph.models.rotary import apply_rope
from shardgraph.models.row_chunking import MapRows, apply_to_all_rows
from shardgraph.models.sequence_layers import SequenceLayers
from shardgraph.models.structure import GraphStructure, make_valid_shape

Heads = Float[Array, "graphs _heads _nodes head_size"]

READOUT_NAME = "pair_readout"
"""Tags what the nodes read from the pairs. It is small, so even a rematerialized block saves it."""


class _Columns(NamedTuple):
    """What every row needs of all the nodes."""

    keys: Heads | None
    values: Heads | None
    mask: Bool[Array, "graphs nodes"]
    node_counts: Int[Array, " graphs"]


class _Rows(NamedTuple):
    """The epilogue's inputs that have an axis of rows."""

    z: Pairs
    product: Pairs | None
    dropout_scale: Float[Array, "graphs rows pair_width"] | None
    queries: Heads | None
    mask: Bool[Array, "graphs rows 1"]
    readout_masks: Bool[Array, "2 graphs rows nodes"]
    in_window: Bool[Array, "graphs rows nodes"] | None


class PairProduct(nnx.Module):
    """The 2-FWL update, a gated function of p[c, i, j] = Σ_k a[c, i, k] · b[c, k, j]."""

    def __init__(self, config: ModelConfig, scale: float = 1.0, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the projections of both operands, of the gate and of the output.

        Args:
            config: Provides the widths.
            scale: Multiplies the initial kernel of the output.
            rngs: As in `Projection`.
        """
        width = config.pair_width
        self.left, self.left_gate, self.right, self.right_gate, self.gate = (
            Projection(width, width, PAIRS) for _ in range(5)
        )
        self.output = Projection(width, width, PAIRS, scale)
        sample_params(self, rngs)

    def __call__(self, z: Pairs, context: BlockContext) -> Pairs:
        """Returns the update to add to the pair state.

        Args:
            z: The pair state.
            context: The context of the block.
        """
        _, left, right = _run_prologue(self, z.astype(context.dtype), None, context)
        product = context.structure.multiply_pairs(left, right)
        return sigmoid(self.gate(rms_norm(z, PAIRS))) * self.output(rms_norm(product, PAIRS))

    def join_operand_kernels(self) -> Float[Array, "pair_width 4*pair_width"]:
        projections = self.left, self.right, self.left_gate, self.right_gate
        return jnp.concatenate([projection.kernel[...] for projection in projections], axis=1)


class NodesToPairs(nnx.Module):
    """The node terms of a pair, row(x[i]) + column(x[j])."""

    def __init__(self, config: ModelConfig, scale: float = 1.0, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates both projections.

        Args:
            config: Provides the widths.
            scale: Multiplies their initial kernels.
            rngs: As in `Projection`.
        """
        self.row = Projection(config.node_width, config.pair_width, NODES, scale)
        self.column = Projection(config.node_width, config.pair_width, NODES, scale)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, context: BlockContext) -> tuple[Array, Array]:
        """Returns both terms, shaped to broadcast against the pairs.

        Args:
            x: The normalized node state.
            context: The context of the block.
        """
        column_term = context.gather(self.column(x))
        return xla.expand_per_row(self.row(x)), xla.expand_per_column(column_term)


class PairsToNodes(nnx.Module):
    """Gated attention with a bias from the pairs, plus each node's diagonal pair and the sum of its edges' pairs."""

    def __init__(self, config: ModelConfig, scale: float = 1.0, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the projections.

        Args:
            config: Provides the widths, the heads and the attention backend.
            scale: Multiplies the initial kernels of the outputs.
            rngs: As in `Projection`.
        """
        self.config = config
        width = config.node_width
        self.query, self.gate = (Projection(width, width, NODES) for _ in range(2))
        self.key, self.value = (Projection(width, config.kv_head_count * config.head_size, NODES) for _ in range(2))
        self.bias = Projection(config.pair_width, config.heads, PAIRS)
        self.output = Projection(width, width, NODES, scale)
        self.pair_output = Projection(2 * config.pair_width, width, NODES, scale)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> Nodes:
        """Returns the update to add to the node state.

        Args:
            x: The node state.
            z: The pair state.
            context: The context of the block.
        """
        x, z = x.astype(context.dtype), z.astype(context.dtype)
        gate_logits, *qkv = apply_projections(rms_norm(x, NODES), self.gate, self.query, self.key, self.value)
        heads = self.split_heads(qkv, context.structure)
        _, readout = _run_epilogue((None, None, self), z, None, None, heads, context)
        return self.compute_update(gate_logits, *readout)

    def split_heads(self, qkv: list[Array], structure: GraphStructure) -> tuple[Heads, Heads, Heads]:
        """Returns this device's queries, and the keys and values of all the nodes."""
        q, k, v = (x.reshape(*x.shape[:2], -1, self.config.head_size).swapaxes(1, 2) for x in qkv)
        if channel_count := self.config.rotary_channels:
            with jax.named_scope("rope"):
                q, k = (apply_rope(x, structure.sequence_positions, channel_count) for x in (q, k))
        return q, structure.rows.gather(k, axis=2), structure.rows.gather(v, axis=2)

    def compute_update(self, gate_logits: Nodes, attended: Heads, sums: Float[Array, "graphs rows sums"]) -> Nodes:
        gated = sigmoid(gate_logits) * attended.swapaxes(1, 2).reshape(gate_logits.shape)
        return sum_projections((self.output, gated), (self.pair_output, sums))


class Block(nnx.Module):
    """The built-in block, which updates the pair state and then the node state. It can be wrapped or subclassed.

    Its sublayers are the attributes `sequence_layers`, `nodes_to_pairs`, `pair_product`, `pair_feed_forward`,
    `pairs_to_nodes` and `node_feed_forward`. One that the config turns off is None. A subclass may replace one with
    any module that is called in the same way.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the sublayers that `config` enables.

        Args:
            config: The architecture.
            rngs: As in `Projection`.
        """
        # Updates start small, so that their sum over all the layers is about as large as the input.
        scale = (2 * config.layers) ** -0.5
        self.sequence_layers = nnx.data(SequenceLayers(config, scale) if config.has_sequence_layers else None)
        self.nodes_to_pairs = nnx.data(NodesToPairs(config, scale) if config.nodes_to_pairs else None)
        self.pair_product = nnx.data(PairProduct(config, scale) if config.has_pair_update else None)
        self.pair_feed_forward = nnx.data(SwiGLU(config.pair_width, PAIRS, scale) if config.pair_feed_forward else None)
        self.pairs_to_nodes = nnx.data(PairsToNodes(config, scale) if config.pairs_to_nodes else None)
        self.node_feed_forward = nnx.data(SwiGLU(config.node_width, NODES, scale) if config.node_feed_forward else None)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> tuple[Nodes, Pairs]:
        """Returns the next node and pair states.

        Args:
            x: The node state, `[graphs, rows, node_width]`.
            z: The pair state, `[pair_width, graphs, rows, nodes]`.
            context: The masks, dropout and the operations across rows.
        """
        # A Flax layer in a wrapper promotes its state to float32, but the kernels were selected for one dtype.
        x, z = x.astype(context.dtype), z.astype(context.dtype)
        if self.sequence_layers is not None:
            x, z = self.sequence_layers(x, z, context)
        sublayers = self.nodes_to_pairs, self.pair_product, self.pair_feed_forward, self.pairs_to_nodes
        built_in_types = NodesToPairs, PairProduct, SwiGLU, PairsToNodes
        if all(part is None or type(part) is cls for part, cls in zip(sublayers, built_in_types, strict=True)):
            return self._apply_fused_sublayers(x, z, context)
        return self._apply_separate_sublayers(x, z, context)

    def _apply_separate_sublayers(self, x: Nodes, z: Pairs, context: BlockContext) -> tuple[Nodes, Pairs]:
        if self.nodes_to_pairs is not None:
            row_term, column_term = self.nodes_to_pairs(rms_norm(x, NODES), context)
            z += row_term + column_term
        if self.pair_product is not None:
            z += context.dropout(self.pair_product(z, context))
        if self.pair_feed_forward is not None:
            z += self.pair_feed_forward(z)
        if self.pairs_to_nodes is not None:
            x += context.dropout(self.pairs_to_nodes(x, z, context))
        if self.node_feed_forward is not None:
            x += context.dropout(self.node_feed_forward(x))
        return x, z

    def _apply_fused_sublayers(self, x: Nodes, z: Pairs, context: BlockContext) -> tuple[Nodes, Pairs]:
        """Computes the same function, with the pair sublayers merged into a prologue and an epilogue."""
        structure, to_pairs, to_nodes = context.structure, self.nodes_to_pairs, self.pairs_to_nodes
        attention_scale, feed_forward_scale, product_scale = self._sample_dropout_scales(x, z, context)

        node_terms = heads = product = None
        with jax.named_scope("node_projections"):
            projections = [to_pairs.row, to_pairs.column] if to_pairs else []
            projections += [to_nodes.gate, to_nodes.query, to_nodes.key, to_nodes.value] if to_nodes else []
            projected = apply_projections(rms_norm(x, NODES), *projections) if projections else []
            if to_pairs:
                node_terms = projected[0], context.gather(projected[1])
            if to_nodes:
                gate_logits, *qkv = projected[-4:]
                heads = to_nodes.split_heads(qkv, structure)
        if self.pair_product:
            with jax.named_scope("pair_prologue"):
                z, left, right = _run_prologue(self.pair_product, z, node_terms, context)
            with jax.named_scope("pair_product"):
                product = structure.multiply_pairs(left, right)
        else:
            z = _add_node_terms(z, node_terms)

        modules = self.pair_product, self.pair_feed_forward, to_nodes
        if any(modules):
            z, readout = _run_epilogue(modules, z, product, product_scale, heads, context)
        if to_nodes:
            with jax.named_scope("node_update"):
                x += _apply_dropout(to_nodes.compute_update(gate_logits, *readout), attention_scale)
        if self.node_feed_forward is not None:
            with jax.named_scope("node_feed_forward"):
                x += _apply_dropout(self.node_feed_forward(x), feed_forward_scale)
        return x, z

    def _sample_dropout_scales(self, x: Nodes, z: Pairs, context: BlockContext) -> list[Array | None]:
        """Returns the scales of both node updates, and of the 2-FWL update of a node's row, from one sample."""
        sublayers = self.pairs_to_nodes, self.node_feed_forward, self.pair_product
        state_widths = x.shape[-1], x.shape[-1], len(z)
        widths = [0 if part is None else width for part, width in zip(sublayers, state_widths, strict=True)]
        scales = context.sample_dropout_scales(sum(widths))
        if scales is None:
            return [None] * len(widths)
        return [*jnp.split(scales.astype(x.dtype), list(accumulate(widths[:-1])), axis=-1)]

    def compute_attention_weights(
        self, x: Nodes, z: Pairs, structure: GraphStructure
    ) -> Float[Array, "graphs heads rows nodes"]:
        """Returns the weights that the kernels never store, given the block's input `x` and its output `z`."""
        to_nodes = self.pairs_to_nodes
        assert to_nodes is not None
        if self.sequence_layers is not None:
            x = self.sequence_layers.convolve_nodes(x, BlockContext(structure, apply_to_all_rows, x.dtype))
        qkv = apply_projections(rms_norm(x, NODES), to_nodes.query, to_nodes.key, to_nodes.value)
        queries, keys, _ = map(upcast_to_float32, to_nodes.split_heads(qkv, structure))
        keys = keys.repeat(queries.shape[1] // keys.shape[1], axis=1)
        logits = jnp.matmul(queries, keys.mT, precision="highest") * queries.shape[-1] ** -0.5
        logits += _apply_window(to_nodes.bias(rms_norm(z, PAIRS)), structure.in_window)
        return jax.nn.softmax(logits, where=structure.node_mask[:, None, None] & (logits > -jnp.inf))


def has_attention_weights(block: nnx.Module) -> bool:
    """Returns whether `block` has a `compute_attention_weights` that describes its own attention."""
    method = getattr(type(block), "compute_attention_weights", None)
    if method is not Block.compute_attention_weights:
        return method is not None
    return (
        isinstance(block, Block)
        and type(block).__call__ is Block.__call__
        and type(block.pairs_to_nodes) is PairsToNodes
    )


def _get_row_mapper(context: BlockContext) -> MapRows:
    return apply_to_all_rows if context.structure.pair_layer.is_fused else context.map_rows


def _add_node_terms(z: Pairs, node_terms: tuple[Array, Array] | None) -> Pairs:
    return z if node_terms is None else z + (xla.expand_per_row(node_terms[0]) + xla.expand_per_column(node_terms[1]))


def _run_prologue(
    pair_product: PairProduct, z: Pairs, node_terms: tuple[Array, Array] | None, context: BlockContext
) -> tuple[Array, ...]:
    """Returns the pairs with `node_terms` added, and both operands of the product."""
    kernels, structure = pair_product.join_operand_kernels(), context.structure
    if structure.pair_layer.is_fused:
        terms = node_terms or [jnp.zeros((z.shape[1], length, len(z)), z.dtype) for length in z.shape[2:]]
        return structure.pair_layer.run_prologue(z, *terms, kernels, structure.valid_shape)
    # With the node terms added outside the chunks, the prologue and the epilogue save the same array.
    z = _add_node_terms(z, node_terms)
    return z, *context.map_rows(_compute_operands, (kernels, structure.n_node), (z, structure.row_mask[..., None]))


def _compute_operands(shared: tuple, per_row: tuple) -> tuple[Array, Array]:
    kernels, node_counts = shared
    z, row_mask = per_row
    zeros = jnp.zeros((1, 1, len(z)), z.dtype)
    _, left, right = xla.run_prologue(z, zeros, zeros, kernels, make_valid_shape(row_mask[..., 0], node_counts))
    return left, right


def _run_epilogue(
    modules: tuple,
    z: Pairs,
    product: Pairs | None,
    dropout_scale: Array | None,
    heads: tuple[Array, Array, Array] | None,
    context: BlockContext,
) -> tuple[Array, tuple[Array, ...]]:
    """Returns the new pairs, and what the nodes read from them: the attention's output and the masked sums.

    `modules` are the `PairProduct`, the pairs' `SwiGLU` and the `PairsToNodes`, any of which may be None.
    """
    structure = context.structure
    queries, keys, values = heads or (None, None, None)
    columns = _Columns(keys, values, structure.node_mask, structure.n_node)
    row_mask = structure.row_mask[..., None]
    rows = _Rows(z, product, dropout_scale, queries, row_mask, structure.readout_masks, structure.in_window)
    z, readout = _get_row_mapper(context)(
        partial(_run_epilogue_on_rows, structure.pair_layer), (modules, columns), rows
    )
    return z, checkpoint_name(readout, READOUT_NAME)


def _run_epilogue_on_rows(pair_layer: PairLayer, shared: tuple, rows: _Rows) -> tuple[Array, tuple[Array, ...]]:
    (pair_product, swiglu, to_nodes), columns = shared
    update = feed_forward = readout = None
    if rows.product is not None:
        kernels = pair_product.gate.kernel[...], pair_product.output.kernel[...]
        update = GatedUpdate(rows.product, *kernels, rows.dropout_scale)
    if swiglu:
        feed_forward = FeedForward(swiglu.gate.kernel[...], swiglu.value.kernel[...], swiglu.output.kernel[...])
    if to_nodes:
        readout = Readout(to_nodes.bias.kernel[...], rows.readout_masks)
    with jax.named_scope("pair_epilogue"):
        valid_shape = make_valid_shape(rows.mask[..., 0], columns.node_counts)
        z, bias, sums = pair_layer.run_epilogue(rows.z, update, feed_forward, readout, valid_shape)
    if rows.queries is None:
        return z, ()
    assert bias is not None and sums is not None
    if pair_layer.is_fused:  # With this saved, the backward pass of attention does not rerun the epilogue.
        bias = checkpoint_name(bias, READOUT_NAME)
    with jax.named_scope("attention"):
        attended = edge_attention(
            rows.queries,
            columns.keys,
            columns.values,
            _apply_window(bias, rows.in_window),
            columns.mask,
            implementation=to_nodes.config.attention,
            interpret=to_nodes.config.interpret,
        )
    return z, (attended, jax.lax.collapse(sums, 2))


def _apply_window(bias: Float[Array, "heads graphs rows nodes"], in_window: Array | None) -> Array:
    """Returns `bias` as [graphs, heads, rows, nodes], with -inf outside the attention window."""
    bias = bias.swapaxes(0, 1)
    return bias if in_window is None else jnp.where(in_window[:, None], bias, -jnp.inf)


def _apply_dropout(update: Array, scale: Array | None) -> Array:
    return update if scale is None else scale * update
