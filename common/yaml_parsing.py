"""Parses YAML with the checks that PyYAML lacks: duplicate keys, the nesting depth and the expansion of aliases."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from shardgraph.common.errors import InputError, quote_text

MAX_NESTING_DEPTH = 64
MAX_ALIAS_CHARACTERS = 1_000_000
"""The maximum total size of the values that the aliases of one document stand for."""


@dataclass
class _Node:
    """What is known of a YAML node, with its aliases expanded."""

    anchor: str | None = None
    character_count: int = 1
    depth: int = 0
    is_mapping: bool = False
    child_count: int = 0
    line_by_key: dict[str, int] = field(default_factory=dict)


def parse_yaml(text: str | bytes, source_name: str, loader: Any = yaml.SafeLoader) -> Any:
    """Returns the content of `text`, as constructed by `loader`. An `InputError` calls it `source_name`."""
    try:
        check_yaml_structure(text, source_name)
        return yaml.load(text, loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # An invalid date raises ValueError.
        raise InputError(f"{source_name} is not valid YAML: {' '.join(str(error).split())}") from error


def check_yaml_structure(text: str | bytes, source_name: str) -> None:
    """Checks the events of `text`, which needs neither recursion nor the expansion of an alias.

    Raises:
        InputError: A mapping has a key twice, or `text` exceeds a limit. The message calls it `source_name`.
        yaml.YAMLError: The syntax is invalid.
    """
    stack = [_Node()]
    node_by_anchor: dict[str, _Node] = {}
    alias_character_count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line_number = event.start_mark.line + 1 if event.start_mark else 1
        node = None
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Node(event.anchor, depth=1, is_mapping=isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(event.anchor, len(event.value) + 1)
            _record_key(stack[-1], event.value, line_number, source_name)
        elif isinstance(event, yaml.AliasEvent):
            if any(ancestor.anchor == event.anchor for ancestor in stack):
                raise InputError(f"line {line_number} of {source_name}: the alias *{event.anchor} contains itself.")
            node = node_by_anchor.get(event.anchor or "", _Node())
            alias_character_count += node.character_count
            if alias_character_count > MAX_ALIAS_CHARACTERS:
                raise InputError(
                    f"line {line_number} of {source_name}: the aliases expand beyond the limit of "
                    f"{MAX_ALIAS_CHARACTERS:,} characters."
                )
        if len(stack) - 1 + (node.depth if node else 0) > MAX_NESTING_DEPTH:
            raise InputError(
                f"line {line_number} of {source_name} is nested too deeply: the limit is {MAX_NESTING_DEPTH} levels."
            )
        if node:
            if node.anchor:
                node_by_anchor[node.anchor] = node
            parent = stack[-1]
            parent.character_count += node.character_count
            parent.depth = max(parent.depth, node.depth + 1)
            parent.child_count += 1


def _record_key(parent: _Node, scalar: str, line_number: int, source_name: str) -> None:
    """Records the line of `scalar` if it is a key of `parent`, and raises `InputError` if it has one already."""
    if not parent.is_mapping or parent.child_count % 2 or scalar == "<<":
        return
    if scalar in parent.line_by_key:
        raise InputError(
            f"{source_name} has the key {quote_text(scalar)} twice, on line {parent.line_by_key[scalar]} and "
            f"line {line_number}. Merge the two entries."
        )
    parent.line_by_key[scalar] = line_number
