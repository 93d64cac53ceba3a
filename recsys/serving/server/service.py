"""The models in use, and taking turns at them."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from recsys.serving.served import Served
from recsys.serving.server.bodies import RefusalError, inflate, limit_bytes
from recsys.serving.server.metrics import ServerMetrics
from recsys.serving.server.options import ServerOptions
from recsys.serving.server.reloading import Watched
from recsys.serving.server.served_log import ServedLog

_SMALL_BYTES = 2048
"""A few rows take no longer than the hop to a thread, so the event loop scores them itself."""
_THREADS = 4
"""More would only take the interpreter away from the event loop, and so from health checks."""


@dataclass(frozen=True)
class LoadedModels:
    """The models of one moment. A request keeps its own, so a switch cannot mix its answer."""

    model: Served
    ranker: Served | None
    options: ServerOptions
    metrics: ServerMetrics
    log: ServedLog | None = None

    @property
    def scorer(self) -> Served:
        return self.ranker or self.model

    @property
    def identities(self) -> dict[str, str]:
        roles = {"model": self.model, "ranker": self.ranker}
        return {role: served.identity for role, served in roles.items() if served}

    def score(self, rows: Any, context: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, int]]:
        """The scores as [rows] or [rows, tasks], and the unknown ids by feature."""
        scored = self.scorer.score(rows, context, strict=True)
        self.metrics.count("ranker" if self.ranker else "model", len(scored.scores), scored.unknown)
        return presentable(scored.scores, lambda row: f"rows[{row}]"), scored.unknown


def presentable(scores: np.ndarray, name_of: Callable[[int], str]) -> np.ndarray:
    """Refuse scores that are not finite, as JSON lacks those, and flatten those of one task."""
    if not (finite := np.isfinite(scores)).all():
        raise HTTPException(
            422,
            f"{name_of(int(finite.all(axis=1).argmin()))}: its score is not finite. A number in "
            "the request is far beyond what the model was trained on, or the model has diverged.",
        )
    return scores[:, 0] if scores.shape[1] == 1 else scores


class Service:
    """Admits requests up to the limits, and runs each on the event loop or in a thread."""

    def __init__(
        self,
        watched: list[Watched],
        options: ServerOptions,
        metrics: ServerMetrics,
        log: ServedLog | None,
    ) -> None:
        self.watched, self.options, self.metrics, self.log = watched, options, metrics, log
        self.threads = ThreadPoolExecutor(_THREADS, "scoring")
        self._waiting = 0
        self._arriving_bytes = 0

    def loaded(self) -> LoadedModels:
        served = {it.role: it.served for it in self.watched}
        for model in served.values():
            model.export.watch.require_unwritten()
        return LoadedModels(
            served["model"], served.get("ranker"), self.options, self.metrics, self.log
        )

    async def answer(
        self, request: Request, work: Callable[[LoadedModels, bytes], Response], heavy: bool = False
    ) -> Response:
        """`heavy` work takes long however short its request is."""
        self._require_room()
        body = await self._body_of(request)
        self._require_room()
        self._waiting += 1
        try:
            encoding = request.headers.get("content-encoding", "identity").lower()
            if heavy or len(body) > _SMALL_BYTES or encoding != "identity":
                return await self._in_thread(request, partial(self._do, work, body, encoding))
            # Requests that arrived with this one must be counted before it holds the loop.
            await asyncio.sleep(0)
            return self._do(work, body, encoding)
        finally:
            self._waiting -= 1

    def _require_room(self) -> None:
        if self._waiting >= self.options.max_waiting:
            limit = f"{self._waiting:,} requests are waiting, which is the limit (--max-waiting)."
            raise RefusalError(503, "waiting", limit)

    async def _body_of(self, request: Request) -> bytes:
        """Read a body up to the limit, whatever length it declares.

        Until it is whole, a request counts by the bytes that it has sent, and has no place.
        """
        options, body = self.options, bytearray()
        limit_bytes(int(request.headers.get("content-length", 0)), options)
        most = options.max_waiting * options.max_body_bytes
        try:
            async with asyncio.timeout(options.patience_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    if self._arriving_bytes > max(most, len(body)):
                        limit = f"{most:,} bytes (--max-waiting x --max-body-mb)"
                        raise RefusalError(503, "waiting", f"Unfinished bodies hold {limit}.")
                    limit_bytes(len(body), options)
            return bytes(body)
        except TimeoutError:
            late = f"body: it did not arrive in {options.patience_seconds} s (--patience-seconds)."
            raise RefusalError(408, "slow", late) from None
        finally:
            self._arriving_bytes -= len(body)

    async def _in_thread(self, request: Request, job: Callable[[], Response]) -> Response:
        """If the client leaves before its turn, the job is never begun."""
        held = [job]  # The pool keeps a cancelled call until its turn, and must not keep the body.
        done = asyncio.get_running_loop().run_in_executor(self.threads, lambda: held.pop()())
        left: asyncio.Future[Any] = asyncio.ensure_future(_departure(request))
        try:
            await asyncio.wait([done, left], return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise ClientDisconnect
            return done.result()
        finally:
            left.cancel()
            done.cancel()
            held.clear()

    def _do(
        self, work: Callable[[LoadedModels, bytes], Response], body: bytes, encoding: str
    ) -> Response:
        loaded = self.loaded()
        response = work(loaded, inflate(body, encoding, self.options))
        for role, identity in loaded.identities.items():
            response.headers.append(f"Recsys-{role}", identity)
        return response


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
