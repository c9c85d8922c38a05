"""The rows of a table of predictions: one per record, or one per node or pair."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.containers.fields import Field, drop_reverse_edges, explode_list_fields
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.prediction_inputs import OMITTED, PredictionInputs
from shardgraph.graphs.writers.likely_pairs import LIKELY_PAIR

_BLOCK_ROW_COUNT = 2**15

type ColumnRole = Literal["key", "input", "numeric_output", "text_output"]
type _NamedColumns = Iterable[tuple[str, Sequence[Any] | np.ndarray]]


class OutputColumn(NamedTuple):
    """One column of a block of rows."""

    name: str
    role: ColumnRole
    """If two names collide, only the column with the role "input" is renamed."""
    cells: list[str]


def iterate_row_blocks(inputs: PredictionInputs, predictions: Mapping[str, np.ndarray]) -> Iterator[list[OutputColumn]]:
    """Yields the table in blocks of rows. A valid record has one row per item, and an invalid record has one row.

    Args:
        inputs: The records, whose keys and scalar fields are copied to the table.
        predictions: The output columns, with one value per item (graph, node or pair) of the valid records.
    """
    item_count = len(inputs.graphs.labels)
    for name, values in predictions.items():
        if len(values) != item_count:
            raise ValueError(f"predictions[{name!r}] has {len(values)} values, but there are {item_count} items.")
    record_indices, item_indices, prediction_indices = _compute_row_indices(inputs)
    item_keys, item_fields = _get_item_columns(inputs)
    groups: list[tuple[ColumnRole, _NamedColumns, np.ndarray]] = [
        ("key", inputs.records.key_columns.items(), record_indices),
        ("key", item_keys, item_indices),
        ("input", list(_iterate_scalar_fields(inputs.records.table)), record_indices),
        ("input", item_fields, item_indices),
    ]
    for name, values in predictions.items():
        role: ColumnRole = "numeric_output" if values.dtype.kind == "f" else "text_output"
        groups.append((role, [(name, values)], prediction_indices))
    groups.append(("text_output", [("error", inputs.errors)], record_indices))
    if inputs.warnings is not None:
        groups.append(("text_output", [("warning", inputs.warnings)], item_indices))

    # Without rows there is still one empty block, which defines the header.
    for start in range(0, max(len(record_indices), 1), _BLOCK_ROW_COUNT):
        block = []
        for role, columns, indices in groups:
            block_indices = indices[start : start + _BLOCK_ROW_COUNT].tolist()
            for name, cells in columns:
                texts = [convert_to_text(cells[index]) if index >= 0 else "" for index in block_indices]
                block.append(OutputColumn(name, role, texts))
        yield block


def _compute_row_indices(inputs: PredictionInputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, for each row, the index of its record, of its item in `inputs.parsed_graphs` and of its prediction.

    The last two are -1 in the row of an invalid record, or of a record without likely pairs.
    """
    is_valid = np.array([error is None for error in inputs.errors], bool)
    row_counts = np.ones(len(is_valid), np.int64)
    row_counts[is_valid] = inputs.graphs.n_item
    has_items = is_valid & (row_counts > 0)
    if inputs.item_type == LIKELY_PAIR:
        row_counts = np.maximum(row_counts, 1)
    row_counts[[error == OMITTED for error in inputs.errors]] = 0
    record_indices = np.arange(len(row_counts)).repeat(row_counts)
    has_prediction = has_items.repeat(row_counts)
    prediction_indices = np.where(has_prediction, has_prediction.cumsum() - 1, -1)
    is_valid_item = np.isin(inputs.parsed_graphs.ids, inputs.graphs.ids).repeat(inputs.parsed_graphs.n_item)
    item_indices = np.full(len(record_indices), -1)
    item_indices[has_prediction] = np.flatnonzero(is_valid_item)
    return record_indices, item_indices, prediction_indices


def _get_item_columns(inputs: PredictionInputs) -> tuple[_NamedColumns, _NamedColumns]:
    """Returns the user's ids of the nodes or pairs of `inputs`, and their other fields."""
    records, item_type = inputs.records, inputs.item_type
    tables: list[Table | None] = (
        [explode_list_fields(records, item_type)] if item_type in ("node", "edge", "pair") else []
    )
    keys: _NamedColumns = []
    if item_type == "node":
        keys = [] if records.id_field else [("node", records.get_node_ids())]
        tables = [records.nodes, *tables]
    elif inputs.parsed_graphs.pairs:
        keys = list(zip(("source", "target"), inputs.get_pair_node_ids(), strict=True))
        if item_type == "edge":
            edge_tables = [table for table in (records.edges, *tables) if table and table.names]
            tables = [drop_reverse_edges(records, Field(item_type, table, 0)) for table in edge_tables]
        elif item_type == "listed pair":
            tables = [records.pair_fields]
    return keys, [field for table in tables for field in _iterate_scalar_fields(table)]


def _iterate_scalar_fields(table: Table | None) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields the name and the cells of each scalar column of `table`. A list of one value, as `y` often is, counts."""
    if not table:
        return
    for name, column in zip(table.names, table.cells, strict=True):
        cells = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in column]
        if not any(isinstance(cell, list | dict) for cell in cells):
            yield name, cells
