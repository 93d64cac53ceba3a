"""From a request's bytes to checked fields, within the server's limits."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json, to_json
from starlette.exceptions import HTTPException

from recsys.data.cells.chunk import shorten
from recsys.errors import UserError, suggest
from recsys.serving.server.options import ServerOptions

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_DEEPEST = 6
_MOST_BYTES_SEARCHED = 100_000
_CONTEXT_BODIES = 16
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


class RefusalError(HTTPException):
    """A request that is not served, though it may be well formed. `reason` labels a metric."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.reason = reason


class StrictBody(BaseModel):
    """A body whose checks stop at the first fault, as pydantic takes a kilobyte to record each.

    So each list of a subclass must be `fail_fast`.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("object", "it must be an object.")
        for name in given:
            if name not in cls.model_fields:
                hint = suggest(name[:100], cls.model_fields)
                raise PydanticCustomError("field", f"there is no field {shorten(name)}. {hint}")
        return given


_Body = TypeVar("_Body", bound=BaseModel)


def inflate(body: bytes, encoding: str, options: ServerOptions) -> bytes:
    """Decompress a body, up to the limit on its size."""
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, f"Content-Encoding: {encoding!r} is neither gzip nor deflate.")
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(body, options.max_body_bytes + 1)
    except zlib.error as error:
        raise UserError(
            f"body: it is not {encoding}, as Content-Encoding says ({error})."
        ) from None
    limit_bytes(len(body), options)
    if not inflater.eof or inflater.unused_data:
        raise UserError(f"body: it is not one whole {encoding} stream.")
    return body


def read_json(body: bytes) -> Any:
    """Parse a body, or name the field that can't be read."""
    try:
        return from_json(body)
    except ValueError as error:
        unplaced = (), f"Invalid JSON: {error}."
    searched = _leniently(body) if len(body) <= _MOST_BYTES_SEARCHED else None
    path, problem = next(_unreadable(searched), unplaced)
    raise UserError(f"{_field(path)}: {problem}")


def checked(form: type[_Body], given: Any) -> _Body:
    """Validate parsed JSON as `form`, or name the field that is wrong."""
    try:
        return form.model_validate(given)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
    raise UserError(f"{_field(error['loc'])}: {error['msg'].removesuffix('.')}.")


def limit_bytes(size: int, options: ServerOptions) -> None:
    """Refuse a body that is too large."""
    if size > options.max_body_bytes:
        most = f"{options.max_body_bytes:,} bytes (--max-body-mb)"
        raise RefusalError(413, "body", f"body: it is over the limit of {most}.")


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


def limit_context(field: str, context: Any, rows: int, options: ServerOptions) -> None:
    """Refuse a context that is too large once it is repeated for every row."""
    size, most = len(to_json(context)), _CONTEXT_BODIES * options.max_body_bytes
    if size * rows > most:
        raise RefusalError(
            413,
            "body",
            f"{field}: {size:,} bytes are shared by {rows:,} rows, and the limit of that product "
            f"is {most:,} ({_CONTEXT_BODIES} times --max-body-mb).",
        )


def _field(path: Sequence[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "body"


def _leniently(body: bytes) -> Any:
    """Pydantic's parser gives only the position of what it rejects. Python's lets us find it."""
    try:
        return json.loads(body, parse_int=float)
    except (ValueError, RecursionError):
        return None


def _unreadable(value: Any, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if len(path) > _DEEPEST:
        yield path, "it is nested too deeply."
    elif isinstance(value, float) and math.isinf(value):
        yield path, "the number is too large."
    elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        yield path, "the text has a lone surrogate, so it is not Unicode."
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unreadable(key, *path, key)
            yield from _unreadable(inner, *path, key)
