import networkx as nx
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset


@pytest.mark.parametrize("node_count", [1, 2, 30, 3000])
def test_triangle_labels_match_networkx(node_count):
    dataset = load_dataset(DataConfig(path=f"example:triangles-{node_count}", task="regression"))
    packed = dataset.all_graphs.graphs
    graph = nx.empty_graph(node_count)
    graph.add_edges_from(zip(packed.senders.tolist(), packed.receivers.tolist(), strict=True))
    np.testing.assert_array_equal(dataset.all_graphs.labels[:, 0], list(nx.triangles(graph).values()))
    assert node_count < 30 or np.ptp(dataset.all_graphs.labels) > 5


@pytest.mark.parametrize("node_count", ["0", "99999999", "N", "-5"])
def test_invalid_node_count_is_rejected(node_count):
    with pytest.raises(InputError, match="nodes"):
        load_dataset(DataConfig(path=f"example:triangles-{node_count}"))


def test_cycle_labels_match_brute_force_count():
    graphs = load_dataset(
        DataConfig(path="example:cycles-3", targets=["cycles_4", "cycles_5"], task="regression")
    ).all_graphs
    packed = graphs.graphs
    neighbors = [packed.receivers[packed.senders == node].tolist() for node in range(len(graphs.labels))]

    def count_closed_walks(walk, length):
        if len(walk) == length:
            return walk[0] in neighbors[walk[-1]]
        return sum(count_closed_walks([*walk, node], length) for node in neighbors[walk[-1]] if node not in walk)

    assert graphs.labels.tolist() == [
        [count_closed_walks([node], length) / 2 for length in (4, 5)] for node in range(len(neighbors))
    ]
    assert graphs.labels.any()
