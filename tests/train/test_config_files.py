import re
from dataclasses import replace

import numpy as np
import pytest

from shardgraph.common.config_suggestions import _SYNONYMS, suggest_config_key
from shardgraph.graphs import InputError
from shardgraph.train import Config, read_config
from shardgraph.train.config_loader import dump_config_yaml, flatten_config, parse_config_yaml

KEYS = list(flatten_config(Config()))


def make_alias_chain(template, length):
    """Returns a config whose target i is `template`, with each * an alias of target i - 1."""
    items = [f"&a{index} {template.replace('*', f'*a{index - 1} ')}" for index in range(1, length)]
    return f"data: {{targets: [&a0 {{x: y}}, {', '.join(items)}]}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  path: a.csv\nmodel:\n  layers: 1\ndata:\n  split: random\n", "'data' twice, on line 1 and line 5"),
        ("optim:\n  lr: 1\n  'lr': 2\n", "'lr' twice, on line 2 and line 3"),
        ("optim: {lr: 1}\noptim.lr: 2\n", "sets optim.lr twice"),
        ("data: " + "[" * 5000 + "]" * 5000, "the limit is 64 levels"),
        ("optim: {lr: '" + "[" * 5000 + "]" * 5000 + "'}", "the limit is 64 levels"),
        (make_alias_chain("[[[[*]]]]", 300), "the limit is 64 levels"),
        (make_alias_chain("[*, *, *, *, *, *, *, *, *]", 12), "limit of 1,000,000 characters"),
        (make_alias_chain("{<<: [*, *, *, *, *, *, *, *, *]}", 12), "limit of 1,000,000 characters"),
        ("data: {targets: &a [*a]}", "contains itself"),
        ("data: {targets: *absent}", "not valid YAML"),
        ("run: {dir: 2020-13-45}", "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_structure_is_rejected(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "my.yaml")


def test_aliases_merge_keys_and_repeated_values_are_accepted():
    text = b"log: &a {every: 3}\ncheckpoint: {<<: *a, every: 4, keep: 4}\ndata: {features: &b [x], categorical: *b}"
    config = parse_config_yaml(text, "my.yaml")
    assert (config.log.every, config.checkpoint.every, config.data.categorical) == (3, 4, ["x"])


def test_numpy_values_equal_builtin_values():
    expected = read_config(
        None,
        ["--optim.lr=0.001", "--model.layers=2", "--log.wandb=true", "--run.seeds=[0, 1]", "--data.targets=[a, b]"],
    )
    actual = read_config(
        {
            "optim": {"lr": np.float32(0.001)},
            "model": {"layers": np.array(2)},
            "log": {"wandb": np.True_},
            "run": {"seeds": np.arange(2)},
            "data": {"targets": np.array(["a", "b"])},
        }
    )
    from_dataclass = read_config(replace(expected, optim=replace(expected.optim, lr=np.float32(0.001))))
    assert dump_config_yaml(actual) == dump_config_yaml(from_dataclass) == dump_config_yaml(expected)


@pytest.mark.parametrize(
    ("unknown_key", "expected"),
    [
        ("optim.learning_rate", "optim.lr"),
        ("train.learning-rate", "optim.lr"),
        ("optim.learnig_rate", "optim.lr"),
        ("optim.ema", "optim.average"),
        ("model.hidden_size", "model.node_width"),
        ("gt.dim_hidden", "model.node_width"),
        ("gt.n_heads", "model.heads"),
        ("model.depth", "model.layers"),
        ("optim.max_epoch", "train.epochs"),
        ("optim.warmup_steps", "optim.warmup"),
        ("optim.schedule", "optim.decay"),
        ("dataset.name", "data.path"),
        ("data.split_sizes", "data.split_fractions"),
        ("chekpoint.every", "checkpoint.every"),
        ("train.every", "checkpoint.every or log.every"),
    ],
)
def test_suggestion_has_same_meaning(unknown_key, expected):
    with pytest.raises(InputError, match=re.escape(f"Did you mean {expected}?")):
        read_config(None, [f"--{unknown_key}=1"])


@pytest.mark.parametrize("unknown_key", ["optim.momentum", "optim.b1", "optim.eps", "model.activation", "model.norm"])
def test_option_without_equivalent_gets_no_suggestion(unknown_key):
    assert "Did you mean" not in suggest_config_key(unknown_key, KEYS)


def test_every_synonym_suggests_only_its_key():
    for key, names in _SYNONYMS.items():
        assert key in KEYS
        for name in names.split():
            assert name in KEYS or f"Did you mean {key}?" in suggest_config_key(name, KEYS), name
