"""A synthetic graph of any size, labeled with the number of triangles at each node."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from shardgraph.graphs.containers.raw_graphs import RawGraphs, check_node_count
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table

_MEAN_DEGREE = 8


def read(options: ReadOptions, node_count: int) -> Iterator[Records]:
    """Yields a random geometric graph on the unit torus. `node_count` is also the seed."""
    check_node_count(node_count)
    points = np.random.RandomState(node_count).random((node_count, 2))
    radius = (_MEAN_DEGREE / (np.pi * node_count)) ** 0.5
    pairs = KDTree(points, boxsize=1).query_pairs(radius, output_type="ndarray")
    edge_index = np.concatenate([pairs, pairs[:, ::-1]]).T
    edge_count = edge_index.shape[1]
    adjacency = csr_array((np.ones(edge_count, np.int64), tuple(edge_index)), shape=(node_count, node_count))
    triangle_counts = (adjacency @ adjacency * adjacency).sum(axis=1) // 2
    yield Records(
        format="a random geometric graph",
        table=Table([], [], 1, lambda _: f"example:triangles-{node_count}"),
        errors=[None],
        graphs=RawGraphs(np.array([node_count]), np.array([edge_count]), edge_index),
        nodes=Table(["triangle_count"], [triangle_counts.tolist()], node_count, lambda row: f"node {row}"),
    )
