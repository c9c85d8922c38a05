"""Labels on edges and pairs, link prediction, coordinates and folds."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.labels import link_sampling
from shardgraph.graphs.labels.splits import TEST, TRAIN, split_by_group


def get_pair_labels(graphs):
    return dict(zip(map(tuple, graphs.pairs.node_indices.T.tolist()), graphs.labels[:, 0].tolist(), strict=True))


def get_edge_set(graphs):
    return set(zip(graphs.graphs.senders.tolist(), graphs.graphs.receivers.tolist(), strict=True))


def test_edge_and_reverse_are_in_same_split(load_text):
    edges = np.array(nx.gnm_random_graph(12, 30, seed=0).to_directed().edges)
    dataset = load_text([{"edge_index": edges.T.tolist(), "y": (edges.sum(1) + 0.5).tolist()}])
    assert (dataset.schema.level, dataset.schema.symmetric) == ("pair", True)
    assert [len(graph_set.labels) for graph_set in dataset.splits.values()] == [48, 6, 6]
    for graph_set in dataset.splits.values():
        assert get_pair_labels(graph_set) == {(b, a): a + b + 0.5 for a, b in get_pair_labels(graph_set)}
        assert len(get_edge_set(graph_set)) == 60


def test_asymmetric_matrix_labels_every_pair(load_text):
    records = [
        {"edge_index": [[0], [1]], "num_nodes": n, "y": (np.arange(n * n).reshape(n, n) + 0.5).tolist()} for n in (2, 3)
    ]
    dataset = load_text(records)
    assert (dataset.schema.pairs, dataset.schema.symmetric) == ("pair", False)
    assert get_pair_labels(dataset.all_graphs.select_graphs(np.array([False, True])))[2, 1] == 7.5
    with pytest.raises(InputError, match=r"--data.level=pair"):
        load_text(records[1:] * 2)
    assert load_text(records[1:] * 2, level="pair").schema.pairs == "pair"
    with pytest.raises(InputError, match=r"line 1 .* needs 2 rows of 2 values"):
        load_text([records[0] | {"y": [[1, 2], [3]]}, records[1]])


def test_listed_pairs_need_not_be_edges(write_file, load_text):
    write_file("g/nodes.csv", "id\na\nb\nc\n")
    write_file("g/edges.csv", "source,target\na,b\n")
    directory = write_file("g/pairs.csv", "source,target,affinity,split\nc,a,0.5,train\nb,c,1.5,test\n").parent
    from_tables = load_dataset(DataConfig(path=directory))
    assert [get_pair_labels(graph_set) for graph_set in from_tables.splits.values()] == [{(2, 0): 0.5}, {(1, 2): 1.5}]
    record = {"edge_index": [[0], [1]], "num_nodes": 3, "edge_label_index": [[2, 1], [0, 2]], "edge_label": [0.5, 1.5]}
    assert get_pair_labels(load_text([record]).all_graphs) == get_pair_labels(from_tables.all_graphs)
    with pytest.raises(InputError, match="ends at node 3"):
        load_text([record | {"edge_label_index": [[3, 1], [0, 2]]}])
    write_file("g/pairs.csv", "source,target,affinity,split\nc,a,0.5,train\na,c,0.5,test\n")
    with pytest.raises(InputError, match=r"line 3 .* not the split of the same pair at line 2"):
        load_dataset(DataConfig(path=directory))


@given(seed=st.integers(0, 99), directed=st.booleans())
def test_held_out_edges_do_not_leak_into_inputs_or_training_labels(seed, directed):
    graph = nx.gnm_random_graph(14, 40, seed=seed, directed=directed)
    dataset = load_dataset(DataConfig(task="link", split_seed=seed), graph)

    def symmetrize(pairs):
        return set(pairs) | (set() if directed else {(b, a) for a, b in pairs})

    def get_pairs_with_label(label, graphs):
        return symmetrize([tuple(pair) for pair in graphs.pairs.node_indices.T[graphs.labels[:, 0] == label].tolist()])

    val_edges = get_pairs_with_label(1, dataset.splits["val"])
    test_edges = get_pairs_with_label(1, dataset.splits["test"])
    training_edges = symmetrize(graph.edges) - val_edges - test_edges
    assert len(val_edges) == len(test_edges) == (4 if directed else 8)
    assert not val_edges & test_edges
    for graphs in (dataset.splits["val"], dataset.splits["test"], dataset.all_graphs):
        assert get_edge_set(graphs) == training_edges
        assert get_pairs_with_label(0, graphs) == symmetrize(list(nx.non_edges(graph)))

    batches = [dataset.link_sampler.sample_batch(np.array([0]), 0, step) for step in (1, 2, 1)]
    for batch in (*batches, dataset.splits["train"]):
        assert get_pairs_with_label(1, batch) == training_edges - get_edge_set(batch) != set()
        assert get_edge_set(batch) < training_edges
        assert not get_pairs_with_label(0, batch) & training_edges
    assert len(batches[0].labels) <= dataset.link_sampler.max_pair_counts[0]
    assert get_pair_labels(batches[0]) == get_pair_labels(batches[2]) != get_pair_labels(batches[1])


def test_edge_standardization_excludes_held_out_edges():
    graph = nx.path_graph(5)
    for (a, b), split in zip(graph.edges, ["train", "train", "val", "test"], strict=True):
        graph.edges[a, b].update(split=split, weight=[2.0, 4.0, 100.0, 100.0][a])
    assert load_dataset(DataConfig(task="link"), graph).schema.edges.numbers == {"edge_attr": [3.0, 1.0]}


def test_link_task_splits_by_graph_and_samples_negatives_of_large_splits(monkeypatch):
    graphs = [nx.cycle_graph(node_count) for node_count in range(10, 20)]
    test_split = load_dataset(DataConfig(level="pair"), graphs).splits["test"]
    node_count = int(test_split.n_node[0])
    assert test_split.labels.sum() == np.ceil(0.15 * node_count) == node_count - test_split.n_edge[0] / 2
    assert (test_split.labels == 0).sum() == node_count * (node_count - 3) / 2
    monkeypatch.setattr(link_sampling, "MAX_SCORED_PAIRS", 50)
    sampled = load_dataset(DataConfig(level="pair"), graphs).splits["test"]
    assert 0 < (sampled.labels == 0).sum() <= 25
    assert sampled.labels.sum() == test_split.labels.sum()


def test_coordinates_preserve_distances_and_are_validated(load_text):
    record = {"edge_index": [], "num_nodes": 2, "y": 0.5, "pos": [[1e9, 0], [1e9 + 3, 4]]}
    dataset = load_text([record])
    first, second = dataset.all_graphs.graphs.nodes["positions"]
    assert np.linalg.norm(first - second) * dataset.schema.length == pytest.approx(5)
    assert not load_text([record], coordinates=[]).schema.coordinates
    with pytest.raises(InputError, match=r"line 2 .* no finite coordinates"):
        load_text([record, record | {"pos": [[0, 0], [None, 1]]}])
    graph_3d = nx.path_graph(2)
    nx.set_node_attributes(graph_3d, [0, 0, 0], "pos")
    with pytest.raises(InputError, match="3 coordinates for a node, not 2"):
        read_inputs(graph_3d, dataset.schema)


@given(st.integers(5, 40), st.integers(2, 5))
def test_every_graph_is_tested_in_exactly_one_fold(graph_count, fold_count):
    graphs = [("C", index + 0.5) for index in range(graph_count)]
    splits_by_fold = [
        load_dataset(DataConfig(folds=fold_count, fold=fold), graphs).splits for fold in range(fold_count)
    ]
    assert sorted(np.concatenate([splits["test"].ids for splits in splits_by_fold])) == list(range(graph_count))
    assert all(
        sorted(np.concatenate([graph_set.ids for graph_set in splits.values()])) == list(range(graph_count))
        for splits in splits_by_fold
    )


@given(st.lists(st.sampled_from("abcdefgh"), max_size=60))
def test_scaffold_folds_do_not_divide_groups(extra_groups):
    groups = np.array([*"abc", *extra_groups])
    assignments = np.array([split_by_group(groups, DataConfig(folds=3, fold=fold)) for fold in range(3)])
    assert ((assignments == TEST).sum(axis=0) == 1).all()
    assert (assignments == TRAIN).any(axis=1).all()
    assert all(
        (assignments[:, groups == group] == assignments[:, groups == group][:, :1]).all() for group in set(groups)
    )
