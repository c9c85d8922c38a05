import pytest
from jax._src import compilation_cache

from shardgraph.parallel.compilation_cache import ChecksummedCache
from shardgraph.parallel.jax_internals import wrap_compilation_cache


@pytest.mark.parametrize("corrupt", [lambda entry: entry[:-1], lambda _: b"", lambda entry: bytes(len(entry))])
def test_corrupt_entry_is_a_miss_and_is_replaced(tmp_path, monkeypatch, corrupt):
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)  # Restores it later.
    wrap_compilation_cache(str(tmp_path), ChecksummedCache)
    cache, _ = compilation_cache.get_file_cache(str(tmp_path))
    cache.put("key", b"executable")
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"executable")
    assert cache.get("key") == b"executable"
    assert not isinstance(compilation_cache.get_file_cache(str(tmp_path / "other"))[0], ChecksummedCache)
