"""Embeds texts by one method, checks the result against the command's, and prints the seconds of a second call."""

import json
import sys
import time
from pathlib import Path

import numpy as np

method, batch_size, model_name, source, expected_path = sys.argv[1:]
texts = [json.loads(line)["text"].strip() for line in Path(source).read_text().splitlines()]

if method == "shardgraph":
    from shardgraph.encoders import load_encoder

    embed_texts = load_encoder(model_name, long_text="cut").embed
else:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name).eval()

    @torch.inference_mode()
    def embed_texts(texts: list[str]) -> np.ndarray:
        order = np.arange(len(texts))
        if method == "sorted":
            order = np.argsort([len(ids) for ids in tokenizer(texts, truncation=True)["input_ids"]])
        pooled = np.empty((len(texts), model.config.hidden_size), np.float32)
        for rows in np.split(order, range(int(batch_size), len(order), int(batch_size))):
            batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
            mask = batch["attention_mask"][..., None]
            pooled[rows] = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        return pooled


np.testing.assert_allclose(embed_texts(texts), np.load(expected_path), atol=1e-4)
start_time = time.perf_counter()
embed_texts(texts)
print(time.perf_counter() - start_time)
