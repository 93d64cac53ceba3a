"""What every request passes through: the token, the count and the clock."""

import hmac
import logging
import time
import traceback

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recsys.serving.server.errors import error_response
from recsys.serving.server.metrics import ServerMetrics

OPEN_ROUTES = ("/health", "/v2/health/live", "/v2/health/ready")
"""An orchestrator's probes carry no token."""
_CLIENT_LEFT = 499

log = logging.getLogger(__name__)


class AuthMiddleware:
    """Middleware that checks the token, and counts and times each request."""

    def __init__(self, app: ASGIApp, token: bytes, metrics: ServerMetrics) -> None:
        self._app, self._token, self._metrics = app, token, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), _CLIENT_LEFT

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await (self._app if self._admits(scope) else self._refuse)(
                scope, receive, noting_status
            )
        except ClientDisconnect:
            pass
        except Exception:
            # Escaped, since an exception may quote the request.
            log.error("%s failed: %a", _route(scope), traceback.format_exc())
            failure = error_response(500, "The server failed, and its log says why.")
            await failure(scope, receive, noting_status)
        finally:
            self._metrics.requests.labels(_route(scope), status).inc()
            self._metrics.seconds.labels(_route(scope)).observe(time.perf_counter() - start)

    def _admits(self, scope: Scope) -> bool:
        if not self._token or scope["path"] in OPEN_ROUTES:
            return True
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        given = token.encode("latin-1").strip()
        return hmac.compare_digest(given, self._token) and scheme.lower() == "bearer"

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._metrics.refusals.labels("token").inc()
        message = "Authorization: send `Bearer TOKEN`, with the token that the server was given."
        await error_response(401, message, {"WWW-Authenticate": "Bearer"})(scope, receive, send)


def _route(scope: Scope) -> str:
    """The pattern that matched, and never the path, which is the client's text."""
    return getattr(scope.get("route"), "path", "other")
