"""The interface of a reader: it takes `ReadOptions` and yields `Records`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.containers.segments import compute_local_indices, make_segment_lookup
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.containers.version import DATA_VERSION

RECORDS_PER_CHUNK = 2048
"""The approximate number of records that a streaming reader yields at a time."""


@dataclass(frozen=True)
class ReadOptions:
    """Hints for a reader. Targets and features are selected later, so a reader need not use any of them."""

    targets: Sequence[str] = ()
    """The names of the fields that the user asked to predict."""
    features: Sequence[str] = ()
    """The names of the fields that the user asked to use as inputs."""
    smiles_column: str | None = None
    """The SMILES column, which must exist."""
    preferred_smiles_column: str | None = None
    """The SMILES column to prefer if it exists."""
    coordinates: Sequence[str] | None = ()
    """The names of the fields with node coordinates, or None to use any coordinates that the data has."""
    scaffolds: bool = False
    """Whether to compute the Bemis-Murcko scaffold of each molecule."""
    descriptors: bool = False
    """Whether to compute RDKit descriptors."""
    is_prediction: bool = False
    """Whether the data is read for prediction, so that labels are not required and nothing is cached."""
    version: int = DATA_VERSION
    """The value of `data.version`."""
    sequence_column: str | None = None
    """The column of RNA, DNA or protein letters, if the records are known to be sequences."""
    alphabet: str | None = None
    """The alphabet of the sequences, or None to detect it."""
    first_position: int = 1
    """The number of the first letter of a sequence."""

    @property
    def requested_fields(self) -> list[str]:
        """The names of all the fields that the user asked for."""
        return [*self.targets, *self.features, *(self.coordinates or ())]


@dataclass(frozen=True)
class Records:
    """A chunk of the records of one source, with a graph for each valid record."""

    format: str
    """The name of the format, for messages."""
    table: Table
    """The fields of every record, valid or not."""
    errors: list[str | None]
    """For each record, the reason that it is invalid, or None if it is valid."""
    graphs: RawGraphs
    """The graphs of the valid records."""
    nodes: Table | None = None
    """Fields with one row for each node of `graphs`."""
    edges: Table | None = None
    """Fields with one row for each edge of `graphs`."""
    reverse_edge_mask: Bool[np.ndarray, " edges"] | None = None
    """True for each edge that the reader added as the reverse of an edge in the source."""
    pairs: PairIndex | None = None
    """Node pairs that the source lists separately from its edges."""
    pair_fields: Table | None = None
    """Fields with one row for each of `pairs`."""
    key_columns: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Extra columns that identify each record in a table of predictions, where `table` may not suffice."""
    node_ids: Sequence[Any] | None = None
    """The identifier of each node. The default is its index within its graph."""
    id_field: str | None = None
    """The field of `nodes` that holds `node_ids`, if any."""
    structural_fields: tuple[str, ...] = ()
    """The fields that define the graph itself, and so are not candidates for a target."""
    smiles_column: str | None = None
    """The field of `table` that holds the SMILES, if the graphs are molecules."""
    scaffolds: Sequence[str] | None = None
    """The scaffold of each valid molecule, if `ReadOptions.scaffolds` is set."""
    directed: bool = False
    """Whether the source declares its graphs as directed."""
    splits: list[str] | None = None
    """The split of each record, if the layout of the source defines it."""
    notes: tuple[str, ...] = ()
    """Messages for the user about how the source was read."""
    dropped_fields: tuple[str, ...] = ()
    """The names of the fields that were read and discarded, for messages."""
    base_directory: str = ""
    """The directory against which relative paths in the records are resolved."""
    frames: Sequence[Any] | None = None
    """In prediction on atomic structures, the XYZ text or else the `ase.Atoms` of each record, if it has either."""

    @classmethod
    def concatenate(cls, chunks: Sequence["Records"]) -> "Records":
        """Joins chunks in order.

        Args:
            chunks: At least one chunk. They must have compatible formats and the same node and edge features.
        """
        first, *others = chunks
        if not others:
            return first
        for chunk in others:
            first.require_same_format(chunk)

        reverse_edge_mask = None
        if any(chunk.reverse_edge_mask is not None for chunk in chunks):
            reverse_edge_mask = np.concatenate([~chunk.source_edge_mask for chunk in chunks])
        pairs = None
        if any(chunk.pairs for chunk in chunks):
            pairs = PairIndex.concatenate(
                [chunk.pairs or PairIndex.make_empty(len(chunk.valid_rows)) for chunk in chunks]
            )
        node_ids = None
        if any(chunk.node_ids is not None for chunk in chunks):
            node_ids = _concatenate_lists(chunk.get_node_ids() for chunk in chunks)
        keys: dict[str, Sequence[Any]] = {
            name: _concatenate_lists(chunk.key_columns.get(name, [None] * len(chunk.errors)) for chunk in chunks)
            for name in _collect_unique(chunk.key_columns for chunk in chunks)
        }
        return replace(
            first,
            table=Table.concatenate([chunk._rename_smiles_column(first.smiles_column) for chunk in chunks]),
            errors=_concatenate_lists(chunk.errors for chunk in chunks),
            graphs=RawGraphs.concatenate([chunk.graphs for chunk in chunks], [chunk.location for chunk in chunks]),
            nodes=_concatenate_optional_tables([(chunk.nodes, chunk.graphs.n_node.sum()) for chunk in chunks]),
            edges=_concatenate_optional_tables([(chunk.edges, chunk.graphs.n_edge.sum()) for chunk in chunks]),
            reverse_edge_mask=reverse_edge_mask,
            pairs=pairs,
            pair_fields=_concatenate_optional_tables([(chunk.pair_fields, 0) for chunk in chunks]),
            key_columns=keys,
            node_ids=node_ids,
            scaffolds=(
                None if first.scaffolds is None else _concatenate_lists(chunk.scaffolds or () for chunk in chunks)
            ),
            directed=any(chunk.directed for chunk in chunks),
            splits=None if first.splits is None else _concatenate_lists(chunk.splits or () for chunk in chunks),
            frames=None if first.frames is None else _concatenate_lists(chunk.frames or () for chunk in chunks),
            notes=_collect_unique(chunk.notes for chunk in chunks),
            dropped_fields=_collect_unique(chunk.dropped_fields for chunk in chunks),
        )

    def require_same_format(self, other: "Records") -> None:
        """Raises `InputError` unless `other` has the same format, or both hold molecules."""
        if other.format != self.format and not (other.smiles_column and self.smiles_column):
            raise InputError(
                f"All the splits and files must hold the same kind of data, but {self.location} is {self.format}, "
                f"and {other.location} is {other.format}."
            )

    @property
    def location(self) -> str:
        """The location of the first record, for messages."""
        return self.table.format_location(0) if self.errors else "an empty file"

    @cached_property
    def valid_rows(self) -> Int[np.ndarray, " graphs"]:
        """The row indices of the valid records."""
        return np.flatnonzero([error is None for error in self.errors])

    @cached_property
    def valid_table(self) -> Table:
        """The fields of the valid records, with one row for each graph."""
        return self.table.take(self.valid_rows) if any(self.errors) else self.table

    @property
    def field_names(self) -> list[str]:
        """The names of the fields at every level, including the discarded ones."""
        tables = (self.table, self.nodes, self.edges, self.pair_fields)
        return [*(name for table in tables if table for name in table.names), *self.dropped_fields]

    @property
    def source_edge_mask(self) -> Bool[np.ndarray, " edges"]:
        """True for each edge that the source lists, and False for each reverse edge that the reader added."""
        return np.ones(self.graphs.n_edge.sum(), bool) if self.reverse_edge_mask is None else ~self.reverse_edge_mask

    def get_node_ids(self) -> Sequence[Any]:
        """Returns `node_ids`, or by default the index of each node within its graph."""
        return compute_local_indices(self.graphs.n_node).tolist() if self.node_ids is None else self.node_ids

    def assign_split(self, split: str) -> "Records":
        """Returns a copy in which every record belongs to `split`."""
        return replace(self, splits=[split] * len(self.errors))

    def add_file_key(self, file_name: str) -> "Records":
        """Returns a copy with the key column "file", which holds `file_name` unless the column exists."""
        return replace(self, key_columns={"file": [file_name] * len(self.errors), **self.key_columns})

    def _rename_smiles_column(self, new_name: str | None) -> Table:
        names = [new_name if new_name and name == self.smiles_column else name for name in self.table.names]
        return replace(self.table, names=names)


def make_item_locator(
    field_level: str, counts: Int[np.ndarray, " graphs"], format_graph_location: Callable[[int], str]
) -> Callable[[int], str]:
    """Returns a function that maps the row index of a node, edge or pair to a location such as "line 2, node 5".

    Args:
        field_level: What a row is, such as "node".
        counts: The row count of each graph.
        format_graph_location: Maps a graph index to its location in the source.
    """

    def format_item_location(row: int) -> str:
        graph_index = make_segment_lookup(counts)(row)
        return f"{format_graph_location(graph_index)}, {field_level} {row - counts[:graph_index].sum()}"

    return format_item_location


def _concatenate_lists[Item](lists: Iterable[Iterable[Item]]) -> list[Item]:
    return list(chain.from_iterable(lists))


def _collect_unique(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Returns the distinct strings of `lists`, in order of first occurrence."""
    return tuple(dict.fromkeys(chain.from_iterable(lists)))


def _concatenate_optional_tables(chunks: Sequence[tuple[Table | None, int]]) -> Table | None:
    """Joins `chunks`, each of which is a table or None, and the number of empty rows to use in place of None."""
    if not any(table for table, _ in chunks):
        return None
    return Table.concatenate([table or Table([], [], int(row_count), str) for table, row_count in chunks])
