"""Lists and counts the invalid records, and decides whether they may be skipped."""

from collections import Counter
from dataclasses import dataclass

from shardgraph.common.errors import InputError
from shardgraph.graphs.containers.column import Column
from shardgraph.graphs.containers.records import Records
from shardgraph.graphs.labels.splits import SPLIT_BY_ALIAS, SPLITS


@dataclass(frozen=True)
class Rejection:
    """An invalid record. The field names are keys of `inspect --json`."""

    origin: str
    """The location of the record, such as "line 12 of my.csv"."""
    reason: str
    """The error message."""

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


def list_rejections(records: Records) -> list[Rejection]:
    """Returns a `Rejection` for each of `records` that has an error."""
    return [Rejection(records.table.format_location(row), error) for row, error in enumerate(records.errors) if error]


def check_rejections(rejections: list[Rejection], records: Records, max_fraction: float) -> None:
    """Raises `InputError` unless `rejections` are molecules, and at most `max_fraction` of `records` but not all.

    Tables of molecules commonly have a few that RDKit rejects. Any other invalid record indicates a bug upstream.
    """
    record_count = len(records.errors)
    rejected_count = len(rejections)
    if record_count == 0:
        raise InputError("The data has no records.")
    if rejections and records.smiles_column is None:
        totals = f" Of the {record_count:,} records, {rejected_count:,} are invalid." if rejected_count > 1 else ""
        raise InputError(f"{rejections[0]}.{totals}")
    if rejected_count == record_count or rejected_count > max_fraction * record_count:
        is_table = records.format == "SMILES"
        location = f" in {records.smiles_column!r}" if is_table else ""
        remedy = "Check --data.smiles_column" if is_table else "Check the file"
        if rejected_count < record_count:
            remedy += ", or raise --data.max_rejected to skip them"
        raise InputError(
            f"{rejected_count:,} of {record_count:,} rows have no valid molecule{location}. "
            f"The first is {rejections[0]}. {remedy}."
        )


def count_skipped_records(records: Records, split_column: Column | None) -> dict[str, int]:
    """Returns the number of invalid `records` in each split of `split_column`, and in "all"."""
    rows = [row for row, error in enumerate(records.errors) if error]
    names = [split_column.cells[row].casefold() for row in rows if split_column]
    counts = Counter(SPLIT_BY_ALIAS.get(name, name) for name in names if name)
    return dict.fromkeys(SPLITS, 0) | counts | {"all": len(rows)}
