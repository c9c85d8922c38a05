"""Reproduces the results page. Runs resume, so a printed time is valid only for a run that was not resumed."""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from public_datasets import write_csl, write_exp, write_molecules, write_substructures
from sklearn.metrics import roc_auc_score, root_mean_squared_error

WORKER_SCRIPT = Path(__file__).resolve().with_name("results_worker.py")
ACTIVITY_SCORES = "RMSE {:.3f}, fingerprints alone {:.3f}, coverage of 90% intervals {:.1%}"

type Result = dict[str, Any]
type TableRows = Iterator[tuple[str, ...]]


def train_run(
    run_name: str, preset: str | None, *overrides: str, ablate: bool = False, split: str | None = None
) -> Result:
    """Trains in a new process with empty caches, so that the time includes start-up, reading and compilation."""
    command = [sys.executable, "-P", WORKER_SCRIPT, f"--split={split or options.split}"]
    if preset:
        command.append(f"--preset={preset}")
    if ablate:
        command.append("--model.pair_update=none")
        run_name += "-ablated"
    command += [f"--run.dir={options.runs / run_name}", *overrides, *common_overrides]
    with TemporaryDirectory() as cache_directory:
        start_time = time.perf_counter()
        environment = {"SHARDGRAPH_CACHE": cache_directory} | os.environ
        process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout) | {"seconds": time.perf_counter() - start_time}


def train_chemprop(path: Path, metric: str, seed: int) -> Result:
    """Trains Chemprop on the table `path`, unless its predictions exist, and computes `metric` on the test split."""
    start_time = time.perf_counter()
    output_directory = options.runs / f"chemprop-{path.stem}-{seed}"
    predictions_path = output_directory / "model_0/test_predictions.csv"
    if not predictions_path.exists():
        task = "classification" if metric == "roc_auc" else "regression"
        command = [options.chemprop, "train", "-i", path, "-o", output_directory, "-t", task, "-s", "smiles"]
        command += ["--target-columns", "y", "--splits-column", "split", "--pytorch-seed", str(seed)]
        subprocess.run(command, capture_output=True, check=True)
    with path.open() as table, predictions_path.open() as predictions_table:
        labels = [float(row["y"]) for row in csv.DictReader(table) if row["split"] == "test"]
        predictions = [float(row["y"]) for row in csv.DictReader(predictions_table)]
    compute_score = roc_auc_score if metric == "roc_auc" else root_mean_squared_error
    return {"metrics": {metric: compute_score(labels, predictions)}, "seconds": time.perf_counter() - start_time}


def format_metric(results: list[Result], metric: str) -> str:
    """Returns the mean of `metric` over `results`, with its standard deviation if there are several."""
    values = [result["metrics"][metric] for result in results]
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def format_longest_time(results: list[Result]) -> str:
    minutes, seconds = divmod(round(max(result["seconds"] for result in results)), 60)
    return f"{minutes} min {seconds} s"


def format_case_name(name: str, ablate: bool) -> str:
    return f"{name}, without the 2-FWL update" if ablate else name


def run_zinc(preset: str, seeds: list[int]) -> TableRows:
    data_override = f"--data.path={options.data / 'zinc12k'}"
    results = [train_run(f"{preset}-{seed}", preset, data_override, f"--run.seed={seed}") for seed in seeds]
    name = f"`{preset}`, {results[0]['parameter_count']:,} parameters"
    yield name, f"MAE {format_metric(results, 'mae')}", format_longest_time(results)


def run_molecules(name: str, metric: str) -> TableRows:
    path = write_molecules(options.data, name, options.runs)
    trainers = {
        "Shardgraph": lambda seed: train_run(f"{name}-{seed}", None, f"--data.path={path}", f"--run.seed={seed}")
    }
    if options.chemprop:
        trainers["Chemprop"] = partial(train_chemprop, path, metric)
    for library, train_seed in trainers.items():
        results = list(map(train_seed, options.seeds))
        yield f"{name}, {library}", f"{metric} {format_metric(results, metric)}", format_longest_time(results)
        if calibrations := [result["calibration"] for result in results if "calibration" in result]:
            baseline = results[0].get("fingerprint_baseline", {}).get(metric, np.nan)
            coverage = format_metric(calibrations, "coverage")
            yield name, f"fingerprints alone {baseline:.3f}, coverage of 90% intervals {coverage}", ""


def run_random_splits(name: str) -> TableRows:
    """Yields the coverage of the default config's intervals on one random split of `name` for each seed."""
    overrides = f"--data.path={write_molecules(options.data, name, options.runs)}", "--data.split=random"
    results = [
        train_run(f"{name}-random-{seed}", None, *overrides, f"--data.split_seed={seed}") for seed in options.seeds
    ]
    coverage = format_metric([result["calibration"] for result in results], "coverage")
    yield f"{name}, random splits", f"coverage of 90% intervals {coverage}", format_longest_time(results)


def run_activities() -> TableRows:
    """Yields the default config's errors and coverage on each MoleculeACE assay, and their means."""
    scores = []
    for path in sorted((options.data / "moleculeace").glob("CHEMBL*")):
        name = path.name.partition(".")[0]
        result = train_run(name, None, f"--data.path={path}", "--data.targets=[y]", f"--run.seed={options.seeds[0]}")
        coverage = result["calibration"]["metrics"]["coverage"]
        scores.append((result["metrics"]["rmse"], result["fingerprint_baseline"]["rmse"], coverage))
        yield name, ACTIVITY_SCORES.format(*scores[-1]), format_longest_time([result])
    yield "MoleculeACE, mean", ACTIVITY_SCORES.format(*np.mean(scores, axis=0)), ""


def run_peptides() -> TableRows:
    result = train_run("peptides-func", "peptides-func", f"--data.path={options.data / 'peptides'}")
    name = f"`peptides-func`, {result['parameter_count']:,} parameters"
    yield name, f"average precision {format_metric([result], 'average_precision')}", format_longest_time([result])


def run_counting(preset: str, ablate: bool = False) -> TableRows:
    overrides = [f"--data.path={write_substructures(options.data, options.runs)}"] if preset == "substructures" else []
    result = train_run(preset, preset, *overrides, ablate=ablate, split="val" if ablate else None)
    errors = np.array([metrics["mae"] for metrics in result["per_target"].values()]) / result["label_deviations"]
    scores = ", ".join(f"{target} {error:.4f}" for target, error in zip(result["per_target"], errors, strict=True))
    yield (
        format_case_name(f"`{preset}`", ablate),
        f"MAE in standard deviations: {scores}",
        format_longest_time([result]),
    )


def run_classification(preset: str, write_dataset: Callable[[Path, Path], Path]) -> TableRows:
    result = train_run(preset, preset, f"--data.path={write_dataset(options.data, options.runs)}")
    score = f"accuracy {result['metrics']['accuracy']:.1%} of {result['count']}"
    yield f"`{preset}`", score, format_longest_time([result])


def run_zinc_ablation() -> TableRows:
    overrides = f"--data.path={options.data / 'zinc12k'}", "--train.epochs=8"
    for ablate in (False, True):
        result = train_run("zinc-8", "zinc-cpu", *overrides, ablate=ablate, split="val")
        yield format_case_name("ZINC, 8 epochs", ablate), f"validation MAE {result['metrics']['mae']:.3f}", ""


def run_brec() -> TableRows:
    from brec import evaluate_brec  # Only this case needs JAX in this process.

    yield from evaluate_brec(options.data / "brec/brec_pairs.tsv")


CASES = {
    "zinc-quick": lambda: run_zinc("zinc-quick", options.seeds),
    "zinc-cpu": lambda: run_zinc("zinc-cpu", options.seeds[:1]),
    "esol": partial(run_molecules, "esol", "rmse"),
    "freesolv": partial(run_molecules, "freesolv", "rmse"),
    "bace": partial(run_molecules, "bace", "roc_auc"),
    "esol-random": partial(run_random_splits, "esol"),
    "freesolv-random": partial(run_random_splits, "freesolv"),
    "moleculeace": run_activities,
    "peptides-func": run_peptides,
    "brec": run_brec,
    "csl": partial(run_classification, "csl", write_csl),
    "exp": partial(run_classification, "exp", write_exp),
    "substructures": partial(run_counting, "substructures"),
    "cycles": partial(run_counting, "cycles"),
    "substructures-ablated": partial(run_counting, "substructures", ablate=True),
    "cycles-ablated": partial(run_counting, "cycles", ablate=True),
    "zinc-ablated": run_zinc_ablation,
}

parser = argparse.ArgumentParser(description=__doc__, epilog="--section.key=value overrides apply to every run.")
parser.add_argument("data", type=Path, help="the directory of public datasets")
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
parser.add_argument("--runs", type=Path, default=Path("runs/results"), help="the parent of the run directories")
parser.add_argument("--seeds", type=json.loads, default=[0, 1, 2], help="a list, such as [0]")
parser.add_argument("--split", default="test", help="the split to evaluate; use val while tuning hyperparameters")
parser.add_argument("--chemprop", metavar="COMMAND", help="Chemprop 2's command, to compare with the default config")
options, common_overrides = parser.parse_known_intermixed_args()
options.runs.mkdir(parents=True, exist_ok=True)
for case in options.cases or CASES:
    for row in CASES[case]():
        print(f"| {' | '.join(row)} |", flush=True)
