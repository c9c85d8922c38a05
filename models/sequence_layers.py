"""Optional layers for sequences, whose nodes are listed in order.

Attention and the 2-FWL update treat all nodes alike, so they learn slowly that a motif is a run of consecutive letters,
or that the pair (i, j) stacks on (i + 1, j - 1). These layers build that in.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from shardgraph.kernels.numerics import get_matmul_precision, rms_norm
from shardgraph.models.config import ModelConfig
from shardgraph.models.context import BlockContext, Nodes, Pairs
from shardgraph.models.layers import NODES, Projection, apply_projections, make_uniform_param
from shardgraph.models.structure import GraphStructure

_KERNEL_SIZE = 7
_DILATIONS = (1, 3)
_PAIR_OFFSETS = ((1, -1), (-1, 1), (2, -2), (-2, 2), (0, 1), (0, -1), (1, 0), (-1, 0))
"""The pairs that continue a helix, and those beside it, where it continues after a bulge."""
_PAIR_REACH = 2
_MIN_WAVELENGTH, _MAX_WAVELENGTH = 8, 1024


class NodeConvolution(nnx.Module):
    """A convolution over the neighboring letters, a nonlinearity and a projection."""

    def __init__(self, width: int, dilation: int, scale: float) -> None:
        self.dilation = dilation
        self.window = Projection(_KERNEL_SIZE * width, width, NODES, 2**0.5)
        self.output = Projection(width, width, NODES, scale)

    def __call__(self, x: Nodes, context: BlockContext) -> Nodes:
        """Returns the update to add to the node state `x`."""
        row_count, reach = x.shape[1], self.dilation * (_KERNEL_SIZE // 2)
        nodes = context.gather(jnp.where(context.row_mask[..., None], rms_norm(x, NODES), 0))
        nodes = jnp.pad(nodes, ((0, 0), (reach, reach), (0, 0)))
        if context.rows.devices > 1:
            nodes = lax.dynamic_slice_in_dim(nodes, context.structure.row_ids[0], row_count + 2 * reach, axis=1)
        windows = [nodes[:, start : start + row_count] for start in range(0, 2 * reach + 1, self.dilation)]
        return self.output(jax.nn.silu(self.window(jnp.concatenate(windows, axis=-1))))


class NodeProduct(nnx.Module):
    """For each pair channel, the dot product of projections of both nodes."""

    def __init__(self, config: ModelConfig, scale: float) -> None:
        self.rank = config.product_rank
        self.row = Projection(config.node_width, config.pair_width * self.rank, NODES)
        self.column = Projection(config.node_width, config.pair_width * self.rank, NODES, scale)

    def __call__(self, x: Nodes, context: BlockContext) -> Pairs:
        """Returns the update to add to the pair state, from the node state `x`."""
        x = jnp.where(context.row_mask[..., None], rms_norm(x, NODES), 0) * self.rank**-0.25
        row_factors, column_factors = (
            jnp.moveaxis(factors.reshape(*x.shape[:2], -1, self.rank), 2, 0)
            for factors in apply_projections(x, self.row, self.column)
        )
        column_factors = context.gather(column_factors, axis=2)
        return jnp.matmul(row_factors, column_factors.mT, precision=get_matmul_precision(x.dtype))


class PairConvolution(nnx.Module):
    """A convolution of each pair channel over `_PAIR_OFFSETS`."""

    def __init__(self, width: int, scale: float) -> None:
        self.taps = make_uniform_param((len(_PAIR_OFFSETS) * width,), scale / 2)

    def __call__(self, z: Pairs, context: BlockContext) -> Pairs:
        """Returns the update to add to the pair state `z`."""
        row_count, node_count = z.shape[2:]
        padded = _add_neighboring_rows(context.mask_pairs(z), context.structure)
        padded = jnp.pad(padded, ((0, 0), (0, 0), (0, 0), (_PAIR_REACH, _PAIR_REACH)))
        taps = self.taps[...].astype(z.dtype).reshape(len(_PAIR_OFFSETS), len(z), 1, 1, 1)
        terms = [
            tap * padded[:, :, _PAIR_REACH + row :, _PAIR_REACH + column :][:, :, :row_count, :node_count]
            for tap, (row, column) in zip(taps, _PAIR_OFFSETS, strict=True)
        ]
        return sum(terms[1:], terms[0])


def _add_neighboring_rows(z: Pairs, structure: GraphStructure) -> Array:
    """Returns this device's rows `z`, between the `_PAIR_REACH` rows before them and after them."""
    padding = ((0, 0), (0, 0), (_PAIR_REACH, _PAIR_REACH), (0, 0))
    if structure.rows.devices == 1:
        return jnp.pad(z, padding)
    edge_size = min(_PAIR_REACH, structure.row_count)
    start = structure.row_ids[0] // structure.row_count * edge_size

    def gather_edges(edge: Array, offset: int) -> Array:
        edges = jnp.pad(structure.rows.gather(edge, axis=2), padding)
        return lax.dynamic_slice_in_dim(edges, start + offset, _PAIR_REACH, axis=2)

    before, after = gather_edges(z[:, :, -edge_size:], 0), gather_edges(z[:, :, :edge_size], _PAIR_REACH + edge_size)
    return jnp.concatenate([before, z, after], axis=2)


class SequenceLayers(nnx.Module):
    """The layers that `config` enables at the start of a block. `scale` multiplies their initial updates."""

    def __init__(self, config: ModelConfig, scale: float) -> None:
        self.convolutions = nnx.List(
            NodeConvolution(config.node_width, _DILATIONS[index % len(_DILATIONS)], 2 * scale)
            for index in range(config.convolutions)
        )
        self.node_product = nnx.data(NodeProduct(config, scale) if config.product_rank else None)
        self.pair_convolution = nnx.data(PairConvolution(config.pair_width, scale) if config.pair_convolution else None)

    def __call__(self, x: Nodes, z: Pairs, context: BlockContext) -> tuple[Nodes, Pairs]:
        """Returns the node state `x` and the pair state `z` after these layers."""
        x = self.convolve_nodes(x, context)
        if self.pair_convolution:
            with jax.named_scope("pair_convolution"):
                z += self.pair_convolution(z, context)
        if self.node_product:
            with jax.named_scope("node_product"):
                z += self.node_product(x, context)
        return x, z

    def convolve_nodes(self, x: Nodes, context: BlockContext) -> Nodes:
        """Returns the node state `x` after the convolutions."""
        for convolution in self.convolutions:
            with jax.named_scope("node_convolution"):
                x += context.dropout(convolution(x, context))
        return x


def encode_end_distances(structure: GraphStructure, wavelength_count: int) -> Float[Array, "graphs rows channels"]:
    """Returns sines and cosines of each node's distance from the first and the last node, at `wavelength_count`."""
    from_start = jnp.broadcast_to(structure.row_ids[None], structure.row_mask.shape)
    distances = jnp.stack([from_start, structure.n_node[:, None] - 1 - from_start], axis=-1).astype(jnp.float32)
    frequencies = 2 * np.pi / np.geomspace(_MAX_WAVELENGTH, _MIN_WAVELENGTH, wavelength_count, dtype=np.float32)
    angles = lax.collapse(distances[..., None] * frequencies[None, None, None], 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
