"""Given, random and scaffold splits, with optional cross-validation folds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Int

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.fields import drop_reverse_edges, find_field, make_missing_column_error
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.table import normalize_name
from shardgraph.graphs.labels.groups import GroupKeys, merge_groups, select_fold, select_groups

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
UNASSIGNED = -1
SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNASSIGNED_MARKERS = ("", "none", "unused", "unlabeled", "unlabelled", "na", "n/a", "nan", "null", "-")
_SPLIT_INDEX_BY_CELL = {
    **{alias: SPLITS.index(split) for alias, split in SPLIT_BY_ALIAS.items()},
    **dict.fromkeys(_UNASSIGNED_MARKERS, UNASSIGNED),
}
_EXTRA_SPLIT_NAME = re.compile(r"test[-_.]\S+")
_MAX_EXTRA_SPLITS = 100

type Assignment = Int[np.ndarray, " items"]
"""For each item, an index into `Split.names`, or `UNASSIGNED`."""


@dataclass(frozen=True)
class SplitItems:
    """The items to split: graphs, or the nodes or pairs of a single graph."""

    field_level: str
    """The field level of the items."""
    eligible: Bool[np.ndarray, " items"]
    """True for each item that a random split assigns. Unlabeled nodes and pairs are not eligible."""
    keys: Int[np.ndarray, " items"] | None = None
    """Items with the same key, such as an edge and its reverse with one label, count as one item."""
    copy_keys: np.ndarray | None = None
    """Equal for copies of a graph, or for an undirected pair and its reverse. Only a given split separates them."""
    user_groups: GroupKeys | None = None
    """The groups of `data.group_column`. Only a given split separates them."""

    @property
    def relations(self) -> list[GroupKeys]:
        """The relations of `copy_keys` and `user_groups`."""
        copies = None if self.copy_keys is None else GroupKeys.from_item_keys(self.copy_keys)
        return [relation for relation in (copies, self.user_groups) if relation]


@dataclass(frozen=True)
class Split:
    """An assignment of items to the training, validation and test splits."""

    method: str
    """The value of `data.split`, with "auto" resolved."""
    assignment: Assignment
    field_level: str
    """The field level of the items."""
    is_in_data: bool
    """Whether the data defines a split, even if `method` does not use it."""
    numbered_split_count: int = 0
    """The number of numbered split columns (`split_0`, `split_1`, ...) in the data."""
    group_count: int | None = None
    """The number of groups, if one has several items that `SplitItems.keys` does not join."""
    overlap_counts: dict[str, int] = field(default_factory=dict)
    """The number of items in "val" and in "test" whose group also has a training item."""
    extra_names: Sequence[str] = ()
    """The names of the held-out splits that the data gives besides `SPLITS`, such as "test-dev"."""
    is_val_from_train: bool = False
    """Whether "val" is a random part of the data's training split."""

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each split, by its index in `assignment`."""
        return (*SPLITS, *self.extra_names)


def is_split_name(name: str, config: DataConfig) -> bool:
    """Returns whether the column `name` is `config.group_column`, `config.split_column`, or one such as `split_0`."""
    is_group_column = config.group_column is not None and normalize_name(name) == normalize_name(config.group_column)
    return is_group_column or _is_split_column(name, config)


def _is_split_column(name: str, config: DataConfig) -> bool:
    return bool(re.fullmatch(rf"{re.escape(normalize_name(config.split_column))}(_\d+)?", normalize_name(name)))


def make_split(records: Records, config: DataConfig, items: SplitItems, is_trained: bool) -> Split:
    """Assigns items to splits.

    Args:
        records: The records, which may define a split.
        config: Supplies the split method, the fractions, the seed and the fold.
        items: The items to assign.
        is_trained: Whether the data is read for a trained run. If it lacks the run's given split, all items are test.
    """
    split_column = _find_item_split_column(records, config, items)
    numbered_count = len(
        {name for name in records.field_names if _is_split_column(name, config) and name[-1].isdigit()}
    )
    method = config.split
    if method == "auto":
        is_column_configured = config.split_column != DataConfig.split_column or config.split_file
        method = "given" if split_column or numbered_count or is_column_configured else "random"
    if not is_trained:
        _check_folds(config, method, numbered_count, int(items.eligible.sum()))

    rows = np.flatnonzero(items.eligible)
    unit_indices = np.arange(len(rows)) if items.keys is None else np.unique(items.keys[rows], return_inverse=True)[1]
    relations = [_select_eligible(relation, items.eligible) for relation in items.relations]
    group_indices = merge_groups(unit_indices, relations)

    assignment = np.full(len(items.eligible), UNASSIGNED, np.int8)
    extra_names: list[str] = []
    is_val_from_train = False
    if method == "random":
        groups = group_indices if config.version >= 2 else unit_indices
        assignment[rows] = _split_randomly(unit_indices, groups, config, is_trained)
    elif method == "scaffold":
        if records.scaffolds is None or items.field_level != "graph":
            raise InputError(f"A scaffold split needs SMILES or an SDF, but the data is {records.format}.")
        assignment = split_by_group(records.scaffolds, config, relations if config.version >= 2 else (), is_trained)
    elif split_column:
        extra_names = _list_extra_splits(split_column, config)
        assignment = _parse_split_column(split_column, items, extra_names)
        eligible_assignment = assignment[rows]
        if config.version >= 3 and VAL not in eligible_assignment and eligible_assignment.max(initial=0) >= TEST:
            is_training = eligible_assignment == TRAIN
            is_val = _select_validation_items(group_indices[is_training], config)
            assignment[rows[is_training][is_val]] = VAL
            is_val_from_train = bool(is_val.any())
    elif is_trained:
        assignment = np.full(len(items.eligible), TEST, np.int8)
    else:
        error = make_missing_column_error(config.split_column, "given split", records.field_names)
        raise InputError(f"{error} Set --data.split_column or --data.split_file, or use --data.split=random.")
    group_count = _count_groups(group_indices)
    return Split(
        method,
        assignment,
        items.field_level,
        is_in_data=split_column is not None,
        numbered_split_count=numbered_count,
        group_count=group_count if group_count < _count_groups(unit_indices) else None,
        overlap_counts=_count_overlap(assignment[rows], group_indices),
        extra_names=extra_names,
        is_val_from_train=is_val_from_train,
    )


def _select_validation_items(
    group_indices: Int[np.ndarray, " items"], config: DataConfig
) -> Bool[np.ndarray, " items"]:
    """Returns a mask of random, entire groups that hold about `config.val_fraction` of the training items."""
    _, group_indices, sizes = np.unique(group_indices, return_inverse=True, return_counts=True)
    order = np.random.default_rng(config.split_seed).permutation(len(sizes))
    target_size = min(round(len(group_indices) * config.val_fraction), len(group_indices) - 1)
    return np.isin(group_indices, order[select_groups(sizes[order], np.ones(len(sizes), bool), target_size)])


def _select_eligible(relation: GroupKeys, eligible: Bool[np.ndarray, " items"]) -> GroupKeys:
    """Returns `relation` among the `eligible` items, which are renumbered from 0."""
    is_retained = eligible[relation.item_indices]
    return GroupKeys((np.cumsum(eligible) - 1)[relation.item_indices[is_retained]], relation.keys[is_retained])


def _count_groups(group_indices: Int[np.ndarray, " items"]) -> int:
    return int(group_indices.max(initial=-1)) + 1


def _count_overlap(assignment: Assignment, group_indices: Int[np.ndarray, " items"]) -> dict[str, int]:
    is_in_training_group = np.isin(group_indices, group_indices[assignment == TRAIN])
    return {SPLITS[index]: int(is_in_training_group[assignment == index].sum()) for index in (VAL, TEST)}


def find_record_split_column(records: Records, config: DataConfig) -> Column | None:
    """Returns the split name of each of `records`, valid or not, or None if the data defines none.

    A split that the file layout defines takes precedence over the column `config.split_column`.
    """
    if records.splits is not None:
        return Column("split", records.splits, records.table.format_location)
    column_index = records.table.find_first_column(_get_split_column_names(config))
    return None if column_index is None else records.table.get_column(column_index)


def _get_split_column_names(config: DataConfig) -> list[str]:
    """Returns the names that the split column may have, in order of precedence."""
    if config.fold is None:
        return [config.split_column, f"{config.split_column}_0"]
    return [f"{config.split_column}_{config.fold}", config.split_column]


def _check_folds(config: DataConfig, method: str, numbered_count: int, item_count: int) -> None:
    if config.folds:
        option = f"data.folds={config.folds}"
        required_count = config.folds
    elif config.fold is not None:
        option = f"data.fold={config.fold}"
        required_count = config.fold + 1
    else:
        return
    if method == "given" and required_count > numbered_count:
        raise InputError(
            f"{option} requires {required_count} numbered splits, but the data gives "
            f"{numbered_count or 'a single split'}: expected the columns {config.split_column}_0 to "
            f"{config.split_column}_{required_count - 1}. "
            "To make new folds, add --data.split=random or --data.split=scaffold."
        )
    if method != "given" and not config.folds:
        raise InputError(f"{option} requires the number of folds. Set --data.folds.")
    if required_count > item_count:
        raise InputError(f"{option} requires at least {required_count} labeled items, but there are only {item_count}.")


def _find_item_split_column(records: Records, config: DataConfig, items: SplitItems) -> Column | None:
    """Returns the split name that the data gives to each of `items`, or None."""
    if items.field_level != "graph":
        for name in _get_split_column_names(config):
            if split_field := find_field(records, name, [items.field_level]):
                return drop_reverse_edges(records, split_field).get_column(split_field.column_index)
    column = find_record_split_column(records, config)
    if column is None:
        return None
    rows = records.valid_rows.repeat(1 if items.field_level == "graph" else len(items.eligible))
    return Column(column.name, [column.cells[row] for row in rows], lambda row: column.format_location(rows[row]))


def _list_extra_splits(column: Column, config: DataConfig) -> list[str]:
    """Returns the values of `column` that are in `config.extra_splits`, or that have a name such as test-dev."""
    values = {cell.casefold() for cell in set(column.cells)} - _SPLIT_INDEX_BY_CELL.keys()
    names = sorted(value for value in values if value in config.extra_splits or _EXTRA_SPLIT_NAME.fullmatch(value))
    if len(names) > _MAX_EXTRA_SPLITS:
        raise InputError(
            f"{quote_text(column.name)} has {len(names):,} further splits, but the limit is {_MAX_EXTRA_SPLITS}."
        )
    return [] if config.is_self_supervised else names


def _parse_split_column(column: Column, items: SplitItems, extra_names: Sequence[str]) -> Assignment:
    index_by_cell = _SPLIT_INDEX_BY_CELL | {name: index for index, name in enumerate(extra_names, len(SPLITS))}
    if invalid_cells := {cell for cell in set(column.cells) if cell.casefold() not in index_by_cell}:
        raise column.make_cell_error(
            invalid_cells,
            "is not train, val or test. Correct it, list it in --data.extra_splits, or use --data.split=random.",
        )
    assignment = np.array([index_by_cell[cell.casefold()] for cell in column.cells], np.int8)
    if items.keys is not None:
        rows = np.flatnonzero(items.eligible)
        _, first_indices, key_indices = np.unique(items.keys[rows], return_index=True, return_inverse=True)
        first_rows_with_key = rows[first_indices][key_indices]
        conflicts = np.flatnonzero(assignment[rows] != assignment[first_rows_with_key])
        if len(conflicts):
            first_location = column.format_location(first_rows_with_key[conflicts[0]])
            raise column.make_row_error(
                int(rows[conflicts[0]]), f"is not the split of the same pair at {first_location}."
            )
    return assignment


def _split_randomly(
    unit_indices: Int[np.ndarray, " items"],
    group_indices: Int[np.ndarray, " items"],
    config: DataConfig,
    is_trained: bool,
) -> Assignment:
    """Assigns entire groups to splits. The fractions of `config` count units, of which a group has one or more."""
    unit_count, group_count = _count_groups(unit_indices), _count_groups(group_indices)
    if group_count == unit_count:
        return _shuffle_units(unit_count, config)[unit_indices]
    # With so few distinct graphs, nothing can be held out. The run reports the overlap instead.
    has_too_few_graphs = not config.group_column and group_count < _count_required_splits(unit_count, config)
    if has_too_few_graphs or (is_trained and group_count < (config.folds or 0)):
        return _shuffle_units(unit_count, config)[unit_indices]
    if not is_trained:
        _check_group_count(group_count, unit_count, config, "distinct graph(s) or pair(s)")
    unit_groups = np.empty(unit_count, np.int64)
    unit_groups[unit_indices] = group_indices
    return _assign_groups(np.bincount(unit_groups), config)[group_indices]


def _shuffle_units(unit_count: int, config: DataConfig) -> Assignment:
    """Assigns each of `unit_count` independent units to a split."""
    split_sizes = _compute_split_sizes(unit_count, config)
    if config.folds:
        # The test split is the fold's slice of the shuffled units, and the validation split follows it cyclically.
        fold = config.fold or 0
        test_start = unit_count * fold // config.folds
        test_count = unit_count * (fold + 1) // config.folds - test_start
        val_count = min(split_sizes[VAL], unit_count - test_count - 1)
        train_count = unit_count - test_count - val_count
        split_indices = np.roll(np.repeat([TEST, VAL, TRAIN], [test_count, val_count, train_count]), test_start)
    else:
        split_indices = np.repeat([TRAIN, VAL, TEST], split_sizes)
    assignment = np.empty(unit_count, np.int8)
    assignment[np.random.default_rng(config.split_seed).permutation(unit_count)] = split_indices
    return assignment


def split_by_group(
    scaffolds: Sequence[str], config: DataConfig, relations: Sequence[GroupKeys] = (), is_trained: bool = False
) -> Assignment:
    """Assigns the items with equal scaffolds to the same split.

    Args:
        scaffolds: The scaffold of each item.
        config: Supplies the fractions, the seed and the fold.
        relations: Further reasons for items to be in the same split.
        is_trained: Whether the data is read for a trained run, in which case it may have any number of groups.
    """
    index_by_scaffold = {scaffold: index for index, scaffold in enumerate(sorted(set(scaffolds)))}
    scaffold_indices = np.fromiter(map(index_by_scaffold.__getitem__, scaffolds), np.int64, len(scaffolds))
    group_indices = merge_groups(scaffold_indices, relations)
    if not is_trained:
        _check_group_count(_count_groups(group_indices), len(scaffolds), config, "scaffold(s)")
    return _assign_groups(np.bincount(group_indices), config)[group_indices]


def _count_required_splits(item_count: int, config: DataConfig) -> int:
    """Returns the number of splits that are not empty if `item_count` items are independent."""
    _, val_count, test_count = _compute_split_sizes(item_count, config)
    return 1 + bool(val_count) + bool(test_count or config.folds)


def _check_group_count(group_count: int, item_count: int, config: DataConfig, group_noun: str) -> None:
    """Raises `InputError` if `group_count` is too few for the folds, or for the splits of `data.group_column`."""
    groups = f"{group_count} {group_noun}"
    if config.group_column:
        groups = f"{group_count} group(s) of data.group_column={quote_text(config.group_column)}"
    if config.folds and group_count < config.folds:
        raise InputError(f"data.folds is {config.folds}, but the data has only {groups}. Use fewer folds.")
    required_count = _count_required_splits(item_count, config)
    if config.group_column and not config.folds and group_count < required_count:
        raise InputError(
            f"The split needs {required_count} groups, but the data has only {groups}. Groups that share a graph or a "
            "scaffold count as one. Choose another data.group_column, or give the split in a column."
        )


def _assign_groups(group_sizes: Int[np.ndarray, " groups"], config: DataConfig) -> Assignment:
    """Assigns each group to a split, so that the sums of `group_sizes` approximate the fractions of `config`."""
    order = np.random.default_rng(config.split_seed).permutation(len(group_sizes))
    sizes = group_sizes[order]
    split_sizes = _compute_split_sizes(int(sizes.sum()), config)
    assignment = np.full(len(sizes), TRAIN, np.int8)
    if config.folds:
        assignment[select_fold(sizes, config.folds, config.fold or 0)] = TEST
    target_sizes = {index: split_sizes[index] for index in ([VAL] if config.folds else [TEST, VAL])}
    if config.version >= 2:
        _fill_splits(assignment, sizes, {index: size for index, size in target_sizes.items() if size})
    else:
        for split_index, target_size in target_sizes.items():
            assignment[select_groups(sizes, assignment == TRAIN, target_size)] = split_index
    return assignment[np.argsort(order)]


def _fill_splits(assignment: Assignment, sizes: Int[np.ndarray, " groups"], target_sizes: dict[int, int]) -> None:
    """Moves groups of `sizes` from the training split of `assignment` to the splits of `target_sizes`, in place.

    Each of those splits gets at least one group, if the training split can retain one.
    """
    # If the targets would take every group that fits in them, the training split retains half of those items.
    movable_count = int(sizes[(assignment == TRAIN) & (sizes <= max(target_sizes.values(), default=0))].sum())
    requested_count = sum(target_sizes.values())
    scale = movable_count / 2 / requested_count if 0 < movable_count <= requested_count else 1.0
    for position, (split_index, target_size) in enumerate(target_sizes.items()):
        candidates = np.flatnonzero(assignment == TRAIN)
        if len(candidates) < 2:
            return
        selected = select_groups(sizes, assignment == TRAIN, round(target_size * scale))
        max_group_count = max(len(candidates) - (len(target_sizes) - position), 1)
        assignment[selected[:max_group_count] or candidates[sizes[candidates].argmin()]] = split_index


def _compute_split_sizes(item_count: int, config: DataConfig) -> list[int]:
    """Returns the item count of each of `SPLITS`. The training split always gets at least one item."""
    test_count = max(min(round(item_count * config.split_fractions[TEST]), item_count - 1), 0)
    val_count = max(min(round(item_count * config.split_fractions[VAL]), item_count - 1 - test_count), 0)
    return [item_count - val_count - test_count, val_count, test_count]
