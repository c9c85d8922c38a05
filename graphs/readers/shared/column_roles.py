"""Recognizes, by name, the columns that hold the ids of graphs and of the endpoints of edges."""

import re
from collections.abc import Collection, Sequence

from shardgraph.graphs.containers.records import ReadOptions
from shardgraph.graphs.containers.table import Table, normalize_name

ENDPOINT_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"), ("sender", "receiver"))
"""The standard names of the endpoint columns, in order of precedence."""
_ENDPOINT_STEMS = (
    *ENDPOINT_NAMES,
    ("source", "destination"),
    ("source", "dest"),
    ("src", "dest"),
    ("src", "tgt"),
    ("src", "trg"),
    ("origin", "destination"),
    ("start", "end"),
    ("head", "tail"),
    ("parent", "child"),
    ("citing", "cited"),
    ("follower", "followee"),
    ("row", "col"),
    ("u", "v"),
    ("i", "j"),
)
_ENDPOINT_SUFFIXES = (("1", "2"), ("a", "b"), ("0", "1"))
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_AFFIXES = re.compile(r"^(?:node|vertex|id)+|(?:node|vertex|ids?|idx|index|name)+$")
_GRAPH_ID = re.compile(r"graph|gid|graph_?(?:id|idx|index|name|number|indicator)|(?:network|mol|molecule)_?id")


def find_standard_endpoint_columns(table: Table) -> list[int]:
    """Returns the indices of the first pair of `ENDPOINT_NAMES` that `table` has, or an empty list."""
    for names in ENDPOINT_NAMES:
        indices = [index for index in map(table.find_column, names) if index is not None]
        if len(indices) == 2:
            return indices
    return []


def find_endpoint_columns(table: Table, options: ReadOptions) -> list[int]:
    """Returns the indices of the source and target columns of `table`, or an empty list."""
    indices = find_standard_endpoint_columns(table)
    return indices if indices or options.version < 2 else match_endpoint_names(table.names)


def match_endpoint_names(names: Sequence[str]) -> list[int]:
    """Returns the indices of two `names` such as src_id and dst_id, or protein1 and protein2, or an empty list."""
    words = [[word.lower() for word in _WORD.findall(name)] for name in names]
    stems = [_AFFIXES.sub("", "".join(name_words)) for name_words in words]
    for source, target in _ENDPOINT_STEMS:
        if source in stems and target in stems:
            return [stems.index(source), stems.index(target)]
    # Numbered columns may also be the components of a vector, so they must name nodes or lead the table.
    for first, second in _ENDPOINT_SUFFIXES:
        for index, name_words in enumerate(words):
            prefix = name_words[:-1]
            if not prefix or name_words[-1] != first or [*prefix, second] not in words:
                continue
            indices = [index, words.index([*prefix, second])]
            is_vector = sum(other[:-1] == prefix for other in words) > 2
            skipped_count = sum(map(is_row_key_name, names[: max(indices)]))
            if not is_vector and (not _AFFIXES.sub("", "".join(prefix)) or max(indices) - skipped_count == 1):
                return indices
    return []


def are_node_ids(names: Sequence[str], node_ids: Collection[str]) -> bool:
    """Returns whether `names`, the endpoints in a first row, are ids like `node_ids` rather than column names."""
    if tuple(map(normalize_name, names)) in ENDPOINT_NAMES:
        return False

    def get_pattern(text: str) -> str:
        return "a" if len(text) == 1 and text.isalpha() else re.sub(r"\d+", "0", text)

    return not set(map(get_pattern, names)).isdisjoint(map(get_pattern, node_ids))


def is_row_key_name(name: str) -> bool:
    """Returns whether the column `name` identifies its row or its graph, and so is not an endpoint."""
    key = normalize_name(name)
    return key in ("", "id", "idx", "index", "edge", "edge_id", "unnamed:_0") or is_graph_id_name(name)


def is_graph_id_name(name: str) -> bool:
    """Returns whether the column `name` says which graph a row belongs to."""
    return bool(_GRAPH_ID.fullmatch(normalize_name(name)))


def find_graph_id_column(table: Table, options: ReadOptions) -> int | None:
    """Returns the index of the graph id column of `table`, or None. A column that `options` names is a field."""
    if options.version < 2:
        return None
    requested_keys = set(map(normalize_name, options.requested_fields))
    names = [name for name in table.names if is_graph_id_name(name) and normalize_name(name) not in requested_keys]
    return table.find_first_column(sorted(names, key=lambda name: normalize_name(name) != "graph_id"))
