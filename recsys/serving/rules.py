"""A request's rules, as one boolean mask over the catalog of items.

What a rule needs of a column is worked out for all items once, and from then on only for those
that events or `add_items` have changed.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sized
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import floats, list_lengths, offsets_of
from recsys.data.cells.chunk import find_column, shorten
from recsys.data.cells.times import SECOND
from recsys.data.cells.values import is_list, matches
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.id_index import IdIndex
from recsys.data.field import Field
from recsys.durations import seconds_of
from recsys.errors import UserError, require, suggest
from recsys.serving.item_values import STAMPS, ItemValues

_MOST_VALUES, _MOST_KEPT = 1000, 64
_FLOAT32_CENTS = 100_000
"""Below it, float32 tells hundredths apart."""
_STALE_SHARE = 16
"""An index of a column is made anew after a change for every so many items."""

Phrases = frozenset[frozenset[str]]
"""A cell matches if it holds all words of one. An id is a phrase of one word."""


class Rules(NamedTuple):
    """Which items may be recommended. An item must pass all that are given."""

    exclude: Collection[Any] | None = None
    only: Collection[Any] | None = None
    where: Mapping[str, Any] | None = None
    max_age: str | float | None = None


class Selection(NamedTuple):
    """Checked rules, applied as far as they can be without a request's time."""

    allowed: np.ndarray | None = None
    expiries: np.ndarray | None = None
    """With `max_age`: the last moment at which each item is young enough, or NaN."""

    def mask(self, time: Callable[[], int]) -> np.ndarray | None:
        """bool [items], or None for no rule. Items that were added since lie beyond its end."""
        if self.allowed is None or self.expiries is None:
            return self.allowed
        return self.allowed & (self.expiries >= time())


class _Postings:
    """For each id or word in a column, the rows that hold it."""

    def __init__(self, cells: pa.Array) -> None:
        self._size, rows = len(cells), np.arange(len(cells), dtype=np.int32)
        if is_list(cells.type):
            cells, rows = cells.flatten(), rows.repeat(list_lengths(cells))
        coded = cells.fill_null("").dictionary_encode()
        self._words, codes = IdIndex(coded.dictionary), coded.indices.to_numpy()
        self._rows = rows[np.argsort(codes, kind="stable")]
        self._starts = offsets_of(np.bincount(codes))

    def holding(self, phrases: Phrases) -> np.ndarray:
        found = np.zeros(self._size, bool)
        for codes in map(self._words.positions, phrases):
            if min(codes, default=-1) >= 0:
                rows = (self._rows[self._starts[it] : self._starts[it + 1]] for it in codes)
                found[reduce(lambda a, b: a[np.isin(a, b)], sorted(rows, key=len))] = True
        return found


class ItemFilter:
    """Applies rules to the catalog of one model. Any thread may call."""

    def __init__(self, items: ItemValues) -> None:
        self._items, self._fitted = items, items.encoder.transforms
        self._kept: dict[Hashable, tuple[np.ndarray, int]] = {}
        """Arrays by position, each with the stamp at which it was right. The last used is last."""
        self._postings: dict[Field, tuple[_Postings, int, int, int]] = {}
        """Each with its stamp, its source's stamp, and that one's `change_count` then."""
        self._lock = threading.Lock()

    @property
    def _index(self) -> IdIndex:
        return self._fitted.state.catalogs["item"].index

    def select(self, rules: Rules, ranker: ItemValues | None = None) -> Selection:
        """A column of `where` that the model lacks is looked for in the `ranker`."""
        if all(rule is None for rule in rules):
            return Selection()
        allowed = np.full(size := len(self._index), rules.only is None)
        for name, ids in (("only", rules.only), ("exclude", rules.exclude)):
            if ids is not None:
                parsed = _parsed(self._items, self._fitted.schema.role("item"), ids, name)
                found = np.array(self._index.positions(parsed), np.int64)
                allowed[found[(found >= 0) & (found < size)]] = name == "only"
        if not isinstance(rules.where, Mapping | None):
            raise UserError(f"where: {shorten(rules.where)} must map columns to conditions.")
        sources, named = [self._items, *filter(None, [ranker])], set[str]()
        for name, condition in (rules.where or {}).items():
            source, column = _column(str(name), sources)
            if column in named:
                raise UserError(f"where: {column!r} is named twice. Spell it one way.")
            named.add(column)
            with self._lock:
                allowed &= self._passing(source, column, condition)[:size]
        if rules.max_age is None:
            return Selection(allowed)
        schema, age = self._fitted.schema, seconds_of("max_age", rules.max_age) * SECOND
        is_timed = "time" in schema.roles and not schema.reading.format
        require(is_timed, "max_age", rules.max_age, "needs a model trained with data.time.")
        with self._lock:
            return Selection(allowed, self._first_times()[:size] + age)

    def _passing(self, source: ItemValues, column: str, condition: Any) -> np.ndarray:
        fields, where = source.fields[column], f"where.{column}"
        if isinstance(condition, Mapping):
            return self._within(source, fields, condition, where)
        is_one = isinstance(condition, str) or not isinstance(condition, Sized)
        field, given = fields[0], [condition] if is_one else condition
        _limit(len(given), where)
        wanted = _parsed(source, field, given, where)
        if field.kind in ("number", "time"):
            return np.isin(
                self._numbers(source, field), [it for value in wanted for it in _forms(value)]
            )
        phrases = frozenset(frozenset(it if field.kind == "text" else [it]) for it in wanted if it)
        _limit(sum(map(len, phrases)), where)

        def start() -> tuple[np.ndarray, int]:
            postings, stamp = self._postings_of(source, field)
            return postings.holding(phrases), stamp

        def update(changed: dict[str, int], _: np.ndarray) -> np.ndarray:
            return _Postings(source.of(field, pa.array(list(changed)))).holding(phrases)

        return self._current((field, phrases), source, start, update)

    def _within(
        self, source: ItemValues, fields: list[Field], bounds: Mapping[str, Any], where: str
    ) -> np.ndarray:
        if not bounds or bounds.keys() - {"min", "max"}:
            raise UserError(f"{where}: a range takes `min`, `max` or both, not {shorten(bounds)}.")
        field = next((it for it in fields if it.kind in ("number", "time")), fields[0])
        numbers = self._numbers(source, field) if field.kind not in ("list", "text") else None
        if numbers is None or (field.kind == "id" and np.isnan(numbers).all()):
            raise UserError(f"{where}: it holds no numbers or times. List the values to allow.")
        limits = {"min": -np.inf, "max": np.inf}
        for name, bound in bounds.items():
            (value,) = _parsed(source, field, [bound], f"{where}.{name}")
            limits[name] = _as_numbers(pa.array([value]))[0] if field.kind == "id" else value
            if limits[name] is None or np.isnan(limits[name]):
                raise UserError(f"{where}.{name}: {shorten(bound)} is no number or time.")
        return (numbers >= min(_forms(limits["min"]))) & (numbers <= max(_forms(limits["max"])))

    def _numbers(self, source: ItemValues, field: Field) -> np.ndarray:
        def start() -> tuple[np.ndarray, int]:
            stamp = next(STAMPS)
            return _as_numbers(source.of(field, self._index.all_ids())), stamp

        def update(changed: dict[str, int], _: np.ndarray) -> np.ndarray:
            return _as_numbers(source.of(field, pa.array(list(changed))))

        return self._current(field, source, start, update)

    def _first_times(self) -> np.ndarray:
        """Of each item's first event or its adding, whichever came first."""

        def start() -> tuple[np.ndarray, int]:
            self._items.encoder.files.verify_all()
            logs, firsts = self._fitted.state.timelines, np.full(len(self._index), FOR_EVER)
            for log in logs:
                np.minimum.at(firsts, log.events["item"], log.events["time"].copy())
            return np.where(firsts < FOR_EVER, firsts, np.nan), 0

        return self._current(
            "first", self._items, start, lambda new, old: np.fmin(old, [*new.values()])
        )

    def _postings_of(self, source: ItemValues, field: Field) -> tuple[_Postings, int]:
        kept, changes = self._postings.get(field), source.change_count
        most = len(self._index) // _STALE_SHARE
        if kept is None or kept[2] != source.stamp or changes - kept[3] > most:
            stamp, postings = next(STAMPS), _Postings(source.of(field, self._index.all_ids()))
            kept = self._postings[field] = postings, stamp, source.stamp, changes
        return kept[:2]

    def _current(
        self,
        key: Hashable,
        source: ItemValues,
        start: Callable[[], tuple[np.ndarray, int]],
        update: Callable[[dict[str, int], np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """A kept array. `update` gets the changes since, and those items' old values."""
        now, key = next(STAMPS), (source.stamp, key)
        array, stamp = self._kept.pop(key) if key in self._kept else start()
        changed = source.changed_since(stamp) | self._items.changed_since(stamp)
        positions = np.array(self._index.positions(changed), np.int64)
        if added := len(self._index) - len(array):
            array = np.append(array, np.full(added, False if array.dtype == bool else np.nan))
        if (known := positions >= 0).any():
            array[positions[known]] = update(changed, array[positions])[known]
        self._kept[key] = array, now
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return array


def _column(name: str, sources: list[ItemValues]) -> tuple[ItemValues, str]:
    for source in sources:
        if column := find_column(name[:1000], list(source.fields)):
            return source, column
    hint = suggest(name[:100], {column: 0 for it in sources for column in it.fields})
    raise UserError(f"where: the model knows no column {shorten(name)} of an item. {hint}")


def _parsed(source: ItemValues, field: Field, given: Any, place: str) -> list[Any]:
    """Each value as training read those of this field. Of a list's field, each is one id."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise UserError(f"{place}: {shorten(given)} must be a list.")
    cells = given.to_pylist() if hasattr(given, "to_pylist") else list(given)
    kinds = (it for it in set(map(type, cells)) if not issubclass(it, str))
    if any(issubclass(it, Collection | None) for it in kinds):
        raise UserError(f"{place}: each value must be one id, number, time or text, and not null.")
    if field.kind == "list":
        return source.parser.cells(field, [cells], place)[0] or []
    return source.parser.cells(field, cells, place) if cells else []


def _as_numbers(cells: pa.Array) -> np.ndarray:
    """float64, with NaN where missing. Ids count where they are numbers, as years may be."""
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        cells = pc.if_else(matches(cells, r"-?[0-9]+(\.[0-9]+)?"), cells, None)
    return floats(cells.cast(pa.float64(), safe=False)).copy()


def _forms(number: float | None) -> list[float]:
    """A price of 9.99 from a float32 column is stored as a little less, and must still match."""
    if number is None:
        return []
    return [number, float(np.float32(number))] if abs(number) < _FLOAT32_CENTS else [number]


def _limit(values: int, place: str) -> None:
    if values > _MOST_VALUES:
        raise UserError(
            f"{place}: {values:,} values or words are over the limit of {_MOST_VALUES:,}."
        )
