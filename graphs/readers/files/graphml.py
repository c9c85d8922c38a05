"""Reads GraphML with NetworkX. A file may hold several graphs."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import networkx as nx
from defusedxml import DefusedXmlException, ElementTree
from networkx.readwrite.graphml import GraphMLReader

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.in_memory.networkx import build_file_records
from shardgraph.graphs.readers.shared.depth_limit import DEPTH_LIMIT_MESSAGE, exceeds_depth_limit
from shardgraph.graphs.readers.shared.file_io import get_document_line_limit, open_file

_NAMESPACE = f"{{{GraphMLReader.NS_GRAPHML}}}"


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields all graphs at `path` as one chunk."""
    root = _parse_xml(path, options)
    reader = GraphMLReader(force_multigraph=True)
    graphs = []
    try:
        with warnings.catch_warnings(action="ignore"):  # NetworkX warns about ports, and keys without a type.
            keys, defaults = reader.find_graphml_keys(root)
            for element in root.findall(f"{_NAMESPACE}graph"):
                _check_nodes(element, path)
                _remove_edge_ids(element)
                graph = reader.make_graph(element, keys, defaults)
                _apply_attribute_defaults(graph)
                graphs.append(graph)
    except InputError:
        raise
    except (nx.NetworkXError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not valid GraphML: {error}.") from error
    if not graphs:
        raise InputError(f"{path.name} has no <graph>.")
    yield build_file_records(graphs, path, "GraphML", options)


def _parse_xml(path: Path, options: ReadOptions) -> Element:
    """Returns the root element of `path`, with the GraphML namespace added to tags that have none."""
    with open_file(path, binary=True, max_line_bytes=get_document_line_limit(options)) as file:
        try:
            root = ElementTree.parse(file).getroot()
        except ParseError as error:
            raise InputError(f"{path.name} is not valid XML: {error}.") from error
        except DefusedXmlException as error:
            raise InputError(f"{path.name} defines XML entities, which GraphML does not need.") from error
    if exceeds_depth_limit(root, iter):
        raise InputError(f"{path.name} is {DEPTH_LIMIT_MESSAGE}.")
    for element in root.iter():
        if not element.tag.startswith("{"):
            element.tag = _NAMESPACE + element.tag
    return root


def _check_nodes(graph: Element, path: Path) -> None:
    """Rejects nested graphs, duplicate node ids and undeclared nodes, which NetworkX would drop, merge or create."""
    if graph.find(f".//{_NAMESPACE}graph") is not None:
        raise InputError(f"{path.name} has a graph inside a node. Ungroup its nodes.")
    id_counts = Counter(node.get("id") for node in graph.findall(f"{_NAMESPACE}node"))
    for node_id, count in id_counts.items():
        if count > 1:
            raise InputError(f"{path.name} has several nodes with the id {quote_text(str(node_id))}.")
    for edge in graph.findall(f"{_NAMESPACE}edge"):
        for node_id in (edge.get("source"), edge.get("target")):
            if node_id not in id_counts:
                raise InputError(f"{path.name} has an edge to {quote_text(str(node_id))}, which is not a node.")


def _remove_edge_ids(graph: Element) -> None:
    """Removes the ids of the edges of `graph`, because NetworkX would merge edges that have the same id."""
    for edge in graph.findall(f"{_NAMESPACE}edge"):
        edge.attrib.pop("id", None)


def _apply_attribute_defaults(graph: Any) -> None:
    for name, items in (("node_default", graph.nodes(data=True)), ("edge_default", graph.edges(data=True))):
        defaults = graph.graph.pop(name, {})
        for *_, data in items:
            data.update(defaults | data)
