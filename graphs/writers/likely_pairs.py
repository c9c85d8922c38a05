"""Arranges selected pairs as the rows of a table, or as dot-bracket structures in a table or in FASTA."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.table import normalize_name
from shardgraph.graphs.features.alphabets import SEQUENCE_FORMAT
from shardgraph.graphs.labels.pair_notation import format_dot_bracket
from shardgraph.graphs.prediction_inputs import OMITTED, PredictionInputs
from shardgraph.graphs.writers.output_path import OutputPath, open_scratch_file, replace_output, translate_write_errors

LIKELY_PAIR = "likely pair"
"""The `PredictionInputs.item_type` of selected pairs. A record that has none still gets a row."""
DOT_BRACKET_COLUMN = "pred_dot_bracket"


def replace_items(inputs: PredictionInputs, pairs: PairIndex | None) -> PredictionInputs:
    """Returns one target group's `inputs` with `pairs` of its valid graphs as the items, or with None the graphs."""

    def make_graph_set(graphs: GraphSet, pairs: PairIndex | None) -> GraphSet:
        item_count = pairs.node_indices.shape[1] if pairs else len(graphs)
        labels = np.broadcast_to(np.nan, (item_count, 1))
        return GraphSet(graphs.packed, graphs.ids, "pair" if pairs else "graph", labels, pairs)

    parsed_pairs = None
    if pairs:
        parsed_pairs = replace(pairs, counts=np.zeros(len(inputs.parsed_graphs), np.int64))
        parsed_pairs.counts[inputs.graphs.ids] = pairs.counts
    return PredictionInputs(
        records=inputs.records,
        graphs=make_graph_set(inputs.graphs, pairs),
        errors=inputs.errors,
        parsed_graphs=make_graph_set(inputs.parsed_graphs, parsed_pairs),
        item_type=LIKELY_PAIR if pairs else "graph",
    )


def shorten_sequence_rows(
    inputs: PredictionInputs, label_fields: Collection[str], first_record_index: int
) -> PredictionInputs:
    """Returns `inputs` with the long fields replaced by a record number, if each sequence has several rows.

    Args:
        inputs: One target group's inputs.
        label_fields: The fields that, like the letters, grow with the length of a sequence.
        first_record_index: The number of records in the previous chunks.
    """
    records = inputs.records
    if records.format != SEQUENCE_FORMAT or inputs.item_type == "graph":
        return inputs
    long_keys = set(map(normalize_name, (records.structural_fields[0], "structure", "base_pairs", *label_fields)))
    table = records.table.select_columns(set(map(normalize_name, records.table.names)) - long_keys)
    numbers = range(first_record_index + 1, first_record_index + 1 + len(records.errors))
    return replace(
        inputs, records=replace(records, table=table, key_columns={"record": numbers, **records.key_columns})
    )


def make_structure_columns(graphs: GraphSet, target: str, first_position: int) -> dict[str, np.ndarray]:
    """Returns the pairs of each of `graphs`, in which a node has one partner, as a list and in dot-bracket notation.

    The list is named after `target`, and numbers the nodes from `first_position`.
    """
    assert graphs.pairs
    graph_pairs = np.split(graphs.pairs.node_indices.T, compute_offsets(graphs.pairs.counts)[1:])[:-1]
    lengths = graphs.n_node.tolist()
    structures = [
        format_dot_bracket(pairs.tolist(), length) for pairs, length in zip(graph_pairs, lengths, strict=True)
    ]
    pair_lists = [json.dumps((pairs + first_position).tolist()) for pairs in graph_pairs]
    list_column = "pred_pairs" if f"pred_{target}" == DOT_BRACKET_COLUMN else f"pred_{target}"
    return {list_column: np.array(pair_lists, object), DOT_BRACKET_COLUMN: np.array(structures, object)}


@contextmanager
def open_structure_file(output: OutputPath) -> Iterator[Callable[[PredictionInputs, Mapping[str, np.ndarray]], None]]:
    """Yields a function like that of `open_prediction_table`, which appends dot-bracket FASTA to `output`."""
    record_count = 0

    def append_records(inputs: PredictionInputs, columns: Mapping[str, np.ndarray]) -> None:
        nonlocal record_count
        table = inputs.records.table
        name_indices = table.find_first_column(("id", "name")), table.find_column("description")
        name_columns = [table.get_column(index).cells for index in name_indices if index is not None]
        sequence_index = table.find_column(inputs.records.structural_fields[0])
        assert sequence_index is not None
        structures = iter(columns[DOT_BRACKET_COLUMN])
        for row, (letters, error) in enumerate(zip(table.get_column(sequence_index).cells, inputs.errors, strict=True)):
            record_count += 1
            if error == OMITTED:
                continue
            structure = None if error else next(structures)
            words = [word for cells in name_columns for word in cells[row].split()] or [f"record_{record_count}"]
            if structure is None:
                words += f"error: {error or 'the pairs cross too often for dot-bracket notation'}".split()
            lines = [f">{' '.join(words)}", "".join(letters.split()).lstrip(">").removesuffix("*"), structure]
            with translate_write_errors(output):
                scratch_file.writelines(f"{line}\n" for line in lines if line)

    with open_scratch_file(output) as scratch_file:
        yield append_records
        with replace_output(output) as path, path.open("x", encoding="utf-8") as file:
            scratch_file.seek(0)
            shutil.copyfileobj(scratch_file, file)
