"""The place of each event's item among those that could be offered just before the event.

Of items with equal scores, the one that stands earlier in the catalog comes first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.events.timeline import FOR_EVER, NEVER, Timeline
from recsys.data.encoder.transforms import Transforms
from recsys.metrics.formulas import MISS
from recsys.models.retrieval import ItemShard, positions_in, user_vectors
from recsys.models.top_items import score_blocks

EVENTS_ON_A_RANK = 256


class Events(NamedTuple):
    """Interactions. A user or an item is a position in its catalog, or negative."""

    users: np.ndarray
    items: np.ndarray
    cutoffs: np.ndarray
    """What happened strictly before this is known: the event's time less `data.label_delay`."""

    def only(self, some: np.ndarray | slice) -> "Events":
        return Events(self.users[some], self.items[some], self.cutoffs[some])

    def blocks(self, size: int) -> Iterator[tuple[slice, "Events"]]:
        spans = (slice(it, it + size) for it in range(0, len(self.users), size))
        return ((it, self.only(it)) for it in spans)


def repeated(fitted: Transforms, events: Events) -> np.ndarray:
    """Whether each event's user had had its item before."""
    found, seen = np.zeros(len(events.users), bool), _firsts(fitted, events)
    for span, some in events.blocks(EVENTS_ON_A_RANK):
        rows, items = _before(seen, some)
        found[span][rows[items == some.items[rows]]] = True
    return found


def places_by_model(
    module: nn.Module,
    batches: Iterable[Batch],
    shard: ItemShard,
    fitted: Transforms,
    events: Events,
) -> np.ndarray:
    """Each event's place from 0, given the batches of their rows.

    Each rank counts the items of its shard that come before the event's. All ranks must call,
    inside `evaluating`, and all get the whole result.
    """
    device, seen, done = shard.vectors.device, _firsts(fitted, events), 0
    positions, arrivals = (
        torch.tensor(it, device=device)
        for it in (shard.positions, _arrivals(fitted, shard.positions))
    )
    found = positions.new_zeros(len(events.users))
    is_missed = (events.items < 0) | (_arrivals(fitted, events.items) >= events.cutoffs)
    for batch in batches:
        # As in `top_items`: a sum in float32 would round by the block's shape.
        for users in user_vectors(module, batch, device).double().split(EVENTS_ON_A_RANK):
            some = events.only(span := slice(done, done + len(users)))
            rows, had = _hidden(fitted, seen, some)
            is_missed[span][rows[had == some.items[rows]]] = True
            own = shard.pairs(np.arange(len(users)), some.items)
            score = users.new_zeros(len(users))
            score[own[0]] = (users[own[0]] * shard.vectors[own[1]]).sum(1)
            score = distributed.sum_over_ranks(score).float()[:, None]
            item, cutoff = (torch.tensor(it[:, None], device=device) for it in some[1:])
            left_out = torch.cat([own, shard.pairs(rows, had)], dim=1)
            for start, scores in score_blocks(users, shard.vectors, left_out):
                block = slice(start, start + scores.shape[1])
                ahead = (scores > score) | ((scores == score) & (positions[block] < item))
                found[span] += (ahead & (arrivals[block] < cutoff)).sum(1, dtype=torch.int32)
            done += len(users)
    return np.where(is_missed, MISS, distributed.sum_over_ranks(found).cpu().numpy())


def places_by_popularity(
    fitted: Transforms,
    events: Events,
    windows: Iterable[int],
    until: int = FOR_EVER,
    log: np.ndarray | None = None,
) -> list[np.ndarray]:
    """For each window of microseconds: the places by the positive events in it, up to `until`.

    A `log` of events stands for the state's positive ones. All ranks must call, and each places
    some of the events.
    """
    assert fitted.state.events is not None
    log = fitted.state.events.positives.events if log is None else log
    log, (late, arrivals) = log.take(np.argsort(log["time"])), fitted.late_items
    times, items, windows = np.ascontiguousarray(log["time"]), log["item"], list(windows)
    mine = np.array_split(np.argsort(events.cutoffs), distributed.world_size())[distributed.rank()]
    found = np.zeros((len(windows), len(events.users)), np.int64)
    seen = _firsts(fitted, events := events.only(mine))
    for places, window in zip(found, windows, strict=True):
        counts, start, stop = np.zeros(len(fitted.state.catalogs["item"]), np.int32), 0, 0
        for span, some in events.blocks(EVENTS_ON_A_RANK):
            ends, (rows, had) = some.cutoffs.clip(max=until), _hidden(fitted, seen, some)
            bounds = times.searchsorted(ends - window), times.searchsorted(ends)
            its_own = np.split(had, rows.searchsorted(np.arange(1, len(ends))))
            each = zip(mine[span], some.items, some.cutoffs, its_own, *bounds, strict=True)
            for event, item, cutoff, own, first, last in each:
                np.add.at(counts, items[stop:last], np.int32(1))
                np.subtract.at(counts, items[start:first], np.int32(1))
                start, stop = first, last
                places[event] = _place(counts, item, np.append(own, late[arrivals >= cutoff]))
    return list(np.sum(distributed.gather_objects(found), axis=0))


def _place(counts: np.ndarray, item: int, hidden: np.ndarray) -> int:
    """By falling count, among the items that aren't `hidden`."""
    kept, place = counts[hidden], MISS
    counts[hidden] = -1
    if item >= 0 and (own := counts[item]) >= 0:
        place = int(np.count_nonzero(counts[:item] >= own) + np.count_nonzero(counts[item:] > own))
    counts[hidden] = kept
    return place


def _arrivals(fitted: Transforms, items: np.ndarray) -> np.ndarray:
    """The time after which each of these items can be offered."""
    late, arrivals = fitted.late_items
    return np.append(arrivals, NEVER)[positions_in(late, items)]


def _hidden(fitted: Transforms, seen: Timeline, events: Events) -> tuple[np.ndarray, np.ndarray]:
    """As `_before`, where those items aren't offered again."""
    return _before(seen, events.only(slice(0)) if fitted.schema.repeats else events)


def _firsts(fitted: Transforms, events: Events) -> Timeline:
    """These users' first event with each item, so that a bot's costs no more than the catalog."""
    users = np.unique(events.users)
    lengths, past = fitted.state.histories(users, np.full(len(users), FOR_EVER), FOR_EVER)
    owners = users.repeat(lengths)
    firsts = np.sort(np.unique(owners << 32 | past["item"], return_index=True)[1])
    return Timeline.of_sorted(owners[firsts], past[firsts])


def _before(seen: Timeline, events: Events) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a position in `events` and an item that its user had had by then."""
    lengths, past = seen.last_before(events.users, events.cutoffs, FOR_EVER)
    return np.arange(len(lengths)).repeat(lengths), past["item"]
