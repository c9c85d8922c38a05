"""Runs every benchmark that needs a GPU. It needs neither data, RDKit nor a network.

Compiling takes most of the time, so all the steps compile at once, in separate processes. Then they are timed one at a
time, alternating between Shardgraph and the baseline.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import numpy as np
from measuring import COMMAND, describe_limits
from peers import HEADER, MODEL, export_case, measure_alternately, print_row, write_trees
from workers import BENCHMARK_DIRECTORY, Worker


class StepCase(NamedTuple):
    name: str
    data: str
    step_count: int
    """The steps in one round."""
    baseline_options: tuple[str, ...] = ()


def list_step_cases() -> list[StepCase]:
    if options.zinc:
        molecules = StepCase("step, 32 ZINC graphs", f"--data.path={options.zinc}", 200)
    else:
        sizes = np.random.default_rng(0).normal(23, 4.5, 2048).round().clip(9, 37)
        molecules = StepCase("step, 32 trees of ZINC's sizes", write_trees(scratch / "trees.jsonl", sizes), 200)
    cases = [molecules]
    for node_count in node_counts:
        name, data = f"step, one graph of {node_count:,} nodes", f"--data.path=example:triangles-{node_count}"
        # The baseline fits the larger graph only if it recomputes each block.
        cases.append(StepCase(name, data, 2, ("--recompute",)) if node_count > 2048 else StepCase(name, data, 10))
    return [case._replace(step_count=1) for case in cases] if options.small else cases


def start_workers(case: StepCase, stack: ExitStack) -> tuple[Worker, Worker, dict[str, Any]]:
    """Returns Shardgraph's worker and the baseline's, both compiled, and the description of the case."""
    overrides = [case.data, *MODEL, "--train.precision=bfloat16"]
    # Named backends are not autotuned, which would be unreliable while other processes use the GPU.
    backends = ["--model.attention=pallas_gpu", "--model.chains=pallas_gpu"]
    baseline_options = ["--compile", "--cuda-graph", *case.baseline_options]
    if options.small:
        overrides, backends, baseline_options = [*overrides, "--model.layers=1"], [], []
    shardgraph = stack.enter_context(Worker.start_shardgraph(*overrides, *backends))
    baseline = stack.enter_context(Worker.start_baseline(options.torch, *baseline_options))
    directory = Path(mkdtemp(dir=scratch))
    description = export_case(directory, overrides, case.step_count)
    baseline.run_request(directory)
    shardgraph.read_response()
    return shardgraph, baseline, description


def compare_steps() -> None:
    cases = list_step_cases()
    with ExitStack() as stack:
        case_stacks = [stack.enter_context(ExitStack()) for _ in cases]
        with ThreadPoolExecutor(len(cases)) as pool:
            futures = [pool.submit(start_workers, *arguments) for arguments in zip(cases, case_stacks, strict=True)]
        print(f"{describe_limits('bfloat16')}\n\n{HEADER}", flush=True)
        # A case that failed to start raises its error last, after the others have been timed.
        started_cases = zip(cases, case_stacks, futures, strict=True)
        for case, case_stack, future in sorted(started_cases, key=lambda item: item[2].exception() is not None):
            with case_stack:  # The next case needs this one's memory.
                shardgraph, baseline, description = future.result()
                measure_steps = partial(shardgraph.run_request, case.step_count)
                measure_steps()
                print_row(case.name, measure_alternately(measure_steps, [baseline], ["random"], 5), description)
                for name, launch_count, seconds in shardgraph.run_request("2 profile")[: options.profile]:
                    print(f"{1e6 * seconds:10,.0f} µs in {launch_count:4.0f} launches of {name[:80]}", file=sys.stderr)


def run_doctor() -> None:
    subprocess.run([*COMMAND, "doctor", f"--run.dir={scratch}"], check=False)


def compare_operations() -> None:
    command = [sys.executable, BENCHMARK_DIRECTORY / "operations.py", "kernels", *map(str, node_counts)]
    subprocess.run(command, env=os.environ | {"PYTHONSAFEPATH": ""}, check=True)


CASES = {"steps": compare_steps, "check": run_doctor, "operations": compare_operations}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
parser.add_argument("--zinc", type=Path, metavar="DIRECTORY", help="ZINC-12k, to use instead of generated trees")
parser.add_argument("--nodes", type=json.loads, default=[1024, 4096], help="the sizes of the large graphs, as a list")
parser.add_argument("--profile", type=int, default=15, metavar="COUNT", help="how many of a step's kernels to list")
parser.add_argument("--small", action="store_true", help="tiny sizes and an eager baseline, to try it on a CPU")
parser.add_argument("--torch", metavar="PYTHON", default=sys.executable, help="an interpreter that has PyTorch")
options = parser.parse_args()
node_counts = (64,) if options.small else options.nodes
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
with TemporaryDirectory() as scratch_directory:
    scratch = Path(scratch_directory)
    for case_name in options.cases or CASES:
        CASES[case_name]()
