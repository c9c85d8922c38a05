"""Pair features that follow from a graph's structure, coordinates and order.

An encoding returns `channel_count` channels of this device's rows. It computes in the dtype that it is given, which is
never narrower than float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.errors import InputError
from shardgraph.kernels.numerics import get_accumulator_dtype
from shardgraph.models.config import ModelConfig
from shardgraph.models.custom_modules import check_output, format_label, translate_errors
from shardgraph.models.encodings.distance import encode_distance
from shardgraph.models.encodings.random_walk import encode_random_walk
from shardgraph.models.encodings.relative_position import encode_relative_position
from shardgraph.models.encodings.shortest_path import encode_shortest_path
from shardgraph.models.encodings.stems import encode_stems
from shardgraph.models.structure import GraphStructure

# By the field of ModelConfig that gives the channel count.
ENCODINGS: dict[str, Callable[[GraphStructure, int, DTypeLike], Array]] = {
    "random_walk_steps": encode_random_walk,
    "shortest_path_hops": encode_shortest_path,
    "distance_basis": encode_distance,
    "relative_positions": encode_relative_position,
    "stems": encode_stems,
}


@runtime_checkable
class Encoding(Protocol):
    """The interface of an entry of `model.encodings`. An encoding has no parameters, and need not inherit from this."""

    channel_count: int
    """The number of channels that it returns."""

    def __call__(self, structure: GraphStructure, dtype: DTypeLike) -> Float[Array, "channels graphs rows nodes"]:
        """Returns this device's rows of the channels. A graph's values must not depend on its padding.

        Args:
            structure: This device's shard of the batch.
            dtype: The dtype to compute in.
        """
        ...


@dataclass
class _BuiltInEncoding:
    encode: Callable[[GraphStructure, int, DTypeLike], Array]
    channel_count: int

    def __call__(self, structure: GraphStructure, dtype: DTypeLike) -> Array:
        return self.encode(structure, self.channel_count, dtype)


@dataclass
class _CustomEncoding:
    """Reports the errors of the user's encoding, and zeroes its padding."""

    label: str
    encoding: Any
    channel_count: int

    @classmethod
    def from_spec(cls, label: str, spec: ClassSpec) -> "_CustomEncoding":
        with translate_errors(label):
            encoding = spec.instantiate(object)
            channel_count = getattr(encoding, "channel_count", None)
        if not isinstance(channel_count, Integral) or channel_count < 1:
            raise InputError(f"{label} must have a positive integer attribute channel_count; got {channel_count!r}.")
        if isinstance(encoding, nnx.Module) and nnx.state(encoding, nnx.Param):
            raise InputError(f"{label} has parameters, but an encoding is not trained. Move them to model.block.")
        return cls(label, encoding, int(channel_count))

    def __call__(self, structure: GraphStructure, dtype: DTypeLike) -> Array:
        with translate_errors(self.label):
            channels = self.encoding(structure, dtype)
        _check_channels(self.label, channels, self.channel_count, structure)
        return jnp.where(structure.pair_mask[None], channels, 0)


def create_encodings(config: ModelConfig) -> dict[str, Encoding]:
    """Returns the encodings that `config` enables, in the order of their channels, by their names in messages."""
    functions = ENCODINGS | {"distance_basis": partial(encode_distance, cutoff=config.cutoff)}
    encodings: dict[str, Encoding] = {
        f"model.{config_key}": _BuiltInEncoding(encode, channel_count)
        for config_key, encode in functions.items()
        if (channel_count := getattr(config, config_key))
    }
    for index, spec in enumerate(config.encodings):
        label = format_label(f"encodings[{index}]", spec)
        encodings[label] = _CustomEncoding.from_spec(label, spec)
    return encodings


def count_encoded_channels(config: ModelConfig) -> int:
    """Returns the number of channels that `encode_structure` returns for `config`."""
    return 1 + sum(encoding.channel_count for encoding in create_encodings(config).values())


def encode_structure(
    config: ModelConfig, structure: GraphStructure, dtype: DTypeLike
) -> Float[Array, "channels graphs rows nodes"]:
    """Returns an identity flag, and then each encoding that `config` enables. They have no parameters."""
    encoded = [structure.identity[None]]
    for label, encoding in create_encodings(config).items():
        with jax.named_scope(label.split()[0].removeprefix("model.")):
            channels = encoding(structure, get_accumulator_dtype(dtype))
        _check_channels(label, channels, encoding.channel_count, structure)
        encoded.append(channels)
    return jnp.concatenate([x.astype(dtype) for x in encoded])


def _check_channels(label: str, channels: object, channel_count: int, structure: GraphStructure) -> None:
    expected_shape = (channel_count, *structure.identity.shape)
    check_output(label, "its channels", channels, expected_shape, "channel_count, graphs, rows, nodes")
