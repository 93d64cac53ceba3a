"""Saying no: every error is `{"error": "..."}`, as the Open Inference Protocol has it."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from recsys.serving.server.options import ServerOptions

_MOST_CHARACTERS = 2000
_CONTEXT_BODIES = 16


class RefusalError(Exception):
    """A request that is not served, though it may be well formed. `reason` labels a metric."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Make an error's response. It may quote a request, so it is cut short and escaped."""
    if len(message) > _MOST_CHARACTERS:
        message = f"{message[: _MOST_CHARACTERS // 2]} ... {message[-_MOST_CHARACTERS // 2 :]}"
    body = to_json({"error": message.encode(errors="backslashreplace").decode()})
    return Response(body, status, headers, "application/json")


def limit_rows(field: str, rows: int, columns: int, options: ServerOptions) -> None:
    """Refuse a request with too many rows or cells.

    A cell that is left out takes no room in a body, and does once the rows are columns.
    """
    if rows > options.max_rows:
        limit = f"the limit is {options.max_rows:,} (--max-rows)"
        raise RefusalError(413, "rows", f"{field}: there are {rows:,} rows, and {limit}.")
    if rows * columns > options.max_body_bytes:
        table = f"{rows:,} rows of {columns:,} columns"
        raise RefusalError(413, "rows", f"{field}: {table} are more cells than a body has bytes.")


def limit_context(
    field: str, context: Mapping[str, Any], rows: int, options: ServerOptions
) -> None:
    """Refuse a context that is too large once it is repeated for every row."""
    size, most = len(to_json(context)), _CONTEXT_BODIES * options.max_body_bytes
    if size * rows > most:
        raise RefusalError(
            413,
            "body",
            f"{field}: {size:,} bytes are shared by {rows:,} rows, and the limit of that product "
            f"is {most:,} ({_CONTEXT_BODIES} times --max-body-mb).",
        )
