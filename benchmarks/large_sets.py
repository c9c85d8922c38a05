"""Measures the time and memory of the commands on a table of molecules and on ten copies of it, against Chemprop."""

import argparse
import csv
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

# Times Chemprop's default featurizer and then its optional C++ one, on every core and without their imports.
CHEMPROP_SCRIPT = """
import csv, sys, time
from multiprocessing import get_context
from chemprop import featurizers, utils
default_featurizer = featurizers.SimpleMoleculeMolGraphFeaturizer()
cuik_featurizer = featurizers.CuikmolmakerMolGraphFeaturizer()
def featurize_by_default(chunk):
    valid_smiles = []
    for smiles in chunk:
        try:
            default_featurizer(utils.make_mol(smiles, keep_h=False, add_h=False))
            valid_smiles.append(smiles)
        except RuntimeError:
            pass
    return valid_smiles
def featurize_with_cuik(chunk):
    cuik_featurizer(chunk)  # It fails on an invalid SMILES, so it gets only those that the default one accepted.
smiles = [row["smiles"] for row in csv.DictReader(open(sys.argv[1]))]
chunks = [smiles[start : start + 512] for start in range(0, len(smiles), 512)]
for featurize in (featurize_by_default, featurize_with_cuik):
    start_time = time.perf_counter()
    with get_context("fork").Pool() as pool:
        chunks = pool.map(featurize, chunks)
    print(time.perf_counter() - start_time)
"""
# The model is small, so that the time and the memory of the data pipeline are visible.
SMALL_MODEL = ["--model.layers=1", "--model.pair_width=4", "--model.node_width=16", "--train.batch_size=256"]


def measure_command(case: str, *arguments: str) -> None:
    """Prints the time of `shardgraph` with `arguments`, and the peak memory of it and its workers together."""
    start_time = time.perf_counter()
    peak_bytes = 0
    command = [sys.executable, "-P", "-m", "shardgraph.scripts.main", *arguments]
    parent = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while parent.poll() is None:
        try:
            processes = [parent, *parent.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if parent.returncode:
        sys.exit(f"{case} failed with exit status {parent.returncode}")
    print(f"| {case} | {time.perf_counter() - start_time:.1f} s | {peak_bytes / 2**20:,.0f} MiB |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", type=Path, help="MoleculeNet's HIV.csv.gz")
parser.add_argument("--chemprop", metavar="PYTHON", help="an interpreter that has Chemprop")
parser.add_argument("--only-reading", action="store_true", help="skip train and predict")
options = parser.parse_args()
with gzip.open(options.table, "rt") as file:
    rows = [(row["smiles"], row["HIV_active"]) for row in csv.DictReader(file)]

with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    print("| case | time | peak memory |\n| --- | --- | --- |")
    for copy_count in (1, 10):
        os.environ["SHARDGRAPH_CACHE"] = f"{directory}/{copy_count}"
        path = f"{copy_count}.csv"
        size = f"{copy_count * len(rows):,}"
        with Path(path).open("w", newline="") as file:
            # Each copy starts at a different offset in a chunk, so none gets a cache hit from another.
            csv.writer(file).writerows([("smiles", "y"), *rows * copy_count])
        if options.chemprop and copy_count == 1:
            result = subprocess.run([options.chemprop, "-c", CHEMPROP_SCRIPT, path], capture_output=True, check=True)
            for featurizer, seconds in zip(("default", "cuik-molmaker"), result.stdout.split()[-2:], strict=True):
                print(f"| Chemprop's {featurizer} featurizer, {size} | {float(seconds):.1f} s | |")
        measure_command(f"`inspect`, featurizing {size}", "inspect", path)
        measure_command(f"`inspect`, {size} from the cache", "inspect", path)
        if not options.only_reading:
            run_directory = f"run{copy_count}"
            overrides = f"--data.path={path}", "--train.epochs=1", f"--run.dir={run_directory}", *SMALL_MODEL
            measure_command(f"`train`, an epoch of {size}", "train", *overrides)
            measure_command(f"`predict`, {size}", "predict", run_directory, path, "--output=out.csv")
