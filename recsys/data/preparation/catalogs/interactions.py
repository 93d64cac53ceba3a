"""Each row of a log as its user's and item's positions in the catalogs, and the events of those."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import floats, offsets_of
from recsys.data.encoder.events.timeline import EVENT, Timeline
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.transforms import Transforms
from recsys.data.engine import SpilledTable
from recsys.data.preparation.scratch import array_on_disk, pieces
from recsys.data.schema import CATALOGS

INTERACTION = np.dtype([("user", "<i4"), *EVENT.descr])
"""An event and its user. The user or the item is -1 where a row has none."""


def interactions_of(fitted: Transforms, parsed: Parsed, parts: np.ndarray) -> np.ndarray:
    """Each example's user, item, time and split, as one record."""
    schema, found = fitted.schema, np.zeros(len(parts), INTERACTION)
    for role in CATALOGS:
        found[role] = fitted.state.catalogs[role].index.find(parsed[schema.role(role)])
    label = parsed.get(schema.label_fields()[0]) if schema.labels else None
    found["part"], found["positive"] = parts, True if label is None else floats(label) > 0
    if "time" in schema.roles:
        found["time"] = parsed[schema.role("time")].to_numpy()
    return found


def in_pieces(interactions: np.ndarray, without: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The interactions in slices of bounded size, but for those marked in `without`."""
    for piece in pieces(len(interactions)):
        yield interactions[piece] if without is None else interactions[piece][~without[piece]]


def sort_events(interactions: Iterable[np.ndarray], users: int, scratch: Path) -> Timeline:
    """In a memory-mapped file. Events of one moment keep their order."""
    names = list(INTERACTION.names or ())
    types = {name: pa.from_numpy_dtype(INTERACTION[name]) for name in names}
    spilled = SpilledTable(scratch / "events.parquet", pa.schema({"place": pa.int64(), **types}))
    counts = np.zeros(users, np.int64)
    total = 0
    for piece in interactions:
        named = piece[(piece["user"] >= 0) & (piece["item"] >= 0)]
        places = np.arange(total, total + len(named))
        spilled.append(places, *(np.ascontiguousarray(named[name]) for name in names))
        np.add.at(counts, named["user"], 1)
        total += len(named)

    def events_of(batch: pa.RecordBatch) -> np.ndarray:
        events = np.empty(len(batch), EVENT)
        for name in EVENT.names or ():
            events[name] = batch[name].to_numpy(zero_copy_only=False)
        return events

    ordered = spilled.query('SELECT * FROM spilled ORDER BY "user", "time", place')
    return Timeline(offsets_of(counts), array_on_disk(map(events_of, ordered), EVENT, scratch))
