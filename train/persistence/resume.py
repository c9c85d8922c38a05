"""The rules for resuming a run: what may differ from the stored run, and which planned options are reused."""

from dataclasses import replace

from shardgraph.common.config_traits import Trait
from shardgraph.models.config import BACKEND_KEYS
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_loader import flatten_config
from shardgraph.train.config_structures import format_config_value
from shardgraph.train.persistence.metadata import RunMetadata


def list_differences(
    stored_config: Config, stored_metadata: RunMetadata, config: Config, metadata: RunMetadata
) -> list[str]:
    """Describes each difference that prevents `config` and `metadata` from resuming the stored run."""
    mutable_keys = get_keys_with_trait(Trait.MUTABLE_ON_RESUME)
    stored_values = flatten_config(stored_config)
    differences = [
        f"{key} was {format_config_value(stored_values[key])} and is now {format_config_value(value)}"
        for key, value in flatten_config(config).items()
        if value != stored_values[key] and key not in mutable_keys
    ]
    # An encoder's path may change, but not its version.
    for column, stored in stored_metadata.schema.pretrained.items():
        current = metadata.schema.pretrained.get(column, stored)
        if current.version != stored.version:
            differences.append(
                f"data.{stored.kind}_model was {stored.model}@{stored.version} "
                f"and is now {current.model}@{current.version}"
            )
    has_data_option_changed = any(difference.startswith("data.") for difference in differences)
    if stored_metadata.fingerprint != metadata.fingerprint and not has_data_option_changed:
        differences.append(f"the data in {config.data.path or 'the given graphs'} has changed")
    return differences


def apply_recorded_plan(config: Config, previous_config: Config) -> Config:
    """Returns `config` with its automatic options resolved as in `previous_config`, an attempt on the same hardware."""
    mesh, previous_mesh = config.mesh, previous_config.mesh
    model, previous_model = config.model, previous_config.model
    for key in BACKEND_KEYS:
        if getattr(model, key) == "auto" and getattr(previous_model, key) == "xla":
            model = model.replace_backend_with_xla(key)
    allows_previous_mesh = (
        mesh.memory_gib == previous_mesh.memory_gib
        and mesh.data in (None, previous_mesh.data)
        and mesh.pair in (None, previous_mesh.pair)
    )
    if allows_previous_mesh:
        schedule = previous_mesh.schedule if mesh.schedule == "auto" else mesh.schedule
        mesh = replace(mesh, data=previous_mesh.data, pair=previous_mesh.pair, schedule=schedule)
        if model.remat == "auto":
            model = replace(model, remat=previous_model.remat)
    return replace(config, mesh=mesh, model=model)
