"""Decides whether a new run gets a fingerprint model and a temperature."""

from collections.abc import Collection
from typing import Any

from shardgraph.common.errors import InputError
from shardgraph.graphs import Dataset
from shardgraph.train.calibration.fingerprint_model import describe_fingerprint_obstacle
from shardgraph.train.calibration.fitting import supports_calibration
from shardgraph.train.config import Config


def select_calibration_defaults(config: Config, dataset: Dataset, fixed_keys: Collection[str]) -> dict[str, Any]:
    """Returns `train.fingerprints` and `train.scale_temperature` for `dataset`, unless they are set or `fixed_keys`.

    Raises:
        InputError: `config` sets one of them to a value that `dataset` does not support.
    """
    train, model, schema = config.train, config.model, dataset.schema
    validation_obstacle = None if "val" in dataset.splits else "the data has no validation split"
    objective_obstacle = "train.objective defines the predictions" if train.objective else None
    fingerprint_obstacle = objective_obstacle or describe_fingerprint_obstacle(schema, dataset.splits["train"])
    blend_obstacle = fingerprint_obstacle or validation_obstacle
    has_classes = any(supports_calibration(group) and group.task != "regression" for group in schema.groups)
    temperature_obstacle = (validation_obstacle or objective_obstacle) if has_classes else "no target has classes"

    if obstacle := {"blend": blend_obstacle, "baseline": fingerprint_obstacle}.get(train.fingerprints or ""):
        raise InputError(f"train.fingerprints is {train.fingerprints}, but {obstacle}.")
    if train.scale_temperature and temperature_obstacle:
        raise InputError(f"train.scale_temperature is true, but {temperature_obstacle}.")

    values: dict[str, Any] = {}
    if train.fingerprints is None and not fingerprint_obstacle:
        # Fingerprints ignore further inputs and class weights, and would mask the effect of a change to the network.
        has_other_inputs = schema.feature_levels or schema.coordinates or train.class_weights
        is_baseline = blend_obstacle or has_other_inputs or model.has_custom_classes or model.is_ablated
        values["train.fingerprints"] = "baseline" if is_baseline else "blend"
    if train.scale_temperature is None and not temperature_obstacle:
        values["train.scale_temperature"] = True
    return {key: value for key, value in values.items() if key not in fixed_keys}
