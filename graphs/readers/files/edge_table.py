"""Builds graphs from a table with a row for each edge, which may come from an edge list, CSV, Parquet or Excel."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.column import MISSING_MARKERS
from shardgraph.graphs.containers.raw_graphs import RawGraphs, check_node_count
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.shared.column_roles import are_node_ids, find_graph_id_column
from shardgraph.graphs.readers.shared.id_columns import (
    check_id_spellings,
    drop_columns,
    drop_summary_rows,
    normalize_ids,
    number_by_first_occurrence,
)


def convert_table(table: Table, endpoint_indices: Sequence[int], path: Path, options: ReadOptions) -> Records:
    """Returns the graph whose edges are the rows of `table`, or a graph for each value of its graph id column.

    Nodes are sorted by id, so that the order of the edges has no effect. A weight is a field and not a feature,
    because it may be the label.

    Args:
        table: The edges.
        endpoint_indices: The indices of the source and target columns.
        path: Names the file in messages.
        options: The options that the reader received.
    """
    table, notes = drop_summary_rows(table, endpoint_indices, options)
    columns = normalize_ids([table.get_column(index) for index in endpoint_indices], options)
    for column in columns:
        if "" in column.cells:
            raise column.make_cell_error({""}, "is empty, but an edge needs two nodes.")
    check_id_spellings(columns, options)
    node_ids = sorted({*columns[0].cells, *columns[1].cells}, key=lambda node_id: (len(node_id), node_id))
    index_by_id = {node_id: index for index, node_id in enumerate(node_ids)}
    edge_index = np.array([[index_by_id[node_id] for node_id in column.cells] for column in columns], np.int64)
    graph_column_index = find_graph_id_column(table, options) if table.row_count else None
    records = Records(
        format="an edge list",
        table=Table([], [], 1, lambda _: f"the graph in {path.name}"),
        errors=[None],
        graphs=RawGraphs(np.array([len(node_ids)]), np.array([table.row_count]), edge_index),
        edges=drop_columns(table, [*endpoint_indices, graph_column_index]),
        node_ids=node_ids,
        notes=notes,
    )
    if graph_column_index is not None:
        records = _group_by_graph(records, table, graph_column_index, path, options)
    check_node_count(int(records.graphs.n_node.max()))
    return records


def check_header(table: Table, endpoint_indices: Sequence[int], path: Path) -> None:
    """Raises `InputError` if the names of the endpoint columns of `table` are the ids of a first edge."""
    names = [table.names[index] for index in endpoint_indices]
    if are_node_ids(names, {cell for index in endpoint_indices for cell in table.get_column(index).cells}):
        raise InputError(
            f"The first row of {path.name} ({format_names(names)}) could be a header or an edge. "
            "Start the file with the header source,target."
        )


def _group_by_graph(records: Records, table: Table, column_index: int, path: Path, options: ReadOptions) -> Records:
    """Splits the one graph of `records` by the graph ids in column `column_index` of `table`."""
    assert records.edges and records.node_ids
    (graph_column,) = normalize_ids([table.get_column(column_index)], options)
    graph_ids, graph_of_edge = number_by_first_occurrence(graph_column)
    edge_order = np.argsort(graph_of_edge, kind="stable")
    graph_of_edge = graph_of_edge[edge_order]
    id_count = len(records.node_ids)
    endpoint_keys = graph_of_edge * id_count + records.graphs.edge_index[:, edge_order]
    node_keys = np.unique(endpoint_keys)
    n_node = np.bincount(node_keys // id_count)
    n_edge = np.bincount(graph_of_edge)
    edge_index = np.searchsorted(node_keys, endpoint_keys) - compute_offsets(n_node)[graph_of_edge]

    # A column with one value in each graph, such as a label or a split, is also a field of the graphs.
    edges = records.edges.take(edge_order)
    requested_keys = set(map(normalize_name, options.requested_fields))
    fields: dict[str, Sequence[Any]] = {graph_column.name: graph_ids}
    for index, name in enumerate(edges.names):
        values = _find_graph_values(edges, index, graph_of_edge.tolist(), len(graph_ids))
        key = normalize_name(name)
        if values and (key != "weight" or key in requested_keys):
            fields[name] = values
    graph_table = Table.from_columns(
        fields, len(graph_ids), lambda graph: f"graph {quote_text(graph_ids[graph])} of {path.name}"
    )
    return replace(
        records,
        table=replace(graph_table, decimal_comma=table.decimal_comma),
        errors=[None] * len(graph_ids),
        graphs=RawGraphs(n_node, n_edge, edge_index),
        edges=edges,
        node_ids=[records.node_ids[index] for index in (node_keys % id_count).tolist()],
        structural_fields=(graph_column.name,),
    )


def _find_graph_values(edges: Table, column_index: int, graph_of_edge: list[int], graph_count: int) -> list[Any] | None:
    """Returns each graph's value in column `column_index`, or None if one has several or most cells are missing."""
    values: list[Any] = [None] * graph_count
    value_count = 0
    for cell, graph in zip(edges.cells[column_index], graph_of_edge, strict=True):
        if cell is None or str(cell).strip() in MISSING_MARKERS:
            continue
        if values[graph] not in (None, cell):
            return None
        values[graph] = cell
        value_count += 1
    return values if 2 * value_count > edges.row_count else None
