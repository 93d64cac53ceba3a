"""Shards give what one pass gives, and are kept for the next preparation."""

import gzip
import json
import os
import shutil
import threading
import time
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys.cli.cache import describe_cache, prune_cache
from recsys.data import Dataset, DataSettings, Feature, Join, PrepareSettings
from recsys.data.cache import holding
from recsys.data.preparation import counting, parse, parsed_log, shards
from recsys.data.preparation.executor import LocalExecutor
from recsys.data.schema_inference import survey
from recsys.errors import UserError
from recsys.storage import checksums_of
from recsys.storage.lease import Lease
from tests.data.preparation.sharded_logs import HISTORIES, ROWS, log, made
from tests.support.logs import contents, write

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cache")]


def rows_of(data):
    fitted = data.encoder.transforms
    return {
        "parts": [contents(data, part) for part in ("train", "valid", "test") if data.rows(part)],
        "tables": {name: it.table.to_pydict() for name, it in fitted.vocabularies.items()},
        "rare": {n: it.sort_by("id").to_pydict() for n, it in data.encoder.trained_on.rare.items()},
        "counted": data.encoder.trained_on.rows.tolist(),
        "words": data.describe(),
        "fitted": [fitted.edges, fitted.capacities, fitted.schema],
    }


def as_in_one_pass(path, cache, **settings):
    """Returns the rows, once shards have given the same."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parse, "SPLIT_BYTES", 2**30)
        patch.setattr(counting, "PARTITION_IDS", 2**30)
        whole = rows_of(made(path, **settings))
    shutil.rmtree(cache)
    assert rows_of(made(path, **settings)) == whole
    assert len(shards_in(cache)) > 3
    return whole


def shards_in(cache):
    return sorted(it for it in cache.glob("pieces/*/[!.]*") if it.name != "label.json")


@pytest.mark.parametrize(
    "settings",
    [
        HISTORIES,
        HISTORIES | {"split": "leave_one_out", "negatives": 2},
        {"split": "stable", "vocabulary": "growing"},
        {"max_ids": 20, "negatives_kept": 0.5},
    ],
)
def test_shards_give_the_rows_of_one_pass(tmp_path, cache, monkeypatch, settings):
    monkeypatch.setattr(survey, "_SAMPLE_ROWS", 40)
    items = {"item": [f"i{n}" for n in range(100)], "brand": [f"b{n % 9}" for n in range(100)]}
    joins = (Join(write(tmp_path / "items.csv", items), "item"),)
    as_in_one_pass(write(tmp_path / "a.csv", log()), cache, joins=joins, **settings)


def test_a_warm_start_counts_as_in_one_pass(tmp_path, cache):
    made(write(tmp_path / "day0.csv", log()), **HISTORIES).folder.rename(tmp_path / "first")
    write(tmp_path / "day1.csv", log(1))
    previous = Dataset(tmp_path / "first").encoder
    found = as_in_one_pass(tmp_path / "day*.csv", cache, previous=previous, **HISTORIES)
    assert "rows were counted before" in found["words"]


def test_files_of_every_kind_are_cut_or_grouped(tmp_path, cache, monkeypatch, read):
    monkeypatch.setattr(survey, "_SAMPLE_ROWS", 40)
    monkeypatch.setattr(parsed_log, "SHARD_ROWS", 1)
    (folder := tmp_path / "log").mkdir()
    text = Path(write(folder / "a.csv", log())).read_text()
    write(folder / "b.gz", gzip.compress(text.encode()))
    write(folder / "c.csv", text.replace("u1", "é").replace("\n", "\r\n").encode("cp1252"))
    write(folder / "d.csv", text.encode("utf-16"))
    parquet.write_table(table := pa.table(log(1)), folder / "e.parquet", row_group_size=100)
    write(folder / "f.jsonl", "".join(json.dumps(row) + "\n" for row in table[:200].to_pylist()))
    for n in range(20):
        write(folder / f"g{n}.csv", log(n, rows=12))
    as_in_one_pass(folder, cache)
    read.clear()
    made(folder, ignore=("tags",), ids=("user",), infer=False)
    cut = {name for name in read if read.count(name) > 2}
    assert cut == {"a.csv", "c.csv", "e.parquet", "f.jsonl"}


def test_sequences_are_one_shard(tmp_path, cache, read):
    for name in "ab":
        lines = (f"{n % 300} {n % 7} {n % 11} {n % 13}\n" for n in range(400))
        write(tmp_path / f"{name}.txt", "".join(lines))
    data = made(tmp_path / "*.txt", label=None, format="sequences", split="leave_one_out")
    assert data.rows("test") == 300 and sorted(set(read)) == ["a.txt", "b.txt"]


def test_no_cut_falls_inside_a_quoted_cell(tmp_path, cache):
    cells = [f"n{n % 9}" + "\np,1" * (n % 3) for n in range(4000)]
    rows = "".join(f'"{cell}",{n % 2}\n' for n, cell in enumerate(cells))
    path = write(tmp_path / "a.csv", f"Exported today\nnote,y\n{rows}")
    settings = {"ids": ("note",), "min_count": 1, "valid_fraction": 0, "test_fraction": 0}
    assert as_in_one_pass(path, cache, **settings)["parts"][0]["note"] == cells


def test_each_shard_is_read_in_the_format_of_the_whole_log(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("recsys.data.readers.source.CHUNK_ROWS", 1000)
    prices = ["1,250"] * 1200 + ["7"] * 1200 + ["0,5"] * 200 + ["1,250"] * 1200
    rows = "".join(f"{price};a{n % 3};{n % 2}\n" for n, price in enumerate(prices))
    path = write(tmp_path / "a.csv", f"price;a;y\n{rows}")
    features = {"price": Feature("number", transform="none")}
    found = as_in_one_pass(path, cache, features=features)
    assert set(found["parts"][0]["price"]) == {7, 0.5, 1.25}
    # With nothing to guess, only the first rows are looked at.
    with pytest.raises(UserError, match=r"line 2.*Set data\.decimal"):
        made(path, features=features, infer=False)


def test_messages_name_the_line_in_the_whole_file(tmp_path, cache):
    lines = Path(write(path := tmp_path / "a.csv", log())).read_text().splitlines(True)
    lines[400], lines[550] = "u1,i1\n", "u1,i1,1,1,t1,1 1,perhaps\n"
    lines[100::60] = [",,,,,,\n" if "u1,i1" not in it else it for it in lines[100::60]]
    write(path, "".join(lines))
    with pytest.raises(UserError, match=r"a\.csv, line 401, column 'when'"):
        made(path)
    words = as_in_one_pass(path, cache, skip_malformed=True)["words"]
    assert "2 malformed rows skipped" in words and "line 551" in words
    assert "line 341 holds only empty" in words and "8 empty rows" in words


def test_a_new_day_costs_only_its_own_reading(tmp_path, cache, read):
    items = tmp_path / "items.csv"
    settings = HISTORIES | {"joins": (Join(str(items), "item"),)}
    for day in range(3):
        write(tmp_path / f"day{day}.csv", log(day))
        write(items, {"item": ["i1", "i2", "i3"], "brand": ["a", "a", f"b{day}"]})
        read.clear()
        grown = checksums_of(made(tmp_path / "day*.csv", **settings).folder)
        assert set(read) == {f"day{day}.csv"}
    kept = shards_in(cache)
    shutil.rmtree(cache)
    assert checksums_of(made(tmp_path / "day*.csv", **settings).folder) == grown
    assert shards_in(cache) == kept


def test_a_damaged_shard_is_made_again(tmp_path, cache, read):
    first = made(path := write(tmp_path / "a.csv", log()))
    expected = checksums_of(first.folder)
    shutil.rmtree(first.folder)
    for n, shard in enumerate(shards_in(cache)):
        content = shard.read_bytes()
        shard.write_bytes([b"", content[:-1], bytes(9) + content[9:]][n % 3])
    count, read[:] = len(read), []
    assert checksums_of(made(path).folder) == expected and len(read) == count


def test_a_shard_of_a_changing_file_is_not_kept(tmp_path, cache, monkeypatch):
    path, work = tmp_path / "a.csv", parse.SplitParser.__call__
    text = Path(write(path, log())).read_text()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was"):
        change = lambda *it: write(path, text.replace("u1", "v1")) and work(*it)  # noqa: E731
        patch.setattr(parse.SplitParser, "__call__", change)
        made(path)
    assert "v1" not in contents(made(write(path, text)))["user"]


def test_shards_do_not_pile_up(tmp_path, cache, monkeypatch):
    made(path := write(tmp_path / "a.csv", log()))
    first = shards_in(cache)
    made(write(tmp_path / "a.csv", log(1)))
    assert len(shards_in(cache)) == len(first) and not set(first) & set(shards_in(cache))
    assert f"unused, from {path}" in describe_cache()
    with holding(first[0].parent):
        prune_cache()
    assert first[0].parent.exists()
    monkeypatch.setattr(
        shards, "KEPT_DAYS", (time.time() - first[0].parent.stat().st_mtime) / 86400
    )
    time.sleep(0.05)
    made(write(tmp_path / "b.csv", log(2)))
    assert not first[0].parent.exists() and shards_in(cache)
    prune_cache()
    assert not shards_in(cache)


def test_a_job_that_waits_for_another_says_so_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("recsys.data.cache._SILENT_SECONDS", 0)
    (other := Lease(tmp_path / "entry")).acquire()
    threading.Timer(0.7, other.release).start()
    with holding(tmp_path / "entry"):
        assert capsys.readouterr().err.count(f"another job (process {os.getpid()} on") == 1


def test_a_small_log_starts_no_worker_and_leaves_no_shard(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(parse, "SPLIT_BYTES", 2**20)
    monkeypatch.setattr(LocalExecutor, "_pool", None)
    path, test = write(tmp_path / "a.csv", log()), write(tmp_path / "b.csv", log(1))
    assert made(path, PrepareSettings(workers=2), test_path=test).rows("test") == ROWS
    assert not (cache / "pieces").exists()


def test_each_large_file_keeps_the_order_of_dates_that_it_begins_with(tmp_path, cache):
    days = [(13 + n // 50) % 28 + 1 for n in range(1000)]  # The later ones could be months.
    for name, form in (("eu", "{}/03/2024"), ("us", "03/{}/2024")):
        rows = (f"{form.format(day)},a{n % 3},{n % 2}\n" for n, day in enumerate(days))
        write(tmp_path / f"{name}.csv", "day,a,y\n" + "".join(rows))
    features = {"weekday": Feature("weekday", "day")}
    settings = {"features": features, "valid_fraction": 0, "test_fraction": 0}
    (rows,) = as_in_one_pass(tmp_path / "*.csv", cache, **settings)["parts"]
    assert rows["weekday"] == [1 + date(2024, 3, day).weekday() for day in days] * 2


def test_many_rows_of_one_contrary_date_are_not_skipped_as_typos(tmp_path):
    day_first = [f"{13 + n % 16}/{1 + n % 11}/2024" for n in range(600)]
    for name, cells in (("a", day_first), ("b", ["03/14/2024"] * 600)):
        rows = [{"day": cell, "y": n % 2} for n, cell in enumerate(cells)]
        write(tmp_path / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match="not a real date with the day first"):
        made(tmp_path / "*.jsonl", features={"day": Feature("weekday")}, skip_malformed=True)


def test_workers_read_the_large_files_for_their_digests(tmp_path, monkeypatch):
    from recsys.data import cache
    from recsys.data.preparation import origin
    from recsys.data.preparation.executor import Executor

    for day in "ab":
        (tmp_path / f"{day}.csv").write_text(f"label,id\n1,{day}\n0,z\n")
    monkeypatch.setattr(origin, "_WORTH_A_JOB", 0)
    monkeypatch.setattr(cache, "_ALWAYS_READ_BYTES", 0)
    monkeypatch.setattr(cache.time, "time", lambda: 2**40)  # The files have long been written.
    settings, heard = DataSettings(str(tmp_path / "*.csv"), label="label"), []
    executor = Executor(lambda stage, share: heard.append(share))
    first = origin.Origin.of(settings, executor)
    assert heard == [0, 0.5, 1]
    assert origin.Origin.of(settings, executor).identity == first.identity
    assert heard[3:] == [0]
