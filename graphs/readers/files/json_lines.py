"""Reads JSON Lines with one graph on each line, in the layout of Hugging Face's graph datasets."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError, RecordError, suggest_closest_name
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.sequences.objects import read_sequence_objects
from shardgraph.graphs.readers.shared.depth_limit import DEPTH_LIMIT_MESSAGE, exceeds_depth_limit
from shardgraph.graphs.readers.shared.file_io import (
    Locator,
    count_lines,
    get_document_line_limit,
    make_line_locator,
    read_lines,
    split_into_chunks,
)
from shardgraph.graphs.readers.shared.graph_validation import (
    ValidatedGraph,
    make_one_based_error,
    pack_graphs,
    validate_graph,
)

MISSING_EDGE_INDEX_MESSAGE = "there is no edge_index"
_STRUCTURAL_FIELDS = ("edge_index", "num_nodes", "node_feat", "edge_attr")

count_records = count_lines


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graphs at `path` in chunks."""
    all_lines = map(str.strip, read_lines(path, get_document_line_limit(options)))
    lines = ((line_number, text) for line_number, text in enumerate(all_lines, start=1) if text)
    if options.sequence_column:
        located_lines = ((f"line {line_number} of {path.name}", text) for line_number, text in lines)
        yield from read_sequence_objects(located_lines, options, _parse_line)
        return
    for chunk_index, chunk in enumerate(split_into_chunks(lines, lambda line: len(line[1]))):
        line_numbers = [line_number for line_number, _ in chunk]
        texts = [text for _, text in chunk]
        if chunk_index == 0 and texts and (texts[0] == "{" or texts[0].startswith("[")):
            raise InputError(f"{path.name} is not JSON Lines: write each graph as one object on a single line.")
        records = convert_objects(texts, make_line_locator(line_numbers, path), _parse_line)
        if chunk_index == 0:
            check_zero_based(records, options)
        yield replace(records, key_columns={"line": line_numbers})


def check_zero_based(records: Records, options: ReadOptions) -> None:
    """Raises `InputError` if `records`, the first chunk of a file, could be numbered from 1.

    That is the case if most graphs have no edge at node 0, and declare their nodes by neither `num_nodes` nor
    `node_feat`.
    """
    graphs = records.graphs
    if options.version < 2 or graphs.node_features:
        return
    table = records.valid_table
    index = table.find_column("num_nodes")
    is_ambiguous = graphs.n_edge > 0
    is_ambiguous[np.arange(len(graphs.n_edge)).repeat(graphs.n_edge)[(graphs.edge_index == 0).any(axis=0)]] = False
    if index is not None:
        is_ambiguous &= np.array([cell is None for cell in table.cells[index]], bool)
    if 2 * is_ambiguous.sum() > np.count_nonzero(graphs.n_edge):
        raise make_one_based_error(table.format_location(int(is_ambiguous.argmax())))


def convert_table(table: Table) -> Records:
    """Returns the graphs of `table`, whose columns are the fields of JSON Lines and hold lists."""
    rows = [dict(zip(table.names, row, strict=True)) for row in zip(*table.cells, strict=True)]
    return replace(convert_objects(rows, table.format_location), format="a table of graphs")


def convert_objects(
    items: Sequence[Any], format_location: Locator, parse_item: Callable[[Any], dict[str, Any]] = dict
) -> Records:
    """Returns a record for each item.

    Args:
        items: One item for each graph.
        format_location: Formats an index into `items` for messages.
        parse_item: Returns a new dict with the fields of an item, or raises `RecordError`.
    """
    rows: list[dict[str, Any]] = []
    graphs_or_errors: list[ValidatedGraph | str] = []
    for item in items:
        fields: dict[str, Any] = {}
        graph_or_error: ValidatedGraph | str
        try:
            fields = parse_item(item)
            graph_or_error = _pop_graph(fields)
        except RecordError as error:
            graph_or_error = str(error)
        if exceeds_depth_limit(fields):
            fields = {}
            graph_or_error = f"the JSON is {DEPTH_LIMIT_MESSAGE}"
        rows.append(fields)
        graphs_or_errors.append(graph_or_error)
    table = _merge_case_variants(Table.from_rows(rows, format_location))
    records = pack_graphs("JSON Lines", table, graphs_or_errors)
    return replace(records, structural_fields=(*records.structural_fields, *_STRUCTURAL_FIELDS))


def _parse_line(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise RecordError(f"not valid JSON at column {error.colno} ({error.msg})") from None
    except RecursionError:
        raise RecordError(f"the JSON is {DEPTH_LIMIT_MESSAGE}") from None
    except ValueError:
        raise RecordError("the JSON has a number with thousands of digits") from None
    if not isinstance(fields, dict):
        raise RecordError("not a JSON object")
    return fields


def _pop_graph(fields: dict[str, Any]) -> ValidatedGraph:
    """Returns the graph in `fields`, and removes its long lists from `fields` so that they are freed line by line."""
    values = {}
    for name in list(fields):
        key = name.strip().lower()
        if key in _STRUCTURAL_FIELDS:
            values[key] = fields[name] if key == "num_nodes" else fields.pop(name)
    if "edge_index" not in values:
        raise RecordError(
            f"{MISSING_EDGE_INDEX_MESSAGE}.{suggest_closest_name('edge_index', fields)} Without edges, it is []"
        )

    def get_features(key: str) -> dict[str, Any]:
        return {} if values.get(key) in (None, []) else {key: values[key]}

    edge_index = [] if values["edge_index"] is None else values["edge_index"]
    return validate_graph(values.get("num_nodes"), edge_index, get_features("node_feat"), get_features("edge_attr"))


def _merge_case_variants(table: Table) -> Table:
    """Merges columns of `table` such as `y` and `Y`, if no row has a value in both."""
    columns: dict[str, list[Any]] = {}
    first_name_by_key: dict[str, str] = {}
    for name, cells in zip(table.names, table.cells, strict=True):
        first_name = first_name_by_key.setdefault(name.strip().casefold(), name)
        cell_pairs = list(zip(columns.get(first_name, ()), cells, strict=False))
        if cell_pairs and all(old is None or new is None for old, new in cell_pairs):
            columns[first_name] = [new if old is None else old for old, new in cell_pairs]
        else:
            columns[name] = list(cells)
    return replace(table, names=list(columns), cells=list(columns.values()))
