"""Missing values, class names, lists and bounds in labels."""

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.labels.task_inference import find_classes, infer_task


@pytest.fixture
def load_labels(load_text):
    """Returns a function that loads one graph for each of the "|"-separated cells, which are their labels."""

    def load_cells(cells, **options):
        records = [{"edge_index": [[0], [1]], "y": cell, "split": "train"} for cell in cells.split("|")]
        return load_text(records, **options)

    return load_cells


def get_labels(dataset):
    return dataset.all_graphs.labels[:, 0]


@pytest.mark.parametrize(
    "classes", ["BBB-|BBB+", "ER(-)|ER(+)", "CD4−|CD4+", "low risk|high risk", "CYP_inactive|CYP_active", "n|Y"]
)
def test_positive_class_is_inferred_from_the_differing_token(classes):
    assert find_classes(Column("y", classes.split("|"), str), "binary") == tuple(classes.split("|"))


@pytest.mark.parametrize(
    ("cells", "positive_class", "expected"),
    [("BBB+|BBB-", "bbb-", [0, 1]), ("0.0|1.0", 0, [1, 0]), ("1|2|2", "1", [1, 0, 0]), ("true|false", False, [0, 1])],
)
def test_positive_class_can_be_set(load_labels, cells, positive_class, expected):
    assert get_labels(load_labels(cells, positive_class=positive_class)).tolist() == expected


def test_positive_class_must_be_one_of_two_classes(load_labels):
    with pytest.raises(InputError, match=r"data\.positive_class is 'c'.* 'a', 'b'"):
        load_labels("a|b", positive_class="c")
    with pytest.raises(InputError, match="requires a binary task"):
        DataConfig(positive_class="a", task="regression")


@pytest.mark.parametrize(
    ("cells", "value", "task", "expected"),
    [
        ("0.0|1.0|-1.0|1.0", "-1", "binary", [0, 1, np.nan, 1]),
        ("0|1|2|-1|-1|0|1|2", "-1", "multiclass", [0, 1, 2, np.nan, np.nan, 0, 1, 2]),
        ("-2.5|-999|3.5|-999.0", "-999", "regression", [-2.5, np.nan, 3.5, np.nan]),
        ("EU|NA|AS", "NA", "binary", [1, np.nan, 0]),
    ],
)
def test_value_that_may_mean_missing_requires_missing_values(load_labels, cells, value, task, expected):
    with pytest.raises(InputError, match=rf"--data\.missing_values=\[{value}\]"):
        load_labels(cells)
    dataset = load_labels(cells, missing_values=[value])
    assert dataset.schema.task == task
    np.testing.assert_equal(get_labels(dataset), expected)


@pytest.mark.parametrize(
    ("cells", "options", "classes"),
    [
        ("EU|NA|AS", {"missing_values": []}, ("AS", "EU", "NA")),
        ("EU|NA|AS|?", {"missing_values": ["?"]}, ("AS", "EU", "NA")),
        ("yes|NA|no", {}, ("no", "yes")),
        ("-1|1|-1", {}, ("-1", "1")),
        ("-1|0|1|-1", {"task": "multiclass"}, ("-1", "0", "1")),
        ("-1|0.5|-1|-0.5", {}, ()),
        ("Co|CO|CoO|COO|c1ccoc1|C1CCOC1", {}, ("C1CCOC1", "c1ccoc1", "CO", "Co", "COO", "CoO")),
        ("No|no|no|YES", {}, ("no", "YES")),
        ("AA|Aa|aa", {"task": "multiclass"}, ("AA", "Aa", "aa")),
        ("<=50K|>50K", {}, ("<=50K", ">50K")),
        ("<5|>=5", {}, ("<5", ">=5")),
        ("(0, 5]|(5, 9]", {}, ("(0, 5]", "(5, 9]")),
        ("[Na+]|[K+]", {}, ("[K+]", "[Na+]")),
    ],
)
def test_classes_are_as_written_and_reload_with_resolved_config(load_labels, cells, options, classes):
    dataset = load_labels(cells, **options)
    assert dataset.schema.classes == (classes,)
    assert load_dataset(dataset.config).fingerprint == dataset.fingerprint
    assert load_dataset(dataset.config, schema=dataset.schema).fingerprint == dataset.fingerprint


def test_short_names_that_differ_only_in_case_are_ambiguous(load_labels):
    with pytest.raises(InputError, match="'F', 'f', which could be one class or two"):
        load_labels("m|F|f")


def test_many_repeated_class_indices_are_classes():
    column = Column("label", [str(index % 1001) for index in range(3003)], str)
    assert infer_task([column]) == "multiclass"
    assert len(find_classes(column, "multiclass")) == 1001
    assert infer_task([column], version=1) == "regression"


@pytest.mark.parametrize("placeholder", ["-1", "unknown"])
def test_labels_outside_every_split_make_no_class(write_file, placeholder):
    write_file("graph/edges.csv", "source,target\n0,1\n")
    rows = ["0,train", "1,train", "2,val", "0,test", f"{placeholder},", f"{placeholder},", "2,"]
    nodes = write_file("graph/nodes.csv", "id,label,split\n" + "".join(f"{i},{row}\n" for i, row in enumerate(rows)))
    dataset = load_dataset(DataConfig(path=str(nodes.parent)))
    assert dataset.schema.classes == (("0", "1", "2"),)
    np.testing.assert_equal(get_labels(dataset), [0, 1, 2, 0, np.nan, np.nan, 2])
    assert load_dataset(dataset.config, schema=dataset.schema).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    "template",
    ["[{}, {}, {}]", "[{}. {}. {}.]", "({}, {}, {})", "{},{},{}", "{} {} {}", "{};{};{}", "tensor([[{}, {}, {}]])"],
)
def test_list_in_a_cell_gives_several_targets(load_labels, template):
    expected = [[0, 1, 0], [1, 0, 1]]
    dataset = load_labels("|".join(template.format(*row) for row in expected))
    assert (dataset.schema.task, dataset.schema.level) == ("binary", "graph")
    assert dataset.all_graphs.labels.tolist() == expected


def test_one_hot_pair_is_not_a_number_with_a_decimal_comma(load_labels):
    assert load_labels("0,1|1,0", level="graph").all_graphs.labels.tolist() == [[0, 1], [1, 0]]
    assert load_labels("0,1|1,0|2,5").all_graphs.labels.tolist() == [[0.1], [1], [2.5]]


def test_list_in_a_cell_labels_each_atom(load_text):
    dataset = load_text('smiles,note,labels\nCCO,a,"[0.5, nan, 1.5]"\nC,b,[2.5]\nCN,c,\n', descriptors=False)
    assert dataset.schema.level == "node"
    np.testing.assert_equal(get_labels(dataset), [0.5, np.nan, 1.5, 2.5, np.nan, np.nan])
    assert load_dataset(dataset.config, schema=dataset.schema).fingerprint == dataset.fingerprint
    with pytest.raises(InputError, match=r"line 3 .* needs 2 values, one for each node"):
        load_text('smiles,y\nCCO,"[0.5, 1, 1.5]"\nCC,[2.5]\n', descriptors=False)


def test_inequalities_are_bounds_and_follow_their_graphs(load_text):
    cells = {"train": [">10000", "3", "<= 1e-2"], "val": ["7"], "test": ["≥5", ""]}
    records = [{"edge_index": [[0], [1]], "y": cell, "split": split} for split in cells for cell in cells[split]]
    dataset = load_text(records)
    assert dataset.schema.task == "regression"
    np.testing.assert_equal(get_labels(dataset), [10000, 3, 0.01, 7, 5, np.nan])
    assert [graphs.bounds[:, 0].tolist() for graphs in dataset.splits.values()] == [[1, 0, -1], [0], [1, 0]]
    records[0]["y"] = "10000"
    assert load_text(records).fingerprint != dataset.fingerprint


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("BBB+|BBB-", ("BBB+", "BBB-")),
        ("EU|NA|AS", ("AS", "EU")),
        ("Co|CO|CO|Ni", ("CO", "Ni")),
        ("0.0|1.0|-1.0|-1.0", ()),
        ("[0, 1]|[1, 0]", ("[0, 1]", "[1, 0]")),
    ],
)
def test_data_version_1_retains_previous_classes(load_labels, cells, classes):
    assert load_labels(cells, version=1).schema.classes == (classes,)


def test_negative_number_in_parentheses_is_not_a_list(load_text):
    with pytest.raises(InputError, match=r"'\(1\.5\)' in 'y' is not a number"):
        load_text("smiles,y\nC,0.5\nCC,(1.5)\nCCC,(2.5)\nCCCC,3.5\n")
