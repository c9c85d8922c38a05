"""The fingerprints and the kernel model, against RDKit and scikit-learn."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rdkit import Chem
from sklearn.kernel_ridge import KernelRidge

from shardgraph.graphs import DataConfig, load_dataset, read_inputs
from shardgraph.graphs.features.fingerprints import FINGERPRINT_WEIGHTS, iterate_fingerprints
from shardgraph.train.calibration.fingerprint_model import FingerprintModel, describe_fingerprint_obstacle
from shardgraph.train.calibration.scores import convert_to_predictions

SMILES = ["C", "[Na+].[Cl-]", "CC(=O)Oc1ccccc1C(=O)O", "C1CC2CCC1CC2", "C" * 20, "N[C@@H](C)C(=O)O"]


@pytest.fixture(scope="module")
def load_labels(molecules):
    return lambda *targets: load_dataset(DataConfig(path=str(molecules), targets=list(targets), descriptors=False))


def compute_kernel(schema, first, second):
    """Returns the weighted Tanimoto similarities of two graph sets, from Python's sets."""
    kernel = 0
    all_fingerprints = (iterate_fingerprints(graphs, schema.nodes, schema.edges) for graphs in (first, second))
    for weight, *fingerprints in zip(FINGERPRINT_WEIGHTS, *all_fingerprints, strict=True):
        rows, columns = ([set(np.flatnonzero(row)) for row in bits.make_matrix().toarray()] for bits in fingerprints)
        kernel += weight * np.array([[len(a & b) / len(a | b) for b in columns] for a in rows])
    return kernel


def test_atom_pairs_have_the_distances_of_rdkit(load_labels):
    schema = load_labels("y").schema
    for smiles in SMILES:
        *_, pairs = iterate_fingerprints(read_inputs([smiles], schema).graphs, schema.nodes, schema.edges)
        distances = Chem.GetDistanceMatrix(Chem.MolFromSmiles(smiles))
        assert sorted(map(tuple, pairs.atom_indices.T)) == list(zip(*np.nonzero(np.triu(distances <= 16)), strict=True))
        identifiers_with_distances = set(zip(pairs.identifiers, distances[tuple(pairs.atom_indices)], strict=True))
        assert len(identifiers_with_distances) == len(set(pairs.identifiers))


def test_environments_are_counted(load_labels):
    schema = load_labels("y").schema
    environments = next(iterate_fingerprints(read_inputs(["C" * 9], schema).graphs, schema.nodes, schema.edges))
    # A radius adds one type of atom near each end of the chain.
    assert sorted(Counter(environments.identifiers).values()) == sorted([2, 7, 2, 2, 5, 2, 2, 2, 3])
    assert environments.make_matrix().sum() == 27


def test_regression_matches_scikit_learn(load_labels):
    dataset = load_labels("y")
    schema, train, test = dataset.schema, dataset.splits["train"], dataset.splits["test"]
    kernel, labels = compute_kernel(schema, train, train) + 1, train.labels[:, 0] - train.labels.mean()

    def predict(penalty, rows, query_kernel):
        model = KernelRidge(alpha=penalty, kernel="precomputed").fit(kernel[np.ix_(rows, rows)], labels[rows])
        return model.predict(query_kernel[:, rows])

    def compute_leave_one_out_error(penalty):
        rows = np.arange(len(labels))
        return sum((predict(penalty, np.delete(rows, row), kernel[[row]])[0] - labels[row]) ** 2 for row in rows)

    penalty = min(2.0 ** np.arange(-7, 4), key=compute_leave_one_out_error)
    expected = train.labels.mean() + predict(penalty, np.arange(len(labels)), compute_kernel(schema, test, train) + 1)
    model = FingerprintModel.from_bytes(schema, FingerprintModel.fit(schema, train).to_bytes())
    np.testing.assert_allclose(model.compute_scores(test)[:, 0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("target", ["y", "kind"])
def test_validation_labels_reach_only_other_molecules(load_labels, target):
    dataset = load_labels(target)
    schema, (train, val, test) = dataset.schema, dataset.splits.values()
    model = FingerprintModel.from_bytes(schema, FingerprintModel.fit(schema, train, val).to_bytes())
    training_model = FingerprintModel.fit(schema, train)
    np.testing.assert_allclose(model.compute_scores(val), training_model.compute_scores(val), atol=1e-5, rtol=0)
    assert abs(model.compute_scores(test) - training_model.compute_scores(test)).max() > 0.01

    graphs = dataset.all_graphs
    sums = np.add.reduceat(model.compute_contributions(graphs), np.cumsum(graphs.n_node) - graphs.n_node)
    np.testing.assert_allclose(sums, model.compute_scores(graphs) - model.offsets, atol=1e-3, rtol=0)


def test_fit_with_validation_labels_matches_scikit_learn(load_labels, monkeypatch):
    monkeypatch.setattr("shardgraph.train.calibration.fingerprint_model._RIDGE_PENALTIES", np.array([0.25]))
    dataset = load_labels("y")
    schema, (train, val, test) = dataset.schema, dataset.splits.values()
    model = FingerprintModel.fit(schema, train, val)
    both = replace(train, ids=np.concatenate([train.ids, val.ids]), labels=np.vstack([train.labels, val.labels]))
    reference = KernelRidge(alpha=0.25, kernel="precomputed")
    reference.fit(compute_kernel(schema, both, both), both.labels - model.offsets)
    expected = model.offsets + reference.predict(compute_kernel(schema, test, both))
    np.testing.assert_allclose(model.compute_scores(test), expected, atol=1e-3, rtol=0)


def test_missing_labels_leave_out_their_molecules(load_labels):
    dataset = load_labels("y")
    train, test = dataset.splits["train"], dataset.splits["test"]
    has_label = np.arange(len(train)) % 3 > 0
    labels = np.hstack([np.where(has_label[:, None], train.labels, np.nan), train.labels, train.labels * np.nan])
    actual = FingerprintModel.fit(dataset.schema, replace(train, labels=labels)).compute_scores(test)
    expected = [
        FingerprintModel.fit(dataset.schema, part).compute_scores(test)
        for part in (train.select_graphs(has_label), train)
    ]
    np.testing.assert_allclose(actual[:, :2], np.hstack(expected), atol=1e-3, rtol=0)
    assert np.isnan(actual[:, 2]).all()


@pytest.mark.parametrize("target", ["has_oxygen", "kind"])
def test_classes_are_learned(load_labels, target):
    dataset = load_labels(target)
    test = dataset.splits["test"]
    probabilities = convert_to_predictions(
        FingerprintModel.fit(dataset.schema, dataset.splits["train"]).compute_scores(test), dataset.schema
    )
    classes = probabilities > 0.5 if target == "has_oxygen" else probabilities.argmax(axis=-1)
    assert np.mean(classes == test.labels) > 0.85


@pytest.fixture(scope="module")
def fitted_model(load_labels):
    dataset = load_labels("y")
    return FingerprintModel.fit(dataset.schema, dataset.splits["train"])


@given(st.sampled_from(SMILES), st.integers(1, 100))
def test_contributions_add_up_in_any_atom_order(fitted_model, smiles, seed):
    shuffled = Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 1, randomSeed=seed)[0]
    graphs = read_inputs([smiles, shuffled], fitted_model.schema).graphs
    scores = fitted_model.compute_scores(graphs)
    contributions = fitted_model.compute_contributions(graphs).reshape(2, -1)
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-9, rtol=0)
    np.testing.assert_allclose(contributions.sum(axis=1), (scores - fitted_model.offsets)[:, 0], atol=1e-3)
    np.testing.assert_allclose(*np.sort(contributions), atol=1e-4)


def test_large_sets_get_no_model(load_labels):
    dataset = load_labels("y")
    train = dataset.splits["train"]

    def repeat_molecules(count, target_count):
        labels = np.where(np.eye(count, target_count), np.nan, 0)
        return replace(train, ids=np.zeros(count, int), labels=labels)

    assert describe_fingerprint_obstacle(dataset.schema, repeat_molecules(5000, 1)) is None
    assert "limit" in describe_fingerprint_obstacle(dataset.schema, repeat_molecules(5001, 1))
    assert "limit" in describe_fingerprint_obstacle(dataset.schema, repeat_molecules(4000, 3))
