"""Shards give what one pass gives, wherever they run and whatever is killed."""

import gzip
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from recsys.cli.cache import describe_cache, prune_cache
from recsys.data import Dataset, DataSettings, Feature, Join, PrepareSettings, prepare
from recsys.data.cache import holding
from recsys.data.preparation import counting, parse, parsed_log, ray_executor, shards
from recsys.data.preparation.executor import LocalExecutor
from recsys.data.preparation.ray_executor import RayExecutor
from recsys.data.schema_inference import survey
from recsys.errors import UserError
from recsys.storage import checksums_of
from recsys.storage.lease import Lease
from tests.data.preparation.dying import parse_or_die
from tests.support.logs import contents, write

pytestmark = pytest.mark.quick
HERE = PrepareSettings(workers=1)
ROWS = 600
HISTORIES = {
    "user": "user",
    "item": "item",
    "time": "when",
    "split": "time",
    "features": {
        "past": Feature("history", max_length=5, positives_only=True),
        "band": Feature("buckets", "price", buckets=4),
        "pair": Feature("cross", columns=("user", "item")),
        "place": Feature("vector", "place"),
    },
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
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


def log(seed=0, rows=ROWS):
    random = np.random.default_rng(seed)
    return {
        "user": [f"u{n}" for n in random.integers(40, size=rows)],
        "item": [f"i{n}" for n in random.zipf(1.3, rows) % 150],
        "when": (1_700_000_000 + random.integers(300, size=rows) * 3600).tolist(),
        "price": [None if n % 7 == 0 else n / 4 for n in random.integers(999, size=rows).tolist()],
        "tags": ["|".join(f"t{n}" for n in random.integers(30, size=i % 4)) for i in range(rows)],
        "place": [f"{a} {b}" for a, b in random.integers(9, size=(rows, 2))],
        "y": random.integers(2, size=rows).tolist(),
    }


def made(path, where=HERE, previous=None, **settings):
    settings = DataSettings(str(path), **{"label": "y", "unknown_rate": 0} | settings)
    return Dataset(prepare(settings, previous=previous, progress=False, where=where))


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


def test_any_number_of_workers_gives_the_same_bytes(tmp_path, cache):
    path, settings = write(tmp_path / "a.csv", log()), HISTORIES | {"negatives": 1}
    expected = checksums_of(made(path, **settings).folder)
    shutil.rmtree(cache)
    assert checksums_of(made(path, PrepareSettings(workers=3), **settings).folder) == expected


_KILLED = """if True:
    import os, signal, sys, psutil
    from recsys.data import DataSettings, PrepareSettings, prepare
    from recsys.data.preparation import counting, parse, pipeline
    parse.SPLIT_BYTES, counting.PARTITION_IDS = 6000, 100
    def kill(*_):
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    pipeline.fit = kill
    settings = DataSettings(sys.argv[1], label="y", unknown_rate=0)
    prepare(settings, where=PrepareSettings(workers=2))
"""


def test_finished_shards_survive_a_kill_and_workers_do_not(tmp_path, cache, read):
    path = write(tmp_path / "a.csv", log())
    # The pipe closes only once the workers have ended too.
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED, path], capture_output=True, text=True, timeout=60
    )
    assert killed.returncode == -signal.SIGKILL and len(killed.stdout.split()) >= 2
    continued = checksums_of(made(path).folder)
    assert not read
    shutil.rmtree(cache)
    assert checksums_of(made(path).folder) == continued


def test_a_killed_worker_is_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "_run", partial(parse_or_die, tmp_path))
    with pytest.raises(UserError, match=r"One of the 2 processes .* lower prepare\.workers"):
        made(write(tmp_path / "a.csv", log()), PrepareSettings(workers=2))


def test_ray_is_an_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_executor, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'recsys\[ray\]'"):
        made(write(tmp_path / "a.csv", log()), PrepareSettings("ray"))
    with pytest.raises(UserError, match=r"needs prepare\.engine=ray"):
        PrepareSettings(address="head:6379")


_TOKEN = secrets.token_hex()  # Ray reads it once in a process.
_CLUSTER = """if True:
    import sys
    from ray._private.node import Node
    from ray.cluster_utils import Cluster
    # Even with no dashboard and no usage reports, this process asks cloud metadata servers.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
    node |= {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
    cluster.add_node(include_dashboard=False, no_monitor=True, **node)
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""


@pytest.fixture
def loopback(monkeypatch):
    """Ray reads these as it is imported."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or Ray looks for a network.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")


@pytest.fixture
def two_nodes(monkeypatch, loopback):
    """The address of a Ray cluster on loopback, and the process that holds it."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", _TOKEN)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)  # A socket's path must be short.
        with subprocess.Popen([sys.executable, "-c", _CLUSTER], **pipes) as holder:
            address = holder.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, psutil.Process(holder.pid)


@pytest.mark.services
def test_ray_gives_the_same_bytes_though_a_worker_is_killed(
    tmp_path, monkeypatch, two_nodes, cache
):
    address, holder = two_nodes
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.csv", log())
    on_cluster, settings = PrepareSettings("ray", address=address), HISTORIES | {"negatives": 1}
    expected = checksums_of(made("a.csv", **settings).folder)
    shutil.rmtree(cache)
    with monkeypatch.context() as patch:
        patch.setattr(parse, "_run", partial(parse_or_die, tmp_path))
        assert checksums_of(made("a.csv", on_cluster, **settings).folder) == expected
    assert (tmp_path / "killed").exists() and len([*tmp_path.glob("node-*")]) == 2

    with Path("a.csv").open("a") as file:
        file.write("u1,i1\n")
    with pytest.raises(UserError, match=r"^a\.csv, line 602, column 'when'"):
        made("a.csv", on_cluster, **settings)
    hosts = set()
    for process in holder.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            ends = (end for it in process.net_connections() for end in (it.laddr, it.raddr) if end)
            hosts |= {end.ip.removeprefix("::ffff:") for end in ends}
    assert hosts == {"127.0.0.1"}


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_task_oom_retry_delay_base_ms", "10")


@pytest.mark.services
def test_ray_gives_up_on_a_job_that_is_always_killed_for_memory(short_of_memory, two_nodes):
    with (
        closing(RayExecutor(lambda *_: None, two_nodes[0], None)) as ray,
        pytest.raises(UserError, match="memory"),
    ):
        list(ray.map("sleeping", time.sleep, [60, 60], 2))


@pytest.mark.services
def test_a_ray_cluster_that_is_down_is_one_message(tmp_path, loopback):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        with pytest.raises(UserError, match=f"could not join a Ray cluster at {address}.*refused"):
            made(write(tmp_path / "a.csv", log()), PrepareSettings("ray", address=address))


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
