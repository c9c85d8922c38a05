"""Prints docs/api.md, from the docstrings of the public names. `make docs` runs it."""

import ast
import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from docstring_parser import DocstringStyle, parse

from shardgraph.train.config_loader import SECTIONS

PACKAGES = ("train", "graphs", "graphs.batching", "models", "parallel", "kernels", "encoders")
# For these packages, only some of `__all__` is documented.
DOCUMENTED_EXPORTS = {"graphs.batching": ("Batch", "Shape", "pad_graphs")}
# The other members of an exported class are internal.
DOCUMENTED_MEMBERS = {
    "TrainedModel": (
        *("predict", "predict_file", "predict_pairs", "predict_interval", "compute_contributions"),
        *("evaluate", "embed", "states", "module"),
    ),
    "Ensemble": ("predict", "predict_with_spread", "evaluate", "members"),
    "GraphSet": ("n_node", "n_edge"),
    "GraphTransformer": ("__init__", "__call__", "states"),
    "BlockContext": (
        *("row_mask", "node_mask", "pair_mask", "n_node", "adjacency", "identity", "is_training", "rows"),
        *("gather", "sum_nodes", "multiply_pairs", "mask_pairs", "dropout", "sample_dropout_scales"),
    ),
    "GraphStructure": ("multiply_by_adjacency", "compute_offsets"),
    "Encoding": ("__call__",),
    "FingerprintHead": ("__init__",),
    **dict.fromkeys(
        ("Block", "NodesToPairs", "PairProduct", "PairsToNodes", "Projection", "SwiGLU", "NodeHead", "PairHead"),
        ("__init__", "__call__"),
    ),
    "Callback": ("before_training", "before_step", "after_step", "after_validation", "after_training", "needs_result"),
    "LoopState": ("request_stop",),
    "OptimizerFactory": ("create_optimizer",),
    "FileReader": ("read",),
    "Signature": ("of",),
    "Rows": ("indices", "gather", "sum", "matmul"),
    "Encoder": ("embed", "batch", "apply", "weights"),
}
# For these classes, only some of the fields are documented.
DOCUMENTED_FIELDS = {
    "Dataset": ("schema", "splits"),
    "GraphSet": ("labels",),
    "LoopState": ("config", "total_steps", "progress", "get_params", "log_metrics", "loss", "metrics", "score"),
    "Schema": ("task", "level", "targets", "classes"),
}
CONFIG_SECTION_NAMES = {config_class: name for name, config_class in SECTIONS.items()}
MAX_SIGNATURE_LENGTH = 100


class Entry(NamedTuple):
    """A documented name, such as "fit" or "TrainedModel.predict", and the object that it refers to."""

    name: str
    value: Any


def list_entries(package_name: str) -> Iterator[Entry]:
    """Yields the functions of `shardgraph.<package_name>`, and then its other exports with their members."""
    package = importlib.import_module(f"shardgraph.{package_name}")
    exports = [Entry(name, getattr(package, name)) for name in DOCUMENTED_EXPORTS.get(package_name, package.__all__)]
    exports.sort(key=lambda entry: (not is_function(entry.value), not DOCUMENTED_MEMBERS.get(entry.name), entry.name))
    for export in exports:
        yield export
        for member_name in DOCUMENTED_MEMBERS.get(export.name, ()):
            yield Entry(f"{export.name}.{member_name}", getattr(export.value, member_name))


def is_function(value: Any) -> bool:
    return inspect.ismethod(value) or inspect.isfunction(inspect.unwrap(value))


def parse_definition(value: Any) -> Any:
    """Returns the syntax tree of a function or class, whose annotations are as written on every Python version."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def list_arguments(function: Any) -> list[ast.arg]:
    """Returns the arguments of `function`, without `self` and `cls`."""
    arguments = parse_definition(function).args
    declared = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument for argument in declared if argument and argument.arg not in ("self", "cls")]


def get_argument_descriptions(function: Any) -> dict[str, str]:
    """Returns the `Args:` section of the docstring of `function`, by argument name."""
    docstring = parse(inspect.getdoc(function) or "", DocstringStyle.GOOGLE)
    return {parameter.arg_name.lstrip("*"): parameter.description or "" for parameter in docstring.params}


def format_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    """Returns a Markdown table without its empty columns, or an empty string if there are no `rows`."""
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [
        "| " + " | ".join(" ".join(row[index].split()).replace("|", "\\|") for index in columns) + " |"
        for row in [header, ("---",) * len(header), *rows]
    ]
    return "\n".join(lines) if rows else ""


def format_code(node: ast.expr | None) -> str:
    return f"`{ast.unparse(node)}`" if node else ""


def format_signature(name: str, function: Any) -> str:
    """Returns a code block with the arguments and defaults of `function`. Their types are in the table below it."""
    arguments = parse_definition(function).args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    signature = f"{name.removesuffix('.__init__')}({ast.unparse(arguments)})"
    lines = textwrap.fill(signature, MAX_SIGNATURE_LENGTH, subsequent_indent="    ", break_long_words=False)
    return f"```text\n{lines}\n```"  # `ruff format` would rewrite a block that is marked as Python.


def describe_function(name: str, function: Any) -> Iterator[str]:
    docstring = parse(inspect.getdoc(function) or "", DocstringStyle.GOOGLE)
    descriptions = get_argument_descriptions(function)
    yield format_signature(name, function)
    yield (docstring.description or "").strip()
    rows = [
        (f"`{argument.arg}`", format_code(argument.annotation), descriptions.get(argument.arg, ""))
        for argument in list_arguments(function)
    ]
    yield format_table(("argument", "type", "description"), rows)
    return_type = format_code(parse_definition(function).returns)
    # The section is read from the text, because docstring_parser takes whatever precedes a colon for a type.
    return_section = (inspect.getdoc(function) or "").partition("\nReturns:\n")[2].partition("\n\n")[0]
    if return_type not in ("", "`None`"):
        yield f"**Returns** {return_type}. {' '.join(return_section.split())}".strip()
    for error in docstring.raises:
        yield f"**Raises** `{error.type_name}`. {' '.join((error.description or '').split())}"


def describe_class(cls: type) -> Iterator[str]:
    definition = parse_definition(cls)
    docstring = parse(ast.get_docstring(definition) or "", DocstringStyle.GOOGLE)
    yield (docstring.description or "").strip()
    if section_name := CONFIG_SECTION_NAMES.get(cls):
        yield f"Its fields are the config keys of the section [`{section_name}`](settings.md#{section_name})."
        return
    descriptions = {parameter.arg_name: parameter.description or "" for parameter in docstring.params}
    types = {}
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        for statement, next_statement in pairwise([*definition.body, None]):
            if isinstance(statement, ast.AnnAssign):
                field_name = ast.unparse(statement.target)
                types[field_name] = format_code(statement.annotation)
                if isinstance(next_statement, ast.Expr):
                    descriptions[field_name] = ast.literal_eval(next_statement.value)
    names = DOCUMENTED_FIELDS.get(cls.__name__) or [name for name in types | descriptions if not name.startswith("_")]
    rows = [(f"`{name}`", types.get(name, ""), descriptions.get(name, "")) for name in names]
    is_constructor = not types and any(parameter.args[0] == "param" for parameter in docstring.params)
    yield format_table(("argument" if is_constructor else "attribute", "type", "description"), rows)


def describe_entry(entry: Entry) -> Iterator[str]:
    """Yields the paragraphs of `entry`, some of which may be empty."""
    yield f"{'####' if '.' in entry.name else '###'} `{entry.name}`"
    if inspect.isclass(entry.value):
        yield from describe_class(entry.value)
    elif is_function(entry.value):
        yield from describe_function(entry.name, entry.value)
    elif "." in entry.name:
        yield f"A property. {inspect.getdoc(entry.value) or ''}".strip()
    else:
        yield f"`{entry.value!r}`"


def render_page() -> str:
    """Returns the text of docs/api.md."""
    paragraphs = [
        "# API reference",
        "This page is generated from the docstrings by `make docs`. [Configs and runs](configs.md#python) and the\n"
        "[walk-throughs](walkthroughs.md) have examples. A type such as `Float[Array, 'graphs nodes']` is a jaxtyping\n"
        "annotation, which names the axes of an array.",
    ]
    index_rows = []
    sections = []
    for package_name in PACKAGES:
        qualified_name = f"shardgraph.{package_name}"
        entries = list(list_entries(package_name))
        links = [f"[`{name}`](#{name.lower()})" for name, _ in entries if "." not in name]
        index_rows.append((f"`{qualified_name}`", ", ".join(links)))
        sections += [f"## `{qualified_name}`", inspect.getdoc(importlib.import_module(qualified_name)) or ""]
        for entry in entries:
            sections += describe_entry(entry)
    paragraphs += [format_table(("package", "exports"), index_rows), *sections]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    print(render_page(), end="")
