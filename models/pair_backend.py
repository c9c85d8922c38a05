"""What a model config asks of the pair layer's backend."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from shardgraph.kernels.pairwise.spec import PairwiseSpec
from shardgraph.models.config import ModelConfig

# Compile time grows with the unrolled layers.
_MAX_UNROLLED_LAYERS = 16


def make_pair_spec(
    config: ModelConfig, dtype: DTypeLike, shape: tuple[int, int, int], *, has_dropout: bool
) -> PairwiseSpec:
    """Returns the spec of a block's pair layer, for one device's `shape` of [graphs, rows, nodes]."""
    # A backend is verified on at least one stage, even if the block runs none.
    has_readout = config.pairs_to_nodes or not (config.has_pair_update or config.pair_feed_forward)
    return PairwiseSpec(
        config.pair_width,
        jnp.dtype(dtype),
        *shape,
        has_prologue=config.has_pair_update,
        has_update=config.has_pair_update,
        has_dropout=has_dropout and config.has_pair_update,
        hidden=2 * config.pair_width if config.pair_feed_forward else 0,
        heads=config.heads if has_readout else 0,
    )


def should_unroll_layers(config: ModelConfig) -> bool:
    """Returns whether to unroll the scan over fused layers.

    A scan copies each kernel's residuals into a stack and out again, which moves as many bytes as the kernels do.
    """
    return config.remat in ("none", "pairs") and config.layers <= _MAX_UNROLLED_LAYERS
