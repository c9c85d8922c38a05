"""Times the command against the PyTorch baseline. The two run alternately, and never at the same time."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import networkx as nx
import numpy as np
from measuring import COMMAND, Workload, format_duration, run_process
from workers import BENCHMARK_DIRECTORY, Worker

HEADER = """\
| case | Shardgraph | baseline | ratio | size-sorted | ratio | peak memory | baseline's | of arithmetic | of bandwidth |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |"""
MODEL = ("--model.layers=6", "--model.node_width=64", "--model.pair_width=32")

type Measurement = dict[str, float]
"""Has "seconds" and "peak_bytes"."""


def export_case(directory: Path, overrides: Sequence[str], batch_count: int, *options: str) -> dict[str, Any]:
    """Writes the baseline's inputs for a config to `directory`, and returns the description of the case."""
    script = BENCHMARK_DIRECTORY / "baseline_case.py"
    run_process(sys.executable, script, directory, f"--batches={batch_count}", *options, *overrides)
    return json.loads((directory / "case.json").read_text())


def measure_alternately(
    measure_shardgraph: Callable[[], Measurement], baselines: Sequence[Worker], orders: Sequence[str], round_count: int
) -> dict[str, Measurement]:
    """Returns the median time of "shardgraph", and that of the fastest of `baselines` on each of the batch `orders`."""
    rounds: dict[tuple[str, int], list[Measurement]] = {}
    for _ in range(round_count):
        rounds.setdefault(("shardgraph", 0), []).append(measure_shardgraph())
        for index, baseline in enumerate(baselines):
            for order in orders:
                rounds.setdefault((order, index), []).append(baseline.run_request(order))
    fastest: dict[str, Measurement] = {}
    for (name, index), measurements in rounds.items():
        seconds = [measurement["seconds"] for measurement in measurements]
        print(f"{name} {index}: {', '.join(map(format_duration, seconds))}", file=sys.stderr)
        median = measurements[-1] | {"seconds": statistics.median(seconds)}
        fastest[name] = min(median, fastest.get(name, median), key=lambda measurement: measurement["seconds"])
    return fastest


def print_row(name: str, results: dict[str, Measurement], case: dict[str, Any], baseline_scale: int = 1) -> None:
    """Prints a row under `HEADER`. The baseline's times are multiplied by `baseline_scale`."""
    seconds = results["shardgraph"]["seconds"]
    cells = [name, format_duration(seconds)]
    for order in ("random", "sorted"):
        baseline_seconds = baseline_scale * results[order]["seconds"] if order in results else None
        cells += (
            [format_duration(baseline_seconds), f"{baseline_seconds / seconds:.1f}×"] if baseline_seconds else ["", ""]
        )
    cells += [f"{results[side]['peak_bytes'] / 2**30:.1f} GiB" for side in ("shardgraph", "random")]
    print(
        f"| {' | '.join(cells)} | {Workload(*case['workload']).format_utilization(seconds, case['precision'])} |",
        flush=True,
    )


@dataclass(frozen=True)
class Comparison:
    python: str
    """An interpreter that has PyTorch."""
    variants: Sequence[Sequence[str]] = (("--compile",),)
    """The baseline's options. Its time is the best of them."""
    round_count: int = 3

    def compare_training(self, name: str, *overrides: str, step_count: int) -> None:
        """Times `step_count` steps of `shardgraph train` from its log, after as many to warm up."""

        def measure_command(directory: Path, case: dict[str, Any]) -> Measurement:
            length = f"--train.steps={2 * step_count}", f"--train.validate_every={2 * step_count}"
            result = run_process(
                *COMMAND, "train", *overrides, *length, f"--log.every={step_count}", f"--run.dir={directory}"
            )
            rows = [row for row in map(json.loads, (directory / "metrics.jsonl").open()) if "loss" in row]
            return {"seconds": case["batch_size"] / rows[-1]["graphs_per_second"], "peak_bytes": result.peak_bytes}

        print_row(name, *self._run_rounds(measure_command, overrides, step_count, f"--after={step_count}"))

    def compare_prediction(self, name: str, table: Path, *overrides: str, batch_count: int) -> None:
        """Times the command from empty caches. The baseline's random batches are extrapolated from `batch_count`."""
        overrides = (f"--data.path={table}", *overrides)

        def measure_command(directory: Path, case: dict[str, Any]) -> Measurement:
            caches = {"SHARDGRAPH_CACHE": f"{directory}/cache", "JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled"}
            result = run_process(*COMMAND, "predict", run_directory, table, f"--output={directory}/out.csv", **caches)
            return {"seconds": result.seconds, "peak_bytes": result.peak_bytes}

        with TemporaryDirectory() as run_directory:
            run_process(*COMMAND, "train", *overrides, "--train.steps=1", f"--run.dir={run_directory}")
            results, case = self._run_rounds(measure_command, overrides, batch_count, "--predict")
        print_row(name, results, case, baseline_scale=case["batches_per_epoch"])

    def _run_rounds(
        self,
        measure_command: Callable[[Path, Any], Measurement],
        overrides: Sequence[str],
        batch_count: int,
        option: str,
    ) -> tuple[dict[str, Measurement], dict[str, Any]]:
        def measure_shardgraph() -> Measurement:
            with TemporaryDirectory() as directory:
                return measure_command(Path(directory), case)

        with TemporaryDirectory() as case_directory, ExitStack() as stack:
            case = export_case(Path(case_directory), overrides, batch_count, option)
            baselines = [stack.enter_context(Worker.start_baseline(self.python, *options)) for options in self.variants]
            for baseline in baselines:
                baseline.run_request(case_directory)
            return measure_alternately(measure_shardgraph, baselines, list(case["orders"]), self.round_count), case


def write_trees(path: Path, sizes: Sequence[int]) -> str:
    """Writes random trees, labeled with their diameter, and returns the override that reads them."""
    with path.open("w") as file:
        for seed, size in enumerate(map(int, sizes)):
            tree = nx.random_labeled_tree(size, seed=seed)
            edge_index, label = np.transpose(tree.edges).tolist(), nx.diameter(tree, usebounds=True) + 0.5
            print(json.dumps({"num_nodes": size, "edge_index": edge_index, "y": label, "split": "train"}), file=file)
    return f"--data.path={path}"
