"""Reads an edge list, which has two node ids and an optional weight on each line."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from shardgraph.common.errors import InputError, quote_text
from shardgraph.graphs.containers.column import is_number
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.files.edge_table import convert_table
from shardgraph.graphs.readers.shared.column_roles import (
    ENDPOINT_NAMES,
    are_node_ids,
    is_graph_id_name,
    is_row_key_name,
    match_endpoint_names,
)
from shardgraph.graphs.readers.shared.delimiter import DELIMITERS, detect_delimiter
from shardgraph.graphs.readers.shared.file_io import make_line_locator, read_lines
from shardgraph.graphs.readers.shared.id_columns import NUMERIC_ID
from shardgraph.graphs.readers.tabular.header_detection import SAMPLE_ROW_COUNT
from shardgraph.graphs.sources.formats import DELIMITED_SUFFIXES, get_format_suffix

_INTEGER = r"\d++(?:\.\d*e\+\d+|\.0*+)?"
# The quantifiers are possessive: a comma can be a delimiter or a decimal mark, so backtracking would be exponential.
_NUMERIC_EDGE = re.compile(rf"{_INTEGER}\s*[\s,;]\s*{_INTEGER}(\s*[\s,;]\s*[-+.,\de]++)*+")
# A comma is the delimiter only after the first id, or after a name such as "node 1": in "1 2 0,5" it is a decimal mark.
_COMMA_DELIMITED_LINE = re.compile(r'"[^"]*+"\s*,|[^\s,]*+\s*,|[^\d,]++1?,\D')
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|REF!|VALUE!|NUM!|NAME\?|NULL!)")
_MAX_ATTRIBUTE_CHARACTERS = 10_000
_TABLE_SAMPLE_LINE_COUNT = 10
_MIN_EDGE_COUNT = 8
"""With at most this many edges, a line can resemble a size line or a title by coincidence."""

type _Line = tuple[int, str]
"""The number and the text of a line."""


class _Header(NamedTuple):
    title_lines: Sequence[_Line] = ()
    """The lines above the header, or above the first edge if there is no header."""
    text: str = ""
    """The line of the header. It is empty if there is none, or if it is in a comment."""
    names: Sequence[str] = ()
    """The column names, if the file has any."""
    endpoint_indices: Sequence[int] = (0, 1)


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the graph at `path`. Any values beside the two endpoints become edge fields."""
    lines = list(_read_data_lines(path, options))
    if not lines:
        raise InputError(f"{path.name} is empty.")
    header = _find_header(lines, path) if options.version >= 2 else _find_standard_header(lines)
    notes = [f"not an edge: line {number} of {path.name}, {quote_text(text)}" for number, text in header.title_lines]
    edge_lines = lines[len(header.title_lines) + bool(header.text) :]
    if options.version >= 2:
        edge_lines = [line for line in edge_lines if line[1] != header.text]  # Concatenating files repeats the header.
        if edge_lines and _is_size_line(edge_lines, path, has_header=bool(match_endpoint_names(header.names))):
            notes.append(f"not an edge: line {edge_lines.pop(0)[0]} of {path.name}, the numbers of nodes and edges")
        if not header.names:
            _check_first_edge(edge_lines, path)
        elif not match_endpoint_names(header.names):
            notes.append(f"header: {quote_text(header.text)} in {path.name}")

    first_text = edge_lines[0][1] if edge_lines else header.text
    delimiter = _detect_delimiter(header.text or first_text)
    if options.version >= 2 and not (delimiter and delimiter in first_text):
        delimiter = _detect_delimiter(first_text)
    names = list(header.names) or _make_column_names(max(len(_split_line(first_text)), 2))
    format_location = make_line_locator((line_number for line_number, _ in edge_lines), path)
    rows = [_parse_edge(text, delimiter, names, format_location(row)) for row, (_, text) in enumerate(edge_lines)]
    table = Table.from_rows(rows, format_location) if rows else Table(names, [()] * len(names), 0, format_location)
    endpoint_names = [names[index] for index in header.endpoint_indices]
    if not set(endpoint_names) <= set(table.names):
        raise InputError(f"The lines of {path.name} have fewer values than its header, {quote_text(header.text)}.")
    endpoint_indices = list(map(table.names.index, endpoint_names))
    records = convert_table(replace(table, decimal_comma=delimiter == ";"), endpoint_indices, path, options)
    yield replace(records, notes=(*notes, *records.notes))


def is_edge_list(path: Path, options: ReadOptions) -> bool:
    """Returns whether `path` has the suffix of delimited text, but holds an edge list instead of a table.

    It then has rows of numbers that start with two integers and no header, or a space-delimited header of endpoints.
    """
    if get_format_suffix(path) not in DELIMITED_SUFFIXES:
        return False
    texts = [text for _, text in islice(_read_data_lines(path, options), _TABLE_SAMPLE_LINE_COUNT)]
    if texts and all(map(_NUMERIC_EDGE.fullmatch, texts[:3])):
        return True
    if options.version < 2 or len(texts) < 2 or max(map(len, texts)) > _MAX_ATTRIBUTE_CHARACTERS:
        return False
    rows = list(map(_split_line, texts))
    if not any(delimiter in text for text in texts for delimiter in DELIMITERS):
        is_table_header = "smiles" in texts[0].casefold() or len(rows[0]) != len(rows[1])
        if not is_table_header and match_endpoint_names(rows[0]):
            return True
    title_rows = list(takewhile(lambda cells: not _has_numeric_ids(cells), rows))
    body = rows[len(title_rows) :]
    delimiter = _detect_delimiter(texts[-1])
    return (
        len(body) > 2
        and all(all(map(is_number, cells)) and _has_integer_ids(cells) for cells in body)
        and not (
            delimiter and any(len(_split_values(text, delimiter)) >= len(body[0]) for text in texts[: len(title_rows)])
        )
    )


def _find_standard_header(lines: Sequence[_Line]) -> _Header:
    names = _split_line(lines[0][1])
    return _Header((), lines[0][1], names) if tuple(map(normalize_name, names[:2])) in ENDPOINT_NAMES else _Header()


def _find_header(lines: Sequence[_Line], path: Path) -> _Header:
    """Finds the title and the header at the start of `lines`."""
    rows = [_split_line(text) for _, text in lines[:SAMPLE_ROW_COUNT]]
    text_rows = list(takewhile(lambda cells: not _has_numeric_ids(cells), rows))
    for index, names in enumerate(text_rows):
        # Below the first line, edges between words such as "start" and "end" must not be taken for a header.
        endpoint_indices = match_endpoint_names(names)
        is_below_edge = index and len(text_rows) > index + 1 and len(rows[index - 1]) == len(names)
        if endpoint_indices and not is_below_edge:
            ids = {cell for cells in rows[index + 1 :] if cells != names for cell in cells}
            fits_edges = all(len(cells) <= len(names) for cells in rows[index + 1 : index + 2])
            is_sentence = len(rows) > index + 1 and len(rows[index + 1]) <= max(endpoint_indices)
            if fits_edges and not is_sentence and not are_node_ids([names[i] for i in endpoint_indices], ids):
                return _Header(lines[:index], lines[index][1], names, endpoint_indices)

    line_count = _count_lines_above_numbers(rows, len(text_rows))
    if not line_count:
        return _find_commented_header(path, len(rows[0]))
    names = rows[line_count - 1]
    text = lines[line_count - 1][1]
    has_same_delimiter = _detect_delimiter(text) == _detect_delimiter(lines[line_count][1])
    if not (has_same_delimiter and len(set(names)) == len(names) == len(rows[line_count])):
        return _Header(lines[:line_count])
    indices = [index for index, name in enumerate(names) if not is_row_key_name(name)]
    return _Header(lines[: line_count - 1], text, names, indices[:2] if len(indices) > 1 else (0, 1))


def _count_lines_above_numbers(rows: Sequence[list[str]], text_row_count: int) -> int:
    """Returns the number of leading `rows` that are text, above numeric ids or above a numerical third column."""
    body = rows[text_row_count:]
    if text_row_count and len(body) > 1 and all(map(_has_numeric_ids, body[:-1])):
        # A line such as "root 1" may be an edge, which `drop_summary_rows` decides.
        edge_rows = [cells for cells in rows[:text_row_count] if len(cells) == len(body[-2])]
        return 0 if any(is_number(cell) for cells in edge_rows for cell in cells[:2]) else text_row_count
    if len(rows) > 2 and all(len(cells) > 2 for cells in rows) and all(is_number(cells[2]) for cells in rows[1:]):
        is_edge = any(map(is_number, rows[0])) or any({*rows[0][:2]} & {*cells[:2]} for cells in rows[1:])
        return 0 if is_edge else 1
    return 0


def _check_first_edge(lines: Sequence[_Line], path: Path) -> None:
    """Raises `InputError` if the first of `lines`, in a file without a header, could be a title or a header."""
    line_number, text = lines[0]
    cells = _split_line(text)
    other_rows = [_split_line(text) for _, text in lines[1:SAMPLE_ROW_COUNT]]
    if len(other_rows) > 1 and len(cells) > max(map(len, other_rows)):
        cause = "has more values than the lines below it"
    elif len(lines) > _MIN_EDGE_COUNT and not _has_numeric_ids(other_rows[0]) and _is_only_isolated_edge(lines):
        cause = "joins two ids that occur nowhere else"
    else:
        return
    raise InputError(
        f"line {line_number} of {path.name} {cause}: {quote_text(text)}. "
        "Start it with # if it is not an edge, or else add the header: source target."
    )


def _is_only_isolated_edge(lines: Sequence[_Line]) -> bool:
    """Returns whether the first of `lines`, and no other, is an edge between two nodes that have no other edge."""
    delimiter = _detect_delimiter(lines[1][1])
    edges = [_split_values(text, delimiter)[:2] for _, text in lines]
    degrees = Counter(chain.from_iterable(edges))
    is_isolated = (all(degrees[node_id] == 1 for node_id in edge) for edge in edges)
    return next(is_isolated) and not any(is_isolated)


def _find_commented_header(path: Path, width: int) -> _Header:
    """Returns the header in a leading comment, such as "# graph_id src dst", if it changes the default columns."""
    comments = takewhile(lambda text: text.startswith(("#", "%")), islice(read_lines(path), SAMPLE_ROW_COUNT))
    for comment in comments:
        names = _split_line(comment.strip("#% \n"))
        indices = match_endpoint_names(names) if len(names) == width else []
        if indices and (indices != [0, 1] or any(map(is_graph_id_name, names))):
            return _Header((), "", names, indices)
    return _Header()


def drop_size_row(table: Table, endpoint_indices: Sequence[int], path: Path) -> tuple[Table, tuple[str, ...]]:
    """Returns the edges of `table` without a first row that holds the numbers of nodes and edges, and a note for it."""
    sources, targets = (table.get_column(index).cells for index in endpoint_indices)
    edge_count = table.row_count - 1
    # This test spares nearly every table the conversion to lines.
    if edge_count < 1 or not {str(edge_count * factor // 2) for factor in (1, 2, 4)} & {sources[0], targets[0]}:
        return table, ()
    lines = [(row, f"{source}\t{target}") for row, (source, target) in enumerate(zip(sources, targets, strict=True))]
    if not _is_size_line(lines, path, has_header=True):
        return table, ()
    note = f"not an edge: {table.format_location(0)}, the numbers of nodes and edges"
    return table.take(range(1, table.row_count)), (note,)


def _is_size_line(lines: Sequence[_Line], path: Path, *, has_header: bool) -> bool:
    """Returns whether the first of `lines` holds the node count and the edge count of the others.

    Raises:
        InputError: It holds those counts, but they are also plausible node ids, and `has_header` is False.
    """
    cells = _split_line(lines[0][1])
    edge_count = len(lines) - 1
    if edge_count < 2 or len(cells) not in (2, 3) or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    values = list(map(int, cells))
    # A count of undirected edges may be half or twice the number of lines.
    edge_counts = (edge_count, edge_count / 2, edge_count * 2) if edge_count > _MIN_EDGE_COUNT else (edge_count,)
    if not any(value in edge_counts for value in values):
        return False
    delimiter = _detect_delimiter(lines[1][1])
    ids = {cell.strip('" ') for _, text in lines[1:] for cell in text.split(delimiter)[:2]}
    are_numbers = all(map(NUMERIC_ID.fullmatch, ids))
    max_id = max(float(text.replace(",", ".")) for text in ids) if are_numbers else -1

    def is_node_count(value: int) -> bool:
        return value == len(ids) or value >= max(max_id, len(ids))

    if len(values) == 3 and values[2] in edge_counts and values[0] == values[1] and is_node_count(values[0]):
        return True
    is_edges_last = values[1] in edge_counts and is_node_count(values[0])
    if not (is_edges_last or (values[0] in edge_counts and values[1] == len(ids))):
        return False
    if max(values[:2]) > max_id + 1 and len(ids) in values and edge_count > _MIN_EDGE_COUNT:
        return True
    if has_header:
        return False
    raise InputError(
        f"line {lines[0][0]} of {path.name}: {quote_text(lines[0][1])} could be an edge, or the numbers of nodes and "
        "edges. Start it with # if it is not an edge, or else add the header: source target."
    )


def _has_numeric_ids(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(map(NUMERIC_ID.fullmatch, cells[:2]))


def _has_integer_ids(cells: Sequence[str]) -> bool:
    return _has_numeric_ids(cells) and all(float(cell.replace(",", ".")).is_integer() for cell in cells[:2])


def _detect_delimiter(text: str) -> str | None:
    """Returns the delimiter of the line `text`, or None for whitespace."""
    values_text = text.partition("{")[0]
    default_delimiter = "," if _COMMA_DELIMITED_LINE.match(values_text) else None
    return detect_delimiter([values_text], ";\t") or default_delimiter


def _split_line(text: str) -> list[str]:
    return _split_values(text.partition("{")[0], _detect_delimiter(text))


def _split_values(text: str, delimiter: str | None) -> list[str]:
    return [cell.strip('" ') for cell in text.rstrip(f"{delimiter or ''} ").split(delimiter)]


def _make_column_names(column_count: int) -> list[str]:
    names = ["source", "target", "weight", *(f"column {index + 1}" for index in range(3, column_count))]
    return names[:column_count]


def _read_data_lines(path: Path, options: ReadOptions) -> Iterator[_Line]:
    """Yields each line of `path` that is neither empty nor a comment."""
    for line_number, line in enumerate(read_lines(path), start=1):
        text = line.strip()
        is_comment = text.startswith(("#", "%")) and not (options.version >= 2 and _SPREADSHEET_ERROR.match(text))
        if text.strip(",;") and not is_comment:
            yield line_number, text


def _parse_edge(text: str, delimiter: str | None, names: list[str], location: str) -> dict[str, Any]:
    """Returns the fields of the line `text`, including the dict of attributes that NetworkX appends."""
    values_text, brace, attributes_text = text.partition("{")
    cells = _split_values(values_text, delimiter)
    if not 2 <= len(cells) <= len(names):
        raise InputError(f"{location} has {len(cells)} value(s), but the first edge has {len(names)}.")
    row: dict[str, Any] = dict(zip(names, cells, strict=False))
    if brace:
        try:
            attributes = ast.literal_eval((brace + attributes_text)[:_MAX_ATTRIBUTE_CHARACTERS])
            row = {str(name): value for name, value in attributes.items()} | row
        except (ValueError, SyntaxError, AttributeError, TypeError, RecursionError, MemoryError):
            raise InputError(f"{location}: the text after the two nodes is not a dict of literals.") from None
    return row
