"""Converts the records of a source to the files of a dataset, with one chunk of graphs in memory at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, fields, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.compact_columns import get_stored_values
from shardgraph.graphs.containers.fields import get_field_levels, require_field
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.containers.memmap import ArrayWriter, downcast_integers
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.segments import compute_offsets
from shardgraph.graphs.features.columns import NamedFeatures, read_features
from shardgraph.graphs.labels.splits import TRAIN, find_record_split_column
from shardgraph.graphs.labels.targets import select_target_fields
from shardgraph.graphs.molecules.arrays import DESCRIPTORS
from shardgraph.graphs.preprocessing.descriptor_selection import should_use_descriptors
from shardgraph.graphs.preprocessing.fingerprint import compute_fingerprint
from shardgraph.graphs.preprocessing.item_hashes import hash_encoder_inputs, hash_nodes_or_pairs
from shardgraph.graphs.preprocessing.label_extraction import LabelData
from shardgraph.graphs.preprocessing.link_inputs import remove_edge_derived_inputs
from shardgraph.graphs.preprocessing.partner_extraction import extract_all_labels
from shardgraph.graphs.preprocessing.rejected_records import check_rejections, count_skipped_records, list_rejections
from shardgraph.graphs.preprocessing.request import PreprocessingRequest
from shardgraph.graphs.preprocessing.scan import ScanResult
from shardgraph.graphs.preprocessing.schema_fitting import fit_schema
from shardgraph.graphs.preprocessing.spool import Spool
from shardgraph.graphs.preprocessing.summary import describe_dataset, describe_removed_inputs, summarize_dataset
from shardgraph.graphs.schema import Schema

METADATA_FILE = "metadata.json"
_MAX_MOLECULES_FOR_DESCRIPTORS = 4000
"""By default a dataset with more molecules gets no descriptors, because they slow down featurization."""

type ReadRecords = Callable[[ReadOptions], Iterator[Records]]


def preprocess_dataset(read_records: ReadRecords, request: PreprocessingRequest, output_directory: Path) -> None:
    """Runs every stage of preprocessing, and writes the dataset's arrays and `METADATA_FILE`.

    Args:
        read_records: Reads the source in chunks. It may be called twice.
        request: The config and the schemas.
        output_directory: An existing, empty directory.
    """
    writer = ArrayWriter(output_directory)
    with TemporaryDirectory(dir=output_directory) as spool_directory:
        chunks = _validate_chunks(_read_chunks(read_records, request), request)
        scan = ScanResult(chunks, request.config, Spool(Path(spool_directory)), writer)
        records = scan.records
        rejections = list_rejections(records)
        config = replace(request.config, coordinates=list(scan.coordinates or ()))
        directed = records.directed if config.directed is None else config.directed

        label_error = None
        removed_inputs: list[str] = []
        try:
            check_rejections(rejections, records, 1.0 if request.schema else config.max_rejected)
            is_link_task = config.task != "masked" and not select_target_fields(records, config)
            removed_inputs = remove_edge_derived_inputs(scan, request, is_link_task)
            # The encoders are slow, so they run only after the labels and the split have been validated.
            features = read_features(records, request.feature_spec, hash_encoder_inputs)
            scan.hash_graphs(features, directed)
            label_data = extract_all_labels(scan, config, directed, request.schema)
            item_arrays = _make_item_arrays(scan, features, label_data, directed)
            if request.feature_spec.encoder_configs:
                features = read_features(records, request.feature_spec, request.embed)
        except InputError as error:
            if request.needs_labels or not len(scan.spool):
                raise
            label_error = str(error)
            label_data = LabelData.make_unlabeled(len(records.valid_rows))
            features = NamedFeatures()
            item_arrays = {}

        has_optional_descriptors = config.descriptors is None and DESCRIPTORS[0] in scan.node_feature_names
        if has_optional_descriptors and not should_use_descriptors(scan.spool, label_data):
            scan.drop_node_features(DESCRIPTORS)
        edge_counts = scan.finalize_graphs(features, directed)
        schema = request.schema or fit_schema(scan, features, label_data, directed, request)
        _check_dimension_count(scan, request.reference_schema)
        for name, array in item_arrays.items():
            writer.append(name, array)
        incomplete_features = _write_arrays(scan, schema, label_data, writer)
        fingerprint = compute_fingerprint(scan.spool, label_data, features.digests)

    split = label_data.split
    split_column = find_record_split_column(records, config) if split.method == "given" else None
    metadata = {
        "schema": schema.to_dict(),
        "split": {field.name: getattr(split, field.name) for field in fields(split) if field.name != "assignment"},
        "skipped_counts": count_skipped_records(records, split_column),
        "rejections": list(map(astuple, rejections)),
        "smiles_column": records.smiles_column,
        "fingerprint": fingerprint,
        "summary": summarize_dataset(records, schema, label_data, edge_counts),
        "label_error": label_error,
        "notes": [
            *describe_dataset(records, schema, label_data, config, edge_counts, incomplete_features, rejections),
            *describe_removed_inputs(removed_inputs),
        ],
    }
    (output_directory / METADATA_FILE).write_text(json.dumps(metadata))


def _read_chunks(read_records: ReadRecords, request: PreprocessingRequest) -> Iterator[Records]:
    """Returns the source's chunks. With `data.descriptors` unset, few molecules are read again, with descriptors."""
    config = request.config
    options = request.read_options
    if config.group_column:
        options = replace(options, features=[*options.features, config.group_column])
    chunks = read_records(options)
    if config.descriptors is not None or config.task == "masked":
        return chunks
    first_chunks = []
    record_count = 0
    for chunk in chunks:
        first_chunks.append(chunk)
        record_count += len(chunk.errors)
        if not chunk.smiles_column or record_count > _MAX_MOLECULES_FOR_DESCRIPTORS:
            return chain(first_chunks, chunks)
    return read_records(replace(options, descriptors=True))


def _validate_chunks(chunks: Iterable[Records], request: PreprocessingRequest) -> Iterator[Records]:
    """Yields `chunks`, and raises as early as possible if they do not match `request`."""
    config = request.config
    for index, chunk in enumerate(chunks):
        if request.reference_schema:
            request.reference_schema.check_input_type(chunk)
        yield chunk
        # A table's header determines its columns, so a misspelled name fails before a million molecules are featurized.
        if index == 0 and request.needs_labels and chunk.format == "SMILES" and len(chunk.valid_rows):
            for name in select_target_fields(chunk, config):
                require_field(chunk, name, get_field_levels(config.get_target_level(name)), "target")
            for name in config.features:
                require_field(chunk, name, get_field_levels(None), "feature")
            if config.group_column and not request.schema:
                require_field(chunk, config.group_column, get_field_levels(None), "group (data.group_column)")


def _check_dimension_count(scan: ScanResult, schema: Schema | None) -> None:
    if schema and schema.dimensions != scan.dimension_count:
        raise InputError(
            f"The run has {schema.dimensions} coordinates per node, but this data has {scan.dimension_count}."
        )


def _make_item_arrays(
    scan: ScanResult, features: NamedFeatures, label_data: LabelData, directed: bool
) -> dict[str, np.ndarray]:
    """Returns the arrays from which `load_dataset` builds an `ItemHashes`."""
    assert scan.graph_hashes is not None
    split, pairs = label_data.split, label_data.pairs
    label_masks = []
    for group in label_data.groups:
        has_label = is_labeled(group.labels)
        if split.field_level == "graph" and group.targets.level != "graph":
            label_counts = group.pairs.counts if group.pairs else scan.records.graphs.n_node
            has_label = np.diff(compute_offsets(has_label)[compute_offsets(label_counts)]) > 0
        label_masks.append(has_label)
    is_scored = np.any(label_masks, axis=0)
    if split.field_level == "graph":
        return {"item_hashes": scan.graph_hashes, "is_scored": is_scored}
    if label_data.task == "link":
        is_scored &= split.assignment > TRAIN
    graph = next(scan.iterate_hashable_graphs(features))
    hashes = hash_nodes_or_pairs(graph, scan.first_node_ids, pairs, directed)
    return {"item_hashes": hashes, "is_scored": is_scored, "single_graph_hash": scan.graph_hashes}


def get_group_suffix(group_index: int) -> str:
    """Returns the suffix of the names of the label arrays of the target group `group_index`."""
    return f"_{group_index}" if group_index else ""


def _write_arrays(scan: ScanResult, schema: Schema, label_data: LabelData, writer: ArrayWriter) -> list[str]:
    """Writes the encoded graphs, the labels and the split. Returns the names of the features with missing values."""
    index_dtype = downcast_integers(scan.records.graphs.n_node).dtype
    incomplete_features: dict[str, None] = {}  # An ordered set.
    for chunk in scan.spool:
        for name, rows in schema.encode_graphs(chunk, index_dtype).items():
            writer.append(name, rows)
        for name, values in chain(
            chunk.node_features.items(), chunk.edge_features.items(), chunk.pair_features.items()
        ):
            if values.dtype.kind == "f" and np.isnan(get_stored_values(values)).any():
                incomplete_features[name] = None
    writer.append("assignment", label_data.split.assignment)
    for index, group in enumerate(label_data.groups):
        suffix = get_group_suffix(index)
        writer.append(f"labels{suffix}", group.labels)
        if group.bounds is not None:
            writer.append(f"bounds{suffix}", group.bounds)
        if group.pairs:
            writer.append(f"n_pair{suffix}", group.pairs.counts)
            writer.append(f"pairs{suffix}", group.pairs.node_indices.astype(np.int32))
    writer.write_index()
    return list(incomplete_features)
