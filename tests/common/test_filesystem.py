import pytest

from shardgraph.common.filesystem import replace_atomically


def test_replace_atomically_replaces_the_file_only_on_success(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), replace_atomically(path) as partial_path:
        partial_path.write_text("incomplete")
        raise OSError("disk full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])

    with replace_atomically(path) as partial_path:
        partial_path.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])
