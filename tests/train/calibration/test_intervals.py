"""Temperatures, blend weights and conformal intervals, on labels that are drawn from known distributions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.train.calibration.fitting import Calibration, fit_calibrations
from shardgraph.train.calibration.intervals import Intervals, bin_by_confidence
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks import fit_task


@pytest.fixture(scope="module")
def make_task(molecules):
    """Returns the task of a target, and a function that gives graphs any labels."""

    def create(target, descriptors=False):
        dataset = load_dataset(DataConfig(path=str(molecules), targets=[target], descriptors=descriptors))
        return fit_task(dataset, TrainConfig()), lambda labels: replace(dataset.splits["val"], labels=labels * 1.0)

    return create


def test_temperature_recovers_overconfident_probabilities(make_task):
    task, make_graphs = make_task("has_oxygen")
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (5000, 1))
    graphs = make_graphs(rng.random(logits.shape) < expit(logits))
    [calibration] = fit_calibrations(task, graphs, expit(3 * logits), None, True)
    assert calibration.temperature == pytest.approx(3, rel=0.1)
    np.testing.assert_allclose(calibration.apply(task.schema, expit(3 * logits), None), expit(logits), atol=0.025)


def test_few_separable_labels_keep_a_moderate_temperature(make_task):
    task, make_graphs = make_task("has_oxygen")
    [calibration] = fit_calibrations(task, make_graphs(np.array([[0], [1]])), np.array([[0.2], [0.8]]), None, True)
    assert 0.8 < calibration.temperature < 1


def test_weight_follows_the_inverse_variances(make_task):
    task, make_graphs = make_task("y")
    network, fingerprints = np.random.default_rng(0).normal(size=(2, 5000, 1))
    [calibration] = fit_calibrations(task, make_graphs(0 * network), network, 2 * fingerprints, False)
    assert calibration.fingerprint_weight == 0.2


@pytest.mark.parametrize(("fingerprint_deviation", "low", "high"), [(0.9, 0.6, 0.8), (5, 0, 0.1)])
def test_few_labels_move_the_weight_only_for_a_clear_difference(make_task, fingerprint_deviation, low, high):
    task, make_graphs = make_task("y")
    noise, network, fingerprints = np.random.default_rng(0).normal(size=(3, 60, 1))
    [calibration] = fit_calibrations(task, make_graphs(2 * noise), network, fingerprint_deviation * fingerprints, False)
    assert low <= calibration.fingerprint_weight <= high


@pytest.mark.parametrize(("descriptors", "low", "high"), [(False, 0.7, 0.8), (True, 0.2, 0.3)])
def test_weight_without_evidence_depends_on_descriptors(make_task, descriptors, low, high):
    task, make_graphs = make_task("y", descriptors)
    labels, predictions = np.random.default_rng(0).normal(size=(2, 15, 1))
    [calibration] = fit_calibrations(task, make_graphs(labels), predictions, predictions, False)
    assert low <= calibration.fingerprint_weight <= high


@pytest.mark.parametrize(("label_count", "level", "expected"), [(9, 0.9, 0.9), (19, 0.8, 0.8), (10, 0.5, 6 / 11)])
def test_coverage_is_that_of_the_rank(make_task, label_count, level, expected):
    task, make_graphs = make_task("y")
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(400):
        held_out, new = np.split(rng.standard_cauchy((label_count + 100, 1)), [label_count])
        calibrations = fit_calibrations(task, make_graphs(held_out), 0 * held_out, None, False)
        columns = Intervals.from_members(task.schema, calibrations, True, level).make_columns(0 * new)
        coverages.append(np.mean((columns["lower_y"] <= new[:, 0]) & (new[:, 0] <= columns["upper_y"])))
    assert np.mean(coverages) == pytest.approx(expected, abs=0.02)


def test_sets_of_classes_cover_their_labels(make_task):
    task, make_graphs = make_task("kind")
    rng = np.random.default_rng(0)
    probabilities = softmax(rng.normal(0, 1.5, (4000, 1, 3)), axis=-1)
    labels = (rng.random((4000, 1, 1)) > probabilities.cumsum(axis=-1)).sum(axis=-1)
    calibrations = fit_calibrations(task, make_graphs(labels[:2000]), probabilities[:2000], None, False)
    intervals = Intervals.from_members(task.schema, calibrations, True, 0.9)
    sets = [cell.split("|") for cell in intervals.make_columns(probabilities[2000:])["set_kind"]]
    coverage = np.mean(
        [task.schema.classes[0][label] in names for [label], names in zip(labels[2000:], sets, strict=True)]
    )
    assert coverage == pytest.approx(0.9, abs=0.025)
    result = intervals.score_coverage(make_graphs(labels[2000:]), probabilities[2000:])["kind"]
    assert (result["coverage"], result["set_size"]) == (coverage, np.mean(list(map(len, sets))))
    assert result["calibration_error"] < 0.04


def test_members_errors_cancel_only_on_the_same_labels(make_task):
    schema = make_task("y")[0].schema
    members = [Calibration(errors=[[1.0, 4.0, -3.0]]), Calibration(errors=[[-1.0, -2.0, 2.0]])]
    assert Intervals.from_members(schema, members, True, 0.5).compute_thresholds() == [0.5]
    assert Intervals.from_members(schema, members, False, 0.5).compute_thresholds() == [2.0]
    with pytest.raises(InputError, match="needs at least 9 validation labels, but 'y' has 3"):
        Intervals.from_members(schema, members, True, 0.9).check_error_count()


def test_bins_match_scikit_learn():
    from sklearn.calibration import calibration_curve

    probabilities, draws = np.random.default_rng(0).random((2, 300))
    labels = (draws < probabilities**2).astype(int)
    means, frequencies, _ = bin_by_confidence(labels, probabilities)
    np.testing.assert_allclose(
        (frequencies, means), calibration_curve(labels, probabilities, n_bins=10, strategy="uniform")
    )
