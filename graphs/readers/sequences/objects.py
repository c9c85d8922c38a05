"""Reads sequences from Python objects and from the objects of JSON Lines."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shardgraph.common.errors import InputError, RecordError
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.readers.sequences.records import SEQUENCE_COLUMN_NAMES, SequenceTable, read_sequence_tables
from shardgraph.graphs.readers.shared.file_io import split_into_chunks
from shardgraph.graphs.readers.shared.parsed_graph import Fields, convert_fields, make_label_fields


def read_sequence_objects(
    located_items: Iterable[tuple[str, Any]], options: ReadOptions, parse_item: Callable[[Any], Fields] | None = None
) -> Iterator[Records]:
    """Yields a record for each item.

    Args:
        located_items: Each item after its location in the source.
        options: Names the field of the sequences.
        parse_item: Returns the fields of an item, or raises `RecordError`. By default an item is a string, a
            (sequence, label) pair or a dict of fields.
    """

    def build_table(chunk: list[tuple[str, Any]]) -> SequenceTable:
        rows: list[Fields] = []
        errors: list[str | None] = []
        for location, item in chunk:
            try:
                rows.append(parse_item(item) if parse_item else _convert_item(item, location, options))
                errors.append(None)
            except RecordError as error:
                rows.append({})
                errors.append(str(error))
        locations = [location for location, _ in chunk]
        return SequenceTable(Table.from_rows(rows, locations.__getitem__), errors=errors)

    return read_sequence_tables(map(build_table, split_into_chunks(located_items)), options)


def _convert_item(item: Any, location: str, options: ReadOptions) -> Fields:
    if isinstance(item, Mapping):
        return convert_fields(item)
    column_name = options.sequence_column or SEQUENCE_COLUMN_NAMES[0]
    if isinstance(item, str):
        return {column_name: item}
    # In a prediction, a list of two strings is more likely a nested batch than a sequence with its label.
    pair_types = tuple if options.is_prediction else tuple | list
    if isinstance(item, pair_types) and len(item) == 2 and isinstance(item[0], str):
        return {column_name: item[0], **make_label_fields(item[1], options.targets)}
    raise InputError(
        f"{location} has the type {type(item).__name__}, but must be a string of letters, a (sequence, label) tuple "
        f"or a dict with the key {column_name!r}."
    )
