"""From a request's bytes to checked fields."""

import asyncio
import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from recsys.data.cells.chunk import shorten
from recsys.errors import UserError, suggest
from recsys.serving.server.errors import RefusalError
from recsys.serving.server.options import ServerOptions

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_DEEPEST = 6
_MOST_BYTES_SEARCHED = 100_000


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


async def read_body(
    request: Request, options: ServerOptions, on_piece: Callable[[int], None]
) -> bytes:
    """Read a request's body.

    Stops at the limit, whatever length the request declares. `on_piece` hears each size.
    """
    _limit(int(request.headers.get("content-length", 0)), options)
    body = bytearray()
    try:
        async with asyncio.timeout(options.patience_seconds):
            async for piece in request.stream():
                on_piece(len(piece))
                body += piece
                _limit(len(body), options)
    except TimeoutError:
        late = f"body: it did not arrive in {options.patience_seconds} s (--patience-seconds)."
        raise RefusalError(408, "slow", late) from None
    return bytes(body)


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
    _limit(len(body), options)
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


def _limit(size: int, options: ServerOptions) -> None:
    if size > options.max_body_bytes:
        most = f"{options.max_body_bytes:,} bytes (--max-body-mb)"
        raise RefusalError(413, "body", f"body: it is over the limit of {most}.")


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
