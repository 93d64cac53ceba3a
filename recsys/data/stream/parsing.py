"""One rank's share of one file of a stream, as rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from recsys.data.cells.chunk import BadCells, Chunk, Malformed, find_column
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.parsing import Parser, parser_for
from recsys.data.encoder.rows import Rows
from recsys.data.readers.files import Listing
from recsys.data.readers.source import EmptyFileError
from recsys.data.schema_inference.sources import malformed_rows
from recsys.data.settings import DataSettings
from recsys.data.stream.batching import ParsedRows
from recsys.data.stream.events import without_events

ABSURD = 10_000
"""A label so many standard deviations from the first rows' mean would wreck the weights."""


class EncodedChunk(NamedTuple):
    """Some encoded rows of a file, and what was noticed while parsing them."""

    rows: Rows | None
    """None after the file's last chunk."""
    malformed: Malformed
    warnings: dict[str, str]
    """Each under a key that it shares with its repeats in other files."""


def pieces_of(
    file: Listing, encoder: Encoder, settings: DataSettings, turn: int, turns: int
) -> Iterator[EncodedChunk]:
    """Every `turns`-th chunk from `turn` on, and then the end."""
    fitted, known = encoder.transforms, list(encoder.log_columns)
    try:
        source = encoder.open(
            file, Parser(fitted.schema, fitted.schema.fields(True), fitted.sides).columns
        )
    except EmptyFileError:
        yield EncodedChunk(None, Malformed(), {})
        return
    if source.is_sparse:
        source.sparse_columns.update(known)
    parser = parser_for(source, fitted.schema, fitted.sides, True, set(known))
    unreadable = malformed_rows(settings)
    sparse = fitted.schema.sparse_columns
    chunks = source.chunks(parser.columns, unreadable, optional=parser.optional, sparse=sparse)
    # Files are known by checksums of these rows, which mustn't depend on what has been trained on.
    blank = replace(fitted, state=without_events(fitted.state))
    for chunk in islice(chunks, turn, None, turns):
        ((parsed, kept),) = parser.parse(chunk, bad := malformed_rows(settings))
        rows = blank.encode(parsed)[0]
        rows = ParsedRows.of(rows, parsed) if fitted.schema.keeps_events else rows
        yield EncodedChunk(_without_absurd(rows, kept, encoder, bad), bad, {})
    warnings = {text.replace(str(source.path), ""): text for text in source.warnings}
    known += [*parser.columns, *settings.ignore, *source.index_columns]
    for name in source.names if settings.infer else ():
        if not find_column(name, known):
            warnings[name] = (
                f"{source.path} has a column {name!r} that the first file lacks, so it is left out."
            )
    if parser.counts_once:
        weight = fitted.schema.roles["weight"]
        warnings[weight] = (
            f"{source.path} has no column {weight!r}, so each of its rows counts once."
        )
    yield EncodedChunk(None, unreadable, warnings)


def _without_absurd(rows: Rows, chunk: Chunk, encoder: Encoder, malformed: Malformed) -> Rows:
    labels = encoder.transforms.schema.labels
    for place, task in enumerate(encoder.features.tasks):
        gaps = np.abs(rows.records["labels"][:, place].astype(np.float64) - task.label_mean)
        if task.kind == "regression" and (bad := gaps > ABSURD * task.label_std).any():
            problem = f"is over {ABSURD:,} standard deviations from the stream's first labels."
            error = BadCells(bad, problem)
            error.column = str(labels[task.name].column)
            malformed.report(partial(error.message, chunk), int(bad.sum()))
            rows, chunk = rows.only(np.flatnonzero(~bad)), chunk.without(bad)
    return rows
