"""Reads graph6 and sparse6 with NetworkX. Each line holds one graph without features."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import networkx as nx
from networkx.readwrite.graph6 import data_to_n

from shardgraph.graphs.containers.raw_graphs import MAX_NODES
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.in_memory.networkx import parse_graph
from shardgraph.graphs.readers.shared.file_io import count_lines, make_line_locator, read_lines, split_into_chunks
from shardgraph.graphs.readers.shared.node_limit import EmptyNodeCounter
from shardgraph.graphs.readers.shared.parsed_graph import ParsedGraph, pack_parsed_graphs

count_records = count_lines


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graphs at `path` in chunks."""
    texts = (line.strip().removeprefix(">>graph6<<").removeprefix(">>sparse6<<") for line in read_lines(path))
    lines = ((line_number, text) for line_number, text in enumerate(texts, start=1) if text)
    node_counter = EmptyNodeCounter(options)
    # The format is compact, so a decoded graph is much larger than its line.
    for chunk in split_into_chunks(lines, lambda line: 64 * len(line[1])):
        line_numbers = [line_number for line_number, _ in chunk]
        for line_number, text in chunk:
            if text.startswith(":"):
                node_counter.add_graph(*_estimate_sparse6_size(text), f"line {line_number} of {path.name}")
        graphs = [_parse_line(text, options) for _, text in chunk]
        records = pack_parsed_graphs(graphs, make_line_locator(line_numbers, path), "graph6")
        yield replace(records, key_columns={"line": line_numbers})


def _estimate_sparse6_size(text: str) -> tuple[int, int]:
    """Returns the node count of the line `text`, or 0 if it is invalid, and an upper bound of its edge count."""
    try:
        node_count, _ = data_to_n([ord(character) - 63 for character in text[1:9]])
    except IndexError:
        return 0, 0
    return node_count if node_count <= MAX_NODES else 0, 6 * len(text) // max(node_count.bit_length(), 1)


def _parse_line(text: str, options: ReadOptions) -> ParsedGraph:
    digits = [ord(character) - 63 for character in text.removeprefix(":")]
    decode_graph = nx.from_sparse6_bytes if text.startswith(":") else nx.from_graph6_bytes
    try:
        if not all(0 <= digit < 64 for digit in digits):
            raise ValueError("it has a character outside ? to ~")
        node_count, _ = data_to_n(digits[:8])
        if node_count > MAX_NODES:
            raise ValueError(f"it has {node_count:,} nodes; the limit is {MAX_NODES:,}")
        return parse_graph(decode_graph(text.encode()), options)
    except (nx.NetworkXError, ValueError, IndexError) as error:
        return ParsedGraph(f"not valid graph6: {error}")
