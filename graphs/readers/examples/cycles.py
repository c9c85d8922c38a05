"""Synthetic graphs, labeled with the number of cycles of length 4, 5 and 6 through each node."""

from collections.abc import Iterator

import networkx as nx
import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers import in_memory

_CYCLE_LENGTHS = (4, 5, 6)
_MAX_GRAPH_COUNT = 100_000


def read(options: ReadOptions, graph_count: int) -> Iterator[Records]:
    """Yields `graph_count` uniformly random graphs of 10 to 12 nodes, with a mean degree of 3 to 4."""
    if not 0 < graph_count <= _MAX_GRAPH_COUNT:
        raise InputError(f"example:cycles-N has from 1 to {_MAX_GRAPH_COUNT:,} graphs, not {graph_count:,}.")
    rng = np.random.RandomState(0)
    node_counts = rng.randint(10, 13, graph_count)
    edge_counts = (node_counts * rng.uniform(1.5, 2, graph_count)).round().astype(int)
    seeds = range(graph_count)
    graphs = map(nx.gnm_random_graph, node_counts.tolist(), edge_counts.tolist(), seeds)
    return in_memory.read(map(_add_cycle_counts, graphs), options)


def _add_cycle_counts(graph: nx.Graph) -> nx.Graph:
    counts = np.zeros((len(graph), max(_CYCLE_LENGTHS) + 1), int)
    for cycle in nx.simple_cycles(graph, length_bound=max(_CYCLE_LENGTHS)):
        counts[cycle, len(cycle)] += 1
    for length in _CYCLE_LENGTHS:
        nx.set_node_attributes(graph, dict(enumerate(counts[:, length].tolist())), f"cycles_{length}")
    return graph
