"""The running sums of all counters, and a row's counter features as of its time.

Each event leaves a record under each counter's key: its time, and the key's decayed sums up to it.
So the sums at any moment are those of the last record before it, decayed. Sums add up over
timelines, so new events get a timeline of their own, in any order, and nothing is rewritten.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from recsys.data.cells.times import SECOND
from recsys.data.encoder.events.timeline import (
    FOR_EVER,
    NEVER,
    Timeline,
    appended,
    horizon_of,
    joined,
    order_of,
)
from recsys.data.encoder.fields import Parsed
from recsys.data.engine import quick_hash
from recsys.data.field import Field
from recsys.data.kinds.counter import CounterScaler, standardised
from recsys.data.schema import Schema
from recsys.data.shuffle import random_bits

MOST_RECORDS, MOST_KEYS = 2**23, 2**24
"""Of a bounded state: the newest records that it keeps, and the keys whose sums it keeps."""
_KEY_BITS = 56
"""The bits above these say whose counter a key is."""
_NOBODY = np.uint64(0)
_BLOCK_RECORDS = 2**21
_EMPTY = xxh3_64_intdigest(b"")

Store = Callable[[Iterable[np.ndarray], np.dtype], np.ndarray]
"""Lays arrays end to end, in memory or in a file."""


class CounterRun(NamedTuple):
    """The records of some events."""

    timeline: Timeline
    earliest: int
    latest: int
    split: int = 0
    """The position in `PARTS` of the rows that they come from."""


def _in_memory(arrays: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return joined([np.zeros(0, dtype), *arrays])


class CounterKeys:
    """Gives rows a key for each counter, from their ids."""

    def __init__(self, schema: Schema) -> None:
        by = [spec.how.fields for spec in schema.counters.values()]
        self.fields: list[Field] = list(dict.fromkeys(field for its in by for field in its))
        self._uses = np.array([[field in its for its in by] for field in self.fields])
        factors = random_bits(0, np.arange(1, self._uses.size + 1)) | np.uint64(1)
        self._factors = factors.reshape(self._uses.shape) * self._uses
        self._marks = np.arange(len(by), dtype=np.uint64) << np.uint64(_KEY_BITS)

    def of_parsed(self, parsed: Parsed) -> np.ndarray:
        """uint64 [rows, counters], with 0 where an id is missing."""
        ids = (parsed[field] for field in self.fields)
        hashes = [quick_hash(it.dictionary).take(it.indices.to_numpy()) for it in ids]
        return self._combined(np.array(hashes).T)

    def of_values(self, values: Mapping[Field, list[Any]], count: int) -> np.ndarray:
        """`of_parsed` for a request's ids, of which one may stand for all rows."""
        hashes = np.empty((len(self.fields), count), np.uint64)
        for field, its in zip(self.fields, hashes, strict=True):
            ids = map(str.encode, values.get(field) or [""])
            its[:] = np.fromiter(map(xxh3_64_intdigest, ids), np.uint64)
        return self._combined(hashes.T)

    def of_row(self, values: Mapping[Field, list[Any]]) -> list[int]:
        """`of_values` for one row."""
        ids = [values.get(field, [""])[0] for field in self.fields]
        hashes, keys = [xxh3_64_intdigest(it.encode()) for it in ids], []
        for counter, factors in enumerate(self._factors.T.tolist()):
            key = sum(map(mul, hashes, factors)) % 2**64 >> 64 - _KEY_BITS | counter << _KEY_BITS
            keys.append(key if all(compress(ids, factors)) else 0)
        return keys

    def _combined(self, hashes: np.ndarray) -> np.ndarray:
        keys = hashes @ self._factors >> np.uint64(64 - _KEY_BITS) | self._marks
        keys[(hashes == _EMPTY) @ self._uses] = _NOBODY
        return keys


class Counters:
    """All counters of a data set. It never changes: taking events gives a new one."""

    def __init__(
        self,
        schema: Schema,
        scalers: Mapping[str, CounterScaler],
        runs: Sequence[CounterRun] = (),
        horizon: int = NEVER,
    ) -> None:
        self.keys, self.stored, self.recent = CounterKeys(schema), tuple(runs), tuple[CounterRun]()
        self.horizon = horizon
        """Before it, the stored runs have lost records."""
        own, names = [scalers[name] for name in schema.counters], list(schema.counters)
        self._delay, self._grace = schema.label_delay, round(own[0].grace * SECOND)
        self._priors, self._spreads = (
            np.array(it, np.float32) for it in (own[0].priors, own[0].spreads)
        )
        tasks, lives = len(self._priors), max(len(it.half_lives) for it in own)
        # A record's sums: of events, of each task's centred label, and of the first's surprise.
        self._shape = lives, 1 + tasks + bool(tasks)
        self.record = np.dtype([("time", "<i8"), ("sums", "<f4", self._shape)], align=True)
        half_lives = np.array([(it.half_lives * lives)[:lives] for it in own])
        self._decay = (-1 / (half_lives * SECOND)).astype(np.float32)
        self._partners = {n: names.index(it.partner) for n, it in enumerate(own) if it.partner}
        is_binary = [label.kind == "binary" for label in schema.labels.values()]
        self._binary = [1 + place for place, it in enumerate(is_binary) if it]
        # A rare outcome needs more rows before a key's own rate says anything.
        rarer = np.clip(np.minimum(self._priors, 1 - self._priors), 0.01, 1 / 3)
        smoothing = np.where(is_binary, 1 / rarer, 3)
        self._smoothing = np.array([1, *smoothing, *smoothing[:1]], np.float32)
        self._odds = [np.clip(self._priors[is_binary], 1e-6, 1 - 1e-6), self._spreads[is_binary]]
        self._columns = np.concatenate([self._columns_of(*it) for it in enumerate(own)])
        self._mean, self._std = (
            np.array([x for it in own for x in getattr(it, key)], np.float32)
            for key in ("mean", "std")
        )

    def _columns_of(self, counter: int, scaler: CounterScaler) -> np.ndarray:
        """Where its inputs lie among all that `_all_inputs` works out."""
        lives, width = self._shape
        sums = np.arange(lives * width).reshape(lives, width)
        own = [*sums[: len(scaler.half_lives), : 1 + len(self._priors)].ravel()]
        own += [width - 1] * bool(scaler.partner) + [sums.size] + [sums.size + 1] * scaler.has_age
        return np.array(own) + counter * (sums.size + 2)

    @property
    def runs(self) -> tuple[CounterRun, ...]:
        return self.stored + self.recent

    def with_runs(
        self, stored: Iterable[CounterRun], recent: Iterable[CounterRun] = ()
    ) -> "Counters":
        changed = copy.copy(self)
        changed.stored, changed.recent = tuple(stored), tuple(recent)
        return changed

    def as_stored(self) -> "Counters":
        """With its recent runs among the stored ones."""
        stored = self.stored
        for run in self.recent:
            stored = appended(stored, run, lambda it: len(it.timeline), self._merged)
        return self.with_runs(stored)

    def describe(
        self, keys: np.ndarray, times: np.ndarray, training: np.ndarray | None = None
    ) -> np.ndarray:
        """float32 [rows, inputs]. The rows that are marked as `training` see no held-out event."""
        return standardised(self.inputs(keys, times, training), self._mean, self._std)

    def describe_at(self, keys: np.ndarray, time: int) -> np.ndarray:
        """`describe` for rows of one time. Keys that the first row has too are read once."""
        own = keys != keys[0]
        own[0] = True
        rows, counters = own.nonzero()
        places = np.where(own, own.cumsum().reshape(keys.shape) - 1, counters[: keys.shape[1]])
        times, decay = np.full(len(rows), time), self._decay.take(counters, axis=0)[:, None]
        whole = self._all_inputs(keys[own][:, None], times, None, decay).take(places, axis=0)
        found = whole.reshape(len(keys), -1).take(self._columns, axis=1)
        return standardised(found, self._mean, self._std)

    def describe_row(self, keys: list[int], time: int) -> np.ndarray:
        """`describe` for one row, in a fifth of the time that NumPy's calls take for it."""
        cutoff, (lives, width), whole = time - self._delay, self._shape, list[float]()
        now = min(cutoff, max((it.latest for it in self.runs), default=0) + self._grace)
        smoothing, odds = self._smoothing.tolist(), [it.tolist() for it in self._odds]
        for key, decays in zip(keys, self._decay.tolist(), strict=True):
            sums, first, last = [0.0] * (lives * width), FOR_EVER, NEVER
            for timeline, *_ in self.runs:
                start, end = timeline.span(key)
                if start < end and (times := timeline.events["time"]).item(start) < cutoff:
                    if times.item(end - 1) >= cutoff:
                        end = bisect_left(times, cutoff, start, end)
                    moment, its = timeline.events.item(end - 1)
                    first, last = min(first, times.item(start)), max(last, moment)
                    for life, some in enumerate(its.tolist()):
                        weight = 2 ** ((now - moment) * decays[life])
                        for place, amount in enumerate(some, life * width):
                            sums[place] += weight * amount
            for start in range(0, len(sums), width):
                count = sums[start]
                found = [
                    it / (count + more) for it, more in zip(sums[start:], smoothing, strict=False)
                ]
                for place, prior, spread in zip(self._binary, *odds, strict=True):
                    rate = min(max(prior + spread * found[place], 1e-7), 0.9999)
                    found[place] = math.log(rate / (1 - rate))
                whole += [math.log1p(count), *found[1:]]
            waits = (math.log1p((now - it) / SECOND) for it in (last, first))
            whole += waits if first <= last else (math.nan, math.nan)
        return standardised(np.array(whole, np.float32).take(self._columns), self._mean, self._std)

    def inputs(
        self, keys: np.ndarray, times: np.ndarray, training: np.ndarray | None = None
    ) -> np.ndarray:
        """`describe`, before standardising."""
        return self._all_inputs(keys, times, training, self._decay).take(self._columns, axis=1)

    def _all_inputs(
        self, keys: np.ndarray, times: np.ndarray, training: np.ndarray | None, decay: np.ndarray
    ) -> np.ndarray:
        sums, waits = self._sums(keys, times, training, decay, self.runs)
        found = sums / (sums[..., :1] + self._smoothing)
        found[..., 0] = np.log1p(sums[..., 0])
        if self._binary:
            priors, spreads = self._odds
            rates = np.minimum(
                np.maximum(priors + spreads * found[..., self._binary], 1e-7), 0.9999
            )
            found[..., self._binary] = np.log(rates / (1 - rates))
        whole = np.concatenate([found.reshape(*keys.shape, -1), np.log1p(waits)], axis=2)
        return whole.reshape(len(keys), -1)

    def _sums(
        self,
        keys: np.ndarray,
        times: np.ndarray,
        training: np.ndarray | None,
        decay: np.ndarray,
        runs: Sequence[CounterRun],
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, keys, *shape] sums, and [rows, keys, 2] seconds since the last and first event."""
        cutoffs, owners = times - self._delay, keys.ravel()
        # Where no events arrive, counts that decayed on would leave the range of training.
        now = np.minimum(cutoffs, max((it.latest for it in runs), default=0) + self._grace)
        cutoffs, now = cutoffs.repeat(keys.shape[1]), now.repeat(keys.shape[1])
        records, firsts, known = [], [], []
        for timeline, earliest, _, split in runs:
            until = cutoffs
            if split and training is not None:
                until = np.where(training.repeat(keys.shape[1]), NEVER, cutoffs)
                if until.max(initial=NEVER) <= earliest:
                    continue
            starts, ends = timeline.before(owners, until)
            records.append(timeline.events.take(ends - 1))
            firsts.append(timeline.events["time"][np.minimum(starts, ends - 1)])
            known.append(starts < ends)
        if not records:
            nothing = np.zeros((*keys.shape, *self._shape), np.float32)
            return nothing, np.full((*keys.shape, 2), np.nan, np.float32)
        last, shape = joined(records).reshape(len(records), -1), (len(records), *keys.shape)
        waits = (now - np.array([last["time"], firsts])).astype(np.float32)
        waits[:, ~np.array(known)] = np.nan
        weights = np.fmax(np.exp2(waits[0].reshape(*shape, 1) * decay), 0)
        sums = (last["sums"].reshape(*shape, *self._shape) * weights[..., None]).sum(axis=0)
        both = np.array([np.fmin.reduce(waits[0]), np.fmax.reduce(waits[1])]).T
        return sums, both.reshape(*keys.shape, 2) / SECOND

    def held(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each event, how many stored ones have its time under every one of its keys."""
        owners, moments = keys.ravel(), times.repeat(keys.shape[1])
        counts = np.zeros(len(owners), np.int64)
        for timeline in (it.timeline for it in self.stored):
            counts += timeline.end_before(owners, moments + 1)
            counts -= timeline.end_before(owners, moments)
        counts[owners == _NOBODY] = FOR_EVER
        return counts.reshape(keys.shape).min(axis=1)

    def taking(self, keys: np.ndarray, times: np.ndarray, labels: np.ndarray) -> "Counters":
        """With these events too. `labels` is [rows, tasks], with NaN where missing."""
        if (run := self.run_of(keys, times, labels)) is None:
            return self
        recent = appended(self.recent, run, lambda it: len(it.timeline), self._merged)
        return self.with_runs(self.stored, recent)

    def run_of(
        self, keys: np.ndarray, times: np.ndarray, labels: np.ndarray, store: Store = _in_memory
    ) -> CounterRun | None:
        """The records of events that follow or mingle with those known so far, if any has a key.

        An event's surprise is its label less its partner's rate. So a user who rates only good
        films highly isn't taken for a generous one.
        """
        centred = np.nan_to_num((labels - self._priors) / self._spreads).astype(np.float32)
        expected = np.zeros(keys.shape, np.float32)

        def built(counters: Sequence[int], store: Store) -> CounterRun | None:
            blocks = (
                self._block(keys[rows, its], times[rows], centred[rows], expected[rows, its])
                for rows, its in _blocks(keys, counters)
            )
            return _stacked(blocks, self.record, store)

        partners = sorted(set(self._partners.values()))
        if partners and (own := built(partners, store)):
            for start in range(0, len(keys), _BLOCK_RECORDS // 8):
                rows, runs = slice(start, start + _BLOCK_RECORDS // 8), [*self.runs, own]
                theirs, decay = keys[rows][:, partners], self._decay[partners]
                sums = self._sums(theirs, times[rows], None, decay, runs)[0][:, :, 0]
                rates = sums[..., 1] / (sums[..., 0] + self._smoothing[1])
                for counter, partner in self._partners.items():
                    expected[rows, counter] = rates[:, partners.index(partner)]
        return built(range(keys.shape[1]), store)

    def _block(
        self, keys: np.ndarray, times: np.ndarray, centred: np.ndarray, expected: np.ndarray
    ) -> Timeline:
        amounts = np.empty((len(keys), 1, self._shape[1]), np.float32)
        amounts[..., 0], amounts[:, 0, 1 : 1 + centred.shape[1]] = 1, centred
        if centred.shape[1]:
            amounts[:, 0, -1] = centred[:, 0] - expected
        return self._summed(keys, times, amounts)

    def _summed(self, keys: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> Timeline:
        """From what each record adds."""
        order = order_of(keys, times)
        records = np.empty(len(keys), self.record)
        records["time"] = times[order]
        timeline = Timeline.of_sorted(keys := keys.take(order), records)
        # With the records along the last axis, NumPy's inner loops are long.
        amounts = np.ascontiguousarray(amounts.take(order, axis=0).transpose(1, 2, 0))
        carried = self._carried(timeline, keys).transpose(1, 2, 0)
        records["sums"] = _running_sums(carried, amounts).transpose(2, 0, 1)
        return timeline

    def _carried(self, timeline: Timeline, keys: np.ndarray) -> np.ndarray:
        """[records, half-lives, 1]: the share of the sums before it that each record takes over."""
        times = timeline.events["time"]
        gaps = np.zeros(len(times))
        gaps[1:] = times[1:] - times[:-1]
        gaps[timeline.offsets[:-1]] = np.inf
        counters = (keys >> np.uint64(_KEY_BITS)).astype(np.intp)
        return np.exp2(gaps * self._decay.T.take(counters, axis=1)).T[..., None]

    def _merged(self, runs: Sequence[CounterRun]) -> CounterRun:
        keys, amounts = [it.timeline.owners() for it in runs], []
        for run, its in zip(runs, keys, strict=True):
            sums = run.timeline.events["sums"].astype(np.float64)
            sums[1:] -= self._carried(run.timeline, its)[1:] * sums[:-1]
            amounts.append(sums)
        times = np.concatenate([it.timeline.events["time"] for it in runs])
        timeline = self._summed(np.concatenate(keys), times, np.concatenate(amounts))
        return CounterRun(timeline, min(it.earliest for it in runs), max(it.latest for it in runs))

    def compacted(self) -> "Counters":
        """In one stored run, within the limits."""
        times = [it.timeline.events["time"] for it in self.runs]
        changed = self.with_runs(())
        if times:
            changed.horizon = max(self.horizon, horizon_of(np.concatenate(times), MOST_RECORDS))
            runs = [_trimmed(it, changed.horizon) for it in self.runs]
            whole = self._merged(runs) if len(runs) > 1 else runs[0]._replace(split=0)
            changed.stored = (_trimmed(whole, changed.horizon),)
        return changed

    def trimmed(self) -> "Counters":
        """With its recent events within twice the limits, so that this is seldom any work."""
        oldest = self.recent[0].timeline if self.recent else None
        if oldest is None or len(oldest) < 2 * (MOST_RECORDS + min(len(oldest.offsets), MOST_KEYS)):
            return self
        run = _trimmed(self.recent[0], horizon_of(oldest.events["time"], MOST_RECORDS))
        return self.with_runs(self.stored, (run, *self.recent[1:]))


def _trimmed(run: CounterRun, horizon: int) -> CounterRun:
    """A key's last record before the horizon stands for all before it. Its first gives its age."""
    if horizon == NEVER:
        return run
    return run._replace(timeline=run.timeline.trimmed(horizon, 1, MOST_KEYS))


def _blocks(keys: np.ndarray, counters: Sequence[int]) -> Iterator[tuple[np.ndarray, Any]]:
    """The rows and counters of the keys, for ascending ranges of keys that fit in memory."""
    if len(keys) * len(counters) <= _BLOCK_RECORDS // 64:
        rows, places = keys[:, counters].nonzero()
        yield rows, np.array(counters).take(places)
        return
    count = -(-len(keys) // _BLOCK_RECORDS)
    for counter in counters:
        column = keys[:, counter]
        bounds = [(counter << _KEY_BITS) + (n << _KEY_BITS) // count for n in range(count + 1)]
        for n in range(count):
            yield ((column >= max(bounds[n], 1)) & (column < bounds[n + 1])).nonzero()[0], counter


def _stacked(blocks: Iterable[Timeline], record: np.dtype, store: Store) -> CounterRun | None:
    keys, lengths, bounds = [], [], []

    def records() -> Iterator[np.ndarray]:
        for block in filter(len, blocks):
            assert block.keys is not None
            keys.append(block.keys)
            lengths.append(block.offsets[1:] - block.offsets[:-1])
            bounds.extend([int(block.events["time"].min()), int(block.events["time"].max())])
            yield block.events

    if not len(events := store(records(), record)):
        return None
    offsets = np.concatenate([[0], *lengths]).cumsum()
    return CounterRun(Timeline(offsets, events, np.concatenate(keys)), min(bounds), max(bounds))


def _running_sums(carried: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """`s[n] = carried[n] * s[n - 1] + amounts[n]` along the last axis, by Blelloch's scan."""
    if (count := amounts.shape[-1]) < 2 or not carried.any():
        return amounts
    odd, even = np.s_[..., 1::2], np.s_[..., : count - 1 : 2]
    pairs = carried[odd] * amounts[even] + amounts[odd]
    seconds = _running_sums(carried[odd] * carried[even], pairs)
    sums = np.empty((*seconds.shape[:-1], count))
    sums[..., 0], sums[odd] = amounts[..., 0], seconds
    sums[..., 2::2] = carried[..., 2::2] * seconds[..., : (count - 1) // 2] + amounts[..., 2::2]
    return sums
