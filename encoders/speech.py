"""Converts recordings of any length and sample rate to Whisper's 30-second spectrograms."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import soundfile
import soxr
from jaxtyping import Float

from shardgraph.common.arithmetic import ceil_div
from shardgraph.common.errors import InputError, RecordError
from shardgraph.encoders.audio_files import open_recording
from shardgraph.encoders.segments import OnError, Segment, SegmentBatch, pad_segments

_MIN_SAMPLE_RATE = 1000
_BLOCK_FRAMES = 2**20


class SpeechSegmenter:
    """The `Segmenter` for Whisper, given its feature `extractor` and its model `config`."""

    def __init__(self, extractor: Any, config: Any, is_cpu: bool = True) -> None:
        self.max_tokens = config.max_source_positions
        self._extractor = extractor
        self._segments_per_device = 1 if is_cpu else 8
        self._padding_row = np.zeros((extractor.feature_size, extractor.nb_max_frames), np.float32)

    def split_items(self, items: Sequence[Any], on_error: OnError) -> Iterator[Segment]:
        sample_rate = self._extractor.sampling_rate
        window_size = self._extractor.n_samples
        for item_index, recording in enumerate(items):
            try:
                samples = read_audio(recording, sample_rate)
            except RecordError as error:
                on_error(item_index, str(error))
                continue
            for segment_index, start in enumerate(range(0, len(samples), window_size)):
                window = samples[start : start + window_size]
                features = self._extractor(window, sampling_rate=sample_rate, return_tensors="np")
                token_count = ceil_div(len(window) * self.max_tokens, window_size)
                yield Segment(item_index, segment_index, features["input_features"][0], token_count)

    def make_batch(self, segments: Sequence[Segment]) -> SegmentBatch:
        return pad_segments(segments, self._padding_row, len(segments), self.max_tokens)

    def iterate_batches(
        self, segments: Iterator[Segment], device_count: int
    ) -> Iterator[tuple[Sequence[Segment], SegmentBatch]]:
        row_count = device_count * self._segments_per_device
        for batch_segments in batched(segments, row_count):
            yield batch_segments, pad_segments(batch_segments, self._padding_row, row_count, self.max_tokens)


def read_audio(recording: Any, sample_rate: int) -> Float[np.ndarray, " samples"]:
    """Returns `recording`, a path or a tuple (samples with channels last, rate), as mono audio at `sample_rate`."""
    if isinstance(recording, tuple):
        samples = np.asarray(recording[0])
        if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or samples.shape[1:] > samples.shape[:1]:
            raise RecordError(
                "must be floating-point samples from -1 to 1, with any channels last; "
                f"got {samples.dtype} of shape {samples.shape}"
            )
        return _resample_to_mono([samples if samples.ndim == 2 else samples[:, None]], recording[1], sample_rate)
    if not isinstance(recording, str | os.PathLike):
        raise InputError(
            f"A recording must be a path or a tuple of samples and their sample rate; got {type(recording).__name__}."
        )
    try:
        with open_recording(recording) as stream, soundfile.SoundFile(stream) as file:
            blocks = file.blocks(_BLOCK_FRAMES, dtype="float32", always_2d=True)
            return _resample_to_mono(blocks, file.samplerate, sample_rate)
    except soundfile.LibsndfileError as error:
        raise RecordError(f"is not WAV, FLAC, Ogg or MP3 audio ({error.error_string.rstrip('.')})") from error


def _resample_to_mono(
    blocks: Iterable[np.ndarray], input_rate: float, output_rate: int
) -> Float[np.ndarray, " samples"]:
    if not input_rate >= _MIN_SAMPLE_RATE:
        raise RecordError(f"has a sample rate of {input_rate} Hz, and the minimum is {_MIN_SAMPLE_RATE} Hz")
    stream = soxr.ResampleStream(input_rate, output_rate, 1)
    chunks = [stream.resample_chunk(block.mean(axis=1, dtype=np.float32)) for block in blocks]
    samples = np.concatenate([*chunks, stream.resample_chunk(np.zeros(0, np.float32), last=True)])
    if not len(samples):
        raise RecordError("has no samples")
    if not np.isfinite(samples).all():
        raise RecordError("has samples that are not finite")
    return samples
