"""Featurization of molecules, scaffold splits and descriptors."""

import networkx as nx
import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import Descriptors
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.molecules.arrays import FeaturizerOptions
from shardgraph.graphs.molecules.featurizer import featurize_molecules
from shardgraph.graphs.preprocessing.descriptor_selection import compute_leave_one_out_r2

L_ALANINE = "C[C@H](N)C(=O)O"


def featurize_to_networkx(smiles):
    raw_graphs = featurize_molecules([smiles], FeaturizerOptions()).to_graphs()
    graph = nx.DiGraph()
    graph.add_nodes_from(
        (i, {"features": row}) for i, row in enumerate(zip(*raw_graphs.node_features.values(), strict=True))
    )
    edges = zip(*raw_graphs.edge_index, *raw_graphs.edge_features.values(), strict=True)
    graph.add_edges_from((sender, receiver, {"features": row}) for sender, receiver, *row in edges)
    return graph


def are_isomorphic(first, second):
    return nx.is_isomorphic(featurize_to_networkx(first), featurize_to_networkx(second), dict.__eq__, dict.__eq__)


@pytest.mark.parametrize(
    "smiles",
    [L_ALANINE, "C/C=C/C=C\\Cl", "C[C@H]1CC[C@@H](O)CC1", "c1ccc2[nH]ccc2c1", "[Na+].[Cl-]", "N->[Pt]"],
)
def test_features_are_invariant_to_atom_order(smiles):
    molecule = Chem.MolFromSmiles(smiles)
    spellings = [
        *Chem.MolToRandomSmilesVect(molecule, 8, randomSeed=1),
        Chem.MolToSmiles(Chem.AddHs(molecule)),
    ]
    assert all(are_isomorphic(smiles, spelling) for spelling in spellings)


@pytest.mark.parametrize(
    "pair",
    [
        (L_ALANINE, "C[C@@H](N)C(=O)O"),
        (L_ALANINE, "CC(N)C(=O)O"),
        ("C/C=C/C", "C/C=C\\C"),
        ("C[C@H]1CC[C@@H](O)CC1", "C[C@H]1CC[C@H](O)CC1"),
    ],
)
def test_stereoisomers_have_different_features(pair):
    assert not are_isomorphic(*pair)


def test_acetate_has_expected_features():
    raw_graphs = featurize_molecules(["CC(=O)[O-]"], FeaturizerOptions()).to_graphs()
    atoms = {name: raw_graphs.node_features[name].tolist() for name in ("element", "degree", "charge", "hydrogens")}
    assert atoms == {
        "element": [6, 6, 8, 8],
        "degree": [1, 3, 1, 1],
        "charge": [0, 0, 0, -1],
        "hydrogens": [3, 0, 0, 0],
    }
    bonds = set(zip(*raw_graphs.edge_index.tolist(), raw_graphs.edge_features["bond"].tolist(), strict=True))
    assert bonds == {(0, 1, 1), (1, 0, 1), (1, 2, 2), (2, 1, 2), (1, 3, 1), (3, 1, 1)}


CSV_WITH_INVALID_ROWS = """smiles,y,split
CCO,1.5,train
junk,2.5,train

,3.5,val
CC O,4.5,test
CCé,5.5,test
c1ccccc1,6.5,test
"""


def test_invalid_rows_are_skipped_with_locations_and_splits_stay_aligned(load_text, capfd):
    dataset = load_text(CSV_WITH_INVALID_ROWS, max_rejected=0.9)
    assert [row.origin for row in dataset.rejected] == [f"line {line} of my.csv" for line in (3, 5, 6, 7)]
    assert dataset.skipped_counts == {"train": 1, "val": 1, "test": 2, "all": 4}
    actual = {
        name: (graph_set.labels.item(), graph_set.graphs.n_node.item(), [graph_set.format_location(0)])
        for name, graph_set in dataset.splits.items()
    }
    assert actual == {"train": (1.5, 3, ["line 2 of my.csv"]), "test": (6.5, 6, ["line 8 of my.csv"])}
    assert capfd.readouterr().err == ""


def test_many_invalid_rows_fail_training_but_are_counted_in_evaluation(load_text):
    with pytest.raises(InputError, match=r"4 of 6 rows .* line 3 of my\.csv: 'junk'"):
        load_text(CSV_WITH_INVALID_ROWS)
    assert load_text(CSV_WITH_INVALID_ROWS, schema=load_text("smiles,y\nC,1.5\n").schema).skipped_counts["all"] == 4


def test_unseen_elements_and_bonds_are_out_of_vocabulary(load_text):
    dataset = load_text("smiles,y,split\nCN,1.5,train\nN->[Pt],2.5,test\n")
    train = dataset.splits["train"].graphs
    test = dataset.splits["test"].graphs
    assert test.nodes["categories"][:, 0].tolist() == [train.nodes["categories"][1, 0], 0]
    assert test.edges["categories"][:, 0].tolist() == [0, 0]
    prediction_graphs = read_inputs("N->[Pt]", dataset.schema).graphs.graphs
    assert np.array_equal(prediction_graphs.nodes["categories"], test.nodes["categories"])


def test_no_scaffold_is_in_two_splits():
    rings = [f"C1{'C' * size}{atom}1" for size in range(1, 9) for atom in "CNO"]
    molecules = [
        substituent + ring for index, ring in enumerate(rings) for substituent in ("", "C", "Cl")[: index % 3 + 1]
    ]
    pairs = [(smiles, index + 0.5) for index, smiles in enumerate(molecules)]
    dataset = load_dataset(DataConfig(split="scaffold", split_fractions=[0.5, 0.25, 0.25]), pairs)
    graph_sets = dataset.splits.values()
    scaffolds = [{MurckoScaffoldSmiles(molecules[int(y)]) for y in graph_set.labels[:, 0]} for graph_set in graph_sets]
    assert sum(map(len, scaffolds)) == len(set.union(*scaffolds)) == len(rings)
    assert [len(graph_set) for graph_set in graph_sets] == pytest.approx([24, 12, 12], abs=2)


def test_chembl_example_loads():
    dataset = load_dataset(DataConfig(path="example:chembl2321810"))
    assert (dataset.schema.targets, dataset.schema.task) == (("activity",), "regression")
    assert (len(dataset.all_graphs), dataset.all_graphs.labels[0, 0]) == (1017, 5.48)
    assert dataset.config.path == "example:chembl2321810"


def test_descriptors_match_rdkit():
    graphs = [(smiles, 0.5) for smiles in ("CCO", "c1ccccc1N", "CC(=O)[O-].[Na+]", "[U]")]
    small_dataset = load_dataset(DataConfig(split_fractions=[1, 0, 0], descriptors=True), graphs)
    names = list(small_dataset.schema.nodes.numbers)
    numbers = small_dataset.all_graphs.graphs.nodes["numbers"]
    assert np.isfinite(numbers).all()
    center, scale = small_dataset.schema.nodes.numbers["rdkit logP"]
    expected = [Descriptors.MolLogP(Chem.MolFromSmiles(smiles)) for smiles, _ in graphs]
    actual = center + scale * numbers[:, names.index("rdkit logP")]
    np.testing.assert_allclose(actual, np.repeat(expected, small_dataset.all_graphs.n_node), atol=1e-5)
    reordered = read_inputs("OCC", small_dataset.schema).graphs.graphs.nodes["numbers"]
    np.testing.assert_allclose(reordered[::-1], numbers[:3], atol=1e-5)


def test_small_dataset_uses_descriptors_that_explain_training_labels(monkeypatch):
    molecules = ["C" * length + tail for length in range(1, 11) for tail in ("", "O", "N", "Cl", "c1ccccc1")]
    logp_records = [(smiles, Descriptors.MolLogP(Chem.MolFromSmiles(smiles))) for smiles in molecules]
    noise_records = list(zip(molecules, np.random.default_rng(0).normal(size=50), strict=True))
    small_dataset = load_dataset(DataConfig(), {"train": iter(logp_records), "val": noise_records})
    assert small_dataset.schema.has_descriptors
    assert not load_dataset(DataConfig(), {"train": noise_records, "val": logp_records}).schema.nodes.numbers

    monkeypatch.setattr("shardgraph.graphs.preprocessing.pipeline._MAX_MOLECULES_FOR_DESCRIPTORS", 99)
    large_dataset = load_dataset(DataConfig(), {"train": logp_records, "val": noise_records})
    assert (large_dataset.schema.has_descriptors, large_dataset.fingerprint) == (False, small_dataset.fingerprint)


def test_leave_one_out_r2_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 5))
    labels = features[:, 0] + rng.normal(size=40)
    expected = r2_score(labels[1:], cross_val_predict(LinearRegression(), features[1:], labels[1:], cv=LeaveOneOut()))
    labels[0] = np.nan
    assert compute_leave_one_out_r2(features, labels) == pytest.approx(expected)
