"""The command in unusual environments."""

import json
import os

import pytest
from commands import run_cli

from shardgraph.scripts.main import main
from shardgraph.train.persistence.run_directory import HARDWARE_FILE, RunDirectory


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_exits_quietly_if_pipe_is_closed(monkeypatch, arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        assert main(arguments) == 141


@pytest.mark.slow
@pytest.mark.parametrize("output_encoding", ["", "ascii"])
def test_ascii_locale_accepts_non_ascii_names(tmp_path, output_encoding):
    rows = [json.dumps({"edge_index": [[0], [1]], "größe": index + 0.5}) for index in range(20)]
    (tmp_path / "é.jsonl").write_text("\n".join(rows))
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": output_encoding}
    result = run_cli("inspect", "é.jsonl", "--data.targets=[größe]", cwd=tmp_path, **environment)
    assert "größe".encode(output_encoding or "utf-8", "backslashreplace").decode() in result.stdout


@pytest.mark.parametrize("content", [b"[]", b"{}", b"null", b'"text"', b"", b"\xff"])
def test_invalid_hardware_file_counts_as_absent(tmp_path, content):
    (tmp_path / HARDWARE_FILE).write_bytes(content)
    assert RunDirectory(tmp_path).read_hardware() is None
