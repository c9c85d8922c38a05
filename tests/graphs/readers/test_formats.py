"""Writes the same graphs in each format with that format's library, and compares what the readers return."""

import gzip
import json
import shutil

import networkx as nx
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rdkit import Chem
from rdkit.Chem import AllChem
from scipy import sparse

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs


def load_path(path, **options):
    return load_dataset(DataConfig(path=str(path), **options), needs_labels=bool(options))


def convert_to_networkx(graphs):
    graph = nx.empty_graph(int(graphs.n_node.sum()), nx.DiGraph)
    graph.add_edges_from(zip(graphs.graphs.senders.tolist(), graphs.graphs.receivers.tolist(), strict=True))
    return graph


@pytest.fixture
def graph():
    """Returns a random graph whose last node is isolated."""
    graph = nx.gnm_random_graph(9, 16, seed=3)
    graph.add_node(9)
    nx.set_node_attributes(graph, {node: node + 0.5 for node in graph}, "score")
    return graph


SINGLE_GRAPH_WRITERS = {
    "g.graphml": nx.write_graphml,
    "g.GraphML.gz": lambda graph, path: path.write_bytes(gzip.compress("".join(nx.generate_graphml(graph)).encode())),
    "g.gml": nx.write_gml,
    "g.json": lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph), indent=1)),
    "d3.json": lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph, edges="links"))),
    "g.npz": lambda graph, path: np.savez(path, edges=list(graph.edges), num_nodes=10, score=np.arange(10) + 0.5),
    "dense.npz": lambda graph, path: np.savez(path, adj=nx.to_numpy_array(graph), score=np.arange(10) + 0.5),
    "g.g6": nx.write_graph6,
    "g.s6": nx.write_sparse6,
    "scipy.npz": lambda graph, path: sparse.save_npz(path, nx.to_scipy_sparse_array(graph, format="coo")),
}


@pytest.mark.parametrize("name", SINGLE_GRAPH_WRITERS)
def test_single_graph_formats_preserve_edges_isolated_nodes_and_labels(graph, tmp_path, name):
    SINGLE_GRAPH_WRITERS[name](graph, tmp_path / name)
    dataset = load_path(tmp_path / name)
    actual = convert_to_networkx(dataset.all_graphs)
    assert (len(actual), set(actual.edges)) == (10, set(graph.to_directed().edges))
    if not name.endswith(("6", "scipy.npz")):
        assert dataset.all_graphs.labels[:, 0].tolist() == [node + 0.5 for node in graph]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.edgelist", "# a comment\n1 2 0.5\n\n2 10 1.5\n"),
        ("g.edgelist", "2 10 {'weight': 1.5}\n1 2 {'weight': 0.5}\n"),
        ("g.txt", "# FromNodeId\tToNodeId\n1\t2\t0.5\n2\t10\t1.5\n"),
        ("g.csv", "1,2,0.5\r\n2,10,1.5\r\n"),
        ("g.csv", "My edges\n\nSource;Target;Weight\n1;2;0,5\n2;10;1,5\n"),
        ("g.edges", "source target weight\n1 2 0.5\n2 10 1.5\n"),
    ],
)
def test_edge_list_dialects_give_same_weights(write_file, name, text):
    everything = load_path(write_file(name, text), targets=["weight"]).all_graphs
    assert dict(zip(map(tuple, everything.pairs.node_indices.T.tolist()), everything.labels[:, 0], strict=True)) == {
        (0, 1): 0.5,
        (1, 2): 1.5,
    }


def test_gml_coalesces_duplicate_directed_edges_and_ignores_node_names(write_file):
    nodes = "".join(f'node [ id {node} label "site {node}" value {node % 2} ]' for node in range(4))
    edges = "".join(f"edge [ source {a} target {b} ]" for a, b in [(0, 1), (0, 1), (2, 1), (3, 3)])
    dataset = load_path(write_file("g.gml", f"graph\n[ directed 1 {nodes} {edges} ]"))
    assert set(convert_to_networkx(dataset.all_graphs).edges) == {(0, 1), (2, 1), (3, 3)}
    assert dataset.schema.targets == ("value",)
    assert any(note.startswith("edges: directed") and "1 repeated" in note for note in dataset.notes)


GRAPHML_TEMPLATE = (
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}<graph edgedefault="undirected">{}</graph></graphml>'
)


def test_graphml_applies_defaults_and_ignores_layout_coordinates(write_file):
    keys = "".join(f'<key id="{key}" for="node" attr.name="{key}" attr.type="double"/>' for key in "xy")
    keys += '<key id="s" for="node" attr.name="score" attr.type="double"><default>2.5</default></key>'
    layout = '<data key="x">1</data><data key="y">3</data>'
    nodes = f'<node id="a">{layout}</node><node id="b">{layout}<data key="s">1.5</data></node>'
    dataset = load_path(write_file("g.graphml", GRAPHML_TEMPLATE.format(keys, nodes)))
    assert (dataset.all_graphs.labels[:, 0].tolist(), dataset.schema.nodes.names) == ([2.5, 1.5], [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.graphml", GRAPHML_TEMPLATE.format("", '<node id="a"/><edge source="a" target="b"/>'), "edge to 'b'"),
        ("g.graphml", GRAPHML_TEMPLATE.format("", '<node id="a"/><node id="a"/>'), "several nodes with the id 'a'"),
        (
            "g.graphml",
            GRAPHML_TEMPLATE.format("", '<node id="a"><graph><node id="b"/></graph></node>'),
            "graph inside a node",
        ),
        ("g.graphml", '<!DOCTYPE g [<!ENTITY a "b">]><graphml>&a;</graphml>', "XML entities"),
        ("g.graphml", "<graphml><graph>", "not valid XML"),
        ("g.graphml", "<a>" * 100_000 + "</a>" * 100_000, "nested too deeply"),
        ("g.gml", "graph [ " + "a [ " * 70 + "]" * 71, "nested too deeply"),
        ("g.gml", "graph [ " + "a [ " * 100_000, "nested too deeply"),
        ("g.gml", "graph [ node [ id 1 ] edge [ source 1 target 2 ] ]", "undefined target 2"),
        ("g.json", "[" * 100_000, "nested too deeply"),
        (
            "g.jsonl",
            '{"edge_index": [], "num_nodes": 1, "y": ' + "[" * 70 + "]" * 70 + "}",
            "line 1.*nested too deeply",
        ),
        ("g.json", '{"nodes": [{"id": 1}], "links": [{"source": 1, "target": 2}]}', "link to '2'"),
        ("g.json", '{"nodes": [{"id": 1}, {"id": 1}], "links": []}', "several nodes with the same id"),
        ("g.json", '{"nodes": 3}', "needs a list of nodes"),
        ("g.s6", ":~~~~~~~~", "the limit is 16,777,216"),
        ("g.g6", "D", "line 1 of g.g6: not valid graph6"),
        ("g.edgelist", "1 2\n3\n", "line 2 of g.edgelist"),
        ("g.npz", "not an archive", "not a valid NPZ"),
        ("t.parquet", "not parquet", "not a valid Parquet"),
        ("t.xlsx", "not a workbook", "not a valid, unprotected"),
        ("t.zip", "not an archive", "Cannot unpack"),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_file_is_rejected_with_cause(write_file, name, text, message):
    with pytest.raises(InputError, match=message):
        load_path(write_file(name, text))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edges": [[0, 3]], "num_nodes": 3}, "to node 3, but its nodes are numbered from 0 to 2"),
        ({"edges": [[0, 2**40]]}, "a graph has from 1 to 16,777,216 nodes"),
        ({"edges": [[0, 1]], "x": [[1.0], [np.inf]]}, "Row 1 of node_feat.* infinite"),
        ({"edges": np.array([{"a": 1}], object)}, "pickled objects, which are never read"),
        ({"edges": [[0, 1]], "train_mask": [1, 1], "test_mask": [0, 1]}, "item 1 in both train and test"),
    ],
)
def test_invalid_npz_arrays_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "g.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_path(tmp_path / "g.npz")


def test_npz_with_several_masks_selects_requested_fold(tmp_path):
    masks = {
        f"{name}_masks": np.roll(np.eye(3, dtype=bool), shift, 1) for shift, name in enumerate(["train", "val", "test"])
    }
    np.savez(tmp_path / "g.npz", edges=[[0, 1]], node_labels=[0.5, 1.5, 2.5], **masks)
    for fold in range(3):
        assert np.nansum(load_path(tmp_path / "g.npz", fold=fold).splits["train"].labels) == fold + 0.5
    with pytest.raises(InputError, match="4 numbered splits, but the data gives 3"):
        load_path(tmp_path / "g.npz", folds=4, fold=0)


@pytest.fixture
def dataset_directory(tmp_path):
    """Returns a directory with the same five graphs as JSON Lines, JSON, Parquet, NPZ, OGB and TU."""
    graphs = [nx.gnm_random_graph(size, size - 2, seed=size) for size in (4, 2, 7, 5, 3)]
    edge_lists = [np.array(list(graph.edges), int).reshape(-1, 2) for graph in graphs]
    n_node = np.array([len(graph) for graph in graphs])
    n_edge = np.array([len(edges) for edges in edge_lists])
    node_types = np.arange(n_node.sum()) % 3
    y = np.arange(5) + 0.5
    global_edges = np.concatenate(edge_lists) + (n_node.cumsum() - n_node).repeat(n_edge)[:, None]
    rows = [
        {"edge_index": edges.T.tolist(), "node_feat": features.tolist(), "y": label}
        for edges, features, label in zip(
            edge_lists, np.split(node_types, n_node.cumsum()[:-1]), y.tolist(), strict=True
        )
    ]
    (tmp_path / "g.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "g.json").write_text(json.dumps(rows, indent=1))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "g.parquet")
    for name, edges in (("local.npz", np.concatenate(edge_lists)), ("global.npz", global_edges)):
        np.savez(tmp_path / name, edge_index=edges.T, n_node=n_node, n_edge=n_edge, x=node_types, y=y)
    files = {
        "ogb/raw/num-node-list.csv.gz": n_node,
        "ogb/raw/num-edge-list.csv.gz": n_edge,
        "ogb/raw/edge.csv.gz": np.concatenate(edge_lists),
        "ogb/raw/node-feat.csv.gz": node_types,
        "ogb/raw/graph-label.csv.gz": y,
        "ogb/split/scaffold/train.csv.gz": [4, 0, 1],
        "ogb/split/scaffold/valid.csv.gz": [3],
        "ogb/split/scaffold/test.csv.gz": [2],
        "tu/SET_A.txt": global_edges[::-1] + 1,
        "tu/SET_graph_indicator.txt": np.arange(1, 6).repeat(n_node),
        "tu/SET_node_labels.txt": node_types,
        "tu/SET_graph_attributes.txt": y,
    }
    for name, values in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(tmp_path / name, values, "%g", ", ")
    shutil.make_archive(tmp_path / "ogb", "zip", tmp_path, "ogb")
    shutil.make_archive(tmp_path / "tu", "gztar", tmp_path / "tu")
    return tmp_path


@pytest.mark.parametrize(
    "name", ["g.json", "g.parquet", "local.npz", "global.npz", "ogb", "tu", "ogb.zip", "tu.tar.gz"]
)
def test_multi_graph_formats_give_same_fingerprint(dataset_directory, name):
    assert (
        load_path(dataset_directory / name, split="random").fingerprint
        == load_path(dataset_directory / "g.jsonl").fingerprint
    )


def test_ogb_reads_given_split_and_tu_reports_feature_types(dataset_directory):
    splits = {
        name: graphs.labels[:, 0].tolist() for name, graphs in load_path(dataset_directory / "ogb").splits.items()
    }
    assert splits == {"train": [0.5, 1.5, 4.5], "val": [3.5], "test": [2.5]}
    assert "node features: node_label as categories" in load_path(dataset_directory / "tu").notes
    np.savetxt(dataset_directory / "tu/SET_node_attributes.txt", np.ones((21, 2)), "%d", ",")
    note = "node features: node_label as categories; node_attribute_0, node_attribute_1 as numbers"
    assert note in load_path(dataset_directory / "tu").notes
    for suffix in ("labels", "attributes"):
        (dataset_directory / f"tu/SET_node_{suffix}.txt").unlink()
    assert "node features: none" in load_path(dataset_directory / "tu").notes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tu/SET_A.txt", "1, 5\n", "row 1 of SET_A.txt joins nodes of two graphs"),
        ("tu/SET_A.txt", "0, 1\n", "outside 1 to 21"),
        ("tu/SET_graph_attributes.txt", "1.5\n", "fewer rows"),
        ("tu/SET_node_labels.txt", "1\n" * 22, "more than the 21 rows"),
        ("ogb/raw/edge.csv.gz", "0,9\n" * 11, "graph 0 of ogb has an edge from node 0 to node 9"),
        ("ogb/raw/graph-label.csv.gz", "1.5\n" * 6, "more rows"),
        ("ogb/split/scaffold/test.csv.gz", "5\n", "index outside 0 to 4"),
    ],
)
def test_inconsistent_dataset_files_are_rejected(dataset_directory, name, text, message):
    (dataset_directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    with pytest.raises(InputError, match=message):
        load_path(dataset_directory / name.partition("/")[0])


ROWS = [["id", "smiles", "y"], ["007", "CCO", 0.1], ["008", "CCN", None], ["009", "c1ccccc1", -2]]


def test_parquet_and_xlsx_match_csv(write_file, tmp_path):
    expected = load_path(write_file("t.csv", "id,smiles,y\n007,CCO,0.1\n008,CCN,\n009,c1ccccc1,-2\n"))
    ids, smiles, y = zip(*ROWS[1:], strict=True)
    pq.write_table(pa.table({"id": ids, "SMILES": smiles, "y": pa.array(y, pa.float32())}), tmp_path / "t.parquet")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("assay")
    for row in [["Results"], [], *ROWS[:2], [], *ROWS[2:]]:
        sheet.append(row)
    sheet["A4"], sheet["A4"].number_format = 7, "000"
    workbook.save(tmp_path / "t.xlsx")
    for name in ("t.parquet", "t.xlsx"):
        assert load_path(tmp_path / name).fingerprint == expected.fingerprint
        assert list(read_inputs(tmp_path / name, expected.schema).records.table.cells[0]) == list(ids)


def write_sdf(path, all_smiles, properties=(), is_2d=False):
    with Chem.SDWriter(str(path)) as writer:
        for index, smiles in enumerate(all_smiles):
            molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
            if is_2d:
                AllChem.Compute2DCoords(molecule)
            else:
                AllChem.EmbedMolecule(molecule, randomSeed=1)
            molecule.SetProp("_Name", f"m{index}")
            for name in properties:
                molecule.SetProp(name, f"{index}.5")
            writer.write(molecule)
    return path


def test_sdf_with_hydrogens_matches_smiles_and_preserves_chirality(tmp_path):
    l_alanine = "N[C@@H](C)C(=O)O"
    reordered_l_alanine = "OC(=O)[C@H](C)N"
    d_alanine = "N[C@H](C)C(=O)O"
    schema = load_dataset(DataConfig(), {"train": [(l_alanine, 0.5), (d_alanine, 1.5)]}).schema

    def hash_graph(source):
        packed = read_inputs(source, schema).graphs.graphs
        graph = nx.Graph()
        graph.add_nodes_from((node, {"features": str(row)}) for node, row in enumerate(packed.nodes["categories"]))
        edges = zip(packed.senders, packed.receivers, packed.edges["categories"], strict=True)
        graph.add_edges_from((a, b, {"features": str(row)}) for a, b, row in edges)
        return nx.weisfeiler_lehman_graph_hash(graph, "features", "features")

    assert (
        hash_graph(l_alanine)
        == hash_graph(reordered_l_alanine)
        == hash_graph(write_sdf(tmp_path / "l.sdf", [l_alanine]))
    )
    assert hash_graph(l_alanine) != hash_graph(d_alanine) == hash_graph(write_sdf(tmp_path / "d.sdf", [d_alanine]))


def test_sdf_reads_properties_and_3d_coordinates(tmp_path):
    path = write_sdf(tmp_path / "m.sdf", ["CCO", "CC#N"], ["pIC50"])
    dataset = load_path(path)
    assert (dataset.schema.targets, dataset.all_graphs.labels.tolist()) == (("pIC50",), [[0.5], [1.5]])
    positions = dataset.all_graphs.graphs.nodes["positions"][:3] * dataset.schema.length
    expected = Chem.Get3DDistanceMatrix(Chem.SDMolSupplier(str(path))[0])
    np.testing.assert_allclose(np.linalg.norm(positions[:, None] - positions, axis=-1), expected, atol=1e-5)
    with pytest.raises(InputError, match="needs the atoms' coordinates"):
        read_inputs("CCO", dataset.schema)
    flat_path = write_sdf(tmp_path / "flat.sdf", ["CCO"], ["pIC50"], is_2d=True)
    assert not load_path(flat_path).schema.coordinates
    assert "no finite coordinates" in read_inputs(flat_path, dataset.schema).errors[0]


def test_invalid_sdf_record_retains_line_number_and_properties(tmp_path):
    records = write_sdf(tmp_path / "m.sdf", ["CC", "CO", "CN"], ["y"]).read_text().split("$$$$\n")
    records[1] = records[1].replace(" C ", " F ")
    (tmp_path / "m.sdf").write_text("$$$$\n\n".join(records))
    dataset = load_path(tmp_path / "m.sdf", max_rejected=0.5)
    assert dataset.all_graphs.labels.tolist() == [[0.5], [2.5]]
    assert dataset.rejected[0].origin == f"line {records[0].count(chr(10)) + 3} of m.sdf"
    table = read_inputs(tmp_path / "m.sdf", dataset.schema).records.table
    assert table.cells[table.find_column("y")] == ["0.5", "1.5", "2.5"]


def test_sdf_label_table_must_match_count_and_order(write_file, tmp_path):
    path = write_sdf(tmp_path / "m.sdf", ["CC", "CO"])
    write_file("m.sdf.csv", "mol_id,y\nm0,0.5\nm1,1.5\n")
    assert load_path(path).all_graphs.labels.tolist() == [[0.5], [1.5]]
    for text, message in [("y\n0.5\n", "2 structures, but m.sdf.csv has 1"), ("mol_id,y\nm1,1\nm0,2\n", "same order")]:
        write_file("m.sdf.csv", text)
        with pytest.raises(InputError, match=message):
            load_path(path)


def test_directory_with_one_file_per_graph_is_read(tmp_path):
    for size in (3, 4):
        graph = nx.path_graph(size)
        graph.graph["y"] = size + 0.5
        nx.write_gml(graph, tmp_path / f"{size}.gml")
    assert load_path(tmp_path).all_graphs.labels.tolist() == [[3.5], [4.5]]


class FakePygData:
    """The part of the interface of PyG's `Data` that the reader uses."""

    edge_stores = ()

    def __init__(self, **values):
        self.values = {name: np.array(value) for name, value in values.items()}
        self.num_nodes = len(values["x"])

    def to_dict(self):
        return dict(self.values)


def test_pyg_data_matches_json_lines(load_text):
    rows = [
        {"edge_index": [[0], [n - 1]], "edge_attr": [[n]], "y": [[n + 0.5, 1.5]], "pos": np.eye(n, 3).tolist()}
        for n in (2, 4)
    ]
    expected = load_text([row | {"node_feat": [[1]] * len(row["pos"])} for row in rows])
    actual = load_dataset(DataConfig(), [FakePygData(**row, x=[[1]] * len(row["pos"])) for row in rows])
    assert (actual.fingerprint, actual.schema) == (expected.fingerprint, expected.schema)
    data = FakePygData(edge_index=[[0], [1]], x=[[1]] * 3, y=[0.5, 1.5, 2.5], train_mask=[1, 0, 1], test_mask=[0, 1, 0])
    assert {name: np.nansum(graphs.labels) for name, graphs in load_dataset(DataConfig(), data).splits.items()} == {
        "train": 3,
        "test": 1.5,
    }


@pytest.mark.parametrize("table_name", ["my.csv", "licensed_drugs.csv", "release_2024.csv"])
def test_documents_beside_a_table_are_not_read(write_file, tmp_path, table_name):
    for name in ("README.txt", "readme.csv", "LICENSE", "Licence-2.0.txt", "RELEASE_v1.txt", "requirements.txt"):
        write_file(f"set/inner/{name}", "About this set")
    path = write_file(f"set/inner/{table_name}", "smiles,y\nCCO,0.5\n")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    assert load_path(archive).fingerprint == load_path(path).fingerprint


def test_table_with_numeric_column_names_is_not_an_edge_list(write_file):
    numbers = ",".join(map(str, range(200)))
    path = write_file("bits.csv", f"{numbers},smiles,y\n{numbers},CCO,0.5\n")
    assert load_path(path, targets=["y"]).all_graphs.n_node.tolist() == [3]
