"""The command: who may connect, what stops it from starting, its workers, and its end."""

import http.client
import json
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, closing

import psutil
import pytest

from recsys.cli import main
from recsys.serving.server.running import permitted_address
from tests.serving.shop import BODY, copy_of, exported, flip_a_bit, scores_of
from tests.support.servers import Client, options_of, serving, serving_in_thread, until

OPEN_ROUTES = ["/health", "/v2/health/live", "/v2/health/ready"]


@pytest.fixture
def ranking(tmp_path_factory):
    return exported(tmp_path_factory, "ranking")


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs the command up to its one message. If that never comes, nothing is served."""
    monkeypatch.delenv("RECSYS_SERVE_TOKEN", raising=False)
    monkeypatch.setattr("uvicorn.Config", lambda *_, **__: pytest.fail("it started"))

    def run(*arguments):
        assert main(["serve", "--port", "0", *map(str, arguments)]) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [it for it in children if is_alive(it) and "spawn_main" in " ".join(it.cmdline())]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def client_of(worker, server):
    """A client whose one connection this worker has accepted, since the others were paused."""
    others = [it for it in workers_of(server) if it != worker]
    client = Client(server.base_url)
    with ExitStack() as stack:
        for other in others:
            other.suspend()
            stack.callback(other.resume)
            until(lambda it=other: it.status() == psutil.STATUS_STOPPED)
        client.get("/health")
    return closing(client)


def is_refused(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
@pytest.mark.parametrize("token", [None, "", " \n"])
def test_other_addresses_than_loopback_are_refused_unbound(host, token, refusal, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it was bound"))
    if token is not None:
        monkeypatch.setenv("RECSYS_SERVE_TOKEN", token)
    message = refusal("exported", "--host", host)
    assert "RECSYS_SERVE_TOKEN" in message
    assert "--allow-anonymous" in message


@pytest.mark.parametrize(
    ("flags", "token", "address"),
    [
        ("", "", "127.0.0.1"),
        ("--host localhost", "", "127.0.0.1"),
        ("--host ::1", "", "::1"),
        ("--host 0.0.0.0", "secret", "0.0.0.0"),
        ("--host 0.0.0.0 --allow-anonymous", "", "0.0.0.0"),
    ],
)
def test_which_addresses_would_be_bound(flags, token, address):
    assert permitted_address(options_of("exported", *flags.split(), token=token))[1][0] == address


def test_a_token_is_needed_on_loopback_too_except_by_health_checks(ranking):
    with serving_in_thread(ranking, token="secret") as server, Client(server.base_url) as stranger:
        paths = server.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/health/../metrics")]
        statuses = {path: stranger.request(method, path).status_code for method, path in routes}
        assert statuses == dict.fromkeys(statuses, 401) | dict.fromkeys(OPEN_ROUTES, 200)
        for wrong in ("Bearer secre", "Bearer secrets", "Basic secret", "secret", b"Bearer \xff"):
            response = stranger.post("/score", json=BODY, headers={"Authorization": wrong})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert server.answer("/score", **BODY)["scores"] == scores_of(ranking)
        assert server.metric("recsys_refusals_total", reason="token") == len(routes) - 3 + 5


def test_what_stops_it_from_starting_is_one_message(refusal, ranking, tmp_path, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(ranking, "--port", taken.getsockname()[1])
    assert f"{tmp_path} is not an export" in refusal(tmp_path)
    damaged = copy_of(tmp_path_factory, "ranking", tmp_path / "damaged")
    flip_a_bit(damaged / "model.safetensors")
    assert f"{damaged}/model.safetensors is damaged" in refusal(damaged)
    towers = exported(tmp_path_factory, "towers")
    assert "not a retrieval model" in refusal(ranking, "--ranker", ranking)
    assert "not a ranking one" in refusal(towers, "--ranker", towers)
    assert "nowhere.Model" in refusal(ranking, "--model-class", "nowhere.Model")
    for flag, value in [("--port", 70000), ("--workers", 0), ("--watch-seconds", "nan")]:
        assert f"{flag}={value}" in refusal(ranking, flag, value)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains_and_leaves_nothing(workers, ranking, tmp_path):
    flags, text = ["--workers", workers], json.dumps(BODY).encode()
    with serving(ranking, *flags, token="t0ps3cret", TMPDIR=str(tmp_path)) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with server.connect() as connection, http.client.HTTPResponse(connection) as response:
            connection.sendall(
                b"POST /score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t0ps3cret\r\n"
                b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(text)
            )
            assert b"100 Continue" in connection.recv(100)
            server.process.send_signal(signal.SIGTERM)
            until(lambda: is_refused(server))
            connection.sendall(text)
            response.begin()
            assert json.loads(response.read())["scores"] == scores_of(ranking)
        assert server.process.wait() == 0
        until(lambda: not any(map(is_alive, children)))
        assert list(tmp_path.iterdir()) == []
        assert len(server.log().splitlines()) == 2, server.log()
        assert "t0ps3cret" not in server.log()


def test_workers_add_up_their_metrics_and_outlive_damage(tmp_path_factory, tmp_path):
    live, new = (
        copy_of(tmp_path_factory, "ranking", tmp_path / "live"),
        exported(tmp_path_factory, "warm"),
    )
    (scratch := tmp_path / "scratch").mkdir()
    with serving(live, "--workers", 2, "--watch-seconds", 0.05, TMPDIR=str(scratch)) as server:
        first, second = workers_of(server)
        with client_of(first, server) as one, client_of(second, server) as other:
            for client in (one, other, other):
                client.answer("/score", **BODY)
            for client in (one, other):
                until(lambda c=client: c.metric("recsys_requests_total", route="/score") == 3)
                assert client.metric("recsys_unknown_ids_total", feature="item") == 3
            shutil.copytree(new, live, dirs_exist_ok=True)
            for client in (one, other):
                until(lambda c=client: c.answer("/score", **BODY)["scores"] == scores_of(new))
            until(lambda: one.metric("recsys_reloads_total", outcome="switched") == 1)
            until(lambda: len(list(scratch.glob("*/*/model.json"))) == 2)  # A copy and its link.

            flip_a_bit(live / "model.safetensors")
            until(lambda: other.metric("recsys_export_stale"))
            assert "Kept model" in server.log()
        first.kill()
        [third] = until(lambda: set(workers_of(server)) - {first, second})
        with client_of(third, server) as client:
            assert client.answer("/score", **BODY)["scores"] == scores_of(new)
            assert client.metric("recsys_reloads_total", outcome="switched") == 1

        server.process.kill()
        until(lambda: not is_alive(second) and not is_alive(third))


def test_serving_imports_nothing_heavy(tmp_path_factory, ranking):
    towers = exported(tmp_path_factory, "towers")
    command = [sys.executable, "-X", "importtime", "-m", "recsys"]
    with serving(towers, "--ranker", ranking, command=command) as server:
        server.answer("/score", **BODY)
        server.answer("/recommend", context=BODY["context"] | {"price": 1, "tags": []})
        imported = {line.rpartition("|")[2].strip() for line in server.log().splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "torchrec", "fbgemm_gpu", "numba", "hydra", "pandas"}
