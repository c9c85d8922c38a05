"""Reads the config and the parameters that inference needs from a run directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardgraph.common.config_traits import Trait
from shardgraph.common.errors import InputError
from shardgraph.common.trust import check_trust
from shardgraph.parallel import distributed
from shardgraph.train.calibration.fitting import Calibration
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_loader import (
    CONFIG_FILE,
    build_config,
    flatten_config,
    merge_config_values,
    parse_overrides,
)
from shardgraph.train.execution.functional_model import Params
from shardgraph.train.persistence.checkpoints import CheckpointReader


class RestoredParams(NamedTuple):
    step: int
    params: Params
    checkpoint_steps: list[int]
    """All steps that had a checkpoint at the time."""
    calibrations: list[Calibration]
    """For each target group. It is empty if the step follows no validation, or is of format 1 to 5."""


@dataclass(frozen=True)
class ParamsRestorer:
    """Restores the inference parameters from any checkpoint of one run."""

    checkpoint_reader: CheckpointReader
    item_name: str
    """The checkpoint item to read: the parameters or their exponential moving average."""
    abstract_params: Params

    def restore(self, step: int | str) -> RestoredParams:
        """Restores `step`: a number, "best" or "last". Every process must call it."""
        reader = self.checkpoint_reader
        step_number, checkpoint_steps = distributed.broadcast_from_primary(
            lambda: (reader.resolve_step(step), reader.steps)
        )
        params, progress = reader.restore_with_progress(step_number, self.item_name, self.abstract_params)
        calibrations = [Calibration(**values) for values in progress.calibrations]
        return RestoredParams(step_number, params, checkpoint_steps, calibrations)


def make_inference_config(stored_config: Config, overrides: Sequence[str]) -> Config:
    """Returns `stored_config` without the choices that were made for the training hardware, and with `overrides`.

    Raises:
        InputError: `overrides` sets a key that is fixed, or `stored_config` has a class that is not trusted.
    """
    override_values = parse_overrides(overrides)
    mutable_keys = get_keys_with_trait(Trait.MUTABLE_ON_LOAD)
    for key in override_values:
        if ".".join(key.split(".")[:2]) not in mutable_keys:
            raise InputError(f"{key} belongs to the trained run and cannot be overridden for inference.")
    reset_keys = get_keys_with_trait(Trait.RESET_ON_LOAD)
    stored_values = {key: value for key, value in flatten_config(stored_config).items() if key not in reset_keys}
    values = merge_config_values(stored_values, override_values)
    # An override that has only init_args keeps the stored class.
    replaced_keys = [
        key for key, value in override_values.items() if not isinstance(value, dict) or "class_path" in value
    ]
    check_trust({key: values[key] for key in stored_values if key not in replaced_keys}, f"The run's {CONFIG_FILE}")
    return build_config(values)
