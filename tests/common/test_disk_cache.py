import pytest

from shardgraph.common.disk_cache import hash_source_files


def test_source_hash_covers_every_module_of_a_package(tmp_path, monkeypatch):
    (tmp_path / "hashed_package/nested").mkdir(parents=True)
    (tmp_path / "hashed_package/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    hashes = set()
    for source in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "hashed_package/nested/module.py").write_text(source)
        hashes.add(hash_source_files.__wrapped__("hashed_package"))
    assert len(hashes) == 2


@pytest.mark.parametrize("name", ["shardgraph.kernels.moved", "shardgraph"])
def test_source_hash_rejects_a_name_without_source(name):
    with pytest.raises(ModuleNotFoundError, match=name):
        hash_source_files(name)
