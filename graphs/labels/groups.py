"""Groups of items that belong in the same split, and their assignment to splits and folds."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy import sparse


class GroupKeys(NamedTuple):
    """A relation between items: those with an equal key are in the same group. An item may have any number of keys."""

    item_indices: Int[np.ndarray, " keys"]
    keys: Shaped[np.ndarray, " keys"]

    @classmethod
    def from_item_keys(cls, keys: Shaped[np.ndarray, " items"]) -> "GroupKeys":
        """Returns the relation in which each item has one of `keys`."""
        return cls(np.arange(len(keys)), keys)


def merge_groups(unit_indices: Int[np.ndarray, " items"], relations: Sequence[GroupKeys]) -> Int[np.ndarray, " items"]:
    """Returns the group index of each item, under the transitive closure of `relations`.

    Args:
        unit_indices: An initial partition of the items, numbered from 0. Groups are numbered in the order of their
            first units, so the result does not depend on the values of the keys.
        relations: Further reasons for items to be in the same group.
    """
    if not relations:
        return unit_indices
    vertex_count = int(unit_indices.max(initial=-1)) + 1
    links = []
    for item_indices, keys in relations:
        distinct_keys, key_indices = np.unique(keys, return_inverse=True)
        links.append(np.stack([unit_indices[item_indices], vertex_count + key_indices]))
        vertex_count += len(distinct_keys)
    rows, columns = np.hstack(links)
    graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(vertex_count, vertex_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1][unit_indices]


def select_fold(sizes: Int[np.ndarray, " groups"], fold_count: int, requested_fold: int) -> Bool[np.ndarray, " groups"]:
    """Returns the groups of `requested_fold`. They are assigned by descending `sizes`, each to the smallest fold."""
    fold_size_heap = [(0, fold) for fold in range(fold_count)]
    is_selected = np.zeros(len(sizes), bool)
    order = np.argsort(-sizes, kind="stable")
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        fold_size, fold = fold_size_heap[0]
        heapq.heapreplace(fold_size_heap, (fold_size + size, fold))
        is_selected[group] = fold == requested_fold
    return is_selected


def select_groups(
    sizes: Int[np.ndarray, " groups"], is_available: Bool[np.ndarray, " groups"], item_count: int
) -> list[int]:
    """Returns the indices of available groups whose `sizes` add up to at most `item_count`.

    The groups are taken in order, but those above half of `item_count` last, so that the selection stays diverse.
    """
    candidates = np.flatnonzero(is_available & (sizes <= item_count))
    candidates = candidates[np.argsort(sizes[candidates] > item_count / 2, kind="stable")]
    selected = []
    for group, size in zip(candidates.tolist(), sizes[candidates].tolist(), strict=True):
        if size <= item_count:
            selected.append(group)
            item_count -= size
    return selected
