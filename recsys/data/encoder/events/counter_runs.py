"""The records that events leave in the counters.

Each event leaves a record under each counter's key: its time, and the key's decayed sums up to it.
So the sums at any moment are those of the last record before it, decayed. Sums add up over
timelines, so new events get a timeline of their own, in any order, and nothing is rewritten.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recsys.data.encoder.events.counter_keys import KEY_BITS
from recsys.data.encoder.events.timeline import Timeline, appended, joined, order_of

Store = Callable[[Iterable[np.ndarray], np.dtype], np.ndarray]
"""Lays arrays end to end, in memory or in a file."""


class CounterRun(NamedTuple):
    """The records of some events."""

    timeline: Timeline
    earliest: int
    latest: int
    split: int = 0
    """The position in `SPLITS` of the rows that they come from."""


def in_memory(arrays: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return joined([np.zeros(0, dtype), *arrays])


class Summer(NamedTuple):
    """Makes records, and merges their runs."""

    record: np.dtype
    decay: np.ndarray
    """[counters, half-lives]: the base-2 logarithm of what a microsecond leaves of a sum."""

    def summed(self, keys: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> Timeline:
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
        counters = (keys >> np.uint64(KEY_BITS)).astype(np.intp)
        return np.exp2(gaps * self.decay.T.take(counters, axis=1)).T[..., None]

    def merged(self, runs: Sequence[CounterRun]) -> CounterRun:
        keys, amounts = [it.timeline.owners() for it in runs], []
        for run, its in zip(runs, keys, strict=True):
            sums = run.timeline.events["sums"].astype(np.float64)
            sums[1:] -= self._carried(run.timeline, its)[1:] * sums[:-1]
            amounts.append(sums)
        times = np.concatenate([it.timeline.events["time"] for it in runs])
        timeline = self.summed(np.concatenate(keys), times, np.concatenate(amounts))
        return CounterRun(timeline, min(it.earliest for it in runs), max(it.latest for it in runs))

    def appended(self, runs: tuple[CounterRun, ...], new: CounterRun) -> tuple[CounterRun, ...]:
        return appended(runs, new, lambda it: len(it.timeline), self.merged)


def stacked(blocks: Iterable[Timeline], record: np.dtype, store: Store) -> CounterRun | None:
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
