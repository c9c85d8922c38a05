"""The `sweep` section of a config file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardgraph.common.errors import InputError, suggest_closest_name
from shardgraph.train.config import Config
from shardgraph.train.config_loader import (
    ConfigSource,
    build_config,
    collect_config_values,
    collect_sweep_values,
    parse_overrides,
)
from shardgraph.train.sweep.space import Parameter, parse_parameter

_DEFAULT_TRIAL_COUNT = 20
_DEFAULT_STARTUP_TRIAL_COUNT = 5
_METHODS = ("grid", "random", "tpe")
_OPTION_NAMES = ("method", "trials", "parameters", "pruning", "startup_trials", "seed")
_WANDB_OPTION_NAMES = {"run_cap": "trials"}
_WANDB_METHODS = {"bayes": "tpe"}
_OPTION_HINTS = {"metric": " The sweep optimizes train.metric.", "early_terminate": " Use sweep.pruning."}
_INCOMPARABLE_KEYS = (
    *("train.metric", "data.path", "data.targets", "data.task", "data.level", "data.positive_class"),
    *("data.target_tasks", "data.target_levels"),
    *("data.split", "data.split_column", "data.split_fractions", "data.split_seed", "data.group_column"),
    *("data.split_file", "data.extra_splits", "data.val_fraction"),
    *("data.folds", "data.fold", "data.hidden_edges", "data.masked_fraction", "run.seeds"),
)


@dataclass(frozen=True)
class SweepConfig:
    """A search over config keys."""

    base_values: dict[str, Any]
    """The config values that all trials have, by dotted key."""
    base_config: Config
    """The config of `base_values`."""
    parameters: dict[str, Parameter]
    """The keys that vary."""
    method: str
    trials: int | None
    """The maximum number of trials. None stands for an entire grid."""
    pruning: bool
    startup_trials: int
    """The number of trials that must complete before pruning begins, and that TPE samples at random."""
    seed: int

    def contains_values(self, parameter_values: Mapping[str, Any]) -> bool:
        """Returns whether `parameter_values` are in the search space, which may have changed since their trial."""
        return all(parameter_values[key] in parameter for key, parameter in self.parameters.items())

    def get_trial_values(self, parameter_values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `base_values` with `parameter_values`, whose types are not yet validated."""
        return _apply_values(self.base_values, parameter_values)


def format_value(value: Any) -> str:
    """Returns the spelling of a config `value` on a command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_sweep_config(source: ConfigSource | None, overrides: Sequence[str] = ()) -> SweepConfig:
    """Returns the sweep that `source` and the command-line `overrides` define.

    Raises:
        InputError: There is no `sweep` section, or it or another section is invalid.
    """
    base_values, sweep_values = collect_sweep_values(source, overrides)
    options = _collect_options(sweep_values)
    parameters = _parse_parameters(options["parameters"])
    for key in parameters.keys() & parse_overrides(overrides).keys():
        raise InputError(f"--{key} has no effect, because it is among sweep.parameters. Remove one of the two.")
    method = _WANDB_METHODS.get(str(options.get("method")), options.get("method"))
    continuous_keys = [key for key, parameter in parameters.items() if parameter.list_values() is None]
    method = method or ("tpe" if continuous_keys else "grid")
    if method not in _METHODS:
        raise InputError(f"sweep.method must be one of {', '.join(_METHODS)}, not {method!r}.")
    if method == "grid" and continuous_keys:
        raise InputError(
            f"sweep.method=grid cannot enumerate the range of {continuous_keys[0]}. "
            "List its values, give it a step as q, or use the method random or tpe."
        )
    pruning = options.get("pruning", method != "grid")
    if not isinstance(pruning, bool):
        raise InputError(f"sweep.pruning must be true or false, not {pruning!r}.")
    for name, minimum in {"trials": 1, "startup_trials": 1, "seed": 0}.items():
        if name in options and (type(options[name]) is not int or options[name] < minimum):
            raise InputError(f"sweep.{name} must be an integer of at least {minimum}, not {options[name]!r}.")
    trials = options.get("trials", None if method == "grid" else _DEFAULT_TRIAL_COUNT)
    constant_keys = [key for key in parameters if "value" in options["parameters"][key]]
    constants = {key: parameters.pop(key).list_values() for key in constant_keys}
    base_values = _apply_values(base_values, {key: values[0] for key, values in constants.items() if values})
    return SweepConfig(
        base_values=base_values,
        base_config=build_config(base_values),
        parameters=parameters,
        method=method,
        trials=trials,
        pruning=pruning,
        startup_trials=options.get("startup_trials", _DEFAULT_STARTUP_TRIAL_COUNT),
        seed=options.get("seed", 0),
    )


def _apply_values(base_values: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return collect_config_values(base_values, [f"--{key}={format_value(value)}" for key, value in values.items()])


def _collect_options(sweep_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options of the section by name. A key such as "sweep.parameters.optim.lr" sets one parameter."""
    options: dict[str, Any] = {}
    single_parameters = {}
    for key, value in sweep_values.items():
        if key == "sweep":
            raise InputError(f"sweep must be a section with the keys {', '.join(_OPTION_NAMES)}, not {value!r}.")
        name = key.removeprefix("sweep.")
        name = _WANDB_OPTION_NAMES.get(name, name)
        if name.startswith("parameters."):
            single_parameters[name.removeprefix("parameters.")] = value
        elif name not in _OPTION_NAMES:
            hint = _OPTION_HINTS.get(name) or suggest_closest_name(name, _OPTION_NAMES)
            raise InputError(f"Unknown config key {key}. The sweep section takes {', '.join(_OPTION_NAMES)}.{hint}")
        elif value is not None:
            options[name] = value
    parameters = options.get("parameters", {})
    if not isinstance(parameters, Mapping) or not (parameters or single_parameters):
        raise InputError(
            "sweep.parameters must map config keys to their values, as in `optim.lr: {values: [0.001, 0.01]}`. Add it "
            "to the config file, or pass --sweep.parameters.optim.lr='{values: [0.001, 0.01]}'."
        )
    return options | {"parameters": dict(_flatten_parameters(parameters)) | single_parameters}


def _flatten_parameters(parameters: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys with their options, also for wandb's nesting: `optim: {parameters: {lr: ...}}`."""
    for name, options in parameters.items():
        if isinstance(options, Mapping) and isinstance(options.get("parameters"), Mapping):
            yield from _flatten_parameters(options["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", options


def _parse_parameters(options_by_key: Mapping[str, Any]) -> dict[str, Parameter]:
    parameters = {}
    for key, options in options_by_key.items():
        if key == "run.dir" or key.partition(".")[0] == "sweep":
            raise InputError(f"{key} cannot be among sweep.parameters.")
        try:
            parse_overrides([f"--{key}=null"])
        except InputError as error:
            raise InputError(f"sweep.parameters: {error}") from error
        parameters[key] = parse_parameter(key, options)
        if ".".join(key.split(".")[:2]) in _INCOMPARABLE_KEYS and "value" not in options:
            raise InputError(
                f"{key} cannot vary in a sweep: it changes the validation data or the score, so the trials would not "
                "be comparable. Run one sweep for each value, or average over splits with data.folds."
            )
    return parameters
