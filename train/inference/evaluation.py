"""The metrics of a split and their bootstrap confidence intervals."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from shardgraph.common.console import open_progress_bar
from shardgraph.common.errors import InputError
from shardgraph.graphs import GraphSet
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.containers.segments import expand_ranges
from shardgraph.graphs.containers.target_groups import unpack_groups
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.parallel import distributed
from shardgraph.train.calibration.intervals import Intervals
from shardgraph.train.tasks import Scores, Task, clip_to_bounds
from shardgraph.train.tasks.base import summarize_scores

_MIN_RESAMPLE_COUNT = 20
_MAX_RESAMPLE_COUNT = 100_000


@dataclass(frozen=True)
class SplitPredictions:
    """The labeled graphs of a split, with a model's predictions for them."""

    task: Task
    split: str
    graphs: GraphSet
    predictions: Any
    """An array, or a tuple with that of each of several target groups."""
    skipped_count: int
    """Number of invalid records."""
    fingerprint: str
    """Of the dataset that the split belongs to."""
    overlap_level: str = "graph"
    """What `overlap_mask` has an element for: each labeled "graph", or "node" or "pair" of a single graph."""
    overlap_mask: np.ndarray | None = None
    """True for each item that the run was trained on, or None if its training data is unknown."""
    intervals: Sequence[Intervals | None] = ()
    """The prediction intervals of each target group, if the model has held-out errors."""
    fingerprint_predictions: np.ndarray | None = None
    """Those of the fingerprint model alone, if the run has one."""

    @property
    def groups(self) -> list["SplitPredictions"]:
        """The labels and the predictions of each target group."""
        groups = zip(self.task.groups, self.graphs.groups, unpack_groups(self.predictions), strict=True)
        return [
            replace(
                self,
                task=task,
                graphs=replace(graphs, extra_groups=()),
                predictions=values,
                intervals=self.intervals[index : index + 1],
            )
            for index, (task, graphs, values) in enumerate(groups)
        ]

    @property
    def point_predictions(self) -> np.ndarray:
        """The result of `Task.compute_point_predictions`, for a single target group."""
        return self.task.compute_point_predictions(self.predictions)

    def compute_result(self, step: int | str, resample_count: int = 0) -> dict[str, Any]:
        """Returns the dict of `TrainedModel.evaluate` for `step`, with intervals unless `resample_count` is 0."""
        result = {
            "split": self.split,
            "step": step,
            "skipped": self.skipped_count,
            "training_overlap": None if self.overlap_mask is None else int(self.overlap_mask.sum()),
            "overlap_level": self.overlap_level,
            **asdict(self.task.score_graph_set(self.graphs, self.predictions)),
            "baseline": self.task.score_baseline(self.graphs).metrics,
        }
        if self.fingerprint_predictions is not None:
            result["fingerprint_baseline"] = self.task.score_graph_set(
                self.graphs, self.fingerprint_predictions
            ).metrics
        if calibration := self._score_calibration():
            result["calibration"] = calibration
        if resample_count:
            result["intervals"] = self.compute_intervals(resample_count)
        return result

    def _score_calibration(self) -> dict[str, Any] | None:
        """Returns the level of the prediction intervals, and their metrics by target and as means over the targets."""
        per_target: dict[str, Any] = {}
        for group, intervals in zip(self.groups, self.intervals, strict=False):
            if intervals:
                level = intervals.level
                per_target |= intervals.score_coverage(group.graphs, group.point_predictions)
        if not per_target:
            return None
        names = dict.fromkeys(name for metrics in per_target.values() for name in metrics)
        return {"level": level, "metrics": summarize_scores(0, per_target, names).metrics, "per_target": per_target}

    def compute_intervals(self, resample_count: int) -> dict[str, list[float] | None]:
        """Returns each metric's 95% percentile interval over `resample_count` bootstrap resamples.

        The unit of resampling is the graph, because the nodes or pairs of one graph are not independent. If there is
        only one graph, the unit is its labeled node or pair.
        """
        resamplers = [_Resampler(group) for group in self.groups]
        rng = np.random.RandomState(0)
        samples: dict[str, list[float]] = {name: [] for name in self.task.metrics}
        with open_progress_bar(
            "resample", 0, resample_count, enabled=distributed.is_primary_process()
        ) as update_progress:
            for resample_number in range(1, resample_count + 1):
                # Groups with the same number of units get the same resample.
                unit_counts = dict.fromkeys(resampler.unit_count for resampler in resamplers)
                units = {count: rng.randint(max(count, 1), size=count) for count in unit_counts}
                results = [resampler.score_units(units[resampler.unit_count]) for resampler in resamplers]
                scores = self.task.combine_scores(*zip(*results, strict=True))
                for name, value in scores.metrics.items():
                    if value is not None:
                        samples[name].append(value)
                update_progress(resample_number, "bootstrap")
        return {
            name: np.percentile(values, [2.5, 97.5]).tolist() if values else None for name, values in samples.items()
        }


class _Resampler:
    """Scores bootstrap resamples of the predictions of one target group."""

    def __init__(self, group: SplitPredictions) -> None:
        graphs = group.graphs
        self._task = group.task
        self._labels = graphs.labels
        self._ranks = group.task.compute_reciprocal_ranks(graphs, group.predictions)
        self._predictions = clip_to_bounds(group.predictions, graphs.labels, graphs.bounds)
        if len(graphs) > 1 or group.task.schema.task == PAIRS_TASK:
            self._unit_starts = graphs.item_offsets[:-1]
            self._unit_sizes = graphs.n_item
        else:
            self._unit_starts = np.flatnonzero(is_labeled(graphs.labels))
            self._unit_sizes = np.ones_like(self._unit_starts)
        self.unit_count = len(self._unit_starts)

    def score_units(self, units: np.ndarray) -> tuple[Scores, np.ndarray]:
        """Returns the scores and the labels of the resample that has the indices `units`."""
        rows = expand_ranges(self._unit_starts[units], self._unit_sizes[units])
        labels, ranks = self._labels[rows], None if self._ranks is None else self._ranks[rows]
        return self._task.score_predictions(labels, self._predictions[rows], ranks), labels


def check_resample_count(resample_count: int) -> None:
    """Raises `InputError` unless `resample_count` is 0 or in the supported range."""
    if resample_count and not _MIN_RESAMPLE_COUNT <= resample_count <= _MAX_RESAMPLE_COUNT:
        raise InputError(
            f"bootstrap takes from {_MIN_RESAMPLE_COUNT} to {_MAX_RESAMPLE_COUNT:,} resamples, not {resample_count:,}."
        )
