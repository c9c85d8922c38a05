"""Writes the scalars of metrics.jsonl as TensorBoard events."""

import io
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from shardgraph.train.persistence.metrics_log import read_rows
from shardgraph.train.persistence.storage import LogFile, Storage

_FILE_PREFIX = "events.out.tfevents."
_CURRENT_NAME_FILE = ".tensorboard"
"""Holds the name of the event file of the latest attempt."""


class EventLog:
    """Appends rows to `file` as events."""

    def __init__(self, file: LogFile) -> None:
        self._file = file

    def append_row(self, row: Mapping[str, Any]) -> None:
        """Appends the numbers of `row`, which has the keys "step" and "time"."""
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name not in ("step", "time") and isinstance(value, int | float)
        ]
        self.append_event(Event(wall_time=row.get("time"), step=row["step"], summary=Summary(value=values)))

    def append_event(self, event: Event) -> None:
        """Appends `event` as one record."""
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._file.append(record.getvalue())


@contextmanager
def open_event_log(storage: Storage) -> Iterator[EventLog]:
    """Yields an event file that starts with the rows of metrics.jsonl, and that replaces the previous attempt's.

    The previous file may have steps that are trained again, or end in a partial record. The new one has another name,
    because a running TensorBoard does not read a file again.
    """
    previous_name = Path((storage.read(_CURRENT_NAME_FILE) or b"").decode(errors="replace")).name
    if previous_name.startswith(_FILE_PREFIX):
        storage.remove(previous_name)
    name = f"{_FILE_PREFIX}{time.time():.6f}.shardgraph"
    storage.write(_CURRENT_NAME_FILE, name.encode())
    with storage.open_log(name) as file:
        event_log = EventLog(file)
        event_log.append_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Makes a running TensorBoard discard what it has read from the previous file.
        event_log.append_event(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))
        for row in read_rows(storage):
            event_log.append_row(row)
        yield event_log
