"""Replacing an export under a running server, in each way that people do it."""

import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from benchmarks.serving import http_load
from recsys.serving import export as exports
from recsys.serving.served import Served
from tests.serving.shop import BODY, CONTEXT, copy_of, export, exported, flip_a_bit, scores_of
from tests.support.servers import serving_in_thread, until

EAGERLY = ["--watch-seconds", 0.02]
WAYS = {
    "rename": "cp -r $1 next && mv live old && mv next live",
    "link": "ln -s $1 next && mv -T next live",
    "remove and copy": "rm -r live && cp -r $1 live",
    "copy over": "cp -r $1/. live",
}


@pytest.fixture
def old(tmp_path_factory):
    return exported(tmp_path_factory, "ranking")


@pytest.fixture
def new(tmp_path_factory):
    return exported(tmp_path_factory, "warm")


@pytest.fixture
def live(tmp_path_factory, tmp_path):
    return copy_of(tmp_path_factory, "ranking", tmp_path / "live")


def replace(way, live, new):
    subprocess.run(["sh", "-c", WAYS[way], "sh", new], cwd=live.parent, check=True)


def identity(folder):
    return Served.open(folder).identity


def await_switch(server, folder, role="model"):
    wanted = identity(folder)
    until(lambda: server.get("/health").json().get(role) == wanted)


@contextmanager
def asking_meanwhile(server, *exports):
    """Every answer during the block must be wholly that of the export that it names."""
    wanted, stop = {identity(it): scores_of(it) for it in exports}, threading.Event()

    def ask():
        response = server.post("/score", json=BODY)
        assert response.status_code == 200, response.text
        assert response.json()["scores"] == wanted[response.headers["Recsys-Model"]]

    def keep_asking():
        while not stop.is_set():
            ask()

    ask()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            stop.set()
    asking.result()
    ask()


@pytest.mark.parametrize(
    ("way", "copy_mb"),
    [*((way, 100) for way in WAYS), *((way, 0) for way in WAYS if way != "copy over")],
)
def test_a_replacement_fails_and_mixes_no_answer(way, copy_mb, live, old, new, capsys):
    if way == "link":
        live.symlink_to(live.rename(live.with_name("first")))
    with serving_in_thread(live, *EAGERLY, "--max-copy-mb", copy_mb) as server:
        with asking_meanwhile(server, old, new):
            replace(way, live, new)
            await_switch(server, new)
        until(lambda: server.metric("recsys_reloads_total", outcome="switched"))
        assert server.answer("/score", **BODY)["scores"] == scores_of(new) != scores_of(old)
    printed = capsys.readouterr()
    assert f"Switched to model {identity(new)}" in printed.err
    assert ("never write over its files" in printed.out) == (copy_mb == 0)


def test_the_export_command_replaces_it(live, old, new):
    with serving_in_thread(live, *EAGERLY) as server, asking_meanwhile(server, old, new):
        export("warm", live, "--replace")
        await_switch(server, live)


def half_copy(new, live):
    shutil.copy(new / "model.safetensors", live)


def cut_short(new, live):
    (live / "model.safetensors").write_bytes(b"")


def flipped(new, live):
    damaged = shutil.copytree(new, live.with_name("damaged"))
    flip_a_bit(damaged / "model.safetensors")
    replace("rename", live, damaged)


def removed(new, live):
    shutil.rmtree(live)


@pytest.mark.parametrize("damage", [half_copy, cut_short, flipped, removed])
def test_the_old_model_stays_until_the_new_one_is_whole(
    damage, live, old, new, monkeypatch, capsys
):
    # As for an export so large that starting on it does not verify its tables.
    monkeypatch.setattr(exports, "_MOST_BYTES_AT_ONCE", 0)
    with serving_in_thread(live, *EAGERLY) as server:
        with asking_meanwhile(server, old):
            damage(new, live)
            until(lambda: server.metric("recsys_reloads_total", outcome="rejected"))
        until(lambda: server.metric("recsys_export_stale") == 1)
        shutil.copytree(new, live, dirs_exist_ok=True)
        await_switch(server, new)
        until(lambda: server.metric("recsys_export_stale") == 0)
    log = capsys.readouterr().err
    assert re.search(f"Kept model {identity(old)}: .*{re.escape(str(live))}", log)


def test_putting_the_old_export_back_is_no_switch(live, old):
    with serving_in_thread(live, *EAGERLY) as server:
        shutil.rmtree(live)
        until(lambda: server.metric("recsys_export_stale") == 1)
        shutil.copytree(old, live)
        until(lambda: server.metric("recsys_export_stale") == 0)
        assert server.metric("recsys_reloads_total", outcome="switched") == 0


def test_an_export_in_place_that_is_written_over_answers_nothing_until_it_is_whole(live, new):
    with serving_in_thread(live, *EAGERLY, "--max-copy-mb", 0) as server:
        half_copy(new, live)
        until(lambda: server.get("/v2/health/ready").status_code == 503)
        assert server.post("/score", json=BODY).status_code == 503
        assert server.get("/v2/health/live").status_code == 200
        replace("remove and copy", live, new)
        await_switch(server, new)
        assert server.answer("/score", **BODY)["scores"] == scores_of(new)


def test_it_is_a_503_before_the_servers_next_look_too(live, new):
    with serving_in_thread(live, "--watch-seconds", 600, "--max-copy-mb", 0) as server:
        half_copy(new, live)
        assert server.post("/score", json=BODY).status_code == 503
        assert server.get("/health").status_code == 503


def test_a_block_that_proves_damaged_is_a_500(live, monkeypatch, capsys):
    monkeypatch.setattr(exports, "_MOST_BYTES_AT_ONCE", 0)
    monkeypatch.setattr("recsys.storage.checksums.BLOCK_BYTES", 64)
    shutil.rmtree(live)
    export("ranking", live)
    content = bytearray((weights := live / "model.safetensors").read_bytes())
    length = int.from_bytes(content[:8], "little")
    start, stop = json.loads(content[8 : 8 + length])["tables.item.weight"]["data_offsets"]
    content[8 + length + (start + stop) // 2] ^= 1
    weights.write_bytes(content)
    rows = [{"item": f"i{n}", "price": 1, "tags": []} for n in range(60)]
    with serving_in_thread(live) as server:
        response = server.post("/score", json={"context": CONTEXT, "rows": rows})
    assert (response.status_code, "damaged" in response.json()["error"]) == (500, True)
    assert "model.safetensors is damaged" in capsys.readouterr().err


def test_both_stages_are_followed_and_must_keep_their_kind(live, new, tmp_path_factory, tmp_path):
    towers = copy_of(tmp_path_factory, "towers", tmp_path / "towers" / "live")
    with serving_in_thread(towers, "--ranker", live, *EAGERLY) as server:
        replace("copy over", live, new)
        await_switch(server, new, "ranker")
        assert server.answer("/score", **BODY)["scores"] == scores_of(new)
        replace("rename", towers, new)
        until(lambda: server.metric("recsys_export_stale", role="model"))
        assert server.answer("/recommend", context=CONTEXT | {"price": 1, "tags": []})["items"]


@pytest.mark.parametrize("copy_mb", [0, 100])
def test_old_models_are_released(copy_mb, live, old, new, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def held():
        maps = Path("/proc/self/maps").read_text().splitlines()
        mapped = {line.split()[4] for line in maps if str(tmp_path) in line and "tensors" in line}
        opened = []
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):  # The server's thread has closed it since.
                opened += [descriptor] * (tmp_path in descriptor.readlink().parents)
        return len(mapped), len(opened), len(list(tmp_path.iterdir()))

    with serving_in_thread(live, *EAGERLY, "--max-copy-mb", copy_mb) as server:
        at_first = held()
        assert at_first[0]
        for folder in (new, old, new, old):
            replace("remove and copy", live, folder)
            await_switch(server, folder)
            server.answer("/score", **BODY)
        until(lambda: held() == at_first)


def test_the_load_test_loses_nothing_across_workers(old, new):
    counts = http_load.replacements([old, new], BODY, requests=2000, swaps=4, workers=2)
    assert counts.pop("sent") >= 2000
    assert counts == {"lost": 0, "mixed": 0, "switches": 4}


def test_the_latency_benchmark_gives_its_figures(old):
    figures = http_load.latency(old, [BODY], clients=2, seconds=0.2)
    assert figures.keys() == {"p50_ms", "p99_ms", "per_second", "cpu_ms"}
    assert 0 < figures["p50_ms"] <= figures["p99_ms"]


@pytest.mark.parametrize("copy_mb", [0, 100])
def test_a_server_that_starts_during_a_publication_tries_again(copy_mb, live, new, monkeypatch):
    open_served, opened = Served.open, []

    def overtaken(*arguments, **options):
        if not opened:
            opened.append(replace("remove and copy", live, new))
        return open_served(*arguments, **options)

    def copy_overtaken(*arguments):
        exports.copy_export(*arguments)
        overtaken(new)

    monkeypatch.setattr(Served, "open", overtaken)
    monkeypatch.setattr("recsys.serving.server.reloading.copy_export", copy_overtaken)
    with serving_in_thread(live, "--max-copy-mb", copy_mb) as server:
        assert server.answer("/score", **BODY)["scores"] == scores_of(new)


def test_a_server_that_starts_between_two_renames_tries_again(tmp_path, new, monkeypatch):
    def meanwhile(_):
        shutil.copytree(new, tmp_path / "live")
        monkeypatch.undo()

    monkeypatch.setattr("time.sleep", meanwhile)
    with serving_in_thread(tmp_path / "live") as server:
        assert server.answer("/score", **BODY)["scores"] == scores_of(new)
