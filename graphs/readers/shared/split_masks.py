"""Converts Boolean fields such as `train_mask` to the field `split`, for every format."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS

_MASK_NAME = re.compile(rf"(?:(?:mask|is|in)[_.-]?)?({'|'.join(SPLIT_BY_ALIAS)})(?:[_.-]?masks?)?(?:_(\d{{1,3}}))?")
_FLAG_BY_TEXT = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0", "", "nan"), False),
}

type _Masks = list[tuple[str, int]]
"""The split and the column index of each mask."""


def convert_split_masks(records: Records, options: ReadOptions) -> Records:
    """Returns `records` with a field `split`, or `split_0` and so on, at each level that has masks but no such field.

    Raises:
        InputError: A mask is not Boolean, or an item is in several splits.
    """
    if options.version < 2 or options.is_prediction:
        return records
    for attribute in ("table", "nodes", "edges", "pair_fields"):
        table = getattr(records, attribute)
        if not table or not (masks_by_field := _find_masks(table, options)):
            continue
        mask_names = [table.names[index] for masks in masks_by_field.values() for _, index in masks]
        records = replace(records, structural_fields=(*records.structural_fields, *mask_names))
        columns: dict[str, list[Any]] = {}
        for name, masks in masks_by_field.items():
            if table.find_column(name) is None:
                columns |= _make_split_columns(table, name, masks, has_item_lists=attribute == "table")
        changes: dict[str, Any] = {attribute: _append_columns(table, columns)}
        records = replace(records, **changes)
        if attribute == "nodes" and len(records.valid_rows) > 1:
            records = _add_graph_splits(records, columns)
    return records


def _find_masks(table: Table, options: ReadOptions) -> dict[str, _Masks]:
    """Returns the masks of `table` that `options` does not name, by the name of the field that they define."""
    requested_keys = set(map(normalize_name, options.requested_fields))
    keys = [normalize_name(name) for name in table.names]
    matches = {
        index: match
        for index, key in enumerate(keys)
        if key not in requested_keys and (match := _MASK_NAME.fullmatch(key))
    }
    explicit_matches = {index: match for index, match in matches.items() if "mask" in match[0]}
    if not explicit_matches:
        # A column such as `test` may be a label. It is a mask only beside `train`, and if both are Boolean.
        splits = {SPLIT_BY_ALIAS[match[1]] for match in matches.values()}
        are_flags = all(_parse_flag(cell) is not None for index in matches for cell in table.cells[index])
        if "train" not in splits or splits == {"train"} == {match[0] for match in matches.values()} or not are_flags:
            return {}
    masks_by_field: dict[str, _Masks] = {}
    for index, match in (explicit_matches or matches).items():
        name = "split" if match[2] is None else f"split_{int(match[2])}"
        masks_by_field.setdefault(name, []).append((SPLIT_BY_ALIAS[match[1]], index))
    return masks_by_field


def _make_split_columns(table: Table, name: str, masks: _Masks, *, has_item_lists: bool) -> dict[str, list[Any]]:
    """Returns the field `name`. A list has a flag for each node if `has_item_lists`, or else for each fold."""
    cells = [
        _select_split(table, masks, row, list(flags))
        for row, flags in enumerate(zip(*(table.cells[index] for _, index in masks), strict=True))
    ]
    if has_item_lists or not any(isinstance(cell, list) for cell in cells):
        return {name: cells}
    folds = replace(table, names=[name], cells=[cells]).expand_column(0, name)
    return {column.name: list(column.cells) for column in folds}


def _select_split(table: Table, masks: _Masks, row: int, cells: list[Any]) -> Any:
    """Returns the split that `cells`, one for each of `masks`, select: "" for none, and a list if they are lists."""
    if lengths := {len(cell) for cell in cells if isinstance(cell, list)}:
        if len(lengths) > 1:
            raise InputError(f"{table.format_location(row)}: the masks have different lengths: {sorted(lengths)}.")
        lists = [cell if isinstance(cell, list) else [cell] * max(lengths) for cell in cells]
        return [_select_split(table, masks, row, list(elements)) for elements in zip(*lists, strict=True)]
    selected = {}
    for (split, index), cell in zip(masks, cells, strict=True):
        flag = _parse_flag(cell)
        if flag is None:
            raise InputError(
                f"{table.format_location(row)}: {quote_text(convert_to_text(cell))} in "
                f"{quote_text(table.names[index])} is not true, false, 1 or 0."
            )
        if flag:
            selected[split] = table.names[index]
    if len(selected) > 1:
        raise InputError(
            f"{table.format_location(row)} is in several splits: {format_names(selected.values())}. Set only one."
        )
    return next(iter(selected), "")


def _parse_flag(cell: Any) -> bool | None:
    text = convert_to_text(cell).strip().casefold()
    if text in _FLAG_BY_TEXT:
        return _FLAG_BY_TEXT[text]
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return None


def _add_graph_splits(records: Records, node_columns: dict[str, list[Any]]) -> Records:
    """Gives each graph the split of its nodes, because several graphs are split by graph.

    A graph with nodes in several splits gets a value such as "test and train", which a given split rejects.
    """
    offsets = compute_offsets(records.graphs.n_node).tolist()
    columns = {}
    for name, node_splits in node_columns.items():
        if records.table.find_column(name) is None:
            splits = np.full(len(records.errors), "", object)
            for row, start, stop in zip(records.valid_rows, offsets, offsets[1:], strict=False):
                splits[row] = " and ".join(sorted(set(node_splits[start:stop]) - {""}))
            columns[name] = splits.tolist()
    return replace(records, table=_append_columns(records.table, columns))


def _append_columns(table: Table, columns: dict[str, list[Any]]) -> Table:
    return replace(table, names=[*table.names, *columns], cells=[*table.cells, *columns.values()])
