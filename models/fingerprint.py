"""A graph head with a second path, from the counts of the graph's substructures."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, UInt32

from shardgraph.common.errors import InputError
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, DropoutSampler, Nodes, Pairs
from shardgraph.models.heads import GraphHead
from shardgraph.models.layers import NODES, Projection, sample_params
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure


class FingerprintHead(GraphHead):
    """Adds a perceptron on a count fingerprint to the outputs of `GraphHead`.

    The fingerprint counts the color of each node after each round of color refinement on the categorical features. For
    molecules, those colors are the identifiers of a Morgan fingerprint.
    """

    def __init__(
        self,
        config: ModelConfig,
        signature: Signature,
        *,
        rngs: nnx.Rngs | None = None,
        radius: int = 3,
        size: int = 2048,
        width: int = 128,
        dropout: float = 0.0,
    ) -> None:
        """Creates the layers.

        Args:
            config: Provides the node width.
            signature: Provides the number of outputs.
            rngs: As in `Projection`.
            radius: The number of hops that the largest substructures reach from their center.
            size: The number of counters that the identifiers are folded into.
            width: The number of hidden channels of the perceptron.
            dropout: The fraction of the counters and of those channels that is dropped in training.
        """
        if signature.level != "graph":
            raise InputError(f"FingerprintHead predicts for each graph, but data.level is {signature.level}.")
        if radius < 0 or min(size, width) < 1 or not 0 <= dropout < 1:
            raise InputError(
                "FingerprintHead needs radius >= 0, size >= 1, width >= 1 and 0 <= dropout < 1; "
                f"got {radius}, {size}, {width} and {dropout}."
            )
        super().__init__(config, signature)
        self.radius = radius
        self.size = size
        self.dropout = dropout
        self.fingerprint_hidden = Projection(size, width, NODES)
        self.fingerprint_output = Projection(width, signature.outputs, NODES, scale=0.1)
        sample_params(self, rngs)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> Float[Array, "graphs outputs"]:
        """Returns the outputs, as `[graphs, outputs]`.

        Args:
            x: The final node state.
            z: The final pair state.
            context: The masks and the operations across rows.
        """
        counts = count_substructures(context.structure, self.radius, self.size)
        apply_dropout = _make_graph_dropout(context, self.dropout)
        hidden = jax.nn.silu(self.fingerprint_hidden(apply_dropout(jnp.log1p(counts))))
        return super().__call__(x, z, context) + self.fingerprint_output(apply_dropout(hidden))


def _make_graph_dropout(context: BlockContext, rate: float) -> Callable[[Array], Array]:
    """Returns dropout for `[graphs, channels]`. It is seeded by each graph's first node, so it is equal on any mesh."""
    if context.dropout_sampler is None or not rate:
        return lambda values: values
    keys = context.dropout_sampler.node_keys[:, :1]
    first_keys = jax.random.wrap_key_data(
        context.gather(jax.random.key_data(keys))[:, :1], impl=jax.random.key_impl(keys)
    )
    sampler = DropoutSampler(first_keys, 1 - rate)

    def apply_dropout(values: Array) -> Array:
        scales = sampler.sample_scales(values.shape[-1], None)
        assert scales is not None
        return values * scales[:, 0]

    return apply_dropout


def count_substructures(structure: GraphStructure, radius: int, size: int) -> Float[Array, "graphs size"]:
    """Returns how many substructures of up to `radius` hops fold into each of `size` counters, on every device."""
    node_colors = [structure.rows.gather(_hash_categories(structure.node_categories), axis=1)]
    edge_colors = _hash_categories(structure.edge_categories)
    graph_indices = jnp.arange(structure.graph_count)[:, None]
    for _ in range(radius):
        colors = node_colors[-1]
        messages = _mix_bits(colors.at[graph_indices, structure.receivers].get(mode="clip") + edge_colors)
        node_colors.append(_mix_bits(_mix_bits(colors).at[graph_indices, structure.senders].add(messages, mode="drop")))
    counter_indices = (jnp.concatenate(node_colors, axis=1) % size).astype(jnp.int32)
    is_valid = jnp.tile(structure.node_mask, (1, radius + 1)).astype(jnp.float32)
    return jnp.zeros((structure.graph_count, size), jnp.float32).at[graph_indices, counter_indices].add(is_valid)


def _hash_categories(categories: Int[Array, "graphs items columns"]) -> UInt32[Array, "graphs items"]:
    # The columns share one table of categories, so a sum does not confuse them.
    return _mix_bits(_mix_bits(categories.astype(jnp.uint32)).sum(-1, dtype=jnp.uint32))


def _mix_bits(values: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Returns MurmurHash3's finalizer of `values` + 1. Trained parameters depend on it, so it must not change."""
    mixed = values + 1
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> shift)) * jnp.uint32(multiplier)
    return mixed ^ (mixed >> 16)
