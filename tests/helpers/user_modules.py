"""Pytest plugin for tests that write a user's modules and import them."""

import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """`write_module(name, source)` writes a file in a new working directory. Its import is undone after the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("shardgraph.common.class_import._added_directories", [])
    top_level_names = set()

    def write_file(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        top_level_names.update(part.removesuffix(".py") for part in Path(name).parts)
        return path

    loaded_names = set(sys.modules)
    yield write_file
    for name in set(sys.modules) - loaded_names:
        if name.partition(".")[0] in top_level_names:
            del sys.modules[name]
