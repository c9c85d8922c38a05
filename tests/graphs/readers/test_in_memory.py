import jax.numpy as jnp
import jraph
import networkx as nx
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs


def make_graphs_tuple(node_count, **overrides):
    return jraph.GraphsTuple(
        nodes=np.arange(node_count)[:, None],
        edges=np.linspace(0.5, 1, node_count - 1)[:, None],
        senders=np.arange(node_count - 1),
        receivers=np.arange(1, node_count),
        globals=np.array([[node_count + 0.5]]),
        n_node=np.array([node_count]),
        n_edge=np.array([node_count - 1]),
    )._replace(**overrides)


def make_networkx_graph(node_count):
    graph = nx.Graph(y=node_count + 0.5)
    graph.add_nodes_from((f"n{node}", {"x": node}) for node in range(node_count))
    weights = enumerate(np.linspace(0.5, 1, node_count - 1))
    graph.add_weighted_edges_from((f"n{node}", f"n{node + 1}", weight) for node, weight in weights)
    return graph


def make_json_record(node_count):
    graph = make_graphs_tuple(node_count)
    edge_index = [graph.senders.tolist(), graph.receivers.tolist()]
    return {
        "edge_index": edge_index,
        "node_feat": graph.nodes.tolist(),
        "edge_attr": graph.edges.tolist(),
        "y": node_count + 0.5,
    }


def test_jraph_and_networkx_graphs_match_json_lines(load_text):
    expected = load_text(
        [make_json_record(node_count) | {"split": "val" if node_count == 4 else "train"} for node_count in (1, 3, 5, 4)]
    )
    inputs = [
        {
            "train": [make_graphs_tuple(1), make_graphs_tuple(3), make_graphs_tuple(5)],
            "val": [make_graphs_tuple(4)],
            "test": [],
        },
        {
            "validation": make_graphs_tuple(4, globals=jnp.array(4.5)),
            "train": jraph.batch_np([make_graphs_tuple(1), make_graphs_tuple(3), make_graphs_tuple(5)]),
        },
        {"train": map(make_networkx_graph, (1, 3, 5)), "valid": make_networkx_graph(4)},
    ]
    for graphs in inputs:
        dataset = load_dataset(DataConfig(), graphs)
        assert (dataset.fingerprint, dataset.schema) == (expected.fingerprint, expected.schema)


def test_node_labels_in_jraph_dict_are_not_features():
    graphs = [
        make_graphs_tuple(n, nodes={"x": np.ones((n, 2)), "color": np.arange(n) % 2}, globals=None) for n in (2, 3)
    ]
    dataset = load_dataset(DataConfig(targets=["color"]), {"train": graphs})
    assert (dataset.schema.level, dataset.schema.node_numerical_feature_count, dataset.schema.node_vocabulary_size) == (
        "node",
        2,
        0,
    )
    assert dataset.splits["train"].labels[:, 0].tolist() == [0, 1, 0, 1, 0]
    assert read_inputs(make_graphs_tuple(4, nodes=np.ones((4, 2))), dataset.schema).graphs.labels.shape == (4, 1)


def test_networkx_node_attribute_gives_split():
    graph = nx.karate_club_graph()
    nx.set_node_attributes(graph, {0: "train", 33: "train", 5: "test"}, "split")
    dataset = load_dataset(DataConfig(targets=["club"]), {"train": [graph]})
    labeled_nodes = {
        name: np.flatnonzero(np.isfinite(graphs.labels)).tolist() for name, graphs in dataset.splits.items()
    }
    assert labeled_nodes == {"train": [0, 33], "test": [5]}
    assert dataset.all_graphs.graphs.n_edge.tolist() == [2 * 78]


def test_directed_networkx_graph_stays_directed():
    dataset = load_dataset(DataConfig(), {"train": [nx.MultiDiGraph([(0, 1), (0, 1), (1, 2)], y=0.5)]})
    assert dataset.config.directed
    assert dataset.all_graphs.graphs.senders.tolist() == [0, 1]
    assert read_inputs(nx.path_graph(2), dataset.schema).graphs.graphs.senders.tolist() == [0, 1]


def test_smiles_labels_are_named_after_targets():
    pairs = [("CCO", (0.5, None)), ("C", np.array([1.5, 2.5]))]
    dataset = load_dataset(DataConfig(targets=["a", "b"]), {"train": pairs})
    assert dataset.schema.targets == ("a", "b")
    np.testing.assert_equal(dataset.all_graphs.labels, [[0.5, np.nan], [1.5, 2.5]])


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        ({"trian": [make_graphs_tuple(2)]}, "keys must be train, val and test"),
        ({"train": [make_graphs_tuple(2), "CCO"]}, "type str"),
        ({"train": [make_graphs_tuple(2)], "val": [("CCO", 0.5)]}, "same kind of data"),
        ({"train": [make_graphs_tuple(2, nodes=np.ones((3, 1)))]}, "nodes must be .* of 2 rows"),
        (
            {"train": jraph.batch_np([make_graphs_tuple(2, receivers=np.array([2])), make_graphs_tuple(2)])},
            "item 0 of train: .* node 2",
        ),
        ({"train": [make_graphs_tuple(2, globals=None)]}, "no labels"),
        ({"train": []}, "no records"),
    ],
)
def test_invalid_objects_are_rejected(graphs, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(), graphs)
