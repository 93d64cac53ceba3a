"""From a segment's pieces to global batches, whose rows follow from the segment alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from recsys.data.encode.rows import Rows
from recsys.data.shuffle import permute
from recsys.seeding import derive_key


def _part(rows: Rows, start: int, stop: int | None = None) -> Rows:
    return replace(rows, records=rows.records[start:stop])


def skipping(pieces: Iterable[Rows], count: int) -> Iterator[Rows]:
    for piece in pieces:
        if len(piece) > count:
            yield _part(piece, count)
        count = max(0, count - len(piece))


def shuffled(pieces: Iterable[Rows], size: int, key: int) -> Iterator[Rows]:
    """Each `size` rows in a random order."""
    for number, window in enumerate(_windows(pieces, size)):
        yield window.only(permute(derive_key(key, number), np.arange(len(window)), len(window)))


def _windows(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    held: list[Rows] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= size:
            rows = Rows.joined(held)
            whole = len(rows) - len(rows) % size
            yield from _part(rows, 0, whole).pieces(size)
            held = [*skipping([rows], whole)]
    if sum(map(len, held)):
        yield Rows.joined(held)


def in_batches(pieces: Iterable[Rows], size: int) -> Iterator[tuple[Rows, bool]]:
    """Each with whether it is the last. The last two are evened out, so that none is tiny."""
    held: list[Rows] = []
    for piece in filter(len, pieces):
        rows = Rows.joined([*held, piece]) if held else piece
        while len(rows) >= 2 * size:
            yield _part(rows, 0, size), False
            rows = _part(rows, size)
        held = [rows]
    for rows in held:
        if half := -(-len(rows) // 2) * (len(rows) > size):
            yield _part(rows, 0, half), False
        yield _part(rows, half), True
