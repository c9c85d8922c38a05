"""Storage under a `gs://` prefix. Objects are only read, replaced, listed and deleted."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from shardgraph.common import gcs
from shardgraph.train.persistence.storage.base import MANIFEST_FILE, LogFile
from shardgraph.train.persistence.storage.lease import Lease, call_periodically

_LOG_UPLOAD_INTERVAL_SECONDS = 10


class GcsStorage:
    """Implements `Storage` for the `gs://` URL `path`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lease: Lease | None = None

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return gcs.read_object(f"{self.path}/{name}")[0]
        return None

    def write(self, name: str, data: bytes) -> None:
        self.check_lock()
        gcs.write_object(f"{self.path}/{name}", data)

    def exists(self, name: str) -> bool:
        return self.read(name) is not None or bool(self._list_files(name))

    def remove(self, name: str) -> None:
        def remove_object(object_name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                gcs.delete_object(f"{self.path}/{object_name}")

        self.check_lock()
        remove_object(f"{name}/{MANIFEST_FILE}")
        _run_in_threads(remove_object, [name, *(f"{name}/{file}" for file in self._list_files(name))])

    def move_directory(self, source: str, destination: str) -> None:
        with self.fetch_directory(source) as local_directory:
            self._upload_directory(local_directory, destination)
        self.remove(source)

    def list_committed_directories(self, parent: str) -> list[str]:
        split_names = (file.partition("/") for file in self._list_files(parent))
        return [directory for directory, _, remainder in split_names if remainder == MANIFEST_FILE]

    def remove_partial_writes(self, parent: str) -> None:
        directories = {file.partition("/")[0] for file in self._list_files(parent)}
        for directory in directories - set(self.list_committed_directories(parent)):
            if directory.isdecimal():
                self.remove(f"{parent}/{directory}")

    @contextmanager
    def write_directory(self, name: str) -> Iterator[Path]:
        with TemporaryDirectory() as local_directory:
            yield Path(local_directory)
            self._upload_directory(Path(local_directory), name)

    @contextmanager
    def fetch_directory(self, name: str) -> Iterator[Path]:
        url = f"{self.path}/{name}"
        with TemporaryDirectory() as local_directory:
            _run_in_threads(lambda file: gcs.download_object(url, file, Path(local_directory)), self._list_files(name))
            yield Path(local_directory)

    @contextmanager
    def open_log(self, name: str) -> Iterator[LogFile]:
        log_file = _UploadedLogFile(self.read(name) or b"", lambda data: self.write(name, data))
        with call_periodically(log_file.sync, _LOG_UPLOAD_INTERVAL_SECONDS):
            yield log_file
        log_file.sync()

    @contextmanager
    def locked(self) -> Iterator[None]:
        lease = Lease(self.path)
        with lease.hold():
            self._lease = lease
            try:
                yield
            finally:
                self._lease = None

    def check_lock(self) -> None:
        if self._lease:
            self._lease.check_ownership()

    def _list_files(self, directory: str) -> list[str]:
        return gcs.list_objects(f"{self.path}/{directory}")

    def _upload_directory(self, local_directory: Path, name: str) -> None:
        files = {path.relative_to(local_directory).as_posix() for path in local_directory.rglob("*") if path.is_file()}

        def upload_file(file: str) -> None:
            gcs.upload_file(local_directory / file, f"{self.path}/{name}/{file}")

        self.check_lock()
        _run_in_threads(upload_file, files - {MANIFEST_FILE})
        if MANIFEST_FILE in files:
            upload_file(MANIFEST_FILE)


class _UploadedLogFile:
    """Keeps a log in memory, starting with `initial_content`, and passes all of it to `upload` at each sync."""

    def __init__(self, initial_content: bytes, upload: Callable[[bytes], None]) -> None:
        self._chunks = [initial_content]
        self._upload = upload
        self._uploaded_count = 1
        self._lock = threading.Lock()

    def append(self, line: str | bytes) -> None:
        self._chunks.append(line.encode() if isinstance(line, str) else line)

    def sync(self) -> None:
        with self._lock:
            chunk_count = len(self._chunks)
            if chunk_count > self._uploaded_count:
                self._upload(b"".join(self._chunks[:chunk_count]))
                self._uploaded_count = chunk_count


def _run_in_threads(function: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(max_workers=8) as pool:
        list(pool.map(function, names))
