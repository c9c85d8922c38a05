"""Compares text encoders with PyTorch, which encodes each text separately, without padding."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardgraph.encoders import load_encoder
from shardgraph.graphs import InputError

pytestmark = pytest.mark.encoders

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Graphs.", "", "Ünïcödé, 日本語 and\na new line", "Pairs of nodes keep a state. " * 30, "Attention is biased."]
POOL_FUNCTIONS = {"mean": lambda x: x.mean(-2), "first": lambda x: x[..., 0, :], "last": lambda x: x[..., -1, :]}


def make_text(count, seed=0):
    return " ".join(f"w{index}" for index in np.random.default_rng([count, seed]).integers(60, size=count))


def load_pytorch_model(name):
    return transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name).eval()


def compute_reference(name, texts):
    """Returns the PyTorch hidden states of each text, as [layer_count + 1, tokens, width]."""
    tokenizer, model = load_pytorch_model(name)
    with torch.no_grad():
        results = [model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in texts]
    return [torch.cat([*result.hidden_states[:-1], result.last_hidden_state]).numpy() for result in results]


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.fixture(scope="module", params=["minilm", "gemma3_text", "bidirectional gemma3_text", "mistral", "roberta"])
def case(request, save_random_model, two_device_mesh):
    name, texts = MINILM, TEXTS
    if request.param != "minilm":
        is_bidirectional, _, model_type = request.param.rpartition(" ")
        name = save_random_model(model_type, **{"use_bidirectional_attention": True} if is_bidirectional else {})
        texts = [make_text(count) for count in (1, 28, 9, 3, 17)]
    return name, load_encoder(name, mesh=two_device_mesh), texts, compute_reference(name, texts)


def test_token_states_of_every_layer_match_pytorch(case):
    _, encoder, texts, expected = case
    for actual, states in zip(encoder.embed(texts, pool=None, layer="all"), expected, strict=True):
        for layer in range(encoder.layer_count + 1):
            assert_close(actual[layer], states[layer])
    unbatched = jax.jit(encoder.apply)(encoder.weights, *encoder.batch(texts[-1:]))
    assert_close(np.asarray(unbatched)[0], expected[-1][-1].mean(0))


@pytest.mark.parametrize("side", ["left", "right"])
def test_pooling_ignores_padding_on_either_side(case, side):
    name, encoder, texts, expected = case
    padded = load_pytorch_model(name)[0](texts, padding=True, padding_side=side, return_tensors="np")

    @jax.jit
    def apply_every_pool(*arguments):
        return {pool: encoder.apply(*arguments, pool=pool) for pool in POOL_FUNCTIONS}, encoder.apply(
            *arguments, pool=None
        )

    by_pool, by_token = jax.device_get(apply_every_pool(encoder.weights, padded["input_ids"], padded["attention_mask"]))
    for pool, actual in by_pool.items():
        assert_close(actual, np.stack([POOL_FUNCTIONS[pool](states[-1]) for states in expected]))
    is_valid = padded["attention_mask"] == 1
    assert_close(by_token[is_valid], np.concatenate([states[-1] for states in expected]))
    assert not by_token[~is_valid].any()


@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral"])
def test_sliding_window_affects_reference_texts(save_random_model, model_type):
    windowed, unwindowed = (
        compute_reference(save_random_model(model_type, sliding_window=size), [make_text(28)])[0][-1]
        for size in (4, 32)
    )
    assert np.abs(windowed - unwindowed).max() > 0.1


@pytest.mark.parametrize("model_type", ["bert", "mistral"])
def test_gradients_match_pytorch(save_random_model, two_device_mesh, model_type):
    name = save_random_model(model_type)
    texts = [make_text(12), make_text(3)]
    encoder = load_encoder(name, mesh=two_device_mesh)
    tokenizer, model = load_pytorch_model(name)
    batch = encoder.batch(texts)
    direction = np.linspace(-1, 1, 16, dtype=np.float32)
    actual = jax.jit(jax.grad(lambda params: (encoder.apply(params, *batch) @ direction).sum()))(encoder.weights)
    for text in texts:
        embedding = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        (embedding @ torch.tensor(direction)).backward()
    expected = {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}
    assert_close(
        *(np.concatenate([np.ravel(gradients[name]) for name in expected]) for gradients in (actual, expected))
    )


def test_embed_selects_layer_and_normalizes(bert_directory, two_device_mesh):
    encoder = load_encoder(bert_directory, mesh=two_device_mesh)
    texts = [make_text(count, 1) for count in [*range(30)] * 4]
    expected = np.stack([states[1, -1] for states in compute_reference(bert_directory, texts)])
    assert_close(encoder.embed(texts, pool="last", layer=1), expected)
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    assert_close(encoder.embed(texts, pool="last", layer=-2, normalise=True), unit)
    assert encoder.embed([]).shape == (0, 16)
    with pytest.raises(InputError, match=r"layers 0 .* to 2"):
        encoder.embed(texts, layer=3)
    with pytest.raises(InputError, match="Pass a list"):
        encoder.embed("w1")


def test_bfloat16_approximates_float32(bert_directory, two_device_mesh):
    actual = load_encoder(bert_directory, precision="bfloat16", mesh=two_device_mesh).embed([make_text(9)])
    assert actual.dtype == np.float32
    assert_close(actual[0], compute_reference(bert_directory, [make_text(9)])[0][-1].mean(0), 0.05)


def test_long_text_is_split_truncated_or_rejected(bert_directory, two_device_mesh, capfd):
    text = make_text(70)
    segment_states = compute_reference(
        bert_directory, [" ".join(text.split()[start : start + 30]) for start in (0, 30, 60)]
    )
    tokens = np.concatenate([states[-1] for states in segment_states])
    encoder = load_encoder(bert_directory, mesh=two_device_mesh)
    assert_close(encoder.embed(["w1", text])[1], tokens.mean(0))
    assert_close(encoder.embed([text], pool=None)[0], tokens)
    with pytest.raises(InputError, match="too long for one row"):
        encoder.batch([text])
    capfd.readouterr()
    assert_close(
        load_encoder(bert_directory, long_text="cut", mesh=two_device_mesh).embed([text])[0],
        segment_states[0][-1].mean(0),
    )
    assert "1 text(s) have over 32 tokens, and are truncated" in capfd.readouterr().err
    with pytest.raises(InputError, match="Input 1 has 72 tokens"):
        load_encoder(bert_directory, long_text="error", mesh=two_device_mesh).embed(["w1", text])
    with pytest.raises(InputError, match="from 3 to 32 tokens"):
        load_encoder(bert_directory, max_tokens=33, mesh=two_device_mesh)


def test_load_encoder_rejects_custom_code_and_pickles(bert_directory, tmp_path):
    with_code, with_pickle = (shutil.copytree(bert_directory, tmp_path / name) for name in ("coded", "pickled"))
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (with_code / "config.json").write_text(json.dumps(config))
    (with_code / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="never runs"):
        load_encoder(with_code)
    assert not (tmp_path / "ran").exists()
    torch.save(load_file(with_pickle / "model.safetensors"), with_pickle / "pytorch_model.bin")
    (with_pickle / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_encoder(with_pickle)


def test_load_encoder_rejects_missing_parameters(bert_directory, tmp_path):
    params_path = shutil.copytree(bert_directory, tmp_path / "partial") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(params_path).items() if "layer.1" not in name}, params_path)
    with pytest.raises(InputError, match="lacks the parameters"):
        load_encoder(params_path.parent)
