"""Writes public datasets with their published splits as single files for `data.path`.

Each function reads from `data_directory`, writes one file to `output_directory`, and returns its path.
"""

import csv
import gzip
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

SPLITS = ("train", "val", "test")
OGB_SPLIT_FILES = {"train": "train.csv.gz", "val": "valid.csv.gz", "test": "test.csv.gz"}


def write_molecules(data_directory: Path, name: str, output_directory: Path) -> Path:
    """Writes OGB's molecule dataset `name` as SMILES, with its scaffold split."""
    source = data_directory / f"ogb/ogbg_mol{name}"
    path = output_directory / f"{name}.csv"
    indices = {split: np.loadtxt(source / "split/scaffold" / file, int) for split, file in OGB_SPLIT_FILES.items()}
    split_by_row = _map_rows_to_splits(indices)
    with gzip.open(source / "mapping/mol.csv.gz", "rt") as lines, path.open("w", newline="") as file:
        _, *records = csv.reader(lines)
        table = [(smiles.strip(), y, split_by_row[row]) for row, (y, smiles, _) in enumerate(records)]
        csv.writer(file).writerows([("smiles", "y", "split"), *table])
    return path


def write_substructures(data_directory: Path, output_directory: Path) -> Path:
    indices = {split: np.loadtxt(data_directory / f"counting/dataset1_{split}.txt", int) for split in SPLITS}
    source = data_directory / "counting/erdos_renyi.jsonl.gz"
    return _add_split_fields(source, {"split": _map_rows_to_splits(indices)}, output_directory)


def write_csl(data_directory: Path, output_directory: Path) -> Path:
    indices = {split: np.loadtxt(data_directory / f"csl/CSL_{split}.index", int, delimiter=",") for split in SPLITS}
    folds = {
        f"split_{fold}": _map_rows_to_splits({split: rows[fold] for split, rows in indices.items()})
        for fold in range(5)
    }
    return _add_split_fields(data_directory / "csl/csl.jsonl", folds, output_directory)


def write_exp(data_directory: Path, output_directory: Path) -> Path:
    """Splits EXP in the order of its file, which keeps the two graphs of a pair together."""
    split_by_row = _map_rows_to_splits({"train": range(800), "val": range(800, 1000), "test": range(1000, 1200)})
    return _add_split_fields(data_directory / "exp/exp.jsonl.gz", {"split": split_by_row}, output_directory)


def _map_rows_to_splits(rows_by_split: Mapping[str, Iterable[int]]) -> dict[int, str]:
    return {int(row): split for split, rows in rows_by_split.items() for row in rows}


def _add_split_fields(source: Path, fields: Mapping[str, Mapping[int, str]], output_directory: Path) -> Path:
    """Copies the JSON Lines file `source`, adding `fields`, which map each field name to the split of each row."""
    path = output_directory / source.name.removesuffix(".gz")
    open_source = gzip.open if source.suffix == ".gz" else open
    with open_source(source, "rt") as lines, path.open("w") as file:
        for row, line in enumerate(lines):
            splits = {name: split_by_row[row] for name, split_by_row in fields.items()}
            print(json.dumps(json.loads(line) | splits), file=file)
    return path
