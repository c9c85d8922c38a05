"""Traits that classify config fields. Each field declares its own in its dataclass metadata."""

from dataclasses import Field
from enum import Enum, auto
from typing import Any

_METADATA_KEY = "traits"


class Trait(Enum):
    """A property of a config field. On a section of the config, it applies to all of the section's fields."""

    MUTABLE_ON_RESUME = auto()
    """May differ from the stored value on resume: it changes a run's speed or length, not what a step learns."""
    PLANNED = auto()
    """Chosen for the hardware, so a resumed run does not inherit the stored value."""
    DETECTED = auto()
    """Naming it as null requests its default: the value for the data in a new run, and the stored one on resume."""
    TRAINING_LENGTH = auto()
    """Sets the number of steps. Naming one such key on resume discards the stored values of all of them."""
    HOST_LOCAL_PATH = auto()
    """A path that may differ between the hosts of one job."""
    FIXED_IN_FINETUNING = auto()
    """Defines the parameter shapes or the input features, so fine-tuning takes it from the source run."""
    RESET_ON_LOAD = auto()
    """Depends on the training hardware, so it returns to its default when a run is loaded for inference."""
    MUTABLE_ON_LOAD = auto()
    """May be overridden when a run is loaded for inference."""


RUNTIME_TRAITS = (Trait.MUTABLE_ON_RESUME, Trait.RESET_ON_LOAD, Trait.MUTABLE_ON_LOAD)
"""The traits of a field that selects how the computation runs, but not its result."""


def declare_traits(*traits: Trait) -> dict[str, frozenset[Trait]]:
    """Returns the `metadata` argument of `dataclasses.field` for a field that has `traits`."""
    return {_METADATA_KEY: frozenset(traits)}


def has_trait(config_field: Field[Any], trait: Trait) -> bool:
    """Returns whether `config_field` declares `trait`."""
    return trait in config_field.metadata.get(_METADATA_KEY, ())
