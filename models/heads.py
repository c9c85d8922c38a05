"""The prediction heads, which map the final states to node, graph or pair outputs.

A head is built as `cls(config, signature, rngs=rngs)` and called as `head(x, z, context)`, like a block. By
`signature.level`, it returns [graphs, outputs], [graphs, rows, outputs] or [graphs, rows, nodes, outputs].
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from shardgraph.kernels import segment_pool
from shardgraph.kernels.numerics import rms_norm, upcast_to_float32
from shardgraph.models.block import NodesToPairs
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.layers import NODES, PAIRS, Projection, make_uniform_param, sample_params
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure

_MASKED_LOGIT = -1e9


class NodeHead(nnx.Module):
    """A two-layer perceptron on each node's state."""

    _pooling_count = 1

    def __init__(self, config: ModelConfig, signature: Signature, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the layers.

        Args:
            config: Provides the widths.
            signature: Provides the number of outputs.
            rngs: As in `Projection`.
        """
        width = config.node_width
        self.hidden = Projection(width, width, NODES)
        self.output = Projection(self._pooling_count * width, signature.outputs, NODES, scale=0.1)
        self.offset = make_uniform_param((signature.outputs,), 0.0)
        sample_params(self, rngs)

    def pool_nodes(self, x: Nodes, structure: GraphStructure) -> Array:
        return jnp.where(structure.row_mask[..., None], x, 0)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> Float[Array, "... outputs"]:
        """Returns the outputs, as `[graphs, rows, outputs]` for nodes or `[graphs, outputs]`.

        Args:
            x: The final node state.
            z: The final pair state.
            context: The masks and the operations across rows.
        """
        hidden = jax.nn.silu(self.hidden(rms_norm(upcast_to_float32(x), NODES)))
        with jax.named_scope("pooling"):
            pooled = self.pool_nodes(hidden, context.structure)
        y = self.output(pooled)
        return y + jnp.broadcast_to(self.offset[...], y.shape)


class GraphHead(NodeHead):
    """Reads both the sum and the mean of the nodes: some labels grow with a graph, and some do not."""

    _pooling_count = 2

    def __init__(self, config: ModelConfig, signature: Signature, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the layers.

        Args:
            config: Provides the widths.
            signature: Provides the number of outputs.
            rngs: As in `Projection`.
        """
        super().__init__(config, signature, rngs=rngs)
        self.typical_nodes = signature.typical_nodes

    def pool_nodes(self, x: Nodes, structure: GraphStructure) -> Array:
        return self.scale_sums(sum_nodes(x, structure), structure.n_node)

    def scale_sums(self, sums: Float[Array, "items width"], node_counts: Int[Array, " items"]) -> Array:
        """Returns the input of the output layer, which is linear in `sums`.

        Args:
            sums: Sums of the hidden states of nodes.
            node_counts: The node count of the graph of each sum.
        """
        return jnp.concatenate([sums / self.typical_nodes, sums / jnp.maximum(node_counts, 1)[:, None]], -1)


class PairHead(nnx.Module):
    """Reads a pair's state, and the sum and the product of projections of its two nodes."""

    def __init__(self, config: ModelConfig, signature: Signature, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the layers.

        Args:
            config: Provides the widths.
            signature: Provides the number of outputs.
            rngs: As in `Projection`.
        """
        self.added, self.multiplied = NodesToPairs(config, 0.5), NodesToPairs(config, 0.5)
        self.hidden = Projection(config.pair_width, config.pair_width, PAIRS)
        self.output = Projection(config.pair_width, signature.outputs, PAIRS, scale=0.5)
        self.offset = make_uniform_param((signature.outputs,), 0.0)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> Float[Array, "graphs rows nodes outputs"]:
        """Returns the outputs, as `[graphs, rows, nodes, outputs]`.

        Args:
            x: The final node state.
            z: The final pair state.
            context: The masks and the operations across rows.
        """
        x = rms_norm(upcast_to_float32(x), NODES)
        added_rows, added_columns = self.added(x, context)
        multiplied_rows, multiplied_columns = self.multiplied(x, context)
        shared = self.hidden, self.output, added_columns, multiplied_columns
        y = jnp.moveaxis(context.map_rows(_compute_pair_outputs, shared, (z, added_rows, multiplied_rows)), 0, -1)
        return jnp.where(context.pair_mask[..., None], y + jnp.broadcast_to(self.offset[...], y.shape), 0)


def _compute_pair_outputs(shared: tuple, per_row: tuple) -> Array:
    hidden, output, added_columns, multiplied_columns = shared
    z, added_rows, multiplied_rows = per_row
    logits = hidden(rms_norm(upcast_to_float32(z), PAIRS)) + added_rows + added_columns
    return output(jax.nn.silu(logits + multiplied_rows * multiplied_columns))


def sum_nodes(x: Nodes, structure: GraphStructure) -> Float[Array, "graphs node_width"]:
    """Returns the sum of `x` over the valid nodes of each graph, on all devices."""
    return structure.rows.sum(segment_pool(x, mode="sum", mask=structure.row_mask))


def gather_pairs(
    outputs: Float[Array, "graphs rows nodes outputs"],
    pairs: Int[Array, "graphs pairs 2"],
    structure: GraphStructure,
    symmetric: bool,
) -> Float[Array, "graphs pairs outputs"]:
    """Returns the outputs of the listed `pairs`, each from the device that holds its row."""
    graphs = jnp.arange(structure.graph_count)[:, None]

    def gather_outputs(rows: Array, columns: Array) -> Array:
        indexer = outputs.at[graphs, rows - structure.row_ids[0], columns]
        return indexer.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    first, second = pairs[..., 0], pairs[..., 1]
    forward = gather_outputs(first, second)
    return structure.rows.sum((forward + gather_outputs(second, first)) / 2 if symmetric else forward)


def symmetrize_logits(
    outputs: Float[Array, "graphs rows nodes 1"], structure: GraphStructure
) -> Float[Array, "graphs rows nodes"]:
    """Returns the mean of a pair head's `outputs` and their transpose. No node can select a padding column."""
    logits = outputs[..., 0]
    return jnp.where(structure.node_mask[:, None], (logits + structure.rows.transpose(logits)) / 2, _MASKED_LOGIT)


HEADS = {"graph": GraphHead, "node": NodeHead, "pair": PairHead}
