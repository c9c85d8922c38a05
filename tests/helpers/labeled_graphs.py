"""Small random graphs with labels of every task and level, as JSON Lines records."""

import json

import networkx as nx
import numpy as np


def make_labeled_records(graph_count=40):
    """Returns records of connected graphs with 5 to 8 nodes. `signal` depends only on the matrix `affinity`."""
    rng = np.random.RandomState(0)
    records = []
    for index in range(graph_count):
        node_count = 5 + index % 4
        graph = nx.compose(nx.path_graph(node_count), nx.gnp_random_graph(node_count, 0.25, seed=index))
        affinity = (rng.normal() + 0.3 * rng.normal(size=(node_count, node_count))).round(3)
        records.append(
            {
                "num_nodes": node_count,
                "edge_index": np.array(graph.edges).T.tolist(),
                "node_feat": rng.randint(3, size=(node_count, 1)).tolist(),
                "size": node_count + round(rng.uniform(), 3),
                "mass": 100 * round(rng.uniform(), 3) + 0.5,
                "is_dense": int(graph.number_of_edges() > node_count + 1),
                "role": [("leaf", "chain", "hub")[min(degree, 3) - 1] for _, degree in graph.degree],
                "distances": (1.5 * nx.floyd_warshall_numpy(graph)).tolist(),
                "affinity": affinity.tolist(),
                "relation": rng.choice(["near", "far"], (node_count, node_count)).tolist(),
                "signal": float(affinity.mean()),
                "split": ["train", "train", "train", "val", "test"][index % 5],
            }
        )
    return records


def write_records(path, records):
    """Writes `records` to `path` as JSON Lines, and returns the path as a string."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
