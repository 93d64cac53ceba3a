import pytest

from recsys.data.preparation import counting, parse


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and shards so small that a short log has several."""
    monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(parse, "SPLIT_BYTES", 6000)
    monkeypatch.setattr(counting, "PARTITION_IDS", 100)
    return tmp_path / "cache"


@pytest.fixture
def read(monkeypatch):
    """The files of the shards that this process has parsed or surveyed."""
    names, work, look = [], parse.SplitParser.__call__, parse._look

    def note(split):
        names.extend(file.name for file in split.source.readers)

    monkeypatch.setattr(parse.SplitParser, "__call__", lambda *it: note(it[1]) or work(*it))
    monkeypatch.setattr(parse, "_look", lambda *it: note(it[3]) or look(*it))
    return names
