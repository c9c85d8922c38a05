"""Runs the code blocks of docs/extending.md in order, as a user would."""

import csv
import re
from pathlib import Path

import pytest
import yaml
from commands import run_cli, run_doc_section

GUIDE = Path(__file__).parents[2] / "docs/extending.md"


@pytest.mark.slow
def test_guide_runs_as_written(tmp_path, read_metric):
    for block in re.finditer(r"^```\w+\n(?:# (\S+)\n)?(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL):
        if file_name := block[1]:
            (tmp_path / file_name).parent.mkdir(exist_ok=True)
            (tmp_path / file_name).write_text(block[2])
        else:
            run_doc_section(block[0], tmp_path)

    stored = yaml.safe_load((tmp_path / "runs/mine/config.yaml").read_text())
    assert stored["model"]["block"] == {"class_path": "mine.block.VirtualNodeBlock", "init_args": {"expansion": 3}}
    assert [step for step, _ in read_metric(tmp_path / "runs/mine", "val/max_error")][-1] == 6
    assert read_metric(tmp_path / "runs/launched", "val/max_error")
    assert read_metric(tmp_path / "runs/damped", "val/mse")
    with (tmp_path / "predictions.csv").open() as file:
        assert len({float(row["pred_y"]) for row in csv.DictReader(file)}) == 10
    assert "--trust=mine" in run_cli("evaluate", "runs/mine", cwd=tmp_path, expected_status=2).stderr
    result = run_cli("evaluate", "runs/damped", "--trust=__main__", cwd=tmp_path, expected_status=2)
    assert "Define the class before loading" in result.stderr
