"""Inference and overrides of feature types, the scale of sparse features, and unseen categories."""

import csv

import numpy as np
import pytest

from shardgraph.graphs import InputError, load_dataset
from shardgraph.graphs.prediction_inputs import read_inputs
from shardgraph.graphs.writers.table import open_prediction_table


def make_graph(node_features, **fields):
    """Returns a training record with one edge, between its first two nodes."""
    return {"edge_index": [[0], [1]], "node_feat": node_features, "y": 0.5, "split": "train", **fields}


def make_graphs_with_field(cells):
    return [make_graph([0, 1], extra=cell) for cell in cells]


@pytest.mark.parametrize(
    ("values", "is_categorical"),
    [
        (list(range(0, 100, 2)), False),
        (list(range(60)), False),
        (list(range(18, 40)), False),
        ([10, 20, 30, 40], False),
        ([0] * 50 + [1, 3, 250, 4000], False),
        ([0] * 70 + [1] * 12 + [2] * 10 + list(range(28)), True),
        ([6] * 70 + [7] * 10 + [8] * 15 + [1, 9, 15, 16, 17, 35, 53], True),
        (list(range(21)), True),
        ([6, 8, 14, 16], True),
    ],
)
def test_integers_are_types_or_quantities(load_text, values, is_categorical):
    records = [make_graph(values)]
    assert bool(load_text(records).schema.nodes.categories) == is_categorical
    assert load_text(records, version=1).schema.nodes.categories


def test_unseen_integer_quantity_is_interpolated(load_text, write_file):
    schema = load_text([make_graph(list(range(0, 100, 2)))]).schema
    inputs = read_inputs(write_file("new.jsonl", [make_graph([1, 51, 97])]), schema)
    expected = (np.array([1, 51, 97]) - 49) / np.arange(0, 100, 2).std()
    np.testing.assert_allclose(inputs.graphs.graphs.nodes["numbers"][:, 0], expected, rtol=1e-6)
    assert inputs.warnings is None


def test_type_of_any_column_can_be_set(load_text):
    records = [make_graph([[0, 1.5, 5], [1, 2.5, 6]], edge_attr=[1.5], degree=3)]
    dataset = load_text(
        records, features=["degree"], numerical=["node_feat"], categorical=["node_feat_1", "edge_attr", "degree"]
    )
    assert dataset.schema.nodes.categories == {"node_feat_1": [1.5, 2.5], "column degree": ["3"]}
    assert list(dataset.schema.nodes.numbers) == ["node_feat_0", "node_feat_2"]
    assert dataset.schema.edges.categories == {"edge_attr": [1.5]}
    assert load_dataset(dataset.config).schema == dataset.schema
    with pytest.raises(InputError, match=r"data\.numerical names 'nodefeat'.* 'node_feat_0'"):
        load_text(records, numerical=["nodefeat"])


@pytest.mark.parametrize("template", ["{}, {}, {}", "[{} {} {}]", "[np.float64({}), np.float64({}), np.float64({})]"])
def test_vector_in_a_cell_gives_numbers(load_text, write_file, template):
    cells = [template.format(0.5, 1.5, 2.5), template.format(1.5, 3.5, 5.5), ""]
    dataset = load_text(make_graphs_with_field(cells), features=["extra"])
    expected = {"column extra_0": [1, 0.5], "column extra_1": [2.5, 1], "column extra_2": [4, 1.5]}
    assert dataset.schema.nodes.numbers == expected
    inputs = read_inputs(write_file("new.jsonl", make_graphs_with_field(["2,3,4", "1,x,4"])), dataset.schema)
    assert inputs.graphs.graphs.nodes["numbers"][0].tolist() == [2, 0.5, 0]
    assert "'x' in 'extra_1'" in inputs.errors[1]
    previous_schema = load_text(make_graphs_with_field(cells), features=["extra"], version=1).schema
    assert previous_schema.categorical == ("extra",)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["25 C", "37 C", "25 C"], "line 1 .* is not a number. Remove the units"),
        (["5mg", "1.5mg", "10mg"], "Remove the units"),
        (["$5", "$7", "12%"], "Remove the units"),
        ([f"sample {letter}" for letter in "abcdefghij"], "10 distinct values in 10 rows"),
    ],
)
def test_text_that_is_not_categorical_requires_override(load_text, cells, message):
    records = make_graphs_with_field(cells)
    with pytest.raises(InputError, match=rf"{message}.*--data\.categorical=\[extra\]"):
        load_text(records, features=["extra"])
    assert load_text(records, features=["extra"], categorical=["extra"]).schema.categorical == ("extra",)


@pytest.mark.parametrize("cells", [["2D", "3D"], ["1st", "2nd", "3rd"], ["18-25", "26-40", "65+"], ["CoO", "COO"]])
def test_codes_are_categories(load_text, cells):
    schema = load_text(make_graphs_with_field(cells), features=["extra"]).schema
    assert len(schema.nodes.categories["column extra"]) == len(cells)


@pytest.mark.parametrize("weights", [1, np.linspace(0.1, 0.5, 24)], ids=["counts", "tf-idf"])
def test_sparse_columns_are_not_centered_and_share_a_scale(load_text, weights):
    rng = np.random.default_rng(0)
    words = rng.integers(1, 4, (40, 24)) * (rng.random((40, 24)) < 0.15) * weights
    dense = rng.normal(100, 5, 40)
    records = [make_graph([[*row, value] for row, value in zip(words.tolist(), dense.tolist(), strict=True)])]
    numbers = load_text(records).all_graphs.graphs.nodes["numbers"]
    np.testing.assert_allclose(numbers[:, :24], words * numbers[:, :24].max() / words.max(), rtol=1e-5)
    assert 0.5 < numbers[:, :24][words > 0].mean() < 2
    np.testing.assert_allclose(numbers[:, 24], (dense - dense.mean()) / dense.std(), atol=1e-5)


@pytest.mark.parametrize(
    ("label", "expected"), [(0.5, [False, True, True]), ([0.5] * 3, [False] * 5 + [True] * 3 + [False])]
)
def test_predictions_mark_rows_with_unseen_categories(load_text, write_file, tmp_path, label, expected):
    level = "node" if isinstance(label, list) else "graph"
    schema = load_text([make_graph([0, 1, 1], edge_attr=[1], y=label)], level=level).schema
    records = [make_graph(nodes, edge_attr=[edge]) for nodes, edge in [([0, 1, 0], 1), ([0, 1, 7], 1), ([0, 0, 0], 2)]]
    inputs = read_inputs(write_file("new.jsonl", records), schema)
    with open_prediction_table(tmp_path / "out.csv") as append_rows:
        append_rows(inputs, {"pred_y": np.zeros(len(expected))})
    warnings = [row["warning"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    assert list(map(bool, warnings)) == expected
    assert set(warnings) == {
        "",
        "unseen category: 7 in the node feature node_feat",
        "unseen category: 2 in the edge feature edge_attr",
    }
