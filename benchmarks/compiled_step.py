"""Counts the kernel launches and the memory traffic of training steps compiled for one H100. It needs no GPU."""

import argparse
from pathlib import Path

from peers import MODEL

from shardgraph.parallel.machine import parse_target
from shardgraph.train import read_config
from shardgraph.train.diagnostics.aot import compile_step
from shardgraph.train.planning import select_plan
from shardgraph.train.training.setup import TrainingSetup


def print_row(name: str, data_path: object, *overrides: str) -> None:
    setup = TrainingSetup.from_config(
        read_config(
            None,
            [f"--data.path={data_path}", *MODEL, "--train.precision=bfloat16", "--data.subgraph_nodes=0", *overrides],
        )
    )
    plan = select_plan(setup.config, setup.workload, parse_target("h100-1"))
    compiled = compile_step(setup, plan)
    workload = plan.largest_shard
    model = plan.config.model
    pass_count = compiled.kernels.moved_bytes / (
        model.layers * workload.count_pairs() * model.pair_width * workload.itemsize
    )
    cells = name, workload.pair_backend, f"{compiled.kernels.launch_count:,}", f"{pass_count:.0f}"
    print(f"| {' | '.join(cells)} | {compiled.peak_bytes / 2**30:.2f} GiB |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the directory of public datasets")
options = parser.parse_args()
print("| case | backend | launches | passes over the pair state in a layer | memory |", "| --- " * 5 + "|", sep="\n")
print_row("32 ZINC graphs", options.data / "zinc12k")
print_row("1,024 nodes", "example:triangles-1024")
print_row("4,096 nodes", "example:triangles-4096")
print_row("1,024 nodes", "example:triangles-1024", "--model.chains=xla", "--model.attention=xla")
