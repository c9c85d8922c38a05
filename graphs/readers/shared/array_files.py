"""Parsing and validation for formats that concatenate all graphs into arrays: NPZ, OGB and TU."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.raw_graphs import MAX_NODES, cast_feature_values
from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.segments import make_segment_lookup
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS
from shardgraph.graphs.readers.shared.file_io import Locator, read_lines


class NumericFile:
    """A file of comma-separated numbers without a header, which is read sequentially."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._lines = filter(str.strip, read_lines(path))
        self._rows_read = 0

    def read_rows(self, row_count: int | None = None) -> np.ndarray:
        """Returns the next `row_count` rows, or all remaining rows, with shape [rows, columns].

        The dtype is integer if the first row has no decimal point and all values are integers.
        """
        lines = list(islice(self._lines, row_count))
        if row_count is not None and len(lines) < row_count:
            raise InputError(
                f"{self._name} ends after {self._rows_read + len(lines):,} rows, fewer than the other files need."
            )
        try:
            values = np.loadtxt(lines, delimiter=",", ndmin=2, comments=None) if lines else np.zeros((0, 0))
        except ValueError as error:
            offset_note = f" (counted after row {self._rows_read:,})" if self._rows_read else ""
            raise InputError(f"{self._name} must hold comma-separated numbers: {error}{offset_note}") from error
        self._rows_read += len(lines)
        return cast_feature_values(values, not lines or "." not in lines[0])

    def read_integers(self, column_count: int, row_count: int | None = None) -> Int[np.ndarray, "rows columns"]:
        """Returns the next `row_count` rows, or all remaining rows, each of `column_count` integers."""
        values = cast_feature_values(self.read_rows(row_count), True)
        if values.size and (values.dtype.kind != "i" or values.shape[1] != column_count):
            raise InputError(f"{self._name} must have {column_count} integer(s) on each line.")
        return values.reshape(-1, column_count)

    def check_exhausted(self) -> None:
        """Raises `InputError` if unread rows remain."""
        if next(self._lines, None) is not None:
            raise InputError(
                f"{self._name} has more than the {self._rows_read:,} rows that the other files account for."
            )


class LabelFile:
    """A file with one label, or several comma-separated labels, on each line. An empty line is a missing label."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._name = path.name
        lines = read_lines(path)
        # A comma at the end of every line is no missing label.
        if options.version >= 2 and all(line.rstrip().endswith(",") for line in filter(str.strip, read_lines(path))):
            lines = (line.rstrip().removesuffix(",") for line in lines)
        self._labels: Iterator[str | list[str]] = map(self._parse_line, lines)

    def read_rows(self, row_count: int) -> list[str | list[str]]:
        """Returns the labels of the next `row_count` lines, as text."""
        labels = list(islice(self._labels, row_count))
        if len(labels) < row_count:
            raise InputError(f"{self._name} has fewer rows than the other files need.")
        return labels

    def check_exhausted(self) -> None:
        """Raises `InputError` if unread labels remain."""
        if any(self._labels):
            raise InputError(f"{self._name} has more rows than the other files account for.")

    @staticmethod
    def _parse_line(line: str) -> str | list[str]:
        cells = [cell.strip('" \n') for cell in line.split(",")]
        return cells if len(cells) > 1 else cells[0]


def get_label_name(options: ReadOptions) -> str:
    """Returns the field name for labels that the format leaves unnamed: "y" if `options` names it, else "label"."""
    return "y" if "y" in options.requested_fields else "label"


def check_graph_sizes(n_node: np.ndarray, n_edge: np.ndarray, format_location: Locator) -> None:
    """Raises `InputError` for the first graph whose `n_node` or `n_edge` is out of range."""
    invalid_graphs = np.flatnonzero((n_node < 1) | (n_node > MAX_NODES) | (n_edge < 0))
    if invalid_graphs.size:
        graph = int(invalid_graphs[0])
        raise InputError(
            f"{format_location(graph)} has {n_node[graph]:,} nodes and {n_edge[graph]:,} edges; "
            f"a graph has from 1 to {MAX_NODES:,} nodes."
        )


def check_edge_index(edge_index: np.ndarray, n_node: np.ndarray, n_edge: np.ndarray, format_location: Locator) -> None:
    """Raises `InputError` if `edge_index`, which is local to each graph, is out of range. JAX would clamp it."""
    invalid_edges = np.flatnonzero(((edge_index < 0) | (edge_index >= n_node.repeat(n_edge))).any(axis=0))
    if invalid_edges.size:
        edge = int(invalid_edges[0])
        graph = make_segment_lookup(n_edge)(edge)
        raise InputError(
            f"{format_location(graph)} has an edge from node {edge_index[0, edge]} to node {edge_index[1, edge]}, "
            f"but its nodes are numbered from 0 to {n_node[graph] - 1}."
        )


def make_split_column(
    split_indices: Iterable[tuple[str, np.ndarray]], item_count: int, source: str, first_index: int = 0
) -> list[str]:
    """Returns the split name of each graph or node, or "" for one that is in no split.

    Args:
        split_indices: The name of each split, and the indices of its members.
        item_count: Number of graphs or nodes.
        source: Names the input in messages.
        first_index: The index of the first item, if they are a chunk of the source.
    """
    column = np.full(item_count, "", object)
    for split, source_indices in split_indices:
        indices = source_indices - first_index
        if ((indices < 0) | (indices >= item_count)).any():
            raise InputError(f"The {split} split of {source} has an index outside 0 to {item_count - 1}.")
        overlap = indices[column[indices] != ""]
        if overlap.size:
            raise InputError(f"{source} puts item {first_index + overlap[0]} in both {column[overlap[0]]} and {split}.")
        column[indices] = split
    return column.tolist()


def pop_split_columns(arrays: dict[str, Any], item_count: int, source: str = "the graph") -> dict[str, Sequence[str]]:
    """Removes arrays such as `train_mask`, `val_idx` and `idx_test` from `arrays`, and converts them to columns.

    Args:
        arrays: Arrays by name.
        item_count: Number of graphs or nodes.
        source: Names the input in messages.

    Returns:
        The column `split`, or `split_0`, `split_1` and so on if the masks hold several folds.
    """
    fold_indices: dict[str, list[np.ndarray]] = {}
    for key in list(arrays):
        split_name, _, suffix = key.lower().partition("_")
        if split_name == "idx":
            split_name, suffix = suffix, split_name
        if split_name not in SPLIT_BY_ALIAS or suffix not in ("mask", "masks", "idx", "index", "indices"):
            continue
        split = SPLIT_BY_ALIAS[split_name]
        values = np.asarray(arrays.pop(key))
        if not suffix.startswith("mask"):
            fold_indices[split] = [values.astype(np.int64).ravel()]
            continue
        masks = values.T if values.ndim == 2 and values.shape[1] != item_count else np.atleast_2d(values)
        if masks.ndim != 2 or masks.shape[1] != item_count:
            raise InputError(f"{key} in {source} has shape {values.shape}, but needs an axis of size {item_count:,}.")
        fold_indices[split] = list(map(np.flatnonzero, masks))

    fold_count = max(map(len, fold_indices.values()), default=0)
    columns: dict[str, Sequence[str]] = {}
    for fold in range(fold_count):
        split_indices = [(split, folds[fold % len(folds)]) for split, folds in fold_indices.items()]
        name = "split" if fold_count == 1 else f"split_{fold}"
        columns[name] = make_split_column(split_indices, item_count, source)
    return columns
