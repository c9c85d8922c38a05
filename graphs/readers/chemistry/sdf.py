"""Reads structure-data files (SDF). Labels are record properties, or the columns of a label table: my.sdf.csv."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.records import ReadOptions, Records, make_item_locator
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.molecules.worker_pool import featurize_chunks
from shardgraph.graphs.readers.chemistry.records import build_molecule_records
from shardgraph.graphs.readers.shared.file_io import make_line_locator, read_lines, split_into_chunks
from shardgraph.graphs.readers.tabular import read_table_chunks
from shardgraph.graphs.sources.paths import get_label_file_names

_PROPERTY = re.compile(r"^>[^<\n]*<([^\n]*)>[^>\n]*\n((?:[^\n]*\S[^\n]*(?:\n|\Z))*)", re.MULTILINE)
_END_OF_MOL_BLOCK = re.compile(r"^M  END[^\n]*\n?", re.MULTILINE)
_HEADER_LINE_COUNT = 3
_ID_COLUMNS = ("mol_id", "name", "id", "title")


class _Structure(NamedTuple):
    line_number: int
    mol_block: str
    title: str
    properties: dict[str, str]


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the molecules at `path`, with the node field `pos` if they have 3D coordinates."""
    chunks = split_into_chunks(_read_labeled_structures(path, options), lambda structure: len(structure.mol_block))
    chunks_with_blocks = ((chunk, [structure.mol_block for structure in chunk]) for chunk in chunks)
    has_positions = bool(options.coordinates)
    for structures, molecules in featurize_chunks(chunks_with_blocks, options, is_mol_block=True):
        rows = [
            _make_row(structure, smiles)
            for structure, smiles in zip(structures, molecules.texts["smiles"], strict=True)
        ]
        table = Table.from_rows(rows, make_line_locator((structure.line_number for structure in structures), path))
        records = build_molecule_records("SDF", table, "smiles", molecules, options)
        has_positions = has_positions or not np.isnan(molecules.positions).all()
        if has_positions:
            atom_locator = make_item_locator("atom", records.graphs.n_node, records.valid_table.format_location)
            nodes = Table(["pos"], [molecules.positions.tolist()], len(molecules.atoms), atom_locator)
            records = replace(records, nodes=nodes)
        yield replace(records, structural_fields=("smiles", "pos"))


def count_records(path: Path) -> int:
    """Returns the number of structures in the file at `path`."""
    return sum(1 for _ in _split_records(path))


def _make_row(structure: _Structure, smiles: str) -> dict[str, str]:
    """Returns the properties of `structure`, plus `name` and `smiles` unless properties have those names."""
    property_keys = set(map(normalize_name, structure.properties))
    defaults = {"name": structure.title, "smiles": smiles}
    return {name: value for name, value in defaults.items() if name not in property_keys} | structure.properties


def _split_records(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the first line number and the text of each record. RDKit gives neither for a record that it rejects."""
    first_line_number = 1
    lines: list[str] = []
    for line_number, line in enumerate(read_lines(path), start=1):
        if line.startswith("$$$$"):
            yield first_line_number, "".join(lines)
            first_line_number = line_number + 1
            lines = []
        else:
            lines.append(line)
    if any(map(str.strip, lines)):
        yield first_line_number, "".join(lines)


def _read_structures(path: Path) -> Iterator[_Structure]:
    for line_number, text in _split_records(path):
        end_match = _END_OF_MOL_BLOCK.search(text)
        block_end = end_match.end() if end_match else len(text)
        lines = text[:block_end].split("\n")
        start = _find_header_start(lines)
        yield _Structure(
            line_number=line_number + start,
            mol_block="\n".join(lines[start:]),
            title=lines[start].strip(),
            properties={name: value.rstrip("\n") for name, value in _PROPERTY.findall(text, block_end)},
        )


def _find_header_start(lines: list[str]) -> int:
    """Returns the index of the title in `lines`. Empty lines between records would otherwise shift the header."""
    counts_line_index = next((i for i, line in enumerate(lines) if line.rstrip().endswith(("V2000", "V3000"))), 0)
    start = max(counts_line_index - _HEADER_LINE_COUNT, 0)
    return 0 if any(map(str.strip, lines[:start])) else start


def _read_labeled_structures(path: Path, options: ReadOptions) -> Iterator[_Structure]:
    """Yields the structures at `path`, with the columns of its label table, if any, added to their properties."""
    label_path = next(filter(Path.is_file, map(path.with_name, get_label_file_names(path.name))), None)
    structures = _read_structures(path)
    if label_path is None:
        yield from structures
        return
    structure_count = count_records(path)
    label_count = sum(table.row_count for table, _ in read_table_chunks(label_path, options.requested_fields))
    if structure_count != label_count:
        if options.is_prediction:
            yield from structures
            return
        raise InputError(
            f"{path.name} has {structure_count:,} structures, but {label_path.name} has {label_count:,} rows of "
            "labels, so they cannot be matched. Give it a row for each structure, in the same order."
        )
    for table, _ in read_table_chunks(label_path, options.requested_fields):
        chunk = list(islice(structures, table.row_count))
        _check_label_order(chunk, table)
        for structure, *row in zip(chunk, *table.cells, strict=True):
            yield structure._replace(properties=structure.properties | dict(zip(table.names, row, strict=True)))


def _check_label_order(structures: list[_Structure], labels: Table) -> None:
    """Raises `InputError` if an id column of `labels` lists the titles of `structures` in a different order."""
    index = labels.find_first_column(_ID_COLUMNS)
    if index is None:
        return
    column = labels.get_column(index)
    titles = [structure.title for structure in structures]
    if (set(titles) - {""}).isdisjoint(column.cells):
        return
    for row, (title, name) in enumerate(zip(titles, column.cells, strict=True)):
        if title != name:
            raise column.make_row_error(
                row, f"does not match the structure {quote_text(title)}. Put both files in the same order."
            )
