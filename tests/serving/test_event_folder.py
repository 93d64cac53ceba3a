"""`recsys serve --events`: the routes, the folder, kills, and exports that follow."""

import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import numpy as np
import psutil
import pytest

from recsys import Scorer
from recsys.cli import main
from recsys.serving.deltas import Delta, DeltaIndex
from recsys.serving.server import events
from recsys.serving.server.journal import Journal, Position, rows_of
from tests.serving.test_live_events import PROBES, after
from tests.serving.timeline import LATER, LOG, settings, trained
from tests.support.servers import Client, error_of, serving, serving_in_thread, until

NEW = {"item": "new", "section": "s1", "grams": 9.0, "price": 3.0}


@pytest.fixture
def ranker(tmp_path_factory):
    return trained(tmp_path_factory, "ranker")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "events"


def sealed(folder):
    files = sorted(folder.glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def has_state_of(server, scorer):
    return np.allclose(server.answer("/score", rows=PROBES)["scores"], scorer.score(PROBES), 1e-5)


def post_once(ranker, folder, *batches):
    """Each batch gets a file, since a server seals its file when it stops."""
    for rows in batches:
        with serving_in_thread(ranker, "--events", folder) as server:
            server.answer("/events", rows=rows)


def test_the_routes_are_off_without_the_flag(ranker):
    with serving_in_thread(ranker) as server:
        for route in ("/events", "/items"):
            assert "--events FOLDER" in error_of(server.post(route, json={"rows": LATER}), 404)
            assert route not in server.get("/openapi.json").json()["paths"]


def test_refused_batches_change_nothing(ranker, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with serving_in_thread(ranker, "--events", folder, "--max-rows", 60, token="t") as server:

        def refusal(route, last, status=400, rows=LATER[:3]):
            return error_of(server.post(route, json={"rows": [*rows, last]}), status)

        assert "Row 3" in refusal("/events", LATER[3] | {"stars": None})
        assert "'price'" in refusal("/events", LATER[3] | {"prize": 1})
        assert "rows[3].user" in refusal("/events", LATER[3] | {"user": ["a"]})
        assert "'item' is missing" in refusal("/items", {"grams": 1}, rows=[NEW])
        for route in ("/events", "/items"):
            assert "--max-rows" in refusal(route, LATER[0], 413, LATER)
            with Client(server.base_url) as stranger:
                assert stranger.post(route, json={"rows": LATER}).status_code == 401
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert "No space" in refusal("/events", LATER[3], 503)
        assert has_state_of(server, Scorer.load(ranker))
        paths = server.get("/openapi.json").json()["paths"]
        for route in ("/events", "/items"):
            example = paths[route]["post"]["requestBody"]["content"]["application/json"]["example"]
            assert server.answer(route, **example) == {"accepted": 1}
            assert server.metric("recsys_posted_total", kind=route[1:]) == 1
    assert len(sealed(folder)) == 1


def test_a_folder_that_cannot_be_used_stops_the_start(ranker, capsys):
    for folder, words in (("memory://events", "on a disk"), (ranker / "model.json", "not write")):
        assert main(["serve", str(ranker), "--port", "0", "--events", str(folder)]) == 2
        assert words in capsys.readouterr().err


def test_two_servers_share_a_folder_and_a_third_replays_it(ranker, folder, tmp_path_factory):
    flags = trained(tmp_path_factory, "towers"), "--ranker", ranker, "--events", folder
    asked = {"context": {"user": "u14", "when": PROBES[0]["when"]}, "top_k": 100}
    with serving_in_thread(*flags) as one, serving_in_thread(*flags) as other:
        for start in range(0, len(LATER), 10):
            (one, other)[start // 10 % 2].answer("/events", rows=LATER[start : start + 10])
        # Its price is newer than that of the events before it, in a replay too.
        other.answer("/items", rows=[NEW, {"item": LATER[-1]["item"], "price": 0.0}])
        found = other.answer("/recommend", **asked)
        until(lambda: one.answer("/recommend", **asked) == found)
        assert has_state_of(one, after(ranker, LATER))
        assert until(lambda: sealed(folder) == LATER)
    assert "new" in found["items"]
    assert {row["item"] for row in LATER if row["user"] == "u14"}.isdisjoint(found["items"])
    with serving_in_thread(*flags) as third:
        again = third.answer("/recommend", **asked)
    assert again["items"] == found["items"]
    np.testing.assert_allclose(again["scores"], found["scores"], 1e-5)


def test_a_newer_export_counts_each_event_once(ranker, folder, tmp_path, tmp_path_factory):
    """It holds the later rows, and not one that was posted late, or one that came after them."""
    tested, link = trained(tmp_path_factory, "tested"), tmp_path / "link"
    more = [LOG[-70] | {"user": LATER[0]["user"], "item": "late"}, LATER[-1] | {"item": "i0"}]
    link.symlink_to(ranker)
    with serving_in_thread(link, "--events", folder, "--watch-seconds", 0.05) as server:
        before = server.get("/health").json()
        for rows in (LATER, more):
            server.answer("/events", rows=rows)
        (tmp_path / "new").symlink_to(tested)
        (tmp_path / "new").replace(link)
        until(lambda: server.get("/health").json() != before)
        assert has_state_of(server, after(tested, more))
        assert not has_state_of(server, Scorer.load(tested))


def test_a_delta_counts_each_event_once(ranker, folder, tmp_path):
    export = shutil.copytree(ranker, tmp_path / "export")
    with serving_in_thread(export, "--events", folder, "--watch-seconds", 0.05) as server:
        before = server.get("/health").json()
        server.answer("/events", rows=LATER[:30])
        graph = (export / "model.onnx").read_bytes()
        DeltaIndex.read(export).added(export, 7, Delta({}, graph).to_bytes())
        server.answer("/events", rows=LATER[30:])
        until(lambda: server.get("/health").json() != before)
        assert has_state_of(server, after(ranker, LATER))


def test_files_that_an_export_held_are_not_read_again(
    ranker, folder, tmp_path_factory, monkeypatch
):
    tested, read = trained(tmp_path_factory, "tested"), []
    batches = [LATER[:30], LATER[30:], [PROBES[0] | {"when": PROBES[0]["when"] - 95}]]
    post_once(ranker, folder, *batches)
    monkeypatch.setattr(events, "rows_of", lambda it: read.append(rows_of(it)) or read[-1])
    for export, expected in ((tested, batches), (tested, batches[2:]), (ranker, batches)):
        with serving_in_thread(export, "--events", folder) as server:
            assert has_state_of(server, after(export, *batches))
        assert read == expected
        read.clear()


def test_a_batch_that_a_new_model_cannot_read_spoils_no_other(ranker, folder, tmp_path_factory):
    unlabelled = [LATER[0] | {"stars": None}]
    with serving_in_thread(trained(tmp_path_factory, "towers"), "--events", folder) as server:
        for rows in (LATER[:9], unlabelled, LATER[9:]):
            server.answer("/events", rows=rows)
    with serving_in_thread(ranker, "--events", folder) as server:
        assert has_state_of(server, after(ranker, LATER))
        assert server.metric("recsys_posted_skipped_total") == 1


def test_a_stream_trains_on_each_event_once_even_if_files_are_alike(ranker, folder, tmp_path):
    respelled = [{k.upper(): str(v) for k, v in row.items()} for row in LOG[:100]]
    post_once(ranker, folder, LOG[:100], respelled, LOG[:150])
    with serving_in_thread(ranker, "--events", folder) as server:
        server.answer("/items", rows=[NEW])
    data = [f"data.path={folder}", "data.stream=true", "data.label=stars", "data.label_at_least=4"]
    run = [it for it in settings(tmp_path) if "min_count" not in it] + [f"run_dir={tmp_path}/run"]
    assert main(["train", *run, *data, "data.counters=none"]) == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["progressive"]["rows"] == 350


def test_a_batch_that_was_cut_anywhere_is_dropped_whole(folder):
    journal, rows = Journal(folder, "events", 0), [{"a": "}\n"}, {"a": [1]}, {"a": None}]
    with journal.locked() as end:
        first = journal.append(end, rows)
        journal.append(first, rows)
    whole = (file := folder / ".open/1").read_bytes()
    for length in range(first.offset, len(whole)):
        file.write_bytes(whole[:length])
        assert journal.end() == first
    file.write_bytes(whole[: first.offset + 2] + b"\0" * 9 + whole[first.offset + 11 :])
    assert Journal(folder, "events", 0).end() == first
    journal.seal()
    assert [rows_of(it) for _, it in journal.between(Position(1), first)] == [rows]
    shutil.rmtree(folder / ".open")
    assert Journal(folder, "events", 0).end() == Position(2)


def test_acknowledged_events_reach_all_workers_and_survive_a_kill(ranker, folder):
    acknowledged = []

    def post(server):
        with Client(server.base_url) as client, suppress(httpx.TransportError):
            for n in range(10**6):
                rows = [row | {"price": n + 0.5, "when": row["when"] + n} for row in LATER[:20]]
                client.answer("/events", rows=rows)
                acknowledged.extend(rows)

    with serving(ranker, "--events", folder, "--workers", 2) as server:
        parent = psutil.Process(server.process.pid)
        workers = [it for it in parent.children() if "spawn_main" in " ".join(it.cmdline())]
        clients = [Client(server.base_url) for _ in workers]
        for client, other in zip(clients, workers[::-1], strict=True):
            with (
                Journal(folder, "events", 1).locked(),
                Journal(folder / "_items", "items", 1).locked(),
            ):
                other.suspend()  # Not while it holds a lock.
                until(lambda it=other: it.status() == psutil.STATUS_STOPPED)
            try:
                client.get("/health")
            finally:
                other.resume()
        with closing(clients[0]), closing(clients[1]):
            clients[0].answer("/events", rows=LATER)
            time.sleep(1)
            assert has_state_of(clients[1], after(ranker, LATER))
        with ThreadPoolExecutor(1) as pool:
            posting = pool.submit(post, server)
            until(lambda: len(acknowledged) >= 200 or posting.done())
            for process in [parent, *parent.children()]:
                process.kill()
            posting.result()
    with serving_in_thread(ranker, "--events", folder) as server:
        until(lambda: len(sealed(folder)) >= len(LATER + acknowledged))
        assert has_state_of(server, after(ranker, sealed(folder)))
    assert sealed(folder)[: len(LATER + acknowledged)] == LATER + acknowledged
    assert len(sealed(folder)) - len(LATER + acknowledged) in (0, 20)
