"""The running sums of all counters, and a row's counter features as of its time."""

import copy
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from recsys.data.cells.times import SECOND
from recsys.data.encoder.events.counter_keys import KEY_BITS, NOBODY, CounterKeys
from recsys.data.encoder.events.counter_runs import CounterRun, Store, Summer, in_memory, stacked
from recsys.data.encoder.events.timeline import FOR_EVER, NEVER, Timeline, horizon_of, joined, soon
from recsys.data.kinds.counter import CounterScaler, standardised
from recsys.data.schema import Schema

MOST_RECORDS, MOST_KEYS = 2**23, 2**24
"""Of a bounded state: the newest records that it keeps, and the keys whose sums it keeps."""
_BLOCK_RECORDS = 2**21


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
        record = np.dtype([("time", "<i8"), ("sums", "<f4", self._shape)], align=True)
        half_lives = np.array([(it.half_lives * lives)[:lives] for it in own])
        self._decay = (-1 / (half_lives * SECOND)).astype(np.float32)
        self._summer = Summer(record, self._decay)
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
        return self.with_runs(reduce(self._summer.appended, self.recent, self.stored))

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
        now = min(cutoff, int(_newest(self.runs, cutoff)) + self._grace)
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
        now = np.minimum(cutoffs, _newest(runs, cutoffs) + self._grace)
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
        counts[owners == NOBODY] = FOR_EVER
        return counts.reshape(keys.shape).min(axis=1)

    def taking(self, keys: np.ndarray, times: np.ndarray, labels: np.ndarray) -> "Counters":
        """With these events too. `labels` is [rows, tasks], with NaN where missing."""
        if (run := self.run_of(keys, times, labels)) is None:
            return self
        return self.with_runs(self.stored, self._summer.appended(self.recent, run))

    def run_of(
        self, keys: np.ndarray, times: np.ndarray, labels: np.ndarray, store: Store = in_memory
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
            return stacked(blocks, self._summer.record, store)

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
        return self._summer.summed(keys, times, amounts)

    def compacted(self) -> "Counters":
        """In one stored run, within the limits."""
        times = [it.timeline.events["time"] for it in self.runs]
        changed = self.with_runs(())
        if times:
            changed.horizon = max(self.horizon, horizon_of(np.concatenate(times), MOST_RECORDS))
            runs = [_trimmed(it, changed.horizon) for it in self.runs]
            whole = self._summer.merged(runs) if len(runs) > 1 else runs[0]._replace(split=0)
            changed.stored = (_trimmed(whole, changed.horizon),)
        return changed

    def trimmed(self) -> "Counters":
        """With its recent events within twice the limits, so that this is seldom any work."""
        oldest = self.recent[0].timeline if self.recent else None
        if oldest is None or len(oldest) < 2 * (MOST_RECORDS + min(len(oldest.offsets), MOST_KEYS)):
            return self
        run = _trimmed(self.recent[0], horizon_of(oldest.events["time"], MOST_RECORDS))
        return self.with_runs(self.stored, (run, *self.recent[1:]))


def _newest(runs: Sequence[CounterRun], cutoffs: Any) -> Any:
    """The time of the last event. One that is dated far ahead counts only for cutoffs that are."""
    latest, limit = max((it.latest for it in runs), default=0), soon()
    if latest < limit:
        return latest
    so_far = max(it.latest if it.latest < limit else it.timeline.newest_so_far for it in runs)
    return np.where(cutoffs < limit, so_far, latest)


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
        bounds = [(counter << KEY_BITS) + (n << KEY_BITS) // count for n in range(count + 1)]
        for n in range(count):
            yield ((column >= max(bounds[n], 1)) & (column < bounds[n + 1])).nonzero()[0], counter
