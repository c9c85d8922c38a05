"""Prints docs/settings.md, from the config dataclasses. `make docs` runs it."""

import inspect
from collections.abc import Iterator
from dataclasses import fields

import yaml
from docstring_parser import parse_from_object

from shardgraph.train.config_loader import SECTIONS, describe_type

INTRODUCTION = """\
# Settings

This page lists every config key, and is generated from the config dataclasses by `make docs`.
[Configs and runs](configs.md) shows how to set a key in a file or on the command line.
"""


def describe_section(name: str, config_class: type) -> Iterator[str]:
    """Yields the lines of the section `name`: its docstring, and a table row for each field of `config_class`."""
    descriptions = {parameter.arg_name: parameter.description for parameter in parse_from_object(config_class).params}
    yield f"\n## {name}\n\n{inspect.getdoc(config_class)}\n"
    yield "| key | type | default | description |\n| --- | --- | --- | --- |"
    for field in fields(config_class):
        default = yaml.safe_dump([getattr(config_class(), field.name)], default_flow_style=True).strip()[1:-1]
        description = " ".join(descriptions[field.name].split()).replace("|", "\\|")
        yield f"| `{field.name}` | {describe_type(field.type)} | `{default}` | {description} |"


def render_page() -> str:
    """Returns the text of docs/settings.md."""
    lines = [line for name, config_class in SECTIONS.items() for line in describe_section(name, config_class)]
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render_page(), end="")
