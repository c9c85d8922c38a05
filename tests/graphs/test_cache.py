import hashlib
import os
import subprocess
import sys
import threading
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from commands import wait_until

from shardgraph.common import disk_cache
from shardgraph.graphs import DataConfig, InputError, dataset, load_dataset, read_inputs
from shardgraph.graphs.batching import pad_graphs
from shardgraph.graphs.molecules import worker_pool
from shardgraph.graphs.readers.shared import file_io

TABLE = "smiles,y,dose\n" + "".join(f"{'C' * (1 + row % 9)}{'ONS'[row % 3]},{row}.5,{row % 7}\n" for row in range(200))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load_path(path, **options):
    return load_dataset(DataConfig(path=str(path), **{"targets": ["y"], **options}))


def fail_if_called(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


def test_dataset_cache_is_keyed_by_content_and_config(write_file, monkeypatch):
    first = load_path(write_file("a/my.csv", TABLE))
    with monkeypatch.context() as patch:
        fail_if_called(patch, dataset, "preprocess_dataset")
        second = load_path(write_file("b/my.csv", TABLE))
    assert (second.fingerprint, second.notes, second.schema) == (first.fingerprint, first.notes, first.schema)
    assert second.config.path.endswith("b/my.csv")
    # Other labels or another split reuse the featurized molecules.
    fail_if_called(monkeypatch, worker_pool, "_featurize_and_cache")
    assert load_path(write_file("b/my.csv", TABLE.replace("7.5", "7.6"))).fingerprint != first.fingerprint
    assert load_path(write_file("b/my.csv", TABLE), split_seed=1).fingerprint != first.fingerprint


@pytest.mark.parametrize("split", ["random", "scaffold"])
def test_chunk_size_does_not_affect_dataset(write_file, monkeypatch, cache_directory, split):
    path = write_file("my.csv", TABLE.replace("CCO,3", "junk,3").replace("CCS", "C1CC1S"))
    unchunked = load_path(path, features=["dose"], split=split)
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(cache_directory / "other"))
    monkeypatch.setattr(file_io, "RECORDS_PER_CHUNK", 17)
    chunked = load_path(path, features=["dose"], split=split)
    assert (chunked.fingerprint, chunked.notes, chunked.rejected) == (
        unchunked.fingerprint,
        unchunked.notes,
        unchunked.rejected,
    )
    actual_batch = pad_graphs(chunked.splits["train"], [3, 90, 50])
    expected_batch = pad_graphs(unchunked.splits["train"], [3, 90, 50])
    for actual, expected in zip(actual_batch, expected_batch, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_float_in_last_chunk_makes_entire_column_numerical(load_text, monkeypatch):
    monkeypatch.setattr(file_io, "RECORDS_PER_CHUNK", 2)
    records = [{"edge_index": [], "node_feat": [value], "y": 0.5, "split": "train"} for value in (1, 2, 3, 4, 4.5)]
    schema = load_text(records).schema
    assert schema.nodes.numbers == {"node_feat": pytest.approx([2.9, np.std([1, 2, 3, 4, 4.5])])}
    with pytest.raises(InputError, match=r"features of line 3 .* differ from those of line 1"):
        load_text([*records[:2], {"edge_index": [], "num_nodes": 1, "y": 0.5}])


@pytest.mark.slow
def test_preprocessing_does_not_retain_graphs_in_memory(write_file, monkeypatch):
    monkeypatch.setattr(file_io, "RECORDS_PER_CHUNK", 50)

    def measure_peak_memory(row_count):
        path = write_file("my.csv", "smiles,y\n" + "".join(f"{'C' * 150},{row}.5\n" for row in range(row_count)))
        tracemalloc.start()
        assert len(load_path(path, descriptors=False).all_graphs) == row_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(100)
    # The graph of one such molecule takes about 3,000 bytes even with the smallest dtypes.
    # The interpreter's own tables occasionally grow during a measurement, so a second one may overrule the first.
    assert any(measure_peak_memory(count + 1000) - measure_peak_memory(count) < 1000 * 600 for count in (600, 610))


def test_corrupt_entry_is_rebuilt(write_file, cache_directory):
    path = write_file("my.csv", TABLE)
    expected = load_path(path).all_graphs.labels
    next(cache_directory.glob("datasets/*/labels")).write_bytes(b"short")
    np.testing.assert_array_equal(load_path(path).all_graphs.labels, expected)


def test_dataset_loads_with_unwritable_cache(write_file, monkeypatch):
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(write_file("a-file", "") / "cache"))
    assert len(load_path(write_file("my.csv", TABLE)).all_graphs) == 200


WRITER_SCRIPT = """
import sys, time
from pathlib import Path
from shardgraph.common import disk_cache
def write_entry(directory):
    (directory / "writer_name").write_text(sys.argv[1])
    Path(sys.argv[1]).touch()
    time.sleep(float(sys.argv[2]))
with disk_cache.get_or_create_entry("namespace", "0" * 32, write_entry) as directory:
    print((directory / "writer_name").read_text())
"""


def test_concurrent_writers_create_one_entry_after_a_writer_is_killed(tmp_path):
    def start_writer(name, seconds):
        return subprocess.Popen(
            [sys.executable, "-c", WRITER_SCRIPT, name, seconds], cwd=tmp_path, stdout=subprocess.PIPE
        )

    with start_writer("killed", "60") as killed:
        wait_until((tmp_path / "killed").exists)
        writers = [start_writer(name, "0.5") for name in "ab"]
        killed.kill()
    (writer_name,) = {writer.communicate()[0].strip().decode() for writer in writers}
    assert [name for name in "ab" if (tmp_path / name).exists()] == [writer_name]


def test_expiry_removes_only_unused_entries(cache_directory):
    expired_entry = cache_directory / "namespace" / ("1" * 32)
    foreign_directory = cache_directory / "namespace" / "foreign"
    for directory in (expired_entry, foreign_directory):
        directory.mkdir(parents=True)
        os.utime(directory, (0, 0))
    with disk_cache.get_or_create_entry("namespace", "2" * 32, lambda _: None):
        assert (expired_entry.exists(), foreign_directory.exists()) == (False, True)


@pytest.fixture
def http_server(tmp_path):
    """Serves `tmp_path`, and yields the base URL and the list of requested paths."""

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RecordingHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_url_is_downloaded_once_and_checksum_is_verified(write_file, http_server, cache_directory):
    base_url, requests = http_server
    expected = load_path(write_file("my.csv", TABLE))
    url = f"{base_url}/my.csv?token=secret"
    checksum = hashlib.sha256(TABLE.encode()).hexdigest()
    assert load_path(url).fingerprint == load_path(url).fingerprint == expected.fingerprint
    assert (len(read_inputs(url, expected.schema).graphs), len(requests)) == (200, 1)
    next(cache_directory.glob("downloads/*/my.csv")).write_text(TABLE.replace("7.5", "7.6"))
    assert load_path(url).fingerprint == load_path(url, checksum=checksum).fingerprint == expected.fingerprint
    with pytest.raises(InputError, match=f"SHA-256 of my.csv is {checksum}"):
        load_path(url, checksum="0" * 64)
    with pytest.raises(InputError, match=r"absent\.csv: HTTP status 404") as exception_info:
        load_path(f"{base_url}/absent.csv?token=secret")
    assert "secret" not in str(exception_info.value)
