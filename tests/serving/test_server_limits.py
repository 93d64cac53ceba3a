"""The server's limits on a request's size, on its queue and on clients that stall."""

import gzip
import http.client
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from recsys.serving.served import Served
from tests.serving.shop import BODY, CONTEXT, ROWS, scores_of
from tests.support.servers import error_of, serving, serving_in_thread, until

HEAD = b"POST /score HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


def begin(server, length):
    """A request whose body is yet to come."""
    connection = server.connect()
    connection.sendall(HEAD % length)
    return connection


def status_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_limited_by_what_it_holds(encoding, pack, server, ranking):
    def post(content):
        return server.post("/score", content=content, headers={"Content-Encoding": encoding})

    packed = pack(json.dumps(BODY).encode())
    assert post(packed).json()["scores"] == scores_of(ranking)
    assert "--max-body-mb" in error_of(post(pack(b" " * 10**7)), 413)
    assert encoding in error_of(post(packed[:-3]))
    assert encoding in error_of(post(b"{}"))


def test_each_limit_refuses_just_beyond_itself(both):
    text = json.dumps(BODY).encode()
    assert both.post("/score", content=text.ljust(100_000)).status_code == 200
    assert "--max-body-mb" in error_of(both.post("/score", content=text.ljust(100_001)), 413)
    assert "--max-body-mb" in error_of(both.post("/score", content=iter([b" " * 999] * 101)), 413)
    with begin(both, 10**12) as connection:
        assert status_on(connection) == 413
    long = {"context": CONTEXT | {"recent": ["i1"] * 9000}, "rows": ROWS[:1] * 100}
    assert "context" in error_of(both.post("/score", json=long), 413)

    assert len(both.answer("/score", context=CONTEXT, rows=ROWS[:1] * 100)["scores"]) == 100
    assert "--max-rows" in error_of(both.post("/score", json={"rows": [{}] * 101}), 413)
    sparse = [{f"{row}.{cell}": 1 for cell in range(11)} for row in range(100)]
    assert "cells" in error_of(both.post("/score", json={"rows": sparse}), 413)
    assert "--max-top-k" in error_of(both.post("/recommend", json={"top_k": 21}), 413)

    assert error_of(both.post("/score", content=text, headers={"Content-Encoding": "br"}), 415)
    counts = [both.metric("recsys_refusals_total", reason=it) for it in ("body", "rows", "top_k")]
    assert counts == [4, 2, 1]


def test_a_full_queue_refuses_at_once_while_health_checks_pass(server, monkeypatch):
    score, entered, release = Served.score, [], threading.Event()

    def slowly(*arguments, **options):
        entered.append(1)
        release.wait()
        return score(*arguments, **options)

    monkeypatch.setattr(Served, "score", slowly)
    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        stack.callback(release.set)
        large = {"context": CONTEXT, "rows": ROWS * 30}
        waiting = [pool.submit(server.answer, "/score", **large) for _ in range(3)]
        until(lambda: len(entered) == 3)
        refused = server.post("/score", json=BODY)
        assert "--max-waiting" in error_of(refused, 503)
        assert refused.headers["Retry-After"] == "1"
        assert server.get("/health").status_code == 200
        assert server.metric("recsys_refusals_total", reason="waiting") == 1
    assert [len(it.result()["scores"]) for it in waiting] == [90] * 3
    assert server.answer("/score", **BODY)


def test_small_requests_that_arrive_together_count_as_waiting(ranking):
    text = json.dumps(BODY).encode()
    with serving(ranking, "--max-waiting", 3) as server, ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(8)]
        for connection in connections:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert status_on(connection) == 200
        (process := psutil.Process(server.process.pid)).suspend()
        stack.callback(process.resume)
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        for connection in connections:
            connection.sendall(HEAD % len(text) + text)
        process.resume()
        assert sorted(map(status_on, connections)) == [200] * 3 + [503] * 5


def test_a_client_that_stalls_holds_no_place(ranking, capsys):
    flags = ["--max-waiting", 1, "--patience-seconds", 1]
    with serving_in_thread(ranking, *flags) as server, ExitStack() as stack:
        assert server.answer("/score", **BODY)
        stalled = [stack.enter_context(server.connect()) for _ in range(3)]
        for connection in stalled:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert status_on(connection) == 200
            connection.sendall(HEAD % 100)
        # Now the server has seen all three. One that came during the next request would get 503.
        assert server.get("/health").status_code == 200
        assert server.answer("/score", **BODY)
        assert [*map(status_on, stalled)] == [408] * 3
        begin(server, 100).close()
        until(lambda: 'status="499"' in server.get("/metrics").text)
    assert not capsys.readouterr().err


def test_unfinished_bodies_hold_no_more_than_a_full_queue(ranking):
    flags = ["--max-waiting", 1, "--max-body-mb", 0.01]
    with serving_in_thread(ranking, *flags) as server:
        with begin(server, 10_000) as stalled:
            stalled.sendall(b" " * 9_999)
            until(lambda: "Unfinished bodies" in server.post("/score", json=BODY).text)
        until(lambda: server.post("/score", json=BODY).status_code == 200)


def test_a_client_that_leaves_the_queue_frees_its_place_and_is_not_scored(ranking, monkeypatch):
    score, entered, release = Served.score, [], threading.Event()

    def slowly(self, rows, *arguments, **options):
        entered.append(len(rows))
        if len(rows) > len(ROWS):
            release.wait()
        return score(self, rows, *arguments, **options)

    def status():
        return server.post("/score", json={"rows": 0}).status_code

    monkeypatch.setattr(Served, "score", slowly)
    text = json.dumps({"context": CONTEXT, "rows": ROWS * 40}).encode()
    with serving_in_thread(ranking, "--max-waiting", 5) as server, ThreadPoolExecutor(4) as pool:
        try:
            asked = {"context": CONTEXT, "rows": ROWS * 30}
            busy = [pool.submit(server.answer, "/score", **asked) for _ in range(4)]
            until(lambda: len(entered) == 4)
            with begin(server, len(text)) as leaving:
                leaving.sendall(text)
                until(lambda: status() == 503)
            until(lambda: status() == 400)
            assert server.answer("/score", **BODY)
        finally:
            release.set()
        assert all(it.result() for it in busy)
    assert entered == [90] * 4 + [3]
