"""The substructure counts of `FingerprintHead`."""

from collections import Counter

import networkx as nx
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.graphs.batching import Shape, pad_graphs
from shardgraph.models import GraphStructure
from shardgraph.models.fingerprint import count_substructures
from shardgraph.parallel import Rows
from shardgraph.train import fit

HEAD = "--model.head={class_path: shardgraph.models.FingerprintHead, init_args: {size: 64, width: 8, dropout: 0.3}}"


def test_counts_match_the_subgraph_hashes_of_networkx():
    rng = np.random.default_rng(0)
    graphs = [nx.random_labeled_tree(size, seed=size) for size in (1, 7, 12, 20)]
    for graph in graphs:
        graph.graph["y"] = rng.normal()
        nx.set_node_attributes(graph, {node: rng.choice(["a", "b"]) for node in graph}, "color")
    dataset = load_dataset(DataConfig(features=["color"]), {"train": graphs})
    batch = pad_graphs(dataset.splits["train"], range(4), Shape(graphs=5, nodes=24, edges=48))
    counts = np.asarray(count_substructures(GraphStructure(batch, Rows()), radius=2, size=2**20))

    expected = []
    for graph in graphs:
        hashes = nx.weisfeiler_lehman_subgraph_hashes(
            graph, node_attr="color", iterations=2, include_initial_labels=True
        )
        expected.append(Counter(item for values in hashes.values() for item in enumerate(values)))
    products = [[sum(first[key] * second[key] for key in first) for second in expected] for first in expected]
    np.testing.assert_array_equal(counts[:4] @ counts[:4].T, products)
    assert not counts[4].any()


@pytest.mark.slow
def test_losses_with_dropout_do_not_depend_on_the_mesh(make_tiny_config, tmp_path, read_metric):
    for pair in (1, 2):
        fit(make_tiny_config(tmp_path / str(pair), HEAD, f"--mesh.pair={pair}", "--model.layers=1", "--train.steps=3"))
    np.testing.assert_allclose(read_metric(tmp_path / "1"), read_metric(tmp_path / "2"), rtol=1e-4)
