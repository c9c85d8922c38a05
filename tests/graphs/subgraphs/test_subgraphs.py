"""Tests the cutting of graphs against NetworkX and dense NumPy references. No model runs here."""

import json
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.common.errors import InputError
from shardgraph.graphs import Schema, load_dataset, read_inputs
from shardgraph.graphs.batching import pad_graphs
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.graph_set import GraphSet, PackedGraphs
from shardgraph.graphs.subgraphs import CutGraphs, SubgraphLinkSampler
from shardgraph.graphs.subgraphs.context import iterate_blocks
from shardgraph.graphs.subgraphs.sparse_graph import SparseGraph


def make_sparse_graph(*graphs):
    edge_lists = [np.array(sorted(graph.to_directed().edges), int).reshape(-1, 2) for graph in graphs]
    senders, receivers = np.concatenate(edge_lists).T
    arrays = {"n_node": np.array(list(map(len, graphs))), "n_edge": np.array(list(map(len, edge_lists)))}
    packed = PackedGraphs(arrays | {"senders": senders, "receivers": receivers}, lambda *_: "")
    return SparseGraph(GraphSet(packed, np.arange(len(graphs)), "node", np.zeros((0, 0))), graphs[0].is_directed())


def write_graph(path, node_count=120, feature_count=3, seed=0, **arrays):
    """Writes a random graph with node labels. The first feature is the node's index."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(node_count, feature_count))
    features[:, 0] = np.arange(node_count)
    edges = np.array(nx.gnm_random_graph(node_count, 3 * node_count, seed).edges)
    np.savez(path, **{"edges": edges, "x": features, "y": rng.normal(size=node_count)} | arrays)
    return path


def load_cut_dataset(path, **options):
    return load_dataset(DataConfig(path=str(path), **{"subgraph_nodes": 16} | options))


def get_node_indices(schema, node_numbers):
    center, scale = next(iter(schema.nodes.numbers.values()))
    return np.rint(node_numbers[..., 0] * scale + center).astype(int)


@given(st.integers(1, 60), st.integers(0, 150), st.integers(2, 24), st.booleans(), st.integers(0, 99))
def test_cores_partition_the_nodes_and_subgraphs_are_induced(node_count, edge_count, size, directed, seed):
    graph = nx.gnm_random_graph(node_count, edge_count, seed, directed)
    graph.add_edge(0, 0)
    sparse_graph = make_sparse_graph(graph)
    partition = sparse_graph.partition_with_halos(size)
    subgraph_ids, senders, receivers, edges = sparse_graph.find_induced_edges(partition)
    all_edges = sorted(graph.to_directed().edges)
    cores = []
    for index, (row, count, core_count) in enumerate(
        zip(partition.nodes, partition.counts, partition.core_counts, strict=True)
    ):
        nodes = row[:count].tolist()
        cores += nodes[:core_count]
        reachable = set().union(
            *(nx.node_connected_component(graph.to_undirected(), node) for node in row[:core_count])
        )
        assert len(set(nodes)) == count == min(size, len(reachable))
        assert set(nodes) <= reachable
        is_member = subgraph_ids == index
        actual = list(zip(row[senders[is_member]].tolist(), row[receivers[is_member]].tolist(), strict=True))
        assert sorted(actual) == sorted(graph.subgraph(nodes).to_directed().edges)
        assert actual == [all_edges[edge] for edge in edges[is_member]]
    assert sorted(cores) == list(range(node_count))


def test_halos_of_a_grid_contain_every_neighbor_of_their_cores():
    graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(30, 30))
    partition = make_sparse_graph(graph).partition_with_halos(64)
    for row, core_count in zip(partition.nodes, partition.core_counts, strict=True):
        assert nx.node_boundary(graph, row[:core_count]) <= set(row)


def test_a_graph_is_cut_the_same_way_after_another_graph():
    first, second = nx.gnm_random_graph(50, 90, 1), nx.gnm_random_graph(70, 100, 2)
    alone, both = (make_sparse_graph(*graphs).partition_with_halos(12) for graphs in ([second], [first, second]))
    last = both.select_subgraphs(slice(-len(alone.counts), None))
    np.testing.assert_array_equal(last.nodes[last.node_mask] - 50, alone.nodes[alone.node_mask])


def test_a_star_needs_no_more_subgraphs_than_any_graph():
    partition = make_sparse_graph(nx.star_graph(3999)).partition_with_halos(16)
    assert len(partition.counts) == 1000
    assert (partition.nodes == 0).any(axis=1).all()


def test_common_neighbors_match_networkx():
    graph = nx.gnm_random_graph(30, 120, 0)
    pairs = list(nx.non_edges(graph))
    expected = [
        (len(nx.common_neighbors(graph, first, second)), index)
        for first, second, index in nx.resource_allocation_index(graph, pairs)
    ]
    np.testing.assert_allclose(make_sparse_graph(graph).count_common_neighbors(np.array(pairs)), expected)


def test_context_matches_dense_reference(tmp_path):
    dataset = load_cut_dataset(write_graph(tmp_path / "graph.npz"))
    features = np.asarray(dataset.all_graphs.packed.arrays["node_numbers"], float)
    features = features - features.mean(axis=0)
    graph = nx.gnm_random_graph(120, 360, 0)
    adjacency = nx.to_numpy_array(graph)
    degrees = adjacency.sum(axis=1)
    diffusion = (adjacency + np.eye(120)) / np.sqrt(np.outer(degrees + 1, degrees + 1))
    blocks = dict(iterate_blocks(SparseGraph(dataset.all_graphs, False), dataset.schema.subgraphs))
    np.testing.assert_allclose(blocks["mean"], adjacency @ features / np.maximum(degrees, 1)[:, None], atol=1e-5)
    np.testing.assert_allclose(blocks["diffusion 8"], np.linalg.matrix_power(diffusion, 8) @ features, atol=1e-5)
    np.testing.assert_allclose(blocks["structure"][:, 0], np.log1p(degrees), atol=1e-5)
    neighbors = features[list(graph[5])]
    expected = np.column_stack([neighbors.std(axis=0), neighbors.min(axis=0), neighbors.max(axis=0)])
    np.testing.assert_allclose(blocks["extremes"][5], expected.ravel(), atol=1e-5)


def test_projection_retains_the_subspace_of_low_rank_features(tmp_path):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(5, 300))
    dataset = load_cut_dataset(write_graph(tmp_path / "graph.npz", x=rng.normal(size=(120, 5)) @ basis))
    projection = dataset.schema.subgraphs.projection
    features = np.asarray(dataset.all_graphs.packed.arrays["node_numbers"])
    assert projection.shape == (300, 128)
    np.testing.assert_allclose(features @ projection @ projection.T, features, atol=0.02)
    assert Schema.from_dict(json.loads(json.dumps(dataset.schema.to_dict()))) == dataset.schema


def test_subgraphs_have_the_labels_of_their_nodes_and_split(tmp_path):
    dataset = load_cut_dataset(write_graph(tmp_path / "graph.npz"))
    cut_graphs = CutGraphs.from_graphs(dataset.all_graphs, dataset.schema)
    subgraph_sets = {
        "train": cut_graphs.make_training_set(dataset.splits["train"]),
        "val": cut_graphs.make_validation_sets(dataset.splits["val"])[0],
    }
    for (name, subgraphs), max_count in zip(subgraph_sets.items(), (3, 1), strict=True):
        nodes = get_node_indices(dataset.schema, subgraphs.packed.take(subgraphs.ids)["node_numbers"])
        is_labeled = ~np.isnan(subgraphs.labels[:, 0])
        labels = dataset.splits[name].labels[:, 0]
        np.testing.assert_array_equal(subgraphs.labels[is_labeled, 0], labels[nodes[is_labeled]])
        counts = np.bincount(nodes[is_labeled], minlength=120)
        np.testing.assert_array_equal(counts > 0, ~np.isnan(labels))
        assert counts.max() == max_count


def test_no_label_reaches_an_input(tmp_path):
    batches = []
    for index, labels in enumerate(np.random.default_rng(0).normal(size=(2, 120))):
        dataset = load_cut_dataset(write_graph(tmp_path / f"{index}.npz", y=labels))
        graphs = dataset.splits["train"]
        subgraphs = CutGraphs.from_graphs(graphs, dataset.schema).make_training_set(graphs)
        batches.append(pad_graphs(subgraphs, np.arange(len(subgraphs))))
    for first, second in zip(*batches, strict=True):
        np.testing.assert_array_equal(first, second)


def test_masked_and_held_out_edges_reach_no_input(tmp_path):
    """A step's inputs are those that `predict` computes from a file without the masked and the held-out edges."""
    path = write_graph(tmp_path / "graph.npz")
    dataset = load_cut_dataset(path, task="link", subgraph_nodes=8)
    sampler = SubgraphLinkSampler(dataset.link_sampler, dataset.schema, batch_size=len(np.load(path)["edges"]))
    ids = np.arange(len(sampler.graphs))
    subgraphs = sampler.sample_batch(ids, seed=3, step=2)
    batch = pad_graphs(subgraphs, ids)
    pairs = get_node_indices(dataset.schema, batch.node_numbers[:, :2])
    hidden_edges = {*map(frozenset, pairs[subgraphs.labels[:, 0] == 1].tolist())}
    for graphs in (dataset.splits["val"], dataset.splits["test"]):
        hidden_edges |= {*map(frozenset, graphs.pairs.node_indices.T[graphs.labels[:, 0] == 1].tolist())}
    edges = [edge for edge in np.load(path)["edges"].tolist() if frozenset(edge) not in hidden_edges]
    assert len(edges) == 360 - len(hidden_edges) < 260

    graphs = read_inputs(write_graph(tmp_path / "visible.npz", edges=np.array(edges)), dataset.schema).graphs
    pair_index = replace(graphs.pairs, counts=np.array([len(pairs)]), node_indices=pairs.T[::-1])
    graphs = replace(graphs, pairs=pair_index, labels=subgraphs.labels)
    (chunk,) = CutGraphs.from_graphs(graphs, dataset.schema).iterate_chunks(graphs)
    for actual, expected in zip(batch, pad_graphs(chunk.graphs, ids), strict=True):
        np.testing.assert_array_equal(actual, expected)
    other_epoch = pad_graphs(sampler.sample_batch(ids, seed=3, step=3), ids)
    assert not np.array_equal(other_epoch.node_numbers, batch.node_numbers)


@pytest.mark.parametrize(
    ("node_count", "options", "expected"),
    [
        (750, {}, 0),
        (751, {}, 32),
        (751, {"task": "link"}, 16),
        (751, {"subgraph_nodes": 0}, 0),
        (751, {"order": True}, 0),
    ],
)
def test_default_size(tmp_path, node_count, options, expected):
    config = DataConfig(path=str(write_graph(tmp_path / "graph.npz", node_count)), **options)
    dataset = load_dataset(config, cuts_large_graphs=True)
    assert dataset.config.subgraph_nodes == expected
    assert bool(dataset.schema.subgraphs) == bool(expected)
    assert load_dataset(config).schema.subgraphs is None


def test_invalid_requests_are_rejected(tmp_path, molecules):
    for size in (-1, 1, 10**6):
        with pytest.raises(InputError, match="must be from 2 to 16,384"):
            DataConfig(subgraph_nodes=size)
    with pytest.raises(InputError, match="needs the whole graph"):
        load_cut_dataset(molecules, targets=["y"])
    link_schema = load_cut_dataset(write_graph(tmp_path / "graph.npz"), task="link").schema
    with pytest.raises(InputError, match="List the pairs that you need"):
        read_inputs(write_graph(tmp_path / "large.npz", 3000), link_schema)
    with pytest.raises(InputError, match="predicts pairs from subgraphs"):
        load_dataset(DataConfig(path=str(tmp_path / "graph.npz")), base=link_schema)


def test_a_grid_with_many_labels_gets_halos_in_place_of_propagated_features(tmp_path):
    edges = np.array(nx.convert_node_labels_to_integers(nx.grid_2d_graph(40, 40)).edges)
    config = DataConfig(path=str(write_graph(tmp_path / "grid.npz", 1600, edges=edges)))
    spec = load_dataset(config, cuts_large_graphs=True).schema.subgraphs
    assert (spec.node_count, spec.propagates_features, spec.feature_count) == (64, False, 3)
    assert load_dataset(
        replace(config, split_fractions=[0.1, 0.1, 0.8]), cuts_large_graphs=True
    ).schema.subgraphs.propagates_features
