"""These tests need the `encoders` extra. Without it none is collected, and `make test-encoders` fails."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore_glob = [] if find_spec("torchax") else ["*"]
# Commands run with their own HOME, and should not download the models again.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))

WORDS = [f"w{index}" for index in range(60)]


@pytest.fixture(scope="session")
def two_device_mesh():
    from shardgraph.parallel import MeshConfig, make_mesh

    return make_mesh(MeshConfig(data=2, pair=1))


@pytest.fixture(scope="session")
def save_random_model(tmp_path_factory):
    """`save_random_model(model_type)` returns the directory of a tiny model whose tokens are w0 to w59."""
    import tokenizers
    import torch
    import transformers

    def save_model(model_type, seed=0, **overrides):
        directory = tmp_path_factory.mktemp(model_type)
        vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[BOS]", "[EOS]", *WORDS])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        special_tokens = [("[BOS]", 2), ("[EOS]", 3)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="[BOS] $A [EOS]", special_tokens=special_tokens
        )
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(directory)
        options = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
        options |= {
            "num_attention_heads": 4,
            "max_position_embeddings": 32,
            "initializer_range": 0.3,
            "pad_token_id": 0,
        }
        if model_type in ("gemma3_text", "mistral"):
            options |= {"num_key_value_heads": 2, "head_dim": 4, "sliding_window": 4}
        if model_type == "gemma3_text":
            options["layer_types"] = ["sliding_attention", "full_attention"]
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(model_type, **options | overrides)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
        return directory

    return save_model


@pytest.fixture(scope="session")
def bert_directory(save_random_model):
    return save_random_model("bert")
