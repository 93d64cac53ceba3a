"""An export that answers requests, for `Scorer` and for the server. Any thread may call."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from recsys.data.encoder.fields import Values
from recsys.data.encoder.request_fields import CONTEXT, Request, RequestParser
from recsys.data.encoder.request_rows import RequestEncoder
from recsys.data.encoder.rows import Rows
from recsys.errors import UserError, require
from recsys.recommender.recommender import TRAINED
from recsys.recommender.rows import RowScorer
from recsys.serving.catalog_vectors import CatalogVectors
from recsys.serving.export import Export, reading_export, with_deltas
from recsys.serving.listing import Listing, Searched
from recsys.serving.live import LiveState, forked
from recsys.serving.onnx_runner import Graph
from recsys.serving.requests import ROWS_AT_ONCE, chunks_of, request_of
from recsys.serving.rules import ItemFilter, Rules, Selection
from recsys.serving.search import ItemVectors, describe_index, require_finite
from recsys.storage import Address, resolve_path

Method = TypeVar("Method", bound=Callable[..., Any])


class Scored(NamedTuple):
    """The scores of a request's rows."""

    scores: np.ndarray
    """float64 [rows, score columns]."""
    unknown: dict[str, int]
    """For each feature that had some, its ids outside the vocabulary, counted in every row."""


class Ranked(NamedTuple):
    """The raw ids of the best items, best first, with their scores."""

    items: list[str]
    scores: np.ndarray
    unknown: dict[str, int]


def _unmixed(method: Method) -> Method:
    """No answer comes from a mapped file that has been written over."""

    @wraps(method)
    def checked(self: "Served", *args: Any, **options: Any) -> Any:
        self.export.watch.require_unwritten()
        try:
            return method(self, *args, **options)
        finally:
            self.export.watch.require_unwritten()

    return cast(Method, checked)


class Served:
    """An open export that scores rows, and ranks and recommends items."""

    def __init__(self, export: Export, model_class: type | None, exact: bool = False) -> None:
        self._folder, self.identity = export.folder, export.identity
        self.encoder = forked(export.encoder)
        """It takes events and items, while the export's own stays as it was stored."""
        self.export, self._model_class = export, model_class
        self._fitted, self._schema = self.encoder.transforms, self.encoder.transforms.schema
        self.runner, self.notes = _open_runner(export, model_class)
        self.score_columns, self.retrieves = self.runner.score_columns, self.runner.retrieves
        self.notes += export.notes
        self.item_columns = _item_columns(export)
        """The item's own, and those that describe it."""
        self._unread = export.manifest["unread"]
        self._parser = RequestParser(self.encoder, self._unread)
        self._rows = RequestEncoder(self.encoder, _without_tables(export), bool(export.recommender))
        self.live = LiveState(self.encoder, self._rows, self.retrieves, self._unread)
        self._listing = Listing(it, self.encoder) if (it := export.recommender) else None
        self._filter = ItemFilter(self.live.items)
        self.vectors = CatalogVectors(self.encoder, self._rows, self.live, self.runner)
        self.inputs, self.counted = self._parser.inputs, self._rows.counted
        self.unknown_in = self._rows.unknown_in
        self.knows, self.require_known = self._parser.knows, self._parser.require_known
        if export.manifest.get("item_vectors"):
            index = None if exact else export.manifest.get("faiss")
            self.notes += [describe_index(index)] if index else []
            self.vectors.stored = ItemVectors.load(export.folder, indexed=bool(index))
        elif self.retrieves and export.index:
            _ = self.vectors.stored  # Now, so that no request has to wait for them.

    @classmethod
    def open(
        cls,
        folder: str | Path,
        model_class: type | None = None,
        *,
        verify_all: bool = False,
        exact: bool = False,
    ) -> "Served":
        """Its files stay mapped, and none is opened later."""
        with reading_export(resolve_path(folder), verify_all) as export:
            return cls(export, model_class, exact)

    def with_deltas(self, folder: Path) -> "Served":
        """Itself, or a new one if `folder` has gained deltas."""
        export = with_deltas(self.export, folder)
        if export is self.export:
            return self
        served = Served(export, self._model_class)
        served.notes = self.notes
        return served

    @_unmixed
    def score(self, rows: Any, context: Any = None, *, strict: bool = False) -> Scored:
        """If `strict`, a row may hold no name that training never met, and lack none it needs."""
        if isinstance(rows, str | os.PathLike | Address):
            require(not context, "context", context, "goes with rows in memory, not with a file")
            return self._scored(self._read(rows))
        request = (self._strict_request if strict else self._request)(rows, context)
        # Arrow is the quicker for many rows, but it reads them as a file: with every column.
        if request.count > ROWS_AT_ONCE and not (context or self._unread or strict):
            return self._scored(self._read(request.rows))
        if not request.count:
            return self._scored(iter(()))
        names = self._parser.names_in(tuple(request.rows))
        short = {names[it] for it in names if self.inputs[it].kind not in ("list", "text", "times")}
        long = {name for name in request.rows.keys() - short if strict and self._parser.reads(name)}
        return self._scored(
            self._rows.encode(self._parser.complete(self._parser.parse(chunk), chunk), chunk.count)
            for chunk in chunks_of(request, long)
        )

    @_unmixed
    def score_encoded(self, rows: Rows) -> np.ndarray:
        return self._scored(iter([(rows, {})])).scores

    @_unmixed
    def observe(self, rows: Any, context: Any = None) -> int:
        return self.live.take(self.live.check_events(rows, context))

    @_unmixed
    def add_items(self, rows: Any) -> None:
        self.live.add_items(self.live.check_items(rows))

    @_unmixed
    def rank(self, items: list[str], context: Any, parsed: Values | None = None) -> Scored:
        """What the context lacks comes from the latest values of the item or user it follows.

        `parsed` is more of the context.
        """
        if "item" not in self._schema.roles:
            raise UserError(f"{self._folder} can't rank items: train it with data.item set.")
        context = {name: value for name, value in (context or {}).items() if self.knows(name)}
        request = self._request({self._schema.roles["item"]: items}, context)
        self._refuse_item_columns(request)

        def encoded(chunk: Request) -> tuple[Rows, dict[str, int]]:
            values = self._parser.parse(chunk) | (parsed or {})
            if "user" in self._schema.roles:
                values.setdefault(self._schema.role("user"), [""])
            for role in self._fitted.state.catalogs:
                its = [f for f in self._parser.fields if self._fitted.follows.get(f.column) == role]
                self._rows.add_latest(values, role, its)
            return self._rows.encode(self._parser.complete(values, chunk), chunk.count)

        return self._scored(map(encoded, chunks_of(request)))

    @_unmixed
    def select(self, rules: Rules, ranker: "Served | None" = None) -> Selection:
        """Check rules once for many calls to `recommend`. `where` may use a ranker's columns."""
        self._require_retrieval()
        return self._filter.select(rules, ranker.live.items if ranker else None)

    @_unmixed
    def recommend(
        self,
        context: Any,
        top_k: int,
        *,
        exclude_seen: bool | None = None,
        selection: Selection | None = None,
    ) -> Ranked:
        _require_top_k(top_k)
        self._require_retrieval()
        items = self.vectors.current()
        self._refuse_item_columns(request := self._request([{}], context))
        if not (values := self._parser.parse(request)):
            user = self._schema.roles["user"]
            raise UserError(f"{CONTEXT} needs {user!r}, or a history. For a stranger, give null.")
        exclude_seen = not self._schema.repeats if exclude_seen is None else exclude_seen
        events, given, time = self._history(values)
        seen = [events["item"], *([] if given is None else [given])] if exclude_seen else []
        left_out = np.concatenate([*seen, self._rows.items_to_come(values)])
        allowed = selection.mask(lambda: self._time_of(request)) if selection else None
        row, unknown = self._user_rows(values, 1)
        if (listing := self._listing) is None:
            return self._ranked(
                *items.best(self._vectors(row)[0], top_k, left_out, allowed), unknown
            )
        vector = self._vectors(row)[0] if TRAINED in listing.recommender.stages else np.zeros(0)
        searched = Searched(items, vector, left_out, allowed)
        return self._ranked(*listing.best(row, events, given, time, searched, top_k), unknown)

    @_unmixed
    def similar(self, item: Any, top_k: int) -> Ranked:
        _require_top_k(top_k)
        self.require_vectors()
        column = self._schema.roles["item"]
        (position,) = self._rows.positions(
            "item", self._parser.parse(Request({}, 1, {column: item}))
        )
        return self._ranked(*self.vectors.similar(item, position, top_k), {})

    @_unmixed
    def user_vectors(self, rows: Any) -> tuple[np.ndarray, dict[str, int]]:
        self.require_vectors()
        found = [self.vectors.stored.vectors[:0]]
        unknown: Counter[str] = Counter()
        for chunk in chunks_of(self._request(rows, None)):
            if not (values := self._parser.parse(chunk)):
                raise self._parser.lacking([self._schema.roles["user"]], chunk)
            encoded, strangers = self._user_rows(values, chunk.count)
            found.append(self._vectors(encoded))
            unknown.update(strangers)
        return np.concatenate(found), dict(unknown)

    def require_vectors(self) -> None:
        self._require_retrieval()
        if self._listing and TRAINED not in self._listing.recommender.facts["tried"]:
            raise UserError(
                f"{self._folder} holds a model that counts, and has no vectors. For those, train "
                "with model=two_tower or sasrec."
            )

    def _require_retrieval(self) -> None:
        if not self.retrieves:
            raise UserError(
                f"{self._folder} holds a model that scores the rows it is given, and has no "
                "vectors to search. To recommend, train with model=two_tower or sasrec."
            )

    def _refuse_item_columns(self, request: Request) -> None:
        given = self._parser.inputs_of({name: [it] for name, it in request.context.items()})
        if columns := self.item_columns & given.keys():
            raise UserError(
                f"{CONTEXT} has {min(columns)!r}, which describes the item that a recommendation "
                "chooses. Leave it out: each item has its own. To try other values, score rows."
            )

    def _request(self, rows: Any, context: Any) -> Request:
        request = request_of(rows, context, self._parser.reads)
        self._parser.require_context(request.context)
        return request

    def _strict_request(self, rows: Any, context: Any) -> Request:
        """Of a list of dicts or a dict of columns. No column is made until the names pass."""
        listed = rows if isinstance(rows, list) else []
        self._parser.require_known(listed or [dict.fromkeys(rows)], "A row")
        request = self._request(rows, context)
        names = self._parser.names_in(tuple(request.rows))
        needed = {name for column, name in names.items() if self.inputs[column].required}
        kinds = {kind for it in request.rows.values() for kind in map(type, it if listed else ())}
        is_plain = kinds.isdisjoint((dict, list)) and {*map(len, listed)} <= {len(request.rows)}
        for place, row in enumerate(() if is_plain else listed):
            self._parser.require_flat(row, f"rows[{place}]")
            if not needed <= row.keys() and (lacking := needed - set(map(str.strip, row))):
                raise UserError(
                    f"Row {place} (counting from 0) has no {min(lacking)!r}. For a missing value, "
                    "give null."
                )
        return request

    def _read(self, source: Any) -> Iterator[tuple[Rows, dict[str, int]]]:
        return ((it.rows, self.unknown_in(it)) for it in self.encoder.read(source))

    def _scores(self, rows: Rows) -> np.ndarray:
        if self._listing is None:
            return self.runner(rows).scores
        vectors, listing = self.vectors.current().whole, self._listing
        scorer = RowScorer(listing.recommender, self.encoder, listing.past(), vectors)
        return scorer.scores(rows, self._vectors(rows))

    def _scored(self, encoded: Iterator[tuple[Rows, Mapping[str, int]]]) -> Scored:
        scores, unknown = list[np.ndarray](), dict[str, int]()
        for rows, strangers in encoded:
            scores += map(self._scores, rows.pieces(ROWS_AT_ONCE))
            unknown |= {name: unknown.get(name, 0) + n for name, n in strangers.items() if n}
        scores = scores or [np.zeros((0, len(self.score_columns)))]
        return Scored(scores[0] if len(scores) == 1 else np.concatenate(scores), unknown)

    def _vectors(self, users: Rows) -> np.ndarray:
        require_finite(vectors := self.runner(users).outputs[:, 0], "user")
        return vectors

    def _user_rows(self, given: Values, count: int) -> tuple[Rows, dict[str, int]]:
        """Only ids that were given count as unknown."""
        schema = self._schema
        values = {schema.role("user"): [""], **given}
        others = [field for field in self._parser.fields if field != schema.role("item")]
        self._rows.add_latest(values, "user", others)
        rows, unknown = self._rows.encode(values, count, timed_by=given)
        named = {field.column for field in given}
        return rows, {
            name: n
            for name, n in unknown.items()
            if (schema.features[name].column or name) in named
        }

    def _time_of(self, request: Request) -> int:
        """Its own, even where the model reads none, or else that of the newest event."""
        (time,) = self.live.parser.parse(request).get(self._schema.role("time"), [None])
        return self.live.now() - 1 if time is None else time

    def _history(self, values: Values) -> tuple[np.ndarray, np.ndarray | None, int | None]:
        """The user's events up to the request's time, any given histories' items, and the time."""
        schema, items = self._schema, self._fitted.state.catalogs["item"].index
        (user,) = self._rows.positions("user", values)
        histories = {
            name if spec.how.is_built else spec.column
            for name, spec in schema.features.items()
            if spec.how.is_history and spec.of == schema.feature_of("item")
        }
        lists = [values[f][0] for f in values if f.kind == "list" and f.column in histories]
        lists = [it for it in lists if it is not None]
        given = np.array(items.positions(chain.from_iterable(lists)), np.int64)
        (time,) = values.get(schema.role("time"), [None]) if "time" in schema.roles else [None]
        return self._rows.events_of(user, time), given[given >= 0] if lists else None, time

    def _ranked(self, items: np.ndarray, scores: np.ndarray, unknown: dict[str, int]) -> Ranked:
        ids = self._fitted.state.catalogs["item"].index.ids_at(items.tolist())
        return Ranked(ids, scores, unknown)


def _open_runner(export: Export, model_class: type | None) -> tuple[Any, list[str]]:
    """The export's graph; or else its model in torch, with a note that says why."""
    if export.manifest.get("graph"):
        return Graph.of(export, model_class), []
    why = export.manifest["no_graph"]
    note = f"{export.folder} scores through torch, which is slower and heavier, because {why}."
    try:
        from recsys.serving.eager import EagerRunner, model_of
    except ImportError as error:
        raise UserError(f"{note} That needs the full install of recsys ({error}).") from None
    return EagerRunner(model_of(export, model_class)), [note]


def _without_tables(export: Export) -> set[str]:
    """The id features that the model looks up in no table."""
    if graph := export.manifest.get("graph"):
        read = {name for feed in graph["feeds"] for name in feed["features"]}
        return export.encoder.transforms.schema.id_features.keys() - read
    return set(export.manifest["unread"])


def _item_columns(export: Export) -> set[str]:
    fitted, schema = export.encoder.transforms, export.encoder.transforms.schema
    own = {column for column, role in fitted.follows.items() if role == "item"}
    own |= {schema.roles["item"]} if "item" in schema.roles else set()
    own |= {column for column, key in schema.joined.items() if key in own}
    # What was put in the user's tower by name is the user's, whomever it follows.
    named = export.manifest["model"].get("model.user_side") or ()
    return own - {schema.features[name].column for name in named if name in schema.features}


def _require_top_k(top_k: Any) -> None:
    whole = isinstance(top_k, int | np.integer) and not isinstance(top_k, bool)
    require(whole and top_k >= 1, "top_k", top_k, "must be a whole number of 1 or more")
