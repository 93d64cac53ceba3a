"""Whatever holds a caller's rows, as requests of a bounded size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from recsys.data.cells.chunk import check_names, shorten
from recsys.data.encode.request_fields import Request
from recsys.data.read.typed import columns_of
from recsys.errors import UserError

ROWS_AT_ONCE = 4096


def request_of(rows: Any, context: Any, reads: Callable[[str], bool]) -> Request:
    """`rows` is a data frame, an Arrow table, a dict of columns or a list of dicts.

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


def pieces_of(request: Request) -> Iterator[Request]:
    if 0 < request.count <= ROWS_AT_ONCE:
        yield request
        return
    for start in range(0, request.count, ROWS_AT_ONCE):
        stop = min(start + ROWS_AT_ONCE, request.count)
        rows = {name: getattr(it, "iloc", it)[start:stop] for name, it in request.rows.items()}
        yield Request(rows, stop - start, request.context, start)
