"""Runs the walk-throughs of the docs and the example sweep as a user would."""

import json
from pathlib import Path

import pytest
import yaml
from commands import read_doc_sections, run_cli, run_doc_section

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SECTIONS = read_doc_sections("walkthroughs.md")


@pytest.mark.parametrize("title", SECTIONS)
@pytest.mark.optimized
def test_walkthrough_runs_as_written(title, tmp_path):
    run_doc_section(SECTIONS[title], tmp_path)


@pytest.mark.parametrize(("seeds", "run_names"), [("None", ["."]), ("2", ["seed-0", "seed-1"])])
def test_sweep_trial_uses_subdirectory_and_logs_objective_to_one_wandb_run(config_file, tmp_path, seeds, run_names):
    sweep = yaml.safe_load((ROOT / "examples/sweep.yaml").read_text())
    overrides = [
        f"--{key}={distribution['values'][0] if 'values' in distribution else distribution['min']}"
        for key, distribution in sweep["parameters"].items()
    ]
    arguments = [config_file if argument == "quickstart" else argument for argument in sweep["command"][1:-1]]
    agent_environment = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_MODE": "offline"}
    run_cli(*arguments, *overrides, f"--run.seeds={seeds}", cwd=tmp_path, **agent_environment)

    trial_directory = tmp_path / "runs/sweep/trial1"
    objective = sweep["metric"]["name"]
    for run_name in run_names:
        assert objective in json.loads((trial_directory / run_name / "metrics.jsonl").read_text().splitlines()[-1])
    (wandb_log,) = trial_directory.rglob("offline-run-*/*.wandb")
    assert wandb_log.name == "run-trial1.wandb"
    assert objective.encode() in wandb_log.read_bytes()
