"""Tokenizes texts, and batches them in buckets by length."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np

from shardgraph.common.console import CONSOLE
from shardgraph.common.errors import InputError
from shardgraph.encoders.segments import OnError, Segment, SegmentBatch, pad_segments
from shardgraph.graphs.batching.buckets import select_bucket_boundaries

# Eager attention materializes a square matrix of this size for each head.
_DEFAULT_MAX_TOKENS = 8192
_TOKENIZER_BATCH_SIZE = 256
_LENGTH_MULTIPLE = 8


class TextSegmenter:
    """The `Segmenter` for a text model, given its `tokenizer`, its `config` and the options of `load_encoder`."""

    def __init__(
        self, tokenizer: Any, config: Any, max_tokens: int | None, long_text: str, is_cpu: bool = True
    ) -> None:
        min_length = tokenizer.num_special_tokens_to_add() + 1
        max_length = min(tokenizer.model_max_length, _count_positions(config))
        self.max_tokens = max_tokens or min(max_length, _DEFAULT_MAX_TOKENS)
        if not min_length <= self.max_tokens <= max_length:
            raise InputError(
                f"max_tokens is {self.max_tokens:,}, but this model takes from {min_length} to {max_length:,} tokens."
            )
        self._tokenizer = tokenizer
        self._long_text = long_text
        self._pad_id = tokenizer.pad_token_id or 0
        self._tokens_per_device = 512 if is_cpu else 2**14
        # The approximate number of tokens that the model encodes in the time that compiling one more shape takes.
        self._compile_cost = (2**30 if is_cpu else 2**39) // config.hidden_size**2
        self._compiled_lengths: set[int] = set()

    def split_items(self, items: Sequence[Any], on_error: OnError) -> Iterator[Segment]:
        long_text_count = 0
        for item_index, ids, is_special in self._tokenize_texts(items):
            chunks = _split_tokens(np.array(ids, np.int32), is_special, self.max_tokens)
            if len(chunks) > 1:
                if self._long_text == "error":
                    on_error(item_index, f"has {len(ids):,} tokens, and the model takes {self.max_tokens:,}")
                    continue
                long_text_count += 1
            for segment_index, chunk in enumerate(chunks[:1] if self._long_text == "cut" else chunks):
                yield Segment(item_index, segment_index, chunk, len(chunk))
        if long_text_count:
            action = "truncated" if self._long_text == "cut" else "encoded in segments"
            CONSOLE.print(f"{long_text_count:,} text(s) have over {self.max_tokens:,} tokens, and are {action}.")

    def make_batch(self, segments: Sequence[Segment]) -> SegmentBatch:
        return self._pad_segments(segments, len(segments), max([1, *(segment.token_count for segment in segments)]))

    def iterate_batches(
        self, segments: Iterator[Segment], device_count: int
    ) -> Iterator[tuple[Sequence[Segment], SegmentBatch]]:
        sorted_segments = sorted(segments, key=lambda segment: -segment.token_count)
        if not sorted_segments:
            return
        lengths = np.array([max(segment.token_count, 1) for segment in sorted_segments])
        rounded_lengths = np.minimum(-(-lengths // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, self.max_tokens)
        boundaries = select_bucket_boundaries(
            rounded_lengths, self._compile_cost, sorted(self._compiled_lengths), exponent=1
        )
        self._compiled_lengths.update(boundaries)
        start = 0
        while start < len(sorted_segments):
            token_count = boundaries[np.searchsorted(boundaries, lengths[start])]
            row_count = device_count * max(1, self._tokens_per_device // token_count)
            batch_segments = sorted_segments[start : start + row_count]
            yield batch_segments, self._pad_segments(batch_segments, row_count, token_count)
            start += row_count

    def _tokenize_texts(self, items: Sequence[Any]) -> Iterator[tuple[int, list[int], list[int]]]:
        """Yields the index, the token ids and the special-token mask of each of `items`."""
        for indices in batched(range(len(items)), _TOKENIZER_BATCH_SIZE):
            for index in indices:
                if not isinstance(items[index], str):
                    raise InputError(f"Input {index} is a {type(items[index]).__name__}, and this model takes text.")
            # The tokenizer rejects a lone surrogate, which JSON can hold.
            texts = [items[index].encode(errors="replace").decode() for index in indices]
            tokens = self._tokenizer(texts, truncation=False, return_special_tokens_mask=True, verbose=False)
            yield from zip(indices, tokens["input_ids"], tokens["special_tokens_mask"], strict=True)

    def _pad_segments(self, segments: Sequence[Segment], row_count: int, token_count: int) -> SegmentBatch:
        return pad_segments(segments, np.full(token_count, self._pad_id, np.int32), row_count, token_count)


def _count_positions(config: Any) -> int:
    """Returns the number of usable position embeddings. RoBERTa and its derivatives start their position ids at 2."""
    is_roberta = "roberta" in config.model_type or config.model_type in ("camembert", "mpnet")
    return getattr(config, "max_position_embeddings", 2**31) - (2 if is_roberta else 0)


def _split_tokens(ids: np.ndarray, is_special: list[int], max_tokens: int) -> list[np.ndarray]:
    """Splits `ids` into chunks of at most `max_tokens`, each with the leading and trailing special tokens."""
    if len(ids) <= max_tokens:
        return [ids]
    text_indices = np.flatnonzero(np.logical_not(is_special))
    prefix, body, suffix = np.split(ids, [text_indices[0], text_indices[-1] + 1])
    size = max_tokens - len(prefix) - len(suffix)
    return [np.concatenate([prefix, body[start : start + size], suffix]) for start in range(0, len(body), size)]
