"""Loads the labeled graphs that a trained run is evaluated on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.encoders import Embedder
from shardgraph.graphs import Dataset, GraphSet, load_dataset
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.dataset import materialize_iterators
from shardgraph.graphs.features.hashing import Hashes
from shardgraph.graphs.sources.paths import get_source_path
from shardgraph.train.persistence.metadata import RunMetadata
from shardgraph.train.persistence.storage.base import Storage
from shardgraph.train.persistence.training_hashes import read_training_hashes

type DataSource = Any
"""A path or URL, or in-memory graphs as `fit` takes them: one graph, an iterable, or a mapping by split."""

_SPLIT_ALIASES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test", "all": "all"}


class Split(NamedTuple):
    name: str
    graphs: GraphSet
    skipped_count: int
    """Number of invalid records."""
    fingerprint: str
    """Of the dataset that the split belongs to."""
    overlap_level: str
    """What `overlap_mask` has an element for: each labeled "graph", or "node" or "pair" of a single graph."""
    overlap_mask: np.ndarray | None
    """True for each item that the run was trained on, or None if its training data is unknown."""


def resolve_arguments(split: Any, data: DataSource | None) -> tuple[str | None, DataSource | None]:
    """Returns the `split` and the `data` of a call of `evaluate`, whose only positional argument may be the data."""
    is_split_name = isinstance(split, str) and (split.lower() in _SPLIT_ALIASES or not get_source_path(split))
    if split is not None and not is_split_name:
        if data is not None:
            raise InputError(f"split is a {type(split).__name__}, but must be train, val, test or all if data is set.")
        split, data = None, split
    return split, materialize_iterators(data)


class SplitLoader:
    """Loads splits of the run's dataset, or of new data, with the run's feature transforms.

    Args:
        config: The `data` section of the run's config.
        metadata: The run's schema and the fingerprint of its dataset.
        embedder: Embeds the text and audio columns.
        storage: The run directory.
        run_dataset: The run's dataset, if it is already loaded.
    """

    def __init__(
        self,
        config: DataConfig,
        metadata: RunMetadata,
        embedder: Embedder,
        storage: Storage,
        run_dataset: Dataset | None = None,
    ) -> None:
        self._config = config
        self._metadata = metadata
        self._embedder = embedder
        self._storage = storage
        self._run_dataset = run_dataset

    def load_split(self, name: str | None, source: DataSource | None = None) -> Split:
        """Returns the split `name` of the run's dataset or of `source`.

        The default is "test", or "all" for new data that has no splits, for which any other `name` is an error.
        """
        name = name and _SPLIT_ALIASES.get(name.casefold(), name.casefold())
        dataset = self.load_run_dataset() if source is None else self._load_new_dataset(source, name)
        is_run_dataset = dataset.fingerprint == self._metadata.fingerprint
        has_splits = dataset.has_given_split or is_run_dataset
        if name is None:
            name = "test" if has_splits else "all"
        if name not in _SPLIT_ALIASES and name not in dataset.item_hashes.split.names:
            raise InputError(f"There is no split {name!r}. Choose {', '.join(dataset.splits)} or all.")
        if name != "all" and not has_splits:
            raise InputError(
                f"The split is {name!r}, but {dataset.config.path or 'the data'} defines no splits and is not the "
                f"data that the run was trained on. Use --split=all to evaluate all of it, or omit --data.path for "
                f"the run's own {name} split."
            )
        if name != "all" and name not in dataset.splits:
            raise InputError(f"The data has no {name} split. Choose {', '.join(dataset.splits)} or all.")
        items = dataset.item_hashes
        training_hashes = items.get_training_hashes() if is_run_dataset else self._training_hashes
        return Split(
            name,
            graphs=dataset.all_graphs if name == "all" else dataset.splits[name],
            skipped_count=dataset.skipped_counts.get(name, 0),
            fingerprint=dataset.fingerprint,
            overlap_level=items.level,
            overlap_mask=None if training_hashes is None else items.find_overlap(name, training_hashes),
        )

    @cached_property
    def _training_hashes(self) -> Hashes | None:
        """The hashes of the run's training items. A run that does not store them needs its unchanged dataset."""
        hashes = read_training_hashes(self._storage)
        if hashes is not None:
            return hashes
        try:
            return self.load_run_dataset().item_hashes.get_training_hashes()
        except (InputError, OSError):
            return None

    def load_run_dataset(self) -> Dataset:
        """Returns the dataset that the run was trained on. It is loaded once."""
        if self._run_dataset is None:
            if self._config.path is None:
                raise InputError("This run trained on graphs passed from Python. Name the data to evaluate on.")
            dataset = self._load_dataset(self._config)
            if dataset.fingerprint != self._metadata.fingerprint:
                raise InputError(
                    f"{self._config.path} has changed since training, so its splits may differ from the run's. "
                    "To evaluate on its current content, pass it as --data.path."
                )
            self._run_dataset = dataset
        return self._run_dataset

    def _load_new_dataset(self, source: DataSource, split_name: str | None) -> Dataset:
        """Loads `source` with its own split, which may have `split_name` as an extra split.

        Only a copy of the run's dataset gets the run's random split or its file of splits.
        """
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        graphs = None if path is not None else source
        method = "auto" if self._config.split == "given" or isinstance(source, Mapping) else self._config.split
        config = replace(self._config, path=path, checksum=None, split=method, split_file=None)
        if split_name and split_name not in _SPLIT_ALIASES and not config.is_self_supervised:
            config = replace(config, extra_splits=[*config.extra_splits, split_name])
        dataset = self._load_dataset(config, graphs)
        if self._config.split_file and not dataset.has_given_split:
            with suppress(InputError):  # The indices may be out of range for other data.
                copy = self._load_dataset(replace(config, split_file=self._config.split_file), graphs)
                if copy.fingerprint == self._metadata.fingerprint:
                    return copy
        if method != "auto" and dataset.has_given_split and not self._is_overridden_split(dataset):
            return self._load_dataset(replace(config, split="given"), graphs)
        return dataset

    def _is_overridden_split(self, dataset: Dataset) -> bool:
        """Returns whether `dataset` is a copy of the run's dataset, whose given split `data.split` overrode."""
        if dataset.fingerprint != self._metadata.fingerprint:
            return False
        try:
            return self.load_run_dataset().has_given_split
        except (InputError, OSError):
            return self._config.path is not None

    def _load_dataset(self, config: DataConfig, graphs: Any = None) -> Dataset:
        return load_dataset(config, graphs, self._metadata.schema, embed=self._embedder)
