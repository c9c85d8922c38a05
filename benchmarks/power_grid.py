"""Trains a narrow model on the US power grid over 8 simulated devices, and reports the process's peak memory."""

import argparse
import json
import resource
import tempfile

import networkx as nx

from shardgraph.train import fit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gml", help="power.gml, Watts and Strogatz's western US power grid")
options = parser.parse_args()

graph = nx.read_gml(options.gml, label="id")
nx.set_node_attributes(graph, nx.triangles(graph), "triangle_count")
with tempfile.TemporaryDirectory() as run_directory:
    config = {
        "data": {"task": "regression"},
        "model": {"layers": 2, "node_width": 32, "pair_width": 8, "heads": 2},
        "train": {"steps": 4, "validate_every": 4},
        "mesh": {"cpu_devices": 8, "pair": 8},
        "log": {"every": 1},
        "run": {"dir": run_directory},
    }
    rows = map(json.loads, (fit(config, [graph]).run_dir / "metrics.jsonl").read_text().splitlines())
    for row in (row for row in rows if "loss" in row):
        print(f"step {row['step']}: loss {row['loss']:.4f}, {1 / row['graphs_per_second']:.0f} s")
print(f"peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
