"""The routes, and which status each kind of error gets."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from recsys.errors import UserError
from recsys.serving.export import OverwrittenError
from recsys.serving.server import answers, protocol
from recsys.serving.server.errors import RefusalError, error_response
from recsys.serving.server.middleware import AuthMiddleware
from recsys.serving.server.openapi import describe_api
from recsys.serving.server.service import Service
from recsys.storage import DamagedFileError

log = logging.getLogger(__name__)


def make_app(service: Service, background: AbstractContextManager[None]) -> FastAPI:
    """Build the app with its routes. `background` is entered for as long as it serves."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with background, service.threads:
            yield

    app = FastAPI(
        title="recsys",
        version=service.options.version,
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(AuthMiddleware, service.options.token, service.metrics)
    _add_own_routes(app, service)
    _add_protocol_routes(app, service)
    _add_errors(app, service)
    # Made anew each time, since a replacement may have other columns.
    app.openapi = lambda: describe_api(app, service.loaded())  # type: ignore[method-assign]
    return app


def _add_own_routes(app: FastAPI, service: Service) -> None:
    @app.post("/score", response_model=answers.ScoreAnswer)
    async def score(request: Request) -> Response:
        """A score for each row."""
        return await service.answer(request, answers.score)

    @app.post("/recommend", response_model=answers.RecommendAnswer)
    async def recommend(request: Request) -> Response:
        """The best items for one user."""
        return await service.answer(request, answers.recommend, heavy=True)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Whether requests can be answered, and by which model."""
        return {"status": "ok", **service.loaded().identities}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Prometheus metrics, summed over the workers."""
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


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


def _add_errors(app: FastAPI, service: Service) -> None:
    @app.exception_handler(UserError)
    async def bad_request(_: Request, error: UserError) -> Response:
        return error_response(400, str(error))

    @app.exception_handler(HTTPException)
    async def other_status(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(RefusalError)
    async def refused(_: Request, error: RefusalError) -> Response:
        service.metrics.refusals.labels(error.reason).inc()
        headers = {503: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(error.status)
        return error_response(error.status, str(error), headers)

    @app.exception_handler(OverwrittenError)
    async def overwritten(request: Request, _: OverwrittenError) -> Response:
        problem = "The export's files were written to while in use, and are not yet whole."
        return await refused(request, RefusalError(503, "overwritten", problem))

    @app.exception_handler(DamagedFileError)
    async def damaged(_: Request, error: DamagedFileError) -> Response:
        log.error("%a", str(error))
        return error_response(500, "The export is damaged, and the server's log says where.")
