"""The routes, and what every request passes through: the token, errors, the count and the clock."""

import hmac
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recsys.errors import UserError
from recsys.serving.export import OverwrittenError
from recsys.serving.server import answers, protocol
from recsys.serving.server.bodies import RefusalError
from recsys.serving.server.events import EventFolder
from recsys.serving.server.metrics import ServerMetrics
from recsys.serving.server.openapi import describe_api
from recsys.serving.server.service import Service
from recsys.storage import DamagedFileError

_OPEN_ROUTES = ("/health", "/v2/health/live", "/v2/health/ready")
"""An orchestrator's probes carry no token."""
_CLIENT_LEFT = 499
_MOST_CHARACTERS = 2000

log = logging.getLogger(__name__)


def make_app(
    service: Service, background: AbstractContextManager[None], events: EventFolder | None
) -> FastAPI:
    """Build the app with its routes. `background` is entered for as long as it serves."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with background, service.threads:
            yield

    app = FastAPI(
        title="recsys",
        version=service.options.version,
        lifespan=lifespan,
        exception_handlers={HTTPException: partial(_answer_error, service.metrics)},
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(AuthMiddleware, service)
    _add_own_routes(app, service)
    _add_event_routes(app, service, events)
    _add_protocol_routes(app, service)
    # Made anew each time, since a replacement may have other columns.
    app.openapi = lambda: describe_api(app, service.loaded())  # type: ignore[method-assign]
    return app


def _add_own_routes(app: FastAPI, service: Service) -> None:
    @app.post("/score", response_model=answers.ScoreAnswer)
    async def score(request: Request) -> Response:
        """A score for each row."""
        return await service.answer(request, answers.score)

    @app.post("/recommend", response_model=answers.RecommendAnswer | answers.RecommendAnswers)
    async def recommend(request: Request) -> Response:
        """The best items that pass the rules, for one user or several."""
        return await service.answer(request, answers.recommend, heavy=True)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Whether requests can be answered, and by which model."""
        return {"status": "ok", **service.loaded().identities}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Prometheus metrics, summed over the workers."""
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_event_routes(app: FastAPI, service: Service, folder: EventFolder | None) -> None:
    async def post(request: Request, kind: str) -> Response:
        if folder is None:
            raise HTTPException(404, f"/{kind} is off. Start the server with --events FOLDER.")
        return await service.answer(request, partial(answers.post, folder, kind), heavy=True)

    @app.post("/events", response_model=answers.PostAnswer, include_in_schema=bool(folder))
    async def events(request: Request) -> Response:
        """Take events into histories, seen items and counters, and keep them for a stream."""
        return await post(request, "events")

    @app.post("/items", response_model=answers.PostAnswer, include_in_schema=bool(folder))
    async def items(request: Request) -> Response:
        """Make items known and recommendable, or change their values."""
        return await post(request, "items")


def _add_protocol_routes(app: FastAPI, service: Service) -> None:
    tags: list[Any] = ["Open Inference Protocol"]

    def for_model(method: str, ending: str) -> Callable[[Callable[..., Any]], None]:
        def add(route: Callable[..., Any]) -> None:
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
                app.add_api_route(model + ending, route, methods=[method], tags=tags)

        return add

    @for_model("POST", "/infer")
    async def infer(request: Request) -> Response:
        protocol.require_model(**request.path_params)
        json_length = request.headers.get(protocol.JSON_LENGTH)
        return await service.answer(request, partial(protocol.infer, json_length))

    @for_model("GET", "")
    async def model_metadata(request: Request) -> dict[str, Any]:
        protocol.require_model(**request.path_params)
        return protocol.model_metadata(service.loaded().scorer)

    @for_model("GET", "/ready")
    async def model_ready(request: Request) -> dict[str, Any]:
        protocol.require_model(**request.path_params)
        return {"name": protocol.MODEL, **await ready()}

    @app.get("/v2", tags=tags)
    async def server_metadata() -> dict[str, Any]:
        return {"name": "recsys", "version": app.version, "extensions": ["binary_tensor_data"]}

    @app.get("/v2/health/live", tags=tags)
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready", tags=tags)
    async def ready() -> dict[str, bool]:
        return {"ready": bool(service.loaded())}


class AuthMiddleware:
    """Middleware that checks the token, answers errors, and counts and times each request."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._token, self._metrics = app, service.options.token, service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), _CLIENT_LEFT

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._require_token(scope)
            await self._app(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = await _answer_error(self._metrics, Request(scope), error)
            await response(scope, receive, noting_status)
        finally:
            self._metrics.requests.labels(_route(scope), status).inc()
            self._metrics.seconds.labels(_route(scope)).observe(time.perf_counter() - start)

    def _require_token(self, scope: Scope) -> None:
        if not self._token or scope["path"] in _OPEN_ROUTES:
            return
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        given = token.encode("latin-1").strip()
        if not (hmac.compare_digest(given, self._token) and scheme.lower() == "bearer"):
            way = "send `Bearer TOKEN`, with the token that the server was given"
            raise RefusalError(401, "token", f"Authorization: {way}.")


async def _answer_error(metrics: ServerMetrics, request: Request, error: Exception) -> Response:
    """As the Open Inference Protocol has it. It may quote a request, so it is cut and escaped."""
    failure = _as_http_error(error, request.scope)
    if isinstance(failure, RefusalError):
        metrics.refusals.labels(failure.reason).inc()
    if len(message := failure.detail) > _MOST_CHARACTERS:
        message = f"{message[: _MOST_CHARACTERS // 2]} ... {message[-_MOST_CHARACTERS // 2 :]}"
    body = to_json({"error": message.encode(errors="backslashreplace").decode()})
    return Response(body, failure.status_code, failure.headers, "application/json")


def _as_http_error(error: Exception, scope: Scope) -> HTTPException:
    """What is logged is escaped, since an exception may quote the request."""
    match error:
        case HTTPException():
            return error
        case OverwrittenError():
            problem = "The export's files were written to while in use, and are not yet whole."
            return RefusalError(503, "overwritten", problem)
        case DamagedFileError():
            log.error("%a", str(error))
            return HTTPException(500, "The export is damaged, and the server's log says where.")
        case UserError():
            return HTTPException(400, str(error))
    log.error("%s failed: %a", _route(scope), traceback.format_exc())
    return HTTPException(500, "The server failed, and its log says why.")


def _route(scope: Scope) -> str:
    """The pattern that matched, and never the path, which is the client's text."""
    return getattr(scope.get("route"), "path", "other")
