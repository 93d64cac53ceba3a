"""The place of each event's item among those that could be offered just before the event.

Of items with equal scores, the one that stands earlier in the catalog comes first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recsys import distributed
from recsys.batch import Batch
from recsys.data.encoder.events.timeline import FOR_EVER, Timeline
from recsys.data.encoder.transforms import Transforms
from recsys.metrics.formulas import MISS
from recsys.models.retrieval import vectors_of
from recsys.models.top_items import SCORES_AT_ONCE

EVENTS_ON_A_RANK = 256
_FEWEST_AT_ONCE = 32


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
    module: nn.Module, batches: Iterable[Batch], items: Tensor, fitted: Transforms, events: Events
) -> np.ndarray:
    """Each event's place from 0, given the batches of their rows and all [items, width] vectors.

    All ranks must call, inside `evaluating`, and all get the whole result.
    """
    found, done, items = np.zeros(len(events.users), np.int64), 0, items.double()
    seen = _firsts(fitted, events)
    for batch in batches:
        users = vectors_of(module, batch, "user", items.device)[batch.mask.to(items.device)]
        mine = slice(done + batch.offset, done + batch.offset + len(users))
        for span, some in events.only(mine).blocks(_at_once(len(items))):
            # As in `top_items`: a sum in float32 would round by the block's shape.
            found[mine][span] = _places(
                fitted, seen, some, (users[span].double() @ items.T).float()
            )
        done += batch.total_rows
    return distributed.sum_over_ranks(torch.from_numpy(found).to(items.device)).cpu().numpy()


def places_by_popularity(
    fitted: Transforms,
    events: Events,
    windows: Iterable[int],
    until: int = FOR_EVER,
    log: np.ndarray | None = None,
) -> list[np.ndarray]:
    """For each window of microseconds: the places by the positive events in it, up to `until`.

    A `log` of events stands for the state's positive ones.
    """
    assert fitted.state.events is not None
    log = fitted.state.events.positives.events if log is None else log
    seen, found = _firsts(fitted, events), []
    log, order = log.take(np.argsort(log["time"])), np.argsort(events.cutoffs)
    times, items, events = np.ascontiguousarray(log["time"]), log["item"], events.only(order)
    for window in windows:
        ends = events.cutoffs.clip(max=until)
        spans = zip(times.searchsorted(ends - window), times.searchsorted(ends), strict=True)
        counts, start, stop = np.zeros(len(fitted.state.catalogs["item"]), np.int32), 0, 0
        found.append(np.zeros(len(order), np.int64))
        for span, some in events.blocks(_at_once(len(counts))):
            scores = np.empty((len(some.users), len(counts)), counts.dtype)
            for row, (first, last) in zip(scores, spans, strict=False):
                np.add.at(counts, items[stop:last], np.int32(1))
                np.subtract.at(counts, items[start:first], np.int32(1))
                row[:], start, stop = counts, first, last
            found[-1][order[span]] = _places(fitted, seen, some, torch.from_numpy(scores))
    return found


def _places(fitted: Transforms, seen: Timeline, events: Events, scores: Tensor) -> np.ndarray:
    """By [events, items] scores."""
    offered, (late, arrivals) = np.ones(scores.shape, bool), fitted.late_items
    offered[:, late] = arrivals < events.cutoffs[:, None]
    if not fitted.schema.repeats:
        offered[_before(seen, events)] = False
    own = events.items.clip(0)
    is_offered = offered[np.arange(len(own)), own] & (events.items >= 0)
    mask, item = (torch.from_numpy(it).to(scores.device) for it in (offered, own[:, None]))
    score, earlier = scores.gather(1, item), torch.arange(mask.shape[1], device=item.device) < item
    ahead = mask & ((scores > score) | (earlier & (scores == score)))
    return np.where(
        is_offered, ahead.sum(1, dtype=torch.int32).cpu().numpy().astype(np.int64), MISS
    )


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


def _at_once(items: int) -> int:
    return min(max(_FEWEST_AT_ONCE, SCORES_AT_ONCE // items), EVENTS_ON_A_RANK)
