"""Training, prediction, evaluation and reports on sequences."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from commands import read_doc_sections, run_doc_section

from shardgraph.common.errors import InputError
from shardgraph.graphs.labels.pair_notation import parse_pairs
from shardgraph.train import fit, load, read_config, write_report

pytestmark = pytest.mark.slow

TINY_MODEL = [
    "--model.layers=1",
    "--model.node_width=16",
    "--model.pair_width=4",
    "--model.heads=2",
    "--model.convolutions=1",
]
RUNTIME = ["--mesh.data=1", "--model.chains=xla"]


def make_hairpin(rng):
    """Returns a sequence in which a helix of G and C is surrounded by A, and its 1-based pairs."""
    stem, tail = "".join(rng.choice(list("GC"), 4)), "A" * rng.integers(5)
    sequence = f"{tail}{stem}AAAA{stem[::-1].translate(str.maketrans('GC', 'CG'))}"
    return sequence, [[len(tail) + 1 + index, len(sequence) - index] for index in range(4)]


def read_rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def hairpins(tmp_path_factory):
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("rna") / "hairpins.csv"
    rows = [(f"h{index}", *make_hairpin(rng), split) for index, split in enumerate(["train"] * 40 + ["val", "new"] * 4)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "sequence", "base_pairs", "split", "gc"])
        writer.writerows([*row, 8 / len(row[1])] for row in rows)
    return path


def fit_preset(path, run_dir, *overrides):
    options = [f"--data.path={path}", f"--run.dir={run_dir}", "--train.batch_size=8", "--train.validate_every=1000"]
    return fit(read_config("rna", [*options, *TINY_MODEL, *RUNTIME, *overrides]))


@pytest.fixture(scope="module")
def model(hairpins):
    return fit_preset(hairpins, hairpins.parent / "run", "--train.steps=150", "--optim.lr=0.02", "--mesh.pair=1")


def test_preset_learns_and_scores_a_named_split(model):
    result = model.evaluate("new", bootstrap=20)
    assert (result["count"], result["baseline"]["f1"]) == (4, 0)
    assert result["metrics"]["f1"] > 0.9
    assert result["intervals"]["f1"][0] <= result["metrics"]["f1"] <= result["intervals"]["f1"][1]


def test_outputs_number_the_pairs_like_the_input(model, tmp_path):
    sequence, pairs = make_hairpin(np.random.default_rng(1))
    source = tmp_path / "new.fasta"
    source.write_text(f">first one\n{sequence.lower()}\n>invalid\nACGX\n>short\nA\n")
    errors = model.predict_file(source, tmp_path / "pairs.csv", one_partner=True)
    assert [error is None for error in errors] == [True, False, True]
    rows = read_rows(tmp_path / "pairs.csv")
    assert [[int(row["source"]), int(row["target"])] for row in rows[:-2]] == pairs
    assert [(row["id"], row["source"], bool(row["error"])) for row in rows[-2:]] == [
        ("invalid", "", True),
        ("short", "", False),
    ]
    assert "sequence" not in rows[0]

    model.predict_file(source, tmp_path / "structures.csv", dot_bracket=True)
    first, _, short = read_rows(tmp_path / "structures.csv")
    assert json.loads(first["pred_base_pairs"]) == pairs
    assert sorted((parse_pairs(first["pred_dot_bracket"], len(sequence), 1) + 1).tolist()) == pairs
    assert (short["pred_base_pairs"], short["pred_dot_bracket"]) == ("[]", ".")

    model.predict_file(source, tmp_path / "structures.dbn")
    lines = (tmp_path / "structures.dbn").read_text().splitlines()
    assert lines[:3] == [">first one", sequence.lower(), first["pred_dot_bracket"]]
    assert lines[3].startswith(">invalid error: the sequence has the invalid letter 'X'")


@pytest.mark.parametrize("threshold", [0, 1e-4, 0.2])
def test_likely_pairs_are_those_of_the_complete_map(model, threshold):
    sequence = "AGGCCAAAAGGCCGCA"
    full_map = model.predict(sequence).reshape(len(sequence), -1)
    rows, probabilities = model.predict_pairs(["A", sequence], threshold=threshold)
    expected = np.argwhere(np.triu(full_map >= threshold, 1))
    assert rows == [(1, i + 1, j + 1) for i, j in expected]
    np.testing.assert_allclose(probabilities[:, 0], full_map[*expected.T], atol=1e-5)


def test_long_sequence_has_the_same_map_on_four_devices(model):
    sequence = "".join(np.random.default_rng(0).choice(list("ACGU"), 202))
    single, sharded = (load(model.run_dir, overrides=[*RUNTIME, f"--mesh.pair={size}"]) for size in (1, 4))
    np.testing.assert_allclose(sharded.predict(sequence), single.predict(sequence), rtol=1e-3, atol=1e-6)


def test_report_draws_maps(model, tmp_path):
    page = Path(write_report(model.run_dir, tmp_path / "report.html", split="new", overrides=RUNTIME)).read_text()
    assert "base_pairs: predicted and true map of line " in page
    assert "F1 by length" in page


def test_sharded_ensemble_learns_pairs_beside_a_graph_target(hairpins, tmp_path):
    targets = ["--data.targets=[gc,base_pairs]", "--data.task=None"]
    ensemble = fit_preset(hairpins, tmp_path / "run", *targets, "--train.steps=2", "--run.seeds=2", "--mesh.pair=2")
    assert ensemble.evaluate("val")["ensemble"]["per_target"]["base_pairs"]["f1"] is not None
    ensemble.predict_file(hairpins, tmp_path / "out.csv", threshold=0.05)
    assert len(read_rows(tmp_path / "out.csv")) == 48
    assert {"record", "source", "pred_base_pairs", "std_base_pairs"} <= read_rows(tmp_path / "out.likely_pair.csv")[
        0
    ].keys()
    with pytest.raises(InputError, match="other targets"):
        ensemble.predict_file(hairpins, tmp_path / "out.dbn")


@pytest.mark.optimized
def test_walkthrough_runs_as_written(tmp_path):
    run_doc_section(read_doc_sections("sequences.md")["Walk-through"], tmp_path)
    assert len((tmp_path / "structures.dbn").read_text().splitlines()) == 6
