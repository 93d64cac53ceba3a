"""From a segment's pieces to global batches, whose rows follow from the segment alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from recsys.data.encoder.fields import Parsed, plain
from recsys.data.encoder.rows import Rows
from recsys.data.shuffle import permute, random_bits
from recsys.seeding import derive_key

_LABEL_CHANGES = 32


@dataclass(frozen=True)
class ParsedRows(Rows):
    """Rows as they are with no events, and the cells from which to encode them with some."""

    cells: Parsed = field(default_factory=dict)
    """With plain strings for ids, so that a few rows don't carry a chunk's dictionary."""

    @classmethod
    def of(cls, rows: Rows, parsed: Parsed) -> "ParsedRows":
        return cls(**vars(rows), cells={key: plain(it) for key, it in parsed.items()})

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        cells = [it.cells for it in parts if isinstance(it, ParsedRows)]
        whole = {key: pa.concat_arrays([it[key] for it in cells]) for key in cells[0]}
        return cls.of(Rows.joined(parts), whole)

    def only(self, rows: np.ndarray) -> Rows:
        cells = {key: it.take(rows) for key, it in self.cells.items()}
        return replace(self, records=self.take(rows), cells=cells)

    def parsed(self) -> Parsed:
        return {f: it.dictionary_encode() if f.kind == "id" else it for f, it in self.cells.items()}


def _part(rows: Rows, start: int, stop: int | None = None) -> Rows:
    if isinstance(rows, ParsedRows):
        rows = replace(rows, cells={key: it[start:stop] for key, it in rows.cells.items()})
    return replace(rows, records=rows.records[start:stop])


def checksum(rows: Rows, before: int = 0) -> int:
    """Of these rows and of those `before` them, in any order. Of a list, only its length counts."""
    records = rows.records
    floats = (records[name].view(np.int32) for name in ("numbers", "labels"))
    words = np.hstack([records["ids"], records["lengths"], *floats, records["time"]]).astype(
        np.uint64
    )
    mixed = random_bits(1, words @ (random_bits(0, np.arange(words.shape[1])) | np.uint64(1)))
    return (before + int(mixed.sum())) % 2**63


def opening(first: list[Rows], labelled: bool) -> int:
    """A checksum of the first rows, by which a copy is known in any format. 0 for too few rows.

    It spans many changes of label, since daily files may list the same ids with mostly zeros.
    In a log with no label, changes of ids stand for those.
    """
    for rows in first:
        labels = rows.records["labels"].view(np.int32) if labelled else rows.records["ids"]
        for end in np.flatnonzero((labels[1:] != labels[:-1]).any(axis=1))[_LABEL_CHANGES:]:
            return checksum(_part(rows, 0, end))
    return 0


def peeking(pieces: Iterator[Rows]) -> tuple[Iterator[Rows], list[Rows]]:
    """The same pieces, and a list of the first one that has rows."""
    first = list(islice(filter(len, pieces), 1))
    return chain(first, pieces), first


def skipping(pieces: Iterator[Rows], count: int, before: int = 0) -> tuple[Iterator[Rows], int]:
    """The rows after the first `count`, and the `checksum` of those."""
    while count and (piece := next(pieces, None)) is not None:
        before = checksum(_part(piece, 0, count), before)
        if len(piece) > count:
            return chain([_part(piece, count)], pieces), before
        count -= len(piece)
    return pieces, before


def shuffled(pieces: Iterable[Rows], size: int, key: int) -> Iterator[Rows]:
    """Each `size` rows in a random order."""
    for number, window in enumerate(_windows(pieces, size)):
        yield window.only(permute(derive_key(key, number), np.arange(len(window)), len(window)))


def _windows(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    held: list[Rows] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= size:
            rows = piece.joined(held)
            whole = len(rows) - len(rows) % size
            yield from (_part(rows, start, start + size) for start in range(0, whole, size))
            held = [_part(rows, whole)] * (whole < len(rows))
    if sum(map(len, held)):
        yield held[0].joined(held)


def in_batches(pieces: Iterable[Rows], size: int) -> Iterator[tuple[Rows, bool]]:
    """Each with whether it is the last. The last two are evened out, so that none is tiny."""
    held: list[Rows] = []
    for piece in filter(len, pieces):
        rows = piece.joined([*held, piece]) if held else piece
        while len(rows) >= 2 * size:
            yield _part(rows, 0, size), False
            rows = _part(rows, size)
        held = [rows]
    for rows in held:
        if half := -(-len(rows) // 2) * (len(rows) > size):
            yield _part(rows, 0, half), False
        yield _part(rows, half), True
