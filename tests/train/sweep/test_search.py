import csv
import io
import math
from collections import Counter

import numpy as np
import pytest

from shardgraph.common.errors import InputError
from shardgraph.train.config_loader import build_config
from shardgraph.train.persistence.run_directory import RunDirectory
from shardgraph.train.sweep.config import read_sweep_config
from shardgraph.train.sweep.search import Pruner, compute_importances, sample_parameters
from shardgraph.train.sweep.state import SweepResult, Trial


def read_sweep(parameters, *overrides, **options):
    return read_sweep_config({"sweep": {"parameters": parameters, **options}}, overrides)


def create_result(keys=(), trials=(), higher_is_better=False):
    return SweepResult("rmse", higher_is_better, {}, "", list(keys), "sweep", list(trials))


def search(config, trial_count, compute_score=lambda values: 0.0, higher_is_better=False):
    result = create_result(config.parameters, higher_is_better=higher_is_better)
    while len(result.trials) < trial_count and (values := sample_parameters(config, result)):
        result.trials.append(Trial(len(result.trials), values, "complete", compute_score(values)))
    return result


def list_values(result, key):
    return [trial.parameters[key] for trial in result.trials]


def test_grid_enumerates_lists_and_stepped_ranges():
    config = read_sweep(
        {
            "model.layers": {"min": 1, "max": 2},
            "model": {"parameters": {"dropout": {"min": 0.05, "max": 0.3, "q": 0.1, "distribution": "q_uniform"}}},
            "optim.name": {"value": "adamw"},
        },
        "--sweep.parameters.optim.lr={values: [1e-3]}",
    )
    assert config.base_config.optim.name == "adamw"
    assert [tuple(trial.parameters.values()) for trial in search(config, 100).trials] == [
        (layers, dropout, 0.001) for layers in (1, 2) for dropout in (0.1, 0.2, 0.3)
    ]


def test_random_search_follows_distributions_and_the_seed():
    parameters = {
        "optim.lr": {"min": 1e-5, "max": 0.1, "distribution": "log_uniform_values"},
        "optim.weight_decay": {"min": 0, "max": 1},
        "model.layers": {"min": 1, "max": 3},
    }
    result = search(read_sweep(parameters, method="random"), 90)
    assert abs(np.log10(list_values(result, "optim.lr")).mean() + 3) < 0.4
    assert len(set(list_values(result, "optim.weight_decay"))) == 90
    layer_counts = Counter(list_values(result, "model.layers"))
    assert sorted(layer_counts) == [1, 2, 3]
    assert min(layer_counts.values()) > 18
    assert search(read_sweep(parameters, method="random"), 3).trials == result.trials[:3]
    assert search(read_sweep(parameters, method="random", seed=1), 3).trials != result.trials[:3]


@pytest.mark.parametrize("sign", [1, -1])
def test_tpe_concentrates_at_the_optimum(sign):
    config = read_sweep({"model.dropout": {"min": 0, "max": 0.9}}, method="bayes")
    result = search(config, 30, lambda values: sign * abs(values["model.dropout"] - 0.2), higher_is_better=sign < 0)
    assert np.median(np.abs(np.array(list_values(result, "model.dropout")[15:]) - 0.2)) < 0.1  # 0.25 at random.


def test_sampling_repeats_no_combination():
    config = read_sweep({"optim.clip": {"values": [None, 1.0]}, "model.layers": {"min": 1, "max": 2}}, method="tpe")
    combinations = [tuple(trial.parameters.values()) for trial in search(config, 20).trials]
    assert len(combinations) == len(set(combinations)) == 4


def test_values_reach_the_config_with_their_types():
    config = read_sweep({"model.block": {"values": [Counter]}, "model.block.init_args.rate": {"values": [1e-5]}})
    values = search(config, 1).trials[0].parameters | {"optim.clip": None, "data.features": ["on", "1"]}
    trial_config = build_config(config.get_trial_values(values))
    assert str(trial_config.model.block) == "collections.Counter(rate=1e-05)"
    assert (trial_config.optim.clip, trial_config.data.features) == (None, ["on", "1"])


def test_pruner_compares_with_the_median_at_equal_progress():
    trials = [Trial(i, {}, "complete", 0.0, curve=[(10, 9.0), (40 + i, i + 1.0), (100, 0.0)]) for i in range(3)]
    config = read_sweep({"optim.lr": {"values": [1]}}, startup_trials=3)
    pruner = Pruner(config, create_result(trials=trials))
    assert [pruner.should_prune(*point) for point in [(50, 2.1), (50, 1.9), (20, 99.0)]] == [True, False, False]
    assert not Pruner(config, create_result(trials=trials[:2])).should_prune(50, 99.0)
    assert Pruner(config, create_result(trials=trials, higher_is_better=True)).should_prune(50, 1.9)


def test_importance_finds_the_parameter_that_sets_the_score():
    config = read_sweep(
        {
            "optim.name": {"values": ["muon", "adamw"]},
            "optim.lr": {"values": [1e-4, 1e-3, 1e-2]},
            "model.dropout": {"values": [0.0, 0.2]},
            "model.layers": {"values": [1]},
        }
    )
    importances = compute_importances(search(config, 12, lambda v: math.log(v["optim.lr"]) + v["model.dropout"]))
    assert importances["optim.lr"] > 0.9
    assert compute_importances(search(config, 12)) == {}


def test_table_escapes_formulas_and_only_a_complete_trial_is_best(tmp_path):
    trials = [
        Trial(0, {"data.split_column": "=1+1"}, "failed", error="@SUM(A1)"),
        Trial(1, {"data.split_column": "a"}, "pruned", -2.0),
        Trial(2, {"data.split_column": "b"}, "complete", -1.0),
    ]
    create_result(["data.split_column"], trials).write(RunDirectory(tmp_path))
    rows = list(csv.DictReader(io.StringIO((tmp_path / "trials.csv").read_text())))
    assert (rows[0]["data.split_column"], rows[0]["error"], rows[1]["score"]) == ("'=1+1", "'@SUM(A1)", "-2.0")
    assert [row["best"] for row in rows] == ["false", "false", "true"]
    assert SweepResult.read(RunDirectory(tmp_path)).trials == trials


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({}, {}, "sweep.parameters must map"),
        ({"optim.rl": {"values": [1]}}, {}, "Unknown config key optim.rl"),
        ({"optim.lr": [1, 2]}, {}, "must be a mapping"),
        ({"optim.lr": {"values": []}}, {}, "at least one value"),
        ({"optim.lr": {"values": [math.nan]}}, {}, "not finite"),
        ({"optim.lr": {"min": 1}}, {}, "min and max"),
        ({"optim.lr": {"min": 2, "max": 1}}, {}, "must not be above"),
        ({"optim.lr": {"min": 0, "max": 1, "distribution": "log_uniform_values"}}, {}, "must be positive"),
        ({"optim.lr": {"min": 1e-4, "max": 0.1, "distribution": "log_uniform"}}, {}, "use log_uniform_values"),
        ({"optim.lr": {"min": 0.1, "max": 1}}, {"method": "grid"}, "cannot enumerate"),
        ({"optim.name": {"min": 0, "max": 1}}, {}, "takes no number"),
        ({"optim.lr": {"values": [1]}}, {"method": "best"}, "sweep.method must be"),
        ({"optim.lr": {"values": [1]}}, {"trials": 0}, "sweep.trials must be"),
        ({"optim.lr": {"values": [1]}}, {"metric": "mae"}, "optimizes train.metric"),
        ({"train.metric": {"values": ["mae", "rmse"]}}, {}, "not be comparable"),
        ({"data.split_seed": {"values": [0, 1]}}, {}, "not be comparable"),
    ],
)
def test_invalid_sweep_is_rejected(parameters, options, message):
    with pytest.raises(InputError, match=message):
        read_sweep(parameters, **options)
