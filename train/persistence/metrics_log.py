"""The rows of a run's metrics.jsonl."""

import json
from contextlib import suppress
from typing import Any

from shardgraph.train.persistence.storage import Storage

METRICS_FILE = "metrics.jsonl"
SUPERSEDED_METRICS_FILE = "metrics-superseded.jsonl"


def read_rows(storage: Storage, name: str = METRICS_FILE) -> list[dict[str, Any]]:
    """Returns the complete rows. A kill may have truncated the last one, and a power loss may leave zeros."""
    rows = []
    for line in (storage.read(name) or b"").split(b"\n")[:-1]:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def read_validation_scores(storage: Storage) -> dict[int, float]:
    """Returns the metric that defines the best step, for each validated step at which it was defined."""
    scores = {}
    for row in read_rows(storage):
        for key in row:
            if key.startswith("best/") and (score := row.get(key.replace("best/", "val/"))) is not None:
                scores[row["step"]] = score
    return scores


def truncate_rows(storage: Storage, last_step: int) -> None:
    """Moves the rows after `last_step`, which will be trained again, to `SUPERSEDED_METRICS_FILE`."""
    rows = read_rows(storage)
    if superseded := [row for row in rows if row["step"] > last_step]:
        _write_rows(storage, SUPERSEDED_METRICS_FILE, read_rows(storage, SUPERSEDED_METRICS_FILE) + superseded)
    if storage.exists(METRICS_FILE):
        _write_rows(storage, METRICS_FILE, [row for row in rows if row["step"] <= last_step])


def _write_rows(storage: Storage, name: str, rows: list[dict[str, Any]]) -> None:
    storage.write(name, "".join(json.dumps(row) + "\n" for row in rows).encode())
