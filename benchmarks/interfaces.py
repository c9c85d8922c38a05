"""Times inference through the command and through Python, on a small and a large input of each kind.

The models train for only a few steps. Each time is that of a second call, so the compilation cache is full. The
command's includes start-up and loading the run.
"""

import argparse
import gzip
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import ase.io
from measuring import COMMAND, format_duration, measure_median_seconds, run_process
from rdkit import Chem, rdBase

from shardgraph.train import load


class Feature(NamedTuple):
    name: str
    flags: tuple[str, ...]
    """The arguments of `predict` after the run and the input."""
    method: str
    """The method of `TrainedModel` that returns the same result."""
    keywords: dict[str, Any]


class Case(NamedTuple):
    unit: str
    counts: tuple[int, int]
    write_input: Callable[[int], Path]
    """Writes that many labeled records."""
    training_arguments: tuple[str, ...]
    features: tuple[Feature, ...]


def write_rows(source: Path, row_count: int, is_valid: Callable[[str], object] = bool) -> Path:
    """Copies the header and `row_count` valid rows of the compressed table `source` to the working directory."""
    path = Path(f"{row_count}-{source.stem}")
    with gzip.open(source, "rt") as lines:
        path.write_text(next(lines) + "".join(islice(filter(is_valid, lines), row_count)))
    return path


def starts_with_valid_smiles(row: str) -> bool:
    with rdBase.BlockLogs():
        return Chem.MolFromSmiles(row.partition(",")[0]) is not None


def write_frames(source: Path, frame_count: int) -> Path:
    path = Path(f"{frame_count}.xyz")
    ase.io.write(path, ase.io.read(source, f":{frame_count}"))
    return path


def list_cases(data_directory: Path) -> dict[str, Case]:
    table_flag = "--output=output.csv"
    return {
        "molecules": Case(
            "molecules",
            (10, 10_000),
            partial(write_rows, data_directory / "moleculenet/HIV.csv.gz", is_valid=starts_with_valid_smiles),
            ("--data.targets=[HIV_active]", "--data.task=regression"),
            (
                Feature("predictions", (table_flag,), "predict", {}),
                Feature("intervals", (table_flag, "--interval=0.9"), "predict_interval", {}),
                Feature("contributions", (table_flag, "--contributions=atoms.csv"), "compute_contributions", {}),
            ),
        ),
        "rna": Case(
            "sequences",
            (10, 1000),
            partial(write_rows, data_directory / "rna/bpRNA.csv.gz"),
            ("rna", "--data.extra_splits=[]"),
            (Feature("base pairs", (table_flag, "--dot-bracket"), "predict_pairs", {"one_partner": True}),),
        ),
        "forces": Case(
            "frames",
            (10, 1500),
            partial(write_frames, data_directory / "3bpa/test_300K.xyz.gz"),
            ("forces",),
            (Feature("energies and forces", ("--output=output.xyz",), "predict", {}),),
        ),
    }


def run_case(name: str, case: Case) -> Iterator[str]:
    """Trains the run `name` on 500 records, and yields a table row for each feature and input size of `case`."""
    overrides = f"--data.path={case.write_input(500)}", "--train.steps=50", f"--run.dir={name}"
    run_process(*COMMAND, "train", *case.training_arguments, *overrides)
    model = load(name)
    for feature in case.features:
        for count in case.counts:
            path = case.write_input(count)
            functions = {
                "command": partial(run_process, *COMMAND, "predict", name, path, *feature.flags),
                "python": partial(getattr(model, feature.method), path, **feature.keywords),
            }
            command_time, python_time = map(format_duration, measure_median_seconds(functions, 1).values())
            yield f"| {feature.name} | {count:,} {case.unit} | {command_time} | {python_time} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public datasets")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="molecules, rna or forces; by default all")
    options = parser.parse_args()
    cases = list_cases(options.data.absolute())
    print("| output | input | command | Python |\n| --- | --- | --- | --- |")
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in options.cases or cases:
            for row in run_case(name, cases[name]):
                print(row, flush=True)


if __name__ == "__main__":
    main()
