"""Arranges chunks of predictions as the files that `predict_file` writes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs import GraphSet, PredictionInputs
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.graphs.sources.formats import FASTA_SUFFIXES, XYZ_SUFFIXES, get_format_suffix
from shardgraph.graphs.writers.arrays import open_array_writer
from shardgraph.graphs.writers.embeddings import make_embedding_arrays
from shardgraph.graphs.writers.likely_pairs import (
    LIKELY_PAIR,
    make_structure_columns,
    open_structure_file,
    replace_items,
    shorten_sequence_rows,
)
from shardgraph.graphs.writers.output_path import OutputPath, check_output, insert_output_tag
from shardgraph.graphs.writers.table import open_prediction_table
from shardgraph.train.calibration.intervals import Intervals
from shardgraph.train.tasks import Task
from shardgraph.train.tasks.pairs import find_pair_group


class PredictionChunk(NamedTuple):
    """The results for consecutive records of the input."""

    inputs: PredictionInputs
    first_record_index: int
    group_inputs: list[PredictionInputs]
    """For each target group, the inputs with the items that its rows belong to."""
    predictions: list[np.ndarray]
    """For each target group, an array of the shape [members, rows, ...]."""
    embeddings: dict[str, np.ndarray]
    """By level."""
    contributions: dict[str, np.ndarray]
    """By target, a value for each node, if they were requested."""


@dataclass(frozen=True)
class PredictionFiles:
    """The outputs of a run with `task`. `InferenceModel.predict_file` documents the other fields."""

    task: Task
    output: OutputPath
    embeddings: OutputPath | None = None
    contributions: OutputPath | None = None
    dot_bracket: bool = False
    intervals: Sequence[Intervals | None] = ()
    """For each target group, if they were requested."""

    @property
    def has_structures(self) -> bool:
        """Whether each sequence gets one row, with its decoded pairs."""
        return self.dot_bracket or self._suffix in FASTA_SUFFIXES

    @property
    def _suffix(self) -> str:
        return get_format_suffix(Path(self.output))

    @cached_property
    def _group_indices_by_path(self) -> dict[OutputPath, list[int]]:
        """The indices of the target groups by the path of their table. The first table is `output`."""
        if self._suffix in XYZ_SUFFIXES:
            return {}
        pair_list_level = "graph" if self.has_structures else LIKELY_PAIR
        field_levels = [
            pair_list_level if group.task == PAIRS_TASK else group.pairs or group.level
            for group in self.task.schema.groups
        ]
        group_indices: dict[OutputPath, list[int]] = {}
        for index, level in enumerate(field_levels):
            path = self.output if level == field_levels[0] else insert_output_tag(self.output, level.replace(" ", "_"))
            group_indices.setdefault(path, []).append(index)
        return group_indices

    def check_outputs(self, source: str | Path) -> None:
        """Raises `InputError` if a file cannot be written, would replace `source`, or cannot hold the predictions."""
        schema = self.task.schema
        if self.has_structures and not (schema.sequence_column and find_pair_group(self.task)):
            raise InputError(
                f"Dot-bracket output requires a run on the listed pairs of sequences, but data.task is "
                f"{schema.task}. Write a table such as predictions.csv, without --dot-bracket."
            )
        if self._suffix in FASTA_SUFFIXES:
            if schema.extra_groups:
                raise InputError(
                    f"{self.output} can hold only structures, but the run has other targets. Write a table."
                )
            check_output(source, self.output, FASTA_SUFFIXES)
        elif self._suffix in XYZ_SUFFIXES:
            if not schema.atomistic or any(group.pairs for group in schema.groups):
                raise InputError(
                    f"{self.output} requires a run on atomic structures without pair targets. Write a table."
                )
            check_output(source, self.output, XYZ_SUFFIXES)
        else:
            for path in self._group_indices_by_path:
                check_output(source, path)
        if self.embeddings:
            check_output(source, self.embeddings, [".npz"])
        if self.contributions:
            check_output(source, self.contributions)
            if Path(self.contributions).resolve() in (Path(path).resolve() for path in self._group_indices_by_path):
                raise InputError(f"{self.contributions} cannot hold both the predictions and the contributions.")

    @contextmanager
    def open_files(self) -> Iterator[Callable[[PredictionChunk], None]]:
        """Yields a function that appends a chunk to every file. They are replaced only if the block succeeds."""
        with ExitStack() as stack:
            open_writer = open_structure_file if self._suffix in FASTA_SUFFIXES else open_prediction_table
            row_writers = {path: stack.enter_context(open_writer(path)) for path in self._group_indices_by_path}
            write_frames = None
            if self._suffix in XYZ_SUFFIXES:
                from shardgraph.graphs.writers.xyz import open_frame_writer  # It needs the extra `structures`.

                write_frames = stack.enter_context(open_frame_writer(self.output))
            write_embeddings = stack.enter_context(open_array_writer(self.embeddings)) if self.embeddings else None
            write_nodes = stack.enter_context(open_prediction_table(self.contributions)) if self.contributions else None

            def append_chunk(chunk: PredictionChunk) -> None:
                for path, write_rows in row_writers.items():
                    write_rows(*self._make_rows(chunk, self._group_indices_by_path[path]))
                if write_frames:
                    write_frames(
                        chunk.inputs, [self._make_rows(chunk, [index])[1] for index in range(len(chunk.predictions))]
                    )
                if write_embeddings:
                    write_embeddings(make_embedding_arrays(chunk.inputs, chunk.embeddings))
                if write_nodes:
                    write_nodes(*_make_contribution_rows(chunk))

            yield append_chunk

    def describe_further_tables(self) -> Iterator[str]:
        """Yields a message for each table besides `output`."""
        for path, group_indices in list(self._group_indices_by_path.items())[1:]:
            targets = [name for index in group_indices for name in self.task.schema.groups[index].targets]
            yield f"The predictions of {format_names(targets)} are in {path}."

    def _make_rows(
        self, chunk: PredictionChunk, group_indices: list[int]
    ) -> tuple[PredictionInputs, dict[str, np.ndarray]]:
        """Returns the items and the output columns of the table that has the target groups `group_indices`."""
        inputs = chunk.group_inputs[group_indices[0]]
        columns: dict[str, np.ndarray] = {}
        for index in group_indices:
            task, member_predictions = self.task.groups[index], chunk.predictions[index]
            if self.has_structures and task.schema.task == PAIRS_TASK:
                graphs = chunk.group_inputs[index].graphs
                columns |= make_structure_columns(graphs, task.schema.targets[0], task.schema.first_position)
                inputs = replace_items(inputs, None)
                continue
            if len(member_predictions[0]) != len(inputs.graphs.labels):
                raise InputError("Likely pairs cannot be selected, because other targets have the same pairs.")
            predictions = member_predictions.mean(axis=0)
            columns |= task.make_prediction_columns(predictions)
            if len(member_predictions) > 1:
                columns |= task.make_spread_columns(member_predictions.std(axis=0, ddof=1))
            if self.intervals and (intervals := self.intervals[index]):
                columns |= intervals.make_columns(task.compute_point_predictions(predictions))
        groups = self.task.schema.groups
        label_fields = [name for group in groups if group.level != "graph" for name in group.target_fields]
        return shorten_sequence_rows(inputs, label_fields, chunk.first_record_index), columns


def _make_contribution_rows(chunk: PredictionChunk) -> tuple[PredictionInputs, dict[str, np.ndarray]]:
    def list_nodes(graphs: GraphSet) -> GraphSet:
        return GraphSet(graphs.packed, graphs.ids, "node", np.broadcast_to(np.nan, (graphs.n_node.sum(), 1)))

    inputs = chunk.inputs
    node_inputs = replace(
        inputs,
        graphs=list_nodes(inputs.graphs),
        parsed_graphs=list_nodes(inputs.parsed_graphs),
        item_type="node",
        warnings=None,
    )
    columns = {f"contribution_{name}": values for name, values in chunk.contributions.items()}
    return shorten_sequence_rows(node_inputs, (), chunk.first_record_index), columns
