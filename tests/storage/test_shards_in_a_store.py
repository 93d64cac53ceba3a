"""A large log and its shards in a store, so that workers share no disk."""

import gzip
from pathlib import Path

import pytest

from recsys.cli.cache import describe_cache, prune_cache
from recsys.data import Dataset, DataSettings, PrepareSettings, prepare
from recsys.data.preparation import parse
from tests.support.logs import contents
from tests.support.s3_server import names_in

pytestmark = pytest.mark.services


def test_shards_are_kept_in_the_store_and_give_the_same_rows(bucket, monkeypatch):
    text = "a,n,y\n" + "".join(f"id{n % 37},{n / 8},{n % 2}\n" for n in range(1500))
    Path("log").mkdir()
    for name, content in (("a.csv", text.encode()), ("b.gz", gzip.compress(text.encode()))):
        for folder in (Path("log"), bucket / "log"):
            (folder / name).write_bytes(content)

    def rows(path, **settings):
        settings = DataSettings(str(path), label="y", unknown_rate=0, **settings)
        return contents(Dataset(prepare(settings, where=PrepareSettings(workers=2))))

    with monkeypatch.context() as patch:
        patch.setenv("RECSYS_CACHE_DIR", "cache")
        expected = rows("log")
    monkeypatch.setattr(parse, "SPLIT_BYTES", 8000)
    assert rows(bucket / "log") == expected
    caches = bucket / "cache" / "pieces"
    versions = {it: it.stat().version for it in caches.rglob("*") if it.name != "label.json"}
    assert len(versions) > 5 and f"from {bucket}/log" in describe_cache()
    rows(bucket / "log", min_count=3)
    assert {it: it.resolve().stat().version for it in versions} == versions
    assert len(names_in(caches)) == len(versions) + 1
    prune_cache()
    assert not names_in(caches)
