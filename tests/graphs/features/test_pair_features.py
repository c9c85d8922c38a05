"""N × N matrices as features."""

import networkx as nx
import numpy as np
import pytest
from labeled_graphs import make_labeled_records, write_records

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.batching import pad_graphs


def restore_matrices(dataset, graphs):
    """Returns the padded numerical pair features of `graphs` in their original units."""
    center, scale = np.array(list(dataset.schema.pair_inputs.numbers.values())).T
    return pad_graphs(graphs, np.arange(len(graphs))).node_pair_numbers * scale + center


def test_numbers_and_categories_reach_the_batch_in_training_and_prediction(tmp_path):
    records = make_labeled_records()
    path = write_records(tmp_path / "graphs.jsonl", records)
    dataset = load_dataset(DataConfig(path=path, targets=["signal"], features=["affinity", "relation"]))
    training_values = np.concatenate([np.ravel(record["affinity"]) for record in records if record["split"] == "train"])
    assert dataset.schema.pair_inputs.numbers == {
        "column affinity": pytest.approx([training_values.mean(), training_values.std()])
    }
    for graphs in (dataset.all_graphs, read_inputs(path, dataset.schema).graphs):
        categories = pad_graphs(graphs, np.arange(len(graphs))).node_pair_categories
        for record, matrix, codes in zip(records, restore_matrices(dataset, graphs), categories, strict=True):
            valid = (slice(record["num_nodes"]),) * 2
            np.testing.assert_allclose(matrix[*valid, 0], record["affinity"], atol=1e-5)
            assert np.array(["", "far", "near"])[codes[*valid, 0]].tolist() == record["relation"]

    records[1]["relation"][0][1] = "inside"
    warnings = read_inputs(write_records(tmp_path / "new.jsonl", records), dataset.schema).warnings
    assert np.flatnonzero(warnings).tolist() == [1]
    records[1]["affinity"].pop()
    with pytest.raises(InputError, match=r"line 2 .*'affinity' needs 6 rows of 6 values"):
        read_inputs(write_records(tmp_path / "invalid.jsonl", records), dataset.schema)


def test_equal_sizes_need_the_explicit_key_and_matrices_distinguish_graphs():
    matrices = np.random.RandomState(0).normal(size=(20, 4, 4, 2))
    graphs = [nx.Graph(nx.path_graph(4).edges, y=index / 3, w=matrix) for index, matrix in enumerate(matrices)]
    assert not load_dataset(DataConfig(features=["w"]), graphs).schema.pair_fields
    dataset = load_dataset(DataConfig(pair_features=["w"]), graphs)
    np.testing.assert_allclose(restore_matrices(dataset, dataset.all_graphs), matrices, atol=1e-5)
    assert len(set(dataset.item_hashes.hashes.tolist())) == len(graphs)
    graphs[7].graph["w"] = matrices[7] + 1
    assert load_dataset(DataConfig(pair_features=["w"]), graphs).fingerprint != dataset.fingerprint


def test_matrices_survive_several_chunks(tmp_path):
    rng = np.random.RandomState(0)
    records = [
        {"num_nodes": size, "edge_index": [[0], [1]], "y": rng.normal(), "w": rng.normal(size=(size, size)).tolist()}
        for size in [2, 3] * 2500
    ]
    dataset = load_dataset(DataConfig(path=write_records(tmp_path / "many.jsonl", records), features=["w"]))
    np.testing.assert_allclose(restore_matrices(dataset, dataset.all_graphs)[-1, ..., 0], records[-1]["w"], atol=1e-5)
