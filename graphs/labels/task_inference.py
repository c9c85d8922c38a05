"""Inference of the task type and the classes from target columns, and conversion of the columns to label arrays."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.containers.categories import LOW_CARDINALITY, has_too_many_categories
from shardgraph.graphs.containers.column import Column, is_number
from shardgraph.graphs.containers.version import DATA_VERSION
from shardgraph.graphs.labels.class_names import fold_class_name, order_binary_classes, select_key_function

MAX_CLASSES = 10_000
_LEGACY_MAX_CLASSES = 1000  # With `data.version` 1, more distinct integers are quantities.
# Tokens of a column name that suggest classes, and tokens that suggest a count.
_CLASS_TOKENS = {"label", "labels", "class", "classes", "category", "community", "cluster", "type", "group"}
_COUNT_TOKENS = {"count", "counts", "num", "number", "n", "degree", "size", "length"}


def infer_field_tasks(fields: Sequence[Sequence[Column]], version: int = DATA_VERSION) -> list[str]:
    """Returns the task of each of `fields`, which are lists of target columns.

    The fields that hold quantities share one task, and those that hold classes share another.
    """
    is_quantity = [False] * len(fields)
    if len(fields) > 1:
        tasks = [{_infer_column_task(column, version) for column in columns if column.has_values} for columns in fields]
        if any(field_tasks & {"binary", "multiclass"} for field_tasks in tasks):
            is_quantity = ["regression" in field_tasks for field_tasks in tasks]
    columns_by_kind: dict[bool, list[Column]] = {}
    for kind, columns in zip(is_quantity, fields, strict=True):
        columns_by_kind.setdefault(kind, []).extend(columns)
    task_by_kind = {kind: infer_task(columns, version) for kind, columns in columns_by_kind.items()}
    return [task_by_kind[kind] for kind in is_quantity]


def infer_task(columns: Sequence[Column], version: int = DATA_VERSION) -> str:
    """Returns "regression", "binary" or "multiclass" for the target `columns`, or raises if they are ambiguous."""
    task_by_name = {column.name: _infer_column_task(column, version) for column in columns if column.has_values}
    tasks = set(task_by_name.values()) - {"constant"}
    if not tasks or tasks in ({"regression"}, {"regression", "ambiguous"}):
        return "regression"
    if tasks <= {"binary", "multiclass"}:
        return "multiclass" if "multiclass" in tasks else "binary"
    first_name_by_task = {task: quote_text(name) for name, task in reversed(task_by_name.items())}
    if "ambiguous" in tasks:
        raise InputError(
            f"The target {first_name_by_task['ambiguous']} holds integers, which could be quantities or classes. "
            "Specify which with --data.task=regression or --data.task=multiclass, or for one of several targets with "
            "data.target_tasks."
        )
    raise InputError(
        f"The target {first_name_by_task['regression']} holds quantities, but {first_name_by_task[min(tasks)]} holds "
        "classes. Put them in separate fields, or treat all as numbers with --data.task=regression."
    )


def find_classes(
    column: Column, task: str, positive_class: str | None = None, version: int = DATA_VERSION
) -> tuple[str, ...]:
    """Returns the class names of `column` in index order, or none if `task` is "regression".

    Numbers come first in ascending order, then text in alphabetical order. For "binary", the positive class is last.
    `positive_class` and `version` are the values of those keys of `data`.
    """
    if task == "regression":
        return ()
    if infinite_rows := [row for row, category in enumerate(column.categories) if category in ("inf", "-inf")]:
        raise column.make_row_error(infinite_rows[0], "is infinite. Correct it, or leave the cell empty.")
    counts = Counter(category for category in column.categories if category)
    make_key = select_key_function(counts, version)
    # The most frequent spelling of a class comes last, and so becomes its name.
    spellings = sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    name_by_key = {make_key(spelling): spelling for spelling in spellings}
    keys = sorted(name_by_key, key=_make_class_sort_key)
    if task == "binary":
        keys = order_binary_classes(keys, column.name, version)
    elif len(keys) > MAX_CLASSES:
        raise InputError(
            f"The target {quote_text(column.name)} has {len(keys):,} classes; the maximum is {MAX_CLASSES:,}. "
            "If it holds quantities, use --data.task=regression."
        )
    classes = tuple(name_by_key.get(key, key) for key in keys)
    return classes if positive_class is None else _move_class_last(classes, positive_class, column.name)


def encode_labels(
    column: Column, task: str, classes: Sequence[str], version: int = DATA_VERSION, is_unused: np.ndarray | None = None
) -> Float[np.ndarray, " rows"]:
    """Returns the values of `column` for regression, and else indices into `classes`. NaN is missing.

    Args:
        column: The labels of one target.
        task: The value of `Schema.task`.
        classes: The result of `find_classes`.
        version: The value of `data.version`.
        is_unused: True for each row that is in no split. There, a value outside `classes` is missing.
    """
    if task == "regression":
        return column.numbers
    make_key = select_key_function(classes, version)
    index_by_key = {make_key(name): float(index) for index, name in enumerate(classes)} | {"": np.nan}
    index_by_category = {category: index_by_key.get(make_key(category), -1.0) for category in set(column.categories)}
    labels = np.fromiter(map(index_by_category.__getitem__, column.categories), np.float64, len(column.cells))
    if is_unused is not None:
        labels[is_unused & (labels < 0)] = np.nan
    is_unknown = labels < 0
    if is_unknown.any():
        raise column.make_row_error(
            int(is_unknown.argmax()), f"is not one of the run's classes, {format_names(classes)}."
        )
    return labels


def _move_class_last(classes: tuple[str, ...], positive_class: str, target_name: str) -> tuple[str, ...]:
    """Returns the two `classes` with `positive_class` last. An exact match takes precedence over another spelling."""
    spelling = fold_class_name(Column("", [positive_class], str).categories[0] if "," not in positive_class else "")
    matches = [name for name in classes if name == positive_class] or [
        name for name in classes if fold_class_name(name) == spelling
    ]
    if len(matches) != 1:
        raise InputError(
            f"data.positive_class is {quote_text(positive_class)}, but must be one of the classes of "
            f"{quote_text(target_name)}: {format_names(classes)}."
        )
    return classes if classes[-1] == matches[0] else classes[::-1]


def _make_class_sort_key(key: str) -> tuple[float, str, str]:
    return (float(key), "", "") if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) else (np.inf, key.casefold(), key)


def _infer_column_task(column: Column, version: int) -> str:
    """Returns a task, "ambiguous" for regression or classification, or "constant" if `column` fits any task."""
    if not column.is_numeric:
        return _infer_text_task(column, version)
    values, counts = np.unique(column.numbers[~np.isnan(column.numbers)], return_counts=True)
    if len(values) <= 1 and set(values) <= {-1, 0, 1}:
        return "constant"
    if set(values) in ({0, 1}, {-1, 1}):
        return "binary"
    if len(values) == 1 or (values != np.round(values)).any() or (version < 2 and len(values) > _LEGACY_MAX_CLASSES):
        return "regression"
    return _infer_integer_task(column, values, counts)


def _check_case_is_unambiguous(keys: set[str], target_name: str) -> None:
    """Rejects class `keys` that differ only in case, such as `m` and `M`, unless they look like formulas."""
    first_key_by_folded_name: dict[str, str] = {}
    for key in sorted(keys):
        first_key = first_key_by_folded_name.setdefault(fold_class_name(key), key)
        if first_key != key and not key[0].isupper() and not re.search(r"\d", key):
            raise InputError(
                f"The target {quote_text(target_name)} has the values {format_names([first_key, key])}, which could be "
                "one class or two. Use one spelling, or keep both with --data.task=multiclass."
            )


def _infer_text_task(column: Column, version: int) -> str:
    labels = [category for category in column.categories if category]
    names = set(labels)
    keys = set(map(select_key_function(names, version), names))
    _check_case_is_unambiguous(keys, column.name)
    class_count = len(keys)
    if class_count <= 2:
        return "binary"
    # Measurements with units, such as "5 mg", must not become classes.
    cells_with_units = {cell for cell in set(column.cells) if re.match(r"\W*\d", cell) and not is_number(cell)}
    if cells_with_units:
        measurement_count = sum(cell in cells_with_units or is_number(cell) for cell in column.cells)
        if 2 * measurement_count > len(labels):
            raise column.make_cell_error(
                cells_with_units, "is not a number. Remove the units, or request classes with --data.task=multiclass."
            )
    if has_too_many_categories(class_count, len(labels)):
        raise InputError(
            f"The target {quote_text(column.name)} is text with {class_count:,} distinct values "
            f"in {len(labels):,} rows, "
            "which is too many to infer classes. Request them with --data.task=multiclass."
        )
    return "multiclass"


def _infer_integer_task(column: Column, values: np.ndarray, counts: np.ndarray) -> str:
    """Infers the task from the name of `column`, its sorted distinct `values` and their `counts`."""
    name_tokens = {token.casefold() for token in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column.name)}
    has_class_name = bool(name_tokens & _CLASS_TOKENS)
    has_count_name = bool(name_tokens & _COUNT_TOKENS)
    classification_task = "binary" if len(values) == 2 else "multiclass"
    is_index_range = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    is_mostly_unique = counts.max() == 1 if is_index_range else 2 * len(values) > counts.sum()

    if has_count_name and not has_class_name:
        return "regression"
    if is_mostly_unique:
        return "regression"
    if has_class_name:
        return classification_task if is_index_range and not has_count_name else "ambiguous"
    if column.has_decimal_marks:
        # pandas also writes class indices as 1.0 if any is missing.
        return "ambiguous" if is_index_range and name_tokens <= {"y", "target"} else "regression"
    if is_index_range and name_tokens == {"y"} and counts.min() == counts.max():
        return classification_task  # The values of a count are not exactly balanced.
    return "ambiguous" if is_index_range or len(values) <= LOW_CARDINALITY else "regression"
