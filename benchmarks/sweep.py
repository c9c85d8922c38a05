"""Times a sweep of twelve trials over the learning rate and dropout against twelve `train` commands.

Every command starts with empty caches. The scores of the two must agree.

    python benchmarks/sweep.py [--section.key=value ...]
"""

import csv
import json
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import COMMAND, run_process

LEARNING_RATES = (0.001, 0.002, 0.005, 0.01)
DROPOUT_RATES = (0.0, 0.1, 0.2)


def time_command(command: str, run_dir: Path, *overrides: str) -> float:
    """Returns the seconds that `command` takes on the preset `quickstart` from empty caches."""
    with TemporaryDirectory() as cache_directory:
        arguments = (*COMMAND, command, "quickstart", f"--run.dir={run_dir}", *overrides, *sys.argv[1:])
        return run_process(*arguments, SHARDGRAPH_CACHE=cache_directory).seconds


def read_best_score(run_dir: Path) -> float:
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [value for row in rows for key, value in row.items() if key.startswith("best/")][-1]


def main() -> None:
    parameters = {"optim.lr": {"values": LEARNING_RATES}, "model.dropout": {"values": DROPOUT_RATES}}
    with TemporaryDirectory() as name:
        directory = Path(name)
        sweep_seconds = time_command("sweep", directory / "sweep", f"--sweep.parameters={json.dumps(parameters)}")
        trials = list(csv.DictReader((directory / "sweep/trials.csv").read_text().splitlines()))
        separate_seconds, score_difference = 0.0, 0.0
        for trial, (lr, dropout) in zip(trials, product(LEARNING_RATES, DROPOUT_RATES), strict=True):
            run_dir = directory / trial["trial"]
            separate_seconds += time_command("train", run_dir, f"--optim.lr={lr}", f"--model.dropout={dropout}")
            score_difference = max(score_difference, abs(read_best_score(run_dir) - float(trial["score"])))
    print("| trials | sweep, s | its first trial, s | separate commands, s | ratio | largest score difference |")
    print("| --- | --- | --- | --- | --- | --- |")
    print(
        f"| {len(trials)} | {sweep_seconds:.0f} | {trials[0]['seconds']} | {separate_seconds:.0f} | "
        f"{sweep_seconds / separate_seconds:.2f} | {score_difference:.1e} |"
    )


if __name__ == "__main__":
    main()
