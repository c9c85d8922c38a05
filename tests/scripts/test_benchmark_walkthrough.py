import csv

import pytest
from commands import read_doc_sections, run_doc_section


@pytest.mark.slow
def test_walkthrough_predicts_only_the_unlabeled_split(tmp_path):
    run_doc_section(read_doc_sections("splits.md")["Walk-through: a published benchmark"], tmp_path)
    with (tmp_path / "submission.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["split"] for row in rows] == ["test-dev"] * 4
    assert all(0 < float(row["pred_labels_0"]) < 1 for row in rows)
