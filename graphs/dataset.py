"""Loads a dataset: labeled, encoded and split graphs, which are cached on disk."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardgraph.common import disk_cache
from shardgraph.common.errors import InputError, format_names
from shardgraph.common.filesystem import compute_checksum
from shardgraph.graphs import readers
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.graph_set import GraphSet, PackedGraphs, is_labeled
from shardgraph.graphs.containers.memmap import MappedArrays
from shardgraph.graphs.containers.pair_index import PairIndex
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.encoder_config import EmbedFunction
from shardgraph.graphs.labels.link_sampling import LinkSampler, make_link_splits
from shardgraph.graphs.labels.overlap import ItemHashes
from shardgraph.graphs.labels.splits import Split
from shardgraph.graphs.preprocessing.feature_masking import FeatureMasker, make_masked_splits
from shardgraph.graphs.preprocessing.pipeline import METADATA_FILE, ReadRecords, get_group_suffix, preprocess_dataset
from shardgraph.graphs.preprocessing.rejected_records import Rejection
from shardgraph.graphs.preprocessing.request import PreprocessingRequest
from shardgraph.graphs.readers.custom import compute_reader_key
from shardgraph.graphs.readers.files.split_file import add_split_field, list_adjacent_split_files
from shardgraph.graphs.schema import Schema
from shardgraph.graphs.sources import fetch, paths
from shardgraph.graphs.sources.formats import EXAMPLES
from shardgraph.graphs.subgraphs.fitting import fit_subgraph_spec
from shardgraph.graphs.subgraphs.selection import select_subgraph_size, shrink_default_size


@dataclass(frozen=True)
class Dataset:
    """The result of `load_dataset`. The arrays of its graphs are memory-mapped."""

    schema: Schema
    """The task, the targets and the fitted feature transforms."""
    splits: dict[str, GraphSet]
    """Those of "train", "val", "test" and any extra splits that have labels. The graphs of each are in source order."""
    all_graphs: GraphSet
    """All valid records, with all their labels."""
    link_sampler: LinkSampler | None
    """In link prediction, samples each step's masked edges and negatives. `splits` then have a fixed edge mask."""
    skipped_counts: dict[str, int]
    """The number of rejected records in "train", "val", "test" and "all". Only a given split assigns them to splits."""
    rejected: list[Rejection]
    """The location of each rejected record, and the reason."""
    has_given_split: bool
    """Whether the data defines a split."""
    is_val_from_train: bool
    """Whether "val" is a random part of the data's training split."""
    config: DataConfig
    """The resolved config: it contains every inferred value, and an absolute path."""
    fingerprint: str
    """A hash of the graphs, the labels and the split. It does not depend on the path or the dialect of the file."""
    item_hashes: ItemHashes
    """Content hashes of the graphs, or of the nodes or pairs of a single graph, which identify them in other data."""
    notes: list[str]
    """Log lines that describe what was read and inferred."""
    summary: dict[str, Any]
    """Counts, graph sizes, features and label statistics, serializable as JSON."""
    label_error: str | None
    """With `needs_labels=False`, the error that prevented reading the labels, if any."""
    feature_masker: FeatureMasker | None = None
    """With `data.task=masked`, samples each step's masked nodes and edges. `splits` then have a fixed mask."""

    @property
    def step_sampler(self) -> LinkSampler | FeatureMasker | None:
        """Creates the inputs and the labels of each training step, if the task masks a part of the graphs."""
        return self.link_sampler or self.feature_masker


def load_dataset(
    config: DataConfig,
    graphs: Any = None,
    schema: Schema | None = None,
    *,
    base: Schema | None = None,
    needs_labels: bool = True,
    embed: EmbedFunction | None = None,
    cuts_large_graphs: bool = False,
) -> Dataset:
    """Reads, encodes and splits a dataset, or opens it from the cache.

    Args:
        config: The source, the targets, the features and the split.
        graphs: In-memory data to use instead of `config.path`: GraphsTuples, NetworkX or PyG graphs, `ase.Atoms` or
            (SMILES, label) pairs, or a mapping from split names to any of those.
        schema: The schema of a trained run. With it, nothing is fitted or inferred, and the data needs no training
            split.
        base: The schema of a run to fine-tune. The features are encoded as in that run, and the targets are new.
        needs_labels: If False, data without valid labels is loaded too, and `Dataset.label_error` gives the reason.
        embed: Encodes `config.text` and `config.audio`, which require it. Pass `shardgraph.encoders.Embedder()`.
        cuts_large_graphs: Whether to fit `Schema.subgraphs` for large graphs if `config.subgraph_nodes` is None, as
            `fit` does. The splits have the whole graphs in any case.

    Raises:
        InputError: The data is missing or invalid, or does not match `config` or a schema.
    """
    if graphs is not None:
        config = replace(config, path=None)
    request = PreprocessingRequest(
        config=schema.apply_to_config(config) if schema else config,
        schema=schema,
        base_schema=base,
        needs_labels=needs_labels,
        embed=embed,
        cuts_large_graphs=cuts_large_graphs,
    )
    if graphs is None and not config.path:
        raise InputError(f"There is no data. Pass --data.path=FILE, or try {format_names(EXAMPLES)}.")
    source = config.path
    if source and source.startswith("example:") and config.reader and not schema:
        raise InputError(f"data.reader reads a file or a directory, but data.path is {source}.")
    with ExitStack() as stack:
        path = None
        if source is None or source.startswith("example:"):
            read_source: ReadRecords = partial(readers.read_source, materialize_iterators(graphs), source)
        else:
            has_custom_reader = config.reader is not None
            path = stack.enter_context(fetch.fetch_source(source, config.checksum, has_custom_reader=has_custom_reader))
            read_source = partial(readers.read_fetched_source, source, path, reader=config.reader)
        if config.split_file:
            split_paths = [stack.enter_context(fetch.fetch_source(config.split_file))]
        else:
            split_paths = list_adjacent_split_files(path, config) if path else []
        key = _compute_dataset_key(path, split_paths, request) if path else None

        def read_records(options: ReadOptions) -> Iterator[Records]:
            if not split_paths:
                return read_source(options)
            return add_split_field(read_source(options), split_paths, replaces_field=bool(config.split_file))

        def write_entry(directory: Path) -> None:
            preprocess_dataset(read_records, request, directory)
            if path and _compute_dataset_key(path, split_paths, request) != key:
                raise InputError(f"{source} changed while it was being read. Try again.")

        # The key covers neither encoders nor audio files. Their embeddings have a separate cache.
        return _load_through_cache(None if request.config.encoder_configs else key, write_entry, request)


def materialize_iterators(graphs: Any) -> Any:
    """Returns `graphs`, or a mapping of them, with each iterator converted to a list, which can be read twice."""
    if isinstance(graphs, Mapping):
        return {name: materialize_iterators(split_graphs) for name, split_graphs in graphs.items()}
    return list(graphs) if isinstance(graphs, Iterator) else graphs


def _compute_dataset_key(path: Path, split_paths: list[Path], request: PreprocessingRequest) -> str | None:
    """Hashes the files at `path` and `split_paths`, the options and schemas of `request`, and the source code.

    Returns None if the code of a custom reader cannot be identified.
    """
    reader = request.config.reader
    reader_key = compute_reader_key(reader) if reader else ""
    if reader_key is None:
        return None
    files = paths.list_data_files(path, has_custom_reader=reader is not None)
    files |= {split_path.name: split_path for split_path in split_paths}
    checksums = {name: compute_checksum(file) for name, file in files.items()}
    options = asdict(replace(request.config, path=None, checksum=None, split_file=None, subgraph_nodes=None))
    schemas = [schema and schema.to_dict() for schema in (request.schema, request.base_schema)]
    source_hash = disk_cache.hash_source_files("shardgraph.graphs", libraries=("rdkit", "networkx", "numpy"))
    return disk_cache.compute_cache_key(
        checksums, options, bool(request.config.split_file), schemas, source_hash, reader_key
    )


def _load_through_cache(key: str | None, write_entry: Callable[[Path], None], request: PreprocessingRequest) -> Dataset:
    """Opens the cache entry `key`, which `write_entry` fills on a miss. With no `key`, the entry is temporary."""
    with disk_cache.get_or_create_entry("datasets", key, write_entry) as directory:
        return _open_dataset(directory, request)


def _open_dataset(directory: Path, request: PreprocessingRequest) -> Dataset:
    """Maps the files that `preprocess_dataset` wrote to `directory` for `request`."""
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    arrays = MappedArrays(directory)
    label_error = metadata["label_error"]
    if label_error and request.needs_labels:
        raise InputError(label_error)
    schema = Schema.from_dict(metadata["schema"])
    split = Split(**metadata["split"], assignment=arrays["assignment"])
    config = request.config
    all_graphs = _make_graph_set(arrays, schema)
    subgraph_size = schema.subgraphs.node_count if schema.subgraphs else 0
    if not request.schema and not label_error:
        subgraph_size = select_subgraph_size(
            config.subgraph_nodes, schema, all_graphs, request.base_schema, request.cuts_large_graphs
        )
    if not label_error:
        path = config.path and paths.make_absolute_path(config.path)
        config = replace(
            schema.apply_to_config(config),
            path=path,
            split_file=config.split_file and paths.make_absolute_path(config.split_file),
            split=split.method,
            smiles_column=metadata["smiles_column"],
            subgraph_nodes=subgraph_size,
        )

    link_sampler = feature_masker = None
    if schema.task == "link":
        splits, link_sampler = make_link_splits(all_graphs, split, config)
        all_graphs = splits.pop("all")
        splits = {name: graphs for name, graphs in splits.items() if graphs.labels.any()}
    elif schema.is_masked:
        splits, feature_masker = make_masked_splits(all_graphs, split, schema, config)
        all_graphs = splits.pop("all")
    else:
        select_split = all_graphs.select_graphs if split.field_level == "graph" else all_graphs.select_labels
        splits = {name: select_split(split.assignment == index) for index, name in enumerate(split.names)}
    splits = {
        name: graphs
        for name, graphs in splits.items()
        if any(is_labeled(group.labels).any() for group in graphs.groups)
    }
    if request.needs_labels and not request.schema and "train" not in splits:
        raise InputError(f"There is nothing to train on: the {split.method} split has no labels in train.")
    if subgraph_size and not request.schema and "train" in splits:
        training_graphs = link_sampler.graphs if link_sampler else splits["train"]
        spec = fit_subgraph_spec(subgraph_size, schema, training_graphs, request.base_schema)
        if request.config.subgraph_nodes is None and not request.base_schema:
            spec = shrink_default_size(spec)
        schema = replace(schema, subgraphs=spec)
        config = replace(config, subgraph_nodes=spec.node_count)
    omission_notes = [
        f"split: {name} has no labels, so it is left out"
        for index, name in enumerate(split.names)
        if schema.targets and name not in splits and (split.assignment == index).any()
    ]
    return Dataset(
        schema=schema,
        splits=splits,
        all_graphs=all_graphs,
        link_sampler=link_sampler,
        skipped_counts=metadata["skipped_counts"],
        rejected=[Rejection(*rejection) for rejection in metadata["rejections"]],
        has_given_split=split.is_in_data,
        is_val_from_train=split.is_val_from_train,
        config=config,
        fingerprint=metadata["fingerprint"],
        item_hashes=_make_item_hashes(arrays, schema, split),
        notes=metadata["notes"] + omission_notes,
        summary=metadata["summary"],
        label_error=label_error,
        feature_masker=feature_masker,
    )


def _make_item_hashes(arrays: MappedArrays, schema: Schema, split: Split) -> ItemHashes:
    if "item_hashes" not in arrays:  # The data has no valid labels.
        return ItemHashes(
            "graph", np.zeros(0, np.uint64), replace(split, assignment=np.zeros(0, np.int8)), np.zeros(0, bool)
        )
    if split.field_level == "graph":
        return ItemHashes("graph", arrays["item_hashes"], split, arrays["is_scored"])
    graph_hash = int(arrays["single_graph_hash"][0])
    return ItemHashes(schema.level, arrays["item_hashes"], split, arrays["is_scored"], graph_hash)


def _make_graph_set(arrays: MappedArrays, schema: Schema) -> GraphSet:
    def get_text(name: str, index: int) -> str:
        return arrays.get_text(name, index) if name in arrays else ""

    graph_ids = np.arange(len(arrays["n_node"]))
    packed = PackedGraphs(arrays, get_text)
    if schema.is_masked:  # The labels are created when the features are masked.
        return GraphSet(packed, graph_ids, "graph", np.zeros((len(graph_ids), 0)))
    groups = []
    for index, group in enumerate(schema.groups):
        suffix = get_group_suffix(index)
        pairs = PairIndex(arrays[f"n_pair{suffix}"], arrays[f"pairs{suffix}"]) if group.pairs else None
        labels, bounds = arrays[f"labels{suffix}"], arrays.get(f"bounds{suffix}")
        groups.append(GraphSet(packed, graph_ids, group.level, labels, pairs, bounds))
    return GraphSet.from_groups(groups)
