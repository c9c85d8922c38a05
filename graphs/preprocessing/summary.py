"""Describes what was read and inferred, as log lines and as statistics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardgraph.common.errors import format_names
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.table import normalize_name
from shardgraph.graphs.features.columns import make_feature_key
from shardgraph.graphs.features.transform import strip_component_index
from shardgraph.graphs.labels.link_sampling import MAX_SCORED_PAIRS
from shardgraph.graphs.labels.partners import PAIRS_TASK, summarize_partners
from shardgraph.graphs.labels.splits import Split, is_split_name
from shardgraph.graphs.molecules.arrays import DESCRIPTORS
from shardgraph.graphs.preprocessing.label_extraction import LabelData
from shardgraph.graphs.preprocessing.rejected_records import Rejection
from shardgraph.graphs.schema import Schema

_MAX_READER_NOTES = 8
_EDGE_CHANGES = {
    "one_way": "listed one way now go both ways",
    "repeated": "repeated were dropped",
    "self_loops": "self-loops were kept",
}


def describe_dataset(
    records: Records,
    schema: Schema,
    label_data: LabelData,
    config: DataConfig,
    edge_counts: Mapping[str, int],
    incomplete_features: Sequence[str],
    rejections: Sequence[Rejection],
) -> Iterator[str]:
    """Yields the lines of `Dataset.notes`. A line names the config key that overrides what it reports.

    Args:
        records: The records of the scan.
        schema: The fitted schema.
        label_data: The labels and the split.
        config: The requested config.
        edge_counts: The result of `ScanResult.finalize_graphs`.
        incomplete_features: The names of the features that have missing values.
        rejections: The records that were skipped.
    """
    yield from _describe_source(records)
    yield from _describe_features(records, schema, config, incomplete_features)
    changes = "".join(f"; {edge_counts[key]:,} {text}" for key, text in _EDGE_CHANGES.items() if edge_counts[key])
    yield f"edges: {'directed' if schema.directed else 'undirected'} (data.directed){changes}"
    if schema.task == "link":
        yield from _describe_links(records, config)
    elif schema.is_masked:
        yield (
            f"task: masked (data.task); each step masks {config.masked_fraction:.0%} of the nodes and edges "
            "(data.masked_fraction)"
        )
        yield f"targets: {_abbreviate_names([name for group in schema.groups for name in group.targets])}"
    elif schema.targets:
        for group, group_labels in zip(schema.groups, label_data.groups, strict=True):
            if group.task == PAIRS_TASK:
                yield from _describe_partners(group, summarize_partners(group_labels.labels, records.graphs.n_node))
            else:
                yield from _describe_task(group, group_labels.labels, is_only_group=not schema.extra_groups)
        if bound_count := sum(
            np.count_nonzero(group.bounds) for group in label_data.groups if group.bounds is not None
        ):
            yield f"bounds: {bound_count:,} labels have < or >; a prediction that satisfies its bound has no error"
    if schema.targets:
        yield _describe_split(label_data.split, config)
        yield from _describe_groups(label_data.split, config)
    if rejections:
        rows = "1 row," if len(rejections) == 1 else f"{len(rejections):,} rows, the first at"
        yield f"skipped: {rows} {rejections[0]}"


def describe_removed_inputs(names: Sequence[str]) -> Iterator[str]:
    """Yields the line of `Dataset.notes` about the inputs `names` that link prediction does not use, if any."""
    if names:
        yield (
            f"not inputs: {format_names(names, 12)}, which can reveal the held-out edges of link prediction "
            "(data.features, data.coordinates)"
        )


def summarize_dataset(
    records: Records, schema: Schema, label_data: LabelData, edge_counts: Mapping[str, int]
) -> dict[str, Any]:
    """Returns `Dataset.summary`, whose keys are those of `inspect --json`. See `describe_dataset` for the arguments."""
    n_node = records.graphs.n_node
    if records.smiles_column:
        listed_edge_count = edge_counts["distinct"]
    else:
        mirrored_edge_count = 0 if records.reverse_edge_mask is None else int(records.reverse_edge_mask.sum())
        listed_edge_count = int(records.graphs.n_edge.sum()) - mirrored_edge_count
    labeled_groups = [] if schema.is_masked else zip(schema.groups, label_data.groups, strict=True)
    label_summaries = {
        name: (
            summarize_partners(group_labels.labels, n_node)
            if group.task == PAIRS_TASK
            else _summarize_labels(group_labels.labels[:, index], group.classes[index])
        )
        | ({"task": group.task, "level": group.level} if schema.extra_groups else {})
        for group, group_labels in labeled_groups
        for index, name in enumerate(group.targets)
    }
    return {
        "format": records.format,
        "records": len(records.errors),
        "graphs": len(n_node),
        "nodes": int(n_node.sum()),
        "edges": listed_edge_count,
        "distinct_edges": edge_counts["distinct"],
        "directed": schema.directed,
        "sizes": {
            "least": int(n_node.min()),
            "median": float(np.median(n_node)),
            "mean": n_node.mean(),
            "most": int(n_node.max()),
        },
        "fields": list(dict.fromkeys(records.field_names)),
        "node_features": schema.nodes.names,
        "edge_features": schema.edges.names,
        "pair_features": schema.pair_inputs.names,
        "coordinates": list(schema.coordinates),
        "task": label_data.task if schema.targets else None,
        "level": schema.level if schema.targets else None,
        "labels": label_summaries,
        "split": _count_split_items(label_data.split) if schema.targets else None,
        "split_overlap": label_data.split.overlap_counts if schema.targets else None,
    }


def _summarize_labels(labels: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    valid_labels = labels[~np.isnan(labels)]
    counts = {"count": len(valid_labels), "missing": len(labels) - len(valid_labels)}
    if classes:
        class_counts = np.bincount(valid_labels.astype(int), minlength=len(classes)).tolist()
        return counts | {"classes": dict(zip(classes, class_counts, strict=True))}
    if not len(valid_labels):
        return counts
    return counts | {
        "least": float(valid_labels.min()),
        "mean": float(valid_labels.mean()),
        "deviation": float(valid_labels.std()),
        "most": float(valid_labels.max()),
    }


def _describe_source(records: Records) -> Iterator[str]:
    n_node = records.graphs.n_node
    graphs = "one graph" if len(n_node) == 1 else f"{len(n_node):,} graphs"
    size_range = " to ".join(f"{node_count:,}" for node_count in sorted({n_node.min(), n_node.max()}))
    yield f"data: {records.format}, {graphs} of {size_range} nodes"
    if records.format == "SMILES":
        yield f"molecules: column {records.smiles_column!r} (data.smiles_column)"
    yield from records.notes[:_MAX_READER_NOTES]


def _describe_features(
    records: Records, schema: Schema, config: DataConfig, incomplete_features: Sequence[str]
) -> Iterator[str]:
    transforms = {"node": schema.nodes, "edge": schema.edges} | (
        {"pair": schema.pair_inputs} if schema.pair_fields else {}
    )
    for level, transform in transforms.items():
        names_by_type = {
            "categories": list(transform.categories),
            "numbers": [name for name in transform.numbers if name not in DESCRIPTORS],
        }
        groups = [f"{_abbreviate_names(names)} as {type_name}" for type_name, names in names_by_type.items() if names]
        yield f"{level} features: {'; '.join(groups) or 'none'}"
    for name, level in schema.feature_levels.items():
        node_count = int(records.graphs.n_node[0])
        column_count = sum(strip_component_index(key) == make_feature_key(name) for key in schema.nodes.names)
        if level == "node" and column_count == node_count > 1 and not np.ptp(records.graphs.n_node):
            yield f"check: {name!r} is read as {node_count} features of each node, not as a matrix (data.pair_features)"
    if schema.has_descriptors:
        yield f"descriptors: {len(DESCRIPTORS)} from RDKit, such as logP and partial charges (data.descriptors)"
    if schema.coordinates:
        names = format_names(schema.coordinates)
        yield f"coordinates: {names}, {schema.dimensions}D, used as distances (data.coordinates)"
    if schema.order:
        yield f"order: {'as the nodes are listed' if schema.order is True else repr(schema.order)} (data.order)"
    for name, encoder_config in schema.pretrained.items():
        modality = encoder_config.kind
        yield f"{modality}: {name!r}, encoded by {encoder_config.model} (data.{modality}_model)"
    if incomplete_features:
        names = _abbreviate_names(incomplete_features)
        yield f"missing features: missing values in {names} get the training mean, or 0 in a 0/1 column"
    used_names = (
        *schema.target_fields,
        *schema.all_target_fields,
        *config.input_fields,
        *schema.coordinates,
        *records.structural_fields,
        "",
    )
    used_keys = set(map(normalize_name, used_names))
    unused_names = [
        name
        for name in records.field_names
        if normalize_name(name) not in used_keys and not is_split_name(name, config)
    ]
    if unused_names:
        yield f"not features: {format_names(dict.fromkeys(unused_names), 6)} (data.features)"


def _describe_task(schema: Schema, labels: np.ndarray, is_only_group: bool) -> Iterator[str]:
    missing_count = int(np.isnan(labels).sum())
    missing_note = f"; {missing_count:,} of {labels.size:,} labels are missing" if missing_count else ""
    yield f"targets: {format_names(schema.targets)} (data.targets){missing_note}"
    class_note = ""
    if schema.task == "binary":
        class_note = f", positive class {format_names(dict.fromkeys(classes[1] for classes in schema.classes))}"
    elif schema.task == "multiclass":
        classes = max(schema.classes, key=len)
        class_note = f", {len(classes):,} classes: {format_names(classes, 10)}"
    item_type = schema.pairs or schema.level
    symmetry_note = ", symmetric" if schema.symmetric else ""
    task_key, level_key = ("data.task", "data.level") if is_only_group else ("data.target_tasks", "data.target_levels")
    yield f"task: {schema.task}{class_note} ({task_key}), for each {item_type} ({level_key}){symmetry_note}"
    for target, classes, column in zip(schema.targets, schema.classes, labels.T, strict=True):
        if singleton_classes := [name for index, name in enumerate(classes) if (column == index).sum() == 1]:
            yield f"check: {format_names(singleton_classes, 4)} in {target!r} is a class with a single example"


def _describe_partners(schema: Schema, counts: Mapping[str, int]) -> Iterator[str]:
    missing_note = f"; {counts['missing']:,} sequence(s) have an empty cell, so no label" if counts["missing"] else ""
    yield f"targets: {format_names(schema.targets)} (data.targets){missing_note}"
    yield (
        f"task: pairs (data.task); {counts['pairs']:,} are listed, and all others are negative; positions start at "
        f"{schema.first_position} (data.first_position)"
    )


def _describe_links(records: Records, config: DataConfig) -> Iterator[str]:
    yield f"task: link (data.task); each step masks {config.hidden_edges:.0%} of the edges (data.hidden_edges)"
    if (records.graphs.n_node**2).sum() > MAX_SCORED_PAIRS:
        yield f"scores: a split with over {MAX_SCORED_PAIRS:,} pairs is scored against a fixed set of negative samples"


def _count_split_items(split: Split) -> dict[str, int]:
    return {name: int((split.assignment == index).sum()) for index, name in enumerate(split.names)}


def _describe_split(split: Split, config: DataConfig) -> str:
    counts = _count_split_items(split)
    sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    unassigned_count = len(split.assignment) - sum(counts.values())
    unassigned_note = f"; {unassigned_count:,} in none" if unassigned_count else ""
    fold_count = split.numbered_split_count if split.method == "given" else config.folds
    fold_note = f", fold {config.fold or 0} of {fold_count} (data.fold)" if fold_count else ""
    val_note = "; val is a random part of the given train (data.val_fraction)" if split.is_val_from_train else ""
    return f"split: {split.method} (data.split){fold_note}, {sizes} {split.field_level}s{unassigned_note}{val_note}"


def _describe_groups(split: Split, config: DataConfig) -> Iterator[str]:
    if split.group_count is None:
        return
    items = f"{split.field_level}s"
    copy_relation = {"graph": ["are copies of"], "node": []}.get(split.field_level, ["are the reverse of"])
    column_relation = [f"share their {config.group_column!r} with"] if config.group_column else []
    relation = " or ".join([*copy_relation, *column_relation])
    if not any(split.overlap_counts.values()):
        yield f"groups: {split.group_count:,}, of {items} that {relation} each other (data.group_column)"
        return
    counts = _count_split_items(split)
    overlap = " and ".join(
        f"{count:,} of {counts[name]:,} {name}" for name, count in split.overlap_counts.items() if count
    )
    if split.method == "given":
        cause = "the given split is kept (data.split)"
    elif config.version < 2:
        cause = "the run's split is kept (data.version)"
    else:
        cause = f"{split.group_count} distinct {split.field_level}(s) are too few to hold any out (data.features)"
    yield f"overlap: {overlap} {items} {relation} training {items}, so their scores are optimistic; {cause}"


def _abbreviate_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:2])} ... {names[-1]} ({len(names):,})"
