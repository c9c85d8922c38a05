"""Index arithmetic for ragged arrays, which store variable-length segments back to back."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int


def compute_offsets(counts: Int[np.ndarray, " segments"]) -> Int[np.ndarray, " segments_plus_1"]:
    """Returns the start index of each segment, followed by the total length, for the segment lengths `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def make_segment_lookup(counts: Int[np.ndarray, " segments"]) -> Callable[[int], int]:
    """Returns a function that maps an item index to the index of its segment, for the segment lengths `counts`."""
    starts = compute_offsets(counts)
    return lambda item_index: int(starts.searchsorted(item_index, "right")) - 1


def expand_ranges(
    starts: Int[np.ndarray, " segments"], counts: Int[np.ndarray, " segments"]
) -> Int[np.ndarray, " items"]:
    """Returns the concatenation of `range(start, start + count)` over `starts` and `counts`."""
    return np.repeat(starts - compute_offsets(counts)[:-1], counts) + np.arange(counts.sum())


def compute_local_indices(counts: Int[np.ndarray, " segments"]) -> Int[np.ndarray, " items"]:
    """Returns the index of each item within its segment, for the segment lengths `counts`."""
    return expand_ranges(np.zeros_like(counts), counts)
