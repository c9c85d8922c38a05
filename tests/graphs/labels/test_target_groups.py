"""Targets of different tasks and levels in one dataset."""

import json

import networkx as nx
import numpy as np
import pytest
from labeled_graphs import make_labeled_records, write_records

from shardgraph.graphs import DataConfig, InputError, Schema, load_dataset, read_inputs

TARGETS = ["size", "is_dense", "role", "distances", "mass"]


@pytest.fixture(scope="module")
def records():
    return make_labeled_records()


@pytest.fixture(scope="module")
def path(records, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("groups") / "graphs.jsonl", records)


@pytest.fixture(scope="module")
def dataset(path):
    return load_dataset(DataConfig(path=path, targets=TARGETS))


def test_each_target_gets_its_own_task_and_level(dataset, records):
    assert [(group.task, group.level, group.targets) for group in dataset.schema.groups] == [
        ("regression", "graph", ("size", "mass")),
        ("binary", "graph", ("is_dense",)),
        ("multiclass", "node", ("role",)),
        ("regression", "pair", ("distances",)),
    ]
    validation = dataset.splits["val"]
    selected = [records[index] for index in validation.ids]
    numbers, classes, roles, distances = (group.labels for group in validation.groups)
    np.testing.assert_allclose(numbers, [[record["size"], record["mass"]] for record in selected])
    np.testing.assert_array_equal(classes[:, 0], np.array([record["is_dense"] for record in selected], float))
    role_names = np.array(dataset.schema.groups[2].classes[0])[roles[:, 0].astype(int)]
    assert role_names.tolist() == [role for record in selected for role in record["role"]]
    expected = np.concatenate([np.ravel(record["distances"]) for record in selected])
    np.testing.assert_allclose(distances[:, 0], expected)


def test_resolved_config_and_stored_schema_reproduce_the_dataset(dataset):
    assert dataset.config.targets == TARGETS
    schema = Schema.from_dict(json.loads(json.dumps(dataset.schema.to_dict())))
    assert schema == dataset.schema == load_dataset(dataset.config).schema
    assert load_dataset(dataset.config, schema=schema).fingerprint == dataset.fingerprint


def test_fingerprint_covers_the_last_group(dataset, tmp_path):
    records = make_labeled_records()
    records[3]["distances"][0][0] = 9.5
    changed = load_dataset(DataConfig(path=write_records(tmp_path / "changed.jsonl", records), targets=TARGETS))
    assert changed.fingerprint != dataset.fingerprint


def test_stated_task_overrides_inference(path):
    config = DataConfig(path=path, targets=["role", "is_dense", "size"], target_tasks={"is_dense": "regression"})
    groups = load_dataset(config).schema.groups
    assert [(group.task, group.targets) for group in groups][1] == ("regression", ("is_dense", "size"))


def test_positive_class_applies_only_to_the_binary_target(path):
    schema = load_dataset(DataConfig(path=path, targets=["is_dense", "size"], positive_class=0)).schema
    assert [group.classes for group in schema.groups] == [(("1", "0"),), ((),)]


def test_new_data_may_lack_the_auxiliary_labels(dataset, records, tmp_path):
    stripped = [{key: value for key, value in record.items() if key not in ("role", "distances")} for record in records]
    stripped_path = write_records(tmp_path / "stripped.jsonl", stripped)
    graphs = load_dataset(DataConfig(path=stripped_path), schema=dataset.schema).all_graphs
    assert [int((~np.isnan(group.labels)).sum()) for group in graphs.groups] == [2 * len(records), len(records), 0, 0]
    n_node = graphs.n_node
    item_counts = [len(group.labels) for group in read_inputs(stripped_path, dataset.schema).graphs.groups]
    assert item_counts == [len(records), len(records), n_node.sum(), (n_node**2).sum()]


def test_targets_of_a_single_graph_share_its_split_and_need_one_level():
    graph = nx.karate_club_graph()
    nx.set_node_attributes(graph, {node: degree / 3 for node, degree in graph.degree}, "score")
    dataset = load_dataset(DataConfig(targets=["club", "score"]), graph)
    clubs, scores = (np.isnan(group.labels) for group in dataset.splits["test"].groups)
    assert 0 < clubs.sum() < len(graph)
    np.testing.assert_array_equal(clubs, scores)
    with pytest.raises(InputError, match="'club' labels nodes and 'weight' labels edges"):
        load_dataset(DataConfig(targets=["club", "weight"]), graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_tasks": {"sise": "regression"}}, "Did you mean 'size'"),
        ({"target_tasks": {"size": "link"}}, "data.target_tasks.size is 'link'"),
        ({"target_levels": {"size": "nodes"}}, "Did you mean 'node'"),
        ({"target_levels": {"size": "node"}}, "has a value for each graph"),
    ],
)
def test_invalid_target_options_are_rejected(path, options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(path=path, targets=["size", "role"], **options))
