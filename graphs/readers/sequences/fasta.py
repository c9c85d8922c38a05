"""Reads FASTA, in which each sequence may be followed by its structure in dot-bracket notation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.containers.table import Table, normalize_name
from shardgraph.graphs.readers.sequences.records import SEQUENCE_COLUMN_NAMES, SequenceTable, read_sequence_tables
from shardgraph.graphs.readers.shared.file_io import make_line_locator, read_lines, split_into_chunks

_BPRNA_HEADER = "#Name:"
_STRUCTURE_START = re.compile(r"[.,:_~]*[(\[{<]|[.,:_~]+(?:\s|$)")
# In a wrapped structure, a line may start with the closing bracket >.
_STRUCTURE_CONTINUATION = re.compile(r">+(?:$|[][.,:_~(){}<])")
# RNAfold appends the free energy.
_ENERGY_SUFFIX = re.compile(r"\s\(\s*[-+]?\d[\d.]*\s*\)$")
_HEADER_FIELD = re.compile(r"(?:^|[\s|\[])([A-Za-z_]\w*)=([^\s|\]]*)")


@dataclass
class _Entry:
    """The lines of one record."""

    line_number: int
    header: str | None
    sequence_lines: list[str] = field(default_factory=list)
    structure_lines: list[str] = field(default_factory=list)
    sequence_length: int = 0
    structure_length: int = 0

    @property
    def has_incomplete_structure(self) -> bool:
        return 0 < self.structure_length < self.sequence_length

    def add_line(self, line: str) -> None:
        if self.structure_lines or (self.sequence_lines and _STRUCTURE_START.match(line)):
            self.structure_lines.append("".join(_ENERGY_SUFFIX.sub("", line).split()))
            self.structure_length += len(self.structure_lines[-1])
        else:
            self.sequence_lines.append("".join(line.split()))
            self.sequence_length += len(self.sequence_lines[-1])

    def find_error(self) -> str | None:
        if self.header is None and not self.structure_lines:
            return "the sequence has no header. A FASTA record starts with a line such as >name"
        if self.structure_lines and self.structure_length != self.sequence_length:
            return (
                f"the dot-bracket structure has {self.structure_length:,} characters, but the sequence has "
                f"{self.sequence_length:,}"
            )
        return None


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the sequences at `path`, with the fields `id` and `description`, and each KEY=VALUE of their headers."""
    chunks = split_into_chunks(_parse_entries(path), lambda entry: entry.sequence_length)
    return read_sequence_tables((_build_table(entries, path, options) for entries in chunks), options)


def _parse_entries(path: Path) -> Iterator[_Entry]:
    entry = None
    for line_number, line in enumerate(map(str.strip, read_lines(path)), start=1):
        if not line or (line[0] in ";#" and not line.startswith(_BPRNA_HEADER)):
            continue
        is_continuation = entry and entry.has_incomplete_structure and _STRUCTURE_CONTINUATION.match(line)
        is_header = line[0] in ">#" and not is_continuation
        is_complete = entry is None or 0 < entry.sequence_length == entry.structure_length
        if is_header or is_complete:
            if entry:
                yield entry
            entry = _Entry(line_number, line.removeprefix(_BPRNA_HEADER).removeprefix(">") if is_header else None)
        if entry and not is_header:
            entry.add_line(line)
    if entry:
        yield entry


def _build_table(entries: Sequence[_Entry], path: Path, options: ReadOptions) -> SequenceTable:
    rows = []
    for entry in entries:
        name, description = [*(entry.header or "").split(maxsplit=1), "", ""][:2]
        row = {"id": name} | ({"description": description.strip()} if description else {})
        row[options.sequence_column or SEQUENCE_COLUMN_NAMES[0]] = "".join(entry.sequence_lines)
        row |= {key: value for key, value in _HEADER_FIELD.findall(entry.header or "") if key not in row}
        rows.append(row)
    # The structure has no name in the file, so it is the target that the headers do not provide.
    header_keys = {normalize_name(key) for row in rows for key in row}
    structure_name = next((name for name in options.targets if normalize_name(name) not in header_keys), "structure")
    for row, entry in zip(rows, entries, strict=True):
        if entry.structure_lines:
            row[structure_name] = "".join(entry.structure_lines)
    table = Table.from_rows(rows, make_line_locator((entry.line_number for entry in entries), path))
    return SequenceTable(table, errors=[entry.find_error() for entry in entries])
