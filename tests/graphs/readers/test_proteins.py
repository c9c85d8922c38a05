"""PDB and mmCIF files, and their contact and distance maps."""

import gzip
import io

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.labels.partners import list_labeled_pairs
from shardgraph.graphs.readers import read_local_path

# Record type, atom, alternate location, residue, chain, number, insertion code, x, occupancy and element.
ATOMS = [
    ("ATOM", "CA", "", "GLY", "A", -1, "", 0, 1, "C"),
    ("ATOM", "CA", "", "ALA", "A", 0, "", 3, 1, "C"),
    ("ATOM", "CB", "A", "ALA", "A", 0, "", 4, 0.3, "C"),
    ("ATOM", "CB", "B", "ALA", "A", 0, "", 5, 0.7, "C"),
    ("ATOM", "CA", "A", "SER", "A", 0, "A", 7, 0.4, "C"),
    ("ATOM", "C", "A", "SER", "A", 0, "A", 9, 0.4, "C"),
    ("ATOM", "CA", "B", "PRO", "A", 0, "A", 7.5, 0.6, "C"),
    ("ATOM", "C", "B", "PRO", "A", 0, "A", 9, 0.6, "C"),
    ("HETATM", "N", "", "MSE", "A", 1, "", 10.3, 1, "N"),
    ("HETATM", "CA", "", "MSE", "A", 1, "", 11, 1, "C"),
    ("ATOM", "CA", "", "HIE", "A", 5, "", 22, 1, "C"),
    ("HETATM", "CA", "", "CA", "A", 101, "", 1, 1, "CA"),
    ("HETATM", "CA", "", "GLU", "A", 102, "", 2, 1, "C"),
    ("HETATM", "O", "", "HOH", "A", 103, "", 3, 1, "O"),
    ("ATOM", "CA", "", "TRP", "B", 6, "", 26, 1, "C"),
    ("ATOM", "P", "", "DA", "C", 1, "", 30, 1, "P"),
]
MMCIF_COLUMNS = """group_PDB label_atom_id label_alt_id label_comp_id auth_asym_id auth_seq_id pdbx_PDB_ins_code Cartn_x
occupancy type_symbol Cartn_y Cartn_z pdbx_PDB_model_num label_asym_id B_iso_or_equiv"""


def format_pdb_atom(record, atom, location, residue, chain, number, code, x, occupancy, element, y=0, z=0):
    return (
        f"{record:6}    1  {atom:3}{location:1}{residue:>3} {chain}{number:4}{code:1}   {x:8.3f}{y:8.3f}{z:8.3f}"
        f"{occupancy:6.2f} 10.00          {element:>2}\n"
    )


def format_pdb():
    models = ["".join(format_pdb_atom(*atom) for atom in atoms) for atoms in (ATOMS, ATOMS[:2])]
    return "HEADER    TEST\n" + "".join(f"MODEL        {i + 1}\n{text}ENDMDL\n" for i, text in enumerate(models))


def format_mmcif():
    text = io.StringIO()
    print("data_test\nloop_", *(f"_atom_site.{name}" for name in MMCIF_COLUMNS.split()), sep="\n", file=text)
    for model, atoms in enumerate((ATOMS, ATOMS[:2]), start=1):
        for atom in atoms:
            print(*("." if value == "" else value for value in atom), 0, 0, model, "Z", 10, file=text)
    return text.getvalue()


def write_random_chain(write_file, name, residue_count, seed=0):
    steps = np.random.default_rng(seed).normal(size=(residue_count, 3))
    positions = (3.8 * steps / np.linalg.norm(steps, axis=1, keepdims=True) + [0.5, 0, 0]).cumsum(axis=0).round(3)
    lines = (
        format_pdb_atom("ATOM", "CA", "", "GLY", "A", index + 1, "", x, 1, "C", y, z)[:54] + "\n"
        for index, (x, y, z) in enumerate(positions)
    )
    return write_file(name, "".join(lines)), cdist(positions, positions)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("my.pdb", format_pdb()),
        ("my.ENT.gz", gzip.compress(format_pdb().replace("\n", "\r\n").encode())),
        ("my.pdb", format_pdb().replace("    3.000", "\xa0" * 4 + "3.000")),
        ("my.cif", format_mmcif()),
        ("my.mmcif", format_mmcif().replace("\n", "\r\n")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_first_model_gives_one_node_for_each_amino_acid(write_file, name, content):
    (records,) = read_local_path(write_file(name, content), ReadOptions())
    nodes = dict(zip(records.nodes.names, records.nodes.cells, strict=True))
    assert records.table.cells == [["my"], ["GAPMHW"]]
    assert records.node_ids == ["A:-1", "A:0", "A:0A", "A:1", "A:5", "B:6"]
    assert [x for x, _, _ in nodes["pos"]] == [0, 5, 7.5, 11, 22, 26]
    assert nodes["position"] == [0, 1, 2, 3, 7, 207]
    assert sorted(records.graphs.edge_index.T.tolist()) == [[0, 1], [1, 0], [1, 2], [2, 1], [2, 3], [3, 2]]


def test_maps_match_dense_distances(write_file):
    paths, matrices = zip(*(write_random_chain(write_file, f"set/{n}.pdb", n) for n in (20, 30, 90)), strict=True)
    dataset = load_dataset(DataConfig(path=paths[0].parent, targets=["contact_map", "distance_map"]))
    contacts, distances = dataset.all_graphs.groups
    listed = list_labeled_pairs(contacts.labels, contacts.n_node)
    assert distances.pairs.counts.tolist() == [210, 465, 90 * 32]
    for index, matrix in enumerate(matrices):
        expected = np.argwhere(np.triu(matrix < 8, 1))
        assert sorted(listed.node_indices.T[listed.graph_indices == index].tolist()) == expected.tolist()
        is_in_graph = distances.pairs.graph_indices == index
        first, second = distances.pairs.node_indices[:, is_in_graph]
        assert (first <= second).all()
        assert len(set(zip(first, second, strict=True))) == len(first)
        np.testing.assert_allclose(distances.labels[is_in_graph, 0], matrix[first, second], atol=1e-3)
    for source in (paths[0], write_file("new.fasta", ">new\n" + "G" * 20)):
        assert len(read_inputs(source, dataset.schema).groups[1].graphs.labels) == 400


@pytest.mark.parametrize("target", ["contact_map", "distance_map"])
def test_coordinates_reach_no_input_if_a_map_is_the_target(write_file, target):
    arrays = []
    for seed in range(2):
        paths = [write_random_chain(write_file, f"{seed}/{n}.pdb", n, seed)[0] for n in (10, 11, 12)]
        config = DataConfig(path=paths[0].parent, targets=[target])
        graphs = load_dataset(config).all_graphs
        arrays.append(graphs.packed.take(graphs.ids))
    np.testing.assert_equal(*arrays)
    for key in ("coordinates", "features"):
        with pytest.raises(InputError, match="'pos' cannot be an input"):
            load_dataset(DataConfig(path=config.path, targets=[target], **{key: ["pos"]}))


def test_coordinates_are_inputs_for_other_targets(write_file):
    for residue_count in (10, 11, 12):
        write_random_chain(write_file, f"set/p{residue_count}.pdb", residue_count)
    directory = write_file("set/labels.csv", "pdb_id,stability\nP10,0.5\nP11,1.5\nP12,2.5\n").parent
    schema = load_dataset(DataConfig(path=directory)).schema
    assert (schema.targets, schema.coordinates) == (("stability",), ("pos",))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("my.pdb", format_pdb()[:160], "line 4 of my.pdb is truncated"),
        ("my.pdb", format_pdb().replace("3.000", "3.x00"), "my.pdb is truncated or is not a valid"),
        ("my.pdb", format_pdb_atom(*ATOMS[-1]), "my.pdb has no amino acids"),
        ("my.pdb", "".join(format_pdb_atom(*ATOMS[0][:5], n, *ATOMS[0][6:]) for n in range(70)), "overlapping"),
        ("my.cif", format_mmcif()[:-12], "my.cif is truncated or is not a valid"),
    ],
    ids=range(5),
)
def test_invalid_file_is_named(write_file, name, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(path=write_file(name, text), targets=["contact_map"]))
