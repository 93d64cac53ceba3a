"""Load for `recsys serve`, on loopback: its latency, and what replacing its export loses.

The client writes prepared bytes to kept-alive sockets from one thread, so that it leaves the cores
to the server. Each client sends its next request when it has the answer to the last.
"""

import asyncio
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import uvloop

from recsys.serving.served import Served

_WARM_UP_SECONDS = 1.0
_PATIENCE_SECONDS = 60
_CLIENTS = 16
_LENGTH = re.compile(rb"(?i)\ncontent-length: (\d+)")
_MODEL = re.compile(rb"(?i)\nrecsys-model: (\w+)")


def latency(
    export: Path, bodies: list[dict], clients: int, seconds: float, workers: int = 1
) -> dict[str, float]:
    """Send `bodies` in turn: those with `rows` to /score, and the others to /recommend.

    `cpu_ms` is the CPU time of the server's processes for each request.
    """
    requests = itertools.cycle([_request(body) for body in bodies])

    async def client(port: int, until: float) -> list[float]:
        waits = []
        with closing(await _Connection.to(port)) as connection:
            while (start := time.perf_counter()) < until:
                answer = await connection.ask(next(requests))
                waits.append(time.perf_counter() - start)
                if answer.status != 200:
                    raise RuntimeError(f"The server answered {answer.status}: {answer.body!r}")
        return waits

    async def load(port: int, seconds: float) -> dict[str, float]:
        idle, start = _cpu_seconds(server), time.perf_counter()
        each = await asyncio.gather(*(client(port, start + seconds) for _ in range(clients)))
        took, waits = time.perf_counter() - start, np.concatenate(each)
        p50, p99 = 1e3 * np.quantile(waits, [0.5, 0.99])
        busy = {"cpu_ms": 1e3 * (_cpu_seconds(server) - idle) / len(waits)}
        return {"p50_ms": float(p50), "p99_ms": float(p99), "per_second": len(waits) / took} | busy

    with _server(export, "--workers", str(workers)) as (port, server):
        uvloop.run(_until_answering(port))
        # Workers start at different times, and a connection stays with the one that accepted it.
        uvloop.run(load(port, min(seconds, _WARM_UP_SECONDS * workers)))
        return uvloop.run(load(port, seconds))


def posting(export: Path, bodies: list[dict], folder: Path) -> dict[str, float]:
    """Events for each second of one worker's CPU time and of the clock, and in a replay."""
    requests, events = (
        [_request(it, "/events") for it in bodies],
        sum(len(it["rows"]) for it in bodies),
    )

    async def load(port: int) -> None:
        with closing(await _Connection.to(port)) as connection:
            for request in requests:
                if (answer := await connection.ask(request)).status != 200:
                    raise RuntimeError(f"The server answered {answer.status}: {answer.body!r}")

    with _server(export, "--events", str(folder)) as (port, server):
        uvloop.run(_until_answering(port))
        idle, start = _cpu_seconds(server), time.perf_counter()
        uvloop.run(load(port))
        busy, took = _cpu_seconds(server) - idle, time.perf_counter() - start
    with _server(export, "--events", str(folder)) as (port, server):
        uvloop.run(_until_answering(port))
        replay = _cpu_seconds(server) - idle
    seconds = {"per_cpu_second": busy, "per_second": took, "replayed_per_cpu_second": replay}
    return {name: events / max(it, 0.01) for name, it in seconds.items()}


def replacements(
    exports: list[Path], body: dict, requests: int = 100_000, swaps: int = 20, workers: int = 1
) -> dict[str, int]:
    """Send at least `requests` to /score, while the served folder becomes each export in turn.

    An answer is `lost` if it is not a 200, and `mixed` if its scores are not those of the model
    that its header names. `switches` counts the replacements that answers were seen to follow.
    """
    models = [Served.open(export) for export in exports]
    wanted = {it.identity: it.score(body["rows"], body.get("context")).scores for it in models}
    if len({scores.tobytes() for scores in wanted.values()}) != len(exports) or len(exports) < 2:
        raise ValueError("It takes two or more exports that score the body differently.")
    request, counts = _request(body), Counter(sent=0, lost=0, mixed=0, switches=0)
    latest: list[str] = []

    async def client(port: int, swapping: asyncio.Task[None]) -> None:
        while counts["sent"] < requests or not swapping.done():
            with closing(await _Connection.to(port)) as connection:
                while counts["sent"] < requests or not swapping.done():
                    counts["sent"] += 1
                    try:
                        async with asyncio.timeout(_PATIENCE_SECONDS):
                            judge(await connection.ask(request))
                    except (OSError, EOFError):
                        counts["lost"] += 1
                        break

    def judge(answer: _Answer) -> None:
        if answer.status != 200:
            counts["lost"] += 1
            return
        scores, own = np.ravel(json.loads(answer.body)["scores"]), wanted.get(answer.model)
        counts["mixed"] += own is None or bool(np.abs(scores - own.ravel()).max() > 1e-9)
        latest[:] = [*latest[-4 * _CLIENTS :], answer.model]

    async def swap(folder: Path) -> None:
        for turn in range(1, swaps + 1):
            while counts["sent"] < turn * requests / (swaps + 1):
                await asyncio.sleep(0.01)
            await asyncio.to_thread(_replace, folder, exports[turn % len(exports)])
            only, deadline = {models[turn % len(exports)].identity}, time.time() + _PATIENCE_SECONDS
            while set(latest) != only and time.time() < deadline:
                await asyncio.sleep(0.01)
            counts["switches"] += set(latest) == only

    async def load(port: int, folder: Path) -> None:
        await _until_answering(port)
        swapping = asyncio.create_task(swap(folder))
        await asyncio.gather(swapping, *(client(port, swapping) for _ in range(_CLIENTS)))

    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(exports[0], Path(scratch, "export"))
        with _server(folder, "--workers", str(workers), "--watch-seconds", "0.1") as (port, _):
            uvloop.run(load(port, folder))
    return dict(counts)


def _cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(it.cpu_times()[:2]) for it in [server, *server.children()])


class _Answer(NamedTuple):
    status: int
    model: str
    body: bytes


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def to(cls, port: int) -> "_Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, request: bytes) -> _Answer:
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(_LENGTH.findall(head)[0]))
        return _Answer(int(head[9:12]), b"".join(_MODEL.findall(head)).decode(), body)

    def close(self) -> None:
        self._writer.close()


def _request(body: dict[str, Any], route: str = "") -> bytes:
    route, text = route or ("/score" if "rows" in body else "/recommend"), json.dumps(body)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    return f"POST {route} HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode()


async def _until_answering(port: int) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        with closing(await _Connection.to(port)) as connection:
            await connection.ask(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")


def _replace(folder: Path, export: Path) -> None:
    """With two renames, so that for a moment there is no export at all."""
    new = shutil.copytree(export, folder.with_name("new"))
    old = folder.rename(folder.with_name("old"))
    new.rename(folder)
    shutil.rmtree(old)


@contextmanager
def _server(export: Path, *flags: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "recsys", "serve", str(export), "--port", "0", *flags]
    environment = os.environ | {"RECSYS_SERVE_TOKEN": "", "ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = next((line for line in server.stdout or () if line.startswith("Serving at")), "")
            if not said:
                raise RuntimeError(f"`recsys serve` ended with status {server.wait()}.")
            yield int(said.rpartition(":")[2]), psutil.Process(server.pid)
        finally:
            server.terminate()
