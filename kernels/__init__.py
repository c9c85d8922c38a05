"""Operations on one device's arrays, each with an XLA reference and any number of Pallas back ends."""

from shardgraph.kernels.attention.api import choose_attention, edge_attention
from shardgraph.kernels.chains.api import choose_chains, pair_feed_forward, pair_operands, pair_residual
from shardgraph.kernels.dispatch import BackendError, Choice
from shardgraph.kernels.pooling.api import POOL_MODES, segment_pool

__all__ = [
    "POOL_MODES",
    "BackendError",
    "Choice",
    "choose_attention",
    "choose_chains",
    "edge_attention",
    "pair_feed_forward",
    "pair_operands",
    "pair_residual",
    "segment_pool",
]
