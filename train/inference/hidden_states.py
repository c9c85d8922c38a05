"""Every layer's hidden states and attention weights, for inspection."""

import jax

from shardgraph.common.arithmetic import round_up
from shardgraph.graphs import GraphSet
from shardgraph.graphs.batching import Batch, Shape, pad_graphs
from shardgraph.models import GraphTransformer, States

_NODE_COUNT_MULTIPLE = 8


def compute_hidden_states(module: GraphTransformer, graphs: GraphSet) -> list[States]:
    """Runs `module` on one device, and returns the unpadded states of each of `graphs`."""
    states = []
    for index, (node_count, edge_count) in enumerate(zip(graphs.n_node.tolist(), graphs.n_edge.tolist(), strict=True)):
        # Coarse padding limits the number of executables to compile.
        shape = Shape(1, round_up(node_count, _NODE_COUNT_MULTIPLE), 1 << edge_count.bit_length())
        x, z, attention = jax.device_get(_compute_padded_states(module, pad_graphs(graphs, [index], shape)))
        valid = slice(node_count)
        states.append(States(x[:, 0, valid], z[:, 0, valid, valid], attention[:, 0, :, valid, valid]))
    return states


@jax.jit
def _compute_padded_states(module: GraphTransformer, batch: Batch) -> States:
    return module.states(batch)
