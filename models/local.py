"""A block and a head whose predictions are the same for every unit cell and supercell of a crystal.

A pair's encoding is a sum over periodic images, and a supercell distributes the same images over more pairs. A sum over
a row of pairs is unaffected only if it is linear in the pair state, which rules out a softmax, a normalization and the
gates of the 2-FWL update.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from shardgraph.kernels.numerics import get_matmul_precision, rms_norm
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.heads import NodeHead, sum_nodes
from shardgraph.models.layers import NODES, Projection, SwiGLU, sample_params
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure

_TYPICAL_NEIGHBOR_COUNT = 16
_VALUE_WIDTH = 16


class LocalBlock(nnx.Module):
    """Each channel of the pair state is a radial filter, by which a node sums the values of its neighbors."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the projections.

        Args:
            config: Provides the widths.
            rngs: As in `Projection`.
        """
        width, scale = config.node_width, (2 * config.layers) ** -0.5
        self.value = Projection(width, _VALUE_WIDTH, NODES)
        self.gate = Projection(width, width, NODES)
        self.messages = Projection(config.pair_width * _VALUE_WIDTH, width, NODES)
        self.output = Projection(width, width, NODES, scale)
        self.node_feed_forward = SwiGLU(width, NODES, scale)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> tuple[Nodes, Pairs]:
        """Returns the next node state, and the pair state unchanged.

        Args:
            x: The node state.
            z: The pair state.
            context: The context of the block.
        """
        normalized = rms_norm(x, NODES)
        values = context.gather(self.value(normalized))
        sums = jnp.einsum("cgrn,gnv->grcv", context.mask_pairs(z), values, precision=get_matmul_precision(x.dtype))
        messages = self.messages(jax.lax.collapse(sums, 2) / _TYPICAL_NEIGHBOR_COUNT)
        x += context.dropout(self.output(jax.nn.silu(self.gate(normalized) + messages)))
        x += context.dropout(self.node_feed_forward(x))
        return x, z


class MeanHead(NodeHead):
    """Reads only the mean of the nodes, for an intensive property such as an energy per atom or a band gap."""

    def __init__(self, config: ModelConfig, signature: Signature, *, rngs: nnx.Rngs | None = None) -> None:
        """Creates the layers.

        Args:
            config: Provides the widths.
            signature: Provides the number of outputs, and the level: "graph", or "node" for no pooling.
            rngs: As in `Projection`.
        """
        super().__init__(config, signature, rngs=rngs)
        self.is_graph_level = signature.level == "graph"

    def pool_nodes(self, x: Nodes, structure: GraphStructure) -> Array:
        if not self.is_graph_level:
            return super().pool_nodes(x, structure)
        return sum_nodes(x, structure) / jnp.maximum(structure.n_node, 1)[:, None]
