"""Prediction of the pairs of a sequence, such as the base pairs of an RNA."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet, Schema
from shardgraph.graphs.batching.padding import AnyArray
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.graphs.labels.partners import NO_PARTNER, PAIRS_TASK, list_labeled_pairs
from shardgraph.parallel import Rows
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Labels, Metric, Scores, Statistics, Task, summarize_scores
from shardgraph.train.tasks.pair_decoding import Candidates, ScoredPairs, average_candidates

PAIR_MAP = "pair_map"
"""Requested like a level of embeddings, it gives the probability of each of a sequence's N² pairs."""
_MIN_CANDIDATE_COUNT = 8
_MAX_EXCLUSIVE_EXCESS = 0.02
"""With at most this many extra partners for each node, such as those of base triples, the partners still compete."""

Logits = Float[Array, "graphs rows nodes"]


def _select_partner_logits(logits: Logits, partners: Array) -> tuple[Array, Array]:
    """Returns the sum of each node's `logits` at its `partners`, and the number of those."""
    is_partner = partners != NO_PARTNER
    selected = jnp.take_along_axis(logits, jnp.maximum(partners, 0).astype(jnp.int32), axis=-1)
    return jnp.where(is_partner, selected, 0).sum(-1), is_partner.sum(-1)


def _compute_softmax_loss(logits: Logits, partners: Array) -> Array:
    logit_sums, partner_counts = _select_partner_logits(logits, partners)
    return jax.nn.logsumexp(logits, axis=-1) - logit_sums / jnp.maximum(partner_counts, 1)


def _compute_sigmoid_loss(logits: Logits, partners: Array) -> Array:
    return jax.nn.softplus(logits).sum(-1) - _select_partner_logits(logits, partners)[0]


def compute_sequence_ratios(numerators: np.ndarray, denominators: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `numerators / denominators`. An undefined ratio is 1 if a row of `counts` has no pairs, and else 0."""
    return np.where(denominators, numerators / np.maximum(denominators, 1), ~counts.any(axis=1))


def compute_sequence_f1(counts: np.ndarray) -> np.ndarray:
    """Returns the F1 score of each row of `counts`: the numbers of correct, predicted and true pairs."""
    return compute_sequence_ratios(2 * counts[:, 0], counts[:, 1] + counts[:, 2], counts)


class PairPrediction(Task):
    """Predicts the partners of each node from its row of a symmetric matrix of logits, whose diagonal means none.

    With the softmax loss, each node has a distribution over its partners, and the probability of a pair is the
    geometric mean from both its nodes. With the sigmoid loss, each pair is a binary label. A prediction is a row of
    `Candidates`. A metric's function takes the result of `count_pairs` as its second argument.
    """

    label_types = (PAIRS_TASK,)
    losses: ClassVar = {"softmax": _compute_softmax_loss, "sigmoid": _compute_sigmoid_loss}
    metrics = {  # noqa: RUF012
        name: Metric(compute, higher_is_better=True)
        for name, compute in {
            "f1": lambda _, counts: compute_sequence_f1(counts).mean(),
            "precision": lambda _, counts: compute_sequence_ratios(counts[:, 0], counts[:, 1], counts).mean(),
            "recall": lambda _, counts: compute_sequence_ratios(counts[:, 0], counts[:, 2], counts).mean(),
            "pooled_f1": lambda _, counts: compute_sequence_f1(counts.sum(axis=0, keepdims=True))[0],
        }.items()
    }
    baseline_name = "no pairs"

    def __init__(self, schema: Schema, config: TrainConfig, statistics: Statistics) -> None:
        super().__init__(schema, config, statistics)
        self.is_exclusive: bool = statistics["is_exclusive"]
        self.loss_name = config.loss or ("softmax" if self.is_exclusive else "sigmoid")
        self.threshold = config.pair_threshold

    @classmethod
    def compute_statistics(cls, schema: Schema, config: TrainConfig, labels: Labels) -> Statistics:
        if config.class_weights is not None:
            raise InputError(
                f"train.class_weights is {config.class_weights}, but a list of pairs has no classes. To trade "
                "precision for recall, lower train.pair_threshold."
            )
        partner_counts = (labels[~np.isnan(labels[:, 0])] >= 0).sum(axis=1)
        has_one_partner = (partner_counts - 1).sum() <= _MAX_EXCLUSIVE_EXCESS * len(partner_counts)
        return {
            "is_exclusive": config.loss == "softmax" if config.loss in cls.losses else bool(has_one_partner),
            "candidate_count": max(_MIN_CANDIDATE_COUNT, 2 * int(partner_counts.max(initial=0))),
        }

    @property
    def output_count(self) -> int:
        return 1 + 2 * self.statistics["candidate_count"]

    def encode_labels(self, labels: Labels) -> tuple[Labels, Labels]:
        return np.nan_to_num(labels), ~np.isnan(labels[..., :1]) * 1.0

    def compute_loss(self, outputs: Array, targets: Array) -> Array:
        return self.losses[self.loss_name](outputs, targets)[..., None]

    def compute_probabilities(self, logits: Logits, rows: Rows) -> Logits:
        """Returns this device's `rows` of the map, whose diagonal is 0, from its `logits`."""
        if self.is_exclusive:
            normalizers = jax.nn.logsumexp(logits, axis=-1)
            probabilities = jnp.exp(logits - (normalizers[:, :, None] + rows.gather(normalizers, axis=1)[:, None]) / 2)
        else:
            probabilities = jax.nn.sigmoid(logits)
        is_diagonal = rows.indices(logits.shape[1])[None, :, None] == jnp.arange(logits.shape[2])[None, None]
        return jnp.where(is_diagonal, 0, probabilities)

    def select_candidates(self, probabilities: Logits, rows: Rows, n_node: Array) -> Float[Array, "graphs rows values"]:
        """Returns the rows of `Candidates` for this device's `rows` of the `probabilities` of graphs of `n_node`."""
        candidate_count = self.statistics["candidate_count"]
        row_ids = rows.indices(probabilities.shape[1])[None, :, None]
        probabilities = jnp.pad(probabilities, ((0, 0), (0, 0), (0, max(0, candidate_count - probabilities.shape[2]))))
        column_ids = jnp.arange(probabilities.shape[2])[None, None]
        is_candidate = (column_ids != row_ids) & (column_ids < n_node[:, None, None])
        values, partners = jax.lax.top_k(jnp.where(is_candidate, probabilities, -1), candidate_count)
        positions = jnp.broadcast_to(row_ids, (*values.shape[:2], 1))
        return jnp.concatenate([positions.astype(values.dtype), partners.astype(values.dtype), values], axis=-1)

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, None]

    def get_baseline_prediction(self) -> np.ndarray:
        return np.full((1, self.output_count), -1.0)

    def decode_pairs(self, predictions: np.ndarray) -> ScoredPairs:
        """Returns the pairs that the metrics count: the likely ones, with one partner a node if the loss is softmax."""
        candidates = Candidates.from_predictions(predictions)
        scored = ScoredPairs.from_candidates([candidates], self.threshold)
        return scored.select_one_partner(candidates.n_node) if self.is_exclusive else scored

    def count_pairs(self, labels: Labels, predictions: np.ndarray) -> Float[np.ndarray, "graphs 3"]:
        """Returns the numbers of correct, predicted and true pairs of each sequence, or NaN if it has no `labels`."""
        n_node = Candidates.from_predictions(predictions).n_node
        predicted, labeled = self.decode_pairs(predictions).pairs, list_labeled_pairs(labels, n_node)
        is_correct = np.isin(predicted.compute_keys(n_node, ordered=True), labeled.compute_keys(n_node, ordered=True))
        counts = np.stack([predicted.select_pairs(is_correct).counts, predicted.counts, labeled.counts], axis=1)
        return np.where(np.isnan(labels[compute_offsets(n_node)[:-1], :1]), np.nan, counts)

    def score_predictions(self, labels: Labels, predictions: np.ndarray, ranks: Labels | None = None) -> Scores:
        counts = self.count_pairs(labels, predictions)
        counts = counts[~np.isnan(counts[:, 0])]
        is_defined = len(counts) and np.isfinite(predictions).all()
        scores = {
            name: metric.compute(labels, counts) if is_defined else None
            for name, metric in self.metrics.items()
            if "/" not in name
        }
        target_scores = {name: None if score is None else float(score) for name, score in scores.items()}
        return summarize_scores(len(counts), {self.schema.targets[0]: target_scores}, self.metrics)

    def score_baseline(self, graphs: GraphSet) -> Scores:
        predictions = self.make_baseline_predictions(len(graphs.labels)).copy()
        predictions[compute_offsets(graphs.n_node)[:-1], 0, 0] = 0
        return self.score_predictions(graphs.labels, predictions)


def find_pair_group(task: Task) -> tuple[int, PairPrediction] | None:
    """Returns the index and the task of the target group of `task` that lists pairs, if it has one."""
    return next(((index, group) for index, group in enumerate(task.groups) if isinstance(group, PairPrediction)), None)


def reduce_pair_logits(task: Task, outputs: Any, rows: Rows, n_node: AnyArray, includes_map: bool) -> dict[str, Any]:
    """Replaces a device's rows of pair logits in `outputs` with candidates, so that a host receives nothing of size N².

    Args:
        task: The task of the run.
        outputs: The result of the model.
        rows: The row sharding.
        n_node: The node count of each graph.
        includes_map: Whether to return all the probabilities too, under the key `PAIR_MAP`.

    Returns:
        The new outputs, under the key "outputs".
    """
    if not (pair_group := find_pair_group(task)):
        return {"outputs": outputs}
    index, pair_task = pair_group
    groups = list(unpack_groups(outputs))
    probabilities = pair_task.compute_probabilities(groups[index], rows)
    groups[index] = pair_task.select_candidates(probabilities, rows, jnp.asarray(n_node))
    return {"outputs": pack_groups(groups)} | ({PAIR_MAP: probabilities[..., None]} if includes_map else {})


def average_predictions(task: Task, member_predictions: Sequence[Any]) -> Any:
    """Returns the mean of `member_predictions`, each of which has the predictions of `task` by target group."""
    groups = zip(task.groups, *map(unpack_groups, member_predictions), strict=True)
    return pack_groups(
        average_candidates(members) if isinstance(group, PairPrediction) else np.mean(members, axis=0)
        for group, *members in groups
    )
