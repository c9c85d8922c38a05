"""Writes format_N/, a tiny run of the current format with its results. The arguments are a data file and overrides."""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from shardgraph.train import fit, read_config
from shardgraph.train.persistence.run_directory import FORMAT_VERSION

BASE_OVERRIDES = [
    *("--model.layers=1", "--model.node_width=8", "--model.pair_width=2"),
    *("--model.heads=2", "--train.batch_size=4", "--mesh.data=1", "--mesh.pair=1", "--log.every=1"),
]


def compute_results(overrides):
    """Trains run/ for 2 steps in the working directory, and resumes a copy of it to step 4."""
    model = fit(read_config(None, [*overrides, "--run.dir=run", "--train.steps=2"]))
    with TemporaryDirectory() as directory:
        copy = shutil.copytree("run", Path(directory, "run"))
        fit(read_config(None, [*overrides, f"--run.dir={copy}", "--train.steps=4"]))
        rows = [json.loads(line) for line in (copy / "metrics.jsonl").read_text().splitlines()]
    return {
        "settings": overrides,
        "predictions": model.predict(model.config.data.path)[:, 0].tolist(),
        "test_mae": model.evaluate()["metrics"]["mae"],
        "losses_to_step_4": [row["loss"] for row in rows if "loss" in row],
    }


def main():
    parent = Path(__file__).resolve().parent
    directory = parent / f"format_{FORMAT_VERSION}"
    directory.mkdir()
    data_path = Path(shutil.copy(sys.argv[1], directory))
    os.chdir(directory)
    results = compute_results([f"--data.path={data_path.name}", *BASE_OVERRIDES, *sys.argv[2:]])
    Path("expected.json").write_text(json.dumps(results, indent=1) + "\n")
    # Nothing that is committed may name this machine or its paths.
    config_path = Path("run/config.yaml")
    config_path.write_text(config_path.read_text().replace(f"{directory}/", ""))
    for name in (".lock", "hardware.json", "commit_success.txt"):
        for path in Path("run").rglob(name):
            path.unlink()


if __name__ == "__main__":
    main()
