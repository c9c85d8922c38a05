import gzip

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.readers import read_source
from shardgraph.graphs.readers.shared import file_io


def test_long_line_is_rejected_before_its_end(write_file):
    # The file is truncated, so reading the entire line would raise another error.
    content = gzip.compress(b"smiles,y\n") + gzip.compress(b"C" * 2**20) * 70
    with pytest.raises(InputError, match=r"line 2 of my\.csv\.gz is too long: the limit is 67,108,864 bytes"):
        load_dataset(DataConfig(path=write_file("my.csv.gz", content[:-4])))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "gml", "graphml"])
def test_long_document_line_is_rejected(write_file, monkeypatch, suffix):
    monkeypatch.setattr(file_io, "MAX_DOCUMENT_LINE_BYTES", 2**17)
    with pytest.raises(InputError, match=r"line 1 .* too long: the limit is 131,072 bytes"):
        load_dataset(DataConfig(path=write_file(f"my.{suffix}", " " * 2**18)))


def test_consecutive_whitespace_is_limited(write_file):
    with pytest.raises(InputError, match="whitespace: the limit is 4,194,304 bytes"):
        load_dataset(DataConfig(path=write_file("my.graphml", "\n" * 2**23)))


def test_declared_nodes_are_limited(write_file, tmp_path):
    np.savez(tmp_path / "my.npz", n_node=[10**6] * 9, n_edge=[0] * 9, edge_index=np.zeros((2, 0), int))
    json_path = write_file("my.jsonl", [{"edge_index": [[0], [1]], "num_nodes": 10**6}] * 9)
    for path in (json_path, tmp_path / "my.npz", write_file("my.s6", ":~~??BsH?\n" * 9)):
        with pytest.raises(InputError, match=r"declares 1,000,000 nodes.* the limit is 4,194,304"):
            load_dataset(DataConfig(path=path), needs_labels=False)
    assert next(read_source(None, str(json_path), ReadOptions(version=1))).graphs.n_node.sum() == 9 * 10**6
