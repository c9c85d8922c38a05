"""Trains the default config and a GCN on single graphs, one after the other, and prints their scores and times."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from shardgraph.graphs import load_dataset
from shardgraph.train import read_config

DIRECTORY = Path(__file__).resolve().parent


class Case(NamedTuple):
    path: str
    metric: str
    repeat_key: str
    """The config key that differs between the repetitions."""
    gcn: dict[str, Any]
    overrides: tuple[str, ...] = ()


def make_gcn_options(layers, width, rate, residual, epochs, lr, weight_decay=0.0):
    return locals()


# Those for cora and chameleon have the hyperparameters of github.com/LUOyk1999/tunedGNN. Its GCN for minesweeper would
# take over an hour on 2 cores, so the one here is narrower and trains for fewer epochs. It has none for the other two.
CASES = {
    "cora": Case("cora", "accuracy", "run.seed", make_gcn_options(3, 512, 0.7, False, 200, 0.001, 5e-4)),
    "chameleon": Case(
        "heterophilous/chameleon_filtered.npz",
        "accuracy",
        "data.fold",
        make_gcn_options(5, 512, 0.6, False, 200, 0.005, 0.001),
    ),
    "minesweeper": Case(
        "heterophilous/minesweeper.npz", "roc_auc", "data.fold", make_gcn_options(12, 64, 0.2, True, 1000, 0.01)
    ),
    "tolokers": Case(
        "heterophilous/tolokers.npz", "roc_auc", "data.fold", make_gcn_options(4, 64, 0.2, True, 500, 0.01)
    ),
    "cora-links": Case(
        "cora", "roc_auc", "run.seed", make_gcn_options(1, 256, 0.5, False, 200, 0.005), ("--data.task=link",)
    ),
}


def run_timed(*command: object) -> tuple[Any, float]:
    """Returns the JSON that `command` prints, and its duration in seconds."""
    start_time = time.perf_counter()
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output), time.perf_counter() - start_time


def export_arrays(overrides: list[str], path: Path) -> None:
    """Writes the features, the training edges and the labeled items of each split, as Shardgraph reads them."""
    dataset = load_dataset(read_config(None, overrides).data, cuts_large_graphs=True)
    packed = dataset.splits["val"].packed.arrays
    one_hot = np.eye(dataset.schema.node_vocabulary_size)[packed["node_categories"]].sum(axis=1)
    arrays = {
        "features": np.hstack([one_hot, sparse.csr_array(packed["node_numbers"]).toarray()], dtype=np.float32),
        "edges": np.stack([packed["senders"], packed["receivers"]], dtype=np.int64),
    }
    for name, graphs in dataset.splits.items():
        rows = np.flatnonzero(~np.isnan(graphs.labels[:, 0]))
        arrays[f"{name}_items"] = graphs.pairs.node_indices.astype(np.int64) if graphs.pairs else rows
        arrays[f"{name}_labels"] = graphs.labels[rows, 0].astype(np.int64)
    np.savez(path, **arrays)


def format_results(results: list[tuple[float, float]]) -> str:
    """Returns two table cells: the mean and the individual scores of `results`, and their longest time."""
    scores = [100 * score for score, _ in results]
    individual_scores = f" ({', '.join(f'{score:.1f}' for score in scores)})" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{individual_scores} | {max(seconds for _, seconds in results):.0f} s"


def run_case(name: str, directory: Path) -> str:
    case = CASES[name]
    results, gcn_results = [], []
    for repetition in range(options.repeats):
        overrides = [f"--data.path={options.data / case.path}", f"--{case.repeat_key}={repetition}", *case.overrides]
        worker = sys.executable, "-P", DIRECTORY.parent / "results_worker.py", f"--split={options.split}"
        result, seconds = run_timed(*worker, f"--run.dir={directory / str(repetition)}", *overrides, *common_overrides)
        results.append((result["metrics"][case.metric], seconds))
        if options.torch and repetition < options.gcn_repeats:
            export_arrays(overrides, directory / "arrays.npz")
            gcn_options = case.gcn | {"seed": repetition, "is_link_task": bool(case.overrides)}
            result, seconds = run_timed(
                options.torch, DIRECTORY / "gcn.py", directory / "arrays.npz", json.dumps(gcn_options)
            )
            gcn_results.append((result[options.split], seconds))
    return " | ".join([f"{name}, {case.metric}", *map(format_results, filter(None, (results, gcn_results)))])


parser = argparse.ArgumentParser(description=__doc__, epilog="--section.key=value overrides apply to every run.")
parser.add_argument("data", type=Path, help="the directory of public datasets")
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with PyTorch and scikit-learn, for the GCN")
parser.add_argument("--repeats", type=int, default=3, help="the number of seeds or splits")
parser.add_argument("--gcn-repeats", type=int, default=3, help="the number of those that the GCN trains on")
parser.add_argument("--split", default="test", choices=("val", "test"), help="use val while tuning hyperparameters")
options, common_overrides = parser.parse_known_intermixed_args()
for case_name in options.cases or CASES:
    with TemporaryDirectory() as temporary_directory:
        # The first repetition starts from empty caches.
        os.environ.update(dict.fromkeys(("SHARDGRAPH_CACHE", "NUMBA_CACHE_DIR"), f"{temporary_directory}/cache"))
        print(f"| {run_case(case_name, Path(temporary_directory))} |", flush=True)
