"""Runs the examples of docs/encoders.md."""

import csv
import json

import pytest
from commands import read_doc_sections, run_cli, run_doc_section

pytestmark = pytest.mark.encoders

SECTIONS = read_doc_sections("encoders.md")


def test_python_example_runs(tmp_path):
    run_doc_section(SECTIONS["From Python"], tmp_path)


@pytest.mark.optimized
@pytest.mark.parametrize(("modality", "output_name"), [("text", "modules.csv"), ("audio", "answers.csv")])
def test_encoded_column_improves_accuracy(modality, output_name, tmp_path):
    run_doc_section(SECTIONS[f"Try it: {modality}"], tmp_path)
    baseline_accuracy, accuracy = (
        json.loads(run_cli("evaluate", f"runs/{name}", "--json", cwd=tmp_path).stdout)["metrics"]["accuracy"]
        for name in ("without", "with")
    )
    assert accuracy > max(0.75, baseline_accuracy + 0.1)
    with (tmp_path / output_name).open(newline="") as file:
        assert {row["error"] for row in csv.DictReader(file)} == {""}
