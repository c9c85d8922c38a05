"""Decides which values of a target mean that its label is missing."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.column import MISSING_MARKERS, Column
from shardgraph.graphs.labels.class_names import is_negative_positive_pair

# Among text these may be classes: North America, or a null mutation.
_AMBIGUOUS_MARKERS = {"NA", "null", "NULL"}
_SENTINELS = (-1, -9, -99, -100, -999, -9999, -99999)


def clear_missing_values(column: Column, missing_values: Collection[str]) -> Column:
    """Returns `column` with an empty cell for each of `missing_values`. A number matches any of its spellings."""
    if not missing_values:
        return column
    column = column.clear_rows([cell in missing_values for cell in column.cells])
    names = {Column("", [value], str).categories[0] for value in missing_values if "," not in value}
    return column.clear_rows([category in names for category in column.categories])


def keep_markers_as_classes(column: Column, class_names: Collection[str]) -> Column:
    """Returns `column`, in which the missing-value markers among `class_names` are ordinary text."""
    markers = (MISSING_MARKERS - {""}).intersection(class_names)
    return replace(column, missing_markers=MISSING_MARKERS - markers) if markers else column


def find_marker_classes(column: Column, missing_values: Collection[str] | None, task: str | None) -> Collection[str]:
    """Returns the markers, such as `NA`, that `missing_values` makes classes of the target `column` by omitting them.

    `missing_values` and `task` are the values of those keys of `data`.
    """
    if missing_values is None or task == "regression" or column.is_numeric:
        return ()
    return _find_ambiguous_markers(column, task) if missing_values else MISSING_MARKERS


def check_missing_is_unambiguous(column: Column, task: str | None) -> None:
    """Rejects a target `column` with a value that could be a label or mean "missing". `task` is `data.task`."""
    if task == "regression":
        return
    if column.is_numeric:
        _check_no_sentinel(column, task)
    elif markers := _find_ambiguous_markers(column, task):
        marker = min(markers)
        raise column.make_cell_error(
            {marker},
            f"could be a class or a missing label. Use --data.missing_values=[{marker}] if it is missing, "
            "or --data.missing_values=[] if it is a class.",
        )


def _find_ambiguous_markers(column: Column, task: str | None) -> set[str]:
    """Returns the markers in the text `column` that could be classes. Next to `yes` and `no`, none could."""
    markers = _AMBIGUOUS_MARKERS.intersection(column.cells)
    names = {name.casefold() for name in set(column.categories)} - {""}
    is_binary = is_negative_positive_pair(names) or (task == "binary" and len(names) == 2)
    return set() if is_binary else markers


def _check_no_sentinel(column: Column, task: str | None) -> None:
    """Rejects a numeric `column` whose minimum, such as -1 or -999, repeats and is apart from the other values."""
    numbers = column.clear_invalid_numbers()[0].numbers
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) < 2 or values[0] not in _SENTINELS:
        return
    sentinel, others = values[0], values[1:]
    if values.tolist() == [-1, 1] or (values.tolist() == [-1, 0, 1] and task == "multiclass"):
        return
    is_isolated = others[0] >= 0 or (sentinel <= -999 and others[0] > sentinel / 2)
    is_repeated = counts[0] > 1 or (set(others) <= {0, 1} and counts.sum() > len(values))
    if is_isolated and is_repeated:
        raise InputError(
            f"The target {quote_text(column.name)} has {sentinel:g} in {counts[0]:,} of {counts.sum():,} labels, "
            f'which may mean "missing". If it does, use --data.missing_values=[{sentinel:g}]. '
            "If it is a label, use --data.missing_values=[], and data.task to select regression or classes."
        )
