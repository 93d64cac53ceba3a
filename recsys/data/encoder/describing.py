"""Rows that stand for users or for items, and the items of each row's sequence."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import flags, floats, list_lengths, offsets_of, ranges
from recsys.data.cells.times import SECOND
from recsys.data.encoder.fields import Parsed
from recsys.data.encoder.parsing import join_sides
from recsys.data.encoder.rows import PastEvents, Rows
from recsys.data.encoder.stored_values import stored_values
from recsys.data.encoder.transforms import Transforms
from recsys.data.kinds.bags import History


def described(
    fitted: Transforms, role: str, ids: pa.Array, positions: np.ndarray | None = None
) -> Rows:
    """A row for each raw id, with its latest known values. The other role's are left empty."""
    schema, parsed = fitted.schema, {}
    if fitted.state.latest:
        positions = fitted.state.catalogs[role].index.find(ids) if positions is None else positions
        parsed = stored_values(
            fitted.state.latest[role], positions, schema.log_fields(), fitted.state.newer[role]
        )
    parsed[schema.role(role)] = ids.cast(pa.string()).dictionary_encode()
    join_sides(parsed, fitted.sides, schema.fields(labels=False))
    return fitted.encode(parsed, only=role)[0]


def as_asked(fitted: Transforms, rows: Rows, times: np.ndarray) -> Rows:
    """Rows as requests at these times: with the state's histories then, and without their items."""
    schema, timed = fitted.schema, {fitted.schema.role("time"): pa.array(times)}
    rows, specs = fitted.with_histories(rows, timed), schema.id_features.values()
    rows.records["numbers"][
        :, [schema.describes(it) == "item" for _, it in fitted.number_columns]
    ] = 0
    absent = tuple(place for place, it in enumerate(specs) if schema.describes(it) == "item")
    return with_past(fitted, replace(rows, absent=absent), timed)


def with_past(fitted: Transforms, rows: Rows, parsed: Parsed) -> Rows:
    """`rows`, as they were encoded from `parsed`, with what a sequence model reads."""
    if (name := fitted.schema.sequence) is None:
        return rows
    spec = fitted.schema.features[name]
    lengths, events = fitted.stored_history(spec, parsed, rows.records)
    ids = fitted.state.catalogs["item"].index.take(events["item"]).cast(pa.string())
    times = events["time"] / SECOND
    starts = offsets_of(lengths)[:-1]
    if (given := parsed.get(fitted.schema.given_history(name))) is not None:
        brought, chosen = History(spec).ids([given]), flags(given.is_valid())
        assert brought.lengths is not None
        starts = np.where(chosen, len(ids) + offsets_of(brought.lengths)[:-1], starts)
        ids = pa.concat_arrays([ids, brought.ids.dictionary_decode().cast(pa.string())])
        times = np.append(times, _given_times(fitted, parsed, given, brought.lengths))
    entries = ranges(starts, lengths := rows.bag(name)[1])
    now = _seconds(parsed.get(fitted.schema.role("time"), pa.nulls(len(rows)))).repeat(lengths)
    # The empty id comes first, so that there is always an item.
    coded = pa.concat_arrays([pa.array([""]), ids.take(entries)]).dictionary_encode()
    its = described(fitted, "item", coded.dictionary)
    first, places = rows.bag(name)[0][0], coded.indices.to_numpy()[1:]
    return replace(rows, past=PastEvents(name, first, its, places, times[entries], now))


def _given_times(fitted: Transforms, parsed: Parsed, ids: pa.Array, kept: np.ndarray) -> np.ndarray:
    """Of the last `kept` ids of each list that aren't empty. NaN where the row gives none."""
    lengths = list_lengths(ids)
    times = np.full(lengths.sum(), np.nan)
    for given in (parsed[it] for it in fitted.schema.given_times() if it in parsed):
        times[(list_lengths(given) > 0).repeat(lengths)] = _seconds(given.flatten())
    is_id = flags(pc.not_equal(ids.flatten(), ""))
    return times[is_id][ranges(offsets_of(is_id)[offsets_of(lengths)[1:]] - kept, kept)]


def _seconds(times: pa.Array) -> np.ndarray:
    return floats(times.cast(pa.float64(), safe=False)) / SECOND
