"""Regression labels that are inequalities, such as `>10000` for a measurement beyond an assay's range."""

import re
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from shardgraph.graphs.containers.column import Column, is_number

_BOUND_PATTERN = re.compile(r"(?P<operator>[<>]=?|[≤≥])\s*(?P<value>.+)")


def extract_bounds(column: Column, task: str | None) -> tuple[Column, Int[np.ndarray, " rows"] | None]:
    """Separates the inequality signs of a numerical target from its values.

    Args:
        column: The labels of one target.
        task: The value of `data.task`. Unless it is "regression", two inequalities alone, such as `<=50K` and `>50K`,
            or inequalities among text, are class names.

    Returns:
        The column without the signs, and its column of `GraphSet.bounds`; or `column` and None if it has no bounds.
    """
    if task not in (None, "regression"):
        return column, None
    matches = {
        cell: match
        for cell in {cell for cell in column.cells if cell.startswith(("<", ">", "≤", "≥"))}
        if (match := _BOUND_PATTERN.fullmatch(cell)) and is_number(match["value"])
    }
    if not matches:
        return column, None
    values = replace(column, cells=[matches[cell]["value"] if cell in matches else cell for cell in column.cells])
    if task is None:
        other_names = set(column.categories) - matches.keys() - {""}
        exact_count = sum(map(is_number, other_names))
        # Without exact values, these are bins such as <5, 5-10 and >10.
        if not values.is_numeric or (not exact_count and (other_names or len(matches) <= 2)):
            return column, None
    signs = {cell: 1 if match["operator"][0] in ">≥" else -1 for cell, match in matches.items()}
    return values, np.fromiter((signs.get(cell, 0) for cell in column.cells), np.int8, len(column.cells))
