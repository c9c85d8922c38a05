import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset

FILES = {
    "nodes": "id,label,age,split\n007,red,1.5,train\n7,blue,2.5,val\n99999999999999999999,red,3.5,test\nNA,blue,4.5,\n",
    "edges": "target,source,km\n007,7,2\n99999999999999999999,7,4\n",
    "features": "0,0.5\n1,0.5\n1,1.5\n0,1.5\n",
}


@pytest.fixture
def load_tables(write_file, tmp_path):
    def write_and_load(files=(), **options):
        for stem, text in (FILES | dict(files)).items():
            write_file(f"graph/{stem}.csv", text)
        return load_dataset(DataConfig(path=tmp_path / "graph", **options))

    return write_and_load


def test_splits_use_same_graph_with_separate_labels(load_tables):
    dataset = load_tables()
    assert (dataset.schema.level, dataset.schema.classes) == ("node", (("blue", "red"),))
    assert all(graphs.packed is dataset.all_graphs.packed for graphs in dataset.splits.values())
    assert dataset.all_graphs.labels[:, 0].tolist() == [1, 0, 1, 0]
    np.testing.assert_equal(dataset.splits["val"].labels[:, 0], [np.nan, 0, np.nan, np.nan])


def test_node_ids_are_text_and_standardization_uses_all_nodes(load_tables):
    graphs = load_tables(directed=True).all_graphs.graphs
    assert (graphs.n_node.tolist(), graphs.senders.tolist(), graphs.receivers.tolist()) == (
        [4],
        [1, 1],
        [0, 2],
    )
    assert graphs.nodes["numbers"].tolist() == [[0, -1], [1, -1], [1, 1], [0, 1]]
    assert graphs.edges["numbers"].shape == (2, 0)


def test_named_node_and_edge_columns_become_features(load_tables):
    dataset = load_tables(features=["age", "km"])
    assert dataset.schema.node_numerical_feature_count == 3
    assert dataset.all_graphs.graphs.edges["numbers"][:, 0].tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_feature_matrix_accepts_decimal_commas(load_tables, delimiter):
    features = FILES["features"].replace(",", delimiter).replace(".", ",")
    assert load_tables({"features": features}).fingerprint == load_tables().fingerprint


def test_feature_matrix_accepts_numpy_savetxt_format(load_tables):
    assert load_tables({"features": FILES["features"].replace(",", "e+00 ")}).fingerprint == load_tables().fingerprint


def test_random_split_assigns_only_labeled_nodes(load_tables):
    nodes = "node,y\n" + "".join(f"{node},{node + 0.5 if node % 2 else ''}\n" for node in range(40))
    dataset = load_tables({"nodes": nodes, "edges": "source,target\n", "features": "1\n" * 40})
    assert [np.isfinite(graphs.labels).sum() for graphs in dataset.splits.values()] == [16, 2, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges": "source,target\n7,007\n7,07\n"}, "line 3 of edges.csv: '07' .* not a node"),
        ({"nodes": "1,red\n007,red\n7,blue\n"}, "nodes.csv needs a header"),
        ({"edges": "7,007\n7,NA\n"}, "needs a header"),
        ({"nodes": FILES["nodes"] + "7,red,1,\n"}, "line 6 .* already the id of line 3"),
        ({"features": "a,b\n" + FILES["features"]}, "5 rows for 4 nodes"),
        ({"features": "0,1\n0,inf\n0,1\n0,1\n"}, "line 2 of features.csv.* infinite"),
    ],
)
def test_inconsistent_tables_are_rejected(load_tables, files, message):
    with pytest.raises(InputError, match=message):
        load_tables(files)
