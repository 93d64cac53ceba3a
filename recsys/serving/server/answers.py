"""`/score`, `/recommend`, `/events` and `/items`."""

from typing import Any, TypeVar

import numpy as np
from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response

from recsys.data.cells.chunk import shorten
from recsys.errors import UserError, suggest
from recsys.serving.served import Served
from recsys.serving.server.bodies import (
    RefusalError,
    StrictBody,
    checked,
    limit_context,
    limit_rows,
    read_json,
)
from recsys.serving.server.events import EventFolder
from recsys.serving.server.service import LoadedModels, presentable

_CANDIDATES = 200


class RowsBody(StrictBody):
    """Events or items."""

    rows: list[dict[str, Any]] = Field(description="Raw values, as in the log.", fail_fast=True)


_Rows = TypeVar("_Rows", bound=RowsBody)


class ScoreBody(RowsBody):
    """A request for scores."""

    context: dict[str, Any] | None = Field(None, description="Values that all rows share.")


class RecommendBody(StrictBody):
    """A request for one user's best items."""

    context: dict[str, Any] | None = Field(None, description="The user, or only a history.")
    top_k: int = Field(10, ge=1, description="How many items to return.")
    exclude_seen: bool | None = Field(
        None, description="Leave out seen items. By default true, unless trained with data.repeats."
    )


class ScoreAnswer(StrictBody):
    """The scores of a request's rows, in order."""

    scores: list[float] | list[list[float]] = Field(description="A list per row for several tasks.")
    unknown: dict[str, int] = Field(description="Ids outside the vocabulary, by feature.")


class RecommendAnswer(ScoreAnswer):
    """The recommended items, with their scores."""

    items: list[str] = Field(description="The best first.")


class PostAnswer(StrictBody):
    """Says that a request's events or items are on the disk."""

    accepted: int = Field(description="How many rows the request had.")


def post(folder: EventFolder, kind: str, loaded: LoadedModels, body: bytes) -> Response:
    """Answer a request to `/events` or `/items`."""
    try:
        if rows := _with_rows(RowsBody, body, loaded).rows:
            (folder.post_events if kind == "events" else folder.post_items)(rows)
    except OSError as error:
        problem = f"The rows could not be written to the folder of --events: {error.strerror}."
        raise RefusalError(503, "disk", problem) from None
    loaded.metrics.posted.labels(kind).inc(len(rows))
    return _json(accepted=len(rows))


def _with_rows(form: type[_Rows], body: bytes, loaded: LoadedModels) -> _Rows:
    given = read_json(body)
    # First, because checking the rows copies them.
    if isinstance(given, dict) and isinstance(rows := given.get("rows"), list):
        limit_rows("rows", len(rows), 0, loaded.options)
    asked = checked(form, given)
    limit_rows("rows", len(asked.rows), len(set().union(*asked.rows)), loaded.options)
    return asked


def score(loaded: LoadedModels, body: bytes) -> Response:
    """Answer a request to `/score`."""
    asked = _with_rows(ScoreBody, body, loaded)
    context = asked.context or {}
    limit_context("context", context, len(asked.rows), loaded.options)
    scores, unknown = loaded.score(asked.rows, context)
    return _json(scores=scores.tolist(), unknown=unknown)


def recommend(loaded: LoadedModels, body: bytes) -> Response:
    """Answer a request to `/recommend`: retrieve, and then rank if there is a ranker."""
    asked = checked(RecommendBody, read_json(body))
    model, ranker, options = loaded.model, loaded.ranker, loaded.options
    if not model.retrieves:
        raise UserError("/recommend needs a retrieval model, and this one ranks: use /score.")
    if asked.top_k > options.max_top_k:
        raise RefusalError(
            413, "top_k", f"top_k: the limit is {options.max_top_k:,} (--max-top-k)."
        )
    context = for_retrieval = asked.context or {}
    wanted = max(asked.top_k, options.candidates or _CANDIDATES) if ranker else asked.top_k
    limit_context("context", context, wanted if ranker else 1, options)
    if ranker:
        for_retrieval = _for_retrieval(context, model, ranker)
    found = model.recommend(for_retrieval, wanted, exclude_seen=asked.exclude_seen)
    loaded.metrics.count("model", 1, found.unknown)
    scores = np.asarray(found.scores, np.float64)[:, None]
    if ranker:
        ranked = ranker.rank(found.items, context)
        loaded.metrics.count("ranker", len(found.items), ranked.unknown)
        scores = ranked.scores
    best = np.argsort(-scores[:, 0], kind="stable")[: asked.top_k]
    shown = presentable(scores, lambda row: f"context, with item {found.items[row]!r}")
    items = [found.items[row] for row in best]
    return _json(items=items, scores=shown[best].tolist(), unknown=found.unknown)


def _for_retrieval(context: dict[str, Any], model: Served, ranker: Served) -> dict[str, Any]:
    """Whether a column of both is the item's, the ranker decides, if it knows its items."""
    for name in context:
        if not (model.knows(name) or ranker.knows(name)):
            choices = suggest(name[:100], model.inputs | ranker.inputs)
            raise UserError(f"context: neither model has a column {shorten(name)}. {choices}")
    withheld = (
        model.item_columns & ranker.inputs.keys() if ranker.encoder.transforms.state.latest else ()
    )
    return {name: it for name, it in context.items() if model.knows(name) and name not in withheld}


def _json(**fields: Any) -> Response:
    return Response(to_json(fields), media_type="application/json")
