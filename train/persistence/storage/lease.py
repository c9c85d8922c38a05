"""A lock on GCS. The holder rewrites it periodically, so others can detect a dead holder without a shared clock."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardgraph.common import gcs
from shardgraph.common.errors import InputError

RENEWAL_INTERVAL_SECONDS = 3.0
_MAX_MISSED_RENEWALS = 5
_POLLS_PER_RENEWAL = 4


@contextmanager
def call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Calls `function` in a thread every `interval_seconds`. A storage error is left to the next call."""
    finished = threading.Event()

    def run_loop() -> None:
        while not finished.wait(interval_seconds):
            with contextlib.suppress(OSError, InputError):
                function()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


class Lease:
    """The exclusive write lock of the run directory at `directory_url`."""

    def __init__(self, directory_url: str) -> None:
        self._url = f"{directory_url}/.lock"
        self._holder_id = uuid.uuid4().hex.encode()
        self._conflict_message = f"Another process is training in {directory_url}."

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Acquires the lease and renews it until the block ends. Raises `InputError` if a live process holds it."""
        self._acquire()
        try:
            with call_periodically(lambda: self._write_lock(self.check_ownership()), RENEWAL_INTERVAL_SECONDS):
                yield
        finally:
            with contextlib.suppress(OSError, InputError):
                self.check_ownership()
                gcs.delete_object(self._url)

    def check_ownership(self) -> int:
        """Returns the generation of the lock object. Raises `InputError` if another process has taken it over."""
        holder_id, generation = self._read_lock()
        if holder_id != self._holder_id:
            raise InputError(self._conflict_message)
        return generation

    def _acquire(self) -> None:
        _, initial_generation = self._read_lock()
        generation = initial_generation
        for _poll in range(_POLLS_PER_RENEWAL * _MAX_MISSED_RENEWALS):
            if not generation:
                break
            time.sleep(RENEWAL_INTERVAL_SECONDS / _POLLS_PER_RENEWAL)
            _, generation = self._read_lock()
            if generation not in (initial_generation, 0):
                raise InputError(self._conflict_message)
        self._write_lock(generation)

    def _write_lock(self, expected_generation: int) -> None:
        try:
            gcs.write_object(self._url, self._holder_id, if_generation_match=expected_generation)
        except gcs.GenerationMismatchError:
            self.check_ownership()  # A retried request can conflict with its own first attempt.

    def _read_lock(self) -> tuple[bytes, int]:
        """Returns the holder's id and the object's generation, which is 0 if there is no lock."""
        with contextlib.suppress(FileNotFoundError):
            return gcs.read_object(self._url)
        return b"", 0
