"""Pre-training without labels: some nodes and edges lose their features, which become the targets.

A masked category becomes the out-of-vocabulary one, and a masked number the training mean. The inputs of the model are
therefore those of a labeled run, which can start from its parameters.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.common.errors import InputError
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.compact_columns import densify_matrix
from shardgraph.graphs.containers.graph_set import GraphSet
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.segments import compute_local_indices
from shardgraph.graphs.features.columns import make_feature_key
from shardgraph.graphs.features.transform import FeatureTransform, strip_component_index
from shardgraph.graphs.labels.splits import SPLITS, TRAIN, Split
from shardgraph.graphs.molecules.arrays import ATOM_FEATURES, BOND_FEATURES, BOND_INDEPENDENT_FEATURES
from shardgraph.graphs.schema import Schema, TargetGroup

# The other features of a molecule follow from these and from its structure. They are masked, but are not targets.
_MOLECULE_TARGETS = (*BOND_INDEPENDENT_FEATURES, "bond")
_BOND_DERIVED_ATOM_FEATURES = tuple(name for name in ATOM_FEATURES if name not in BOND_INDEPENDENT_FEATURES)


class _TargetColumns(NamedTuple):
    """The feature columns that form one target group."""

    field_level: str
    """ "node" or "edge"."""
    is_categorical: bool
    names: list[str]


def _get_transform(schema: Schema, field_level: str) -> FeatureTransform:
    return schema.nodes if field_level == "node" else schema.edges


def _list_maskable_columns(schema: Schema, field_level: str) -> list[str]:
    """Returns the columns at `field_level`, except those of a whole graph, of which every node has a copy."""
    graph_keys = {make_feature_key(name) for name, level in schema.feature_levels.items() if level == "graph"}
    names = _get_transform(schema, field_level).names
    return [name for name in names if graph_keys.isdisjoint((name, strip_component_index(name)))]


def _list_target_columns(schema: Schema) -> list[_TargetColumns]:
    derived_names = {*ATOM_FEATURES, *BOND_FEATURES} - set(_MOLECULE_TARGETS) if schema.smiles_column else set()
    groups = []
    for field_level in ("node", "edge"):
        transform = _get_transform(schema, field_level)
        names = [name for name in _list_maskable_columns(schema, field_level) if name not in derived_names]
        groups += [
            _TargetColumns(field_level, True, [name for name in names if len(transform.categories.get(name, ())) > 1]),
            _TargetColumns(field_level, False, [name for name in names if name in transform.numbers]),
        ]
    return [group for group in groups if group.names]


def add_masked_targets(schema: Schema) -> Schema:
    """Returns `schema` with its node and edge features as the targets."""
    target_columns = _list_target_columns(schema)
    if not target_columns:
        raise InputError(
            "data.task=masked predicts masked features, but the nodes and edges have none that vary. Name some in "
            "data.features, or pre-train on the edges with --data.task=link."
        )
    prefix = make_feature_key("")
    name_counts = Counter(name.removeprefix(prefix) for group in target_columns for name in group.names)
    groups = []
    for field_level, is_categorical, names in target_columns:
        vocabularies = _get_transform(schema, field_level).categories
        is_edge = field_level == "edge"
        groups.append(
            TargetGroup(
                task="multiclass" if is_categorical else "regression",
                level="pair" if is_edge else "node",
                targets=tuple(
                    short_name if name_counts[short_name := name.removeprefix(prefix)] == 1 else f"{field_level} {name}"
                    for name in names
                ),
                classes=tuple(tuple(map(str, vocabularies.get(name, ()))) for name in names),
                target_fields=(),
                pairs="edge" if is_edge else None,
                symmetric=is_edge and not schema.directed,
            )
        )
    return replace(schema.replace_groups(groups), is_masked=True)


@dataclass(frozen=True)
class FeatureMasker:
    """Masks different nodes and edges of the training graphs at each step."""

    unmasked_graphs: GraphSet
    schema: Schema
    mask_fraction: float
    """The fraction of each graph's nodes and edges to mask, from `data.masked_fraction`."""
    is_held_out: Bool[np.ndarray, " nodes"] | None = None
    """For a single graph, the nodes of val and test. They and the edges to later nodes are always masked."""

    @cached_property
    def graphs(self) -> GraphSet:
        """The graphs, with the target groups of a step but with no label."""
        graphs = self.unmasked_graphs
        groups = []
        for group in self.schema.groups:
            labels = np.broadcast_to(np.nan, (0 if group.pairs else graphs.n_node.sum(), len(group.targets)))
            pairs = PairIndex.make_empty(len(graphs)) if group.pairs else None
            groups.append(GraphSet(graphs.packed, graphs.ids, group.level, labels, pairs))
        return GraphSet.from_groups(groups)

    @property
    def max_pair_counts(self) -> Int[np.ndarray, " graphs"] | None:
        """An upper bound on the number of labeled edges that a step has for each graph, if edges have labels."""
        if not any(group.pairs for group in self.schema.groups):
            return None
        n_edge = self.unmasked_graphs.n_edge
        return np.minimum(n_edge, (1 + self.schema.directed) * np.ceil(self.mask_fraction * n_edge).astype(np.int64))

    def sample_batch(self, ids: Int[np.ndarray, " batch"], seed: int, step: int) -> GraphSet:
        """Returns the graphs `ids` in that order, masked and labeled as a pure function of `seed` and `step`."""
        rng = np.random.RandomState([seed, step, 2])
        graphs = replace(self.unmasked_graphs, ids=self.unmasked_graphs.ids[ids])
        arrays = graphs.packed.take(graphs.ids)
        node_graphs = np.arange(len(graphs)).repeat(graphs.n_node)
        is_visible = np.ones(len(node_graphs), bool) if self.is_held_out is None else ~self.is_held_out
        node_mask = self._sample_mask(node_graphs, is_visible, rng)
        # An edge and its reverse are masked together, because either would reveal the other.
        edges = _get_edges(arrays)
        _, first_edges, unit_indices = np.unique(
            edges.compute_keys(graphs.n_node, ordered=False), return_index=True, return_inverse=True
        )
        first_nodes = edges.compute_global_indices(graphs.n_node).min(axis=0)[first_edges]
        edge_mask = self._sample_mask(node_graphs[first_nodes], is_visible[first_nodes], rng)[unit_indices]
        return self._mask_and_label(graphs, arrays, node_mask, edge_mask)

    def label_held_out_nodes(self, node_mask: Bool[np.ndarray, " nodes"]) -> GraphSet:
        """Returns the single graph with the labels of the held-out nodes in `node_mask`, and of their edges."""
        graphs = self.unmasked_graphs
        arrays = graphs.packed.take(graphs.ids)
        return self._mask_and_label(graphs, arrays, node_mask, node_mask[_get_edges(arrays).node_indices.min(axis=0)])

    def _sample_mask(
        self, graph_indices: np.ndarray, is_eligible: np.ndarray, rng: np.random.RandomState
    ) -> np.ndarray:
        """Selects `mask_fraction` of each graph's eligible items, rounded up. `graph_indices` is sorted."""
        candidates = np.flatnonzero(is_eligible)
        graph_indices = graph_indices[candidates]
        counts = np.bincount(graph_indices)
        order = np.lexsort([rng.random(len(candidates)), graph_indices])
        is_selected = compute_local_indices(counts) < self.mask_fraction * counts[graph_indices]
        mask = np.zeros(len(is_eligible), bool)
        mask[candidates[order[is_selected]]] = True
        return mask

    def _mask_and_label(
        self, graphs: GraphSet, arrays: dict[str, np.ndarray], node_mask: np.ndarray, edge_mask: np.ndarray
    ) -> GraphSet:
        """Returns `graphs` with the features in `node_mask` and `edge_mask` as labels. It modifies their `arrays`."""
        schema = self.schema
        arrays["node_numbers"] = densify_matrix(arrays["node_numbers"].copy())
        edges = _get_edges(arrays)
        senders, receivers = edges.node_indices
        is_labeled_edge = edge_mask if schema.directed else edge_mask & (senders <= receivers)
        labeled_edges = edges.select_pairs(is_labeled_edge)
        group_labels = []
        for columns in _list_target_columns(schema):
            if columns.field_level == "edge":
                labels = self._read_labels(arrays, columns, is_labeled_edge)
            else:
                labels = np.full((len(node_mask), len(columns.names)), np.nan)
                labels[node_mask] = self._read_labels(arrays, columns, node_mask)
            group_labels.append(labels)

        endpoints = edges.compute_global_indices(graphs.n_node)
        if self.is_held_out is not None:
            node_mask = node_mask | self.is_held_out
            edge_mask = edge_mask | self.is_held_out[endpoints.min(axis=0)]
        for field_level, mask in (("node", node_mask), ("edge", edge_mask)):
            self._clear_features(arrays, field_level, np.flatnonzero(mask), _list_maskable_columns(schema, field_level))
        if schema.smiles_column:
            # The hydrogen counts and the hybridization of a bond's atoms would reveal its order.
            self._clear_features(arrays, "node", endpoints[:, edge_mask].ravel(), _BOND_DERIVED_ATOM_FEATURES)
        packed, ids = graphs.pack_arrays(arrays), np.arange(len(graphs))
        return GraphSet.from_groups(
            GraphSet(packed, ids, group.level, labels, labeled_edges if group.pairs else None)
            for group, labels in zip(schema.groups, group_labels, strict=True)
        )

    def _read_labels(self, arrays: dict[str, np.ndarray], columns: _TargetColumns, row_mask: np.ndarray) -> np.ndarray:
        """Returns the class indices, or the values in their original units, of `columns` in the rows of `row_mask`."""
        field_level, is_categorical, names = columns
        transform = _get_transform(self.schema, field_level)
        if is_categorical:
            indices = _find_columns(transform.categories, names)
            labels = arrays[f"{field_level}_categories"][row_mask][:, indices] - transform.table_offsets[indices] - 1
            return np.where(labels < 0, np.nan, labels)  # A category that training did not have is not a class.
        center, scale = np.array([transform.numbers[name] for name in names]).T
        return arrays[f"{field_level}_numbers"][row_mask][:, _find_columns(transform.numbers, names)] * scale + center

    def _clear_features(
        self, arrays: dict[str, np.ndarray], field_level: str, rows: np.ndarray, names: Collection[str]
    ) -> None:
        transform = _get_transform(self.schema, field_level)
        indices = _find_columns(transform.categories, names)
        arrays[f"{field_level}_categories"][np.ix_(rows, indices)] = transform.table_offsets[indices]
        arrays[f"{field_level}_numbers"][np.ix_(rows, _find_columns(transform.numbers, names))] = 0


def _get_edges(arrays: dict[str, np.ndarray]) -> PairIndex:
    return PairIndex(arrays["n_edge"], np.stack([arrays["senders"], arrays["receivers"]]))


def _find_columns(column_names: Collection[str], names: Collection[str]) -> Int[np.ndarray, " columns"]:
    """Returns the indices of those of `column_names` that are in `names`."""
    name_set = set(names)
    return np.flatnonzero([name in name_set for name in column_names])


def make_masked_splits(
    graphs: GraphSet, split: Split, schema: Schema, config: DataConfig
) -> tuple[dict[str, GraphSet], FeatureMasker]:
    """Builds the splits for `data.task=masked`.

    Args:
        graphs: The dataset's graphs, at the graph level.
        split: An assignment of the graphs, or of the nodes of a single graph.
        schema: The result of `add_masked_targets`.
        config: Supplies `masked_fraction`, and `split_seed`, which fixes the masks of the splits.

    Returns:
        The masked and labeled graphs of each split and of "all", and the sampler to train on.
    """

    def sample_fixed_mask(masker: FeatureMasker) -> GraphSet:
        return masker.sample_batch(np.arange(len(masker.unmasked_graphs)), config.split_seed % 2**32, step=0)

    masks = {name: split.assignment == index for index, name in enumerate(SPLITS)}
    if split.field_level == "graph":
        maskers = {
            name: FeatureMasker(graphs.select_graphs(mask), schema, config.masked_fraction)
            for name, mask in (masks | {"all": np.ones(len(graphs), bool)}).items()
        }
        return {name: sample_fixed_mask(masker) for name, masker in maskers.items()}, maskers["train"]
    masks["all"] = split.assignment > TRAIN
    masker = FeatureMasker(graphs, schema, config.masked_fraction, is_held_out=masks["all"])
    splits = {name: masker.label_held_out_nodes(masks[name]) for name in ("val", "test", "all")}
    return {"train": sample_fixed_mask(masker), **splits}, masker
