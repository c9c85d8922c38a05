"""An ensemble of runs that were trained on the same task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.train.inference.base import InferenceModel
from shardgraph.train.inference.evaluation import SplitPredictions, check_resample_count
from shardgraph.train.inference.evaluation_data import DataSource, resolve_arguments
from shardgraph.train.inference.trained_model import TrainedModel
from shardgraph.train.tasks.pairs import average_predictions

_COMMON_SCHEMA_FIELDS = (
    *("task", "level", "targets", "classes", "pairs", "extra_groups"),
    *("directed", "coordinates", "order", "feature_levels", "alphabet", "first_position"),
)
_COUNT_KEYS = ("count", "skipped", "training_overlap")


class Ensemble(InferenceModel):
    """Predicts the mean of its members' predictions. `fit` and `load` return it for several runs.

    Args:
        members: Models with the same task, targets and kinds of input.
        run_dir: The directory of the experiment, if the members belong to one.

    Raises:
        InputError: `members` is empty, or its models are incompatible.
    """

    def __init__(self, members: Sequence[TrainedModel], run_dir: str | Path | None = None) -> None:
        if not members:
            raise InputError("An ensemble needs at least one run.")
        self._members = list(members)
        self.run_dir = run_dir
        self.config = members[0].config
        self.task = members[0].task
        # Inputs are read once, with this schema. A member without descriptors ignores them.
        self.schema = max((member.schema for member in members), key=lambda schema: schema.has_descriptors)
        for member in members:
            _check_compatibility(member, members[0])
            member.share_executables(members)

    @property
    def members(self) -> list[TrainedModel]:
        """The models whose predictions are averaged."""
        return self._members

    def list_splits(self) -> list[str]:
        """Returns the split names that the datasets of all members have."""
        first_splits, *other_splits = (member.list_splits() for member in self.members)
        return [split for split in first_splits if all(split in splits for splits in other_splits)]

    def predict_with_spread(self, graphs: Any) -> tuple[Any, Any]:
        """Returns the mean and the standard deviation of the members' predictions, each shaped as in `predict`.

        Args:
            graphs: The same as for `predict`.
        """
        predictions = self._predict_members(graphs)
        means = [values.mean(axis=0) for values in predictions]
        deviations = [values.std(axis=0, ddof=min(1, len(values) - 1)) for values in predictions]
        return self._name_predictions(means), self._name_predictions(deviations)

    def evaluate(
        self,
        split: str | DataSource | None = None,
        data: DataSource | None = None,
        bootstrap: int = 0,
        *,
        interval: float | None = None,
    ) -> dict[str, Any]:
        """Computes the metrics of each member, and of their mean prediction.

        Args:
            split: "train", "val", "test" or "all". The default is "test", or "all" for new data without splits, of
                which no other split can be requested. `evaluate(data)` is short for `evaluate(data=data)`.
            data: A path, or labeled graphs in any form that `fit` takes, to use instead of the members' datasets.
            bootstrap: The number of bootstrap resamples for 95% confidence intervals, or 0 for none.
            interval: The level of the prediction intervals whose coverage is scored, by default 0.9.

        Returns:
            A dict in which "metrics" is the mean of the members' metrics, "spread" is their standard deviation, and
            "members" has each member's result. "ensemble" is the result of the mean prediction, or None if the members
            were evaluated on different graphs, as folds are. "training_overlap" counts the evaluated items that any
            member was trained on or, if their graphs differ, is the sum of the members' counts.
        """
        check_resample_count(bootstrap)
        split, data = resolve_arguments(split, data)
        splits = [member.predict_split(split, data, interval) for member in self.members]
        has_same_graphs = self._has_same_graphs(splits, is_new_data=data is not None)
        results = [
            {
                "run": str(member.run_dir),
                **member_split.compute_result(member.step, 0 if has_same_graphs else bootstrap),
            }
            for member, member_split in zip(self.members, splits, strict=True)
        ]
        if has_same_graphs:
            masks = [member_split.overlap_mask for member_split in splits if member_split.overlap_mask is not None]
            ensemble_result = replace(
                splits[0],
                predictions=average_predictions(self.task, [split.predictions for split in splits]),
                intervals=self.find_intervals(interval),
                fingerprint_predictions=None,
                overlap_mask=np.any(masks, axis=0) if len(masks) == len(splits) else None,
            ).compute_result("each member's", bootstrap)
            counts = {key: ensemble_result[key] for key in _COUNT_KEYS}
        else:
            member_counts = {key: [result[key] for result in results] for key in _COUNT_KEYS}
            counts = {key: None if None in values else sum(values) for key, values in member_counts.items()}
            ensemble_result = None
        metrics = [result["metrics"] for result in results]
        baseline_keys = [
            key for key in ("baseline", "fingerprint_baseline") if all(key in result for result in results)
        ]
        return {
            "split": splits[0].split,
            "step": [member.step for member in self.members],
            **counts,
            "overlap_level": splits[0].overlap_level,
            "metrics": _aggregate_metrics(metrics, np.mean),
            "spread": _aggregate_metrics(metrics, partial(np.std, ddof=1), min_value_count=2),
            **{key: _aggregate_metrics([result[key] for result in results], np.mean) for key in baseline_keys},
            "members": results,
            "ensemble": ensemble_result,
        }

    def _has_same_graphs(self, splits: Sequence[SplitPredictions], is_new_data: bool) -> bool:
        # The fingerprints of folds differ in the split assignment, which evaluating all of the new data does not use.
        if is_new_data and self.schema.task != "link" and all(split.split == "all" for split in splits):
            return True
        return all(split.fingerprint == splits[0].fingerprint for split in splits)


def _check_compatibility(member: TrainedModel, reference: TrainedModel) -> None:
    for name in _COMMON_SCHEMA_FIELDS:
        actual = getattr(member.schema, name)
        expected = getattr(reference.schema, name)
        if actual != expected:
            raise InputError(f"{member.run_dir} has the {name} {actual}, but {reference.run_dir} has {expected}.")
    actual, expected = member.config.train.objective, reference.config.train.objective
    if actual != expected:
        raise InputError(f"{member.run_dir} has the train.objective {actual}, but {reference.run_dir} has {expected}.")


def _aggregate_metrics(
    member_metrics: Sequence[dict[str, float | None]], statistic: Callable[[list[float]], Any], min_value_count: int = 1
) -> dict[str, float | None]:
    """Applies `statistic` to each metric's defined values. Fewer than `min_value_count` of them give None."""
    aggregated: dict[str, float | None] = {}
    for name in member_metrics[0]:
        values = [value for metrics in member_metrics if (value := metrics[name]) is not None]
        aggregated[name] = float(statistic(values)) if len(values) >= min_value_count else None
    return aggregated
