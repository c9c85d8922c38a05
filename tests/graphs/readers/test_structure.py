"""Headers, titles, totals, ids and masks are not data."""

import networkx as nx
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers import read_source

EDGES = list(nx.karate_club_graph().edges)
MASK_HEADER = "node_id,label,train_mask,val_mask,test_mask"


def read_records(path, **options):
    return Records.concatenate(list(read_source(None, str(path), ReadOptions(**options))))


def list_edges(records):
    node_ids = records.get_node_ids()
    return [(node_ids[source], node_ids[target]) for source, target in records.graphs.edge_index.T]


def format_edges(row="{} {}", edges=EDGES):
    return "".join(row.format(*edge) + "\n" for edge in edges)


def get_cells(table, name):
    return list(table.cells[table.find_column(name)])


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [
        ("g.edges", "node_1,node_2\n", "{},{}", ""),
        ("g.csv", "node_1,node_2\n", "{},{}", ""),
        ("g.csv", "Node 1,Node 2\n", "{},{}", "Total,\n"),
        ("g.csv", ":END_ID,:START_ID\n", "{1},{0}", ""),
        ("g.csv", ",protein1,protein2\n", "9,{},{}", ""),
        ("g.tsv", "FromNodeId\tToNodeId\n", "{}\t{}", "Total\t78\n"),
        ("g.txt", "u v\n", "{} {}", ""),
        ("g.txt", "Zachary's karate club\n", "{} {}", ""),
        ("g.csv", "Karate club\n", '"{}","{}",', ""),
        ("g.edges", "member friend\n", "{} {}", "member friend\n"),
        ("g.edges", "Exported from a club to a file\nweight target source\n", "0.5 {1} {0}", ""),
        ("g.edges", "# weight src dst\n", "5 {} {}", ""),
        ("g.edges", "Karate club\n34 78\n", "{} {}", ""),
        ("g.edges", "34 78\n", "{} {}", ""),
        ("g.txt", "%%MatrixMarket matrix coordinate real general\n34 34 78\n", "{} {} 0.5", ""),
        ("g.edges", "", "{} {}.0", "Total 78\n"),
        ("g.csv", "", "{:.18e},{}", ""),
        ("g.csv", "source,target\n", "{}.0,{}", ""),
    ],
)
def test_edge_list_equals_clean_file(write_file, name, head, row, tail):
    records = read_records(write_file(name, head + format_edges(row) + tail))
    assert records.graphs.n_node.tolist() == [34]
    assert list_edges(records) == [(str(source), str(target)) for source, target in EDGES]


@pytest.mark.parametrize(
    "text",
    [
        "node1 node2\nnode3 node4\nnode4 node5\n",
        "u v\nv w\nw x\n",
        "begin stop\nstart end\nend stop\nstop begin\n",
        "root 1\nroot 2\n1 2\n2 3\n3 4\n4 5\n5 6\n",
        "007 7\n7 8\n",
        "1.1 1.10\n1.0 2.0\n",
        "Ann Bob 0.5\nCid Dan 1.5\nDan Eve 2.5\n",
    ],
)
def test_unusual_ids_are_data(write_file, text):
    records = read_records(write_file("g.edges", text))
    assert list_edges(records) == [tuple(line.split()[:2]) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.edges", "3 2\n0 1\n1 2\n", "line 1 .* could be an edge, or the numbers of nodes and edges"),
        ("g.edges", "Nodes: 34\n" + format_edges(), "line 1 .* the other ids are numbers"),
        ("g.csv", "source,target\n-,-\n" + format_edges("{},{}"), "line 2 .* the other ids are numbers"),
        ("g.edges", "#N/A 1\n" + format_edges(), "line 1 .* the other ids are numbers"),
        ("g.edges", "My small network\na b\nb c\nc d\n", "line 1 .* more values than the lines below"),
        ("g.edges", "a b\nb c\nTotal 2\n", "line 3 .* could be an id or a summary"),
        ("g.edges", "member friend\n" + format_edges("n{} n{}"), "line 1 .* occur nowhere else"),
        ("g.edges", "a 1\na 1.0\nb c\n", "also occurs as an integer"),
        ("g.edges", "Anna Bob\nAnna Cid\nanna Dan\n", "line 3 .* resembles the id 'Anna'"),
        ("g.csv", "n1,n2\nn2,n3\n", "could be a header or an edge"),
    ],
)
def test_ambiguous_edge_list_is_rejected(write_file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_records(write_file(name, text))


def test_version_1_reads_header_as_edge(write_file):
    path = write_file("g.edges", "node_1 node_2\n" + format_edges())
    assert read_records(path, version=1).graphs.n_node.tolist() == [36]


def test_molecule_table_with_numbered_columns_is_not_an_edge_list(write_file):
    assert read_records(write_file("m.csv", "y_1,y_2,compound\n1,2,CCO\n2,3,CCCN\n")).smiles_column == "compound"


@pytest.mark.parametrize("name", ["g.csv", "g.edges"])
def test_graph_id_divides_edges(write_file, name):
    path = write_file(name, "graph_id,src,dst,y,km\nb,5,7,0.5,1\na,0,1,1.5,2\nb,7,10,,3\nb,5,10,0.5,4\n")
    records = read_records(path)
    assert (records.graphs.n_node.tolist(), records.node_ids) == ([3, 2], ["5", "7", "10", "0", "1"])
    assert records.graphs.edge_index.tolist() == [[0, 1, 0, 0], [1, 2, 2, 1]]
    assert (records.table.names, get_cells(records.edges, "km")) == (["graph_id", "y"], ["1", "3", "4", "2"])
    assert load_dataset(DataConfig(path=path)).all_graphs.labels.tolist() == [[0.5], [1.5]]


def test_tables_ignore_totals_and_match_float_ids(write_file, tmp_path):
    write_file("nodes.csv", "id,y\n0,0.5\n1,1.5\n2,2.5\nTotal,4.5\n")
    write_file("edges.csv", "src_id,dst_id,weight\n0,1.0,2\n1,2.0,3\nTotal,,5\n")
    records = read_records(tmp_path)
    assert (records.node_ids, list_edges(records)) == (["0", "1", "2"], [("0", "1"), ("1", "2")])
    assert len(records.notes) == 2


@pytest.mark.parametrize(("true", "false"), [("True", "False"), ("1", "0"), ("1.0", "")])
def test_node_masks_give_split(write_file, tmp_path, true, false):
    rows = [f"{node},{node}.5," + ",".join(true if node % 4 == i else false for i in range(3)) for node in range(9)]
    write_file("nodes.csv", "\n".join([MASK_HEADER, *rows]))
    write_file("edges.csv", "src,dst\n0,1\n")
    splits = load_dataset(DataConfig(path=tmp_path)).splits
    actual = [np.flatnonzero(np.isfinite(graphs.labels)).tolist() for graphs in splits.values()]
    assert actual == [[0, 4, 8], [1, 5], [2, 6]]
    assert read_records(tmp_path, version=1).nodes.find_column("split") is None


@pytest.mark.parametrize(
    ("row", "message"), [("0,1,1,0,1", "line 2 .* several splits"), ("0,1,2,0,0", "'2' in 'train_mask' is not true")]
)
def test_invalid_masks_are_rejected(write_file, tmp_path, row, message):
    write_file("nodes.csv", f"{MASK_HEADER}\n{row}\n")
    write_file("edges.csv", "src,dst\n")
    with pytest.raises(InputError, match=message):
        read_records(tmp_path)


def test_masks_give_split_in_other_formats(write_file, tmp_path):
    molecules = read_records(write_file("m.csv", "smiles,is_train,is_test\nCCO,yes,no\nCCN,no,yes\n"))
    assert get_cells(molecules.table, "split") == ["train", "test"]
    graph = {"edge_index": [[0], [2]], "train_mask": [True, False, False], "test_mask": [0, 0, 1]}
    assert get_cells(read_records(write_file("g.jsonl", [graph])).table, "split") == [["train", "", "test"]]
    network = nx.Graph()
    network.add_nodes_from([(0, {"train_mask": True}), (1, {"val_mask": True})])
    nx.write_graphml(network, tmp_path / "g.graphml")
    assert get_cells(read_records(tmp_path / "g.graphml").nodes, "split") == ["train", "val"]
    assert read_records(write_file("labels.csv", "smiles,test\nCCO,1\nCCN,0\n")).table.names == ["smiles", "test"]


def test_one_based_indices_are_rejected(write_file, tmp_path):
    graph = {"edge_index": [[1, 2], [2, 3]], "y": 0.5}
    np.savez(tmp_path / "g.npz", edge_index=graph["edge_index"], y=[0, 1, 0])
    for path in (write_file("g.jsonl", [graph] * 2), tmp_path / "g.npz"):
        with pytest.raises(InputError, match=r"numbered from 1.* add num_nodes"):
            read_records(path)
        assert read_records(path, version=1).graphs.n_node[0] == 4
    assert read_records(write_file("declared.jsonl", [graph | {"num_nodes": 4}])).graphs.n_node.tolist() == [4]
    assert not any(read_records(write_file("mixed.jsonl", [graph, {"edge_index": [[0], [1]]}])).errors)


@pytest.mark.parametrize(("first_row", "version", "edge_count"), [("6,15", 2, 15), ("6,15", 1, 16), ("6,5", 2, 16)])
def test_size_row_below_a_table_header_is_not_an_edge(write_file, first_row, version, edge_count):
    rows = [f"{source},{target}" for source in range(6) for target in range(source)]
    path = write_file("g.csv", "\n".join(["source,target", first_row, *rows]))
    graphs = load_dataset(DataConfig(path=path, version=version), needs_labels=False).all_graphs
    assert graphs.n_edge.tolist() == [2 * edge_count]
