"""Parsing pieces side by side, with the result of parsing them in order.

Cells may teach how later ones are to be read: a decimal mark, or the order of day and month. So a
piece is parsed with what those before it will likely have taught, and again if they taught more.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.cells.chunk import Malformed
from recsys.data.cells.values import is_list
from recsys.data.encode.hashing import hash_cells, hash_fields
from recsys.data.encode.parsing import Parser
from recsys.data.prefetch import ahead
from recsys.data.preparation.pieces.cutting import LogPiece
from recsys.data.preparation.pieces.files import Facts, PieceWriter, facts_if_finished, made
from recsys.data.preparation.pieces.parsed import FieldLayout
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.read.reader import Remarks
from recsys.data.read.source import Source
from recsys.data.schema import Field

ROW_HASHES, CELL_HASHES = "row hashes", "cell hashes"


class _Taught(NamedTuple):
    spellings: dict[str, str]
    learned: dict[str, str]
    """By the file so far."""

    def to(self, piece: LogPiece) -> "_Taught":
        return self if piece.continues_a_file else _Taught(self.spellings, {})


@dataclass(frozen=True)
class PieceParser:
    parser: Parser
    """With no side tables."""
    layout: FieldLayout
    hashed: list[Field]
    deciding: list[str] | None
    """The columns whose cells a stable split goes by."""
    ones: Field | None
    """The weight, where the files lack it."""
    malformed: Malformed

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.parser.columns, *(self.deciding or ())]))

    def interpretation(self) -> str:
        own = [self.layout.sections, self.hashed, self.deciding, self.ones, self.malformed.skip]
        return self.parser.interpretation() + repr(own)

    def parse(
        self, piece: LogPiece, source: Source, advance: Callable[[float], None], writer: PieceWriter
    ) -> Facts:
        # The reader's thread keeps its own tally.
        malformed, unreadable = (
            Malformed(self.malformed.skip, self.malformed.advice) for _ in "ab"
        )
        remarks, ids = Remarks(), Counter[int]()
        chunks: list[list[int]] = []
        for chunk in ahead(
            source.read(self.columns, unreadable, remarks, advance, self.parser.convert)
        ):
            parsed, chunk = self.parser.parse(chunk, malformed)
            if not len(chunk):
                continue
            if self.ones:
                parsed[self.ones] = pa.array(np.ones(len(chunk)))
            if self.deciding is not None:
                writer.add(CELL_HASHES, hash_cells(chunk, self.deciding))
            writer.add(ROW_HASHES, hash_fields(parsed, self.hashed))
            self.layout.write(parsed, len(chunks), writer)
            chunks.append([len(chunk), sum(it.get_total_buffer_size() for it in parsed.values())])
            for place, values in enumerate(map(parsed.get, self.layout.fields)):
                ids[place] += _most_ids(values, len(chunk))
        piece.require_unchanged()
        return {
            "chunks": chunks,
            "ids": list(ids.values()),
            "malformed": [malformed.count, malformed.example],
            "unreadable": [unreadable.count, unreadable.example],
            "remarks": remarks.to_json(),
            "taught": [source.spellings, source.learned],
        }


def _most_ids(values: pa.Array | None, rows: int) -> int:
    if isinstance(values, pa.DictionaryArray):
        return len(values.dictionary)
    return len(values.values) if values is not None and is_list(values.type) else rows


def parse_pieces(
    source: Source, pieces: list[LogPiece], parser: PieceParser, workshop: Workshop, stage: str
) -> Iterator[tuple[Path, Facts]]:
    """In order. What they teach is left in the source's spellings."""
    taught, done, how = _Taught(dict(source.spellings), {}), 0, parser.interpretation()

    def job(piece: LogPiece, given: _Taught) -> _ParseJob:
        own = piece.of(source)
        own.spellings = dict(given.spellings)
        own.learned = dict(given.learned) if piece.stretch else None
        file = workshop.shelf.place(piece.content, piece.stretch, own.interpretation(), how, stage)
        return _ParseJob(piece, own, given, file)

    def likely(taught: _Taught) -> Iterator[_ParseJob]:
        known: Facts | None = {}
        for piece in pieces[done:]:
            yield (found := job(piece, taught.to(piece)))
            if known is not None and (known := facts_if_finished(found.file)):
                taught = _taught_by(known)

    while done < len(pieces):
        jobs, work = list(likely(taught)), partial(_parse, parser)
        if len(pieces) == 1:  # It runs here, so it can say how far it has come.
            work = partial(work, advance=partial(workshop.report, stage))
        results = workshop.each(stage, work, jobs, len(jobs))
        for it in jobs:
            if it.given != taught.to(it.piece):
                break
            facts = next(results)
            workshop.shelf.keep(it.file)
            taught, done = _taught_by(facts), done + 1
            yield it.file, facts
        results.close()
    source.spellings.update(taught.spellings)


class _ParseJob(NamedTuple):
    piece: LogPiece
    source: Source
    given: _Taught
    file: Path


def _taught_by(facts: Facts) -> _Taught:
    spellings, learned = facts["taught"]
    return _Taught(spellings, learned or {})


def _parse(
    parser: PieceParser, job: _ParseJob, advance: Callable[[float], None] = lambda share: None
) -> Facts:
    return made(job.file, partial(parser.parse, job.piece, job.source, advance))
