"""Kills training runs at random times, and checks that each ends bit-identical to an uninterrupted run.

Each attempt of a killed run numbers its processes in a new random order, as a TPU slice does.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import count, cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import networkx as nx
import numpy as np

from shardgraph.train import load

STEP_COUNT = 150
MAX_KILLS_PER_RUN = 10
START_UP_SECONDS = 8.0
PROCESS_ORDER_HOOK = Path(__file__).resolve().with_name("process_order")
LAYOUTS = [(2, "--mesh.data=2"), (2, "--mesh.pair=2"), (1, "--mesh.cpu_devices=2")]
OVERRIDES = [
    *("--model.layers=2", "--model.node_width=16", "--model.pair_width=4", "--model.dropout=0.2"),
    *(f"--train.steps={STEP_COUNT}", "--train.batch_size=8", "--train.validate_every=10", "--optim.average=0.9"),
    *("--checkpoint.every=4", "--log.every=3"),
]


def write_graphs(path: Path) -> None:
    graphs = [nx.gnm_random_graph(6 + seed % 7, 12, seed=seed) for seed in range(100)]
    rows = [
        {"edge_index": np.array(graph.edges).T.tolist(), "num_nodes": len(graph), "y": nx.transitivity(graph)}
        for graph in graphs
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Attempt:
    """One start or resume of a run, without a launcher that would terminate its processes."""

    def __init__(self, run_directory: Path, layout: tuple[int, str], rng: random.Random | None = None) -> None:
        self.run_directory = run_directory
        self.log_path = run_directory.with_suffix(".log")
        self.start_time = time.time()
        process_count, mesh_override = layout
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {
                "SHARDGRAPH_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}",
                "SHARDGRAPH_PROCESSES": str(process_count),
            }
        if rng:
            job["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PROCESS_ORDER_HOOK), os.environ.get("PYTHONPATH")]))
            job["PROCESS_ORDER"] = ",".join(map(str, rng.sample(range(process_count), process_count)))
        command = [sys.executable, "-P", "-m", "shardgraph.scripts.main", "train", *OVERRIDES, mesh_override]
        command += [f"--data.path={run_directory.parent / 'graphs.jsonl'}", f"--run.dir={run_directory}"]
        environments = [job | {"SHARDGRAPH_PROCESS_ID": str(index)} for index in range(process_count)]
        with self.log_path.open("w") as log:
            self.processes = [
                subprocess.Popen(
                    command, env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment, stdout=log, stderr=log
                )
                for environment in (environments if process_count > 1 else [{}])
            ]

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Polls `condition` until it is true. Returns False if a process exited first."""
        while all(process.poll() is None for process in self.processes):
            if condition():
                return True
            time.sleep(0.002)
        return False

    def is_stepping(self) -> bool:
        return any(row["time"] > self.start_time for row in read_metrics(self.run_directory)[-1:])

    def is_saving(self) -> bool:
        return any(self.run_directory.glob("checkpoints/*.orbax-checkpoint-tmp"))

    def wait_for_exit(self, timeout: float) -> list[int]:
        """Returns the exit statuses. Kills the processes and raises if they take over `timeout` seconds."""
        deadline = time.monotonic() + timeout
        try:
            return [process.wait(deadline - time.monotonic()) for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()

    def check_condition(self, condition: bool, message: str) -> None:
        if not condition:
            sys.exit(f"FAILED: {message}\n{self.log_path.read_text()}")

    def wait_for_success(self) -> None:
        self.check_condition(set(self.wait_for_exit(600)) == {0}, "an attempt that received no signal failed")


def read_metrics(run_directory: Path) -> list[dict]:
    """Returns the rows of metrics.jsonl, without a last line that is still being written."""
    path = run_directory / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def read_result(run_directory: Path) -> tuple:
    """Returns every loss and validation score, and the bytes of the best and the last parameters."""
    metrics = [
        (row["step"], row.get("loss"), row.get("gradient_norm"), row.get("val/rmse"))
        for row in read_metrics(run_directory)
    ]
    models = [load(run_directory, step).module for step in ("best", "last")]
    return metrics, [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(models)]


def inject_fault(attempt: Attempt, rng: random.Random) -> tuple[str, float] | None:
    """Sends a random signal in a random phase of `attempt`.

    Returns a description of the fault and the seconds until the job exited, or None if it had already finished.
    """
    phase = rng.choices(["starting", "stepping", "saving"], [2, 4, 4])[0]
    signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    signaled_processes = rng.choice([attempt.processes, attempt.processes[:1], attempt.processes[-1:]])
    if phase != "starting" and not attempt.wait_until(attempt.is_stepping):
        return None
    signal_time = time.time() + rng.uniform(0, START_UP_SECONDS if phase == "starting" else 0.2)
    if not attempt.wait_until(lambda: time.time() > signal_time and (phase != "saving" or attempt.is_saving())):
        return None
    for process in signaled_processes:
        process.send_signal(signal_number)
    sent_time = time.monotonic()
    # Before they connect, processes cannot distinguish a dead peer from a slow one. A launcher would end them all.
    if phase == "starting" and "mesh:" not in attempt.log_path.read_text():
        signaled_processes = attempt.processes
        for process in signaled_processes:
            process.send_signal(signal_number)
    statuses = attempt.wait_for_exit(30)
    if (
        signal_number == signal.SIGTERM
        and phase != "starting"
        and read_metrics(attempt.run_directory)[-1]["step"] < STEP_COUNT
    ):
        attempt.check_condition(set(statuses) == {143}, f"SIGTERM gave the statuses {statuses}")
        attempt.check_condition("saved at step" in attempt.log_path.read_text(), "SIGTERM did not save")
    scope = "all" if len(signaled_processes) == len(attempt.processes) else "one"
    return f"{signal_number.name} to {scope}, {phase}", time.monotonic() - sent_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="the number of faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="seeds the faults and the process orders")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    kills = []
    expected = {}
    with TemporaryDirectory() as directory:
        write_graphs(Path(directory, "graphs.jsonl"))
        for index, layout in zip(count(1), cycle(LAYOUTS)):
            if layout not in expected:
                Attempt(Path(directory, f"uninterrupted-{index}"), layout).wait_for_success()
                expected[layout] = read_result(Path(directory, f"uninterrupted-{index}"))
            run_directory = Path(directory, f"run-{index}")
            for _ in range(min(MAX_KILLS_PER_RUN, options.kills - len(kills))):
                attempt = Attempt(run_directory, layout, rng)
                kill = inject_fault(attempt, rng)
                if kill is None:
                    attempt.wait_for_success()
                    break
                kills.append(kill)
            attempt = Attempt(run_directory, layout, rng)
            attempt.wait_for_success()
            attempt.check_condition(
                read_result(run_directory) == expected[layout], "the result differs from the uninterrupted run's"
            )
            print(
                f"run {index}, {layout[0]} process(es), {layout[1]}: identical; {len(kills)} kills so far", flush=True
            )
            if len(kills) >= options.kills:
                break
    for description, kill_count in sorted(Counter(description for description, _ in kills).items()):
        print(f"{kill_count:3} × {description}")
    print(f"The slowest job ended {max(seconds for _, seconds in kills):.1f} s after its signal.")


if __name__ == "__main__":
    main()
