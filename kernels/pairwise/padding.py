"""The node counts at which the H100 kernels need no padded copy of the pairs."""

import math

from shardgraph.common.arithmetic import round_up

_TILE_COLUMNS = 64
_ALIGNMENT = 8


def pad_node_count(node_count: int, multiple: int = 1) -> int:
    """Rounds `node_count` up to a `multiple` that is also one of 64, or within one tile, of 8 (16 bytes)."""
    aligned_count = round_up(node_count, math.lcm(multiple, _ALIGNMENT))
    return aligned_count if aligned_count <= _TILE_COLUMNS else round_up(node_count, math.lcm(multiple, _TILE_COLUMNS))
