import pytest

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.readers import read_source

OPTIONS = ReadOptions(preferred_smiles_column="smiles", is_prediction=True)


@pytest.mark.parametrize("item", [["CCO", "CCN"], ("CCO", "CCN"), ["CCO", "invalid"], ["CCO"], ["C", "N", "O"]])
def test_prediction_rejects_nested_smiles(item):
    with pytest.raises(InputError, match="Pass a flat list"):
        list(read_source([item], None, OPTIONS))


@pytest.mark.parametrize("items", [("CCO", "CCN"), [("CCO", "active"), ("CCN", "inactive")], [["C", 1], ["N", 2]]])
def test_prediction_accepts_flat_tuple_and_labeled_pairs(items):
    (records,) = read_source(items, None, OPTIONS)
    assert records.errors == [None, None]
