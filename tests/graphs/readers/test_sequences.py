"""Sequences in tables, FASTA, JSON Lines and Python objects, and their lists of pairs."""

import csv
import gzip
import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgraph.common.errors import InputError
from shardgraph.graphs import load_dataset, read_inputs
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.labels.pair_notation import format_dot_bracket, parse_pairs

SEQUENCES = ["GGGAAACCC", "GCAUGCAAGC", "ACGN"]
PAIR_LISTS = [[[1, 9], [2, 8]], [[1, 6], [2, 5], [4, 10]], []]
STRUCTURES = ["((.....))", "((.[))...]", "...."]
PARTNERS = [8, 7, 2, 3, 4, 5, 6, 1, 0, 5, 4, 2, 9, 1, 0, 6, 7, 8, 3, 0, 1, 2, 3]
SPLITS = ["train", "train", "test"]


def write_table(path, sequences=SEQUENCES, cells=PAIR_LISTS, names=("id", "sequence", "base_pairs", "split")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([names, *zip("abc", sequences, cells, SPLITS, strict=True)])
    return path


def assert_has_expected_content(dataset):
    graphs = dataset.all_graphs
    assert (dataset.schema.task, dataset.schema.alphabet, dataset.schema.order) == ("pairs", "nucleotide", True)
    assert graphs.labels.tolist() == [[partner] for partner in PARTNERS]
    arrays = graphs.packed.take(graphs.ids)
    assert "".join("?ACGUN"[index] for index in arrays["node_categories"][:, 0]) == "".join(SEQUENCES)
    assert arrays["node_order"][:, 0].tolist() == [index for sequence in SEQUENCES for index in range(len(sequence))]
    assert (abs(arrays["senders"] - arrays["receivers"]) == 1).all()
    assert graphs.n_edge.tolist() == [2 * len(sequence) - 2 for sequence in SEQUENCES]
    assert {name: len(split) for name, split in dataset.splits.items()} == {"train": 2, "test": 1}


@pytest.mark.parametrize(
    "cells",
    [
        PAIR_LISTS,
        STRUCTURES,
        ["[(9, 1), (1, 9), (2, 8)]", "[[ 1  6]\n [ 2  5]\n [ 4 10]]", "[ ]"],
        ["1-9, 2-8", "1:6;2:5;4:10", "()"],
        ["<<_____>>", "((,A))---a", "::::"],
    ],
)
def test_notations_of_pairs_give_the_same_labels(tmp_path, cells):
    assert_has_expected_content(load_dataset(DataConfig(path=write_table(tmp_path / "rna.csv", cells=cells))))


def test_case_thymine_spaces_and_ambiguity_codes_are_normalized(tmp_path):
    names = ("id", "RNA", "base_pairs", "split")
    path = write_table(tmp_path / "rna.csv", ["ggg aaa ccc", "GCatGCAAGC", "ACGr"], names=names)
    assert_has_expected_content(load_dataset(DataConfig(path=path, sequence_column="RNA")))


def test_zero_based_pairs_need_first_position(tmp_path):
    path = write_table(tmp_path / "rna.csv", cells=[(np.array(pairs, int) - 1).tolist() for pairs in PAIR_LISTS])
    with pytest.raises(InputError, match=r"line 2 of rna.csv \('a'\).*\[0, 8\].*data.first_position=0"):
        load_dataset(DataConfig(path=path))
    assert_has_expected_content(load_dataset(DataConfig(path=path, first_position=0)))


@pytest.mark.parametrize(
    "text",
    [
        ">a split=train\nGGGAAACCC\n((.....))\n>b x split=train\nGCAUGCAAGC\n((.[))...]\n>c split=test\nACGN\n....",
        "\ufeff; comment\r\n> a split=train\r\nGGGA\r\nAACCC\r\n\r\n<<.....\r\n>>\r\n>b|split=train\r\nGCAUGCAAGC\r\n"
        "((.[))...] ( -1.20)\r\n#Name: c split=test\r\n#Length: 4\r\nacgn\r\n.... (  0.00)\r\n",
    ],
)
def test_dot_bracket_fasta_matches_the_table(tmp_path, text):
    path = tmp_path / "rna.fa.gz"
    path.write_bytes(gzip.compress(text.encode()))
    assert_has_expected_content(load_dataset(DataConfig(path=path)))
    assert_has_expected_content(load_dataset(DataConfig(path=path, targets=["base_pairs"], sequence_column="rna")))


def test_json_lines_and_python_objects_match_the_table(tmp_path):
    rows = [
        {"sequence": sequence, "base_pairs": pairs, "split": split}
        for sequence, pairs, split in zip(SEQUENCES, PAIR_LISTS, SPLITS, strict=True)
    ]
    path = tmp_path / "rna.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert_has_expected_content(load_dataset(DataConfig(path=path, sequence_column="sequence")))
    config = DataConfig(sequence_column="sequence")
    assert_has_expected_content(load_dataset(config, rows))
    items = [(SEQUENCES[0], np.array(PAIR_LISTS[0])), (SEQUENCES[1], STRUCTURES[1]), (SEQUENCES[2], [])]
    assert_has_expected_content(load_dataset(config, {"train": items[:2], "test": items[2:]}))


def test_empty_cell_is_a_missing_label(tmp_path):
    dataset = load_dataset(DataConfig(path=write_table(tmp_path / "rna.csv", cells=[PAIR_LISTS[0], "", []])))
    assert np.isnan(dataset.all_graphs.labels[:, 0]).tolist() == [False] * 9 + [True] * 10 + [False] * 4
    assert dataset.summary["labels"] == {"base_pairs": {"count": 2, "missing": 1, "pairs": 2}}


@pytest.mark.parametrize(
    ("sequence", "cell", "message"),
    [
        ("GCAUXCAAGC", "[]", "invalid letter 'X' at position 5"),
        ("GCAU-CAAGC", "[]", "gaps of an alignment"),
        ("GCAUßCAAGC", "[]", "invalid letter 'ß'"),
        ("", "[]", "the sequence is empty"),
        ("GCAUGCAAGC", "[[1, 11]]", r"\[1, 11\], which is out of range.* 1 to 10"),
        ("GCAUGCAAGC", "[[3, 3]]", "its own partner"),
        ("GCAUGCAAGC", "[[1, 5, 9]]", "needs pairs of integers"),
        ("GCAUGCAAGC", "[[1, 5], [2,", "needs pairs of integers"),
        ("GCAUGCAAGC", "[[1.5, 5]]", "needs pairs of integers"),
        ("GCAUGCAAGC", "((.......)", r"unbalanced brackets: '\(' at character 1"),
        ("GCAUGCAAGC", "(....)...]", "unbalanced brackets: ']' at character 10"),
        ("GCAUGCAAGC", "(....)", "has 6 characters"),
    ],
)
def test_invalid_record_is_named(tmp_path, sequence, cell, message):
    path = write_table(tmp_path / "rna.csv", [SEQUENCES[0], sequence, SEQUENCES[2]], [PAIR_LISTS[0], cell, []])
    with pytest.raises(InputError, match=rf"line 3 of rna.csv \('b'\): .*{message}"):
        load_dataset(DataConfig(path=path))


def test_prediction_inputs_report_each_invalid_fasta_record(tmp_path):
    schema = load_dataset(DataConfig(path=write_table(tmp_path / "rna.csv"))).schema
    path = tmp_path / "new.fasta"
    path.write_text("ACGU\n>valid\nAC\nGT\n>protein\nMKLV\n>empty\n>truncated\nACGU\n((.\n>single\nA\n")
    inputs = read_inputs(path, schema)
    assert inputs.graphs.n_node.tolist() == [4, 1]
    expected = ["no header", None, "invalid letter 'L'", "is empty", "has 3 characters", None]
    assert all(error is text or text in error for error, text in zip(inputs.errors, expected, strict=True))


def test_proteins_have_graph_and_node_labels(tmp_path):
    path = tmp_path / "proteins.faa"
    path.write_text(">p1 y=0.5\nMKTLW*\n>p2 y=1.5\nMEEXB\n>p3 y=2.5\nmkvlq\n")
    dataset = load_dataset(DataConfig(path=path))
    assert (dataset.schema.alphabet, dataset.schema.task, dataset.schema.level) == ("protein", "regression", "graph")
    assert dataset.all_graphs.n_node.tolist() == [5, 5, 5]
    angles = [[[10, -20]] * len(sequence) for sequence in SEQUENCES]
    config = DataConfig(path=write_table(tmp_path / "angles.csv", cells=angles), task="regression")
    assert load_dataset(config).schema.level == "node"


def test_node_may_have_several_partners(tmp_path):
    path = write_table(tmp_path / "contacts.csv", cells=[[[1, 9], [1, 5]], [], []])
    assert load_dataset(DataConfig(path=path)).all_graphs.labels[:2].tolist() == [[4, 8], [1, -1]]


@given(st.permutations(range(24)), st.integers(0, 12))
def test_dot_bracket_round_trip_uses_extra_brackets_only_for_crossing_pairs(positions, pair_count):
    pairs = sorted(sorted(positions[2 * index : 2 * index + 2]) for index in range(pair_count))
    text = format_dot_bracket(pairs, 24)
    assert sorted(parse_pairs(text, 24, first_position=1).tolist()) == pairs
    has_crossing = any(i < k < j < m for (i, j), (k, m) in combinations(pairs, 2))
    assert (not set(text) <= set(".()")) == has_crossing
