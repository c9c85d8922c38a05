"""The masks and the labels of `data.task=masked`."""

import networkx as nx
import numpy as np
import pytest
from rdkit import Chem

from shardgraph.graphs import DataConfig, InputError, load_dataset


def make_attributed_graph(node_count, seed):
    rng = np.random.RandomState(seed)
    graph = nx.connected_watts_strogatz_graph(node_count, 4, 0.3, seed=seed)
    graph.graph["temperature"] = 20.5 + seed
    for node in graph:
        graph.nodes[node].update(color=rng.choice(["red", "green", "blue"]), height=100 + rng.normal())
    for edge in graph.edges:
        graph.edges[edge]["length"] = 5 + rng.uniform()
    return graph


def take_arrays(graphs):
    return graphs.packed.take(graphs.ids)


@pytest.fixture(scope="module")
def molecule_dataset(molecules):
    return load_dataset(DataConfig(path=molecules, task="masked", masked_fraction=0.3))


def test_masked_molecules_have_true_labels_and_no_feature_that_reveals_them(molecule_dataset):
    schema, masker = molecule_dataset.schema, molecule_dataset.feature_masker
    assert [group.targets for group in schema.groups] == [("element",), ("bond",)]
    assert not schema.has_descriptors
    atom_columns = list(schema.nodes.categories)
    bond_count = 0
    for index in range(0, len(masker.graphs), 3):
        atoms, bonds = masker.sample_batch(np.array([index]), seed=0, step=index + 1).groups
        arrays = take_arrays(atoms)
        molecule = Chem.MolFromSmiles(atoms.packed.get_text("titles", 0))
        is_masked = ~np.isnan(atoms.labels[:, 0])
        assert is_masked.sum() == np.ceil(0.3 * molecule.GetNumAtoms())
        is_unknown = arrays["node_categories"] == schema.nodes.table_offsets
        assert is_unknown[is_masked].all()
        np.testing.assert_array_equal(is_unknown[:, atom_columns.index("element")], is_masked)
        elements = [int(schema.classes[0][int(label)]) for label in atoms.labels[is_masked, 0]]
        assert elements == [atom.GetAtomicNum() for atom in molecule.GetAtoms() if is_masked[atom.GetIdx()]]

        is_unknown_edge = (arrays["edge_categories"] == schema.edges.table_offsets).all(axis=1)
        masked_edges = set(zip(arrays["senders"][is_unknown_edge], arrays["receivers"][is_unknown_edge], strict=True))
        labeled_edges = set(zip(*bonds.pairs.node_indices, strict=True))
        assert masked_edges == labeled_edges | {edge[::-1] for edge in labeled_edges}
        for name in ("hydrogens", "hybridisation", "aromatic"):
            assert is_unknown[bonds.pairs.node_indices, atom_columns.index(name)].all()
        bond_count += len(labeled_edges)
    assert bond_count > 10


def test_mask_is_a_pure_function_of_seed_and_step(molecule_dataset, molecules):
    def sample_labels(seed, step):
        return molecule_dataset.feature_masker.sample_batch(np.arange(20), seed, step).labels

    expected = sample_labels(1, 5)
    assert not np.array_equal(sample_labels(1, 6), expected, equal_nan=True)
    assert not np.array_equal(sample_labels(2, 5), expected, equal_nan=True)
    np.testing.assert_array_equal(sample_labels(1, 5), expected)
    reloaded = load_dataset(molecule_dataset.config, schema=molecule_dataset.schema)
    np.testing.assert_array_equal(reloaded.splits["val"].labels, molecule_dataset.splits["val"].labels)


@pytest.mark.parametrize("directed", [False, True])
def test_numbers_are_labels_in_original_units_and_graph_features_stay_visible(directed):
    graphs = [make_attributed_graph(8 + seed, seed) for seed in range(10)]
    graphs = [graph.to_directed() for graph in graphs] if directed else graphs
    dataset = load_dataset(DataConfig(task="masked", features=["color", "height", "length", "temperature"]), graphs)
    assert [group.targets for group in dataset.schema.groups] == [("color",), ("height",), ("length",)]
    masker = dataset.feature_masker
    colors, heights, lengths = masker.sample_batch(np.array([2]), 0, 1).groups
    graph, arrays = graphs[masker.graphs.ids[2]], take_arrays(colors)
    nodes = np.flatnonzero(~np.isnan(heights.labels[:, 0]))
    np.testing.assert_allclose(heights.labels[nodes, 0], [graph.nodes[node]["height"] for node in nodes], rtol=1e-6)
    color_names = [dataset.schema.classes[0][int(label)] for label in colors.labels[nodes, 0]]
    assert color_names == [graph.nodes[node]["color"] for node in nodes]
    expected = [graph.edges[edge]["length"] for edge in lengths.pairs.node_indices.T.tolist()]
    np.testing.assert_allclose(lengths.labels[:, 0], expected, rtol=1e-6)
    assert 0 < len(expected) <= masker.max_pair_counts[2]
    assert (arrays["edge_numbers"] == 0).sum() == len(expected) * (1 if directed else 2)
    np.testing.assert_array_equal(np.flatnonzero(arrays["node_numbers"][:, 0] == 0), nodes)
    assert arrays["node_numbers"][:, 1].all()


def test_held_out_nodes_of_a_single_graph_are_never_inputs_or_training_labels():
    config = DataConfig(task="masked", features=["height", "length"], masked_fraction=0.5)
    dataset = load_dataset(config, make_attributed_graph(60, 0))
    is_held_out = ~np.isnan(dataset.splits["val"].labels[:, 0]) | ~np.isnan(dataset.splits["test"].labels[:, 0])
    held_out_edges = set(zip(*dataset.splits["val"].groups[1].pairs.node_indices, strict=True))
    assert is_held_out.sum() == 12
    assert held_out_edges
    for step in range(1, 6):
        nodes, edges = dataset.feature_masker.sample_batch(np.arange(1), 0, step).groups
        arrays = take_arrays(nodes)
        assert np.isnan(nodes.labels[is_held_out]).all()
        assert not arrays["node_numbers"][is_held_out].any()
        assert held_out_edges.isdisjoint(zip(*edges.pairs.node_indices, strict=True))
        is_visible = arrays["edge_numbers"][:, 0] != 0
        assert held_out_edges.isdisjoint(
            zip(arrays["senders"][is_visible], arrays["receivers"][is_visible], strict=True)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "none that vary"),
        ({"targets": ["y"]}, "Omit data.targets"),
        ({"descriptors": True}, "Omit data.descriptors"),
        ({"masked_fraction": 1.0}, "data.masked_fraction is 1.0"),
    ],
)
def test_invalid_masking_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(task="masked", **options), [nx.path_graph(size) for size in range(3, 13)])
