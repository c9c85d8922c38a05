"""An encoder's inputs. A text or a recording is one segment, or several if it exceeds the model's sequence length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Shaped

type OnError = Callable[[int, str], None]
"""Takes an item's index and a reason that completes a sentence about the item, such as "has no samples"."""


class Segment(NamedTuple):
    """A contiguous range of an item that fits the model."""

    item_index: int
    segment_index: int
    """The index within the item."""
    inputs: np.ndarray
    """Token ids, or a spectrogram."""
    token_count: int


class SegmentBatch(NamedTuple):
    """Padded segments, and a mask that is True for their valid tokens."""

    inputs: Shaped[np.ndarray, "segments ..."]
    mask: Bool[np.ndarray, "segments tokens"]


class Segmenter(Protocol):
    """Preprocesses and batches the items of one modality."""

    def split_items(self, items: Sequence[Any], on_error: OnError) -> Iterator[Segment]:
        """Yields the segments of `items`, and calls `on_error` for each invalid item."""

    def make_batch(self, segments: Sequence[Segment]) -> SegmentBatch:
        """Pads `segments` to a common length."""

    def iterate_batches(
        self, segments: Iterator[Segment], device_count: int
    ) -> Iterator[tuple[Sequence[Segment], SegmentBatch]]:
        """Groups `segments` into batches of few distinct shapes, whose row counts are multiples of `device_count`."""


def pad_segments(
    segments: Sequence[Segment], padding_row: np.ndarray, row_count: int, token_count: int
) -> SegmentBatch:
    """Returns `row_count` copies of `padding_row`, with each segment written over the start of one."""
    inputs = np.repeat(padding_row[None], row_count, axis=0)
    lengths = np.zeros(row_count, int)
    for row, segment in enumerate(segments):
        inputs[row, : len(segment.inputs)] = segment.inputs
        lengths[row] = segment.token_count
    return SegmentBatch(inputs, np.arange(token_count) < lengths[:, None])
