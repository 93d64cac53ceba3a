"""What stores other than S3 do, acted by fsspec's store in memory."""

import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from recsys.errors import UserError
from recsys.storage import resolve_path


@pytest.fixture
def log():
    (path := resolve_path(f"memory://{uuid.uuid4().hex}/log")).write_bytes(b"a" * 300_000)
    yield path
    path.delete()


def test_an_object_that_changes_is_noticed(log):
    with log.open("rb") as file:
        assert file.read(2) == b"aa"
        log.write_bytes(b"b" * 300_001)
        with pytest.raises(UserError, match="changed while it was being read"):
            file.read()


@pytest.mark.parametrize("length", [10, 900_000])
def test_a_range_of_another_length_is_refused(log, length, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: b"a" * length)
    with pytest.raises(UserError, match="Content-Encoding: gzip"), log.open("rb") as file:
        file.read(2)


def test_a_403_as_gcsfs_raises_it_is_not_tried_again(log, monkeypatch):
    asked = []

    def forbid(*_, **__):
        asked.append(1)
        raise OSError("Forbidden: b/logs/o/log\nsomeone does not have storage.objects.get access")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", forbid)
    with pytest.raises(UserError, match="the credentials were refused"):
        log.read_bytes()
    assert asked == [1]
