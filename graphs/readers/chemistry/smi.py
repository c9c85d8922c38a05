"""Reads .smi files: a SMILES or CXSMILES on each line, followed by a name or by the columns that a header lists."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardgraph.graphs.containers.fields import make_missing_column_error
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import normalize_name
from shardgraph.graphs.readers.chemistry.records import featurize_smiles_tables
from shardgraph.graphs.readers.shared.file_io import count_lines, read_lines, split_into_chunks
from shardgraph.graphs.readers.tabular.header_detection import Row, build_table

_DEFAULT_NAMES = ["smiles", "name"]
_STRUCTURE_NAMES = ("smi", "structure", "molecule", "mol")
_TITLE_NAMES = ("name", "title")
_FIRST_CELL_PATTERN = re.compile(r"(\S+)(?:\s+(\|[^|]*\|)(?!\S))?\s*(.*)")
"""The first value of a line, its CXSMILES extension if any, and the remainder."""
_CELL_PATTERN = re.compile(r"\S+(?: \|[^|]*\|(?!\S))?")

count_records = count_lines


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    """A space stands for any run of whitespace."""
    smiles_index: int


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the molecules at `path`, with the columns of its header, or else the columns `smiles` and `name`."""
    header = _Header(_DEFAULT_NAMES, " ", 0)
    if options.version < 2:
        rows = _read_version_1_rows(path)
    else:
        header = _find_header(path, options) or header
        rows = _read_rows(path, header)
    tables = ((build_table(header.names, chunk, header.delimiter, path), ()) for chunk in split_into_chunks(rows))
    return featurize_smiles_tables(tables, header.names[header.smiles_index], options)


def _find_header(path: Path, options: ReadOptions) -> _Header | None:
    """Returns the header of `path`: its first line that is not a comment, or the comment directly above that line."""
    comment = line = ""
    for line in filter(None, map(str.strip, read_lines(path))):
        if not line.startswith("#"):
            break
        comment = line.lstrip("# ")
    header = _parse_header(line.lstrip("# "))
    if header is None:
        header = _parse_header(comment)
        # A sentence may mention SMILES too.
        if header is None or header.smiles_index or len(header.names) != len(_split_cells(line, header.delimiter)):
            return None
    if options.smiles_column:
        keys = list(map(normalize_name, header.names))
        if normalize_name(options.smiles_column) in keys:
            return header._replace(smiles_index=keys.index(normalize_name(options.smiles_column)))
        if options.smiles_column != _DEFAULT_NAMES[0]:
            raise make_missing_column_error(options.smiles_column, "SMILES", header.names)
    return header


def _parse_header(line: str) -> _Header | None:
    """Returns `line` as a header if one of its values names a SMILES column, and its first value is no SMILES."""
    from shardgraph.graphs.molecules.featurizer import is_smiles

    delimiter = next((character for character in "\t," if character in line), " ")
    names = _split_cells(line, delimiter)
    keys = list(map(normalize_name, names))
    indices = [index for index, key in enumerate(keys) if "smiles" in key or key in _STRUCTURE_NAMES]
    if not indices or is_smiles(names[0]) or is_smiles(line.split()[0]):
        return None
    if len(names) == 1:
        return _Header([*names, _DEFAULT_NAMES[1]], " ", 0)
    return _Header(names, delimiter, next((index for index in indices if "smiles" in keys[index]), indices[0]))


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return _CELL_PATTERN.findall(" ".join(line.split()))
    cells = next(csv.reader([line])) if delimiter == "," else line.split(delimiter)
    return [cell.strip() for cell in cells]


def _read_rows(path: Path, header: _Header) -> Iterator[Row]:
    """Yields the rows of `path`, without empty lines, comments, the header and its copies."""
    keys = list(map(normalize_name, header.names))
    title_index = next((index for index, key in enumerate(keys) if key in _TITLE_NAMES), None)
    for line_number, line in enumerate(read_lines(path), start=1):
        match = _FIRST_CELL_PATTERN.match(line.strip())
        if not match or match[1].startswith("#"):
            continue
        if header.delimiter == " " and len(keys) == 2 and not header.smiles_index:
            cells = [" ".join(filter(None, match.group(1, 2))), match[3]]
        else:
            cells = _split_cells(line.rstrip(), header.delimiter)
            # RDKit and other writers do not always use the delimiter of the header in the rows.
            if len(cells) == 1:
                cells = _split_cells(line, " ")
        if header.delimiter == " " and title_index is not None and len(cells) > len(keys):
            title_slice = slice(title_index, title_index + len(cells) - len(keys) + 1)
            cells[title_slice] = [" ".join(cells[title_slice])]
        if cells[0].casefold() not in ("smiles", header.names[0].casefold()):
            yield line_number, cells


def _read_version_1_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of `path` as `data.version=1` does: all that follows the first whitespace is the name."""
    for line_number, line in enumerate(read_lines(path), start=1):
        cells = line.strip().split(maxsplit=1)
        if cells and cells[0].casefold() != "smiles" and not cells[0].startswith("#"):
            yield line_number, cells
