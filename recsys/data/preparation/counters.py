"""Fitting the counters to a log, and giving the event state all of its rows at once."""

from dataclasses import replace
from functools import partial

import numpy as np

from recsys.data.arrays import floats, ranges
from recsys.data.cells.chunk import fold
from recsys.data.cells.times import SECOND, is_modern
from recsys.data.encoder.events.counter_keys import CounterKeys
from recsys.data.encoder.events.counters import Counters
from recsys.data.encoder.events.timeline import Timeline
from recsys.data.encoder.transforms import Transforms
from recsys.data.kinds.counter import CounterKind, CounterScaler
from recsys.data.preparation.catalogs.remembering import Remembered
from recsys.data.preparation.parsed_log import ParsedLog, ShardRows
from recsys.data.preparation.scratch import array_on_disk, pieces
from recsys.data.schema import Schema
from recsys.data.settings import SPLITS
from recsys.data.shuffle import random_bits
from recsys.durations import rounded

_SAMPLE_ROWS = 2**13
_SPANS = (4, 1 / 32)
"""The half-lives that a counter gets by default, in spans of the training rows."""
_STREAM_SECONDS = 32 * 86400
"""The least that a stream is taken to span."""
_LEAST_SPREADS = {"count": 0.5, "rate": 0.25, "lift": 0.1, "wait": 1.0}
"""So that an input which hardly varies at first doesn't swamp the others once it does."""


def fit_counters(
    fitted: Transforms, log: ParsedLog, earlier: Transforms | None, remembered: Remembered | None
) -> dict[str, CounterScaler]:
    """Fill in the state's counters, and return their scalers.

    An `earlier` run's counters go on, and the rows that they have counted aren't counted again.
    """
    schema, store = fitted.schema, partial(array_on_disk, scratch=log.resources.scratch)
    found = log.each("counting events", partial(_events, schema, CounterKeys(schema)))
    events = store(found, _record(schema))
    training = store((events[it][log.parts[it] == 0] for it in pieces(len(events))), events.dtype)
    then = earlier.state.counters if earlier and same_counters(schema, earlier.schema) else None
    if earlier and then:
        scalers = earlier.counter_scalers
        # A refit brings no new row, and needn't wait for a merge.
        then = then if remembered and remembered.known.all() else then.compacted()
        runs = (it._replace(split=0) for it in then.runs)
        counters = Counters(schema, scalers, tuple(runs), then.horizon)
    else:
        scalers = _scalers(schema, training)
        counters = Counters(schema, scalers)

    known = store((_known(events, it, then, remembered) for it in pieces(len(events))), bool)

    def new_rows(rows: slice, split: int) -> np.ndarray:
        return events[rows].compress((log.parts[rows] == split) & ~known[rows])

    for split in range(len(SPLITS)):
        new = store((new_rows(it, split) for it in pieces(len(events))), events.dtype)
        if run := counters.run_of(new["keys"], new["time"], new["labels"], store):
            counters = counters.with_runs([*counters.stored, run._replace(split=split)])
    if not then:
        scalers = _standardising(scalers, counters, training[:: len(training) // _SAMPLE_ROWS + 1])
    fitted.state.counters = Counters(schema, scalers, counters.stored, counters.horizon)
    return scalers


def _known(
    events: np.ndarray, rows: slice, then: Counters | None, remembered: Remembered | None
) -> np.ndarray:
    """Which rows were counted `then`: by user, item and time, or else by their keys and time."""
    some, known = events[rows], np.zeros(rows.stop - rows.start, bool)
    if then is None:
        return known
    unsure = np.arange(len(some))
    if remembered:
        known, met = remembered.known[rows].copy(), remembered.new[rows]
        unsure = np.flatnonzero((met["user"] < 0) | (met["item"] < 0))
    keys, times = some["keys"][unsure], some["time"][unsure]
    records = np.rec.fromarrays([times, unsure], [("time", "<i8"), ("row", "<i8")])
    alike = Timeline.of(keys.sum(axis=1) + random_bits(0, times), records)
    repeats = np.zeros(len(some), np.int64)
    repeats[alike.events["row"]] = ranges(np.zeros_like(alike.offsets[1:]), np.diff(alike.offsets))
    known[unsure] = repeats[unsure] < then.held(keys, times)
    return known | (some["time"] < then.horizon)


def same_counters(schema: Schema, earlier: Schema) -> bool:
    def counted(its: Schema) -> list[object]:
        specs = its.counters.items()
        return [*its.labels, *((name, [*map(fold, it.by)], it.half_life) for name, it in specs)]

    return counted(schema) == counted(earlier)


def _record(schema: Schema) -> np.dtype:
    keys, labels = len(schema.counters), len(schema.labels)
    fields = [("time", "<i8"), ("keys", "<u8", (keys,)), ("labels", "<f4", (labels,))]
    return np.dtype(fields, align=True)


def _events(schema: Schema, keys: CounterKeys, rows: ShardRows, _: None) -> np.ndarray:
    events, start = np.zeros(len(rows.parts), _record(schema)), 0
    for parsed, parts in rows.chunks(keys.fields):
        some = events[start : (start := start + len(parts))]
        some["time"], some["keys"] = parsed[schema.role("time")].to_numpy(), keys.of_parsed(parsed)
        for task, field in enumerate(schema.label_fields()):
            some["labels"][:, task] = floats(parsed[field])
    return events


def _scalers(schema: Schema, training: np.ndarray) -> dict[str, CounterScaler]:
    """With a `mean` of 0 and the least `std`."""
    labels = np.ma.masked_invalid(training["labels"][:: len(training) // 2**20 + 1])
    priors = labels.mean(axis=0, dtype=np.float64).filled(0).tolist()
    spreads = [it or 1.0 for it in labels.std(axis=0, dtype=np.float64).filled(0).tolist()]
    # A few rows with absurd times must not set the scale.
    modern = is_modern(times := np.sort(training["time"]))
    times = (times[modern] if modern.mean() > 0.5 else times) / SECOND
    times = times[len(times) // 100 : len(times) - len(times) // 1000]
    span = max(float(np.ptp(times)), _STREAM_SECONDS if schema.streamed else 1e-3)
    grace = max(2 * float(np.diff(times[len(times) // 2 :]).max(initial=0)), span / 200)
    user, item = (schema.roles.get(role) for role in ("user", "item"))
    alone = {spec.by: name for name, spec in reversed(schema.counters.items())}
    scalers = {}
    for name, spec in schema.counters.items():
        assert isinstance(spec.how, CounterKind)
        lives = (
            [spec.how.half_life] if spec.how.half_life else [rounded(span * it) for it in _SPANS]
        )
        lacking = [it for it in (user, item) if it not in spec.by]
        partner = alone.get((str(lacking[0]),)) if len(lacking) == 1 and priors else None
        has_age = spec.by == (item,)
        kinds = ["count", *["rate"] * len(priors)] * len(lives) + ["lift"] * bool(partner)
        least = [_LEAST_SPREADS[it] for it in kinds + ["wait"] * (1 + has_age)]
        scalers[name] = CounterScaler(
            lives, priors, spreads, grace, partner, has_age, [0.0] * len(least), least
        )
    return scalers


def _standardising(
    scalers: dict[str, CounterScaler], counters: Counters, sample: np.ndarray
) -> dict[str, CounterScaler]:
    inputs = counters.inputs(sample["keys"], sample["time"], np.ones(len(sample), bool))
    known, start, found = np.ma.masked_invalid(inputs.astype(np.float64)), 0, {}
    for name, scaler in scalers.items():
        own = known[:, start : (start := start + scaler.width)]
        std = np.maximum(own.std(axis=0).filled(0), scaler.std)
        found[name] = replace(scaler, mean=own.mean(axis=0).filled(0).tolist(), std=std.tolist())
    return found
