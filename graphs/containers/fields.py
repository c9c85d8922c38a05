"""Lookup of a field in `Records` by name and field level.

A field level says what the field has one value for: each "graph", "node", "edge", "listed pair" (a node pair that the
source lists separately from its edges) or "pair" (every node pair, that is, a matrix).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text, suggest_closest_name
from shardgraph.graphs.containers.list_cells import has_text_lists, parse_list_cells
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.records import Records, make_item_locator
from shardgraph.graphs.containers.table import Table

TASK_LEVEL_BY_FIELD_LEVEL = {"graph": "graph", "node": "node", "edge": "pair", "listed pair": "pair", "pair": "pair"}
"""The value of `data.level` for a target at each field level."""
FIELD_LEVELS = tuple(TASK_LEVEL_BY_FIELD_LEVEL)


class Field(NamedTuple):
    """A column of a table, with its field level."""

    field_level: str
    table: Table
    """Has one row for each graph, node, edge or pair, according to the field level."""
    column_index: int
    """The index of the column in `table`."""


def find_field(records: Records, name: str, field_levels: Sequence[str] = FIELD_LEVELS) -> Field | None:
    """Returns the field `name` of `records` at one of `field_levels`, or None.

    A list or a matrix in each record counts as a field of the record's nodes, edges or pairs.
    """
    if "graph" not in field_levels and records.table.find_column(name) is not None:
        records = parse_list_field(records, name)
    graph_table = records.valid_table
    column_index = graph_table.find_column(name)
    if column_index is not None:
        field_level = _infer_field_level(records, graph_table.cells[column_index], field_levels)
        if field_level == "graph":
            return Field(field_level, graph_table, column_index)
        if field_level:
            return Field(field_level, _explode_column(records, column_index, field_level), 0)

    tables = {"node": records.nodes, "listed pair": records.pair_fields, "edge": records.edges}
    for field_level, table in tables.items():
        if table and field_level in field_levels and (column_index := table.find_column(name)) is not None:
            return Field(field_level, table, column_index)
    return None


def parse_list_field(records: Records, name: str, *, is_list: bool = False, requires_brackets: bool = False) -> Records:
    """Returns `records` with lists in the field `name`, if its cells are lists that are written as text.

    Args:
        records: The records, which need not have the field.
        name: The name of the field.
        is_list: Whether the field is known to hold lists, so that its cells are not examined first.
        requires_brackets: Whether separated numbers without brackets remain text.
    """
    for attribute in ("table", "nodes", "pair_fields", "edges"):
        table: Table | None = getattr(records, attribute)
        if not table or (column_index := table.find_column(name)) is None:
            continue
        if is_list or has_text_lists(table.cells[column_index], requires_brackets=requires_brackets):
            cells = list(table.cells)
            cells[column_index] = parse_list_cells(cells[column_index])
            changes: dict[str, Any] = {attribute: replace(table, cells=cells)}
            records = replace(records, **changes)
    return records


def require_field(records: Records, name: str, field_levels: Sequence[str], role: str) -> Field:
    """Returns the field `name` of `records` at one of `field_levels`, or raises an error that names its `role`."""
    if field := find_field(records, name, field_levels):
        return field
    if field := find_field(records, name):
        raise InputError(
            f"The {role} {quote_text(name)} has a value for each {field.field_level}, not each {field_levels[-1]}."
        )
    raise make_missing_column_error(name, role, records.field_names)


def get_field_levels(task_level: str | None) -> list[str]:
    """Returns the field levels that belong to `task_level`, or all of them if it is None."""
    return [level for level in FIELD_LEVELS if task_level in (None, TASK_LEVEL_BY_FIELD_LEVEL[level])]


def make_missing_column_error(name: str, role: str, column_names: Sequence[str]) -> InputError:
    """Returns the error for a column `name`, needed as `role`, that is not among `column_names`."""
    available = f"The columns are {format_names(column_names)}." if column_names else "The data has no named columns."
    return InputError(
        f"There is no column {quote_text(name)} for the {role}.{suggest_closest_name(name, column_names)} {available}"
    )


def drop_reverse_edges(records: Records, field: Field) -> Table:
    """Returns the table of `field`, without the reverse edges that the reader added to `records`."""
    if field.field_level != "edge" or records.reverse_edge_mask is None:
        return field.table
    return field.table.take(np.flatnonzero(~records.reverse_edge_mask))


def get_field_pairs(records: Records, field_level: str) -> PairIndex:
    """Returns the node pair of each row that the source of `records` lists for a field at `field_level`."""
    graphs = records.graphs
    if field_level == "edge":
        return PairIndex(graphs.n_edge, graphs.edge_index).select_pairs(records.source_edge_mask)
    if field_level == "pair":
        return PairIndex.make_all_pairs(graphs.n_node)
    return records.pairs or PairIndex.make_empty(records.valid_table.row_count)


def explode_list_fields(records: Records, field_level: str) -> Table:
    """Returns, exploded, the fields for which all `records` hold a list with one value per item at `field_level`."""
    graph_table = records.valid_table
    expected_lengths = _get_list_lengths(records, field_level).tolist()
    columns = {
        graph_table.names[column_index]: _explode_column(records, column_index, field_level).cells[0]
        for column_index, cells in enumerate(graph_table.cells)
        if [len(cell) if isinstance(cell, list) else -1 for cell in cells] == expected_lengths
        and sum(expected_lengths) > len(expected_lengths)
        and (field_level != "pair" or _are_square_matrices(records, cells))
    }
    row_count = len(next(iter(columns.values()), ()))
    return Table.from_columns(columns, row_count, str)


def _get_list_lengths(records: Records, field_level: str) -> np.ndarray:
    """Returns the length that each record's outermost list has at `field_level`."""
    return records.graphs.n_edge if field_level == "edge" else records.graphs.n_node


def _infer_field_level(records: Records, cells: Sequence[Any], field_levels: Sequence[str]) -> str | None:
    """Returns the one of `field_levels` that fits the shapes of `cells`, which has one cell per graph."""
    if not any(isinstance(cell, list) for cell in cells):
        return "graph" if "graph" in field_levels else None
    n_node = records.graphs.n_node
    n_edge = records.graphs.n_edge
    if (
        "pair" in field_levels
        and _are_square_matrices(records, cells)
        and ("node" not in field_levels or are_counts_distinctive(n_node))
    ):
        return "pair"
    if "graph" not in field_levels:
        return next((level for level in ("node", "edge", "pair") if level in field_levels), None)
    if "node" in field_levels and _do_lengths_match(cells, n_node):
        return "node"
    if "edge" in field_levels and _do_lengths_match(cells, n_edge) and are_counts_distinctive(n_edge):
        return "edge"
    return "graph"


def are_counts_distinctive(counts: np.ndarray) -> bool:
    """Returns False if several graphs all have the same count, since lists of that length could also be vectors."""
    return len(counts) == 1 or bool(np.ptp(counts))


def _do_lengths_match(cells: Sequence[Any], counts: np.ndarray) -> bool:
    """Compares list lengths with `counts` by majority, so that one list of the wrong length is reported as such."""
    lengths = [(len(cell), count) for cell, count in zip(cells, counts.tolist(), strict=True) if isinstance(cell, list)]
    matches = [actual == expected for actual, expected in lengths]
    actual_lengths = {actual for actual, _ in lengths}
    if len(actual_lengths) == 1:
        return all(matches) and actual_lengths.pop() > 1
    return 2 * sum(matches) >= len(matches) > 0


def _are_square_matrices(records: Records, cells: Sequence[Any]) -> bool:
    first_rows = [cell[0] if isinstance(cell, list) and cell else None for cell in cells]
    return _do_lengths_match(cells, records.graphs.n_node) and _do_lengths_match(first_rows, records.graphs.n_node)


def _explode_column(records: Records, column_index: int, field_level: str) -> Table:
    """Converts a column with one list per graph into a table with one row per item at `field_level`."""
    graph_table = records.valid_table
    name = graph_table.names[column_index]
    lengths = _get_list_lengths(records, field_level)
    is_matrix = field_level == "pair"

    def validate_list(cell: Any, row: int, length: int) -> list[Any]:
        if cell is not None and (not isinstance(cell, list) or len(cell) != length):
            expected = f"{length} rows of {length} values" if is_matrix else f"{length} values"
            raise InputError(
                f"{graph_table.format_location(row)}: {quote_text(name)} needs {expected}, one for each {field_level}."
            )
        return cell or [None] * length

    item_cells: list[Any] = []
    for row, (cell, length) in enumerate(zip(graph_table.cells[column_index], lengths.tolist(), strict=True)):
        values = validate_list(cell, row, length)
        if is_matrix:
            values = [value for matrix_row in values for value in validate_list(matrix_row, row, length)]
        item_cells += values
    format_location = make_item_locator(field_level, lengths**2 if is_matrix else lengths, graph_table.format_location)
    return Table([name], [item_cells], len(item_cells), format_location)
