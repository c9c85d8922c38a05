"""Reproduces the CPU tables of the performance page."""

import argparse
import csv
import gzip
import json
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import COMMAND, describe_limits, run_process
from peers import HEADER, MODEL, Comparison, write_trees
from workers import BENCHMARK_DIRECTORY


def measure_start_up() -> None:
    """Each run has a new run directory. The second finds the caches of the first."""
    for name in ("cold", "warm"):
        caches = {"SHARDGRAPH_CACHE": str(scratch / "cache"), "JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")}
        start_time = time.time()
        result = run_process(*COMMAND, "train", "quickstart", "--log.every=1", f"--run.dir={scratch / name}", **caches)
        first_row = json.loads((scratch / name / "metrics.jsonl").read_text().partition("\n")[0])
        seconds = first_row["time"] - start_time
        print(f"`quickstart`, {name}: step 1 after {seconds:.1f} s, of {result.seconds:.0f} s", flush=True)


def compare_zinc(pair_width: int) -> None:
    overrides = (
        f"--data.path={options.data / 'zinc12k'}",
        "--train.loss=mae",
        *MODEL,
        f"--model.pair_width={pair_width}",
    )
    comparison.compare_training(f"step, 32 ZINC graphs, pair width {pair_width}", *overrides, step_count=30)


def compare_one_graph() -> None:
    overrides = "--data.path=example:triangles-512", *MODEL
    comparison.compare_training("step, one graph of 512 nodes", *overrides, step_count=3)


def compare_mixed_sizes() -> None:
    data = write_trees(scratch / "mixed.jsonl", np.random.default_rng(0).integers(20, 201, 160))
    comparison.compare_training("step, 8 graphs of 20 to 200 nodes", data, "--train.batch_size=8", *MODEL, step_count=8)


def compare_peptides() -> None:
    """The first 160 molecules, with their length as the label."""
    with gzip.open(next((options.data / "peptides").glob("*.csv.gz")), "rt") as file:
        lines = [f"{row['smiles']},{len(row['smiles']) + 0.5},train" for row in islice(csv.DictReader(file), 160)]
    (scratch / "peptides.csv").write_text("\n".join(["smiles,y,split", *lines]))
    data = f"--data.path={scratch / 'peptides.csv'}", "--data.targets=[y]", "--data.descriptors=false"
    overrides = *data, "--train.batch_size=4", *MODEL, "--model.pair_width=24"
    comparison.compare_training("step, 4 peptides, pair width 24", *overrides, step_count=8)


def compare_prediction() -> None:
    table = options.data / "moleculenet/HIV.csv.gz"
    comparison.compare_prediction("`predict`, 41,127 molecules", table, "--data.targets=[HIV_active]", batch_count=40)


def compare_product() -> None:
    script = BENCHMARK_DIRECTORY / "operations.py"
    print(run_process(sys.executable, script, "product", 256, 1024, PYTHONSAFEPATH="").output, flush=True)


CASES = {
    "zinc": partial(compare_zinc, 32),
    "one-graph": compare_one_graph,
    "mixed": compare_mixed_sizes,
    "zinc-24": partial(compare_zinc, 24),
    "zinc-48": partial(compare_zinc, 48),
    "peptides": compare_peptides,
    "predict": compare_prediction,
    "product": compare_product,
    "start-up": measure_start_up,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the directory of public datasets")
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
parser.add_argument("--torch", metavar="PYTHON", default=sys.executable, help="an interpreter that has PyTorch")
parser.add_argument("--eager", action="store_true", help="also time the baseline without torch.compile")
options = parser.parse_intermixed_args()
comparison = Comparison(options.torch, [("--compile",), ()] if options.eager else [("--compile",)])
print(describe_limits("float32"), HEADER, sep="\n\n", flush=True)
with TemporaryDirectory() as directory:
    scratch = Path(directory)
    for case_name in options.cases or CASES:
        CASES[case_name]()
