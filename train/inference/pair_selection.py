"""Reduces the predictions of a pair-level target to its likely pairs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs import PredictionInputs
from shardgraph.graphs.containers.pair_index import MAX_LISTED_PAIRS, count_pairs
from shardgraph.graphs.writers.likely_pairs import replace_items
from shardgraph.train.tasks import Task
from shardgraph.train.tasks.pair_decoding import Candidates, ScoredPairs
from shardgraph.train.tasks.pairs import PairPrediction

_DEFAULT_BINARY_THRESHOLD = 0.5


@dataclass(frozen=True)
class PairSelection:
    """Which pairs of the target group `group_index` are returned."""

    group_index: int
    task: Task
    threshold: float
    one_partner: bool

    @classmethod
    def from_options(
        cls, task: Task, group_index: int | None, threshold: float | None, one_partner: bool
    ) -> "PairSelection | None":
        """Returns the selection that the arguments of `predict_pairs` request, or None if every pair is returned.

        Args:
            task: The task of the run.
            group_index: The target group. By default it is that of a list of pairs, or else the first of pairs.
            threshold: The smallest probability, or None for the default.
            one_partner: Whether a node is in at most one pair.
        """
        if group_index is None:
            ranks = [2 * isinstance(group, PairPrediction) + bool(group.schema.pairs) for group in task.groups]
            group_index = ranks.index(max(ranks))
        group = task.groups[group_index]
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold is {threshold}, but must be a probability from 0 to 1.")
        if isinstance(group, PairPrediction):
            return cls(group_index, group, group.threshold if threshold is None else threshold, one_partner)
        if threshold is None and not one_partner:
            return None
        schema = group.schema
        if not schema.pairs or schema.task not in ("binary", "link") or group.output_count != 1:
            raise InputError(
                "Selecting likely pairs requires one binary target of pairs, but the run has "
                f"{len(schema.targets)} {schema.task} target(s) for each {schema.level}."
            )
        return cls(group_index, group, _DEFAULT_BINARY_THRESHOLD if threshold is None else threshold, one_partner)

    def select_pairs(
        self, inputs: PredictionInputs, predictions: np.ndarray, compute_maps: Callable[[], np.ndarray]
    ) -> tuple[PredictionInputs, np.ndarray]:
        """Returns the group's `inputs` and `predictions`, of the shape [members, rows, 1], for the selected pairs.

        `compute_maps` returns all the probabilities of a list of pairs. It is called only if they are needed.
        """
        graphs = inputs.graphs
        if graphs.pairs:
            scored = ScoredPairs(graphs.pairs, predictions[..., 0])
            first, second = graphs.pairs.node_indices
            is_distinct = (
                first < second if inputs.item_type == "pair" and self.task.schema.symmetric else first != second
            )
            scored = scored.select_pairs(is_distinct & (scored.probabilities >= self.threshold))
        else:
            members = list(map(Candidates.from_predictions, predictions))
            if any(member.is_truncated(self.threshold) for member in members):
                scored = ScoredPairs.from_maps(compute_maps()[..., 0], graphs.n_node, self.threshold)
            else:
                scored = ScoredPairs.from_candidates(members, self.threshold)
            if inputs.records.node_ids is None:
                inputs = _number_nodes(inputs, self.task.schema.first_position)
        if self.one_partner:
            scored = scored.select_one_partner(graphs.n_node)
        return replace_items(inputs, scored.pairs), scored.member_probabilities[..., None]


def _number_nodes(inputs: PredictionInputs, first_position: int) -> PredictionInputs:
    """Returns `inputs`, whose nodes have no ids, with the numbers that a list of pairs gives them."""
    node_ids = [index + first_position for index in inputs.records.get_node_ids()]
    return replace(inputs, records=replace(inputs.records, node_ids=node_ids))


def check_map_size(n_node: np.ndarray) -> None:
    """Raises `InputError` if the complete maps of graphs with `n_node` nodes are too large for a host."""
    if (pair_count := int(count_pairs(n_node).sum())) > MAX_LISTED_PAIRS:
        raise InputError(
            f"These sequences have {pair_count:,} pairs; at most {MAX_LISTED_PAIRS:,} can be listed. Request only the "
            "likely pairs, with predict_pairs or a higher threshold."
        )
