import json

import pytest

from shardgraph.graphs import DataConfig, load_dataset


@pytest.fixture
def write_file(tmp_path):
    """Returns a function that writes bytes, text, or a list of dicts as JSON Lines, and returns the path."""

    def write_content(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def load_text(write_file):
    """Returns a function that loads text as a CSV file, or a list of dicts as JSON Lines."""

    def load_content(content, schema=None, **options):
        path = write_file("my.jsonl" if isinstance(content, list) else "my.csv", content)
        return load_dataset(DataConfig(path=str(path), **options), schema=schema)

    return load_content
