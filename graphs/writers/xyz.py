"""Writes atomic structures with their predictions as extended XYZ. The text of an XYZ input is retained as it is."""

import gzip
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase.io.extxyz import write_xyz
from ase.stress import voigt_6_to_full_3x3_stress

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.column import convert_to_text
from shardgraph.graphs.containers.table import Table
from shardgraph.graphs.prediction_inputs import OMITTED, PredictionInputs
from shardgraph.graphs.readers.structures.frames import PER_ATOM_RESULTS, get_stored_results
from shardgraph.graphs.readers.structures.xyz import NESTED_LIST, PLAIN_PROPERTIES, is_plain_comment
from shardgraph.graphs.sources.formats import is_gzip
from shardgraph.graphs.writers.output_path import OutputPath, replace_output

_QUOTED_TEXT = r""""(?:\\.|[^"\\])*"|'[^']*'|\{[^}]*\}|\[[^]]*\]"""
_PROPERTY = re.compile(rf"""(?:(?P<key>[^\s="']+)\s*=\s*)?(?P<value>{NESTED_LIST}|{_QUOTED_TEXT}|\S+)""")
_VOIGT_SIZE = 6
_COMPONENT_NAME = re.compile(r"(.+)_(\d+)")

type Columns = Mapping[str, np.ndarray]


@contextmanager
def open_frame_writer(output: OutputPath) -> Iterator[Callable[[PredictionInputs, Sequence[Columns]], None]]:
    """Yields `append_frames(inputs, group_columns)`, and replaces `output` if the block succeeds.

    `group_columns` has the output columns of each of `inputs.groups`. Those of graphs become frame properties, and
    those of nodes become per-atom arrays. Columns such as pred_forces_0 to pred_forces_2 become one vector.
    """
    open_file: Any = gzip.open if is_gzip(Path(output)) else open
    with replace_output(output) as path, open_file(path, "xt", encoding="utf-8", errors="backslashreplace") as file:
        yield lambda inputs, group_columns: file.writelines(_format_frames(inputs, group_columns))


def _format_frames(inputs: PredictionInputs, group_columns: Sequence[Columns]) -> Iterator[str]:
    records = inputs.records
    if records.frames is None:
        raise InputError(f"An XYZ output requires atomic structures, but the input is {records.format}. Write .csv.")
    vectors: dict[str, dict[str, np.ndarray]] = {"graph": {}, "node": {}}
    for group, columns in zip(inputs.groups, group_columns, strict=True):
        if group.item_type not in vectors:
            raise InputError("An XYZ output cannot hold predictions for pairs. Write .csv.")
        vectors[group.item_type] |= _join_components(columns)
    warnings = _collect_warnings(inputs)
    graph_index = node_offset = 0
    for row, (source, error) in enumerate(zip(records.frames, inputs.errors, strict=True)):
        if error == OMITTED:
            continue
        if source is None:
            yield f"0\nProperties={PLAIN_PROPERTIES} error={_quote_value(error or '')}\n"
            continue
        text = source if isinstance(source, str) else _format_atoms(source, records.table, row)
        if error:
            yield _extend_frame(text, {"error": np.array([error])}, {})
            continue
        node_count = int(inputs.graphs.n_node[graph_index])
        properties = {name: values[graph_index] for name, values in vectors["graph"].items()}
        properties |= {"warning": np.array([warnings[row]])} if row in warnings else {}
        arrays = {name: values[node_offset:][:node_count] for name, values in vectors["node"].items()}
        yield _extend_frame(text, properties, arrays)
        graph_index += 1
        node_offset += node_count


def _collect_warnings(inputs: PredictionInputs) -> dict[int, str]:
    """Returns a warning by the row of each record that has one."""
    if inputs.warnings is None:
        return {}
    rows = inputs.records.valid_rows.repeat(inputs.parsed_graphs.n_item)
    return {row: warning for row, warning in zip(rows.tolist(), inputs.warnings, strict=True) if warning}


def _join_components(columns: Columns) -> dict[str, np.ndarray]:
    """Returns `columns` as matrices, in which NAME_0, NAME_1 and so on are joined as NAME."""
    vectors: dict[str, list[np.ndarray]] = {}
    for name, values in columns.items():
        match = _COMPONENT_NAME.fullmatch(name)
        is_vector = match and f"{match[1]}_1" in columns and match[1] not in columns
        if match and is_vector and int(match[2]) == len(vectors.get(match[1], ())):
            name = match[1]
        vectors.setdefault(name, []).append(values)
    return {re.sub(r"""[\s:="'\\{}[\]]""", "_", name): np.stack(parts, axis=1) for name, parts in vectors.items()}


def _format_atoms(atoms: Any, table: Table, row: int) -> str:
    """Returns `atoms` as a frame, with the fields that `row` of `table` adds, such as those of a table of labels."""
    frame = atoms.copy()
    results = get_stored_results(atoms)
    frame.arrays |= {name: np.asarray(values) for name, values in results.items() if name in PER_ATOM_RESULTS}
    fields = {name: cells[row] for name, cells in zip(table.names, table.cells, strict=True) if name}
    frame.info = {name: value for name, value in fields.items() if value not in (None, "")} | frame.info
    if len(np.ravel(stress := frame.info.get("stress", ()))) == _VOIGT_SIZE:
        frame.info["stress"] = voigt_6_to_full_3x3_stress(stress)
    text = io.StringIO()
    write_xyz(text, frame)
    return text.getvalue()


def _quote_value(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", " ".join(text.split())) + '"'


def _format_values(values: np.ndarray) -> str:
    return " ".join("_".join(convert_to_text(value).split()) or "_" for value in values)


def _extend_frame(text: str, properties: Columns, arrays: Columns) -> str:
    """Returns the frame `text` with `properties` and `arrays`. An input of the same name gets the prefix "input_"."""
    count_line, comment, *atom_lines = text.removesuffix("\n").split("\n")
    if is_plain_comment(comment):
        comment = f"comment={_quote_value(comment)}" if comment.strip() else ""
    matches = list(_PROPERTY.finditer(comment))
    declaration = next((match for match in matches if (match["key"] or "").lower() == "properties"), None)
    fields = (declaration["value"].strip("\"'") if declaration else PLAIN_PROPERTIES).split(":")
    if arrays:
        rows = [line.split() for line in atom_lines]
        if unnamed_count := max(map(len, rows)) - sum(map(int, fields[2::3])):
            fields += ["unnamed", "S", str(unnamed_count)]
            width = max(map(len, rows))
            atom_lines = [line + " _" * (width - len(row)) for line, row in zip(atom_lines, rows, strict=True)]
        fields[::3] = _rename_collisions(fields[::3], arrays)
    for name, values in arrays.items():
        fields += [name, "R" if values.dtype.kind == "f" else "S", str(values.shape[1])]
        atom_lines = [f"{line.rstrip()} {_format_values(row)}" for line, row in zip(atom_lines, values, strict=True)]

    matches = [match for match in matches if match is not declaration]
    keys = _rename_collisions([match["key"] or "" for match in matches], properties)
    items = [f"Properties={':'.join(fields)}"]
    items += [f"{key}={match['value']}" if key else match[0] for key, match in zip(keys, matches, strict=True)]
    for name, values in properties.items():
        value = " ".join(map(convert_to_text, values))
        items.append(f"{name}={value if values.dtype.kind == 'f' and len(values) == 1 else _quote_value(value)}")
    return "\n".join([count_line, " ".join(items), *atom_lines, ""])


def _rename_collisions(names: Sequence[str], outputs: Columns) -> list[str]:
    def rename(name: str) -> str:
        while name in outputs or name in names:
            name = f"input_{name}"
        return name

    return [rename(name) if name in outputs else name for name in names]
