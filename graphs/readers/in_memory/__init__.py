"""Reads Python objects: SMILES strings, NetworkX, PyG and jraph graphs, and `ase.Atoms`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jraph import GraphsTuple

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.containers.records import RECORDS_PER_CHUNK, ReadOptions, Records
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS, SPLITS
from shardgraph.graphs.readers.chemistry.records import featurize_smiles_tables
from shardgraph.graphs.readers.in_memory import jraph, networkx, pyg
from shardgraph.graphs.readers.sequences.objects import read_sequence_objects
from shardgraph.graphs.readers.shared.file_io import split_into_chunks
from shardgraph.graphs.readers.shared.parsed_graph import Fields, ParsedGraph, make_label_fields, pack_parsed_graphs


def read(graphs: Any, options: ReadOptions, source_name: str = "the input") -> Iterator[Records]:
    """Yields the records of `graphs`: one item, an iterable of items, or a mapping from split names to either.

    Messages call them `source_name`, or by their split.
    """
    if not isinstance(graphs, Mapping):
        yield from _read_items(_convert_to_list(graphs), source_name, options)
        return
    items_by_split = {
        SPLIT_BY_ALIAS.get(str(name).casefold()): _convert_to_list(items) for name, items in graphs.items()
    }
    if None in items_by_split or len(items_by_split) < len(graphs):
        raise InputError(f"The graphs' keys must be train, val and test, but are {format_names(map(str, graphs))}.")
    non_empty_splits = [split for split in SPLITS if items_by_split.get(split)]
    for split in non_empty_splits or ["train"]:
        yield from (chunk.assign_split(split) for chunk in _read_items(items_by_split.get(split, []), split, options))


def _convert_to_list(items: Any) -> list[Any]:
    if items is None:
        return []
    if isinstance(items, str) or is_graph(items):
        return [items]
    if not isinstance(items, Iterable):
        raise _make_type_error(items)
    return list(items)


def is_graph(item: Any) -> bool:
    """Returns whether `item` is a NetworkX, PyG or jraph graph, or an `ase.Atoms`."""
    return _is_atoms(item) or isinstance(item, GraphsTuple) or hasattr(item, "is_multigraph") or pyg.is_pyg_data(item)


def _is_atoms(item: Any) -> bool:
    return hasattr(item, "get_chemical_symbols")


def _make_type_error(item: Any) -> InputError:
    return InputError(
        "Graphs must be all SMILES or (SMILES, label) pairs, all NetworkX, PyG or jraph graphs, or all ase.Atoms, "
        f"but one has the type {type(item).__name__}."
    )


def _read_items(items: list[Any], source: str, options: ReadOptions) -> Iterator[Records]:
    """Yields the records of `items` in chunks. `source` names them in messages."""

    def format_location(chunk_index: int, row: int) -> str:
        return f"item {chunk_index * RECORDS_PER_CHUNK + row} of {source}"

    def build_smiles_table(chunk_index: int, rows: list[Fields]) -> Table:
        if not rows:
            return Table(["smiles"], [[]], 0, str)
        return Table.from_rows(rows, partial(format_location, chunk_index))

    if options.sequence_column and not any(map(is_graph, items)):
        yield from read_sequence_objects(((format_location(0, row), item) for row, item in enumerate(items)), options)
        return
    chunks: Iterable[Records]
    if items and _is_atoms(items[0]):
        from shardgraph.graphs.readers.structures.frames import Frame, pack_frames

        if other_items := [item for item in items if not _is_atoms(item)]:
            raise _make_type_error(other_items[0])
        chunks = pack_frames((Frame(format_location(0, index), item) for index, item in enumerate(items)), options)
    elif any(map(is_graph, items)) or not (items or options.preferred_smiles_column):
        graph_chunks = split_into_chunks(graph for item in items for graph in _parse_graphs(item, options))
        chunks = (
            pack_parsed_graphs(graphs, partial(format_location, index)) for index, graphs in enumerate(graph_chunks)
        )
    else:
        row_chunks = split_into_chunks(_make_molecule_row(item, options) for item in items)
        tables = ((build_smiles_table(index, rows), ()) for index, rows in enumerate(row_chunks))
        chunks = featurize_smiles_tables(tables, "smiles", options)
    start = 0
    for records in chunks:
        yield replace(records, key_columns={"index": range(start, start + len(records.errors))})
        start += len(records.errors)


def _make_molecule_row(item: Any, options: ReadOptions) -> Fields:
    """Returns the fields of `item`, which is a SMILES string or a (SMILES, label) pair."""
    has_label = isinstance(item, tuple | list) and len(item) == 2
    if options.is_prediction and _is_smiles_sequence(item):
        raise InputError(
            f"The input has a nested {type(item).__name__} of strings: {format_names(item, 3)}. "
            'Pass a flat list with one SMILES for each molecule, such as ["CCO", "CCN"].'
        )
    smiles = item[0] if has_label else item
    # pandas gives NaN for an empty cell.
    if smiles is None or (isinstance(smiles, float) and np.isnan(smiles)):
        smiles = ""
    if not isinstance(smiles, str):
        raise _make_type_error(item)
    label_fields = make_label_fields(item[1], options.targets) if has_label else {}
    return {"smiles": smiles, **label_fields}


def _is_smiles_sequence(item: Any) -> bool:
    """Returns whether `item` is a sequence of strings, other than a (SMILES, class name) tuple."""
    if not isinstance(item, tuple | list) or not item or not all(isinstance(value, str) for value in item):
        return False
    from shardgraph.graphs.molecules.featurizer import is_smiles

    return isinstance(item, list) or len(item) != 2 or is_smiles(item[1])


def _parse_graphs(item: Any, options: ReadOptions) -> Iterable[ParsedGraph]:
    if not is_graph(item) or _is_atoms(item):
        raise _make_type_error(item)
    if isinstance(item, GraphsTuple):
        return jraph.parse_graphs(item, options)
    if pyg.is_pyg_data(item):
        return pyg.parse_graphs(item, options)
    return [networkx.parse_graph(item, options)]
