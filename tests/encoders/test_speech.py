"""Compares Whisper with PyTorch, and reads audio files."""

import jax
import numpy as np
import pytest
import soundfile
import torch
import transformers

from shardgraph.encoders import load_encoder
from shardgraph.encoders.speech import read_audio
from shardgraph.graphs import InputError

pytestmark = [pytest.mark.encoders, pytest.mark.optimized]

WHISPER = "openai/whisper-tiny"


def synthesize_audio(seconds, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    return (0.2 * np.sin(2 * np.pi * 220 * time + 9 * np.sin(5 * time)) + 0.1 * np.sin(9000 * time)).astype(np.float32)


@pytest.fixture(scope="module")
def whisper(two_device_mesh):
    return load_encoder(WHISPER, mesh=two_device_mesh)


@pytest.fixture(scope="module")
def compute_reference():
    """`compute_reference(samples)` returns the PyTorch states of the valid frames, 30 seconds at a time."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    model = transformers.WhisperModel.from_pretrained(WHISPER).encoder.eval()

    def compute_states(samples):
        features = extractor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
        frame_count = model._get_feat_extract_output_lengths(int(features["attention_mask"].sum()))
        with torch.no_grad():
            return model(features["input_features"]).last_hidden_state[0, :frame_count].numpy()

    return lambda samples: np.concatenate(
        [compute_states(samples[start : start + 480000]) for start in range(0, len(samples), 480000)]
    )


def test_recordings_of_any_length_match_pytorch(whisper, compute_reference):
    clips = [(synthesize_audio(seconds), 16000) for seconds in (0.01, 2.345, 30, 61.5)]
    expected = [compute_reference(samples) for samples, _ in clips]
    unbatched = jax.jit(whisper.apply)(whisper.weights, *whisper.batch(clips[1:2]))
    pooled = [*whisper.embed(clips), np.asarray(unbatched)[0]]
    actual = [*whisper.embed(clips, pool=None), *pooled]
    for actual_states, expected_states in zip(
        actual, [*expected, *(x.mean(0) for x in [*expected, expected[1]])], strict=True
    ):
        assert actual_states.shape == expected_states.shape
        assert np.linalg.norm(actual_states - expected_states) <= 1e-4 * np.linalg.norm(expected_states)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 44100, 2), ("a.WAV", 96000, 6), ("a.ogg", 48000, 2), ("a.mp3", 22050, 1)],
)
def test_read_audio_resamples_every_format(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.tile(synthesize_audio(12, rate)[:, None], channels), rate)
    actual, expected = read_audio(tmp_path / name, 16000), synthesize_audio(12)
    assert len(actual) == len(expected)
    assert np.abs(actual - expected)[500:-500].max() < (0.05 if name.endswith(("ogg", "mp3")) else 1e-3)


def test_embed_reports_invalid_recordings(whisper, tmp_path):
    (tmp_path / "text.wav").write_text("not sound")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    invalid_recordings = [
        tmp_path / "absent.wav",
        tmp_path / "text.wav",
        tmp_path / "empty.wav",
        (np.full(99, np.nan), 16000),
    ]
    invalid_recordings += [(np.ones(99, np.int16), 16000), (np.ones((2, 99)), 16000)]
    reasons = {}
    actual = whisper.embed([*invalid_recordings, (synthesize_audio(1), 16000)], on_error=reasons.__setitem__)
    assert np.isnan(actual[:-1]).all() and np.isfinite(actual[-1]).all()
    messages = "names no file", "is not WAV", "no samples", "not finite", "floating-point", "channels last"
    assert all(message in reasons[index] for index, message in enumerate(messages)), reasons
    with pytest.raises(InputError, match="Input 0 names no file"):
        whisper.embed(invalid_recordings)
