"""Separates a target that lists the pairs of each sequence from the other targets, and extracts the labels of both."""

from dataclasses import replace

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.fields import find_field, make_missing_column_error
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.features.alphabets import SEQUENCE_FORMAT
from shardgraph.graphs.labels.partners import PAIRS_TASK, holds_pair_lists, read_partners
from shardgraph.graphs.labels.targets import Targets, select_target_fields
from shardgraph.graphs.preprocessing.label_extraction import LabelData, extract_labels
from shardgraph.graphs.preprocessing.scan import ScanResult
from shardgraph.graphs.preprocessing.split_assignment import assign_splits
from shardgraph.graphs.schema import Schema, TargetGroup

_INFERRED_FORMATS = (SEQUENCE_FORMAT,)
"""In other formats, a list of pairs needs `data.task=pairs`."""


def extract_all_labels(scan: ScanResult, config: DataConfig, directed: bool, schema: Schema | None) -> LabelData:
    """Returns the result of `extract_labels` for the same arguments, with a target group for a list of pairs."""
    records = scan.records
    field_names = select_target_fields(records, config)
    pair_names = [name for name in field_names if _is_pair_target(records, config, name, is_trained=bool(schema))]
    if not pair_names:
        return extract_labels(scan, config, directed, schema)
    if len(pair_names) > 1:
        raise InputError(
            f"Only one target may list pairs, but {format_names(pair_names)} do. Select one in data.targets."
        )
    name = pair_names[0]
    other_names = [other for other in field_names if other != name]
    # New data for a trained run may lack the fields of some target groups, but not of all.
    has_other_labels = any(find_field(records, other) for other in other_names)
    labels = _read_labels(records, config, name, is_optional=bool(schema) and has_other_labels)

    targets = Targets((name,), "node", [Column(name, [], str)], PAIRS_TASK)
    if other_names:
        others = extract_labels(scan, _remove_target(config, name), directed, schema and _remove_group(schema))
        if others.split.field_level != "graph":
            raise InputError(f"The target {quote_text(name)} needs several sequences to split, but the data has one.")
        split, groups = others.split, [replace(group, extra_groups=()) for group in others.groups]
    else:
        # A sequence is never divided between splits, because a pair is a label of both its nodes.
        is_labeled = np.ones(len(records.graphs.n_node), bool)
        graph_targets = replace(targets, field_level="graph")
        split = assign_splits(
            scan, config, graph_targets, is_labeled, None, directed=directed, symmetric=True, is_trained=bool(schema)
        )
        groups = []
    groups.append(LabelData(targets, PAIRS_TASK, ((),), labels, split, symmetric=True))
    first_group, *extra_groups = sorted(groups, key=lambda group: field_names.index(group.targets.fields[0]))
    return replace(first_group, extra_groups=tuple(extra_groups))


def _is_pair_target(records: Records, config: DataConfig, name: str, is_trained: bool) -> bool:
    task = config.get_target_task(name)
    if is_trained or task not in (None, "binary") or records.format not in _INFERRED_FORMATS:
        return task == PAIRS_TASK
    index = records.table.find_column(name)
    if index is None or config.get_target_level(name) == "graph":
        return False
    return holds_pair_lists(records.valid_table.cells[index], records.graphs.n_node)


def _read_labels(records: Records, config: DataConfig, name: str, is_optional: bool) -> np.ndarray:
    table, n_node = records.valid_table, records.graphs.n_node
    index = table.find_column(name)
    if index is None:
        if not is_optional:
            raise make_missing_column_error(name, "target", records.field_names)
        return np.full((n_node.sum(), 1), np.nan)
    if any(table.find_column(feature_name) == index for feature_name in config.input_fields):
        raise InputError(f"{quote_text(name)} is a target, so it cannot be a feature as well.")
    labels = read_partners(table, index, n_node, config.first_position)
    if np.isnan(labels).all() and not is_optional:
        raise InputError(
            f"There are no labels: every value of {quote_text(name)} is missing. A sequence without pairs has []."
        )
    return labels


def _remove_target(config: DataConfig, name: str) -> DataConfig:
    def remove_key(options: dict[str, str] | None) -> dict[str, str]:
        return {key: value for key, value in (options or {}).items() if key != name}

    return replace(
        config,
        targets=[target for target in config.targets if target != name],
        target_tasks=remove_key(config.target_tasks),
        target_levels=remove_key(config.target_levels),
    )


def _remove_group(schema: Schema) -> Schema:
    """Returns `schema` without the target group that lists pairs."""
    field_names = TargetGroup.__dataclass_fields__
    groups = [group for group in schema.groups if group.task != PAIRS_TASK]
    return schema.replace_groups([TargetGroup(*(getattr(group, name) for name in field_names)) for group in groups])
