"""From a request's bytes to checked fields."""

import asyncio
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from recsys.errors import UserError, suggest
from recsys.serving.server.options import ServerOptions
from recsys.serving.server.refusals import RefusalError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_DEEPEST = 6


class StrictBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


_Body = TypeVar("_Body", bound=BaseModel)


async def read_body(request: Request, options: ServerOptions) -> bytes:
    """Stops at the limit, whatever length the request declares."""
    _limit(int(request.headers.get("content-length", 0)), options)
    body = bytearray()
    try:
        async with asyncio.timeout(options.patience_seconds):
            async for piece in request.stream():
                body += piece
                _limit(len(body), options)
    except TimeoutError:
        late = f"body: it did not arrive in {options.patience_seconds} s (--patience-seconds)."
        raise RefusalError(408, "slow", late) from None
    return bytes(body)


def inflate(body: bytes, encoding: str, options: ServerOptions) -> bytes:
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


def parse(form: type[_Body], body: bytes) -> _Body:
    try:
        return form.model_validate_json(body)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
    path, problem = error["loc"], f"{error['msg']}."
    if error["type"] == "json_invalid":
        path, problem = next(_unreadable(_leniently(body)), (path, problem))
    elif error["type"] == "extra_forbidden" and len(path) == 1:
        problem = f"there is no such field. {suggest(str(path[0])[:100], form.model_fields)}"
    raise UserError(f"{_field(path)}: {problem}")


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
