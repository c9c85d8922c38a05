"""Selection of the target columns, and of whether they label graphs, nodes or pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.fields import (
    TASK_LEVEL_BY_FIELD_LEVEL,
    drop_reverse_edges,
    get_field_levels,
    parse_list_field,
    require_field,
)
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.labels.splits import is_split_name

DEFAULT_TARGETS = ("y", "label", "edge_label")
IDENTIFIER_NAMES = ("name", "id", "index", "")


@dataclass(frozen=True)
class Targets:
    """The fields to predict."""

    fields: tuple[str, ...]
    """The field names. It is empty in link prediction, where the edges are the labels."""
    field_level: str
    """The field level that all the fields have."""
    columns: list[Column]
    """One column per predicted value. A field that holds lists gives several."""
    task: str | None = None
    """None until it is inferred."""
    bounds: np.ndarray | None = None
    """The value of `GraphSet.bounds`, once the inequality signs are separated from `columns`."""
    classes: tuple[tuple[str, ...], ...] = ()
    """The class names of each column, once they are known."""

    @classmethod
    def concatenate(cls, parts: Sequence["Targets"]) -> "Targets":
        """Joins `parts`, which have the same field level. The result has the task of the first."""
        bounds = None
        if any(part.bounds is not None for part in parts):
            row_count = len(parts[0].columns[0].cells)
            zeros = (np.zeros((row_count, len(part.columns)), np.int8) for part in parts)
            bounds = np.hstack(
                [zero if part.bounds is None else part.bounds for part, zero in zip(parts, zeros, strict=True)]
            )
        fields = tuple(name for part in parts for name in part.fields)
        columns = [column for part in parts for column in part.columns]
        return cls(fields, parts[0].field_level, columns, parts[0].task, bounds)

    @property
    def level(self) -> str:
        """The task level: "graph", "node" or "pair"."""
        return TASK_LEVEL_BY_FIELD_LEVEL[self.field_level]


def find_target(records: Records, config: DataConfig, name: str) -> Targets:
    """Returns the columns of the target field `name` of `records`, with the task that `config` sets for it, if any."""
    if config.version >= 2:
        records = parse_list_field(records, name)
    level = config.get_target_level(name)
    field = require_field(records, name, get_field_levels(level), "target")
    if level is None:
        _check_level_is_unambiguous(records, name, field.field_level)
    for feature_name in config.input_fields:
        if field.table.find_column(feature_name) == field.column_index:
            raise InputError(f"{quote_text(feature_name)} is a target, so it cannot be a feature as well.")
    columns = drop_reverse_edges(records, field).expand_column(field.column_index, name)
    return Targets((name,), field.field_level, columns, config.get_target_task(name))


def select_target_fields(records: Records, config: DataConfig) -> tuple[str, ...]:
    """Returns `config.targets`, or else infers the target's name from `records`. It is empty without labels."""
    if config.targets or config.is_self_supervised:
        return tuple(config.targets)
    candidates = list_candidate_targets(records, config)
    best_candidates = _filter_default_targets(candidates) or list(filter(_is_plural_label, candidates)) or candidates
    if len(best_candidates) == 1 or (not best_candidates and config.level == "pair"):
        return tuple(best_candidates)

    link_hint = "" if records.smiles_column else " To predict missing edges, use --data.task=link."
    link_hint += " To pre-train without labels, use --data.task=masked."
    if not best_candidates:
        hint = f"Its columns are {format_names(records.field_names)}" if records.field_names else "Add a field y"
        raise InputError(f"The data has no labels to learn from. {hint}.{link_hint}")
    column_names = dict.fromkeys([*candidates, *_filter_unreserved_names(records.dropped_fields, records, config)])
    raise InputError(
        f"Select the target with --data.targets=[NAME]. The columns are {format_names(column_names, 30)}.{link_hint}"
    )


def list_candidate_targets(records: Records, config: DataConfig) -> list[str]:
    """Returns the names of the fields of `records` that could be targets at `config.level`.

    An edge field is rarely a target, so it counts only if it has a default target name or the level is "pair".
    """

    def list_candidates(*tables: Table | None) -> list[str]:
        names = [name for table in tables if table for name in table.names]
        # The scan retains only the first few candidates.
        return _filter_unreserved_names(sorted(names, key=_is_plural_label, reverse=True), records, config)

    graph_table = records.valid_table
    if config.level == "pair":
        list_fields = [
            name
            for name in list_candidates(graph_table)
            if any(isinstance(cell, list) for cell in graph_table.cells[graph_table.names.index(name)])
        ]
        return list_candidates(records.pair_fields) or [*list_candidates(records.edges), *list_fields]
    if config.level == "graph":
        return list_candidates(graph_table)
    if config.level:
        return list_candidates(graph_table, records.nodes)
    return (
        list_candidates(records.pair_fields)
        or list_candidates(graph_table, records.nodes)
        or _filter_default_targets(list_candidates(records.edges))
    )


def _is_plural_label(name: str) -> bool:
    return normalize_name(name) == "labels"


def _filter_default_targets(names: Iterable[str]) -> list[str]:
    return [name for name in names if normalize_name(name) in DEFAULT_TARGETS]


def _filter_unreserved_names(names: Iterable[str], records: Records, config: DataConfig) -> list[str]:
    """Returns the distinct `names` that are not structure, features, coordinates, identifiers or splits."""
    reserved = set(
        map(
            normalize_name,
            (*records.structural_fields, *config.input_fields, *(config.coordinates or ()), *IDENTIFIER_NAMES),
        )
    )
    return [
        name
        for name in dict.fromkeys(names)
        if normalize_name(name) not in reserved and not is_split_name(name, config)
    ]


def _check_level_is_unambiguous(records: Records, name: str, field_level: str) -> None:
    """Rejects a list-valued target `name` whose length equals the node count or the edge count of every graph."""
    graphs = records.graphs
    column_index = records.valid_table.find_column(name)
    if column_index is None or len(graphs.n_node) == 1:
        return
    first_cell = records.valid_table.cells[column_index][0]
    if not isinstance(first_cell, list):
        return
    is_node_level = field_level == "node"
    counts = graphs.n_node if is_node_level else graphs.n_edge
    min_ambiguous_length = 2 if is_node_level else 3
    if len(first_cell) >= min_ambiguous_length and (counts == len(first_cell)).all():
        raise InputError(
            f"Every graph has {counts[0]} {'nodes' if is_node_level else 'edges'} and {counts[0]} values of "
            f"{quote_text(name)}. Specify whether they label its nodes (--data.level=node), its edges or pairs "
            "(--data.level=pair), or are several graph-level targets (--data.level=graph). For only this target, set "
            "data.target_levels."
        )
