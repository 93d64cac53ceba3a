"""A large log and its pieces in a store, so that workers share no disk."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from recsys.cli.cache import describe_cache, prune_cache
from recsys.data import Dataset, DataSettings, PrepareSettings, prepare
from recsys.data.preparation.pieces import cutting
from recsys.data.preparation.pieces.files import facts_if_finished, made
from recsys.storage import Address
from tests.data.helpers import contents
from tests.stores.server import names_in

pytestmark = pytest.mark.services


def test_pieces_are_kept_in_the_store_and_give_the_same_rows(bucket, monkeypatch):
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
    monkeypatch.setattr(cutting, "PIECE_BYTES", 8000)
    assert rows(bucket / "log") == expected
    shelves = bucket / "cache" / "pieces"
    versions = {it: it.stat().version for it in shelves.rglob("*") if it.name != "label.json"}
    assert len(versions) > 5 and f"from {bucket}/log" in describe_cache()
    rows(bucket / "log", min_count=3)
    assert {it: it.resolve().stat().version for it in versions} == versions
    assert len(names_in(shelves)) == len(versions) + 1
    prune_cache()
    assert not names_in(shelves)


def test_one_range_brings_the_facts_of_a_piece(bucket, monkeypatch):
    made(bucket / "piece", lambda writer: writer.add("a", np.arange(10**5)) or {"rows": 7})
    ranges, read = [], Address.read_range
    monkeypatch.setattr(Address, "read_range", lambda *it: ranges.append(it) or read(*it))
    assert facts_if_finished(bucket / "piece") == {"rows": 7} and len(ranges) == 1
