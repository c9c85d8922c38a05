"""Trains one epoch on generated graphs and predicts every node, and prints the time and the peak memory of each."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from measuring import COMMAND, run_process

EDGES_PER_NODE = 1_200_000 / 170_000
FEATURE_COUNT = 128
CLASS_COUNT = 40


def write_graph(path: Path, node_count: int) -> None:
    """Writes a graph with a few hubs, in which two thirds of the edges join nodes of the same class."""
    rng = np.random.default_rng(0)
    edge_count = round(EDGES_PER_NODE * node_count)
    senders = rng.integers(node_count, size=edge_count)
    receivers = (node_count * rng.random(edge_count) ** 2).astype(np.int64)
    is_within_class = rng.random(edge_count) < 2 / 3
    receivers = np.where(is_within_class, receivers + (senders - receivers) % CLASS_COUNT, receivers) % node_count
    labels = np.arange(node_count) % CLASS_COUNT
    features = rng.standard_normal((node_count, FEATURE_COUNT), np.float32)
    features += 0.2 * rng.standard_normal((CLASS_COUNT, FEATURE_COUNT), np.float32)[labels]
    np.savez(path, edge_index=np.stack([senders, receivers]), x=features, y=labels)


parser = argparse.ArgumentParser(description=__doc__, epilog="--section.key=value overrides apply to every run.")
parser.add_argument("nodes", type=int, nargs="*", default=[170_000, 1_700_000], help="the node count of each graph")
options, overrides = parser.parse_known_intermixed_args()
for node_count in options.nodes:
    with TemporaryDirectory() as name:
        graph_path, run_directory = Path(name, "graph.npz"), Path(name, "run")
        write_graph(graph_path, node_count)
        train_options = f"--data.path={graph_path}", "--data.task=multiclass", "--train.epochs=1", *overrides
        training = run_process(*COMMAND, "train", f"--run.dir={run_directory}", *train_options)
        print(training.output, file=sys.stderr)
        prediction = run_process(*COMMAND, "predict", run_directory, graph_path, f"--output={name}/predictions.parquet")
    cells = [f"{result.seconds:.0f} s | {result.peak_bytes / 2**30:.1f} GiB" for result in (training, prediction)]
    print(f"| {node_count:,} | {' | '.join(cells)} |", flush=True)
