"""Parses Parquet tables."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import RECORDS_PER_CHUNK
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.file_io import MAX_DOCUMENT_LINE_BYTES, open_file
from shardgraph.graphs.readers.tabular.header_detection import TableWithNotes


def read_table_chunks(path: Path, expected_names: Collection[str], is_free_text: bool) -> Iterator[TableWithNotes]:
    """Implements `tabular.read_table_chunks`. Only `path` is used, because the schema gives the column names."""
    with _open_parquet(path) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > max(group.num_rows, 1) * MAX_DOCUMENT_LINE_BYTES:
                raise InputError(f"A row of {path.name} is too long: the limit is {MAX_DOCUMENT_LINE_BYTES:,} bytes.")
        names = file.schema_arrow.names
        row_offset = 0
        for batch in file.iter_batches(RECORDS_PER_CHUNK):
            columns = list(map(_convert_column, batch.columns))
            yield Table(names, columns, len(batch), partial(_format_location, path, row_offset)), ()
            row_offset += len(batch)
        if not row_offset:
            yield Table(names, [()] * len(names), 0, partial(_format_location, path, 0)), ()


def count_rows(path: Path) -> int:
    """Returns the number of rows of the Parquet file at `path`."""
    with _open_parquet(path) as file:
        return file.metadata.num_rows


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    with open_file(path, binary=True) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except pa.ArrowException as error:
            raise InputError(f"{path.name} is not a valid Parquet file ({error}).") from error


def _convert_column(column: Any) -> list[Any]:
    # As text, a float32 0.1 stays 0.1, and nanosecond timestamps need no other library.
    if pa.types.is_float32(column.type) or pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    return column.to_pylist()


def _format_location(path: Path, row_offset: int, row: int) -> str:
    return f"row {row_offset + row + 1} of {path.name}"
