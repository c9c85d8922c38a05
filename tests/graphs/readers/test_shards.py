import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset


@pytest.fixture
def load_shards(tmp_path):
    """Returns a function that writes one graph for each name, labeled with its index plus 0.5, and loads them all."""

    def write_and_load(*names):
        for index, name in enumerate(names):
            path = tmp_path / "dataset" / f"{name}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist([{"edge_index": [[0], [index + 1]], "y": index + 0.5}]), path)
        return load_dataset(DataConfig(path=tmp_path / "dataset"))

    return write_and_load


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"),
        ("train-00001-of-00002-4f1a", "train-00002-of-00002-09bc", "test"),
        ("my-train-part2", "my-train-part10", "my-test-part1"),
        ("train/0000", "train/0001", "test/part-00000-c000.snappy"),
    ],
)
def test_shards_give_split(load_shards, names):
    splits = load_shards(*names).splits
    assert (splits["train"].labels.tolist(), splits["test"].labels.tolist()) == ([[0.5], [1.5]], [[2.5]])


def test_shards_without_split_are_one_dataset_and_invalidate_cache(load_shards):
    assert len(load_shards("data/part-0", "data/part-1").all_graphs) == 2
    assert len(load_shards("data/part-0", "data/part-1", "data/part-2").all_graphs) == 3


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "one of 3 shards, but .* holds 2"),
        (["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], "exactly once"),
        (["train", "train-00000-of-00001"], "two sets of train files"),
        (["results_2024", "results_2025"], "must hold one of"),
        (["train_0", "train_1", "test_0", "test_1"], "must hold one of"),
    ],
)
def test_inconsistent_shards_are_rejected(load_shards, names, message):
    with pytest.raises(InputError, match=message):
        load_shards(*names)
