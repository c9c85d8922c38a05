"""Link prediction receives no default input that derives from the edges."""

import networkx as nx
import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs

SMILES = ["c1ccccc1O", "C[C@H](N)C(=O)[O-]", "C1CC1C#N", "CC=CC", "CCOC"]


@pytest.mark.parametrize("options", [{"task": "link"}, {"level": "pair"}])
def test_coordinates_are_used_only_if_named(options):
    graph = nx.gnm_random_graph(20, 50, seed=0)
    nx.set_node_attributes(graph, nx.spectral_layout(graph), "pos")
    dataset = load_dataset(DataConfig(**options), graph)
    assert "positions" not in dataset.splits["test"].graphs.nodes
    assert any(note.startswith("not inputs: 'pos'") for note in dataset.notes)
    assert load_dataset(dataset.config, graph, dataset.schema).fingerprint == dataset.fingerprint
    for extra_options in ({"coordinates": ["pos"]}, {"version": 1}):
        assert load_dataset(DataConfig(**options, **extra_options), graph).schema.coordinates == ("pos",)


def test_atom_features_do_not_depend_on_bonds():
    dataset = load_dataset(DataConfig(task="link"), SMILES)
    schema = dataset.schema
    assert (schema.nodes.names, schema.edges.names) == (["element", "charge"], [])
    ring, chain, atoms = (read_inputs(smiles, schema).graphs.graphs for smiles in ("c1ccoc1", "CCCOC", "C.C.C.O.C"))
    np.testing.assert_equal(ring.nodes, chain.nodes)
    np.testing.assert_equal(ring.nodes, atoms.nodes)
    for reloaded in (load_dataset(dataset.config, SMILES), load_dataset(dataset.config, SMILES, schema)):
        assert reloaded.fingerprint == dataset.fingerprint
    with pytest.raises(InputError, match=r"data.descriptors is true"):
        load_dataset(DataConfig(task="link", descriptors=True), SMILES)


def test_version_1_retains_its_atom_features():
    dataset = load_dataset(DataConfig(task="link", version=1), SMILES)
    assert "degree" in dataset.schema.nodes.names
    assert load_dataset(dataset.config, SMILES, dataset.schema).fingerprint == dataset.fingerprint


def test_fine_tuning_works_from_link_prediction_but_does_not_leak_into_it():
    labeled = [(smiles, index + 0.5) for index, smiles in enumerate(SMILES)]
    link_schema = load_dataset(DataConfig(task="link"), SMILES).schema
    config = DataConfig(descriptors=False)
    assert load_dataset(config, labeled, base=link_schema).schema.nodes.names == ["element", "charge"]
    with pytest.raises(InputError, match=r"needs the features 'degree'"):
        load_dataset(DataConfig(task="link"), SMILES, base=load_dataset(config, labeled).schema)


@pytest.mark.parametrize(
    ("encode_degree", "is_removed"),
    [
        (lambda degree: [degree / 7], True),
        (lambda degree: [np.log1p(degree)], True),
        (lambda degree: np.eye(12)[degree].tolist(), True),
        (lambda _: [], False),
    ],
)
def test_feature_array_that_determines_the_degree_is_removed(encode_degree, is_removed):
    rng = np.random.default_rng(0)
    graph = nx.gnm_random_graph(60, 120, seed=0)
    for node, degree in graph.degree:
        graph.nodes[node]["node_feat"] = [rng.random(), *encode_degree(degree)]
    dataset = load_dataset(DataConfig(task="link"), graph)
    assert (dataset.schema.nodes.names == []) == is_removed
    assert load_dataset(dataset.config, graph, dataset.schema).fingerprint == dataset.fingerprint
    assert len(read_inputs(graph, dataset.schema).graphs) == 1
