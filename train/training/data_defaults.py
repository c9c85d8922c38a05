"""Defaults that depend on the data: for subgraphs, for sequences, and for few labels with many features."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from shardgraph.common.arithmetic import ceil_div, round_up_to_power_of_two
from shardgraph.common.config_traits import Trait
from shardgraph.common.errors import InputError
from shardgraph.graphs import Dataset, Schema
from shardgraph.graphs.containers.graph_set import is_labeled
from shardgraph.graphs.features.alphabets import NUCLEOTIDES
from shardgraph.graphs.labels.partners import PAIRS_TASK
from shardgraph.graphs.subgraphs import CORE_DIVISOR
from shardgraph.models.config import LISTED_ORDER_KEYS, ModelConfig
from shardgraph.models.encodings.radial import DEFAULT_CUTOFF
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_loader import flatten_config

_MAX_INPUT_DROPOUT = 0.9
_MIN_INPUT_DROPOUT = 0.1
_MIN_WIDE_FEATURE_COUNT = 128
_INPUT_DECAY_PER_STEP = 0.01
"""With fewer labels than features, the fraction by which the input weights shrink at the peak learning rate."""
_MIN_WIDTH = 16
_MAX_VALIDATION_COUNT = 20
_MIN_VALIDATION_COUNT = 3
_MIN_STEP_COUNT = 200
_MIN_EPOCH_COUNT = 2


@dataclass(frozen=True)
class _Recipe:
    """The defaults of one kind of subgraph task."""

    values: dict[str, Any]
    muon_values: dict[str, Any]
    epoch_count: int
    """The length of a run on a small graph."""
    max_subgraph_count: int
    """The number of subgraphs that a run trains on, unless that is less than `_MIN_EPOCH_COUNT` epochs."""


_NO_ENCODINGS = {"model.random_walk_steps": 0, "model.shortest_path_hops": 0}
_ATOMISTIC_VALUES = _NO_ENCODINGS | {"model.distance_basis": 32, "model.cutoff": DEFAULT_CUTOFF}
_POTENTIAL_VALUES = {"model.architecture": "potential", "model.distance_basis": 8, "model.cutoff": 5.0}
_NODE_VALUES = {"model.dropout": 0.3, "model.attend_to": "neighbors"}
_PROPAGATED_RECIPE = _Recipe(
    {
        **_NODE_VALUES,
        "model.layers": 2,
        "model.pair_width": 4,
        "model.input_dropout": 0.3,
        "train.batch_size": 32,
        "optim.average": 0.99,
    },
    muon_values={"optim.weight_decay": 0.1},
    epoch_count=10,
    max_subgraph_count=80_000,
)
# Without propagated features, information travels through the layers. Many narrow ones memorize few labels.
_DEEP_RECIPE = _Recipe(
    {
        **_NODE_VALUES,
        "model.layers": 12,
        "model.pair_width": 4,
        "model.heads": 2,
        "model.pair_feed_forward": False,
        "train.batch_size": 8,
    },
    muon_values={"optim.lr": 0.02, "optim.weight_decay": 0.3},
    epoch_count=100,
    max_subgraph_count=40_000,
)
_PAIR_RECIPE = _Recipe(
    {"model.layers": 2, "model.pair_width": 8, "model.dropout": 0.1, "train.batch_size": 128},
    muon_values={"optim.weight_decay": 0.1},
    epoch_count=20,
    max_subgraph_count=200_000,
)


def select_data_defaults(config: Config, dataset: Dataset, named_keys: Collection[str]) -> dict[str, Any]:
    """Returns the values that suit `dataset`, by dotted key, for the keys that `config` and `named_keys` leave open."""
    defaults = flatten_config(Config())
    fixed_keys = {*named_keys, *(key for key, value in flatten_config(config).items() if value != defaults[key])}
    if not config.train.steps and not config.train.epochs:
        fixed_keys.discard("train.steps")
    if config.finetune.run:
        fixed_keys |= {*get_keys_with_trait(Trait.FIXED_IN_FINETUNING), "optim.lr"}
    if fixed_keys & {"model.heads", "model.kv_heads"}:  # The other values might not be divisible by them.
        fixed_keys |= {"model.heads", "model.node_width"}
    values: dict[str, Any] = {}

    def add_values(new_values: dict[str, Any]) -> Config:
        values.update({key: value for key, value in new_values.items() if key not in fixed_keys})
        return apply_data_defaults(config, values)

    if dataset.schema.atomistic:
        has_potential = config.train.forces and not config.model.block and "model.architecture" not in fixed_keys
        add_values(_ATOMISTIC_VALUES | (_POTENTIAL_VALUES if has_potential or config.model.is_potential else {}))
    if dataset.schema.subgraphs:
        recipe = _select_recipe(dataset.schema)
        uses_muon = config.optim.name == "muon" and not config.optim.factory
        updated_config = add_values(_NO_ENCODINGS | recipe.values | (recipe.muon_values if uses_muon else {}))
        add_values(_select_schedule(updated_config, dataset, recipe))
    if dataset.schema.sequence_column:
        add_values(_select_sequence_values(dataset.schema))
    _check_sequence_options(config.model, dataset.schema)
    add_values(_select_regularization(apply_data_defaults(config, values), dataset))
    return values


def apply_data_defaults(config: Config, values: dict[str, Any]) -> Config:
    """Returns `config` with `values`, by dotted key."""
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return replace(config, **{name: replace(getattr(config, name), **options) for name, options in sections.items()})


def _select_sequence_values(schema: Schema) -> dict[str, Any]:
    """Returns the layers for sequences. Along a chain, walks and paths repeat the relative positions."""
    if schema.order is not True:
        return {}
    values = _NO_ENCODINGS | {"model.convolutions": 1}
    if all(group.task != PAIRS_TASK for group in schema.groups):
        return values
    stem_values = {"model.stems": 8} if schema.alphabet == NUCLEOTIDES.name else {}
    return values | {"model.pair_convolution": True, "model.product_rank": 8} | stem_values


def _check_sequence_options(model: ModelConfig, schema: Schema) -> None:
    if model.stems and schema.alphabet != NUCLEOTIDES.name:
        raise InputError(f"model.stems is {model.stems}, but the data is not RNA or DNA. Use --model.stems=0.")
    for key in LISTED_ORDER_KEYS:
        if getattr(model, key) and isinstance(schema.order, str):
            raise InputError(
                f"model.{key} needs the nodes to be listed in their order, but data.order is the field "
                f"{schema.order!r}. Sort the nodes, and use --data.order=true."
            )


def _select_recipe(schema: Schema) -> _Recipe:
    assert schema.subgraphs
    if schema.subgraphs.is_around_pairs:
        return _PAIR_RECIPE
    if schema.subgraphs.propagates_features:
        return _PROPAGATED_RECIPE
    input_count = schema.node_vocabulary_size + schema.node_numerical_feature_count
    output_count = sum(max(1, len(classes)) for group in schema.groups for classes in group.classes)
    width = min(ModelConfig.node_width, round_up_to_power_of_two(2 * max(input_count, output_count, _MIN_WIDTH // 2)))
    return replace(_DEEP_RECIPE, values=_DEEP_RECIPE.values | {"model.node_width": width})


def _select_regularization(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Returns input dropout that grows with the features per label, and input weight decay if those exceed 1."""
    schema = dataset.schema
    feature_count = schema.subgraphs.feature_count if schema.subgraphs else schema.node_numerical_feature_count
    if not schema.subgraphs and (schema.level != "node" or schema.is_masked or feature_count < _MIN_WIDE_FEATURE_COUNT):
        return {}
    label_count = _count_labels(dataset, "train")
    rate = min(_MAX_INPUT_DROPOUT, round((feature_count / (feature_count + label_count)) ** 0.5, 2))
    values = {"model.input_dropout": rate} if rate >= max(_MIN_INPUT_DROPOUT, config.model.input_dropout) else {}
    # It would erase pretrained weights, and the learning rate of a user's optimizer is unknown.
    allows_decay = not config.finetune.run and not config.optim.factory and config.optim.peak_lr > 0
    if label_count < feature_count and allows_decay:
        values["optim.input_weight_decay"] = round(_INPUT_DECAY_PER_STEP / config.optim.peak_lr, 2)
    return values


def _select_schedule(config: Config, dataset: Dataset, recipe: _Recipe) -> dict[str, Any]:
    """Returns the length of a run on subgraphs, with early stopping, and validations that take a small part of it."""
    train = config.train
    subgraph_count = _estimate_subgraph_count(dataset, "train")
    steps_per_epoch = ceil_div(subgraph_count, train.batch_size)
    has_length = bool(train.steps or train.epochs)
    epoch_count = max(_MIN_EPOCH_COUNT, min(recipe.epoch_count, recipe.max_subgraph_count / subgraph_count))
    step_count = max(_MIN_STEP_COUNT, round(epoch_count * steps_per_epoch))
    values: dict[str, Any] = {} if has_length else {"train.steps": step_count}
    if "val" not in dataset.splits:
        return values
    if has_length:
        step_count = train.get_total_steps(steps_per_epoch)
    # A forward pass takes about a third of a training pass, so validation adds about a sixth to the time.
    validation_count = step_count * train.batch_size // (2 * _estimate_subgraph_count(dataset, "val"))
    validation_count = min(_MAX_VALIDATION_COUNT, max(1 if has_length else _MIN_VALIDATION_COUNT, validation_count))
    values["train.validate_every"] = ceil_div(step_count, validation_count)
    if not has_length and not train.validate_every:
        values["train.patience"] = max(_MIN_VALIDATION_COUNT, validation_count // 2)
    return values


def _count_labels(dataset: Dataset, split: str) -> int:
    if dataset.link_sampler and split == "train":
        return int(dataset.link_sampler.graphs.n_edge.sum())
    return max(int(is_labeled(group.labels).sum()) for group in dataset.splits[split].groups)


def _estimate_subgraph_count(dataset: Dataset, split: str) -> int:
    """Returns about how many subgraphs have labels of `split`, without cutting the graphs."""
    spec = dataset.schema.subgraphs
    assert spec
    if dataset.link_sampler and split == "train":
        return int(dataset.link_sampler.max_pair_counts.sum())
    label_count = _count_labels(dataset, split)
    if spec.is_around_pairs:
        return label_count
    return min(label_count, ceil_div(CORE_DIVISOR * int(dataset.splits[split].n_node.sum()), spec.node_count))
