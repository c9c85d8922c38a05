"""Converts the XYZ dialect in which QM9 is published to extended XYZ."""

import json
import re
from collections.abc import Sequence

TRAILER_LINE_COUNT = 3
"""The frequencies, the SMILES and the InChI follow the atoms."""
_PROPERTY_NAMES = ("A", "B", "C", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv")
_COMMENT = re.compile(rf"gdb\s+\d+(?:\s+[-+.\d][^\s=]*){{{len(_PROPERTY_NAMES)}}}\s*")


def is_qm9_comment(line: str) -> bool:
    """Returns whether the second `line` of a frame has QM9's tag, index and properties."""
    return bool(_COMMENT.fullmatch(line))


def convert_qm9_frame(comment: str, atom_lines: Sequence[str], trailer: Sequence[str]) -> list[str]:
    """Returns the comment line and the atom lines, with named values and without Mathematica's exponents (1.5*^-6)."""
    comment, *atom_lines = (line.replace("*^", "e") for line in (comment, *atom_lines))
    _, index, *values = comment.split()
    items = ["Properties=species:S:1:pos:R:3:mulliken_charge:R:1", f"name=gdb_{index}"]
    items += [f"{name}={value}" for name, value in zip(_PROPERTY_NAMES, values, strict=True)]
    if len(trailer) == TRAILER_LINE_COUNT:
        frequencies, smiles, inchi = (line.split() for line in trailer)
        texts = {"frequencies": " ".join(frequencies), "smiles": smiles[0], "inchi": inchi[0]}
        items += [f"{name}={json.dumps(text)}" for name, text in texts.items()]
    return [" ".join(items) + "\n", *atom_lines]
