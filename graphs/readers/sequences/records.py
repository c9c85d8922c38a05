"""Builds `Records` from tables of sequences. A sequence is a path graph with one node for each letter."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardgraph.common.errors import quote_text
from shardgraph.graphs.containers.column import MISSING_MARKERS
from shardgraph.graphs.containers.fields import make_missing_column_error
from shardgraph.graphs.containers.raw_graphs import MAX_NODES, RawGraphs
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.features.alphabets import ALPHABETS, AMINO_ACIDS, SEQUENCE_FORMAT, Alphabet, detect_alphabet

SEQUENCE_COLUMN_NAMES = ("sequence", "seq")
_MAX_PREDICTION_PAIR_COUNT = 2**23
"""The number of node pairs after which a chunk of prediction inputs ends, because all of them may be requested."""


class SequenceTable(NamedTuple):
    """A chunk of a source, with a column of sequences."""

    table: Table
    notes: tuple[str, ...] = ()
    errors: Sequence[str | None] | None = None
    """The parse error of each row, if the parser reports errors."""


def read_sequence_tables(tables: Iterable[SequenceTable], options: ReadOptions) -> Iterator[Records]:
    """Yields the records of `tables`, with a graph for each valid sequence.

    Args:
        tables: The chunks of one source. The first that has letters determines the alphabet, unless `options` does.
        options: Names the column of the sequences and the alphabet.
    """
    alphabet = ALPHABETS.get(options.alphabet or "")
    for table, notes, parser_errors in tables:
        if not table.row_count:
            table = Table([options.sequence_column or SEQUENCE_COLUMN_NAMES[0]], [[]], 0, str)
        table = _add_ids_to_locations(table)
        column = table.get_column(_find_sequence_column(table, options))
        sequences = ["" if cell in MISSING_MARKERS else "".join(cell.split()) for cell in column.cells]
        chunk_alphabet = alphabet or detect_alphabet(sequences)
        alphabet = chunk_alphabet if any(sequences) else alphabet
        if chunk_alphabet is AMINO_ACIDS:
            sequences = [sequence.removesuffix("*") for sequence in sequences]  # The stop codon.
        errors = [
            error or _find_error(sequence, chunk_alphabet, options.first_position)
            for sequence, error in zip(sequences, parser_errors or [None] * len(sequences), strict=True)
        ]
        note = f"sequences: {column.name!r} (data.sequence_column), {chunk_alphabet.name} letters (data.alphabet)"
        for start, stop in pairwise(_select_chunk_boundaries(sequences, options)):
            valid_sequences = [sequences[row] for row in range(start, stop) if not errors[row]]
            graphs = _make_path_graphs(valid_sequences, chunk_alphabet)
            yield Records(
                format=SEQUENCE_FORMAT,
                table=table if stop - start == table.row_count else table.take(range(start, stop)),
                errors=errors[start:stop],
                graphs=graphs,
                node_ids=(compute_local_indices(graphs.n_node) + options.first_position).tolist(),
                structural_fields=(column.name, "description"),
                notes=(note, *notes),
            )


def _find_sequence_column(table: Table, options: ReadOptions) -> int:
    """Returns the index of the sequences in `table`. The input of a prediction may give them a standard name."""
    names = [options.sequence_column] if options.sequence_column else []
    if options.is_prediction or not names:
        names += SEQUENCE_COLUMN_NAMES
    if (index := table.find_first_column(names)) is None:
        raise make_missing_column_error(names[0], "sequences (data.sequence_column)", table.names)
    return index


def _add_ids_to_locations(table: Table) -> Table:
    """Returns `table` with locations such as "line 12 of my.csv ('tRNA-7')", if it has a column of ids."""
    if (index := table.find_first_column(("id", "name"))) is None:
        return table
    ids, format_line = table.get_column(index).cells, table.format_location

    def format_location(row: int) -> str:
        return f"{format_line(row)} ({quote_text(ids[row])})" if ids[row] else format_line(row)

    return replace(table, format_location=format_location)


def _find_error(sequence: str, alphabet: Alphabet, first_position: int) -> str | None:
    if not sequence:
        return "the sequence is empty"
    if len(sequence) > MAX_NODES:
        return f"the sequence has {len(sequence):,} letters, but the limit is {MAX_NODES:,}"
    if not (match := alphabet.invalid_letter_pattern.search(sequence)):
        return None
    remedy = "Remove the gaps of an alignment" if match[0] in "-." else "Correct it"
    if match[0].isascii() and match[0].isalpha():
        remedy += f" or, for amino acids, set data.alphabet={AMINO_ACIDS.name}"
    return (
        f"the sequence has the invalid letter {match[0]!r} at position {match.start() + first_position}; "
        f"the {alphabet.name} letters are {alphabet.letters}. {remedy}"
    )


def _select_chunk_boundaries(sequences: Sequence[str], options: ReadOptions) -> list[int]:
    """Returns the index of the first of `sequences` in each chunk, followed by their count."""
    boundaries = [0]
    pair_count = 0
    for index, sequence in enumerate(sequences if options.is_prediction else ()):
        if pair_count >= _MAX_PREDICTION_PAIR_COUNT:
            boundaries.append(index)
            pair_count = 0
        pair_count += len(sequence) ** 2
    return [*boundaries, len(sequences)]


def _make_path_graphs(sequences: Sequence[str], alphabet: Alphabet) -> RawGraphs:
    """Returns a graph for each of `sequences`, in which consecutive letters have an edge in both directions."""
    n_node = np.array(list(map(len, sequences)), np.int64)
    senders = compute_local_indices(n_node - 1)
    edge_index = np.stack([senders, senders + 1, senders + 1, senders]).reshape(2, 2, len(senders)).swapaxes(1, 2)
    letters = alphabet.encode_letters("".join(sequences))
    return RawGraphs(
        n_node, 2 * (n_node - 1), edge_index.reshape(2, 2 * len(senders)), {alphabet.feature_name: letters}
    )
