import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.sources.paths import list_data_files

METADATA = """dataset_name: small
separator: ";"
node_data: [{file_name: atoms.csv, node_id_field: atom, graph_id_field: sample}]
edge_data: [{file_name: bonds.csv, src_id_field: left, dst_id_field: right, graph_id_field: sample}]
graph_data: {file_name: samples.csv, graph_id_field: sample}
"""
FILES = {
    "nodes.csv": 'graph_id,node_id,feat\n0,0,"0.5, 1"\n1,0,"1.5, 2"\n0,1,"2.5, 3"\n1,1,"3.5, 4"\n1,2,"4.5, 5"\n',
    "edges.csv": 'graph_id,src_id,dst_id,feat\n1,2,0,"1, 2"\n0,0,1,"3, 4"\n',
    "graphs.csv": "graph_id,label\n1,0.5\n0,1.5\n",
}


@pytest.fixture
def load_files(write_file, tmp_path):
    def write_and_load(files, **options):
        for name, text in files.items():
            write_file(f"dataset/{name}", text)
        return load_dataset(DataConfig(path=tmp_path / "dataset", **options))

    return write_and_load


def test_graphs_follow_order_of_graph_table(load_files, tmp_path):
    dataset = load_files(FILES)
    assert (dataset.all_graphs.n_node.tolist(), dataset.all_graphs.labels.tolist()) == ([3, 2], [[0.5], [1.5]])
    graphs = read_inputs(tmp_path / "dataset", dataset.schema).records.graphs
    assert graphs.edge_index.tolist() == [[2, 0], [0, 1]]
    assert graphs.node_features["node_feat_0"].tolist() == [1.5, 3.5, 4.5, 0.5, 2.5]
    assert graphs.edge_features["edge_attr_1"].tolist() == [2, 4]


def test_metadata_names_files_and_columns(load_files, tmp_path):
    files = {
        "meta.yaml": METADATA,
        "atoms.csv": "sample;atom\na;0\na;1\nb;0\n",
        "bonds.csv": "right;left;sample\n0;1;a\n",
        "samples.csv": "sample;label\na;0.5\nb;1.5\n",
    }
    graphs = load_files(files, directed=True).all_graphs.graphs
    assert (graphs.n_node.tolist(), graphs.senders.tolist()) == ([2, 1], [1])
    assert "dataset/meta.yaml" in list_data_files(tmp_path / "dataset")


def test_node_masks_split_several_graphs(load_files):
    nodes = "graph_id,node_id,train_mask,test_mask\n0,0,1,0\n0,1,1,0\n1,0,0,1\n1,2,0,1\n"
    assert load_files(FILES | {"nodes.csv": nodes}).splits["test"].labels.tolist() == [[0.5]]
    with pytest.raises(InputError, match="'test and train'"):
        load_files(FILES | {"nodes.csv": nodes + "1,1,1,0\n"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"graphs.csv": "graph_id,label\n1,0.5\n"}, "'0' in 'graph_id' is not a graph of graphs.csv"),
        ({"edges.csv": "graph_id,src_id,dst_id\n0,0,2\n"}, "'2' in 'dst_id' is not a node of its graph"),
        ({"edges.csv": "src_id,dst_id\n0,1\n"}, "Add the column graph_id to edges.csv"),
        ({"nodes.csv": "node_id\n0\n1\n2\n"}, "nodes.csv needs a column graph_id"),
        ({"meta.yaml": "node_data: [a, b]\nedge_data: [c]\n"}, "heterogeneous"),
        ({"meta.yaml": METADATA}, "'atoms.csv', which is not a table"),
        ({"meta.yaml": "edge_data: [\n"}, "not valid YAML"),
    ],
)
def test_inconsistent_tables_are_rejected(load_files, files, message):
    with pytest.raises(InputError, match=message):
        load_files(FILES | files)
