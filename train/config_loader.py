"""Loads configs from presets, YAML files and `--section.key=value` overrides.

The sources are merged as flat dicts of dotted keys, and jsonargparse then converts each value to the type of its field.
Classes and mappings are converted by `config_structures`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.resources import files
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from shardgraph.common.class_import import add_import_directory
from shardgraph.common.class_spec import ClassSpec
from shardgraph.common.config_suggestions import suggest_config_key
from shardgraph.common.errors import InputError
from shardgraph.common.numpy_values import convert_numpy_values
from shardgraph.common.trust import check_trust, list_class_paths
from shardgraph.common.yaml_parsing import check_yaml_structure, parse_yaml
from shardgraph.train.config import Config
from shardgraph.train.config_structures import (
    NULL_VALUES,
    Structure,
    build_structured_value,
    get_structure,
    parse_structured_value,
    update_structured_value,
)

CONFIG_FILE = "config.yaml"
"""The stored config, in a run directory."""
METADATA_FILE = "run.json"
"""Marks a directory as a run's."""
ConfigSource = Config | Mapping[str, Any] | str | Path
SECTIONS: dict[str, type] = get_type_hints(Config)
"""The dataclass of each section of the config."""

_KEY_TYPES = {
    f"{section}.{field.name}": field.type
    for section, section_type in SECTIONS.items()
    for field in fields(section_type)
}
_STRING_LIST_TYPES = (list[str], list[str] | None)
_STRUCTURES = {key: structure for key, field_type in _KEY_TYPES.items() if (structure := get_structure(field_type))}
# A dotted path that is a value, and not a key, in the repr of a dict.
_QUOTED_PATH_PATTERN = re.compile(r"'([A-Za-z_]\w*\.[\w.]+)'(?!:)")
_TYPE_DESCRIPTIONS = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "`true` or `false`",
    NoneType: "`null`",
    ClassSpec: "class",
}


def read_config(source: ConfigSource | None = None, overrides: Sequence[str] = ()) -> Config:
    """Returns the default config, updated by `source` and then by `overrides`.

    Args:
        source: The name of a preset, the path of a YAML file, a dict of sections, or a `Config`.
        overrides: Command-line arguments, such as `["--optim.lr=3e-3", "--train.steps", "100"]`.

    Raises:
        InputError: A key is unknown, a value is invalid, or `source` cannot be read.
    """
    return build_config(collect_config_values(source, overrides))


def list_presets() -> dict[str, Path]:
    """Returns the YAML file of each preset, by name."""
    directory = Path(str(files("shardgraph.configs")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def create_config_parser(*, with_docstrings: bool = False) -> ArgumentParser:
    """Returns a parser of every config key. Reading the field docstrings is slow, and only `--help` needs them."""
    set_parsing_settings(docstring_parse_attribute_docstrings=with_docstrings)
    parser = ArgumentParser(exit_on_error=False, add_help=False, usage="")
    for section, section_type in SECTIONS.items():
        structured_names = [field.name for field in fields(section_type) if f"{section}.{field.name}" in _STRUCTURES]
        parser.add_class_arguments(section_type, section, skip=set(structured_names))
        if with_docstrings:
            _add_structured_arguments(parser, section, structured_names)
    return parser


def collect_config_values(source: ConfigSource | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the values that `source` and `overrides` set, by dotted key. Their types are not yet validated.

    The `sweep` section of `source` is left out.
    """
    for key in filter(_is_sweep_key, parse_overrides(overrides)):
        raise InputError(f"--{key} is an option of `shardgraph sweep`.")
    return collect_sweep_values(source, overrides)[0]


def collect_sweep_values(
    source: ConfigSource | None, overrides: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the result of `collect_config_values`, and the values of the `sweep` section."""
    if source is None:
        values = {}
    elif isinstance(source, Config):
        values = {key: convert_numpy_values(value) for key, value in flatten_config(source).items()}
        values = merge_config_values({}, values)
    elif isinstance(source, Mapping):
        values = _flatten_with_includes(source, Path(), include_stack=())
    else:
        values = _read_config_file(str(source), Path(), include_stack=())
    values = merge_config_values(values, parse_overrides(overrides))
    if isinstance(source, str | Path):
        _find_modules_beside(Path(source).expanduser(), values)
    sweep_values = {key: values.pop(key) for key in list(values) if _is_sweep_key(key)}
    return values, sweep_values


def merge_config_values(values: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with `updates`, in which a key such as "model.block.init_args.size" edits part of a value."""
    merged = dict(values)
    for full_key in sorted(updates, key=lambda key: _split_key(key)[1] not in ("", ".class_path")):
        key, suffix = _split_key(full_key)
        value = updates[full_key]
        if key in _STRUCTURES:
            value = update_structured_value(key, _STRUCTURES[key], merged.get(key), suffix, value)
        merged[key] = value
    return merged


def build_config(values: dict[str, Any]) -> Config:
    """Returns the validated `Config` that has `values`, by dotted key, and otherwise the defaults."""
    values = merge_config_values({}, values)
    try:
        parsed = create_config_parser().parse_object({key: values[key] for key in values if key not in _STRUCTURES})
    except ArgumentError as error:
        raise InputError(_format_type_error(error, values)) from error
    options = {name: parsed[name].as_dict() for name in SECTIONS}
    for key in values.keys() & _STRUCTURES.keys():
        section, _, name = key.partition(".")
        try:
            options[section][name] = build_structured_value(_KEY_TYPES[key], values[key])
        except TypeError:
            raise InputError(_describe_invalid_value(key, values[key])) from None
    return Config(**{name: section_type(**options[name]) for name, section_type in SECTIONS.items()})


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the values of `overrides`, each `--key=value` or `--key value`, as strings by dotted key.

    jsonargparse's `parse_args` is not used here: it rejects `--data.targets=y`, `--data.targets=[1, on]` and
    `--optim.clip=None`.
    """
    values: dict[str, Any] = {}
    arguments = iter(overrides)
    for argument in arguments:
        if not argument.startswith("--"):
            raise InputError(f"Unexpected argument {argument!r}. Overrides have the form --section.key=value.")
        key, separator, text = argument.removeprefix("--").partition("=")
        _check_key(key)
        if not separator:
            text = next(arguments, "--")
            if text.startswith("--"):
                raise InputError(f"--{key} needs a value, as in --{key}=VALUE.")
        is_string_list = text.startswith("[") and _KEY_TYPES.get(key) in _STRING_LIST_TYPES
        # BaseLoader keeps every item as a string, so that a column may be called 1, on or null.
        value = parse_yaml(text, f"--{key}", yaml.BaseLoader) if is_string_list else text
        if isinstance(value, list) and not all(isinstance(item, str) for item in value):  # YAML reads [?] as a mapping.
            value = [item.strip() for item in text.strip()[1:-1].split(",")]
        value = _normalize_value(key, value)
        if key.endswith("+"):
            value = [*values.get(key, []), *(value if isinstance(value, list) else [value])]
        values[key] = value
    return values


def describe_type(field_type: Any) -> str:
    """Describes the values of `field_type` in YAML's spelling, for messages and the docs."""
    origin = get_origin(field_type)
    if origin in (Union, UnionType):
        return " or ".join(map(describe_type, get_args(field_type)))
    if origin is Literal:
        return " or ".join(f"`{value}`" for value in get_args(field_type))
    if origin in (dict, Mapping):
        return f"{{name: {_TYPE_DESCRIPTIONS.get(get_args(field_type)[1], 'value')}, ...}}"
    if origin in (list, tuple, Sequence):
        return f"[{describe_type(get_args(field_type)[0])}, ...]"
    return _TYPE_DESCRIPTIONS[field_type]


def flatten_config(config: Config) -> dict[str, Any]:
    """Returns every value of `config` by dotted key."""
    return {f"{section}.{key}": value for section, values in asdict(config).items() for key, value in values.items()}


def dump_config_yaml(config: Config) -> str:
    """Serializes `config` as YAML."""
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def parse_config_yaml(text: bytes, source_name: str) -> Config:
    """Parses the YAML `text` as a config. Error messages call it `source_name`."""
    content = parse_yaml(text, source_name)
    if not isinstance(content, Mapping):
        raise InputError(f"{source_name} is not a YAML config.")
    _check_stored_sections(content, source_name)
    return read_config(content)


def _read_config_file(name: str, base_directory: Path, include_stack: tuple[Path, ...]) -> dict[str, Any]:
    """Reads the file or preset `name`. `include_stack` has the files that are being read, outermost first."""
    path = base_directory / Path(name).expanduser()
    if not path.is_file():
        preset_paths = list_presets()
        if name not in preset_paths:
            raise InputError(f"{name} is neither a file nor a preset ({', '.join(preset_paths)}).")
        path = preset_paths[name]
    if path.resolve() in include_stack:
        raise InputError(f"{path} includes itself.")
    content = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(content, Mapping):
        raise InputError(f"{path} is not a YAML config. To train on a data file, use --data.path={name}.")
    if is_stored := _is_stored_config(path):
        _check_stored_sections(content, str(path))
    values = _flatten_with_includes(content, path.parent, (*include_stack, path.resolve()))
    if is_stored:
        check_trust(values, str(path))
    _find_modules_beside(path, values)
    return values


def _is_stored_config(path: Path) -> bool:
    return any(file.name == CONFIG_FILE and file.with_name(METADATA_FILE).exists() for file in (path, path.resolve()))


def _check_stored_sections(content: Mapping[str, Any], source_name: str) -> None:
    """Raises `InputError` if a stored config has a section that could name a class where `check_trust` misses it."""
    for section in map(str, content):
        if section == "include" or _is_sweep_key(section):
            raise InputError(f"{source_name} has {section}, which a stored config never has. Edit a copy of it.")


def _find_modules_beside(config_path: Path, values: Mapping[str, Any]) -> None:
    """Makes the modules that `values` name importable if they are beside `config_path`, unless it is a run's."""
    if config_path.is_file() and not _is_stored_config(config_path):
        sweep_text = " ".join(str(value) for key, value in values.items() if _is_sweep_key(key))
        for class_path in (*list_class_paths(values), *_QUOTED_PATH_PATTERN.findall(sweep_text)):
            add_import_directory(class_path, config_path.parent)


def _flatten_with_includes(
    content: Mapping[str, Any], base_directory: Path, include_stack: tuple[Path, ...]
) -> dict[str, Any]:
    """Returns the values of `content` by dotted key, on top of those of its `include`: one name or a list."""
    values: dict[str, Any] = {}
    includes = content.get("include") or []
    for name in includes if isinstance(includes, list) else [includes]:
        values = merge_config_values(values, _read_config_file(str(name), base_directory, include_stack))
    local_values: dict[str, Any] = {}
    path = include_stack[-1] if include_stack else None
    for section, options in content.items():
        if section == "include" or (options is None and section in (*SECTIONS, "sweep")):
            continue
        if isinstance(options, Mapping) and _split_key(str(section))[0] not in _STRUCTURES:
            section_values = {f"{section}.{name}": value for name, value in options.items()}
        else:
            section_values = {section: options}
        for key, value in section_values.items():
            _check_key(str(key), path)
            if path and key in local_values:
                raise InputError(f"{path} sets {key} twice: in its section and as a dotted key. Remove one.")
            local_values[key] = _normalize_value(key, value)
    return merge_config_values(values, local_values)


def _is_sweep_key(key: str) -> bool:
    return key.partition(".")[0] == "sweep"


def _split_key(full_key: str) -> tuple[str, str]:
    """Splits "model.block.init_args.size" into the config key and the suffix ".init_args.size", which may be ""."""
    for key, structure in _STRUCTURES.items():
        if full_key.startswith(f"{key}.") or (full_key == f"{key}+" and structure is Structure.CLASS_LIST):
            return key, full_key.removeprefix(key)
    return full_key, ""


def _add_structured_arguments(parser: ArgumentParser, section: str, names: Sequence[str]) -> None:
    """Adds the fields `names` of `section` to the help of `parser`."""
    from docstring_parser import parse_from_object

    assert parser.groups
    descriptions = {item.arg_name: item.description for item in parse_from_object(SECTIONS[section]).params}
    for name in names:
        key = f"{section}.{name}"
        help_text = f"{descriptions[name]} (type: {describe_type(_KEY_TYPES[key]).replace('`', '')})"
        parser.groups[section].add_argument(f"--{key}", metavar=name.upper(), help=help_text)


def _check_key(key: str, path: Path | None = None) -> None:
    """Raises `InputError` with a suggestion if `key`, read from the file at `path`, is not a config key."""
    if _split_key(key)[0] in _KEY_TYPES or _is_sweep_key(key):
        return
    location = f" in {path}" if path else ""
    raise InputError(f"Unknown config key {key}{location}. {suggest_config_key(key, _KEY_TYPES)}")


def _normalize_value(key: str, value: Any) -> Any:
    """Converts the spellings of `value` that jsonargparse would reject for `key`."""
    if _split_key(key)[0] in _STRUCTURES or _is_sweep_key(key):
        return parse_structured_value(key, value)
    field_type = _KEY_TYPES[key]
    value = convert_numpy_values(value)
    if isinstance(value, str) and field_type not in _STRING_LIST_TYPES:
        with suppress(yaml.YAMLError):  # jsonargparse parses a string as YAML, if it can.
            check_yaml_structure(value, key)
    if field_type == list[str] or (field_type in _STRING_LIST_TYPES and value not in NULL_VALUES):
        if value is None:
            return []
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) for item in items]
    if isinstance(value, Path):
        return str(value)
    return None if value in NULL_VALUES else value


def _format_type_error(error: ArgumentError, values: Mapping[str, Any]) -> str:
    """Shortens jsonargparse's `error` to one line about the invalid entry of `values`."""
    for key, value in values.items():
        if f'"{key}"' in str(error):
            return _describe_invalid_value(key, value)
    return str(error)


def _describe_invalid_value(key: str, value: Any) -> str:
    return f"{key} cannot be {value!r}: it takes {describe_type(_KEY_TYPES[key])}."
