"""Embeds the input features and encodings as the initial node and pair states."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from shardgraph.graphs.batching import Batch
from shardgraph.kernels.numerics import get_accumulator_dtype
from shardgraph.models.config import ModelConfig
from shardgraph.models.encodings import count_encoded_channels
from shardgraph.models.layers import NODES, PAIRS, Projection, make_uniform_param
from shardgraph.models.sequence_layers import encode_end_distances
from shardgraph.models.signature import Signature
from shardgraph.models.structure import GraphStructure


class FeatureEmbedding(nnx.Module):
    """Embeds the categorical and numerical features of nodes or edges. Items with neither get a learned constant."""

    def __init__(self, vocabulary_size: int, numerical_count: int, width: int) -> None:
        self.table = make_uniform_param((1 + vocabulary_size, width), 1.0)
        self.numbers = Projection(numerical_count, width, NODES) if numerical_count else None

    def __call__(
        self, categories: Array, numbers: Array, mask: Bool[Array, "graphs items"], dtype: DTypeLike
    ) -> Float[Array, "graphs items width"]:
        mask = mask[..., None]
        table = self.table[...].astype(dtype)
        x = table[None, :1] + table[1 + jnp.where(mask, categories, 0)].sum(-2)
        x /= (1 + categories.shape[-1]) ** 0.5
        if self.numbers:
            # Masked before the product: a NaN in the padding would otherwise reach the kernel's gradient.
            x += self.numbers(jnp.where(mask, numbers, 0).astype(dtype))
        return x


class IncomingEdgeEmbedding(nnx.Module):
    """A node reads only its row of the pairs, so a directed edge is also marked in its receiver's."""

    def __init__(self, config: ModelConfig, signature: Signature) -> None:
        self.edges = FeatureEmbedding(signature.edge_vocabulary, signature.edge_numbers, config.pair_width)
        self.degree = Projection(1, config.node_width, NODES, scale=0.5)


class Embedding(nnx.Module):
    """Computes the initial node states from features and degrees, and the pair states from edges and encodings."""

    def __init__(self, config: ModelConfig, signature: Signature) -> None:
        encoded_width = count_encoded_channels(config)
        self.nodes = FeatureEmbedding(signature.node_vocabulary, signature.node_numbers, config.node_width)
        self.edges = FeatureEmbedding(signature.edge_vocabulary, signature.edge_numbers, config.pair_width)
        # Few of the encodings' channels are far from zero at any pair, so their parameters start large.
        self.pairs = Projection(encoded_width, config.pair_width, PAIRS, scale=encoded_width**0.5)
        self.degree = Projection(1, config.node_width, NODES, scale=0.5)
        self.incoming = IncomingEdgeEmbedding(config, signature) if signature.directed else None
        self.wavelength_count = config.end_distances
        self.ends = (
            Projection(4 * config.end_distances, config.node_width, NODES, 0.5) if config.end_distances else None
        )
        has_pair_features = signature.pair_vocabulary or signature.pair_numbers
        self.pair_inputs = (
            FeatureEmbedding(signature.pair_vocabulary, signature.pair_numbers, config.pair_width)
            if has_pair_features
            else None
        )

    def __call__(
        self, batch: Batch, structure: GraphStructure, encoded: Float[Array, "channels graphs rows nodes"]
    ) -> tuple[Float[Array, "graphs rows node_width"], Float[Array, "pair_width graphs rows nodes"]]:
        dtype = encoded.dtype
        accumulator_dtype = get_accumulator_dtype(dtype)
        batch = jax.tree.map(jnp.asarray, batch)
        with jax.named_scope("nodes"):
            x = self.nodes(batch.node_categories, batch.node_numbers, structure.row_mask, accumulator_dtype)
            x += self.degree(jnp.log1p(structure.degree[:, structure.row_ids, None].astype(accumulator_dtype)))
            if self.ends:
                x += self.ends(encode_end_distances(structure, self.wavelength_count).astype(accumulator_dtype))

        with jax.named_scope("pairs"):
            edges = self.edges(batch.edge_categories, batch.edge_numbers, structure.edge_mask, accumulator_dtype)
            z = structure.add_edges(self.pairs(encoded), jnp.moveaxis(edges, -1, 0).astype(dtype))
        if self.pair_inputs:
            with jax.named_scope("pair_features"):
                z += _embed_pair_features(self.pair_inputs, batch, structure, accumulator_dtype).astype(dtype)
        if self.incoming:
            with jax.named_scope("incoming_edges"):
                in_degree = structure.count_degrees(structure.receivers)[:, structure.row_ids, None]
                x += self.incoming.degree(jnp.log1p(in_degree))
                edges = self.incoming.edges(
                    batch.edge_categories, batch.edge_numbers, structure.edge_mask, accumulator_dtype
                )
                z = structure.add_edges(z, jnp.moveaxis(edges, -1, 0).astype(dtype), reverse=True)
        return x.astype(dtype), z


def _embed_pair_features(
    embedding: FeatureEmbedding, batch: Batch, structure: GraphStructure, dtype: DTypeLike
) -> Float[Array, "pair_width graphs rows nodes"]:
    """Returns the `embedding` of this device's rows of the pair features of `batch`."""
    if batch.node_pair_categories is None or batch.node_pair_numbers is None or not batch.node_pair_numbers.shape[2]:
        raise ValueError("This model is for data with pair features, but the batch has none.")
    mask = structure.row_mask[:, :, None] & structure.node_mask[:, None]
    flat_shape = structure.graph_count, structure.row_count * structure.node_count
    categories, numbers = (
        jnp.reshape(values, (*flat_shape, values.shape[-1]))
        for values in (batch.node_pair_categories, batch.node_pair_numbers)
    )
    pairs = embedding(categories, numbers, mask.reshape(flat_shape), dtype)
    return jnp.moveaxis(pairs.reshape(*mask.shape, -1), -1, 0)
