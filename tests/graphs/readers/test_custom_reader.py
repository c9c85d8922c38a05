"""`data.reader`: the forms of its result, its sources, and the dataset cache."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from shardgraph.common.class_spec import ClassSpec
from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs

READER_SOURCE = """
    from pathlib import Path

    import networkx as nx

    from shardgraph.graphs import read_local_path
    from .constants import OFFSET

    class Paths:
        def __init__(self, scale: float = 1.0, scale_file: str | None = None):
            self.scale = float(Path(scale_file).read_text()) if scale_file else scale

        def read(self, path, options):
            with open("calls", "a") as calls:
                calls.write(".")
            for file in sorted(path.rglob("*.sizes")) if path.is_dir() else [path]:
                for size in map(int, file.read_text().split()):
                    yield nx.Graph(nx.path_graph(size), y=self.scale * size + OFFSET)

    class Splits(Paths):
        def read(self, path, options):
            graphs = list(super().read(path, options))
            return {"train": graphs[2:], "test": graphs[:2]}

    class Delegating:
        def read(self, path, options):
            return read_local_path(path, options)

    class Constant:
        def __init__(self, result):
            self.result = result

        def read(self, path, options):
            return self.result
"""
SIZES = np.arange(2, 12)


@pytest.fixture(autouse=True)
def _write_reader(write_module, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(tmp_path / "cache"))
    write_module("user_readers/__init__.py", READER_SOURCE)
    write_module("user_readers/constants.py", "OFFSET = 0.5")
    write_module("data/nested/paths.sizes", " ".join(map(str, SIZES)))


def load_with_reader(path="data/nested/paths.sizes", name="Paths", **init_args):
    return load_dataset(DataConfig(path=path, reader=ClassSpec(f"user_readers.{name}", init_args)))


def load_labels(**arguments):
    return load_with_reader(**arguments).all_graphs.labels[:, 0]


@pytest.mark.parametrize("path", ["data/nested/paths.sizes", "data", "data.zip", "gs://bucket/data"])
def test_reader_parses_each_type_of_source_for_training_and_prediction(path, fake_gcs_server):
    shutil.make_archive("data", "zip", "data")
    fake_gcs_server.put("data/nested/paths.sizes", Path("data/nested/paths.sizes").read_bytes())
    dataset = load_with_reader(path)
    np.testing.assert_array_equal(dataset.all_graphs.labels[:, 0], SIZES + 0.5)
    inputs = read_inputs(path, dataset.schema, reader=dataset.config.reader)
    np.testing.assert_array_equal(inputs.graphs.n_edge, 2 * (SIZES - 1))


def test_reader_returns_splits_or_the_records_of_a_built_in_reader(molecules):
    assert load_with_reader(name="Splits").splits["test"].n_node.tolist() == [2, 3]
    reader = ClassSpec("user_readers.Delegating")
    datasets = [load_dataset(DataConfig(path=molecules, targets=["y"], reader=spec)) for spec in (reader, None)]
    assert datasets[0].fingerprint == datasets[1].fingerprint


@pytest.mark.parametrize(
    ("result", "message"), [(None, "must yield graphs"), ([], "found no records"), ([1], "has the type int")]
)
def test_invalid_result_is_an_input_error(result, message):
    with pytest.raises(InputError, match=message):
        load_with_reader(name="Constant", result=result)


def test_cache_follows_the_arguments_the_data_and_the_source_code(write_module):
    load_labels()
    load_labels()
    assert Path("calls").read_text() == "."
    np.testing.assert_array_equal(load_labels(scale=2), 2 * SIZES + 0.5)
    for scale in (3, 4):
        write_module("scale.txt", str(scale))
        np.testing.assert_array_equal(load_labels(scale_file="scale.txt"), scale * SIZES + 0.5)
    load_labels(path="data")
    write_module("data/nested/second.sizes", "20")
    assert load_labels(path="data")[-1] == 20.5

    write_module("user_readers/constants.py", "OFFSET = 0.25")
    load_labels()  # The old code is still imported, and must not write the entry of the new code.
    del sys.modules["user_readers"], sys.modules["user_readers.constants"]
    np.testing.assert_array_equal(load_labels(), SIZES + 0.25)


def test_reader_defined_in_a_function_is_not_cached():
    class Molecules:
        def read(self, path, options):
            return [("C" * size, size + offset) for size in SIZES]

    for offset in (0.5, 0.25):
        config = DataConfig(path="data", reader=ClassSpec.from_value(Molecules))
        np.testing.assert_array_equal(load_dataset(config).all_graphs.labels[:, 0], SIZES + offset)
