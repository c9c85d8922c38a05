"""Detects force labels among the targets, and scores a run that has them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs import Dataset, GraphSet, Schema
from shardgraph.train.config import TrainConfig
from shardgraph.train.tasks.base import Metric, Scores, Task
from shardgraph.train.tasks.multitask import RELATIVE_ERROR, MultiTask
from shardgraph.train.tasks.potential import TargetColumns, list_fields, locate_targets

_FORCE_NAME = re.compile(r"(.*[^a-z])?forces?([^a-z].*)?|f|neg_dy", re.IGNORECASE)
_ENERGY_NAME = re.compile(r".*energ(y|ies).*|e", re.IGNORECASE)
_COMPONENT_NAME = re.compile(r"f(orces?)?[ _.]?[xyz]", re.IGNORECASE)
_VECTOR_DIMENSIONS = (2, 3)
# The forces of an isolated system sum to zero. Independent values would give a ratio of 1.
_MAX_NET_FORCE_RATIO = 0.01
_PLAIN_TARGET_ADVICE = "To train it as a plain node target, set --train.forces=false."
# By metric name: whether it scores the forces, the metric of a component, and the exponent of the mean that pools it.
_POOLED_METRICS = {
    "force_rmse": (True, "rmse", 2),
    "force_mae": (True, "mae", 1),
    "energy_rmse": (False, "rmse", 2),
    "energy_mae": (False, "mae", 1),
}


class ForceTask(MultiTask):
    """An energy and its forces, with any other targets. The force metrics pool the components.

    The arguments are those of `MultiTask`.
    """

    def __init__(self, schema: Schema, config: TrainConfig, tasks: Sequence[Task]) -> None:
        super().__init__(schema, replace(config, metric=None), tasks)
        energy, forces = locate_targets(schema, config)
        assert forces
        self._energy, self._forces = energy, forces
        pooled_metrics = dict.fromkeys(_POOLED_METRICS, Metric(lambda *_: None, higher_is_better=False))
        has_other_targets = sum(len(group.targets) for group in schema.groups) > 1 + schema.dimensions
        self.metrics = pooled_metrics | self.metrics
        self._select_metric(config.metric or (RELATIVE_ERROR if has_other_targets else "force_rmse"))
        if not has_other_targets:  # The other means over the targets would mix the units of energy and force.
            self.metrics = pooled_metrics | {self.metric_name: self.metrics[self.metric_name]}

    def combine_scores(self, scores: Sequence[Scores], labels: Sequence[np.ndarray]) -> Scores:
        combined = super().combine_scores(scores, labels)
        for name, (is_force, component_metric, exponent) in _POOLED_METRICS.items():
            columns = self._forces if is_force else self._energy
            components = list(scores[columns.group].per_target.values())[columns.start : columns.stop]
            label_counts = (~np.isnan(columns.select_values(labels))).sum(axis=0)
            errors = np.array([metrics.get(component_metric) for metrics in components], float)[label_counts > 0]
            is_defined = len(errors) > 0 and not np.isnan(errors).any()
            combined.defined_targets[name] = len(errors) if is_defined else 0
            if is_defined:
                mean = np.average(errors**exponent, weights=label_counts[label_counts > 0])
                combined.metrics[name] = float(mean ** (1 / exponent))
        return replace(
            combined,
            metrics={name: combined.metrics[name] for name in self.metrics},
            defined_targets={name: combined.defined_targets[name] for name in self.metrics},
        )


def select_force_targets(dataset: Dataset, config: TrainConfig, fixed_keys: Collection[str]) -> dict[str, str]:
    """Returns the values of `train.forces` and `train.energy` that `dataset` implies, where `config` has none.

    Args:
        dataset: Provides the targets and their training labels.
        config: The requested config.
        fixed_keys: If "train.forces" is among them and is None, as in a run of an earlier format, it stays None.

    Raises:
        InputError: A target looks like forces, but cannot be trained as the gradient of an energy.
    """
    if config.forces is False or (config.forces is None and "train.forces" in fixed_keys):
        return {}
    forces = config.forces if isinstance(config.forces, str) else _find_forces(dataset)
    if forces is None:
        if config.forces:
            raise InputError("train.forces is true, but no node target is named like forces. Set it to the name.")
        return {}
    values = {"train.forces": forces} if forces != config.forces else {}
    return values if config.energy else values | {"train.energy": _find_energy(dataset.schema, forces)}


def _find_forces(dataset: Dataset) -> str | None:
    schema = dataset.schema
    if schema.is_masked:
        return None
    for dimensions in [schema.dimensions] if schema.dimensions else _VECTOR_DIMENSIONS:
        if names := list(filter(_FORCE_NAME.fullmatch, list_fields(schema, "node", dimensions))):
            if not schema.dimensions:
                raise InputError(
                    f"The target {quote_text(names[0])} has a force vector for each node, but the run has no "
                    f"coordinates to differentiate an energy by. Name them in data.coordinates. {_PLAIN_TARGET_ADVICE}"
                )
            if len(names) > 1:
                raise InputError(f"The targets {format_names(names)} all look like forces. Name one in train.forces.")
            if dimensions > 1:
                return names[0]
    if schema.dimensions in _VECTOR_DIMENSIONS:
        _reject_unnamed_vectors(schema, dataset.splits["train"])
    return None


def _reject_unnamed_vectors(schema: Schema, graphs: GraphSet) -> None:
    """Raises `InputError` if a node target of `graphs` that is not named like forces appears to be a vector."""
    components = list(filter(_COMPONENT_NAME.fullmatch, list_fields(schema, "node", 1)))
    if len(components) == schema.dimensions:
        raise InputError(
            f"The targets {format_names(components)} look like the components of a force, which a model of distances "
            "can learn only as the gradient of an energy. Store them as one field, forces, with a list for each node. "
            "To train them as plain node targets, set --train.forces=false."
        )
    for name, columns in list_fields(schema, "node", schema.dimensions).items():
        if _has_zero_sums(graphs, columns):
            raise InputError(
                f"The target {quote_text(name)} has {schema.dimensions} values for each node that sum to zero in each "
                "graph, as forces do. A model of distances cannot learn a vector that rotates with the graph. If it is "
                f"the negative gradient of an energy, set --train.forces={name}. {_PLAIN_TARGET_ADVICE}"
            )


def _has_zero_sums(graphs: GraphSet, columns: TargetColumns) -> bool:
    values = np.nan_to_num(columns.select_values([group.labels for group in graphs.groups]))
    sums = np.add.reduceat(values, graphs.groups[columns.group].item_offsets[:-1])
    return len(graphs) > 1 and bool(np.linalg.norm(sums) < _MAX_NET_FORCE_RATIO * np.linalg.norm(values))


def _find_energy(schema: Schema, forces: str) -> str:
    scalars = list(list_fields(schema, "graph", 1))
    candidates = list(filter(_ENERGY_NAME.fullmatch, scalars)) or [name for name in scalars if name.lower() == "y"]
    if len(candidates) == 1:
        return candidates[0]
    remedy = (
        f"Name the energy in train.energy: one of {format_names(candidates or scalars)}."
        if scalars
        else f"Add the energy as a graph-level regression target, as in --data.targets=[energy,{forces}]."
    )
    raise InputError(
        f"The target {quote_text(forces)} has a force vector for each node, which a model of distances can learn only "
        f"as the gradient of an energy. {remedy} {_PLAIN_TARGET_ADVICE}"
    )
