"""Reads one graph from an adjacency matrix in Matrix Market format, with SciPy."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.io import mminfo, mmread
from scipy.sparse import coo_array

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.raw_graphs import RawGraphs, check_node_count
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.shared.file_io import read_lines

_INTEGER = rb"[-+]?\d+"
_REAL = rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graph at `path`. Nodes are numbered from 1, and the nonzero values become the edge field `weight`."""
    matrix, field, symmetry = _read_matrix(path)
    node_count = matrix.shape[0]
    # SciPy mirrors the stored triangle of a symmetric matrix. Here, one triangle is the source's edges.
    is_reverse = (matrix.row < matrix.col) & (symmetry == "symmetric")
    order = np.argsort(is_reverse, kind="stable")
    order = order[matrix.data[order] != 0]
    edge_index = np.stack([matrix.row[order], matrix.col[order]]).astype(np.int64)
    senders, receivers = edge_index
    fields = {} if field == "pattern" else {"weight": matrix.data[order].tolist()}
    yield Records(
        format="Matrix Market",
        table=Table([], [], 1, lambda _: f"the graph in {path.name}"),
        errors=[None],
        graphs=RawGraphs(np.array([node_count]), np.array([len(order)]), edge_index),
        edges=Table.from_columns(
            fields, len(order), lambda edge: f"entry ({senders[edge] + 1}, {receivers[edge] + 1}) of {path.name}"
        ),
        reverse_edge_mask=is_reverse[order],
        node_ids=range(1, node_count + 1),
        directed=not np.isin(receivers * node_count + senders, senders * node_count + receivers).all(),
    )


def _read_matrix(path: Path) -> tuple[coo_array, str, str]:
    """Returns the matrix at `path`, and the field and the symmetry that its banner declares."""
    lines = [line.strip().encode() for line in read_lines(path)]
    content = b"\n".join([*lines, b""])
    try:
        row_count, column_count, entry_count, layout, field, symmetry = mminfo(io.BytesIO(content))
        if row_count != column_count or field == "complex":
            raise InputError(
                f"{path.name} holds a {field} matrix of shape ({row_count}, {column_count}), but an adjacency "
                "matrix must be square and real."
            )
        check_node_count(row_count)
        listed_count = _count_entries(lines, layout, field, path)
        # SciPy allocates the declared size before it reads an entry.
        if layout == "array" and symmetry != "general":
            entry_count = row_count * (row_count + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        if listed_count != entry_count:
            raise InputError(f"{path.name} declares {entry_count:,} entries, but lists {listed_count:,}.")
        return coo_array(mmread(io.BytesIO(content), spmatrix=False)), field, symmetry
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path.name} is not a valid Matrix Market file: {str(error)[:200]}") from error


def _count_entries(lines: list[bytes], layout: str, field: str, path: Path) -> int:
    """Returns the number of entries in `lines`, after validating them: SciPy would read 1,5 as 1."""
    value = _INTEGER if "integer" in field else _REAL
    indices = rb"\d+\s+\d+"
    if layout == "array":
        pattern = re.compile(value)
    elif field == "pattern":
        pattern = re.compile(indices + rb"(?:\s.*)?")
    else:
        pattern = re.compile(indices + rb"\s+" + value)
    data_lines = ((number, line) for number, line in enumerate(lines, start=1) if line and not line.startswith(b"%"))
    next(data_lines, None)  # The size line.
    entry_count = 0
    for line_number, line in data_lines:
        if not pattern.fullmatch(line):
            raise InputError(
                f"line {line_number} of {path.name}: {quote_text(line.decode())} is not an entry of a matrix with "
                f"the format {layout} and the field {field}."
            )
        entry_count += 1
    return entry_count
