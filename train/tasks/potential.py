"""The targets of a potential, and the reference energies that are subtracted from its labels in float64."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from shardgraph.common.errors import InputError, format_names, quote_text, suggest_closest_name
from shardgraph.graphs import GraphSet, PredictionInputs, Schema
from shardgraph.graphs.containers.segments import expand_ranges
from shardgraph.graphs.containers.target_groups import pack_groups, unpack_groups
from shardgraph.graphs.features.transform import strip_component_index
from shardgraph.train.config import TrainConfig

_ELEMENT_NAME = re.compile(
    r"(column )?(elements?|species|symbols?|z|numbers|atomic.?num\w*|atom.?types?)", re.IGNORECASE
)
_ELEMENT_COUNT = 118
_ANY_ELEMENT = "any"
"""The only element of data that has no element feature."""
# Residuals below this fraction of the energies are rounding errors of an exact fit.
_MIN_RELATIVE_RESIDUAL = 1e-10


class TargetColumns(NamedTuple):
    """Consecutive columns of the labels of one target group."""

    group: int
    start: int
    stop: int

    def select_values(self, values_by_group: Sequence[Any]) -> Any:
        """Returns these columns of `values_by_group`, whose elements have the targets on axis 1."""
        return values_by_group[self.group][:, self.start : self.stop]


def list_fields(schema: Schema, level: str, width: int) -> dict[str, TargetColumns]:
    """Returns the regression fields of `schema` at `level` that have `width` values, by name."""
    fields = {}
    for group_index, group in enumerate(schema.groups):
        if (group.task, group.level) != ("regression", level):
            continue
        owners = [name if name in group.target_fields else strip_component_index(name) for name in group.targets]
        for name in group.target_fields:
            if width and owners.count(name) == width:
                fields[name] = TargetColumns(group_index, owners.index(name), owners.index(name) + width)
    return fields


def locate_targets(schema: Schema, config: TrainConfig) -> tuple[TargetColumns, TargetColumns | None]:
    """Returns the columns of `config.energy`, and those of `config.forces` if it is set.

    Raises:
        InputError: One of them is not a target of `schema` with the required level and size.
    """

    def require_field(key: str, name: Any, level: str, width: int) -> TargetColumns:
        fields = list_fields(schema, level, width)
        if name not in fields:
            raise InputError(
                f"train.{key} is {quote_text(str(name))}, but must be one of data.targets: a regression target with "
                f"{width} value(s) for each {level}.{suggest_closest_name(str(name), fields)} The run has "
                f"{format_names(fields) or 'none'}. See data.target_tasks and data.target_levels."
            )
        return fields[name]

    if not schema.dimensions:
        raise InputError(
            "train.energy and train.forces require coordinates, and the run has none. See data.coordinates."
        )
    if schema.subgraphs:
        raise InputError("train.energy and train.forces require whole graphs. Set --data.subgraph_nodes=0.")
    energy = require_field("energy", config.energy, "graph", 1)
    return energy, require_field("forces", config.forces, "node", schema.dimensions) if config.forces else None


@dataclass(frozen=True)
class Potential:
    """The energy and the forces among the targets of a run. The model predicts an energy minus its reference."""

    schema: Schema
    energy: TargetColumns
    forces: TargetColumns | None
    element_feature: str | None
    """The categorical node feature that holds the element. Without one, all the nodes have the same reference."""
    reference_energies: Mapping[Any, float]
    """By each element of the training split."""
    energy_mean: float
    """The mean of the training energies, which `Regression` subtracts too. It is NaN if there are none."""

    @classmethod
    def from_statistics(cls, schema: Schema, config: TrainConfig, statistics: dict[str, Any]) -> Self:
        """Returns the potential of `config`, with the `statistics` to which `add_potential_statistics` has added."""
        energy, forces = locate_targets(schema, config)
        mean = statistics.get("groups", [statistics])[energy.group]["mean"][energy.start]
        references = dict(statistics["reference_energies"])
        return cls(schema, energy, forces, statistics["element_feature"], references, np.nan if mean is None else mean)

    def subtract_references(self, graphs: GraphSet) -> GraphSet:
        """Returns `graphs` with the energy labels that `Regression` standardizes for the loss."""
        labels = self._add_to_energies([group.labels for group in graphs.groups], -self.compute_offsets(graphs))
        return GraphSet.from_groups(
            replace(group, labels=values) for group, values in zip(graphs.groups, labels, strict=True)
        )

    def add_references(self, graphs: GraphSet, predictions: Any) -> Any:
        """Returns the decoded `predictions` for `graphs`, by target group, with total energies."""
        return pack_groups(self._add_to_energies(unpack_groups(predictions), self.compute_offsets(graphs)))

    def _add_to_energies(self, values_by_group: Sequence[np.ndarray], offsets: np.ndarray) -> list[np.ndarray]:
        results = list(values_by_group)
        results[self.energy.group] = np.array(results[self.energy.group], np.float64)
        self.energy.select_values(results)[:, 0] += offsets
        return results

    def compute_offsets(self, graphs: GraphSet) -> Float[np.ndarray, " graphs"]:
        """Returns the sum of the reference energies of each of `graphs`, minus `energy_mean`.

        Raises:
            InputError: A graph has an element that the training split lacks.
        """
        sums = self._sum_references(graphs)
        if len(invalid_indices := np.flatnonzero(np.isnan(sums))):
            raise InputError(f"{graphs.format_location(int(invalid_indices[0]))}: {self._describe_unseen_elements()}.")
        return sums - self.energy_mean

    def find_unseen_elements(self, inputs: PredictionInputs) -> dict[int, str]:
        """Returns the argument of `inputs.reject_graphs` for the graphs with elements that the training split lacks."""
        graphs = inputs.graphs
        # The records hold only the features that the format defines.
        elements = np.asarray(inputs.records.graphs.node_features.get(self.element_feature or "", ()))
        offsets = graphs.packed.node_offsets
        return {
            graph_id: self._describe_unseen_elements(elements[offsets[graph_id] : offsets[graph_id + 1]].tolist())
            for graph_id in graphs.ids[np.isnan(self._sum_references(graphs))].tolist()
        }

    def _describe_unseen_elements(self, elements: Sequence[Any] = ()) -> str:
        unseen = format_names(str(name) for name in dict.fromkeys(elements) if name not in self.reference_energies)
        return (
            f"{f'the element {unseen}' if unseen else 'an element'} is not in the training split, so it has no "
            f"reference energy. The run supports only {format_names(map(str, self.reference_energies), _ELEMENT_COUNT)}"
        )

    def _sum_references(self, graphs: GraphSet) -> Float[np.ndarray, " graphs"]:
        elements, counts = _count_elements(graphs, self.schema, self.element_feature)
        return counts @ np.array([self.reference_energies.get(element, np.nan) for element in elements])


def add_potential_statistics(
    schema: Schema, config: TrainConfig, graphs: GraphSet, group_statistics: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Fits the reference energies to the training `graphs`, and returns the statistics that store them.

    It also rescales the energy and the forces in `group_statistics`, so that the standardized forces are the negative
    gradient of the standardized energy with respect to `Batch.node_positions`.
    """
    energy, forces = locate_targets(schema, config)
    labels = [group.labels for group in graphs.groups]
    element_feature = next(filter(_ELEMENT_NAME.fullmatch, schema.nodes.categories), None)
    elements, counts = _count_elements(graphs, schema, element_feature)
    energies = energy.select_values(labels)[:, 0]
    has_energy = ~np.isnan(energies)
    references, residuals = _fit_references(counts[has_energy], energies[has_energy])

    energy_statistics = group_statistics[energy.group]
    energy_scale = _compute_rms(residuals)
    if energy_scale <= _MIN_RELATIVE_RESIDUAL * _compute_rms(energies):
        energy_scale = 1.0
    if forces:
        force_scale = _compute_rms(forces.select_values(labels)) or 1.0
        energy_scale = force_scale * schema.length
        for column in range(forces.start, forces.stop):
            group_statistics[forces.group]["mean"][column] = 0.0
            group_statistics[forces.group]["deviation"][column] = force_scale
        # The squared error of a sum over the nodes grows with their number, and that of a force component does not.
        label_scales = [energy_statistics["label_scale"]] * labels[energy.group].shape[1]
        label_scales[energy.start] /= float(graphs.n_node.mean())
        energy_statistics["label_scale"] = label_scales
    energy_statistics["deviation"][energy.start] = energy_scale
    present_indices = np.flatnonzero(counts.sum(axis=0))
    return {
        "element_feature": element_feature,
        "reference_energies": [[elements[index], float(references[index])] for index in present_indices],
    }


def _fit_references(counts: sparse.csr_array, energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the least-squares energy of each column of `counts`, and the residuals of `energies`.

    If the compositions do not determine the solution, as with a single molecule, it is the one with the smallest norm.
    """
    # The Gram matrix of integers is exact, and its size does not grow with the number of graphs.
    inverse_gram = np.linalg.pinv((counts.T @ counts).toarray(), rtol=1e-13, hermitian=True)
    references = np.zeros(counts.shape[1])
    for _ in range(2):  # The second pass corrects the rounding errors of the normal equations.
        references += inverse_gram @ (counts.T @ (energies - counts @ references))
    return references, energies - counts @ references


def _count_elements(graphs: GraphSet, schema: Schema, feature: str | None) -> tuple[list[Any], sparse.csr_array]:
    """Returns the values of the node `feature`, with None for all others, and their counts as [graphs, values]."""
    graph_indices = np.arange(len(graphs)).repeat(graphs.n_node)
    elements: list[Any] = [_ANY_ELEMENT]
    element_indices: Int[np.ndarray, " nodes"] = np.zeros_like(graph_indices)
    if feature is not None:
        elements = [None, *schema.nodes.categories[feature]]
        column = list(schema.nodes.categories).index(feature)
        node_indices = expand_ranges(graphs.packed.node_offsets[graphs.ids], graphs.n_node)
        table_rows = graphs.packed.arrays["node_categories"][node_indices, column].astype(np.int64)
        element_indices = table_rows - schema.nodes.table_offsets[column]
    ones = np.ones(len(graph_indices))
    return elements, sparse.csr_array((ones, (graph_indices, element_indices)), shape=(len(graphs), len(elements)))


def _compute_rms(values: np.ndarray) -> float:
    """Returns the root mean square of the `values` that are not NaN, or 0 if there are none."""
    values = values[~np.isnan(values)]
    return float(np.sqrt(np.square(values).mean())) if len(values) else 0.0
