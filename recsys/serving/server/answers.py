"""`/score`, `/recommend`, `/events` and `/items`."""

from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response

from recsys.data.cells.chunk import shorten
from recsys.errors import UserError, suggest
from recsys.serving.live import REQUEST_ID
from recsys.serving.requests import for_each
from recsys.serving.rules import Rules
from recsys.serving.served import Served
from recsys.serving.server.blend import blend_of
from recsys.serving.server.bodies import (
    RefusalError,
    StrictBody,
    checked,
    limit_context,
    limit_rows,
    read_json,
)
from recsys.serving.server.events import EventFolder
from recsys.serving.server.options import CANDIDATES
from recsys.serving.server.served_log import Answer
from recsys.serving.server.service import LoadedModels, presentable


class RowsBody(StrictBody):
    """Events or items."""

    rows: list[dict[str, Any]] = Field(description="Raw values, as in the log.", fail_fast=True)


_Rows = TypeVar("_Rows", bound=RowsBody)


class ScoreBody(RowsBody):
    """A request for scores."""

    context: dict[str, Any] | None = Field(None, description="Values that all rows share.")


class RecommendBody(StrictBody):
    """A request for the best items of one user, or of several."""

    context: dict[str, Any] | None = Field(None, description="The user, or only a history.")
    contexts: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = Field(
        None, description="Several users, in place of `context`. The answer then has `results`."
    )
    top_k: int = Field(10, ge=1, description="How many items to return.")
    exclude_seen: bool | None = Field(
        None, description="Leave out seen items. By default true, unless trained with data.repeats."
    )
    exclude: list[Any] | None = Field(None, description="Items to leave out.")
    only: list[Any] | None = Field(None, description="The only items to choose from.")
    where: dict[str, Any] | None = Field(
        None, description="For columns of the item: a value, a list of them, or `min` and `max`."
    )
    max_age: Any = Field(None, description="Since an item's first event: `6h`, `7d`, or seconds.")
    blend: dict[str, Any] | None = Field(
        None, description="A weight for each of the ranker's tasks. Those left out get 0."
    )


class ScoreAnswer(StrictBody):
    """The scores of a request's rows, in order."""

    scores: list[float] | list[list[float]] = Field(description="A list per row for several tasks.")
    unknown: dict[str, int] = Field(description="Ids outside the vocabulary, by feature.")
    request_id: str | None = Field(None, description="With --served. Send it back with events.")


class RecommendAnswer(ScoreAnswer):
    """The recommended items, with their scores."""

    items: list[str] = Field(description="The best first.")


class RecommendAnswers(StrictBody):
    """The answer to `contexts`."""

    results: list[RecommendAnswer] = Field(description="One for each context, in order.")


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
    answer: dict[str, Any] = {"scores": scores.tolist(), "unknown": unknown}
    if loaded.log:
        kept = Answer(context, asked.rows, _by_task(loaded, scores))
        answer[REQUEST_ID] = loaded.log.keep(kept, loaded.scorer, "score", loaded.identities)
    return _json(**answer)


def recommend(loaded: LoadedModels, body: bytes) -> Response:
    """Answer a request to `/recommend`: retrieve, and then rank if there is a ranker."""
    asked = checked(RecommendBody, read_json(body))
    model, ranker, options = loaded.model, loaded.ranker, loaded.options
    wanted = _checked_size(loaded, asked)
    selection = model.select(Rules(asked.exclude, asked.only, asked.where, asked.max_age), ranker)
    given = options.blend if asked.blend is None else asked.blend
    weights = blend_of(ranker, given, "blend") if ranker else np.ones(1)

    def best_for(context: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        for_retrieval = _for_retrieval(context, model, ranker) if ranker else context
        found = model.recommend(
            for_retrieval, wanted, exclude_seen=asked.exclude_seen, selection=selection
        )
        loaded.metrics.count("model", 1, found.unknown)
        scores = np.asarray(found.scores, np.float64)[:, None]
        if ranker:
            ranked = ranker.rank(found.items, context)
            loaded.metrics.count("ranker", len(found.items), ranked.unknown)
            scores = ranked.scores
        shown = presentable(scores, lambda row: f"context, with item {found.items[row]!r}")
        blended = (scores * weights).sum(axis=1)
        best = np.argsort(-blended, kind="stable")[: asked.top_k]
        items = [found.items[row] for row in best]
        answer = {"items": items, "scores": shown[best].tolist(), "unknown": found.unknown}
        return answer, {"score": blended[best]} | _by_task(loaded, shown[best])

    contexts = [asked.context or {}] if asked.contexts is None else asked.contexts
    lists = [best_for(*contexts)] if asked.contexts is None else for_each(contexts, best_for)
    if loaded.log:
        item = loaded.scorer.encoder.transforms.schema.roles["item"]
        for context, (answer, scores) in zip(contexts, lists, strict=True):
            kept = Answer(context, [{item: it} for it in answer["items"]], scores)
            answer[REQUEST_ID] = loaded.log.keep(
                kept, loaded.scorer, "recommend", loaded.identities
            )
    answers = [answer for answer, _ in lists]
    return _json(**answers[0]) if asked.contexts is None else _json(results=answers)


def _checked_size(loaded: LoadedModels, asked: RecommendBody) -> int:
    """Refuse what this server can't answer, and return how many items to retrieve for a user."""
    ranker, options = loaded.ranker, loaded.options
    if not loaded.model.retrieves:
        raise UserError("/recommend needs a retrieval model, and this one ranks: use /score.")
    if asked.top_k > options.max_top_k:
        raise RefusalError(
            413, "top_k", f"top_k: the limit is {options.max_top_k:,} (--max-top-k)."
        )
    if asked.blend is not None and not ranker:
        raise UserError("blend: it weighs a ranker's tasks, and the server has no --ranker.")
    wanted = max(asked.top_k, options.candidates or CANDIDATES) if ranker else asked.top_k
    copies = wanted if ranker or loaded.log else 1
    if asked.contexts is None:
        limit_context("context", asked.context or {}, copies, options)
    elif asked.context is not None:
        raise UserError("contexts: it takes the place of `context`. Give one of them.")
    else:
        field = f"contexts, with {wanted:,} items for each"
        limit_rows(field, len(asked.contexts) * wanted, 0, options)
        limit_context("contexts", asked.contexts, copies, options)
    return wanted


def _by_task(loaded: LoadedModels, scores: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(loaded.scorer.score_columns, np.atleast_2d(scores.T), strict=True))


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
