import re
import resource
from contextlib import contextmanager

import numpy as np
import pytest

from shardgraph.common.errors import InputError
from shardgraph.graphs import DataConfig, load_dataset
from shardgraph.graphs.prediction_inputs import read_inputs
from shardgraph.graphs.writers.arrays import open_array_writer
from shardgraph.graphs.writers.table import open_prediction_table


@contextmanager
def limit_file_size(byte_count):
    """Makes a write beyond `byte_count` bytes of any file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx", "out.npz"])
@pytest.mark.parametrize("chunk_count", [1, 300])
def test_write_error_names_output_and_leaves_no_file(molecules, tmp_path, name, chunk_count):
    inputs = read_inputs(["CCO"] * 20, load_dataset(DataConfig(path=str(molecules), targets=["y"])).schema)
    columns = {"pred_y": np.ones(20)}
    open_writer, arguments = (
        (open_array_writer, [columns]) if name == "out.npz" else (open_prediction_table, [inputs, columns])
    )

    def write_output():
        with limit_file_size(100), open_writer(tmp_path / name) as append_rows:
            for _ in range(chunk_count):
                append_rows(*arguments)

    with pytest.raises(InputError, match=re.escape(f"Cannot write {tmp_path / name}")):
        write_output()
    assert not list(tmp_path.iterdir())
