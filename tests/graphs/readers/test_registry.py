"""Checks every registered reader, and runs the example of "Adding a format"."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from shardgraph.graphs import DataConfig, InputError, load_dataset, read_inputs
from shardgraph.graphs.readers import import_reader
from shardgraph.graphs.readers.interface import DirectoryReader, ExampleReader, FileReader
from shardgraph.graphs.sources import formats

MANUAL = (Path(__file__).parents[3] / "docs" / "formats.md").read_text(encoding="utf-8")
READERS = [
    *((file_format.module, FileReader) for file_format in formats.FILE_FORMATS),
    *((module_name, DirectoryReader) for module_name in formats.DIRECTORY_READERS),
    *((module_name, ExampleReader) for module_name in formats.EXAMPLES.values()),
]


@pytest.mark.parametrize(("module_name", "interface"), READERS)
def test_registered_reader_implements_its_interface(module_name, interface):
    assert isinstance(import_reader(module_name), interface), f"See {interface.__name__} in readers/interface.py."


def test_suffixes_are_unique_and_lowercase_with_one_dot():
    suffixes = formats.list_file_suffixes()
    assert len(set(suffixes)) == len(suffixes)
    assert [suffix for suffix in suffixes if not re.fullmatch(r"\.[a-z0-9_]+", suffix)] == []


def test_every_file_format_is_documented():
    for file_format in formats.FILE_FORMATS:
        assert f"`{file_format.suffixes[0]}`" in MANUAL, f"Add {file_format.suffixes[0]} to docs/formats.md."


def test_documented_example_reader_loads_a_dataset(monkeypatch, write_file):
    reader_source, registry_entry = re.findall(r"```python\n(.*?)```", MANUAL.partition("## Adding a format")[2], re.S)
    file_format = eval(registry_entry, vars(formats))
    module = ModuleType(f"shardgraph.graphs.readers.{file_format.module}")
    exec(reader_source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(formats, "FILE_FORMATS", [*formats.FILE_FORMATS, file_format])

    dataset = load_dataset(DataConfig(path=write_file("my.paths", "0.5 0 1 2\n\n1.5 1 0\n")))
    assert dataset.all_graphs.n_node.tolist() == [3, 2]
    assert dataset.all_graphs.labels.tolist() == [[0.5], [1.5]]
    records = read_inputs(write_file("new.paths", "0 0 1\n0 1 0\n"), dataset.schema).records
    assert list(records.node_ids) == [0, 1, 0, 1]
    with pytest.raises(InputError, match=r"line 2 of invalid\.paths: edge_index must hold numbers"):
        load_dataset(DataConfig(path=write_file("invalid.paths", "0.5 0 1\n1.5 0 x\n")))
