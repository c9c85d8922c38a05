"""A block in the style of GraphGPS (Rampášek et al., 2022): message passing beside global attention."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from shardgraph.models import BlockContext, ModelConfig


class GPSBlock(nnx.Module):
    """Updates the nodes, and reads the pairs only at the edges and on the diagonal. Its rows can be sharded."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, expansion: int = 2) -> None:
        width = config.node_width
        self.diagonal = nnx.Linear(config.pair_width, width, rngs=rngs)
        self.edge = nnx.Linear(config.pair_width, width, rngs=rngs)
        self.input_norm = nnx.LayerNorm(width, rngs=rngs)
        self.local_mlp = create_mlp(width, width, rngs)
        self.attention = nnx.MultiHeadAttention(config.heads, width, decode=False, rngs=rngs)
        self.output_norm = nnx.LayerNorm(width, rngs=rngs)
        self.feed_forward = create_mlp(width, expansion * width, rngs)

    def __call__(self, x: Array, z: Array, context: BlockContext) -> tuple[Array, Array]:
        # The diagonal pairs hold the random-walk return probabilities, GraphGPS's structural encoding.
        diagonal = jnp.einsum("cgij,gij->gic", z, context.identity.astype(z.dtype))
        row_states = self.input_norm(x + self.diagonal(diagonal))
        node_states = context.gather(row_states)
        local = self.local_mlp(row_states + self.sum_messages(node_states, z, context))
        attended = self.attention(row_states, node_states, mask=context.node_mask[:, None, None])
        x += context.dropout(local) + context.dropout(attended)
        return x + context.dropout(self.feed_forward(self.output_norm(x))), z

    def sum_messages(self, node_states: Array, z: Array, context: BlockContext) -> Array:
        """Returns GINE's sum of relu(neighbor + edge) for each of this device's rows."""
        structure = context.structure
        rows = structure.senders - structure.row_ids[0]
        is_local = structure.edge_mask & (rows >= 0) & (rows < structure.row_count)
        rows, columns = jnp.where(is_local, rows, 0), jnp.where(is_local, structure.receivers, 0)
        graphs = jnp.arange(structure.graph_count)[:, None]
        edges = self.edge(jnp.moveaxis(z[:, graphs, rows, columns], 0, -1))
        messages = jnp.where(is_local[..., None], nnx.relu(node_states[graphs, columns] + edges), 0)
        return jnp.zeros((*context.row_mask.shape, messages.shape[-1])).at[graphs, rows].add(messages)


def create_mlp(width: int, hidden_width: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Returns a two-layer perceptron with `width` inputs and outputs."""
    return nnx.Sequential(
        nnx.Linear(width, hidden_width, rngs=rngs), nnx.gelu, nnx.Linear(hidden_width, width, rngs=rngs)
    )
