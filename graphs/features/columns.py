"""Features from the fields that the user names, in addition to the built-in features of a format."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.categories import find_cells_with_units, has_too_many_categories, make_category_key
from shardgraph.graphs.containers.column import MISSING_MARKERS, Column
from shardgraph.graphs.containers.fields import (
    Field,
    are_counts_distinctive,
    drop_reverse_edges,
    parse_list_field,
    require_field,
)
from shardgraph.graphs.containers.pair_index import count_pairs
from shardgraph.graphs.containers.raw_graphs import Features, RawGraphs
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.containers.segments import make_segment_lookup
from shardgraph.graphs.containers.table import make_component_names
from shardgraph.graphs.containers.version import DATA_VERSION
from shardgraph.graphs.encoder_config import EmbedFunction, EncoderConfig
from shardgraph.graphs.features.alphabets import SEQUENCE_FORMAT
from shardgraph.graphs.features.sequence_positions import read_sequence_positions
from shardgraph.graphs.sources.paths import resolve_file_path

SEQUENCE_POSITION_KEY = "node sequence position"
"""The key of the sequence positions, which are stored among the node features but get no feature transform."""
_FEATURE_LEVELS = ("graph", "edge", "node")
# A text feature of a small dataset is rejected if it has this many distinct values, and they are this fraction of all.
_MIN_UNIQUE_TEXT_COUNT = 8
_MIN_UNIQUE_TEXT_FRACTION = 0.8

type _ErrorHandler = Callable[[int, str], None]
"""Takes the index of an invalid row and an error message."""


class FeatureSpec(NamedTuple):
    """The fields to read as features."""

    levels: Mapping[str, str | None]
    """The field level by field name. For None, both the level and whether the field is categorical are inferred."""
    categorical: Collection[str]
    """The fields to read as categories even if they hold numbers."""
    encoder_configs: Mapping[str, EncoderConfig]
    """The encoder of each text or audio field."""
    order: str | bool
    """The value of `data.order`."""
    numerical: Collection[str] = ()
    """The fields to read as numbers even if they hold mostly text."""
    list_fields: Collection[str] = ()
    """The fields that held lists in training."""
    version: int = DATA_VERSION
    """The value of `data.version`."""
    pair_fields: Collection[str] | None = None
    """The value of `data.pair_features`."""

    def list_field_levels(self, name: str, n_node: np.ndarray) -> tuple[str, ...]:
        """Returns the field levels that the field `name` may have, in graphs with `n_node` nodes."""
        if level := self.levels[name]:
            return (level,)
        if name in (self.pair_fields or ()):
            return ("pair",)
        # If several graphs all have N nodes, a matrix could also be a vector of N features for each node.
        infers_pairs = self.pair_fields is None and are_counts_distinctive(n_node)
        return ("pair", *_FEATURE_LEVELS) if infers_pairs else _FEATURE_LEVELS


class FeatureColumn(NamedTuple):
    """One feature, with a value for each graph, node, edge or pair."""

    key: str
    field_level: str
    values: np.ndarray


@dataclass
class NamedFeatures:
    """The values of the fields of a `FeatureSpec`, and what was inferred about them."""

    columns: list[FeatureColumn] = field(default_factory=list)
    levels: dict[str, str] = field(default_factory=dict)
    """The field level by field name."""
    categorical: list[str] = field(default_factory=list)
    list_fields: list[str] = field(default_factory=list)
    encoder_configs: dict[str, EncoderConfig] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """By feature key, the digest that replaces an encoder's output in the data fingerprint."""
    order: str | bool = False
    errors: dict[int, str] = field(default_factory=dict)
    """An error message by graph index, if errors were collected instead of raised."""

    def add_to_graphs(self, graphs: RawGraphs, start_indices: Mapping[str, int] | None = None) -> RawGraphs:
        """Returns `graphs` with these features added. A graph-level value is broadcast to the graph's nodes.

        Args:
            graphs: A contiguous chunk of the graphs for which the features were read.
            start_indices: The index of the chunk's first "graph", "node", "edge" and "pair". The default is 0.
        """
        start_indices = start_indices or {}
        row_counts = count_rows(graphs)
        pair_features: Features = {}
        node_features: Features = dict(graphs.node_features)
        edge_features: Features = dict(graphs.edge_features)
        for key, field_level, values in self.columns:
            chunk_values = values[start_indices.get(field_level, 0) :][: row_counts[field_level].sum()]
            if field_level == "edge":
                edge_features[key] = chunk_values
            elif field_level == "pair":
                pair_features[key] = chunk_values
            elif field_level == "node":
                node_features[key] = chunk_values
            else:
                node_features[key] = chunk_values.repeat(graphs.n_node)
        return replace(graphs, node_features=node_features, edge_features=edge_features, pair_features=pair_features)


def count_rows(graphs: RawGraphs) -> dict[str, np.ndarray]:
    """Returns, by field level, the number of values that a feature has in each of `graphs`."""
    n_node = graphs.n_node
    return {"graph": np.ones_like(n_node), "node": n_node, "edge": graphs.n_edge, "pair": count_pairs(n_node)}


def make_feature_key(column_name: str) -> str:
    """Adds a prefix, which distinguishes a column called "charge" from the built-in atom feature."""
    return f"column {column_name}"


def read_features(
    records: Records, spec: FeatureSpec, embed: EmbedFunction | None, *, collect_errors: bool = False
) -> NamedFeatures:
    """Reads the fields that the user named as features.

    Args:
        records: The records that hold the fields.
        spec: The fields to read.
        embed: Runs a pretrained encoder. It is required if `spec` has text or audio fields.
        collect_errors: Whether to record an invalid value as an error of its graph, instead of raising `InputError`.
    """
    graphs = records.graphs
    features = NamedFeatures(order=spec.order or records.format == SEQUENCE_FORMAT)
    if features.order:
        positions, errors = read_sequence_positions(records, features.order)
        if errors and not collect_errors:
            raise InputError(f"{errors[min(errors)]}. data.order requires a sequence position for every node.")
        features.errors = errors
        features.columns.append(FeatureColumn(SEQUENCE_POSITION_KEY, "node", positions))

    records, features.list_fields = _parse_list_fields(records, spec)
    # All fields are looked up first, so that a missing one is reported before a slow encoder runs.
    row_counts = count_rows(graphs)
    fields = {
        name: require_field(records, name, spec.list_field_levels(name, graphs.n_node), "feature")
        for name, level in spec.levels.items()
        if not level or row_counts[level].any()
    }
    for name, (field_level, table, column_index) in fields.items():
        columns = table.expand_column(column_index, name)
        is_inferred = spec.levels[name] is None
        on_error = _make_error_collector(features.errors, row_counts[field_level]) if collect_errors else None
        if encoder_config := spec.encoder_configs.get(name):
            embeddings, resolved_config, digest = _embed_field(
                columns, encoder_config, records.base_directory, embed, on_error
            )
            values_by_name = dict(
                zip(make_component_names(name, embeddings.shape[1]), embeddings.T.copy(), strict=True)
            )
            features.encoder_configs[name] = resolved_config
            features.digests |= dict.fromkeys(map(make_feature_key, values_by_name), digest)
        elif name in spec.categorical or (is_inferred and name not in spec.numerical and _has_text(columns)):
            if name not in spec.categorical and spec.version >= 2:
                _check_text_is_categorical(records, fields[name], name)
            values_by_name = {column.name: _read_categories(column, spec.version) for column in columns}
            features.categorical.append(name)
        else:
            values_by_name = {column.name: _read_numbers(column, on_error) for column in columns}

        for column_name, values in values_by_name.items():
            if is_inferred and values.dtype.kind == "f" and np.isnan(values).all():
                raise InputError(f"The feature {quote_text(name if encoder_config else column_name)} has no values.")
            features.columns.append(FeatureColumn(make_feature_key(column_name), field_level, values))
        features.levels[name] = field_level
    return features


def _parse_list_fields(records: Records, spec: FeatureSpec) -> tuple[Records, list[str]]:
    """Returns `records` with the text lists of the fields of `spec` parsed, and the names of the fields with lists."""
    list_fields = []
    for name, level in spec.levels.items():
        if spec.version < 2 or name in spec.encoder_configs or (level and name not in spec.list_fields):
            continue
        records = parse_list_field(records, name, is_list=bool(level), requires_brackets=name in spec.categorical)
        for table in (records.table, records.nodes, records.edges):
            if table and (column_index := table.find_column(name)) is not None:
                if any(isinstance(cell, list) for cell in table.cells[column_index]):
                    list_fields.append(name)
                break
    return records, list_fields


def _has_text(columns: list[Column]) -> bool:
    return not all(column.is_numeric for column in columns)


def _check_text_is_categorical(records: Records, text_field: Field, name: str) -> None:
    """Rejects the feature `name` if `text_field` holds quantities with units, or values that rarely repeat."""
    override = f"request categories with --data.categorical=[{name}]"
    for column in drop_reverse_edges(records, text_field).expand_column(text_field.column_index, name):
        if cells_with_units := find_cells_with_units(column):
            raise column.make_cell_error(cells_with_units, f"is not a number. Remove the units, or {override}.")
        value_count = sum(map(bool, column.categories))
        category_count = len(set(map(make_category_key, set(column.categories))) - {""})
        # An edge may be listed in both directions, so that every value occurs twice.
        row_count = value_count - 1 if text_field.field_level == "edge" else value_count
        is_unique = category_count >= max(_MIN_UNIQUE_TEXT_COUNT, _MIN_UNIQUE_TEXT_FRACTION * value_count)
        if is_unique or has_too_many_categories(category_count, row_count):
            raise InputError(
                f"The feature {quote_text(column.name)} is text with {category_count:,} distinct values in "
                f"{value_count:,} rows, which is too many to infer categories. Remove it from data.features, "
                f"embed it with --data.text=[{name}], or {override}."
            )


def _make_error_collector(errors: dict[int, str], row_counts: np.ndarray) -> _ErrorHandler:
    """Returns a handler that stores messages in `errors` by graph index. `row_counts` has one count per graph."""
    get_graph_index = make_segment_lookup(row_counts)

    def collect_error(row: int, message: str) -> None:
        errors[get_graph_index(row)] = message

    return collect_error


def _read_numbers(column: Column, on_error: _ErrorHandler | None) -> np.ndarray:
    if on_error:
        column, errors = column.clear_invalid_numbers()
        for row, message in errors.items():
            on_error(row, message)
    return column.numbers


def _read_categories(column: Column, version: int) -> np.ndarray:
    make_key = _make_legacy_category_key if version < 2 else make_category_key
    keys = {category: make_key(category) for category in set(column.categories)}
    return np.array([keys[category] for category in column.categories], str)


def _make_legacy_category_key(category: str) -> str:
    """The `make_category_key` of `data.version` 1, which case-folds any text of three or more letters."""
    stripped = category.removesuffix(".")
    is_word = len(stripped) > 2 and stripped.replace(" ", "").isalpha()
    return stripped.casefold() if is_word else category


def _embed_field(
    columns: list[Column],
    encoder_config: EncoderConfig,
    base_directory: str,
    embed: EmbedFunction | None,
    on_error: _ErrorHandler | None,
) -> tuple[np.ndarray, EncoderConfig, str]:
    """Returns the embeddings of a text or audio field, the resolved encoder config, and a digest of the inputs."""
    column = columns[0]
    if embed is None:
        raise InputError(f"{quote_text(column.name)} needs an encoder: pass embed=shardgraph.encoders.Embedder().")
    if len(columns) > 1:
        raise column.make_row_error(
            0, f"is one of a list of {len(columns)} values, but data.{encoder_config.kind} requires a single value."
        )

    def handle_encoder_error(row: int, message: str) -> None:
        error = column.make_row_error(row, f"{message}.")
        if not on_error:
            raise error
        on_error(row, str(error))

    resolve_cell = partial(resolve_file_path, base_directory) if encoder_config.kind == "audio" else str
    inputs = [None if cell in MISSING_MARKERS else resolve_cell(cell) for cell in column.cells]
    return embed(encoder_config, inputs, handle_encoder_error)
