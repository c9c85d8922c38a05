"""Fits a schema on the training split."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np

from shardgraph.common.errors import InputError, format_names, quote_text
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.pair_index import PairIndex, count_pairs
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.features.alphabets import SEQUENCE_FORMAT, complete_letter_vocabulary
from shardgraph.graphs.features.columns import SEQUENCE_POSITION_KEY, NamedFeatures, make_feature_key
from shardgraph.graphs.features.transform import FeatureStatistics, strip_component_index
from shardgraph.graphs.labels.splits import TRAIN
from shardgraph.graphs.preprocessing.feature_masking import add_masked_targets
from shardgraph.graphs.preprocessing.label_extraction import LabelData
from shardgraph.graphs.preprocessing.request import PreprocessingRequest
from shardgraph.graphs.preprocessing.scan import ScanResult
from shardgraph.graphs.preprocessing.spool import Spool
from shardgraph.graphs.schema import Schema


def _iterate_training_masks(
    spool: Spool, label_data: LabelData, directed: bool
) -> Iterator[tuple[RawGraphs, np.ndarray, np.ndarray]]:
    """Yields each chunk of `spool`, with masks of the graphs and of the edges on which the transforms are fitted."""
    split = label_data.split
    graph_offset = 0
    for chunk in spool:
        graph_count = len(chunk.n_node)
        if split.field_level == "graph":
            graph_mask = split.assignment[graph_offset : graph_offset + graph_count] == TRAIN
        else:  # A single graph, whose nodes are visible in every split.
            graph_mask = np.ones(1, bool)
        graph_offset += graph_count
        edge_mask = graph_mask.repeat(chunk.n_edge)
        if label_data.pairs and label_data.task == "link" and split.field_level != "graph":
            held_out_keys = label_data.pairs.compute_keys(chunk.n_node, directed)[split.assignment > TRAIN]
            edge_mask = ~np.isin(
                PairIndex(chunk.n_edge, chunk.edge_index).compute_keys(chunk.n_node, directed), held_out_keys
            )
        yield chunk, graph_mask, edge_mask


def _resolve_type_overrides(keys: Sequence[str], config: DataConfig) -> dict[str, bool]:
    """Returns whether `config` makes a feature categorical or numerical, for each of `keys` that it names.

    A single column takes precedence over its array, and a column of `data.features` hides a built-in feature.
    """
    array_overrides: dict[str, bool] = {}
    column_overrides: dict[str, bool] = {}
    for option, names in (("categorical", config.categorical), ("numerical", config.numerical)):
        for name in names:
            if name in config.features:  # `read_features` has applied its type.
                continue
            spellings = (name, make_feature_key(name))
            column_keys = [key for key in keys if key in spellings]
            array_keys = [key for key in keys if strip_component_index(key) in spellings]
            if not column_keys and not array_keys:
                raise InputError(
                    f"data.{option} names {quote_text(name)}, which data.features does not, and which is not one of "
                    f"the data's features: {format_names(dict.fromkeys(keys)) or 'none'}."
                )
            column_overrides |= dict.fromkeys(column_keys, option == "categorical")
            array_overrides |= dict.fromkeys(array_keys, option == "categorical")
    return array_overrides | column_overrides


def _create_statistics(spool: Spool, request: PreprocessingRequest) -> list[FeatureStatistics]:
    """Returns empty statistics of the nodes, edges and pairs, with the feature types that `request` requires."""
    if base_schema := request.base_schema:
        transforms = base_schema.nodes, base_schema.edges, base_schema.pair_inputs
        return [FeatureStatistics(dict.fromkeys(transform.categories, True)) for transform in transforms]
    first_chunk = next(iter(spool))
    keys = [*first_chunk.node_features, *first_chunk.edge_features, *first_chunk.pair_features]
    overrides = _resolve_type_overrides(keys, request.config)
    return [FeatureStatistics(overrides) for _ in range(3)]


def fit_schema(
    scan: ScanResult, features: NamedFeatures, label_data: LabelData, directed: bool, request: PreprocessingRequest
) -> Schema:
    """Fits the feature transforms and the unit of length on the training split, or takes them from the base schema."""
    base_schema = request.base_schema
    node_statistics, edge_statistics, pair_statistics = _create_statistics(scan.spool, request)
    squared_distance_sum = 0.0
    node_count = 0
    for chunk, graph_mask, edge_mask in _iterate_training_masks(scan.spool, label_data, directed):
        node_mask = graph_mask.repeat(chunk.n_node)
        if chunk.pair_features:
            pair_statistics.add_rows(chunk.pair_features, graph_mask.repeat(count_pairs(chunk.n_node)))
        node_statistics.add_rows(
            {name: values for name, values in chunk.node_features.items() if name != SEQUENCE_POSITION_KEY}, node_mask
        )
        edge_statistics.add_rows(chunk.edge_features, edge_mask)
        if chunk.positions is not None:
            squared_distance_sum += float((chunk.positions[node_mask] ** 2).sum())
            node_count += int(node_mask.sum())
    atomistic = next(iter(scan.spool)).cells is not None
    if base_schema:
        node_transform = node_statistics.extend_transform(base_schema.nodes, "node")
        edge_transform = edge_statistics.extend_transform(base_schema.edges, "edge")
        pair_transform = pair_statistics.extend_transform(base_schema.pair_inputs, "pair")
        length = base_schema.length
    else:
        integers_are_types = bool(scan.records.smiles_column) or scan.records.format in ("TU", SEQUENCE_FORMAT)
        node_transform = node_statistics.make_transform(request.config.version, integers_are_types=integers_are_types)
        edge_transform = edge_statistics.make_transform(request.config.version, integers_are_types=integers_are_types)
        pair_transform = pair_statistics.make_transform(request.config.version)
        length = 1.0 if atomistic else (squared_distance_sum / max(node_count, 1)) ** 0.5 or 1.0
    first_group, *extra_groups = (group.make_target_group() for group in label_data.groups)
    schema = Schema(
        **asdict(first_group),
        extra_groups=tuple(extra_groups),
        all_target_fields=tuple(request.config.targets) if extra_groups else (),
        pair_inputs=pair_transform,
        directed=directed,
        nodes=complete_letter_vocabulary(node_transform),
        edges=edge_transform,
        feature_levels=features.levels,
        categorical=tuple(features.categorical),
        smiles_column=scan.records.smiles_column,
        sequence_column=scan.records.structural_fields[0] if scan.records.format == SEQUENCE_FORMAT else None,
        first_position=request.config.first_position,
        coordinates=scan.coordinates or (),
        dimensions=scan.dimension_count,
        length=length,
        atomistic=atomistic,
        order=features.order,
        pretrained=features.encoder_configs,
        data_version=request.config.version,
        list_features=tuple(features.list_fields),
    )
    return add_masked_targets(schema) if label_data.task == "masked" else schema
