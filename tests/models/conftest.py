import numpy as np
import pytest

from shardgraph.graphs.batching import Batch


@pytest.fixture(scope="session")
def make_batch():
    """`make_batch(graphs, node_count, edge_count)` pads NetworkX graphs. Features come from "category" attributes."""

    def pad_graphs(graphs, node_count, edge_count, invalid_padding=False):
        graph_count = len(graphs)
        padding_category, padding_value = (-12345, np.nan) if invalid_padding else (0, 0)
        node_categories, edge_categories = (
            np.full((graph_count, n, 1), padding_category, np.int32) for n in (node_count, edge_count)
        )
        node_numbers, edge_numbers = (
            np.full((graph_count, n, 1), padding_value, np.float32) for n in (node_count, edge_count)
        )
        edge_index = np.full((2, graph_count, edge_count), 1 if invalid_padding else 0, np.int32)
        n_edge = np.zeros(graph_count, np.int32)
        for row, graph in enumerate(graphs):
            for node, category in graph.nodes(data="category", default=0):
                node_categories[row, node], node_numbers[row, node] = category, category / 2
            for edge, (i, j, category) in enumerate(graph.to_directed().edges(data="category", default=0)):
                edge_index[:, row, edge] = i, j
                edge_categories[row, edge], edge_numbers[row, edge] = category, category / 2
                n_edge[row] += 1
        n_node = np.array([len(graph) for graph in graphs], np.int32)
        ids = np.arange(graph_count, dtype=np.int32)
        return Batch(node_categories, node_numbers, *edge_index, edge_categories, edge_numbers, n_node, n_edge, ids)

    return pad_graphs
