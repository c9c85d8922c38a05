import networkx as nx
import numpy as np
import pytest
from rdkit import Chem

from shardgraph.graphs.molecules.arrays import FeaturizerOptions
from shardgraph.graphs.molecules.featurizer import featurize_molecules


def compute_graph_hash(text, **options):
    """Returns a hash of the features and descriptors of `text` that does not depend on the order of the atoms."""
    molecules = featurize_molecules([text], FeaturizerOptions(descriptors=True, **options))
    assert molecules.texts["errors"] == [""]
    graph = nx.Graph()
    for index, features in enumerate(np.hstack([molecules.atoms, molecules.descriptors.round(4) + 0.0]).tolist()):
        graph.add_node(index, features=str(features))
    for source, target, *features in molecules.bonds.tolist():
        graph.add_edge(source, target, features=str(features))
    return nx.weisfeiler_lehman_graph_hash(graph, "features", "features")


@pytest.mark.parametrize(
    "spellings",
    [
        ["CC(N)CO", "C[C@H](N)CO |&1:1|", "C[C@@H](N)CO |&1:1|", "C[C@H](N)CO |o1:1|", "C[C@H](N)CO |r|"],
        ["C[C@H](O)[C@@H](C)N |&1:1,3|", "C[C@@H](O)[C@H](C)N |&1:1,3|", "C[C@@H](O)[C@H](C)N |r|"],
        ["C[C@H](O)C(C)N", "C[C@H](O)[C@@H](C)N |a:1,&1:3|", "C[C@H](O)[C@H](C)N |a:1,&1:3,r|"],
        ["C[C@H]1CC[C@@H](O)CC1", "C[C@H]1CC[C@@H](O)CC1 |&1:1,4|"],
        ["COc1ccccc1", "[2H]C([2H])([2H])Oc1ccccc1", "COc1ccc([3H])cc1"],
        ["CCO", "C[C@H]([2H])O", "CCO[2H]"],
        ["C[C@H](N)O", "C[C@]([2H])(N)O"],
        ["C=CC", "[2H]/C=C/C", "[H]/C=C/C"],
        ["C/C=C/C", "C/C([2H])=C/C", r"[2H]/C(C)=C\C"],
        ["CC(C)O", "C[C@H](O)C([2H])([2H])[2H]"],
        ["c1cc[nH]c1", "[2H]n1cccc1"],
        ["O", "[2H]O[2H]"],
    ],
)
def test_equivalent_spellings_have_same_features_as_smiles_and_as_mol_blocks(spellings):
    assert len(set(map(compute_graph_hash, spellings))) == 1
    # RDKit drops the flag `r`.
    molecules = [Chem.MolFromSmiles(smiles) for smiles in spellings if "|r|" not in smiles]
    assert len({compute_graph_hash(Chem.MolToMolBlock(molecule), is_mol_block=True) for molecule in molecules}) == 1


def test_stereo_groups_do_not_depend_on_atom_order():
    molecule = Chem.MolFromSmiles("C[C@H](O)[C@@H](N)C[C@H](F)[C@H](Cl)C[C@H](C)Br |a:11,o1:6,8,&1:1,3|")
    random_state = np.random.RandomState(0)
    parameters = Chem.SmilesWriteParams()
    parameters.canonical = False
    orders = [random_state.permutation(molecule.GetNumAtoms()).tolist() for _ in range(8)]
    spellings = {Chem.MolToCXSmiles(Chem.RenumberAtoms(molecule, order), parameters) for order in orders}
    assert len(spellings) > 1
    assert len(set(map(compute_graph_hash, spellings))) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("C[C@H](O)[C@@H](C)N |&1:1,3|", "C[C@H](O)[C@H](C)N |&1:1,3|"),
        ("C[C@H](N)CO |a:1|", "C[C@@H](N)CO |a:1|"),
    ],
)
def test_diastereomers_and_absolute_enantiomers_differ(first, second):
    assert compute_graph_hash(first) != compute_graph_hash(second)


def test_racemic_atropisomer_has_no_configuration():
    smiles = "Cc1cccc(Cl)c1-c1c(C)cccc1F"
    racemates = [f"{smiles} |{wedge}:7.6,&1:7|" for wedge in ("wU", "wD")]
    assert set(map(compute_graph_hash, racemates)) == {compute_graph_hash(smiles)}
    assert compute_graph_hash(f"{smiles} |wU:7.6|") != compute_graph_hash(smiles)


def test_version_1_retains_deuterium_nodes_and_drawn_configuration():
    assert featurize_molecules(["[2H]OC"], FeaturizerOptions(version=1)).sizes.tolist() == [[3, 2]]
    assert compute_graph_hash("C[C@H](N)CO |&1:1|", version=1) == compute_graph_hash("C[C@H](N)CO", version=1)
