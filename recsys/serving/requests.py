"""Whatever holds a caller's rows, as requests of a bounded size."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from itertools import pairwise
from operator import length_hint
from typing import Any, TypeVar

import numpy as np

from recsys.data.cells.chunk import check_names, shorten
from recsys.data.encoder.request_fields import Request
from recsys.data.readers.typed import columns_of
from recsys.errors import UserError

T = TypeVar("T")
ROWS_AT_ONCE = 4096
_LENGTH_AT_ONCE = 2**16
"""Characters or list items. Each may become several ids, and each id a vector."""


def request_of(rows: Any, context: Any, reads: Callable[[str], bool]) -> Request:
    """Make a request of a data frame, an Arrow table, a dict of columns or a list of dicts.

    A dict may hold anything under a name that the model never `reads`.
    """
    if not isinstance(context, Mapping | None):
        raise UserError(f"The context must map names to values, and is {shorten(context)}.")
    try:
        named = columns_of(rows)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"Expected a data frame, or a list of dicts: {error}") from None
    names = check_names((name for name, _ in named), "The data frame")
    columns = {name: _sliceable(column) for name, (_, column) in zip(names, named, strict=True)}
    count = len(rows) if isinstance(rows, list) else None
    try:
        count = _common_length(columns, count)
    except UserError:
        if not (columns := {name: it for name, it in columns.items() if reads(name)}):
            raise
        count = _common_length(columns, count)
    return Request(columns, count, context or {})


def for_each(contexts: Iterable[Any], work: Callable[[Any], T]) -> list[T]:
    """An error says which of the contexts it is about."""
    done: list[T] = []
    try:
        for context in contexts:
            done.append(work(context))
    except UserError as error:
        if type(error) is not UserError:
            raise
        raise UserError(f"contexts[{len(done)}]: {error}") from None
    return done


def _common_length(columns: Mapping[str, Any], count: int | None) -> int:
    for name, column in columns.items():
        if isinstance(column, str | Mapping) or not isinstance(column, Sized):
            raise UserError(
                f"Column {name!r}: {shorten(column)} is one value, not a column of them. Put it in "
                "a list, or in the context."
            )
        count = len(column) if count is None else count
        if len(column) != count:
            first = next(iter(columns))
            raise UserError(
                f"Column {name!r} has {len(column):,} values, and {first!r} has {count:,}."
            )
    return count or 0


def _sliceable(column: Any) -> Any:
    return (
        list(column)
        if isinstance(column, Iterable) and not hasattr(column, "__getitem__")
        else column
    )


def chunks_of(request: Request, long: Collection[str] = ()) -> Iterator[Request]:
    """Cut a request into chunks, bounded by rows and by the lengths in the `long` columns."""
    starts = set(range(0, request.count, ROWS_AT_ONCE))
    if long and request.count > 1:
        lengths = np.sum([[*map(_length, request.rows[name])] for name in long], axis=0)
        # Each chunk reads the context again.
        most = max(_LENGTH_AT_ONCE, _length(request.context))
        starts.update((np.flatnonzero(np.diff(np.cumsum(lengths) // most)) + 1).tolist())
    if len(starts) == 1:
        yield request
        return
    for start, stop in pairwise([*sorted(starts), request.count]):
        rows = {name: getattr(it, "iloc", it)[start:stop] for name, it in request.rows.items()}
        yield Request(rows, stop - start, request.context, start)


def _length(cell: Any) -> int:
    return sum(map(_length, cell.values())) if type(cell) is dict else length_hint(cell)
