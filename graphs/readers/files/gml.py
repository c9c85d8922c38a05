"""Reads GML with NetworkX."""

import re
from collections.abc import Iterator
from pathlib import Path

import networkx as nx

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.in_memory.networkx import build_file_records
from shardgraph.graphs.readers.shared.depth_limit import DEPTH_LIMIT_MESSAGE, exceeds_depth_limit
from shardgraph.graphs.readers.shared.file_io import get_document_line_limit, read_lines


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graph at `path`."""
    text = "".join(read_lines(path, get_document_line_limit(options)))
    if not re.search(r"^\s*multigraph\s", text, re.MULTILINE):
        # NetworkX rejects duplicate edges except in a multigraph. Preprocessing coalesces them.
        text = re.sub(r"^(\s*graph\s*\[)", r"\1 multigraph 1 ", text, count=1, flags=re.MULTILINE)
    try:
        graph = nx.parse_gml(text, label=None)
    except RecursionError:
        raise InputError(f"{path.name} is {DEPTH_LIMIT_MESSAGE}.") from None
    except (nx.NetworkXError, AttributeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path.name} is not valid GML: {str(error)[:200]}.") from error
    attributes = [graph.graph, *dict(graph.nodes).values(), *(data for *_, data in graph.edges(data=True))]
    if exceeds_depth_limit(attributes):
        raise InputError(f"{path.name} is {DEPTH_LIMIT_MESSAGE}.")
    yield build_file_records([graph], path, "GML", options)
