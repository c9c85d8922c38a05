"""The built-in block with the triangular attention of the Edge Transformer (Bergen et al., 2021)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from shardgraph.models import PAIRS, Block, BlockContext, ModelConfig, Projection


class TriangularAttention(nnx.Module):
    """Pair (i, j) attends over the nodes k, with a query from (i, k), a key from (k, j) and a value from both.

    It reads every row of the pairs, so its rows cannot be sharded, and its memory grows with N³.
    """

    def __init__(self, config: ModelConfig, heads: int, *, rngs: nnx.Rngs) -> None:
        width = config.pair_width
        if heads < 1 or width % heads:
            raise ValueError(f"heads ({heads}) must divide model.pair_width ({width}).")
        self.head_count = heads
        self.norm = nnx.RMSNorm(width, reduction_axes=PAIRS, feature_axes=PAIRS, rngs=rngs)
        self.inputs = Projection(width, 4 * width, PAIRS, rngs=rngs)
        self.output = Projection(width, width, PAIRS, (2 * config.layers) ** -0.5, rngs=rngs)

    def __call__(self, z: Array, context: BlockContext) -> Array:
        projected = self.inputs(self.norm(z).astype(z.dtype))
        # Each is [heads, head_size, graphs, rows, nodes].
        queries, keys, left_values, right_values = projected.reshape(4, self.head_count, -1, *z.shape[1:])
        logits = jnp.einsum("hdgik,hdgkj->hgikj", queries, keys) * queries.shape[1] ** -0.5
        logits = jnp.where(context.node_mask[None, :, None, :, None], logits, jnp.finfo(logits.dtype).min)
        weights = jax.nn.softmax(logits, axis=3)
        attended = (weights[:, None] * left_values[..., None] * right_values[:, :, :, None]).sum(4)
        return self.output(attended.reshape(z.shape))


class TriangularAttentionBlock(Block):
    """Replaces the 2-FWL update, and inherits the other sublayers."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, heads: int = 2) -> None:
        super().__init__(config, rngs=rngs)
        self.pair_product = TriangularAttention(config, heads, rngs=rngs)
