"""Reads graphs from tables of nodes and edges, with optional tables of graphs, node pairs and node features."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Int

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.column import Column, is_number
from shardgraph.graphs.containers.compact_columns import SparseColumn, should_store_sparse
from shardgraph.graphs.containers.fields import make_missing_column_error
from shardgraph.graphs.containers.list_cells import has_text_lists, parse_list_cells
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import MAX_NODES, Features, RawGraphs
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.containers.table import Table, make_component_names, normalize_name
from shardgraph.graphs.readers.directories.dgl_metadata import TableSpec, has_metadata, read_metadata
from shardgraph.graphs.readers.shared.column_roles import ENDPOINT_NAMES, find_endpoint_columns, find_graph_id_column
from shardgraph.graphs.readers.shared.file_io import find_file
from shardgraph.graphs.readers.shared.id_columns import (
    drop_columns,
    drop_summary_rows,
    normalize_ids,
    number_by_first_occurrence,
)
from shardgraph.graphs.readers.tabular import read_table
from shardgraph.graphs.readers.tabular.delimited import read_matrix
from shardgraph.graphs.sources.formats import DELIMITED_SUFFIXES, TABLE_SUFFIXES

LAYOUT = "nodes.csv and edges.csv, or DGL's meta.yaml"
_ID_NAMES = ("node", "node_id", "id")
_FEATURE_NAMES = {"node_feat": ("node_feat", "feat", "features"), "edge_attr": ("edge_attr", "edge_feat", "feat")}


@dataclass
class _IdTable:
    """A table of nodes, edges, pairs or graphs, with its id columns."""

    path: Path
    table: Table
    notes: tuple[str, ...]
    id_indices: list[int]
    """The index of the column of node ids, or those of the source and the target. It is empty for graphs."""
    graph_id_index: int | None
    ids: Sequence[Column] = ()
    """The normalized columns at `id_indices`."""
    graph_ids: Column | None = None
    """The normalized column at `graph_id_index`."""


def can_read(directory: Path) -> bool:
    """Returns whether `directory` has a table of nodes or of edges."""
    return any(find_file(directory, [stem], TABLE_SUFFIXES) for stem in ("nodes", "edges")) or has_metadata(directory)


def read(directory: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graph in `directory`, or a graph for each graph id, as one chunk."""
    tables = _read_tables(_find_tables(directory, options), options)
    nodes = tables["node"]
    graph_table, graph_of_node = _assign_nodes_to_graphs(nodes, tables.get("graph"), directory)
    n_node = np.bincount(graph_of_node, minlength=graph_table.row_count)
    if not 0 < n_node.max(initial=0) <= MAX_NODES:
        raise InputError(f"{nodes.path.name} has {n_node.max(initial=0):,} nodes; a graph has from 1 to {MAX_NODES:,}.")
    # The tables need not list nodes and edges graph by graph.
    node_order = np.argsort(graph_of_node, kind="stable")
    local_node_index = np.empty_like(node_order)
    local_node_index[node_order] = compute_local_indices(n_node)

    def group_pairs(pairs: _IdTable) -> tuple[PairIndex, Table]:
        node_rows = _look_up_nodes(pairs, nodes, graph_of_node)
        graph_of_pair = graph_of_node[node_rows[0]]
        order = np.argsort(graph_of_pair, kind="stable")
        counts = np.bincount(graph_of_pair, minlength=len(n_node))[n_node > 0]
        fields = drop_columns(pairs.table, [*pairs.id_indices, pairs.graph_id_index])
        return PairIndex(counts, local_node_index[node_rows[:, order]]), _reorder_rows(fields, order)

    edges, edge_fields = group_pairs(tables["edge"])
    pairs, pair_fields = group_pairs(tables["pair"]) if "pair" in tables else (None, None)
    node_fields = _reorder_rows(nodes.table, node_order)
    edge_features, edge_fields = _pop_features(edge_fields, "edge_attr", options)
    if features_path := find_file(directory, ["features"], DELIMITED_SUFFIXES):
        node_features = _read_features(features_path, node_order)
    else:
        node_features, node_fields = _pop_features(node_fields, "node_feat", options)
    id_name = nodes.ids[0].name
    yield Records(
        format="node and edge tables",
        table=graph_table,
        errors=[None if node_count else "the graph has no nodes" for node_count in n_node],
        graphs=RawGraphs(n_node[n_node > 0], edges.counts, edges.node_indices, node_features, edge_features),
        nodes=node_fields if nodes.graph_ids is None else _drop_column(node_fields, nodes.graph_ids.name),
        edges=edge_fields,
        pairs=pairs,
        pair_fields=pair_fields,
        node_ids=[nodes.ids[0].cells[row] for row in node_order.tolist()],
        id_field=id_name,
        structural_fields=(id_name, *(table.graph_ids.name for table in tables.values() if table.graph_ids)),
        notes=tuple(note for table in tables.values() for note in table.notes),
    )


def _find_tables(directory: Path, options: ReadOptions) -> dict[str, TableSpec]:
    """Returns the tables of `directory` by level: "node", "edge", and optionally "pair" and "graph"."""
    levels = ("node", "edge", "pair", "graph") if options.version >= 2 else ("node", "edge", "pair")
    specs = {
        level: TableSpec(path) for level in levels if (path := find_file(directory, [f"{level}s"], TABLE_SUFFIXES))
    }
    if options.version >= 2 and has_metadata(directory):
        specs |= read_metadata(directory)
    if "node" not in specs or "edge" not in specs:
        raise InputError(f"The directory {directory} has no {'edges' if 'node' in specs else 'nodes'}.csv.")
    return specs


def _read_tables(specs: dict[str, TableSpec], options: ReadOptions) -> dict[str, _IdTable]:
    """Reads the tables of `specs`, without summary rows and with each id written in one way."""
    tables = {level: _read_id_table(spec, level, options) for level, spec in specs.items()}
    nodes = tables["node"]
    node_ids = set(nodes.table.get_column(nodes.id_indices[0]).cells)
    endpoint_ids: set[str] = set()
    for level in ("edge", "pair"):
        if pairs := tables.get(level):
            _check_pair_header(pairs, node_ids, options)
            _drop_summary_rows(pairs, pairs.id_indices, options, node_ids)
            endpoint_ids.update(*(pairs.table.get_column(index).cells for index in pairs.id_indices))
    _drop_summary_rows(nodes, nodes.id_indices, options, endpoint_ids)
    if (graphs := tables.get("graph")) and graphs.graph_id_index is not None and nodes.graph_id_index is not None:
        graph_ids = set(nodes.table.get_column(nodes.graph_id_index).cells)
        _drop_summary_rows(graphs, [graphs.graph_id_index], options, graph_ids)

    id_columns = [item.table.get_column(index) for item in tables.values() for index in item.id_indices]
    graph_id_columns = [
        item.table.get_column(item.graph_id_index) for item in tables.values() if item.graph_id_index is not None
    ]
    remaining_ids = iter(normalize_ids(id_columns, options))
    remaining_graph_ids = iter(normalize_ids(graph_id_columns, options))
    for item in tables.values():
        item.ids = [next(remaining_ids) for _ in item.id_indices]
        item.graph_ids = None if item.graph_id_index is None else next(remaining_graph_ids)
    return tables


def _read_id_table(spec: TableSpec, level: str, options: ReadOptions) -> _IdTable:
    """Reads the table of `spec`, which has a row for each item at `level`, and finds its id columns."""
    expected_names = [*spec.id_names, spec.graph_id_name or "graph_id"] if options.version >= 2 else []
    if level in ("edge", "pair"):
        expected_names += [name for names in ENDPOINT_NAMES for name in names]
    else:
        expected_names += [*_ID_NAMES, *options.requested_fields]
    table, notes = read_table(spec.path, expected_names)

    def require_column(name: str) -> int:
        if (index := table.find_column(name)) is None:
            raise make_missing_column_error(name, f"ids in {spec.path.name}", table.names)
        return index

    # As in DGL, a table without the graph id column holds one graph.
    graph_id_index = table.find_column(spec.graph_id_name) if spec.graph_id_name else None
    if graph_id_index is None:
        graph_id_index = find_graph_id_column(table, options)
    other_indices = [index for index in range(len(table.names)) if index != graph_id_index]
    if spec.id_names or level == "graph":
        id_indices = list(map(require_column, spec.id_names))
        if level == "graph" and graph_id_index is None:
            graph_id_index = table.find_column("id")
    elif level == "node":
        id_index = table.find_first_column(_ID_NAMES)
        if id_index is None and graph_id_index is not None and _has_unique_cells(table, graph_id_index):
            id_index, graph_id_index = 0, None  # Here, a column such as mol_id identifies nodes.
        id_indices = (other_indices[:1] or [0]) if id_index is None else [id_index]
        if is_number(table.names[id_indices[0]]):
            raise InputError(f"{spec.path.name} needs a header, such as node,label.")
    else:
        id_indices = find_endpoint_columns(table, options) or other_indices
    return _IdTable(spec.path, table, notes, id_indices, graph_id_index)


def _has_unique_cells(table: Table, column_index: int) -> bool:
    return len(set(table.get_column(column_index).cells)) == table.row_count


def _check_pair_header(pairs: _IdTable, node_ids: Collection[str], options: ReadOptions) -> None:
    """Requires two endpoint columns. A table of two columns may have any names except node ids."""
    names = [pairs.table.names[index] for index in pairs.id_indices]
    is_standard = tuple(map(normalize_name, names)) in ENDPOINT_NAMES
    are_ids = all(name in node_ids or (options.version >= 2 and is_number(name)) for name in names)
    if len(names) != 2 or (are_ids and not is_standard):
        raise InputError(
            f"{pairs.path.name} needs a header with the columns source and target, "
            f"but has {format_names(pairs.table.names)}."
        )


def _drop_summary_rows(item: _IdTable, indices: list[int], options: ReadOptions, known_ids: Collection[str]) -> None:
    item.table, notes = drop_summary_rows(item.table, indices, options, known_ids)
    item.notes += notes


def _assign_nodes_to_graphs(
    nodes: _IdTable, graphs: _IdTable | None, directory: Path
) -> tuple[Table, Int[np.ndarray, " nodes"]]:
    """Returns the fields of the graphs, and the index of the graph of each row of `nodes`."""
    if nodes.graph_ids is None:
        if graphs and graphs.table.row_count != 1:
            raise InputError(
                f"{graphs.path.name} lists {graphs.table.row_count:,} graphs, "
                f"so {nodes.path.name} needs a column graph_id."
            )
        graph_table = graphs.table if graphs else Table([], [], 1, lambda _: f"the graph in {directory.name}")
        return graph_table, np.zeros(nodes.table.row_count, np.int64)
    graph_ids, graph_of_node = number_by_first_occurrence(nodes.graph_ids)
    if graphs is None:
        return Table(
            [nodes.graph_ids.name],
            [graph_ids],
            len(graph_ids),
            lambda graph: f"graph {quote_text(graph_ids[graph])} of {directory.name}",
        ), graph_of_node
    if graphs.graph_ids is None:
        raise make_missing_column_error("graph_id", f"ids in {graphs.path.name}", graphs.table.names)
    row_by_id = _index_rows(graphs.graph_ids, graphs.graph_ids.cells)
    if unknown_ids := set(graph_ids) - row_by_id.keys():
        raise nodes.graph_ids.make_cell_error(unknown_ids, f"is not a graph of {graphs.path.name}.")
    return graphs.table, np.array([row_by_id[graph_id] for graph_id in graph_ids], np.int64)[graph_of_node]


def _index_rows(column: Column, keys: Sequence[object], hint: str = "") -> dict[object, int]:
    """Returns the row of each of `keys`, which must be unique. `column` holds their ids, which must not be empty."""
    if "" in column.cells:
        raise column.make_cell_error({""}, "is empty, but every row needs an id.")
    row_by_key: dict[object, int] = {}
    for row, key in enumerate(keys):
        if row_by_key.setdefault(key, row) != row:
            raise column.make_row_error(row, f"is already the id of {column.format_location(row_by_key[key])}.{hint}")
    return row_by_key


def _look_up_nodes(pairs: _IdTable, nodes: _IdTable, graph_of_node: np.ndarray) -> Int[np.ndarray, "2 pairs"]:
    """Returns the rows of `nodes` that each of `pairs` joins. Ids are local to a graph if `pairs` has graph ids."""
    if pairs.graph_ids and not nodes.graph_ids and len(set(pairs.graph_ids.cells)) > 1:
        raise InputError(
            f"{pairs.path.name} has several graphs in {quote_text(pairs.graph_ids.name)}, so {nodes.path.name} needs "
            "that column too. If it does not identify graphs, rename it."
        )
    has_local_ids = bool(pairs.graph_ids and nodes.graph_ids)

    def make_keys(column: Column, graph_ids: Column | None) -> Sequence[object]:
        return list(zip(graph_ids.cells, column.cells, strict=True)) if graph_ids and has_local_ids else column.cells

    hint = f" Add the column graph_id to {pairs.path.name}." if nodes.graph_ids and not has_local_ids else ""
    row_by_key = _index_rows(nodes.ids[0], make_keys(nodes.ids[0], nodes.graph_ids), hint)
    node_rows = np.array(
        [[row_by_key.get(key, -1) for key in make_keys(column, pairs.graph_ids)] for column in pairs.ids], np.int64
    )
    for column, rows in zip(pairs.ids, node_rows, strict=True):
        if (rows < 0).any():
            owner = f"its graph in {nodes.path.name}" if has_local_ids else nodes.path.name
            raise column.make_row_error(int(rows.argmin()), f"is not a node of {owner}.")
    crosses_graphs = graph_of_node[node_rows[0]] != graph_of_node[node_rows[1]]
    if nodes.graph_ids and crosses_graphs.any():
        raise pairs.ids[1].make_row_error(
            int(crosses_graphs.argmax()),
            f"is in another graph than its source. If {quote_text(nodes.graph_ids.name)} in {nodes.path.name} does "
            "not identify graphs, rename it.",
        )
    return node_rows


def _reorder_rows(table: Table, order: np.ndarray) -> Table:
    return table if (np.diff(order) > 0).all() else table.take(order)


def _drop_column(table: Table, name: str) -> Table:
    return drop_columns(table, [table.names.index(name)])


def _pop_features(table: Table, feature_name: str, options: ReadOptions) -> tuple[Features, Table]:
    """Returns the numbers in a column such as `feat`, unless `options` names it, and the other columns of `table`."""
    requested_keys = set(map(normalize_name, options.requested_fields))
    index = table.find_first_column(name for name in _FEATURE_NAMES[feature_name] if name not in requested_keys)
    if index is None or options.version < 2 or not table.row_count:
        return {}, table
    cells = table.cells[index]
    values = replace(
        table, names=[table.names[index]], cells=[parse_list_cells(cells) if has_text_lists(cells) else cells]
    )
    columns = values.expand_column(0, values.names[0])
    if not all(column.is_numeric and column.has_values for column in columns):
        return {}, table
    names = make_component_names(feature_name, len(columns))
    return {name: column.numbers for name, column in zip(names, columns, strict=True)}, drop_columns(table, [index])


def _read_features(path: Path, node_order: np.ndarray) -> Features:
    matrix = read_matrix(path)
    if matrix.row_count != len(node_order):
        raise InputError(
            f"{path.name} has {matrix.row_count:,} rows for {len(node_order):,} nodes. "
            "It needs a row for each node, in the same order, and no header."
        )
    names = make_component_names("node_feat", len(matrix.names))
    features: Features = {}
    for index, name in enumerate(names):
        values = matrix.get_column(index).numbers[node_order]
        # The density of each column stands for that of the matrix, which is never held as an array.
        is_sparse = should_store_sparse(len(values), len(names), int(np.count_nonzero(values)) * len(names))
        features[name] = SparseColumn.from_values(values) if is_sparse else values
    return features
