import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.readers.tabular import read_table

CLEAN = "smiles,y,split\nCCO,1.5,train\nCC#N,-2.25,train\nc1ccccc1,1300.125,val\nCCN,4.5,test\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
DIALECTS = {
    "semicolons and decimal commas": SEMICOLONS,
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "thousands": SEMICOLONS.replace("1300", "1.300"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2),
    "letter case": CLEAN.replace("smiles,y,split", "SMILES,Y,Split").replace("val", "Validation"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Solubility, measured, in water, 2024\n\n" + SEMICOLONS,
    "padded title": "Solubility,,\n,,\n" + CLEAN,
    "title and another name": "Solubility\n" + SEMICOLONS.replace("smiles", "structure"),
    "Excel's sep line": "sep=;\n" + SEMICOLONS,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("CCN", "smiles,y,split\nCCN"),
    "comment": CLEAN.replace("CCN", "# second batch\nCCN"),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_dialect_matches_clean_file(load_text, text):
    dataset = load_text(text)
    assert dataset.all_graphs.labels[:, 0].tolist() == [1.5, -2.25, 1300.125, 4.5]
    assert dataset.rejected == []
    assert dataset.fingerprint == load_text(CLEAN).fingerprint


@pytest.mark.parametrize("text", ["smiles;dose, mg\nCCO;1,5\nCCN;2,5\n", "Doses\n\ndrug,dose\nCCO,1.5\nCCN,2.5\n"])
def test_header_with_comma_or_unknown_names_is_detected(load_text, text):
    assert load_text(text).all_graphs.labels[:, 0].tolist() == [1.5, 2.5]


def test_data_row_is_not_detected_as_header(load_text):
    assert load_text("drug,toxic\nCCO,N\nCCN,Y\nCCC,N\n").all_graphs.labels[:, 0].tolist() == [0, 1, 0]


def test_gzip_file_with_glob_characters_in_name_is_read(write_file, load_text):
    path = write_file("my [1]*.CSV.GZ", gzip.compress(CLEAN.encode()))
    assert load_dataset(DataConfig(path=path)).fingerprint == load_text(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("smiles,y\n", "no records"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("CCO,1.5\nCCN,2.5\nCCC,3.5\n", "no header"),
        ("smiles,y\nCCO,1,5\nCC,2,5\nC,3,5\n", "line 2 .* 3 cells for 2 columns"),
        ('smiles,y\nCCO,1.5\n"CC,2.5\nC,3.5\n', "line 3 .* unclosed quote"),
        ("smiles,y\nCCO,1.5\nCC,~2\nC,3.5\n", "line 3 .* '~2' in 'y' is not a number"),
        ("smiles,y\nCCO,1.5\nCC,-inf\n", "line 3 .* infinite"),
        ("smiles,y\nCCO,1.5 mg\nCC,2 mg\nC,3 mg\n", "line 2 .* units"),
        ('smiles,y\nCCO,"1,234"\nCC,"2,500"\n', "line 2 .* thousands separator"),
        ("smiles,y,y\nCCO,1.5,2.5\n", "Several columns could be 'y'"),
        ("smiles,a,b\nCCO,1.5,2.5\n", r"--data.targets.*'a', 'b'"),
        ("smiles,y\nCCO,\n", "no labels"),
        ("a,b,y\nCCO,CCCl,1.5\nCCN,CCBr,2.5\n", "Several columns .* hold SMILES"),
        ("name,y\nethanol,1.5\n", "No column .* holds SMILES"),
        ("smiles,y,split\nCCO,1.5,train\nCC,2.5,tset\n", "line 3 .* 'tset'"),
        ("smiles,y,split\nCCO,1.5,test\n", "nothing to train on"),
    ],
)
def test_invalid_table_is_rejected_with_cause(load_text, content, message):
    with pytest.raises(InputError, match=message):
        load_text(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["solubilty"]}, "Did you mean 'solubility'"),
        ({"features": ["solubilty"]}, "Did you mean 'solubility'"),
        ({"smiles_column": "smile"}, "Did you mean 'smiles'"),
        ({"targets": ["solubility"], "features": ["Solubility"]}, "cannot be a feature"),
        ({"level": "node"}, "each graph, not each node"),
        ({"split": "given"}, "no column 'split'"),
        ({"split_column": "fold"}, "no column 'fold'"),
        ({"split": "scafold"}, "Did you mean 'scaffold'"),
        ({"split_fractions": [80, 10, 10]}, "adding up to 1"),
        ({"targets": "solubility"}, "must be a list"),
        ({"categorical": ["solubility"]}, "data.features does not"),
    ],
)
def test_invalid_option_is_rejected_with_cause(load_text, options, message):
    with pytest.raises(InputError, match=message):
        load_text("smiles,solubility\nCCO,1.5\nCC,2.5\n", **options)


def test_unreadable_path_is_rejected_with_cause(write_file, tmp_path):
    write_file("molecules.csv", CLEAN)
    for path, message in [
        (tmp_path / "molecule.csv", "Did you mean 'molecules.csv'"),
        (write_file("truncated.csv.gz", gzip.compress(CLEAN.encode())[:-12]), "not a valid gzip file"),
        (write_file("graphs.pkl", b"\x80\x04"), "the formats are"),
        (tmp_path, "must hold .*nodes.csv"),
        ("example:chembl", "example:chembl2321810"),
        (None, "--data.path"),
    ]:
        with pytest.raises(InputError, match=message):
            load_dataset(DataConfig(path=path))


def test_smiles_column_is_detected_by_content_and_flags_are_ignored(load_text):
    dataset = load_text("flag,structure,y\nN,CCO,1.5\nN,CCN,2.5\nB,c1ccccc1,3.5\n")
    assert dataset.config.smiles_column == "structure"


def test_only_named_features_are_broadcast_to_atoms(load_text):
    text = "smiles,y,charge,solvent,leak,split\n"
    text += "CC,.5,10,Water,1,train\nC,.7,30,water,2,train\nO,.9,,oil,3,test\n"
    dataset = load_text(text, features=["charge", "solvent"], descriptors=False)
    nodes = dataset.all_graphs.graphs.nodes
    assert nodes["numbers"] == pytest.approx(np.array([[-1], [-1], [2], [0]]) / np.sqrt(2))
    other = dataset.schema.node_vocabulary_size - 2
    water = dataset.schema.node_vocabulary_size - 1
    assert nodes["categories"][:, -1].tolist() == [water, water, water, other]


def test_categorical_feature_stays_categorical_when_new_values_are_numeric(load_text):
    train_dataset = load_text("smiles,y,lot\nC,.5,a\nC,.7,b\nC,.9,7\n", features=["lot"], split_fractions=[1, 0, 0])
    new_dataset = load_text("smiles,y,lot\nC,.5,7.0\n", schema=train_dataset.schema)
    assert (
        new_dataset.all_graphs.graphs.nodes["categories"] == train_dataset.all_graphs.graphs.nodes["categories"][2]
    ).all()


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.sampled_from(".,"))
def test_numbers_round_trip_with_either_decimal_mark(values, decimal_mark):
    cells = [repr(value).replace(".", decimal_mark) for value in values]
    assert Column("y", cells, str, decimal_comma=decimal_mark == ",").numbers.tolist() == values


@given(st.lists(st.text(',;"|\t\n#aé1', max_size=8), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_csv_cells_round_trip_with_line_numbers(tmp_path_factory, notes, delimiter):
    text = io.StringIO()
    lines = []
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["smiles", "note"])
    for note in notes:
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(["CCO", note])
    path = tmp_path_factory.mktemp("table") / "my.csv"
    path.write_text(text.getvalue(), encoding="utf-8")
    table, _ = read_table(path, ["smiles"])
    assert list(table.cells[1]) == notes
    assert [table.format_location(row) for row in range(table.row_count)] == [
        f"line {line} of my.csv" for line in lines
    ]
