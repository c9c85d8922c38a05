"""Pytest plugin with the fixtures of the fake GCS server."""

import os
import threading

import pytest
from fake_gcs import FakeGcsServer


@pytest.fixture(scope="session", autouse=True)
def _fake_gcs_server():
    """Serves every gs:// URL of every test, child processes included."""
    with FakeGcsServer() as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.address
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fake_gcs_server(_fake_gcs_server):
    _fake_gcs_server.objects.clear()
    _fake_gcs_server.is_upload_forbidden = lambda name: False
    return _fake_gcs_server
