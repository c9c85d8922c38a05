"""A resumed run keeps each stored option that the user does not name again."""

from collections.abc import Collection
from typing import Any

from shardgraph.common.config_traits import Trait
from shardgraph.common.trust import check_trust
from shardgraph.parallel.logging import log_message
from shardgraph.train.config import Config, get_keys_with_trait
from shardgraph.train.config_loader import build_config, flatten_config
from shardgraph.train.persistence.run_directory import CONFIG_FILE, RunDirectory


def read_inherited_options(config: Config, named_keys: Collection[str]) -> dict[str, Any]:
    """Returns the values from the run directory of `config` that replace its defaults.

    A key counts as named if it is in `named_keys`, or if its value in `config` is not the default.
    """
    run_directory = RunDirectory(config.run_dir)
    if not run_directory.contains_run():
        return {}
    stored_config, _ = run_directory.read()
    defaults = flatten_config(Config())
    changed_keys = [key for key, value in flatten_config(config).items() if value != defaults[key]]
    excluded_keys = {"run.dir", *named_keys, *changed_keys}
    length_keys = get_keys_with_trait(Trait.TRAINING_LENGTH)
    if excluded_keys & length_keys:  # Stored steps would override new epochs.
        excluded_keys |= length_keys
    excluded_keys |= get_keys_with_trait(Trait.PLANNED)  # `apply_recorded_plan` restores these on the same hardware.
    return {
        key: value
        for key, value in flatten_config(stored_config).items()
        if key not in excluded_keys and value != defaults[key]
    }


def list_fixed_keys(config: Config, named_keys: Collection[str]) -> list[str]:
    """Returns the keys that get no default from the data: `named_keys`, or all if the run of `config` has started."""
    return list(flatten_config(config) if RunDirectory(config.run_dir).contains_run() else named_keys)


def apply_inherited_options(config: Config, inherited: dict[str, Any]) -> Config:
    """Returns `config` with `inherited`, whose classes must be trusted, and logs those that replace a default."""
    check_trust(inherited, f"{config.run_dir}/{CONFIG_FILE}")
    values = flatten_config(config)
    if inherited:
        replaced = [f" {key}={value}" for key, value in inherited.items() if values[key] not in (None, "auto", [], ())]
        log_message(f"Options that are not named come from {config.run_dir}/{CONFIG_FILE}.{''.join(replaced)}")
    return build_config(values | inherited)
