"""Runs the walk-throughs of docs/structures.md, and checks what they predict."""

import csv

import ase.io
import numpy as np
import pytest
from commands import read_doc_sections, run_doc_section

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

SECTIONS = read_doc_sections("structures.md")


def test_crystal_walkthrough_learns_an_energy_that_supercells_share(tmp_path):
    run_doc_section(SECTIONS["Walk-through: a crystal property"], tmp_path)
    frames = ase.io.read(tmp_path / "predictions.xyz", ":")
    expected, actual = (
        np.array([frame.info[key] for frame in frames]) for key in ("reference", "pred_energy_per_atom")
    )
    assert [len(frame) for frame in frames[:2]] == [1, 27]
    np.testing.assert_allclose(actual[::2], actual[1::2], atol=1e-5)
    assert np.abs(actual - expected).mean() < 0.5 * np.abs(expected - expected.mean()).mean()


def test_protein_walkthrough_predicts_the_contacts_of_a_sequence(tmp_path):
    run_doc_section(SECTIONS["Walk-through: a protein contact map"], tmp_path)
    with (tmp_path / "contacts.csv").open() as file:
        rows = list(csv.DictReader(file))
    pairs = {(int(row["source"]), int(row["target"])) for row in rows}
    assert (6, 9) in pairs
    assert (26, 29) not in pairs
