"""Joining the chunks of small files, since every later stage pays a fixed price for each chunk."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa

from recsys.data.cells.chunk import BadCells, Chunk

Trial = Callable[[Chunk], object]
"""Reads a chunk's cells as its consumer will, and raises `BadCells` where that fails."""

_MOST_BYTES = 16 * 2**20
# Each array takes far more room than a few cells do.
_MOST_ARRAYS = 50_000
_WAYS_TO_SPLIT = 8


def merged(files: Iterable[tuple[Chunk, bool]], trial: Trial, most_rows: int) -> Iterator[Chunk]:
    """The same rows in order. Each chunk comes with whether it is a whole file; only those join.

    Files may differ in how they write numbers and dates. So they stay apart unless they pass the
    `trial` together, which shows that one notation fits them all.
    """
    waiting: list[Chunk] = []
    rows = size = 0
    for chunk, is_whole in files:
        own_size = chunk.table.get_total_buffer_size()
        rows, size = rows + len(chunk), size + own_size
        arrays = len(waiting) * chunk.table.num_columns
        fits = rows <= most_rows and size <= _MOST_BYTES and arrays <= _MOST_ARRAYS
        if waiting and not (is_whole and fits and _alike(waiting[0], chunk)):
            yield from _agreeing(waiting, trial)
            waiting = []
        if not is_whole:
            yield chunk
            continue
        if not waiting:
            rows, size = len(chunk), own_size
        waiting.append(chunk)
    yield from _agreeing(waiting, trial)


def _alike(one: Chunk, other: Chunk) -> bool:
    return one.notation == other.notation and one.table.schema == other.table.schema


def _agreeing(chunks: list[Chunk], trial: Trial) -> Iterator[Chunk]:
    if len(chunks) < 2:
        yield from chunks
        return
    joined = _join(chunks)
    try:
        trial(joined)
    except BadCells:
        step = -(-len(chunks) // _WAYS_TO_SPLIT)
        for start in range(0, len(chunks), step):
            yield from _agreeing(chunks[start : start + step], trial)
    else:
        yield joined


def _join(chunks: list[Chunk]) -> Chunk:
    starts = [0, *accumulate(map(len, chunks))]
    locators = [chunk.locate for chunk in chunks]

    def locate(row: int) -> str:
        i = bisect_right(starts, row) - 1
        return locators[i](row - starts[i])

    table = pa.concat_tables(chunk.table for chunk in chunks).combine_chunks()
    return replace(chunks[0], table=table, locate=locate)
