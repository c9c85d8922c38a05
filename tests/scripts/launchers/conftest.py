import fake_tools
import pytest


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    """The state directory of the fake tools, which shadow the actual ones in every test of this directory."""
    for name, value in fake_tools.install_tools(tmp_path / "cluster").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WANDB_API_KEY", "a-secret-key")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cluster"


@pytest.fixture
def shell_metacharacters():
    """A file name that creates the file `injected` if a generated script fails to quote it."""
    return "it's $(touch injected) `touch injected`; %j"
