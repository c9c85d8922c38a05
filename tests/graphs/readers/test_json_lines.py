import json

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs

PATH_GRAPH = {"edge_index": [[0, 1], [1, 2]], "num_nodes": 3, "y": 0.5}


def test_graphs_are_packed_with_global_indices_and_isolated_nodes(load_text):
    single_node = {"edge_index": [], "num_nodes": 1, "y": 1.5}
    graphs = load_text(
        [PATH_GRAPH | {"num_nodes": 4}, single_node, {"edge_index": [[1], [0]], "y": 2.5}]
    ).all_graphs.graphs
    assert (graphs.n_node.tolist(), graphs.n_edge.tolist()) == ([4, 1, 2], [4, 0, 2])
    assert (graphs.senders.tolist(), graphs.receivers.tolist()) == ([0, 1, 1, 2, 5, 6], [1, 0, 2, 1, 6, 5])
    assert graphs.nodes["categories"].shape == graphs.nodes["numbers"].shape == (7, 0)
    assert (graphs.nodes["categories"].dtype, graphs.edges["numbers"].dtype) == (np.int32, np.float32)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edge_index": [[0], [3]]}, "ends at node 3"),
        ({"edge_index": [[0], [-1]]}, "ends at node -1"),
        ({"edge_index": [[0], [2**32 + 1]]}, "ends at node 4294967297"),
        ({"edge_index": [[0], [2**70]], "num_nodes": None}, "the limit is 16,777,216"),
        ({"edge_index": [[0], [1.5]]}, "must hold integers"),
        ({"edge_index": [[0, 1], [1, 2], [2, 0]]}, "two lists"),
        ({"edge_index": [[0, 1], [1]]}, "rows of equal length"),
        ({"num_nodes": 10**12}, "the limit is 16,777,216"),
        ({"num_nodes": 2.5}, "not an integer"),
        ({"num_nodes": 0}, "no nodes"),
        ({"node_feat": [[1], [2]]}, "2 rows for 3 nodes"),
        ({"node_feat": [1, 2, 3]}, "has 1 columns, but it has 0 at line 1"),
        ({"node_feat": [1, 2, float("inf")]}, "infinite"),
        ({"edge_attr": [1.0, 1e300]}, "too large"),
        ({"edge_attr": ["single", "double"]}, "must hold numbers"),
        ({"y": float("inf")}, "infinite"),
        ({"y": [0.5, 1.5]}, "has 2 values"),
    ],
)
def test_invalid_record_is_rejected_with_line_number(load_text, overrides, message):
    with pytest.raises(InputError, match=rf"line 2 of my\.jsonl: .*{message}"):
        load_text([PATH_GRAPH, PATH_GRAPH | overrides, PATH_GRAPH])


@pytest.mark.parametrize("line", ["{", "[1]", '{"y": 1}', '{"y": ' + "[" * 100_000], ids=range(4))
def test_invalid_line_retains_its_row_in_prediction(load_text, write_file, line):
    path = write_file("new.jsonl", f"{json.dumps(PATH_GRAPH)}\n\n{line}\n{json.dumps(PATH_GRAPH)}")
    inputs = read_inputs(path, load_text([PATH_GRAPH]).schema)
    assert [error is None for error in inputs.errors] == [True, False, True]
    assert list(map(inputs.graphs.format_location, range(2))) == ["line 1 of new.jsonl", "line 4 of new.jsonl"]


def test_feature_columns_get_separate_types_and_embedding_rows(load_text):
    rows = [[6, 10.0, 0.0, 5], [8, 20.0, 1.0, 6], [6, 30.0, 1.0, 7]]
    unseen = [[7, 1000.0, 0.0, 6]] * 3
    dataset = load_text(
        [PATH_GRAPH | {"node_feat": rows, "split": "train"}, PATH_GRAPH | {"node_feat": unseen, "split": "val"}]
    )
    train, val = (graphs.graphs.nodes for graphs in dataset.splits.values())
    assert (dataset.schema.node_vocabulary_size, dataset.schema.node_numerical_feature_count) == (7, 2)
    assert train["categories"].tolist() == [[1, 4], [2, 5], [1, 6]]
    assert val["categories"][0].tolist() == [0, 5]
    assert train["numbers"] == pytest.approx(np.array([[-(1.5**0.5), 0], [0, 1], [1.5**0.5, 1]]))


def test_schema_fixes_feature_types_of_new_data(load_text):
    train_dataset = load_text([PATH_GRAPH | {"node_feat": [[1, 1.0], [2, 2.0], [3, 4.0]]}])
    new_dataset = load_text([PATH_GRAPH | {"node_feat": [[1.0, 1], [2.0, 2], [3.0, 4]]}], schema=train_dataset.schema)
    np.testing.assert_equal(new_dataset.all_graphs.graphs.nodes, train_dataset.all_graphs.graphs.nodes)
    with pytest.raises(InputError, match="trained on the node features"):
        load_text([PATH_GRAPH | {"node_feat": [[1, 1, 1]] * 3}], schema=train_dataset.schema)


def test_integer_features_with_many_values_or_columns_are_numerical(load_text):
    assert (
        load_text([{"edge_index": [], "node_feat": list(range(500)), "y": 0.5}]).schema.node_numerical_feature_count
        == 1
    )
    assert (
        load_text([PATH_GRAPH | {"node_feat": np.eye(3, 100, dtype=int).tolist()}]).schema.node_numerical_feature_count
        == 100
    )


def test_constant_feature_is_not_rescaled(load_text):
    train_dataset = load_text([PATH_GRAPH | {"node_feat": [0.1] * 3}])
    new_dataset = load_text([PATH_GRAPH | {"node_feat": [0.2] * 3}], schema=train_dataset.schema)
    assert new_dataset.all_graphs.graphs.nodes["numbers"] == pytest.approx(0.1)


def test_multiple_targets_allow_missing_labels(load_text):
    dataset = load_text([PATH_GRAPH | {"y": [0.5, None]}, PATH_GRAPH | {"y": None}, PATH_GRAPH | {"y": [1.5, 2.5]}])
    assert dataset.schema.targets == ("y_0", "y_1")
    np.testing.assert_equal(dataset.all_graphs.labels, [[0.5, np.nan], [np.nan, np.nan], [1.5, 2.5]])


def test_node_labels_of_multiple_graphs_are_split_by_graph(load_text):
    pair = {"edge_index": [[0], [1]], "y": [1, None], "split": "test"}
    dataset = load_text([PATH_GRAPH | {"y": [0, 1, 0], "split": "train"}, pair])
    assert (dataset.schema.level, dataset.schema.task) == ("node", "binary")
    np.testing.assert_equal(dataset.splits["test"].labels, [[1], [np.nan]])
    assert dataset.splits["test"].graphs.senders.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"line 2 .* needs 2 values"):
        load_text([PATH_GRAPH | {"y": [0, 1, 0]}, pair | {"y": [1]}])


def test_ambiguous_label_length_requires_level(load_text):
    records = [PATH_GRAPH | {"y": [0.5, 1.5, 2.5]}] * 2
    with pytest.raises(InputError, match=r"--data\.level=node"):
        load_text(records)
    assert load_text(records, level="node").all_graphs.labels.shape == (6, 1)
    assert load_text(records, level="graph").all_graphs.labels.shape == (2, 3)


def test_directory_with_one_file_per_split_is_read(write_file, tmp_path):
    write_file("set/train.jsonl", [PATH_GRAPH | {"node_feat": [1, 2, 3]}] * 2)
    write_file("set/Valid.jsonl", [PATH_GRAPH | {"node_feat": [1.0, 2.0, 3.0], "y": 7.5}])
    write_file("set/test.jsonl", [{"edge_index": [], "node_feat": [1]}])
    write_file("set/all.csv", "not,read\n")
    dataset = load_dataset(DataConfig(path=tmp_path / "set"))
    assert {name: graphs.labels[:, 0].tolist() for name, graphs in dataset.splits.items()} == {
        "train": [0.5, 0.5],
        "val": [7.5],
    }
    assert dataset.splits["val"].format_location(0) == "line 1 of Valid.jsonl"
    assert dataset.schema.node_vocabulary_size == 4
    assert "split: test has no labels, so it is left out" in dataset.notes

    write_file("set/test.jsonl", [PATH_GRAPH])
    with pytest.raises(InputError, match=r"features of line 1 of test\.jsonl \(none\) differ"):
        load_dataset(dataset.config)
    write_file("set/train.csv", "smiles,y\nC,1\n")
    with pytest.raises(InputError, match="Keep only one"):
        load_dataset(dataset.config)
