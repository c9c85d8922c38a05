"""The losses, the decoding and the metrics of lists of pairs, against dense NumPy and scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax
from sklearn.metrics import f1_score, log_loss

from shardgraph.graphs import load_dataset
from shardgraph.graphs.batching import Sampler
from shardgraph.graphs.config import DataConfig
from shardgraph.parallel import Rows
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks import fit_task
from shardgraph.train.tasks.pair_decoding import Candidates, ScoredPairs, average_candidates

LENGTH = 7
PAIR_LISTS = [[[1, 7], [2, 6]], [[3, 5]], []]


def make_task(pair_lists, **options):
    dataset = load_dataset(DataConfig(sequence_column="rna"), {"train": [("GGGACCC", pairs) for pairs in pair_lists]})
    maps = np.zeros((len(pair_lists), LENGTH, LENGTH))
    for matrix, pairs in zip(maps, pair_lists, strict=True):
        for i, j in pairs:
            matrix[i - 1, j - 1] = matrix[j - 1, i - 1] = 1
    return fit_task(dataset, TrainConfig(**options)), dataset.all_graphs, maps


def sample_logits(seed):
    values = np.random.default_rng(seed).normal(size=(len(PAIR_LISTS), LENGTH, LENGTH))
    return (values + values.mT).astype(np.float32)


def select_candidates(task, probabilities):
    outputs = task.select_candidates(jnp.asarray(probabilities), Rows(), jnp.full(len(probabilities), LENGTH))
    return task.decode_outputs(np.concatenate(outputs).astype(float))


@pytest.mark.parametrize(("first_list", "loss_name"), [(PAIR_LISTS[0], "softmax"), ([[1, 7], [1, 4]], "sigmoid")])
def test_loss_treats_unlisted_pairs_as_negatives(first_list, loss_name):
    task, graphs, maps = make_task([first_list, *PAIR_LISTS[1:]])
    assert task.loss_name == loss_name
    maps += np.eye(LENGTH) * (maps.sum(-1, keepdims=True) == 0)
    logits = sample_logits(0)
    targets, _ = task.encode_labels(graphs.labels)
    actual = task.compute_loss(jnp.asarray(logits), jnp.asarray(targets.reshape(3, LENGTH, -1))).sum()
    if loss_name == "softmax":
        expected = -(maps * log_softmax(logits, axis=-1)).sum()
    else:
        expected = log_loss(maps.ravel(), expit(logits).ravel(), normalize=False)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_f1_is_the_mean_over_sequences():
    task, graphs, maps = make_task(PAIR_LISTS, loss="sigmoid", pair_threshold=0.6)
    probabilities = expit(sample_logits(1) + 3 * maps)
    probabilities[2] = 0.1
    scores = task.score_graph_set(graphs, select_candidates(task, probabilities))
    labels, predicted = (values[:, *np.triu_indices(LENGTH, 1)] for values in (maps, probabilities >= 0.6))
    expected = np.mean([f1_score(*rows, zero_division=1) for rows in zip(labels, predicted, strict=True)])
    assert scores.count == 3
    assert 1 / 3 < scores.metrics["f1"] == pytest.approx(expected)
    assert scores.metrics["pooled_f1"] == pytest.approx(f1_score(labels.ravel(), predicted.ravel()))
    assert task.score_baseline(graphs).metrics["f1"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("seed", range(3))
def test_candidates_of_an_ensemble_decode_like_the_mean_map(seed):
    task, graphs, _ = make_task(PAIR_LISTS)
    maps = expit(np.stack([sample_logits(seed), sample_logits(seed + 10)]))
    averaged = average_candidates([select_candidates(task, member) for member in maps])
    scored = ScoredPairs.from_candidates([Candidates.from_predictions(averaged)], 0.4)
    from_maps = ScoredPairs.from_maps(maps.reshape(2, -1), graphs.n_node, 0.4)
    remaining = np.triu(maps.mean(axis=0), 1)
    for result in scored, from_maps:
        np.testing.assert_array_equal(
            [result.pairs.graph_indices, *result.pairs.node_indices], np.nonzero(remaining >= 0.4)
        )
        np.testing.assert_allclose(result.probabilities, remaining[remaining >= 0.4], rtol=1e-6)

    expected = set()
    while remaining.max() >= 0.4:
        graph, i, j = np.unravel_index(remaining.argmax(), remaining.shape)
        expected.add((graph, i, j))
        remaining[graph, [i, j]] = remaining[graph, :, [i, j]] = 0
    pairs = scored.select_one_partner(graphs.n_node).pairs
    assert set(zip(pairs.graph_indices, *pairs.node_indices, strict=True)) == expected


def test_subsampling_includes_large_graphs_in_inverse_proportion_to_their_pairs():
    n_node = np.repeat([5, 10, 20, 40], 48)
    sampler = Sampler.from_node_counts(n_node, batch_size=16, seed=0, subsample_nodes=10)
    epochs = np.concatenate([sampler.sample_ids(step + 1) for step in range(200 * sampler.steps_per_epoch)])
    assert all(len(set(epoch)) == 111 for epoch in epochs.reshape(200, -1))
    frequencies = np.bincount(epochs, minlength=len(n_node)).reshape(4, -1).mean(axis=1) / 200
    np.testing.assert_allclose(frequencies, [1, 1, 1 / 4, 1 / 16], atol=0.015)
