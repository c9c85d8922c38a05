"""Validates graphs one at a time, and packs them into `Records`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import psutil
from jaxtyping import Int
from scipy import sparse

from shardgraph.common.errors import InputError, RecordError, quote_text
from shardgraph.graphs.containers.compact_columns import Matrix, estimate_column_bytes, split_matrix
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import (
    MAX_NODES,
    Features,
    RawGraphs,
    cast_feature_values,
    find_overflowing_row,
    flatten_rows,
)
from shardgraph.graphs.containers.records import Records, make_item_locator
from shardgraph.graphs.containers.table import Table, make_component_names, normalize_name
from shardgraph.graphs.readers.shared.file_io import Locator

PAIR_INDEX_FIELD = "edge_label_index"
PAIR_LABEL_FIELD = "edge_label"


class _FeatureMatrix(NamedTuple):
    values: Matrix
    integer_columns: Sequence[int]
    """The columns that were written without a decimal point, which a float array does not record."""


@dataclass(frozen=True, slots=True)
class ValidatedGraph:
    """A graph whose indices are in range and whose features have a row for each node or edge."""

    node_count: int
    edge_index: Int[np.ndarray, "2 edges"]
    node_features: dict[str, _FeatureMatrix] = field(default_factory=dict)
    edge_features: dict[str, _FeatureMatrix] = field(default_factory=dict)


def validate_graph(
    num_nodes: Any, edge_index: Any, node_features: Mapping[str, Any], edge_features: Mapping[str, Any]
) -> ValidatedGraph:
    """Validates one graph, given as lists or arrays. JAX would silently clamp an index that is out of range.

    Args:
        num_nodes: Number of nodes. If None, the length of a node feature, or else the largest index plus one.
        edge_index: Senders and receivers, with shape [2, edges] and numbered from 0.
        node_features: A value or a row of values for each node, by feature name. It may be a SciPy sparse matrix.
        edge_features: A value or a row of values for each edge, by feature name.

    Raises:
        RecordError: The graph is invalid.
    """
    edges = _parse_edge_index(edge_index)
    node_matrices = {name: _parse_feature(name, values) for name, values in node_features.items()}
    edge_matrices = {name: _parse_feature(name, values) for name, values in edge_features.items()}
    min_index = int(edges.min()) if edges.size else 0
    max_index = int(edges.max()) if edges.size else -1
    if num_nodes is None:
        num_nodes = next((matrix.values.shape[0] for matrix in node_matrices.values()), max_index + 1)
    node_count = _parse_node_count(num_nodes)
    if min_index < 0 or max_index >= node_count:
        invalid_index = min_index if min_index < 0 else max_index
        hint = ". If they are numbered from 1, subtract 1" if min_index > 0 and max_index == node_count else ""
        raise RecordError(
            f"an edge ends at node {invalid_index}, but the nodes are numbered from 0 to {node_count - 1}{hint}"
        )
    for matrices, row_count, level in ((node_matrices, node_count, "nodes"), (edge_matrices, edges.shape[1], "edges")):
        for name, matrix in matrices.items():
            if matrix.values.shape[0] != row_count:
                raise RecordError(f"{name} has {matrix.values.shape[0]} rows for {row_count} {level}")
    return ValidatedGraph(node_count, edges.astype(np.int64, copy=False), node_matrices, edge_matrices)


def make_one_based_error(location: str) -> InputError:
    """Returns the error for the graph at `location`, whose node count is not declared and whose edges omit node 0."""
    return InputError(
        f"{location}: no edge uses node 0, so the nodes may be numbered from 1, but edge_index must be numbered "
        "from 0. Subtract 1 from each index or, if node 0 is isolated, add num_nodes."
    )


def pack_graphs(format_name: str, table: Table, graphs_or_errors: Sequence[ValidatedGraph | str]) -> Records:
    """Concatenates validated graphs into `Records`.

    Args:
        format_name: Names the format in messages.
        table: The fields of each record.
        graphs_or_errors: For each row of `table`, its graph or the reason that it has none.
    """
    valid_rows = [row for row, item in enumerate(graphs_or_errors) if isinstance(item, ValidatedGraph)]
    graphs = [item for item in graphs_or_errors if isinstance(item, ValidatedGraph)]
    errors = [None if isinstance(item, ValidatedGraph) else item for item in graphs_or_errors]
    n_node = np.array([graph.node_count for graph in graphs], np.int64)
    n_edge = np.array([graph.edge_index.shape[1] for graph in graphs], np.int64)
    if n_node.sum() >= 2**31:
        raise InputError(f"The graphs have {n_node.sum():,} nodes in total; the limit is {2**31 - 1:,}.")

    def format_location(graph: int) -> str:
        return table.format_location(valid_rows[graph])

    edge_index = np.concatenate([np.zeros((2, 0), np.int64), *(graph.edge_index for graph in graphs)], axis=1)
    node_features = _concatenate_features(
        {index: graph.node_features for index, graph in enumerate(graphs)}, format_location, is_compact=True
    )
    edge_features = _concatenate_features(
        {index: graph.edge_features for index, graph in enumerate(graphs) if graph.edge_index.size},
        format_location,
        is_compact=False,
    )
    raw_graphs = RawGraphs(n_node, n_edge, edge_index, node_features, edge_features)
    return _extract_labeled_pairs(Records(format_name, table, errors, raw_graphs))


def _extract_labeled_pairs(records: Records) -> Records:
    """Moves PyG's fields `edge_label_index` and `edge_label`, for pairs that need not be edges, to `records.pairs`."""
    table = records.valid_table
    index_column = table.find_column(PAIR_INDEX_FIELD)
    if index_column is None:
        return records
    label_column = table.find_column(PAIR_LABEL_FIELD)
    pair_indices: list[np.ndarray] = []
    labels: list[Any] = []
    for row, node_count in enumerate(records.graphs.n_node.tolist()):
        try:
            pair_index = validate_graph(node_count, table.cells[index_column][row] or [], {}, {}).edge_index
        except RecordError as error:
            raise InputError(f"{table.format_location(row)}: in {PAIR_INDEX_FIELD}, {error}.") from None
        pair_count = pair_index.shape[1]
        row_labels = None if label_column is None else table.cells[label_column][row]
        if row_labels is not None and (not isinstance(row_labels, list) or len(row_labels) != pair_count):
            raise InputError(
                f"{table.format_location(row)}: {PAIR_LABEL_FIELD} needs {pair_count} values, one for each listed pair."
            )
        pair_indices.append(pair_index)
        labels += row_labels or [None] * pair_count
    pair_counts = np.array([pair_index.shape[1] for pair_index in pair_indices], np.int64)
    columns = {} if label_column is None else {PAIR_LABEL_FIELD: labels}
    return replace(
        records,
        table=records.table.select_columns(
            set(map(normalize_name, table.names)) - {PAIR_INDEX_FIELD, PAIR_LABEL_FIELD}
        ),
        pairs=PairIndex(pair_counts, np.hstack([np.zeros((2, 0), np.int64), *pair_indices])),
        pair_fields=Table.from_columns(
            columns, len(labels), make_item_locator("listed pair", pair_counts, table.format_location)
        ),
    )


def _parse_node_count(value: Any) -> int:
    try:
        node_count = int(value)
        if not float(value).is_integer() or isinstance(value, bool):
            raise ValueError(value)
    except (TypeError, ValueError, OverflowError):
        raise RecordError(f"num_nodes is {quote_text(str(value))}, which is not an integer") from None
    if node_count > MAX_NODES:
        raise RecordError(f"the graph has {node_count:,} nodes, numbered from 0; the limit is {MAX_NODES:,}")
    if node_count < 1:
        raise RecordError("the graph has no nodes")
    return node_count


def _parse_numeric_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "if" else array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise RecordError(f"{name} must hold numbers, in rows of equal length") from None


def _parse_edge_index(values: Any) -> np.ndarray:
    edge_index = _parse_numeric_array("edge_index", values)
    if edge_index.size == 0:
        return np.zeros((2, 0), np.int64)
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise RecordError(
            f"edge_index must be two lists, of senders and of receivers, but has shape {edge_index.shape}"
        )
    if edge_index.dtype.kind == "f" and not (np.isfinite(edge_index) & (edge_index == np.round(edge_index))).all():
        raise RecordError("edge_index must hold integers")
    return edge_index


def _parse_feature(name: str, values: Any) -> _FeatureMatrix:
    is_sparse = sparse.issparse(values)
    if is_sparse and values.dtype.kind not in "iubf":
        raise RecordError(f"{name} must hold real numbers, but its dtype is {values.dtype}")
    if is_sparse and estimate_column_bytes(values, is_compact=True) > psutil.virtual_memory().total:
        raise RecordError(f"{name} has shape {values.shape}, more than this machine's memory holds")
    array = values if is_sparse else _parse_numeric_array(name, values)
    if array.ndim == 0:
        raise RecordError(f"{name} must be a list")
    array = flatten_rows(array)
    if array.dtype.kind in "iu" or (not is_sparse and np.asarray(values[:1]).dtype.kind == "u"):
        return _FeatureMatrix(array, range(array.shape[1]))
    if find_overflowing_row(array) is not None:
        raise RecordError(f"{name} has a value that is infinite or too large")
    first_row = np.ravel(np.array(values[:1], dtype=object)) if isinstance(values, list) else ()
    return _FeatureMatrix(array, [column for column, value in enumerate(first_row) if type(value) is int])


def _concatenate_features(
    by_graph: dict[int, dict[str, _FeatureMatrix]], format_location: Locator, *, is_compact: bool
) -> Features:
    """Concatenates the matrices of `by_graph`, which is keyed by graph index, and splits them into named columns.

    `is_compact` is the argument of `split_matrix`.
    """
    features: Features = {}
    for name in sorted({name for matrices in by_graph.values() for name in matrices}):
        widths = {
            graph: matrices[name].values.shape[1] if name in matrices else 0 for graph, matrices in by_graph.items()
        }
        first_graph, expected_width = next(iter(widths.items()))
        for graph, width in widths.items():
            if width != expected_width:
                raise InputError(
                    f"{format_location(graph)}: {name} has {width} columns, "
                    f"but it has {expected_width} at {format_location(first_graph)}."
                )
        feature_matrices = [matrices[name] for matrices in by_graph.values() if name in matrices]
        integer_columns = {column for matrix in feature_matrices for column in matrix.integer_columns}
        columns = split_matrix(_stack_matrices([matrix.values for matrix in feature_matrices]), is_compact=is_compact)
        for column, column_name in enumerate(make_component_names(name, expected_width)):
            features[column_name] = cast_feature_values(columns[column], column in integer_columns)
    return features


def _stack_matrices(matrices: Sequence[Matrix]) -> Matrix:
    """Returns the rows of all `matrices`. The result is sparse if any of them is."""
    if len(matrices) == 1:
        return matrices[0]
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    # SciPy does not support float16.
    return sparse.vstack(
        [sparse.csr_array(matrix.astype(np.promote_types(matrix.dtype, np.int16))) for matrix in matrices], "csr"
    )
