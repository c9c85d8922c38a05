"""Inference of the task type and the classes."""

import numpy as np
import pytest

from shardgraph.graphs import InputError
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.labels.task_inference import encode_labels, find_classes, infer_task


def make_column(cells, name="y"):
    """Returns a column of the "|"-separated `cells`."""
    return Column(name, cells.split("|"), lambda row: f"row {row}")


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("y", "0.5|1|2", "regression"),
        ("y", "5|5|5", "regression"),
        ("y", "1|1|1", "regression"),
        ("y", "12|57|3|190", "regression"),
        ("y", "0|1||NA|1.0", "binary"),
        ("y", "-1|1", "binary"),
        ("y", "Yes|no|YES", "binary"),
        ("y", "red|green|blue", "multiclass"),
        ("y", "0|1|2|0|1|2", "multiclass"),
        ("label", "0|1|2|0|0|0|1", "multiclass"),
        ("label", "1.0|2.0|1.0|", "binary"),
        ("label", "0.25|1.5|2", "regression"),
        ("NumRings", "0|1|2|0|0|0|1", "regression"),
        ("triangle", "0.0|1.0|2.0|0.0|0.0|0.0", "regression"),
    ],
)
def test_infer_task_from_unambiguous_labels(name, cells, task):
    assert infer_task([make_column(cells, name)]) == task


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("y", "0|1|2|0|0|0|1"),
        ("y", "0.0|1.0|2.0|0.0"),
        ("rings", "0|1|2|0|1|2"),
        ("label", "10|20|30|10|20|30"),
    ],
)
def test_infer_task_rejects_ambiguous_integers(name, cells):
    with pytest.raises(InputError, match=r"--data\.task=regression or --data\.task=multiclass"):
        infer_task([make_column(cells, name)])


def test_multiple_targets_require_same_task():
    assert infer_task([make_column("0|1"), make_column("0|0", "one class"), make_column("|", "blank")]) == "binary"
    with pytest.raises(InputError, match="'amount' holds quantities, but 'y' holds classes"):
        infer_task([make_column("0|1"), make_column("0.5|1.5", "amount")])


@pytest.mark.parametrize(
    "classes",
    ["0|1", "-1|1", "false|true", "No|Yes", "inactive|active", "non-toxic|toxic", "unstable|stable", "2|10"],
)
def test_positive_class_has_index_one(classes):
    negative, positive = classes.split("|")
    labels = make_column(f"{positive}|{negative}|")
    actual_classes = find_classes(labels, "binary")
    assert actual_classes == (negative, positive)
    np.testing.assert_equal(encode_labels(labels, "binary", actual_classes), [1, 0, np.nan])


def test_single_binary_class_implies_both_classes():
    assert find_classes(make_column("1|1"), "binary") == find_classes(make_column("0|0"), "binary") == ("0", "1")


def test_spellings_of_one_class_are_merged():
    assert find_classes(make_column("10|2|2.0|1"), "multiclass") == ("1", "2", "10")
    assert find_classes(make_column("rosé|ROSÉ|rose\u0301|red.|red|red|None"), "multiclass") == (
        "None",
        "red",
        "rosé",
    )


def test_labels_incompatible_with_task_are_rejected():
    with pytest.raises(InputError, match="needs two classes"):
        find_classes(make_column("a|b|c"), "binary")
    with pytest.raises(InputError, match=r"row 1: 'inf' .* infinite"):
        find_classes(make_column("1|inf|2"), "multiclass")
    with pytest.raises(InputError, match=r"row 1: 'c' .* not one of the run's classes"):
        encode_labels(make_column("a|c"), "binary", ("a", "b"))
