"""Embeds text and audio columns as features. Each distinct value is encoded once and cached."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shardgraph.common import disk_cache
from shardgraph.common.errors import InputError, RecordError
from shardgraph.encoders.audio_files import compute_recording_checksum
from shardgraph.encoders.embedding_cache import EmbeddingCache
from shardgraph.encoders.repository import Repository
from shardgraph.encoders.segments import OnError
from shardgraph.graphs.encoder_config import ColumnEmbeddings, EncoderConfig

if TYPE_CHECKING:
    from shardgraph.encoders.encoder import Encoder

# An interrupted job resumes after the last complete cache entry.
_ITEMS_PER_CACHE_ENTRY = {"text": 16384, "audio": 512}


class Embedder:
    """Embeds text and audio columns for `load_dataset`, which takes it as `embed`.

    It loads a model only if the disk cache lacks a value, and then retains the model for later calls.
    """

    def __init__(self) -> None:
        self._find_repository = cache(Repository.find)
        self._open_cache = cache(EmbeddingCache)
        self._create_encoder = cache(_create_encoder)

    def __call__(self, config: EncoderConfig, cells: Sequence[str | None], on_error: OnError) -> ColumnEmbeddings:
        """Returns one embedding per cell, with NaN for a cell that is missing or invalid.

        Args:
            config: The model and its pooling options.
            cells: Texts or paths of recordings. None is a missing value.
            on_error: Called with the row index and the reason for each invalid cell.

        Raises:
            InputError: The model cannot be loaded, or does not encode the modality of `config`.
        """
        config = self._resolve_config(config)
        keys = _compute_content_keys(config.kind, cells, on_error)
        first_row_by_key = {key: row for row, key in reversed(list(enumerate(keys))) if key}
        identity = asdict(replace(config, model=""))
        source_hash = disk_cache.hash_source_files(
            "shardgraph.encoders", libraries=("transformers", "tokenizers", "soxr")
        )
        embedding_cache = self._open_cache(disk_cache.compute_cache_key(identity, source_hash))
        embeddings = embedding_cache.read_embeddings(list(first_row_by_key))

        errors: dict[str, str] = {}
        pending_keys = _select_keys_to_encode(sorted(first_row_by_key), embeddings)
        for chunk_keys in batched(pending_keys, _ITEMS_PER_CACHE_ENTRY[config.kind]):

            def record_error(index: int, reason: str, chunk_keys: Sequence[str] = chunk_keys) -> None:
                on_error(first_row_by_key[chunk_keys[index]], reason)
                errors[chunk_keys[index]] = reason

            items = [cells[first_row_by_key[key]] for key in chunk_keys]
            vectors = self.get_encoder(config).embed(
                items, pool=config.pool, layer=config.layer, normalise=config.normalise, on_error=record_error
            )
            valid_embeddings = {key: x for key, x in zip(chunk_keys, vectors, strict=True) if key not in errors}
            embedding_cache.write_embeddings(valid_embeddings)
            embeddings |= valid_embeddings

        if embeddings:
            shape = next(iter(embeddings.values())).shape
        else:
            shape = self.get_encoder(config).get_embedding_shape(config.layer)
        values = np.full((len(cells), *shape), np.nan, np.float32)
        for row, key in enumerate(keys):
            if key in embeddings:
                values[row] = embeddings[key]
            elif key in errors and row != first_row_by_key[key]:
                on_error(row, errors[key])
        return ColumnEmbeddings(values, config, disk_cache.compute_cache_key(identity, keys))

    def find_repository(self, model: str | Path, version: str | None) -> Repository:
        """Returns `Repository.find(model, version)`, which is computed once."""
        return self._find_repository(model, version)

    def get_encoder(self, config: EncoderConfig) -> "Encoder":
        """Returns the encoder of `config`, and loads it on first use."""
        repository = self.find_repository(config.model, config.version)
        return self._create_encoder(repository, config.precision, config.max_tokens, config.long_text)

    def _resolve_config(self, config: EncoderConfig) -> EncoderConfig:
        """Returns `config` with the model's version and, for a local model, its absolute path."""
        repository = self.find_repository(config.model, config.version)
        if repository.modality != config.kind:
            raise InputError(f"{config.model} encodes {repository.modality}, so it cannot be data.{config.kind}_model.")
        return replace(
            config, model=repository.name if repository.is_local else config.model, version=repository.version
        )


def _create_encoder(repository: Repository, precision: str, max_tokens: int | None, long_text: str) -> "Encoder":
    from shardgraph.encoders.encoder import Encoder

    return Encoder(repository, precision, max_tokens, long_text)


def _compute_content_keys(modality: str, cells: Sequence[str | None], on_error: OnError) -> list[str]:
    """Returns the digest of each cell's text or audio file, or "" if the cell is missing or its file is unreadable."""
    key_by_cell: dict[str | None, str] = {}
    error_by_cell: dict[str | None, str] = {}
    for cell in dict.fromkeys(cells):
        if cell is None:
            continue
        try:
            content = compute_recording_checksum(cell) if modality == "audio" else cell
            key_by_cell[cell] = disk_cache.compute_cache_key(content)
        except RecordError as error:
            error_by_cell[cell] = str(error)
    for row, cell in enumerate(cells):
        if cell in error_by_cell:
            on_error(row, error_by_cell[cell])
    return [key_by_cell.get(cell, "") for cell in cells]


def _select_keys_to_encode(keys: list[str], cached_embeddings: dict[str, np.ndarray]) -> list[str]:
    """Returns the uncached `keys`. Encoding is a collective, so it returns all keys if the processes' caches differ."""
    from shardgraph.parallel import distributed

    missing_keys = [key for key in keys if key not in cached_embeddings]
    distributed.require_agreement({"the text or audio": disk_cache.compute_cache_key(keys)[:12]})
    digests = distributed.all_gather_object(disk_cache.compute_cache_key(missing_keys))
    return missing_keys if len(set(digests)) == 1 else keys
