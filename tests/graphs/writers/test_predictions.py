import csv
import gzip

import networkx as nx
import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.writers.output_path import check_output
from shardgraph.graphs.writers.table import open_prediction_table


def write_predictions(inputs, columns, output):
    with open_prediction_table(output) as append_rows:
        append_rows(inputs, columns)


@pytest.fixture(scope="module")
def schema():
    return load_dataset(DataConfig(), {"train": [("CCO", 0.5), ("C", 1.5), ("N", 2.5)]}).schema


@pytest.fixture
def predict_rows(tmp_path):
    """Returns a function that writes the predictions 0.5, 1.5, ... for a source, and returns the rows of the file."""

    def write_and_read(source, schema):
        inputs = read_inputs(source, schema)
        values = np.arange(len(inputs.graphs.labels), dtype=np.float32) + 0.5
        write_predictions(inputs, {"pred_y": values}, tmp_path / "out.csv")
        with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))

    return write_and_read


def test_output_preserves_every_input_row_and_cell(write_file, schema, predict_rows):
    path = write_file("new.csv", 'id,smiles,note\n007,CCO,"a,\nb"\n1e3,junk,-1.50\n=1+1,,@x\n4,CC O,\n5,C,-\n')
    assert predict_rows(path, schema) == [
        ["id", "smiles", "note", "pred_y", "error"],
        ["007", "CCO", "a,\nb", "0.5", ""],
        ["1e3", "junk", "-1.50", "", "'junk' is not a valid SMILES"],
        ["'=1+1", "", "'@x", "", "the SMILES is empty"],
        ["4", "CC O", "", "", "'CC O' has a space in it"],
        ["5", "C", "-", "1.5", ""],
    ]


def test_empty_cell_in_single_column_table_retains_its_row(write_file, schema, predict_rows):
    rows = predict_rows(write_file("new.csv", "smiles\nC\n\nN\n\n"), schema)
    assert [row[:2] for row in rows[1:]] == [["C", "0.5"], ["", ""], ["N", "1.5"]]


def test_input_columns_that_collide_with_outputs_are_renamed(write_file, schema, predict_rows):
    assert predict_rows(write_file("new.csv", "smiles,error,input_error,pred_y\nC,a,b,c\n"), schema) == [
        ["smiles", "input_input_error", "input_error", "input_pred_y", "pred_y", "error"],
        ["C", "a", "b", "c", "0.5", ""],
    ]


def test_table_is_written_without_valid_records(write_file, schema, predict_rows):
    assert predict_rows(write_file("new.csv", "smiles\n"), schema) == [["smiles", "pred_y", "error"]]
    assert [row[2] for row in predict_rows(["junk", None], schema)] == ["pred_y", "", ""]
    assert len(read_inputs([], schema).graphs) == 0


def test_string_is_read_as_smiles_unless_it_looks_like_a_path(write_file, schema):
    assert read_inputs("C/C=C/C.[Na+]", schema).graphs.graphs.n_node.tolist() == [5]
    assert read_inputs("C" * 300, schema).graphs.graphs.n_node.tolist() == [300]
    assert read_inputs(str(write_file("new.smi", "CCO ethanol\nC\n")), schema).errors == [None, None]
    with pytest.raises(InputError, match=r"no file or .*absent\.csv"):
        read_inputs("absent.csv", schema)


def test_node_predictions_are_keyed_by_input_ids(write_file, predict_rows):
    graph = nx.Graph([("b", "a")])
    nx.set_node_attributes(graph, {"a": 0.25, "b": 0.75}, "y")
    schema = load_dataset(DataConfig(), {"train": graph}).schema
    assert predict_rows(nx.Graph([("z", 7)]), schema)[1:] == [["0", "z", "0.5", ""], ["0", "7", "1.5", ""]]

    write_file("graph/edges.csv", "source,target\n007,x\n")
    directory = write_file("graph/nodes.csv", "id\nx\n007\n").parent
    assert predict_rows(directory, schema) == [["id", "pred_y", "error"], ["x", "0.5", ""], ["007", "1.5", ""]]

    records = [
        {"name": "bad", "edge_index": [[0], [-1]]},
        {"name": "a\rb", "edge_index": [[0], [1]], "ids": ["p", "q"]},
    ]
    header, *rows = predict_rows(write_file("new.jsonl", records), schema)
    assert header == ["line", "node", "name", "ids", "pred_y", "error"]
    assert [row[:5] for row in rows] == [
        ["1", "", "bad", "", ""],
        ["2", "0", "a\nb", "p", "0.5"],
        ["2", "1", "a\nb", "q", "1.5"],
    ]


def test_check_output_rejects_every_alias_of_input(write_file, tmp_path, schema):
    source = write_file("set/test.csv", "smiles\nC\n")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for output in (source, tmp_path / "soft.csv", tmp_path / "hard.csv", tmp_path / "set/../set/test.csv"):
        for input_path in (source, source.parent):
            with pytest.raises(InputError, match="overwrite the input"):
                check_output(input_path, output)
    assert source.read_text() == "smiles\nC\n"


def test_check_output_rejects_unwritable_paths(write_file, tmp_path):
    for output, message in [
        (tmp_path, "not a file"),
        (tmp_path / "out.json", r"\.csv or \.tsv"),
        (write_file("file", "") / "out.csv", "not a writable directory"),
    ]:
        with pytest.raises(InputError, match=message):
            check_output(["CCO"], output)


def test_failed_write_preserves_previous_output(write_file, tmp_path, schema):
    class FullDisk:
        def __str__(self):
            raise OSError(28, "No space left on device")

    output = write_file("out.csv", "old")
    with pytest.raises(InputError, match="No space left"):
        write_predictions(read_inputs(["C", "N"], schema), {"pred_y": np.array([1, FullDisk()])}, output)
    assert (output.read_text(), list(tmp_path.iterdir())) == ("old", [output])


def test_output_suffix_selects_delimiter_and_compression(tmp_path, schema):
    output = tmp_path / "new" / "out.tsv.gz"
    write_predictions(read_inputs("C", schema), {"pred_y": np.float32([0.1])}, output)
    assert gzip.decompress(output.read_bytes()) == b"index\tsmiles\tpred_y\terror\n0\tC\t0.1\t\n"


def test_invalid_feature_cell_affects_only_its_row(write_file, load_text, predict_rows):
    schema = load_text("smiles,dose,y\nC,1.5,0.5\nN,2.5,1.5\n", features=["dose"]).schema
    rows = predict_rows(write_file("new.csv", "smiles,dose\nC,<5\njunk,1\nN,2\nO,inf\n"), schema)
    assert [row[2] for row in rows[1:]] == ["", "", "0.5", ""]
    assert rows[1][3] == "'<5' in 'dose' is not a finite number"


def test_pair_predictions_are_keyed_by_input_ids(write_file, predict_rows):
    path = write_file("g.csv", "source,target,y,note\n007,b,0.5,x\nc,b,1.5,=1\n")
    assert predict_rows(path, load_dataset(DataConfig(path=path)).schema) == [
        ["source", "target", "y", "note", "pred_y", "error"],
        ["007", "b", "0.5", "x", "0.5", ""],
        ["c", "b", "1.5", "'=1", "1.5", ""],
    ]
    link_schema = load_dataset(DataConfig(task="link"), nx.path_graph(9)).schema
    assert predict_rows(path, link_schema)[1:] == [["c", "007", "0.5", ""]]
    graph = nx.Graph([("z", "a", {"y": 0.5})])
    assert predict_rows(graph, load_dataset(DataConfig(), graph).schema)[1:] == [["0", "z", "a", "0.5", "0.5", ""]]


def test_column_that_appears_in_later_chunk_is_retained(write_file, tmp_path, schema):
    with open_prediction_table(tmp_path / "out.csv") as append_rows:
        for text in ("smiles\nC\n", "late,smiles\n007,N\n"):
            append_rows(read_inputs(write_file("new.csv", text), schema), {"pred_y": np.ones(1)})
    assert (tmp_path / "out.csv").read_text() == "smiles,late,pred_y,error\nC,,1.0,\nN,007,1.0,\n"


def test_xlsx_and_parquet_store_input_cells_as_strings(write_file, tmp_path, schema):
    inputs = read_inputs(write_file("new.csv", "id,smiles\n007,C\n=1+1,junk\n#N/A,N\n"), schema)
    for name in ("out.xlsx", "out.parquet"):
        write_predictions(inputs, {"pred_y": np.array([0.5, 1.5])}, tmp_path / name)
    rows = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows(min_row=2))
    assert [(row[0].value, row[0].data_type, row[2].value) for row in rows] == [
        ("007", "s", 0.5),
        ("=1+1", "s", None),
        ("#N/A", "s", 1.5),
    ]
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["id"], table["pred_y"]) == (["007", "=1+1", "#N/A"], [0.5, None, 1.5])
