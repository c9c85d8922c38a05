import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, InputError, Schema, load_dataset
from shardgraph.graphs.labels.splits import split_by_group

TABLE = "smiles,value,heat,solvent\n" + "".join(
    f"{'C' * size}O,{size}.5,{size % 5},{['water', 'oil'][size % 2]}\n" for size in range(1, 21)
)
FEATURES = {"features": ["solvent", "heat"]}


def get_row_numbers(dataset):
    return {name: graphs.labels[:, 0].astype(int).tolist() for name, graphs in dataset.splits.items()}


def test_random_split_has_each_row_once_in_file_order(load_text):
    dataset = load_text(TABLE, **FEATURES)
    rows_by_split = list(get_row_numbers(dataset).values())
    assert list(map(len, rows_by_split)) == [16, 2, 2]
    assert all(rows == sorted(rows) for rows in rows_by_split)
    assert sorted(np.concatenate(rows_by_split)) == list(range(1, 21))
    assert all((split.graphs.n_node == split.labels[:, 0] + 0.5).all() for split in dataset.splits.values())
    assert get_row_numbers(load_text(TABLE, split_seed=1, **FEATURES)) != get_row_numbers(dataset)


@given(st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=60), st.integers(0, 9))
def test_group_split_assigns_each_group_to_one_split_and_train_is_nonempty(groups, seed):
    assignment = split_by_group(groups, DataConfig(split_seed=seed, split_fractions=[0.2, 0.4, 0.4]))
    assert len(set(zip(groups, assignment, strict=True))) == len(set(groups))
    assert 0 in assignment


def test_resolved_config_and_stored_schema_reproduce_dataset(write_file, tmp_path, monkeypatch):
    write_file("my.csv", TABLE)
    monkeypatch.chdir(tmp_path)
    dataset = load_dataset(DataConfig(path="my.csv", **FEATURES))
    config = DataConfig(**yaml.safe_load(yaml.safe_dump(asdict(dataset.config))))
    assert (config.targets, config.task, config.level, config.split) == (["value"], "regression", "graph", "random")
    assert Path(config.path).is_absolute()
    schema = Schema.from_dict(json.loads(json.dumps(dataset.schema.to_dict(), sort_keys=True)))
    for reloaded in (load_dataset(config), load_dataset(config, schema=schema)):
        assert (reloaded.schema, reloaded.config, reloaded.fingerprint) == (dataset.schema, config, dataset.fingerprint)
        np.testing.assert_equal(reloaded.splits["val"].graphs, dataset.splits["val"].graphs)


def test_schema_rejects_other_version(load_text):
    with pytest.raises(InputError, match=r"has version 0, but .* requires 1"):
        Schema.from_dict(load_text(TABLE, **FEATURES).schema.to_dict() | {"version": 0})


@pytest.mark.parametrize(
    ("old", "new"),
    [("\nCO,", "\nCN,"), (",1.5,", ",1.6,"), ("1.5,1,", "1.5,2,"), ("1.5,1,oil", "1.5,1,water")],
)
def test_fingerprint_depends_on_content(load_text, old, new):
    assert load_text(TABLE.replace(old, new), **FEATURES).fingerprint != load_text(TABLE, **FEATURES).fingerprint


def test_fingerprint_depends_on_split(load_text):
    assert load_text(TABLE, split_seed=1, **FEATURES).fingerprint != load_text(TABLE, **FEATURES).fingerprint


def test_new_file_uses_stored_schema_and_needs_no_training_split(load_text):
    trained = load_text("smiles,y,split\nC,no,train\nN,yes,train\n")
    options = {key: value for key, value in asdict(trained.config).items() if key != "path"}
    new_dataset = load_text("structure,Y\nCCN,YES\n", schema=trained.schema, **options)
    assert (new_dataset.schema, new_dataset.has_given_split, list(new_dataset.splits)) == (
        trained.schema,
        False,
        ["test"],
    )
    assert new_dataset.all_graphs.labels.tolist() == [[1]]
    with pytest.raises(InputError, match="trained on molecules"):
        load_text([{"edge_index": [[0], [1]], "y": "yes"}], schema=trained.schema)


def test_load_rejects_feature_missing_from_one_file_of_directory(write_file):
    write_file("set/train.csv", TABLE)
    directory = write_file("set/test.csv", "smiles,value,solvent\nC,1.5,oil\n").parent
    with pytest.raises(InputError, match=r"'heat' for the feature in test\.csv"):
        load_dataset(DataConfig(path=directory, **FEATURES))


def test_config_module_imports_no_numerical_library(tmp_path):
    code = "import sys, shardgraph.graphs.config; print({'numpy', 'jax', 'rdkit'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"
