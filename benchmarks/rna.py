"""Trains the preset `rna` on bpRNA's TR0, with VL0 for validation, and scores TS0 and the new families.

    python benchmarks/rna.py DATA_DIRECTORY RUN_DIRECTORY [--section.key=value ...]

The data directory has bpRNA.csv.gz and bpRNA_splits.csv.gz, from github.com/sinc-lab/rna-llm-folding.
"""

import argparse
import csv
import gzip
import json
import os
from pathlib import Path

from measuring import COMMAND, run_process

SPLIT_BY_PARTITION = {"TR0": "train", "VL0": "val", "TS0": "test", "new": "new"}
METRICS = ("f1", "precision", "recall", "pooled_f1")


def write_table(data_directory: Path, path: Path) -> None:
    """Joins the sequences and the partitions in `data_directory` by id, and writes the preset's table to `path`."""
    with gzip.open(data_directory / "bpRNA_splits.csv.gz", "rt") as lines:
        split_by_id = {row["id"]: SPLIT_BY_PARTITION[row["partition"]] for row in csv.DictReader(lines)}
    with gzip.open(data_directory / "bpRNA.csv.gz", "rt") as lines, path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "sequence", "base_pairs", "split"])
        writer.writeheader()
        writer.writerows(row | {"split": split_by_id[row["id"]]} for row in csv.DictReader(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("run_directory", type=Path, help="the table is written beside it")
    options, overrides = parser.parse_known_args()
    table_path = options.run_directory.absolute().with_name("bpRNA.csv")
    table_path.parent.mkdir(parents=True, exist_ok=True)
    write_table(options.data_directory, table_path)

    arguments = f"--data.path={table_path}", f"--run.dir={options.run_directory}", *overrides
    training = run_process(*COMMAND, "train", "rna", *arguments)
    times = os.times()
    cpu_seconds = times.children_user + times.children_system
    print(f"Training took {training.seconds / 60:.1f} min, and {cpu_seconds / 60:.1f} min of CPU time.\n")
    print(f"| partition | sequences | {' | '.join(METRICS)} | 95% interval of f1 |\n|{' --- |' * (len(METRICS) + 3)}")
    for partition in "TS0", "new":
        flags = f"--split={SPLIT_BY_PARTITION[partition]}", "--bootstrap=200", "--json"
        result = json.loads(run_process(*COMMAND, "evaluate", options.run_directory, *flags).output)
        scores = " | ".join(f"{result['metrics'][name]:.3f}" for name in METRICS)
        lower, upper = result["intervals"]["f1"]
        print(f"| {partition} | {result['count']:,} | {scores} | {lower:.3f} to {upper:.3f} |", flush=True)


if __name__ == "__main__":
    main()
