"""Sequence positions of nodes, and the handling of text features before and after the encoder."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from shardgraph.graphs import DataConfig, InputError, Schema, load_dataset, read_inputs
from shardgraph.graphs.encoder_config import ColumnEmbeddings


def write_graphs(path, *extra_fields):
    """Writes one three-node graph for each dict of `extra_fields` as JSON Lines, and returns `path`."""
    records = (
        {"edge_index": [[0], [1]], "num_nodes": 3, "y": index + 0.5, "split": "train"} | fields
        for index, fields in enumerate(extra_fields)
    )
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def test_sequence_positions_start_at_zero_and_are_not_features(tmp_path):
    path = write_graphs(tmp_path / "g.jsonl", {"at": [1e9 + 7, 1e9, 1e9 + 1]}, {"at": [-1, "0.5", 2]})
    by_field, by_index, unordered = (load_dataset(DataConfig(path=path, order=order)) for order in ("AT", True, False))
    assert by_field.all_graphs.graphs.nodes["order"].ravel().tolist() == [7, 0, 1, 0, 1.5, 3]
    assert by_index.all_graphs.graphs.nodes["order"].ravel().tolist() == [0, 1, 2, 0, 1, 2]
    assert by_field.schema.nodes.names == [] and "order" not in unordered.all_graphs.graphs.nodes
    assert len({dataset.fingerprint for dataset in (by_field, by_index, unordered)}) == 3


@pytest.mark.parametrize(
    ("positions", "message"), [([0, None, 2], "not a number"), ([0, "B", 2], "not a number"), ([0, 1e12, 2], "is over")]
)
def test_invalid_position_fails_training_but_only_one_prediction(tmp_path, positions, message):
    valid_path = write_graphs(tmp_path / "a.jsonl", {"at": [0, 1, 2]})
    invalid_path = write_graphs(tmp_path / "b.jsonl", {"at": [0, 1, 2]}, {"at": positions})
    with pytest.raises(InputError, match=f"line 2 of b.jsonl, node 1: .*{message}"):
        load_dataset(DataConfig(path=invalid_path, order="at"))
    schema = load_dataset(DataConfig(path=valid_path, order="at", level="graph")).schema
    first_error, second_error = read_inputs(invalid_path, schema).errors
    assert first_error is None and message in second_error


def embed_letter_counts(encoder_config, cells, on_error):
    """Embeds a text as its length and its count of "a", as a fake encoder."""
    for row in (row for row, cell in enumerate(cells) if cell == "bad"):
        on_error(row, "is bad")
    values = np.array([[np.nan] * 2 if cell is None else [len(cell), cell.count("a")] for cell in cells], np.float32)
    return ColumnEmbeddings(values, replace(encoder_config, version="1"), repr(cells))


def test_graph_and_node_text_is_embedded(tmp_path):
    records = {"title": "aaaa", "turns": ["a", "", "aab"]}, {"title": "bb", "turns": ["NA", "bbb", "a"]}
    config = DataConfig(path=write_graphs(tmp_path / "g.jsonl", *records), text=["title", "turns"])
    dataset = load_dataset(config, embed=embed_letter_counts)
    schema = Schema.from_dict(json.loads(json.dumps(dataset.schema.to_dict())))
    assert schema == dataset.schema and schema.feature_levels == {"title": "graph", "turns": "node"}
    numbers = dataset.all_graphs.graphs.nodes["numbers"]
    np.testing.assert_allclose(numbers[:, [0, 2]].T, [[1, 1, 1, -1, -1, -1], [-1, 0, 1, 0, 1, -1]])

    new_path = write_graphs(tmp_path / "new.jsonl", records[1], {"title": "b", "turns": ["a", "a", "bad"]})
    inputs = read_inputs(new_path, schema, embed_letter_counts)
    np.testing.assert_array_equal(inputs.graphs.graphs.nodes["numbers"], numbers[3:])
    assert inputs.errors == [None, "line 2 of new.jsonl, node 2: 'bad' in 'turns' is bad."]
    with pytest.raises(InputError, match="needs an encoder"):
        load_dataset(config)


def test_commands_name_missing_encoders_extra(tmp_path):
    path = write_graphs(tmp_path / "g.jsonl", {"title": "a"}, {"title": "b"})
    script = "import sys, shardgraph.scripts.main as m; sys.modules['torch'] = None; sys.exit(m.main(sys.argv[1:]))"
    for arguments in (
        ["embed", "any/model", path, "--column=title", "--output=out.npy"],
        ["train", f"--data.path={path}", "--data.text=[title]"],
    ):
        process = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=tmp_path
        )
        assert process.returncode == 2 and "need the extra `encoders`" in process.stderr, process.stderr
