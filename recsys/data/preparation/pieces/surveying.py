"""The survey of a log, piece by piece. It is the one that a single pass gives."""

from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from recsys.data.cells.chunk import Malformed
from recsys.data.infer.survey import Seen, Survey, any_files
from recsys.data.preparation.pieces.cutting import LogPiece
from recsys.data.preparation.pieces.files import (
    Facts,
    PieceWriter,
    facts_if_finished,
    reading_piece,
)
from recsys.data.preparation.pieces.workshop import Workshop
from recsys.data.read.reader import Remarks
from recsys.data.read.source import Source


def survey_in_pieces(
    log: Source,
    pieces: list[LogPiece],
    columns: list[str],
    malformed: Malformed,
    workshop: Workshop,
) -> Survey:
    """Rows are drawn by position. A piece whose position was misjudged is read again."""
    log.begin(columns)
    sources = [piece.of(log) for piece in pieces]

    def place(piece: LogPiece, source: Source, start: int) -> Path:
        key = [piece.content, piece.stretch, source.interpretation(), columns, malformed.skip]
        return workshop.shelf.place("survey", key, start)

    def look(starts: list[int]) -> tuple[list[Path], list[Facts]]:
        jobs = list(zip(pieces, sources, starts, strict=True))
        files, work = [place(*job) for job in jobs], partial(_look, columns, malformed)
        return files, list(workshop.make("looking at the columns", work, jobs, files))

    starts = [0]
    for piece, source in zip(pieces[:-1], sources, strict=False):
        known = facts_if_finished(place(piece, source, starts[-1]))
        starts.append(starts[-1] + (known["rows"] if known else _likely_rows(piece)))
    files, found = look(starts)
    if starts != (starts := [0, *accumulate(facts["rows"] for facts in found[:-1])]):
        files, found = look(starts)

    seen = Seen(columns)
    for file, facts in zip(files, found, strict=True):
        workshop.shelf.keep(file)
        seen.extend(facts["seen"])
        malformed.add(*facts["malformed"])
        with reading_piece(file) as stored:
            positions = stored.arrays("positions", np.int64)
            for table, its in zip(stored.tables("sample"), positions, strict=True):
                seen.sample.add(table, its)
    return seen.survey(log, malformed)


def _likely_rows(piece: LogPiece) -> int:
    """Where nobody knows, so many that the pieces after it draw few rows in vain."""
    return piece.stretch.rows if piece.stretch else 2**32


def _look(
    columns: list[str], policy: Malformed, job: tuple[LogPiece, Source, int], writer: PieceWriter
) -> Facts:
    piece, source, start = job
    seen, malformed = Seen(columns, start), Malformed(policy.skip, policy.advice)
    seen.add(source.read(columns, malformed, Remarks(), trial=any_files))
    piece.require_unchanged()
    if seen.sample:
        table, positions = seen.sample.thinned()
        writer.add("sample", table)
        writer.add("positions", positions)
    return {
        "rows": seen.rows,
        "seen": seen.to_json(),
        "malformed": [malformed.count, malformed.example],
    }
