"""Measures the effect of masked pre-training: one model on a small labeled set, from random and pretrained parameters.

Both get the same split, optimizer, learning rate and number of epochs, and neither gets RDKit descriptors.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from shardgraph.train import fit

MODEL = {"layers": 3, "node_width": 48, "pair_width": 8}


def pretrain(options: argparse.Namespace, run_directory: Path) -> None:
    start_time = time.perf_counter()
    config = {
        "data": {"path": options.unlabeled, "task": "masked", "split_fractions": [0.98, 0.02, 0]},
        "model": MODEL,
        "train": {"steps": options.pretraining_steps, "validate_every": options.pretraining_steps},
        "run": {"dir": run_directory},
    }
    scores = fit(config).evaluate("val")["per_target"]
    accuracies = ", ".join(f"{target} {metrics['accuracy']:.3f}" for target, metrics in scores.items())
    seconds = time.perf_counter() - start_time
    print(f"Pre-training: {options.pretraining_steps:,} steps in {seconds:.0f} s. Validation accuracy: {accuracies}.\n")


def train_and_evaluate(
    options: argparse.Namespace, run_directory: Path, seed: int, source_run: Path | None
) -> tuple[str, float]:
    """Returns the name and the test value of the metric of one labeled run, which starts from `source_run`, if any."""
    config: dict[str, Any] = {
        "data": {"path": options.labeled, "targets": [options.target], "split": "scaffold", "descriptors": False},
        "model": MODEL,
        "train": {"epochs": options.epochs},
        "optim": {"lr": options.lr, "average": 0},
        "finetune": {"run": source_run},
        "run": {"dir": run_directory, "seed": seed},
    }
    model = fit(config)
    return model.task.metric_name, model.evaluate("test")["metrics"][model.task.metric_name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unlabeled", help="molecules to pre-train on, such as MoleculeNet's HIV.csv.gz")
    parser.add_argument("labeled", help="a small labeled set, such as MoleculeNet's delaney-processed.csv")
    parser.add_argument("--target", default="measured log solubility in mols per litre")
    parser.add_argument("--pretraining-steps", type=int, default=1250, help="1,250 steps are about one epoch of HIV")
    parser.add_argument("--epochs", type=int, default=20, help="of each labeled run")
    parser.add_argument("--lr", type=float, default=0.005, help="of each labeled run")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source_run = Path(directory, "masked")
        pretrain(options, source_run)
        print("| initial parameters | test score, mean ± standard deviation | by seed |\n| --- | --- | --- |")
        for name, source in {"random": None, "pretrained": source_run}.items():
            results = [
                train_and_evaluate(options, Path(directory, f"{name}-{seed}"), seed, source)
                for seed in range(options.seeds)
            ]
            scores = [score for _, score in results]
            deviation = f" ± {statistics.stdev(scores):.3f}" if len(scores) > 1 else ""
            seed_scores = ", ".join(f"{score:.3f}" for score in scores)
            print(f"| {name} | {results[0][0]} {statistics.mean(scores):.3f}{deviation} | {seed_scores} |", flush=True)


if __name__ == "__main__":
    main()
