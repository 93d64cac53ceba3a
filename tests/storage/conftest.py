import os
import tempfile

import pytest

from tests.support.s3_server import Server, program


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if program() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the program minio")
    server = Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    """It holds the cache too, and the test has a local folder of its own."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    bucket = server.bucket()
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(bucket / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return bucket
