"""Writes a table of predictions as delimited text, Parquet or XLSX.

Blocks of rows are buffered in a scratch file, because a later block may add a column.
"""

import csv
import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.column import is_number
from shardgraph.graphs.prediction_inputs import PredictionInputs
from shardgraph.graphs.sources.formats import get_format_suffix, is_gzip
from shardgraph.graphs.writers.output_path import (
    DELIMITERS,
    OutputPath,
    open_scratch_file,
    replace_output,
    translate_write_errors,
)
from shardgraph.graphs.writers.rows import ColumnRole, iterate_row_blocks

_MAX_SHEET_ROWS = 2**20
_MAX_SHEET_COLUMNS = 2**14
_MAX_CELL_LENGTH = 2**15 - 1
_ROLE_ORDER = {"key": 0, "input": 1, "numeric_output": 2, "text_output": 2}

type _Blocks = Iterator[list[list[str]]]
"""Blocks of rows, each as a list of columns."""


class _ColumnKey(NamedTuple):
    """Identifies a column across blocks."""

    name: str
    role: ColumnRole
    occurrence: int
    """The number of previous columns in the block that have the same name and role."""


@contextmanager
def open_prediction_table(output: OutputPath) -> Iterator[Callable[[PredictionInputs, Mapping[str, np.ndarray]], None]]:
    """Yields `append_rows(inputs, predictions)`, and replaces `output` if the block succeeds.

    The suffix of `output` selects the format. `iterate_row_blocks` documents the arguments of `append_rows`.
    """
    suffix = get_format_suffix(Path(output))
    column_indices: dict[_ColumnKey, int] = {}
    row_count = 0

    def append_rows(inputs: PredictionInputs, predictions: Mapping[str, np.ndarray]) -> None:
        nonlocal row_count
        with translate_write_errors(output):
            for block in iterate_row_blocks(inputs, predictions):
                occurrences = Counter[tuple[str, str]]()
                indexed_columns = []
                for name, role, cells in block:
                    key = _ColumnKey(name, role, occurrences[name, role])
                    occurrences[name, role] += 1
                    indexed_columns.append((column_indices.setdefault(key, len(column_indices)), cells))
                scratch_file.write(json.dumps(indexed_columns) + "\n")
                row_count += len(block[-1].cells)
        if suffix == ".xlsx" and (row_count >= _MAX_SHEET_ROWS or len(column_indices) > _MAX_SHEET_COLUMNS):
            raise InputError(
                f"The predictions exceed the {_MAX_SHEET_ROWS:,} rows or {_MAX_SHEET_COLUMNS:,} columns of a sheet "
                f"of {output}. Write .csv or .parquet."
            )

    with open_scratch_file(output) as scratch_file:
        yield append_rows
        keys = sorted(column_indices, key=lambda key: _ROLE_ORDER[key.role])
        names = _resolve_name_collisions(keys)
        numeric_mask = [key.role == "numeric_output" for key in keys]
        with replace_output(output) as path:
            blocks = _read_blocks(scratch_file, [column_indices[key] for key in keys])
            if suffix in DELIMITERS:
                _write_delimited(path, names, blocks, DELIMITERS[suffix], compress=is_gzip(Path(output)))
            elif suffix == ".parquet":
                _write_parquet(path, names, blocks, numeric_mask)
            else:
                _write_xlsx(path, names, blocks, numeric_mask)


def _resolve_name_collisions(keys: Sequence[_ColumnKey]) -> list[str]:
    """Returns the names of `keys`. An input column that has the name of a key or an output gets the prefix "input_"."""
    reserved_names = {key.name for key in keys if key.role != "input"}
    used_names = {key.name for key in keys}
    names = []
    for name, role, _ in keys:
        if role == "input" and name in reserved_names:
            while name in used_names:
                name = f"input_{name}"
            used_names.add(name)
        names.append(name)
    return names


def _read_blocks(scratch_file: IO[str], column_indices: Sequence[int]) -> _Blocks:
    """Yields the columns `column_indices` of each block in `scratch_file`. A column that a block lacks is empty."""
    scratch_file.seek(0)
    for line in scratch_file:
        columns = dict(json.loads(line))
        empty_column = [""] * len(next(iter(columns.values())))
        yield [columns.get(index, empty_column) for index in column_indices]


def escape_formula(text: str) -> str:
    """Returns `text`, with a leading apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")  # csv would not quote a single \r.
    stripped = text.strip()
    is_formula = len(stripped) > 1 and stripped[0] in "=+-@" and not is_number(stripped)
    return f"'{text}" if is_formula else text


def _escape_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _write_delimited(path: Path, names: list[str], blocks: _Blocks, delimiter: str, *, compress: bool) -> None:
    open_file: Any = gzip.open if compress else open
    with open_file(path, "xt", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(escape_formula, names))
        for block in blocks:
            writer.writerows(zip(*(map(escape_formula, cells) for cells in block), strict=True))


def _write_parquet(path: Path, names: list[str], blocks: _Blocks, numeric_mask: list[bool]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    dtypes = [pa.float64() if is_numeric else pa.string() for is_numeric in numeric_mask]
    schema = pa.schema(list(zip(map(_escape_surrogates, names), dtypes, strict=True)))
    with pq.ParquetWriter(path, schema) as writer:
        for block in blocks:
            columns = [
                pa.array([_escape_surrogates(cell) or None for cell in cells], pa.string()).cast(dtype)
                for cells, dtype in zip(block, dtypes, strict=True)
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _write_xlsx(path: Path, names: list[str], blocks: _Blocks, numeric_mask: list[bool]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.writer.excel import ExcelWriter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def make_cell(text: str, is_numeric: bool = False) -> Any:
        if not text:
            return None
        if is_numeric and np.isfinite(float(text)):
            return float(text)
        if len(text) > _MAX_CELL_LENGTH:
            raise InputError(
                f"A cell has {len(text):,} characters, but a sheet allows {_MAX_CELL_LENGTH:,}. Write .csv or .parquet."
            )
        escaped_text = ILLEGAL_CHARACTERS_RE.sub(lambda match: repr(match[0])[1:-1], _escape_surrogates(text))
        cell = WriteOnlyCell(sheet, escaped_text)
        cell.data_type = "s"  # Otherwise text that starts with = would be a formula.
        return cell

    try:
        sheet.append(list(map(make_cell, names)))
        for block in blocks:
            for row in zip(*block, strict=True):
                sheet.append(list(map(make_cell, row, numeric_mask)))
    except BaseException:
        with suppress(Exception):  # The finalizer of an open sheet would print a traceback.
            sheet.close()
        raise
    sheet.close()
    # `Workbook.save` leaves the archive open after an error.
    with ZipFile(path, "x", ZIP_DEFLATED) as archive:
        ExcelWriter(workbook, archive).write_data()
