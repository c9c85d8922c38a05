"""Derives the task, the labels and the split from the fields of a source."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, format_names
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.fields import find_field, get_field_pairs
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.labels.bounds import extract_bounds
from shardgraph.graphs.labels.missing_labels import (
    check_missing_is_unambiguous,
    clear_missing_values,
    find_marker_classes,
    keep_markers_as_classes,
)
from shardgraph.graphs.labels.splits import TRAIN, UNASSIGNED, Split
from shardgraph.graphs.labels.targets import Targets, find_target, select_target_fields
from shardgraph.graphs.labels.task_inference import encode_labels, find_classes, infer_field_tasks
from shardgraph.graphs.preprocessing.scan import ScanResult
from shardgraph.graphs.preprocessing.split_assignment import assign_splits
from shardgraph.graphs.schema import Schema, TargetGroup

Labels = Float[np.ndarray, "items targets"]
_MAX_BINARY_VALUE_COUNT = 3
"""Two classes, and a value that may mean "missing"."""


@dataclass(frozen=True)
class LabelData:
    """The labels of a dataset, with its task and its split. `Schema` documents the fields that both have."""

    targets: Targets
    task: str
    classes: tuple[tuple[str, ...], ...]
    labels: Labels
    """Values or class indices. A missing label is NaN."""
    split: Split
    pairs: PairIndex | None = None
    """At the pair level, the pair of each row of `labels`."""
    symmetric: bool = False
    bounds: np.ndarray | None = None
    """The value of `GraphSet.bounds`."""
    extra_groups: tuple["LabelData", ...] = ()
    """If the targets differ in task or level, the labels of each target group after the first."""

    @classmethod
    def make_unlabeled(cls, graph_count: int) -> "LabelData":
        """Returns a placeholder without targets, in which all `graph_count` graphs are in the training split."""
        return cls(
            targets=Targets((), "graph", []),
            task="regression",
            classes=(),
            labels=np.zeros((graph_count, 0)),
            split=Split("none", np.full(graph_count, TRAIN, np.int8), "graph", is_in_data=False),
        )

    @property
    def groups(self) -> tuple["LabelData", ...]:
        return (self, *self.extra_groups)

    def make_target_group(self) -> TargetGroup:
        """Returns what a schema stores about the first target group."""
        targets = self.targets
        names = ("link",) if self.task == "link" else tuple(column.name for column in targets.columns)
        pairs = targets.field_level if self.pairs else None
        return TargetGroup(self.task, targets.level, names, self.classes, targets.fields, pairs, self.symmetric)


def extract_labels(scan: ScanResult, config: DataConfig, directed: bool, schema: Schema | None) -> LabelData:
    """Finds the targets, encodes their labels and splits the data.

    Args:
        scan: The source, before `finalize_graphs`.
        config: Selects the targets, the task and the split.
        directed: Whether the edges are directed.
        schema: The schema of a trained run. With it, the classes and the symmetry are not inferred.
    """
    records = scan.records
    n_node = records.graphs.n_node
    if config.task == "masked":
        return _split_unlabeled_items(scan, config, directed, is_trained=schema is not None)
    field_names = select_target_fields(records, config)
    split = None
    groups = []
    levels = _read_targets_by_level(records, config, field_names, schema)
    for parts in levels:
        targets = Targets.concatenate(parts)
        pairs = _get_labeled_pairs(scan, targets)
        labels = _encode_provisional_labels(targets, pairs, config.version)
        symmetric = (
            schema.symmetric if schema else bool(pairs and not directed and _is_symmetric(pairs, n_node, labels))
        )
        # The split depends on the labels only if it divides the nodes or pairs of a single graph.
        split = split or assign_splits(
            scan,
            config,
            targets if len(levels) == 1 else replace(targets, field_level="graph"),
            is_labeled(labels),
            pairs,
            directed=directed,
            symmetric=symmetric,
            is_trained=schema is not None,
        )
        if not field_names:
            return LabelData(targets, "link", (("0", "1"),), labels, split, pairs, symmetric)
        is_unused = (split.assignment == UNASSIGNED) & (config.version >= 2)
        if split.field_level == "graph" and targets.level != "graph":
            is_unused = is_unused.repeat(pairs.counts if pairs else n_node)
        for group in parts if schema else _infer_tasks_and_classes(parts, config, is_unused):
            assert group.task
            label_columns = [
                encode_labels(column, group.task, class_names, config.version, is_unused)
                for column, class_names in zip(group.columns, group.classes, strict=True)
            ]
            labels = np.stack(label_columns, axis=1)
            groups.append(LabelData(group, group.task, group.classes, labels, split, pairs, symmetric, group.bounds))
    first_group, *extra_groups = sorted(groups, key=lambda group: field_names.index(group.targets.fields[0]))
    return replace(first_group, extra_groups=tuple(extra_groups))


def _read_targets_by_level(
    records: Records, config: DataConfig, field_names: Sequence[str], schema: Schema | None
) -> list[list[Targets]]:
    """Returns, for each field level, its fields among `field_names`, or its target groups of a trained `schema`."""
    if not field_names:
        return [[Targets((), "edge", [], "link")]]
    if schema:
        parts = _read_trained_groups(records, config, schema)
    else:
        parts = [_resolve_label_cells(find_target(records, config, name), config) for name in field_names]
    if not any(column.has_values for part in parts for column in part.columns):
        raise InputError(f"There are no labels: every value of {format_names(field_names)} is missing.")
    levels = _group_by(parts, lambda part: part.field_level)
    if len(records.graphs.n_node) == 1 and len(levels) > 1 and not schema:
        conflict = " and ".join(f"{format_names(part.fields)} labels {part.field_level}s" for part, *_ in levels)
        raise InputError(f"The target {conflict}, but the split of a single graph needs all targets at one level.")
    return levels


def _group_by(parts: Sequence[Targets], get_key: Callable[[Targets], Hashable]) -> list[list[Targets]]:
    groups: dict[Hashable, list[Targets]] = {}
    for part in parts:
        groups.setdefault(get_key(part), []).append(part)
    return list(groups.values())


def _split_unlabeled_items(scan: ScanResult, config: DataConfig, directed: bool, is_trained: bool) -> LabelData:
    """Returns the split of `data.task=masked`, of the graphs or of a single graph's nodes, with placeholder labels."""
    n_node = scan.records.graphs.n_node
    targets = Targets((), "graph" if len(n_node) > 1 else "node", [])
    labels = np.zeros((len(n_node) if len(n_node) > 1 else n_node[0], 1))
    split = assign_splits(
        scan, config, targets, is_labeled(labels), None, directed=directed, symmetric=False, is_trained=is_trained
    )
    return LabelData(targets, "masked", (), labels, split)


def _get_labeled_pairs(scan: ScanResult, targets: Targets) -> PairIndex | None:
    if targets.level != "pair":
        return None
    graph_count = len(scan.records.graphs.n_node)
    if targets.columns and not targets.columns[0].cells:
        return PairIndex.make_empty(graph_count)
    return get_field_pairs(scan.load_records_with_edges(), targets.field_level)


def _encode_provisional_labels(targets: Targets, pairs: PairIndex | None, version: int) -> Labels:
    """Returns labels that show only which are present and which are equal. The classes depend on the split."""
    if targets.fields or not pairs:
        return np.stack([_encode_without_task(column, version) for column in targets.columns], axis=1)
    labels = np.where(pairs.node_indices[0] == pairs.node_indices[1], np.nan, 1.0)[:, None]
    if not is_labeled(labels).any():
        raise InputError("Link prediction needs edges, but the data has none between two distinct nodes.")
    return labels


def _read_trained_groups(records: Records, config: DataConfig, schema: Schema) -> list[Targets]:
    """Returns the targets of each group of `schema`. New data may lack the fields of some groups, but not of all."""
    is_present = [any(find_field(records, name) for name in group.target_fields) for group in schema.groups]
    present_groups = {
        index: _read_trained_group(records, config, group)
        for index, group in enumerate(schema.groups)
        if is_present[index] or not any(is_present)
    }
    n_node = records.graphs.n_node
    row_counts = {"graph": len(n_node), "node": int(n_node.sum())}
    row_counts |= {targets.field_level: len(targets.columns[0].cells) for targets in present_groups.values()}

    def make_missing_targets(group: Schema) -> Targets:
        field_level = group.pairs or group.level
        columns = [Column(name, [""] * row_counts.get(field_level, 0), str) for name in group.targets]
        return Targets(group.target_fields, field_level, columns, group.task, classes=group.classes)

    return [present_groups.get(index) or make_missing_targets(group) for index, group in enumerate(schema.groups)]


def _read_trained_group(records: Records, config: DataConfig, group: Schema) -> Targets:
    parts = [find_target(records, config, name) for name in group.target_fields]
    if len({part.field_level for part in parts}) > 1:
        raise InputError(f"The run predicts {format_names(group.target_fields)} for the same items, but they differ.")
    targets = Targets.concatenate(parts)
    if len(targets.columns) != len(group.classes):
        raise InputError(
            f"The run predicts {len(group.classes)} values, but {format_names(targets.fields)} has "
            f"{len(targets.columns)}."
        )
    return _resolve_label_cells(replace(targets, classes=group.classes), config)


def _resolve_label_cells(targets: Targets, config: DataConfig) -> Targets:
    """Returns `targets` with missing values cleared and inequality signs moved to `bounds`."""
    task = targets.task
    source_columns = [clear_missing_values(column, config.missing_values or ()) for column in targets.columns]
    if task is None and config.positive_class is not None:
        is_quantity = len(config.targets) > 1 and any(map(_has_many_numbers, source_columns))
        task = None if is_quantity else "binary"
    columns = []
    bounds = np.zeros((len(source_columns[0].cells), len(source_columns)), np.int8)
    for index, source_column in enumerate(source_columns):
        column, column_bounds = extract_bounds(source_column, task) if config.version >= 2 else (source_column, None)
        if column_bounds is not None:
            bounds[:, index] = column_bounds
        names = targets.classes[index] if targets.classes else find_marker_classes(column, config.missing_values, task)
        columns.append(keep_markers_as_classes(column, names))
    return replace(targets, columns=columns, task=task, bounds=bounds if bounds.any() else None)


def _has_many_numbers(column: Column) -> bool:
    return column.is_numeric and len(set(column.categories) - {""}) > _MAX_BINARY_VALUE_COUNT


def _encode_without_task(column: Column, version: int) -> Float[np.ndarray, " items"]:
    """Returns the numbers of `column`, or else an arbitrary index for each class. A missing label is NaN."""
    if column.is_numeric and not column.clear_invalid_numbers()[1]:
        return column.numbers
    names = sorted(set(column.categories) - {""})
    return encode_labels(column, "multiclass", names, version)


def _infer_tasks_and_classes(parts: Sequence[Targets], config: DataConfig, is_unused: np.ndarray) -> list[Targets]:
    """Merges `parts`, the fields of one level, by task, and finds the classes of each result.

    The rows for which `is_unused` is True have no influence.
    """
    used_columns = {part.fields: part.columns for part in parts}
    if is_unused.any():
        is_unused_row = is_unused.tolist()
        cleared = {part.fields: [column.clear_rows(is_unused_row) for column in part.columns] for part in parts}
        if any(column.has_values for columns in cleared.values() for column in columns):
            used_columns = cleared
    tasks = {part.fields: part.task for part in parts}
    has_bounds = any(part.bounds is not None for part in parts)
    for part in parts:
        columns = used_columns[part.fields]
        is_numeric = all(column.is_numeric or not column.has_values for column in columns)
        if part.bounds is not None or (has_bounds and is_numeric and not part.task):
            tasks[part.fields] = "regression"
        if config.version >= 2 and config.missing_values is None:
            for column in columns:
                check_missing_is_unambiguous(column, tasks[part.fields])
    open_fields = [fields for fields, task in tasks.items() if not task]
    inferred_tasks = infer_field_tasks([used_columns[fields] for fields in open_fields], config.version)
    tasks |= zip(open_fields, inferred_tasks, strict=True)

    groups = []
    for task_parts in _group_by(parts, lambda part: tasks[part.fields]):
        task = tasks[task_parts[0].fields]
        assert task
        positive_class = str(config.positive_class) if config.positive_class is not None and task == "binary" else None
        columns = [column for part in task_parts for column in used_columns[part.fields]]
        classes = tuple(find_classes(column, task, positive_class, config.version) for column in columns)
        groups.append(replace(Targets.concatenate(task_parts), task=task, classes=classes))
    return groups


def _is_symmetric(pairs: PairIndex, n_node: np.ndarray, labels: Labels) -> bool:
    """Returns whether each of `pairs` has the same `labels` as its reverse, where both are listed."""
    keys = pairs.compute_keys(n_node, ordered=False)
    order = np.lexsort([pairs.node_indices[0], keys])
    keys, senders, labels = keys[order], pairs.node_indices[0, order], labels[order]
    precedes_reverse = (keys[1:] == keys[:-1]) & (senders[1:] != senders[:-1])
    forward_labels = labels[:-1][precedes_reverse]
    reverse_labels = labels[1:][precedes_reverse]
    return not (np.abs(forward_labels - reverse_labels) > 1e-6 * np.abs(forward_labels)).any()
