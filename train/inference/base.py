"""Prediction on new data, one chunk of records at a time, by one run or by the mean of several."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from functools import cached_property, partial
from operator import add, sub
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shardgraph.common.errors import InputError, format_names
from shardgraph.encoders import Embedder
from shardgraph.graphs import GraphSet, PredictionInputs, Schema
from shardgraph.graphs.containers.target_groups import unpack_groups
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.graphs.prediction_inputs import OMITTED, read_prediction_chunks
from shardgraph.graphs.writers.embeddings import LEVELS
from shardgraph.parallel import distributed
from shardgraph.parallel.logging import log_message
from shardgraph.train.calibration.fitting import Calibration, supports_calibration
from shardgraph.train.calibration.intervals import DEFAULT_LEVEL, Intervals, check_level
from shardgraph.train.config import Config
from shardgraph.train.inference.attribution import CONTRIBUTIONS, check_attribution
from shardgraph.train.inference.pair_selection import PairSelection, check_map_size
from shardgraph.train.inference.prediction_files import PredictionChunk, PredictionFiles
from shardgraph.train.inference.runner import BucketHistory, OversizedGraphError
from shardgraph.train.tasks import Task
from shardgraph.train.tasks.pairs import PAIR_MAP, find_pair_group


class Member(Protocol):
    """What `InferenceModel` needs from each of its runs."""

    schema: Schema
    data_fingerprint: str

    @property
    def run_dir(self) -> str | Path: ...

    @property
    def calibrations(self) -> list[Calibration]: ...

    def require_calibrations(self) -> list[Calibration]: ...

    def predict_graph_set(
        self, graphs: GraphSet, levels: tuple[str, ...], bucket_history: BucketHistory
    ) -> dict[str, Any]: ...


class InferenceModel(ABC):
    """The prediction methods that `TrainedModel` and `Ensemble` have in common."""

    config: Config
    schema: Schema
    task: Task

    @property
    @abstractmethod
    def members(self) -> Sequence[Member]:
        """The runs whose predictions are averaged."""

    @abstractmethod
    def list_splits(self) -> list[str]:
        """Returns the split names of the dataset that the model was trained on, which it loads if necessary."""

    @cached_property
    def _embedder(self) -> Embedder:
        """Embeds the text and audio columns."""
        return Embedder()

    def predict(self, graphs: Any) -> Any:
        """Returns the predictions for `graphs`, with one row per graph, node or pair.

        Args:
            graphs: SMILES strings, sequences, `GraphsTuple`s, NetworkX or PyG graphs, `ase.Atoms`, or a path.

        Returns:
            For regression, [rows, targets] in the targets' original units. For a binary task, [rows, targets] with the
            probability of each target's second class. For a multiclass task, [rows, targets, classes] with the
            probabilities in the order of `schema.classes`. If the targets differ in task or level, a dict with an array
            for each target's name, which has no axis of targets. A list of pairs has a row for each of a sequence's N²
            pairs, in row-major order; `predict_pairs` returns only the likely ones.

        Raises:
            InputError: One of `graphs` is invalid.
        """
        return self._name_predictions([values.mean(axis=0) for values in self._predict_members(graphs)])

    def _predict_members(self, graphs: Any) -> list[np.ndarray]:
        """Returns each target group's predictions for `graphs`, of the shape [members, rows, ...]."""
        chunks = [chunk.predictions for chunk in self._predict_chunks(graphs)]
        return [np.concatenate(values, axis=1) for values in zip(*chunks, strict=True)]

    def _name_predictions(self, group_predictions: list[np.ndarray]) -> Any:
        """Returns the only array of `group_predictions`, or the predictions of several groups by target name."""
        if len(group_predictions) == 1:
            return group_predictions[0]
        return {
            target: predictions[:, index]
            for group, predictions in zip(self.schema.groups, group_predictions, strict=True)
            for index, target in enumerate(group.targets)
        }

    def predict_pairs(
        self, graphs: Any, target: str | None = None, *, threshold: float | None = None, one_partner: bool = False
    ) -> tuple[list[tuple[int, Any, Any]], np.ndarray]:
        """Returns the predictions of a pair-level task, together with the pair that each row belongs to.

        Args:
            graphs: The same as for `predict`.
            target: If the targets differ in task or level, a pair-level target, by default the first. The array has
                the targets of its task and level.
            threshold: Selects the pairs with at least this probability. The default is `train.pair_threshold` for a
                list of pairs, of which each is returned once. Other targets have every pair by default.
            one_partner: Whether to take the likely pairs in descending order of probability, and to skip those with a
                node that is already paired.

        Returns:
            A list with the zero-based graph index and the two node ids of each row, and their predictions, as in
            `predict`.
        """
        groups = self.schema.groups
        group_indices = {
            name: index
            for index, group in enumerate(groups)
            if group.pairs or group.task == PAIRS_TASK
            for name in group.targets
        }
        if not group_indices:
            raise InputError(f"predict_pairs requires a pair-level run, but data.level is {self.schema.level}.")
        if target is not None and target not in group_indices:
            raise InputError(f"target is {target!r}, but the pair-level targets are {format_names(group_indices)}.")
        group_index = group_indices[target or next(iter(group_indices))]
        rows: list[tuple[int, Any, Any]] = []
        predictions = []
        graph_offset = 0
        selection = PairSelection.from_options(self.task, group_index, threshold, one_partner)
        for chunk in self._predict_chunks(graphs, selection=selection):
            inputs = chunk.group_inputs[group_index]
            graph_set = inputs.graphs
            graph_indices = np.arange(graph_offset, graph_offset + len(graph_set)).repeat(graph_set.n_item)
            rows += zip(graph_indices.tolist(), *inputs.get_pair_node_ids(), strict=True)
            predictions.append(chunk.predictions[group_index].mean(axis=0))
            graph_offset += len(graph_set)
        return rows, np.concatenate(predictions)

    def predict_file(
        self,
        source: str | Path,
        output: str | Path,
        embeddings: str | Path | None = None,
        levels: Sequence[str] = (),
        *,
        threshold: float | None = None,
        one_partner: bool = False,
        dot_bracket: bool = False,
        interval: float | None = None,
        contributions: str | Path | None = None,
        split: str | None = None,
    ) -> list[str | None]:
        """Writes a table with every record of `source` and its predictions.

        Args:
            source: The path or URL of the input data.
            output: The path of the table. If the targets differ in level, it has those at the level of the first
                target, and each other level gets a table such as NAME.node.csv or NAME.pair.csv. For atomic structures,
                NAME.xyz gets the input frames with the predictions of all levels.
            embeddings: The path of an .npz file to write embeddings to.
            levels: Which embeddings to write: "graph", "node" or "pair". By default "graph" and the task's level.
            threshold: As for `predict_pairs`.
            one_partner: As for `predict_pairs`.
            dot_bracket: Whether to write one row for each sequence, with its pairs, decoded to one partner a node, as
                a list and in dot-bracket notation. An `output` such as NAME.dbn or NAME.fasta is dot-bracket FASTA.
            interval: Adds conformal intervals of this level, as lower_TARGET and upper_TARGET. A target with classes
                gets set_TARGET, the classes that it cannot exclude.
            contributions: The path of a table to write the result of `compute_contributions` to.
            split: Selects the records that `source` assigns to this split, such as "test" or "test-dev".

        Returns:
            The error message of each record, or None for a record that was predicted. A graph that does not fit in
            memory gets an error too.
        """
        levels = self._validate_levels(levels or ("graph", self.schema.level)) if embeddings else ()
        if contributions:
            check_attribution(self.config, self.schema)
            levels = (*levels, CONTRIBUTIONS)
        intervals = () if interval is None else self.require_intervals(interval)
        files = PredictionFiles(self.task, output, embeddings, contributions, dot_bracket, intervals)
        distributed.broadcast_from_primary(partial(files.check_outputs, source))
        selection = PairSelection.from_options(self.task, None, threshold, one_partner or files.has_structures)
        errors: list[str | None] = []
        with files.open_files() if distributed.is_primary_process() else nullcontext() as append_chunk:
            for chunk in self._predict_chunks(source, levels, strict=False, selection=selection, split=split):
                errors += [error for error in chunk.inputs.errors if error != OMITTED]
                if append_chunk:
                    append_chunk(chunk)
            if split and not errors:
                raise InputError(f"No record of {source} is in the split {split!r}.")
        distributed.wait_at_barrier()  # No process returns before the file exists.
        for message in files.describe_further_tables():
            log_message(message)
        return errors

    def predict_interval(self, graphs: Any, level: float = DEFAULT_LEVEL) -> tuple[Any, Any]:
        """Returns the lower and the upper bounds of conformal intervals, each shaped as the result of `predict`.

        Args:
            graphs: The same as for `predict`.
            level: The probability that an interval contains the label of an item that resembles the validation split.

        Raises:
            InputError: A target is no regression target, or the run has too few validation labels for `level`.
        """
        if any(group.task != "regression" for group in self.schema.groups):
            raise InputError("predict_interval requires regression targets. predict_file writes sets of classes.")
        thresholds = [intervals.compute_thresholds() for intervals in self.require_intervals(level) if intervals]
        groups = zip(self.task.groups, self._predict_members(graphs), strict=True)
        points = [task.compute_point_predictions(values.mean(axis=0)) for task, values in groups]
        lower, upper = (self._name_predictions(list(map(operation, points, thresholds))) for operation in (sub, add))
        return lower, upper

    def compute_contributions(self, graphs: Any) -> dict[str, np.ndarray]:
        """Returns, by target, each node's contribution to the prediction for its graph.

        Args:
            graphs: The same as for `predict`.

        Returns:
            A value for each node. Those of a graph add up to its prediction, or for a binary target to its log-odds,
            less a constant. A multiclass target has the logits of each class, as TARGET_CLASS.
        """
        check_attribution(self.config, self.schema)
        chunks = [chunk.contributions for chunk in self._predict_chunks(graphs, (CONTRIBUTIONS,))]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def find_intervals(self, level: float | None) -> Sequence[Intervals | None]:
        """Returns those of `require_intervals(level)`, or for None those at the default level that need no data."""
        if level is not None:
            return self.require_intervals(level)
        return self._create_intervals([member.calibrations for member in self.members], DEFAULT_LEVEL)

    def require_intervals(self, level: float) -> Sequence[Intervals | None]:
        """Returns the intervals of each target group that can have them, at the probability `level`."""
        check_level(level)
        if not any(map(supports_calibration, self.schema.groups)):
            task = self.config.data.task
            raise InputError(f"Intervals require regression or classification targets, but data.task is {task}.")
        group_intervals = self._create_intervals([member.require_calibrations() for member in self.members], level)
        for intervals in filter(None, group_intervals):
            intervals.check_error_count()
        return group_intervals

    def _create_intervals(self, member_calibrations: list[list[Calibration]], level: float) -> list[Intervals | None]:
        if not all(member_calibrations):
            return []
        has_same_labels = len({member.data_fingerprint for member in self.members}) == 1
        return [
            Intervals.from_members(group, members, has_same_labels, level) if supports_calibration(group) else None
            for group, *members in zip(self.schema.groups, *member_calibrations, strict=True)
        ]

    def _validate_levels(self, levels: Sequence[str]) -> tuple[str, ...]:
        """Returns the embedding `levels` in canonical order and without duplicates."""
        if unknown_levels := [level for level in levels if level not in LEVELS]:
            raise InputError(
                f"There are no embeddings of {format_names(unknown_levels)}. Choose from {', '.join(LEVELS)}."
            )
        if len(self.members) > 1:
            raise InputError(
                f"Embeddings require a single run, but the ensemble has {len(self.members)}. "
                f"Name one, such as {self.members[0].run_dir}."
            )
        return tuple(level for level in LEVELS if level in levels)

    def _predict_chunks(
        self,
        source: Any,
        levels: tuple[str, ...] = (),
        *,
        strict: bool = True,
        lists_pairs: bool = True,
        selection: PairSelection | None = None,
        split: str | None = None,
    ) -> Iterator[PredictionChunk]:
        """Yields the predictions for `source` and its embeddings at `levels`.

        If `strict`, a record that is invalid or does not fit in memory raises. Otherwise it gets an error message, and
        the memory limit raises only if no graph of `source` fits. Without `lists_pairs`, no pair is predicted.
        `selection` reduces one target group to its likely pairs. With `split`, other records get the error `OMITTED`.
        """
        record_offset = predicted_count = 0
        memory_error = None
        warning_counts = Counter[str]()
        bucket_histories: list[BucketHistory] = [[] for _ in self.members]
        map_group = None if selection or levels else find_pair_group(self.task)
        with closing(read_prediction_chunks(source, self.schema, self.config.data.reader)) as record_chunks:
            for records in record_chunks:
                inputs = PredictionInputs.from_records(records, self.schema, self._embedder, lists_pairs=lists_pairs)
                if potential := self.task.potential:
                    inputs = inputs.reject_graphs(potential.find_unseen_elements(inputs))
                if split:
                    inputs = inputs.select_split(split, self.config.data)
                if strict:
                    inputs.require_valid_records(record_offset)
                if map_group:
                    check_map_size(inputs.graphs.n_node)
                # Folds differ in their vocabularies and feature scaling.
                member_graphs = [
                    inputs.graphs
                    if member.schema == self.schema
                    else _select_same_graphs(
                        PredictionInputs.from_records(records, member.schema, self._embedder), inputs
                    )
                    for member in self.members
                ]
                results: list[dict[str, Any]] = []
                while not results:
                    try:
                        results = [
                            member.predict_graph_set(graphs, (PAIR_MAP,) if map_group else levels, history)
                            for member, graphs, history in zip(
                                self.members, member_graphs, bucket_histories, strict=True
                            )
                        ]
                    except OversizedGraphError as error:
                        if strict:
                            raise
                        memory_error = memory_error or error
                        fit_mask = inputs.graphs.n_node < error.min_node_count
                        inputs = _reject_oversized_graphs(inputs, fit_mask)
                        member_graphs = [graphs.select_graphs(fit_mask) for graphs in member_graphs]
                if inputs.warnings is not None:
                    warning_counts.update(filter(None, inputs.warnings))
                predicted_count += len(inputs.graphs)
                member_predictions = [unpack_groups(result.pop("outputs")) for result in results]
                predictions = list(map(np.stack, zip(*member_predictions, strict=True)))
                group_inputs = list(inputs.groups)
                if selection:
                    compute_maps = partial(self._compute_pair_maps, member_graphs, bucket_histories)
                    index = selection.group_index
                    group_inputs[index], predictions[index] = selection.select_pairs(
                        group_inputs[index], predictions[index], compute_maps
                    )
                elif map_group:
                    predictions[map_group[0]] = np.stack([result.pop(PAIR_MAP) for result in results])
                member_contributions = [result.pop(CONTRIBUTIONS, {}) for result in results]
                contributions = {
                    name: np.mean([values[name] for values in member_contributions], axis=0)
                    for name in member_contributions[0]
                }
                yield PredictionChunk(inputs, record_offset, group_inputs, predictions, results[0], contributions)
                record_offset += len(inputs.errors)
        if memory_error and not predicted_count:
            raise memory_error
        if warning_counts:
            log_message(
                f"{warning_counts.total():,} row(s) have a category that training did not have, which is predicted "
                f'as "other". The first is an {next(iter(warning_counts))}.'
            )

    def _compute_pair_maps(self, member_graphs: list[GraphSet], bucket_histories: list[BucketHistory]) -> np.ndarray:
        """Returns the probability of every pair of each member's `member_graphs`, as [members, pairs, 1]."""
        check_map_size(member_graphs[0].n_node)
        members = zip(self.members, member_graphs, bucket_histories, strict=True)
        return np.stack(
            [member.predict_graph_set(graphs, (PAIR_MAP,), history)[PAIR_MAP] for member, graphs, history in members]
        )


def _select_same_graphs(inputs: PredictionInputs, reference: PredictionInputs) -> GraphSet:
    return inputs.graphs.select_graphs(np.isin(inputs.graphs.ids, reference.graphs.ids))


def _reject_oversized_graphs(inputs: PredictionInputs, fit_mask: np.ndarray) -> PredictionInputs:
    """Returns `inputs` with an error in place of each graph for which `fit_mask` is False."""
    graphs = inputs.graphs
    reasons = {
        graph_id: f"the graph has {node_count:,} nodes, and does not fit in the memory of the devices"
        for graph_id, node_count in zip(graphs.ids[~fit_mask].tolist(), graphs.n_node[~fit_mask].tolist(), strict=True)
    }
    return inputs.reject_graphs(reasons)
