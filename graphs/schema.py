"""The description of its data that a run stores, so that it can encode new data in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardgraph.common.errors import InputError
from shardgraph.graphs.config import DataConfig
from shardgraph.graphs.containers.pair_index import count_pairs
from shardgraph.graphs.containers.raw_graphs import RawGraphs
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.encoder_config import EncoderConfig
from shardgraph.graphs.features.alphabets import find_alphabet
from shardgraph.graphs.features.columns import SEQUENCE_POSITION_KEY, FeatureSpec
from shardgraph.graphs.features.transform import FeatureTransform
from shardgraph.graphs.molecules.arrays import DESCRIPTORS
from shardgraph.graphs.subgraph_spec import SubgraphSpec

SCHEMA_VERSION = 1
"""Increment it when the meaning of a stored schema, or of the molecule features that it indexes, changes."""
_TRANSFORM_KEYS = ("nodes", "edges", "pair_inputs")
_MAX_COORDINATE = 1e15  # Its square is finite in float32.


@dataclass(frozen=True)
class TargetGroup:
    """Targets that have the same task and field level. `Schema` documents the fields, which are keys of `run.json`."""

    task: str
    level: str
    targets: tuple[str, ...]
    classes: tuple[tuple[str, ...], ...]
    target_fields: tuple[str, ...]
    pairs: str | None = None
    symmetric: bool = False


@dataclass(frozen=True)
class Schema:
    """The task, the targets and the fitted feature transforms of a dataset. The field names are keys of `run.json`.

    If the targets differ in task or level, the fields that describe targets are those of the first target group, and
    `groups` has a schema for each group.
    """

    task: str
    """One of "regression", "binary", "multiclass", "link" and "pairs", in which each node's label is its partners."""
    level: str
    """What has a label: each "graph", "node" or "pair"."""
    targets: tuple[str, ...]
    """One name per column of labels. A field `y` with two values gives `y_0` and `y_1`."""
    classes: tuple[tuple[str, ...], ...]
    """Each target's class names, in index order. Regression has none, and a binary target's positive class is last."""
    directed: bool
    """Whether edges are directed."""
    nodes: FeatureTransform
    """The transform of the node features."""
    edges: FeatureTransform
    """The transform of the edge features."""
    target_fields: tuple[str, ...]
    """The fields of the data that contain the targets."""
    feature_levels: dict[str, str]
    """The level of each field in `data.features`: "graph", "node", "edge" or "pair"."""
    categorical: tuple[str, ...]
    """The fields in `feature_levels` that are read as strings."""
    smiles_column: str | None
    """The column of SMILES. It is None unless the graphs are molecules."""
    pairs: str | None = None
    """At the pair level, what has a label: each "edge", each "listed pair" or every "pair"."""
    symmetric: bool = False
    """Whether a pair and its reverse have the same label."""
    coordinates: tuple[str, ...] = ()
    """The fields that contain the coordinates of the nodes."""
    dimensions: int = 0
    """The number of coordinates per node."""
    length: float = 1.0
    """The unit of distance: the root mean square distance of the training nodes from the centroids of their graphs."""
    order: bool | str = False
    """The field that contains the sequence positions of the nodes, or True if they are listed in sequence order."""
    pretrained: dict[str, EncoderConfig] = field(default_factory=dict)
    """The encoder config of each text or audio feature."""
    data_version: int = 1
    """The value of `data.version`. Formats 1 to 3 do not store it."""
    list_features: tuple[str, ...] = ()
    """The fields in `feature_levels` whose cells are lists, which new data may write as text."""
    extra_groups: tuple[TargetGroup, ...] = ()
    """The target groups after the first."""
    subgraphs: SubgraphSpec | None = None
    """How the graphs are cut into subgraphs, or None if they are whole."""
    all_target_fields: tuple[str, ...] = ()
    """With several target groups, the fields of all of them, in the order of `data.targets`."""
    is_masked: bool = False
    """Whether the targets are masked features, as with `data.task=masked`."""
    pair_inputs: FeatureTransform = field(default_factory=lambda: FeatureTransform({}, {}))
    """The transform of the N × N pair features."""
    sequence_column: str | None = None
    """The column of letters. It is None unless the graphs are sequences."""
    first_position: int = 1
    """The value of `data.first_position`."""
    atomistic: bool = False
    """Whether the graphs are atomic structures with coordinates. They have cells, and `length` is 1 Å."""

    def replace_groups(self, groups: Sequence[TargetGroup]) -> "Schema":
        """Returns a copy with other targets.

        Args:
            groups: One or more target groups.
        """
        return replace(self, **asdict(groups[0]), extra_groups=tuple(groups[1:]))

    @cached_property
    def groups(self) -> tuple["Schema", ...]:
        """For each target group, the schema that has only its targets."""
        if not self.extra_groups:
            return (self,)
        first_group = replace(self, extra_groups=(), all_target_fields=())
        return (first_group, *(replace(first_group, **asdict(group)) for group in self.extra_groups))

    @property
    def feature_spec(self) -> FeatureSpec:
        """The fields to read as features."""
        return FeatureSpec(
            self.feature_levels,
            self.categorical,
            self.pretrained,
            self.order,
            list_fields=self.list_features,
            version=self.data_version,
        )

    @property
    def pair_fields(self) -> list[str]:
        """The fields of `data.features` that are N × N matrices."""
        return [name for name, level in self.feature_levels.items() if level == "pair"]

    @property
    def node_vocabulary_size(self) -> int:
        return self.nodes.vocabulary_size

    @property
    def edge_vocabulary_size(self) -> int:
        return self.edges.vocabulary_size

    @property
    def node_numerical_feature_count(self) -> int:
        return len(self.nodes.numbers)

    @property
    def edge_numerical_feature_count(self) -> int:
        return len(self.edges.numbers)

    @property
    def alphabet(self) -> str | None:
        """The value of `data.alphabet`, if the graphs are sequences."""
        alphabet = find_alphabet(self.nodes.categories)
        return alphabet.name if alphabet else None

    @property
    def has_descriptors(self) -> bool:
        return DESCRIPTORS[0] in self.nodes.numbers

    def to_dict(self) -> dict[str, Any]:
        """Returns the schema as JSON types. Columns are stored as lists, so that sorting keys cannot reorder them."""
        stored = {key: _convert_tuples_to_lists(value) for key, value in asdict(self).items()}
        for key in _TRANSFORM_KEYS:
            stored[key] = {feature_type: _list_items(columns) for feature_type, columns in stored[key].items()}
        stored["extra_groups"] = [dict(_list_items(group)) for group in stored["extra_groups"]]
        return stored | {"feature_levels": _list_items(self.feature_levels), "version": SCHEMA_VERSION}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """Restores a schema.

        Args:
            stored: A result of `to_dict`.

        Raises:
            InputError: `stored` has another schema version.
        """
        values = dict(stored)
        version = values.pop("version", None)
        if version != SCHEMA_VERSION:
            raise InputError(
                f"The run's schema has version {version}, but this version of Shardgraph requires {SCHEMA_VERSION}. "
                "The two encode data differently."
            )
        for key in values.keys() & _TRANSFORM_KEYS:
            values[key] = FeatureTransform(
                **{feature_type: dict(columns) for feature_type, columns in values[key].items()}
            )
        for key in ("targets", "target_fields", "all_target_fields", "categorical", "coordinates", "list_features"):
            values[key] = tuple(values.get(key, ()))
        values["classes"] = tuple(map(tuple, values["classes"]))
        values["extra_groups"] = tuple(
            TargetGroup(**_convert_lists_to_tuples(group)) for group in values.get("extra_groups", ())
        )
        values["feature_levels"] = dict(values["feature_levels"])
        values["pretrained"] = {
            name: EncoderConfig(**options) for name, options in values.get("pretrained", {}).items()
        }
        values["subgraphs"] = values.get("subgraphs") and SubgraphSpec(**values["subgraphs"])
        return cls(**values)

    def replace_encoder_models(self, config: DataConfig) -> "Schema":
        """Returns a copy that loads its encoders from the locations in `config`. Their versions must still match."""
        encoder_configs = {
            name: replace(encoder_config, model=config.encoder_configs[name].model)
            for name, encoder_config in self.pretrained.items()
        }
        return replace(self, pretrained=encoder_configs)

    def apply_to_config(self, config: DataConfig) -> DataConfig:
        """Returns a copy of `config` in which every key that this schema determines has the schema's value."""
        encoder_models: dict[str, Any] = {
            f"{encoder_config.kind}_model": encoder_config.model for encoder_config in self.pretrained.values()
        }
        return replace(
            config,
            **self._get_target_options(),
            features=list(self.feature_levels),
            categorical=[*self.categorical, *(name for name in config.categorical if name not in self.feature_levels)],
            numerical=[name for name in config.numerical if name not in self.categorical],
            coordinates=list(self.coordinates),
            descriptors=self.has_descriptors,
            pair_features=self.pair_fields if self.feature_levels else None,
            directed=self.directed,
            order=self.order,
            sequence_column=self.sequence_column,
            alphabet=self.alphabet,
            first_position=self.first_position,
            version=self.data_version,
            subgraph_nodes=self.subgraphs.node_count if self.subgraphs else 0,
            text=[name for name, encoder_config in self.pretrained.items() if encoder_config.kind == "text"],
            audio=[name for name, encoder_config in self.pretrained.items() if encoder_config.kind == "audio"],
            **encoder_models,
        )

    def _get_target_options(self) -> dict[str, Any]:
        """Returns the fields of `DataConfig` that select these targets."""
        if self.is_masked:
            return {"targets": [], "task": "masked", "level": None}
        if not self.extra_groups:
            return {"targets": list(self.target_fields), "task": self.task, "level": self.level}
        group_by_field = {name: group for group in self.groups for name in group.target_fields}
        return {
            "targets": list(self.all_target_fields),
            "task": None,
            "level": None,
            "target_tasks": {name: group.task for name, group in group_by_field.items()},
            "target_levels": {name: group.level for name, group in group_by_field.items()},
        }

    def make_read_options(self, smiles_column: str | None = None) -> ReadOptions:
        """Returns the options with which new data is read.

        Args:
            smiles_column: A column that the data must have, if it differs from the schema's. The schema's column is
                only preferred, because a new file may give its SMILES another name.
        """
        required_smiles_column = None if smiles_column == self.smiles_column else smiles_column
        return ReadOptions(
            self.all_target_fields or self.target_fields,
            self.apply_to_config(DataConfig()).input_fields,
            required_smiles_column,
            self.smiles_column,
            self.coordinates,
            descriptors=self.has_descriptors,
            version=self.data_version,
            sequence_column=self.sequence_column,
            alphabet=self.alphabet,
            first_position=self.first_position,
        )

    def check_input_type(self, records: Records) -> None:
        """Raises `InputError` if `records` are molecules or atoms and the training data was not, or the reverse."""
        if self.smiles_column and not records.smiles_column:
            raise InputError(f"The run was trained on molecules, so it cannot read {records.format}.")
        is_atomistic = records.graphs.cells is not None
        if self.coordinates and records.errors and is_atomistic != self.atomistic:
            verb = "was" if self.atomistic else "was not"
            raise InputError(f"The run {verb} trained on atomic structures, so it cannot read {records.format}.")
        if records.smiles_column and not self.smiles_column:
            raise InputError("The run was not trained on SMILES or an SDF, so it needs graphs like its training data.")

    def encode_graphs(self, graphs: RawGraphs, index_dtype: np.dtype) -> dict[str, np.ndarray]:
        """Applies the feature transforms, and returns the arrays of a `PackedGraphs`.

        Args:
            graphs: Graphs with coalesced edges and all their feature columns.
            index_dtype: The dtype of `senders` and `receivers`.
        """
        node_count = int(graphs.n_node.sum())
        senders, receivers = graphs.edge_index.astype(index_dtype)
        positions = np.zeros((node_count, 0)) if graphs.positions is None else graphs.positions / self.length
        sequence_positions = (
            graphs.node_features[SEQUENCE_POSITION_KEY][:, None] if self.order else np.zeros((node_count, 0))
        )
        pair_count = int(count_pairs(graphs.n_node).sum())
        pair_arrays = (
            self.pair_inputs.transform_features(graphs.pair_features, pair_count, "pair") if self.pair_fields else {}
        )
        return {
            "n_node": graphs.n_node.astype(np.int32),
            "n_edge": graphs.n_edge.astype(np.int32),
            "senders": senders,
            "receivers": receivers,
            "node_positions": positions.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32),
            "node_order": sequence_positions.astype(np.float32),
            **self.nodes.transform_features(graphs.node_features, node_count, "node"),
            **self.edges.transform_features(graphs.edge_features, len(senders), "edge"),
            **pair_arrays,
            **({} if graphs.cells is None else {"cells": graphs.cells.astype(np.float32)}),
        }


def _list_items(mapping: Mapping[str, Any]) -> list[list[Any]]:
    return [[key, _convert_tuples_to_lists(value)] for key, value in mapping.items()]


def _convert_lists_to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _convert_tuples_to_lists(value: Any) -> Any:
    return [_convert_tuples_to_lists(item) for item in value] if isinstance(value, tuple) else value
