"""Reads .json files: the node-link format of NetworkX and D3, a list of graphs, or JSON Lines."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.files import json_lines
from shardgraph.graphs.readers.in_memory.networkx import build_file_records
from shardgraph.graphs.readers.shared.depth_limit import DEPTH_LIMIT_MESSAGE, exceeds_depth_limit
from shardgraph.graphs.readers.shared.file_io import get_document_line_limit, read_lines


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graphs at `path`."""
    if _is_json_lines(path, options):
        yield from json_lines.read(path, options)
        return
    content = _parse_json(path, options)
    items = content if isinstance(content, list) else [content]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{path.name} must hold a graph as a JSON object, or a list of them.")
    if items and "nodes" in items[0]:
        yield build_file_records([_build_graph(item, path) for item in items], path, "node-link JSON", options)
    else:
        records = json_lines.convert_objects(items, lambda row: f"graph {row + 1} of {path.name}")
        json_lines.check_zero_based(records, options)
        yield replace(records, key_columns={"graph": range(1, len(items) + 1)})


def _is_json_lines(path: Path, options: ReadOptions) -> bool:
    first_line = next(filter(str.strip, read_lines(path, get_document_line_limit(options))), "{}")
    try:
        record = json.loads(first_line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and "nodes" not in record


def _parse_json(path: Path, options: ReadOptions) -> Any:
    text = "".join(read_lines(path, get_document_line_limit(options)))
    try:
        content = json.loads(text)
    except RecursionError:
        raise InputError(f"{path.name} is {DEPTH_LIMIT_MESSAGE}.") from None
    except ValueError as error:
        raise InputError(f"{path.name} is not valid JSON: {error}.") from error
    if isinstance(content, dict | list) and exceeds_depth_limit(content):
        raise InputError(f"{path.name} is {DEPTH_LIMIT_MESSAGE}.")
    return content


def _build_graph(item: dict[str, Any], path: Path) -> Any:
    """Returns the NetworkX multigraph of `item`, a node-link object from `path`."""
    edges_key = "links" if "links" in item else "edges"
    try:
        # A multigraph retains duplicate edges, which preprocessing coalesces, unless they have the same key.
        links = [{name: value for name, value in link.items() if name != "key"} for link in item.get(edges_key, [])]
        edgeless_item = item | {"multigraph": True, edges_key: []}
        declared_nodes = nx.node_link_graph(edgeless_item, edges=edges_key)
        graph = nx.node_link_graph(edgeless_item | {edges_key: links}, edges=edges_key)
        graph.graph = dict(graph.graph)
    except (nx.NetworkXError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path.name} needs a list of nodes, and links with a source and a target ({error!r})."
        ) from error
    if len(declared_nodes) < len(item["nodes"]):
        raise InputError(f"{path.name} has several nodes with the same id.")
    for node in graph:
        if node not in declared_nodes:
            raise InputError(f"{path.name} has a link to {quote_text(str(node))}, which is not the id of a node.")
    return graph
