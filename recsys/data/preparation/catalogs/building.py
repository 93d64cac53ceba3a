"""The events and latest values of a log's users and items, with an earlier run's."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import offsets_of
from recsys.data.cells.chunk import find_column
from recsys.data.encoder.events.live import live_period
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.item_rows import ITEM_ROW, ItemRows
from recsys.data.encoder.stored_values import stored_table
from recsys.data.encoder.transforms import Transforms
from recsys.data.encoder.vocabulary import Vocabulary
from recsys.data.preparation.catalogs.column_owners import ColumnDependence
from recsys.data.preparation.catalogs.interactions import (
    INTERACTION,
    in_pieces,
    interactions_of,
    sort_events,
)
from recsys.data.preparation.catalogs.latest import Log, latest_values
from recsys.data.preparation.catalogs.remembering import Remembered
from recsys.data.preparation.hidden_events import HiddenEvents
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.scratch import array_on_disk
from recsys.data.settings import SPLITS

_MOSTLY_NEW = 0.95
"""Of the interactions. Below it, users come back to items, and drawn rows must do so too."""


def describe_catalogs(
    fitted: Transforms, log: ParsedLog, earlier: Transforms | None, scratch: Path
) -> Remembered | None:
    """Fill in what `fitted` knows of the users and items in its catalogs."""
    found = log.each("sorting interactions", partial(_meet, fitted))
    interactions = array_on_disk(found, INTERACTION, scratch)
    if fitted.schema.replays:
        interactions = _new_items_by_arrival(fitted, interactions, scratch)
    remembered = None
    if earlier:
        counts_anew = any(it.schema.reading.format for it in (earlier, fitted))
        remembered = Remembered(earlier, fitted, interactions, scratch, counts_anew)
        fitted.state.horizon = earlier.state.horizon
    fitted.state.events = sort_events(
        _all(interactions, remembered), len(fitted.state.catalogs["user"]), scratch
    )
    chunks = partial(log.chunks, "finding the latest values", fitted.schema.log_fields())
    before = remembered.before(earlier.state.latest) if earlier and remembered else {}
    last = max(place for place, part in enumerate(SPLITS) if log.rows[part])
    *held, fitted.state.latest = latest_values(
        fitted, chunks, interactions, before, range(last + 1), scratch
    )
    if hidden := HiddenEvents.of(fitted, log.split):

        def visible() -> Iterator[tuple[Parsed, slice]]:
            return ((hidden.removed_from(it, log.parts[at]), at) for it, at in chunks())

        held = latest_values(fitted, visible, interactions, before, range(last), scratch)
    fitted.state.latest_before = dict(zip(SPLITS[1:], held, strict=False))
    # A short log may not show again what an earlier one did.
    columns = list({field.column for field in fitted.schema.log_fields()})
    for name, role in (earlier.follows if earlier else {}).items():
        if column := find_column(name, columns):
            fitted.follows[column] = role
    settings = log.sources.settings
    context = {log.sources.column("context", it, joined=False) for it in settings.context}
    dependence = ColumnDependence(fitted.schema, chunks, interactions, context)
    fitted.follows = {it: role for it, role in fitted.follows.items() if it not in context}
    fitted.follows |= dependence.followed_roles()
    if fitted.schema.negatives:
        known = [find_column(it, columns) for it in (earlier.item_columns if earlier else ())]
        events = fitted.state.events
        fitted.item_columns = dependence.item_columns(
            [*filter(None, known)], fitted.follows, settings
        )
        fitted.draws_met_items = len(events.distinct_items()[1]) < _MOSTLY_NEW * len(events.events)
        fitted.item_rows = _item_rows(fitted, chunks, interactions, scratch)
        if fitted.schema.draws_live:
            fitted.live_period = live_period(events.of_splits(["train"]).events)
    return remembered


def _new_items_by_arrival(
    fitted: Transforms, interactions: np.ndarray, scratch: Path
) -> np.ndarray:
    """Put the items that only held-out rows bring last, in the order that a server would add them.

    The catalog's order decides ties. Returns the interactions with the new positions.
    """
    items = fitted.state.catalogs["item"]
    is_new = np.zeros(len(items) + 1, bool)
    is_new[fitted.untrained_items()] = True
    met = np.concatenate([it[is_new[it["item"]]] for it in in_pieces(interactions)])
    arrivals = met["item"][np.argsort(met["time"], kind="stable")]
    if not len(new := arrivals[np.sort(np.unique(arrivals, return_index=True)[1])]):
        return interactions
    order = np.append(np.delete(np.arange(len(items)), new), new)
    fitted.state.catalogs["item"] = Vocabulary(items.table.take(order), items.reading)
    places = np.append(np.argsort(order), -1)

    def renumbered(piece: np.ndarray) -> np.ndarray:
        (piece := piece.copy())["item"] = places[piece["item"]]
        return piece

    return array_on_disk(map(renumbered, in_pieces(interactions)), INTERACTION, scratch)


def _item_rows(
    fitted: Transforms, log: Log, interactions: np.ndarray, scratch: Path
) -> ItemRows | None:
    fields = [it for it in fitted.schema.log_fields() if it.column in fitted.item_columns]
    if not fields:
        return None
    tables = (stored_table(parsed, np.arange(at.stop - at.start), fields) for parsed, at in log())
    values = pa.concat_tables(tables).combine_chunks()
    rows = np.lexsort((interactions["time"], interactions["item"]))
    rows = rows[interactions["item"][rows] >= 0]
    found = np.rec.fromarrays(
        [interactions["time"][rows], rows, interactions["part"][rows]], ITEM_ROW
    )
    items = fitted.state.catalogs["item"]
    offsets = offsets_of(np.bincount(interactions["item"][rows], minlength=len(items)))
    return ItemRows(items, Timeline(offsets, np.asarray(found).view(ITEM_ROW)), values)


def _meet(fitted: Transforms, rows: ShardRows, _: None) -> np.ndarray:
    fields = [*map(fitted.schema.role, fitted.schema.roles), *fitted.schema.label_fields()]
    return np.concatenate([interactions_of(fitted, *chunk) for chunk in rows.chunks(fields)])


def _all(interactions: np.ndarray, remembered: Remembered | None) -> Iterator[np.ndarray]:
    """Remembered events count as training. Where the log repeats one, its row takes over."""
    for piece in in_pieces(remembered.interactions, remembered.repeated) if remembered else ():
        piece["part"] = 0
        yield piece
    yield from in_pieces(interactions)
