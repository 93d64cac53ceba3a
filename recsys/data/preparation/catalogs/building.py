"""The events and latest values of a log's users and items, with an earlier run's."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from recsys.data.cells.chunk import find_column
from recsys.data.encode.transforms import Transforms
from recsys.data.preparation.catalogs.following import followed_roles
from recsys.data.preparation.catalogs.latest import latest_values
from recsys.data.preparation.catalogs.meetings import MEETING, in_pieces, meetings_of, sort_events
from recsys.data.preparation.catalogs.remembering import Remembered
from recsys.data.preparation.pieces.parsed import SpanRows
from recsys.data.preparation.scratch import array_on_disk
from recsys.data.preparation.staging import Staged
from recsys.data.settings import PARTS


def describe_catalogs(
    fitted: Transforms, staged: Staged, earlier: Transforms | None, scratch: Path
) -> Remembered | None:
    """Fill in what `fitted` knows of the users and items in its catalogs."""
    found = staged.each("sorting interactions", partial(_meet, fitted))
    meetings = array_on_disk(found, MEETING, scratch)
    remembered = None
    if earlier:
        counts_anew = any(it.schema.reading.format for it in (earlier, fitted))
        remembered = Remembered(earlier, fitted, meetings, scratch, counts_anew)
    fitted.events = sort_events(_all(meetings, remembered), len(fitted.catalogs["user"]), scratch)
    log = partial(staged.placed, "finding the latest values", fitted.schema.log_fields())
    before = remembered.before(earlier.latest) if earlier and remembered else {}
    last = max(place for place, part in enumerate(PARTS) if staged.rows[part])
    *held, fitted.latest = latest_values(fitted, log, meetings, before, range(last + 1), scratch)
    fitted.latest_before = dict(zip(PARTS[1:], held, strict=False))
    # A short log may not show again what an earlier one did.
    columns = list({field.column for field in fitted.schema.log_fields()})
    for name, role in (earlier.follows if earlier else {}).items():
        if column := find_column(name, columns):
            fitted.follows[column] = role
    fitted.follows |= followed_roles(fitted.schema, log, meetings)
    return remembered


def _meet(fitted: Transforms, rows: SpanRows, _: None) -> np.ndarray:
    fields = [*map(fitted.schema.role, fitted.schema.roles), *fitted.schema.label_fields()]
    return np.concatenate([meetings_of(fitted, *chunk) for chunk in rows.chunks(fields)])


def _all(meetings: np.ndarray, remembered: Remembered | None) -> Iterator[np.ndarray]:
    """Remembered events count as training. Where the log repeats one, its row takes over."""
    for piece in in_pieces(remembered.meetings, remembered.repeated) if remembered else ():
        piece["part"] = 0
        yield piece
    yield from in_pieces(meetings)
