"""Splits from a file of indices, extra splits, and a validation split from the training part."""

import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.records import RECORDS_PER_CHUNK

TABLE = "smiles,y\n" + "".join(f"{'C' * (row + 1)},{row}.5\n" for row in range(6))
INDICES = {"train": [5, 0, 2], "valid": [1], "test": [4]}
EXPECTED_ROWS = {"train": [0, 2, 5], "val": [1], "test": [4]}


def get_rows(dataset):
    """Returns the rows of each split, which the labels identify."""
    return {
        name: graphs.labels[~np.isnan(graphs.labels)].astype(int).tolist() for name, graphs in dataset.splits.items()
    }


def encode_npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("indices.json", json.dumps(INDICES)),
        ("indices.JSON.gz", gzip.compress(json.dumps(INDICES, indent=2).encode("utf-8-sig"))),
        ("indices.json", '{"Train_idx": [5.0, 0, 2], "val_idx": [1], "idx_test": [4]}'),
        ("indices.npz", encode_npz(**INDICES)),
        ("indices.npz", encode_npz(train=[[5], [0], [2]], val=np.uint8([1]), test=np.int32(4))),
    ],
    ids=["json", "gzip", "suffixed keys", "npz", "npz with other shapes"],
)
def test_split_file_assigns_rows(write_file, load_text, name, content):
    dataset = load_text(TABLE, split_file=write_file(name, content))
    assert get_rows(dataset) == EXPECTED_ROWS
    assert dataset.config.split == "given"


def test_directory_and_required_split_find_the_file(write_file):
    table = write_file("benchmark/raw/data.csv", TABLE)
    directory = write_file("benchmark/splits.json", json.dumps(INDICES)).parent
    write_file("benchmark/RELEASE_v1.txt", "The first release.\n")
    assert get_rows(load_dataset(DataConfig(path=directory))) == EXPECTED_ROWS

    write_file("benchmark/raw/split_dict.npz", encode_npz(**INDICES))
    assert get_rows(load_dataset(DataConfig(path=table, split="given"))) == EXPECTED_ROWS
    assert load_dataset(DataConfig(path=table)).config.split == "random"


def test_only_a_named_file_replaces_the_split_column(write_file, load_text):
    table = "smiles,y,split\nC,0.5,test\nCC,1.5,train\nCCC,2.5,val\n"
    path = write_file("splits.json", '{"train": [0], "val": [1], "test": [2]}')
    write_file("other_splits.json", "not JSON")
    assert get_rows(load_text(table, split="given")) == {"train": [1], "val": [2], "test": [0]}
    assert get_rows(load_text(table, split_file=path)) == {"train": [0], "val": [1], "test": [2]}


def test_changed_split_file_is_not_read_from_the_cache(write_file, load_text):
    first = load_text(TABLE, split_file=write_file("s.json", json.dumps(INDICES)))
    second = load_text(TABLE, split_file=write_file("s.json", json.dumps(INDICES | {"test": [3]})))
    assert get_rows(second)["test"] == [3]
    assert first.fingerprint != second.fingerprint


def test_indices_count_invalid_records_and_span_chunks(write_file, load_text):
    row_count = RECORDS_PER_CHUNK + 10
    table = "smiles,y\n" + "".join(f"{'not-smiles' if row == 1 else 'C'},{row}.5\n" for row in range(row_count))
    indices = {"train": [0, 2, row_count - 1], "val": [1, RECORDS_PER_CHUNK], "test": [RECORDS_PER_CHUNK - 1]}
    dataset = load_text(table, split_file=write_file("s.json", json.dumps(indices)), descriptors=False)
    assert get_rows(dataset) == indices | {"val": [RECORDS_PER_CHUNK]}
    assert dataset.skipped_counts["val"] == 1


def test_indices_of_a_single_graph_are_nodes(write_file):
    graph = encode_npz(edge_index=[range(5), range(1, 6)], y=np.arange(6) + 0.5)
    directory = write_file("graph/graph.npz", graph).parent
    write_file("graph/splits.npz", encode_npz(**INDICES))
    assert get_rows(load_dataset(DataConfig(path=directory))) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.json", '{"train": [0], "test": [6]}', "test split of s.json has the index 6, but the data has 6 records"),
        ("s.json", '{"train": [0, 3], "test": [3]}', "item 3 in both train and test"),
        ("s.json", '{"train": [-1]}', "'train' in s.json must be a list of indices"),
        ("s.json", '{"train": [0.5]}', "must be a list of indices"),
        ("s.json", '{"train": [true, false]}', "must be a list of indices"),
        ("s.json", '{"train": [[0], [1, 2]]}', "must be a list of indices"),
        ("s.json", '{"train": [0], "tset": [1]}', "'tset'.* is not train, val or test"),
        ("s.json", "[0, 1]", "must map each split to its indices"),
        ("s.json", '{"train": [0', "not valid JSON"),
        ("s.npz", encode_npz(train=np.array([0, None])), "not pickled objects"),
        ("split_dict.pt", b"\x80\x04.", "is a pickle"),
        ("s.txt", "0", "must be a .json or an .npz file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "binary",
)
def test_invalid_split_file_is_rejected(write_file, load_text, name, content, message):
    with pytest.raises(InputError, match=message):
        load_text(TABLE, split_file=write_file(name, content))


def test_extra_splits_are_held_out_under_their_names(load_text):
    names = ["train", "valid", "test-dev", "Test-Challenge", "new", "train"]
    table = "smiles,y,split\n" + "".join(
        f"{'C' * (row + 1)},{'' if row == 3 else row + 0.5},{name}\n" for row, name in enumerate(names)
    )
    dataset = load_text(table, extra_splits=["New"])
    assert get_rows(dataset) == {"train": [0, 5], "val": [1], "new": [4], "test-dev": [2]}
    assert "split: test-challenge has no labels, so it is left out" in dataset.notes
    with pytest.raises(InputError, match=r"'new'.*data.extra_splits"):
        load_text(table)


@given(st.lists(st.integers(1, 3), min_size=20, max_size=40), st.integers(0, 3))
def test_validation_split_takes_whole_groups_from_train(copy_counts, seed):
    sizes = np.repeat(np.arange(1, len(copy_counts) + 1), copy_counts)
    molecules = {"train": [("C" * size, row + 0.5) for row, size in enumerate(sizes)], "test": [("O", 1000.5)]}
    rows = get_rows(load_dataset(DataConfig(val_fraction=0.2, split_seed=seed, descriptors=False), molecules))
    assert rows["test"] == [1000]
    assert sorted(rows["train"] + rows["val"]) == list(range(len(sizes)))
    assert round(0.2 * len(sizes)) - 3 < len(rows["val"]) <= round(0.2 * len(sizes))
    assert set(sizes[rows["train"]]).isdisjoint(sizes[rows["val"]])


@pytest.mark.parametrize(("options", "held_out"), [({"version": 2}, "test"), ({"val_fraction": 0}, "test"), ({}, "")])
def test_training_split_stays_whole(load_text, options, held_out):
    table = f"smiles,y,split\nO,0.5,{held_out}\n" + "".join(f"{'C' * size},1.5,train\n" for size in range(1, 21))
    assert len(load_text(table, **options).splits["train"]) == 20
