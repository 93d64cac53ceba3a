"""Joining the chunks of small files, since every later stage pays a fixed price for each chunk."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa

from recsys.data.cells.chunk import Chunk

_MOST_BYTES = 16 * 2**20
# Each array takes far more room than a few cells do.
_MOST_ARRAYS = 50_000


def merged(chunks: Iterable[Chunk], most_rows: int) -> Iterator[Chunk]:
    """The same rows in order. Only chunks that are whole files, and alike, are joined."""
    waiting: list[Chunk] = []
    rows = size = 0
    for chunk in chunks:
        own_size = chunk.table.get_total_buffer_size()
        rows, size = rows + len(chunk), size + own_size
        arrays = len(waiting) * chunk.table.num_columns
        fits = rows <= most_rows and size <= _MOST_BYTES and arrays <= _MOST_ARRAYS
        if waiting and not (chunk.files and fits and _alike(waiting[0], chunk)):
            yield _joined(waiting)
            waiting = []
        if not chunk.files:
            yield chunk
            continue
        if not waiting:
            rows, size = len(chunk), own_size
        waiting.append(chunk)
    yield from [_joined(waiting)] if waiting else ()


def _alike(one: Chunk, other: Chunk) -> bool:
    ours, theirs = (
        (it.decimal_hint, it.date_orders, it.bare, it.table.schema) for it in (one, other)
    )
    return ours == theirs


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    starts = [0, *accumulate(map(len, chunks[:-1]))]
    locators = [chunk.locate for chunk in chunks]

    def locate(row: int) -> str:
        i = bisect_right(starts, row) - 1
        return locators[i](row - starts[i])

    table = pa.concat_tables(chunk.table for chunk in chunks).combine_chunks()
    return replace(chunks[0], table=table, locate=locate, files=starts)
