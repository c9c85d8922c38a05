import errno
import os

import numpy as np
import pytest

from shardgraph.common import disk_cache
from shardgraph.common.errors import InputError
from shardgraph.graphs import DataConfig, load_dataset

KEY = "0" * 32


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDGRAPH_CACHE", str(tmp_path / "cache"))


def zero_bytes(path):
    """Overwrites the file at `path` with zeros, and retains its size and its modification time."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["labels", "metadata.json", ".manifest.json"])
def test_dataset_with_zeroed_file_is_rebuilt(molecules, tmp_path, name):
    config = DataConfig(path=str(molecules), targets=["y"], descriptors=False, split_seed=np.int64(1))
    expected = load_dataset(config).all_graphs.labels
    zero_bytes(next(tmp_path.glob(f"cache/datasets/*/{name}")))
    np.testing.assert_array_equal(load_dataset(config).all_graphs.labels, expected)


def test_large_file_is_hashed_only_after_a_change(monkeypatch):
    with disk_cache.get_or_create_entry("test", KEY, lambda path: (path / "a").write_bytes(b"1" * 2**23)) as directory:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "compute_checksum", lambda _: pytest.fail("The file was hashed."))
        assert disk_cache.is_complete(directory)
    (directory / "a").touch()
    assert disk_cache.is_complete(directory)
    zero_bytes(directory / "a")
    assert not disk_cache.is_complete(directory)


@pytest.mark.parametrize(("key", "variable"), [(KEY, "SHARDGRAPH_CACHE"), (None, "TMPDIR")])
def test_full_disk_error_names_directory(key, variable):
    directories = []

    def write_entry(directory):
        directories.append(directory)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        pytest.raises(InputError, match=f"No space left on device.*{variable}") as exception_info,
        disk_cache.get_or_create_entry("test", key, write_entry),
    ):
        pass
    assert f"Cannot write {directories[0].parent}" in str(exception_info.value)
    assert not directories[0].exists()
