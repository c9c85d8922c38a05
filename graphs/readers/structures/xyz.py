"""Reads plain and extended XYZ. ASE parses each frame, but does not report which frame is malformed."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.data import chemical_symbols
from ase.io.extxyz import PROPERTY_NAME_MAP, key_val_str_to_dict, read_xyz

from shardgraph.common.errors import InputError, RecordError, quote_text
from shardgraph.graphs.containers.records import ReadOptions, Records
from shardgraph.graphs.readers.shared.file_io import read_lines
from shardgraph.graphs.readers.structures.frames import Frame, pack_frames
from shardgraph.graphs.readers.structures.qm9 import TRAILER_LINE_COUNT, convert_qm9_frame, is_qm9_comment

PLAIN_PROPERTIES = "species:S:1:pos:R:3"
"""The columns of a frame that does not declare them."""
_RESERVED_KEYS = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "stress")}
_MAX_COUNT_DIGITS = 8
_KEY_END = re.compile(r"""[\w)"']\s*=""")
NESTED_LIST = r"\[\s*\[[^=]*?\]\s*\]"
"""Matches a matrix that is written by rows, which the format allows and ASE does not parse."""
_VOIGT_STRESS = re.compile(r'(?<!\S)stress(?=\s*=\s*"\s*(?:[^\s"]+\s+){5}[^\s"]+\s*")')


def read(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields the frames at `path`. Frame properties are graph fields, and per-atom arrays are node fields."""
    frames = (Frame(location, _try_parse_frame(lines), "".join(lines)) for location, lines in _split_frames(path))
    return pack_frames(frames, options)


def count_records(path: Path) -> int:
    """Returns the number of frames in the file at `path`."""
    return sum(1 for _ in _split_frames(path))


def is_plain_comment(line: str) -> bool:
    """Returns whether the second `line` of a frame is free text instead of key=value pairs."""
    return not _KEY_END.search(line)


def _split_frames(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and the lines of each frame. Blank lines are skipped, except as a frame's comment."""
    numbered_lines = enumerate(read_lines(path), start=1)
    nonblank_lines = (item for item in numbered_lines if item[1].strip())
    location = None
    for frame_number, (line_number, count_line) in enumerate(nonblank_lines, start=1):
        count_text = count_line.strip()
        if not _is_atom_count(count_text):
            context = f", after the atoms that {location} declares" if location else ""
            raise InputError(
                f"line {line_number} of {path.name} must be the atom count of a frame{context}, "
                f"but is {quote_text(count_text)}."
            )
        location = f"frame {frame_number} (line {line_number}) of {path.name}"
        _, comment = next(numbered_lines, (0, ""))
        atom_lines = []
        for _, line in islice(nonblank_lines, int(count_text)):
            if _is_atom_count(line.strip()):
                break
            atom_lines.append(line)
        if len(atom_lines) < int(count_text):
            raise InputError(f"{location} is truncated: it declares {count_text} atoms, but has {len(atom_lines)}.")
        if is_qm9_comment(comment):
            trailer = [line for _, line in islice(nonblank_lines, TRAILER_LINE_COUNT)]
            comment, *atom_lines = convert_qm9_frame(comment, atom_lines, trailer)
        yield location, [count_line, comment, *atom_lines]
    if location is None:
        raise InputError(f"{path.name} has no frames.")


def _is_atom_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_COUNT_DIGITS


def _try_parse_frame(lines: list[str]) -> Atoms | str:
    try:
        return _parse_frame(*lines)
    except RecordError as error:
        return str(error)
    except KeyError as error:
        return f"{error} is not a chemical symbol"
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, OSError) as error:
        return f"not a valid XYZ frame: {error}"


def _parse_frame(count_line: str, comment: str, *atom_lines: str) -> Atoms:
    info = _parse_comment(comment.strip())
    properties = info["Properties"] = str(info.get("Properties", PLAIN_PROPERTIES))
    rows = [line.split() for line in atom_lines]
    column_count = sum(map(int, properties.split(":")[2::3]))
    names = {PROPERTY_NAME_MAP.get(name, name) for name in properties.split(":")[::3]}
    if "pos" not in names or names.isdisjoint(("species", "Z")):
        raise RecordError(f"Properties is {quote_text(properties)}, but must have pos, and species or Z")
    if not rows:
        return Atoms()
    for index, row in enumerate(rows):
        # Plain XYZ may have further columns, which have no names.
        if len(row) < column_count or (len(row) > column_count and properties != PLAIN_PROPERTIES):
            problem = "the frame is truncated" if len(row) < column_count else "the frame has undeclared columns"
            raise RecordError(f"{problem}: atom {index} has {len(row)} values, but needs {column_count}")
        if row[0].isdigit() and properties.startswith("species:"):
            row[0] = chemical_symbols[int(row[0])]
    text = "\n".join([count_line.strip(), "parsed", *map(" ".join, rows), ""])
    return next(read_xyz(io.StringIO(text), 0, properties_parser=lambda _: info))


def _parse_comment(line: str) -> dict[str, Any]:
    """Returns the properties in the comment `line`. ASE would ignore a `lattice` or a `PBC` for its letter case."""
    if is_plain_comment(line):
        return {"comment": line} if line else {}
    line = (
        re.sub(NESTED_LIST, lambda match: "{" + re.sub(r"[][]", "", match[0]) + "}", line)
        if "_JSON" not in line
        else line
    )
    # Under this name, ASE accepts only 9 components.
    line = _VOIGT_STRESS.sub("STRESS", line)
    info = {_RESERVED_KEYS.get(key.lower(), key): value for key, value in key_val_str_to_dict(line).items()}
    if "Lattice" in info:
        info["Lattice"] = info["Lattice"].reshape((3, 3), order="F")
    if isinstance(info.get("pbc"), str):
        flags = info["pbc"].upper().replace(",", " ").split()
        if len(flags) != 3 or not set(flags) <= {"T", "F", "TRUE", "FALSE"}:
            raise RecordError(f'pbc is {quote_text(info["pbc"])}, but must be three flags, such as "T T F"')
        info["pbc"] = [flag.startswith("T") for flag in flags]
    return info
