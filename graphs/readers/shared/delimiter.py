"""Detects the delimiter of tables, feature matrices and edge lists."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

DELIMITERS = ",;\t|"
_TEXT_IN_VALUE = re.compile(r'"[^"]*"|(?<=\d),(?=\d)|,(?= )')
"""Quoted text, and the commas of values such as "1,5" and "dose, mg"."""


def detect_delimiter(lines: Sequence[str], candidates: str = DELIMITERS, *, has_header: bool = False) -> str | None:
    """Returns the candidate that splits the most rows into the same number of cells, or None if none splits them.

    `csv.Sniffer` is not used, because it is misled by decimal commas, titles and rows with missing cells.

    Args:
        lines: Non-empty lines from the start of a file.
        candidates: The possible delimiters, in order of precedence.
        has_header: Whether the first line is known to be the header, which then sets the number of cells.
    """
    scores: dict[str, tuple[int, int, int]] = {}
    for delimiter in candidates:
        rows = _parse_rows(lines, delimiter)
        if not rows:
            continue
        row_counts = Counter(map(len, rows))
        width = len(rows[0]) if has_header else max(row_counts, key=lambda width: (row_counts[width], width))
        if width > 1:
            # A tie goes to the most occurrences outside values: in the first row, and then in all rows.
            texts = (_TEXT_IN_VALUE.sub("", delimiter.join(row)) for row in rows if len(row) == width)
            occurrences = [text.count(delimiter) for text in texts]
            scores[delimiter] = row_counts[width], occurrences[0], sum(occurrences)
    return max(scores, key=scores.__getitem__, default=None)


def _parse_rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Returns the rows of `lines` up to the first parse error, which is reported when the file is read."""
    rows = []
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            rows.append(row)
    return rows
