import pytest

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.readers import read_local_path


def read_columns(path, **options):
    (records,) = read_local_path(path, ReadOptions(**options))
    assert not any(records.errors)
    return dict(zip(records.table.names, map(list, records.table.cells), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "SMILES Name y\nCCO ethyl alcohol 1.5\nC[C@H](N)O |&1:1| b 2\n",
        "SMILES\tName\ty\r\nCCO\tethyl alcohol\t1.5\r\nC[C@H](N)O |&1:1|\tb\t2\r\n",
        "# exported\n\nSMILES  Name y \nCCO  ethyl alcohol 1.5\nSMILES Name y\nC[C@H](N)O\t|&1:1|\tb 2\n",
        "#SMILES\tName\ty\nCCO\tethyl alcohol\t1.5\nC[C@H](N)O |&1:1|\tb\t2\n",
        "Name\tSMILES\ty\nethyl alcohol\tCCO\t1.5\nb\tC[C@H](N)O |&1:1|\t2\n",
        "SMILES,Name,y\nCCO,ethyl alcohol,1.5\nC[C@H](N)O |&1:1|,b,2\n",
    ],
)
def test_header_names_the_columns(write_file, content):
    expected = {"SMILES": ["CCO", "C[C@H](N)O |&1:1|"], "Name": ["ethyl alcohol", "b"], "y": ["1.5", "2"]}
    assert read_columns(write_file("my.smi", content)) == expected


@pytest.mark.parametrize("first_line", ["", "smiles\n", "# SMILES of the second screen\n"])
def test_cxsmiles_extension_is_not_part_of_the_name(write_file, first_line):
    path = write_file("my.smi", f"{first_line}CCO my smiles\nC[C@H](O)[C@@H](C)N |o1:1,3| b c\nC[C@H](F)Cl |r|\n")
    assert read_columns(path) == {
        "smiles": ["CCO", "C[C@H](O)[C@@H](C)N |o1:1,3|", "C[C@H](F)Cl |r|"],
        "name": ["my smiles", "b c", ""],
    }


def test_row_with_more_values_than_header_is_rejected(write_file):
    with pytest.raises(InputError, match=r"line 2 of my\.smi has 4 cells for 3 columns"):
        read_columns(write_file("my.smi", "smiles x y\nCCO 1 2 3\n"))


def test_version_1_reads_remainder_of_line_as_name(write_file):
    path = write_file("my.smi", "SMILES Name y\nC[C@H](N)O |&1:1| a 1.5\n")
    assert read_columns(path, version=1) == {"smiles": ["C[C@H](N)O"], "name": ["|&1:1| a 1.5"]}
