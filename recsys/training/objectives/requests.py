"""Held-out events as the requests that a recommender answers one at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from recsys import distributed
from recsys.data.arrays import offsets_of
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.events.timeline import FOR_EVER
from recsys.data.encoder.rows import Rows
from recsys.data.encoder.transforms import Transforms
from recsys.data.shuffle import permute
from recsys.growing.tables import with_rows
from recsys.metrics.formulas import MISS, event_metrics
from recsys.metrics.places import EVENTS_ON_A_RANK
from recsys.models.outputs import evaluating
from recsys.models.retrieval import item_vectors, user_vectors
from recsys.recommender.past import Past
from recsys.recommender.recommender import FINAL
from recsys.recommender.rows import context_of, cutoffs_of, offered_to, requests_of
from recsys.recommender.scores import DenseScores, Query

T = TypeVar("T")
_AT_ONCE = 64


class Lister(Protocol):
    """A `Recommender`, or whatever else makes a request's lists."""

    def lists(
        self, past: Past, query: Query, offered: np.ndarray, k: int
    ) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class Requests:
    """All ranks hold them all, and must call each method."""

    fitted: Transforms
    """With the events that its users have had."""
    past: Past
    """The events that retrievers count."""
    users: np.ndarray
    cutoffs: np.ndarray
    ids: np.ndarray
    numbers: np.ndarray
    vectors: np.ndarray
    """Of the trained retriever. Without one, their width is 0."""
    item_vectors: np.ndarray
    owners: np.ndarray
    wanted: np.ndarray
    """For each event: its request, and its item."""

    @classmethod
    def of_events(
        cls,
        module: nn.Module,
        encoder: Encoder,
        unread: Sequence[str],
        rows: Rows,
        items: Catalog,
        ask: Callable[[np.ndarray], Rows],
    ) -> "Requests":
        """One for each user and moment among `rows`, in order of time. `ask` describes some."""
        fitted = encoder.transforms
        cutoffs, firsts = cutoffs_of(fitted, rows), requests_of(fitted, rows, unread)
        own = np.unique(firsts)
        own = own[np.argsort(cutoffs[own], kind="stable")]
        (places := np.zeros(len(rows), np.int64))[own] = np.arange(len(own))
        users, wanted = rows.records["user_item"].T.astype(np.int64)
        described = _described(module, encoder, map(ask, _in_steps(own)), items)
        past = Past(fitted.state, bool(fitted.schema.labels))
        return cls(fitted, past, users[own], cutoffs[own], *described, places[firsts], wanted)

    @classmethod
    def of_users(
        cls,
        module: nn.Module,
        encoder: Encoder,
        pairs: np.ndarray,
        catalogs: Sequence[Catalog],
    ) -> "Requests":
        """One for each user among [events, 2] `pairs`, who wants the items that are new to them.

        Retrievers count only training events, so no user's list gains from another's held-out ones.
        """
        fitted, pairs = catalogs[0].transforms, np.unique(pairs[pairs[:, 0] >= 0], axis=0)
        offsets, had = catalogs[0].items_of_users(known := np.unique(pairs[:, 0]))
        seen = known.repeat(np.diff(offsets)) << 32 | had
        pairs = pairs[(pairs[:, 1] < 0) | ~np.isin(pairs[:, 0] << 32 | pairs[:, 1], seen)]
        users, owners = np.unique(pairs[:, 0], return_inverse=True)
        chunks = (next(catalogs[0].chunks(it)) for it in _in_steps(users))
        described = _described(module, encoder, chunks, catalogs[1])
        past = Past(fitted.state.before("valid"), bool(fitted.schema.labels))
        cutoffs = np.full(len(users), FOR_EVER)
        return cls(fitted, past, users, cutoffs, *described, owners, pairs[:, 1])

    def __len__(self) -> int:
        return len(self.users)

    def sample(self, most: int) -> "Requests":
        """A fixed choice of them."""
        if len(self) <= most:
            return self
        kept = np.sort(permute(0, np.arange(most), len(self)))
        own = {
            it: getattr(self, it)[kept] for it in ("users", "cutoffs", "ids", "numbers", "vectors")
        }
        events = np.isin(self.owners, kept)
        owners = kept.searchsorted(self.owners[events])
        return replace(self, **own, owners=owners, wanted=self.wanted[events])

    def each(self, work: Callable[[Query, np.ndarray, np.ndarray], T]) -> list[T]:
        """The results for this rank's share, from a request, its mask and its wanted items."""
        wanted = self.wanted[np.argsort(self.owners, kind="stable")]
        offsets, found = offsets_of(np.bincount(self.owners, minlength=len(self))), []
        blocks = np.array_split(np.arange(0, len(self), _AT_ONCE), distributed.world_size())
        for start in blocks[distributed.rank()].tolist():
            some = slice(start, start + _AT_ONCE)
            lengths, events = self.fitted.state.histories(
                self.users[some], self.cutoffs[some], FOR_EVER
            )
            dots = self.vectors[some] @ self.item_vectors.T if self.vectors.size else None
            for n, own in enumerate(np.split(events, lengths.cumsum()[:-1]), start):
                trained = None if dots is None else DenseScores(dots[n - start])
                query = Query(
                    own,
                    int(self.cutoffs[n]),
                    trained,
                    self.ids[n],
                    self.numbers[n],
                    int(self.users[n]),
                )
                offered = offered_to(self.fitted, query, self.past.items)
                found.append(work(query, offered, wanted[offsets[n] : offsets[n + 1]]))
        return found

    def lists(self, lister: Lister, k: int) -> dict[str, list[np.ndarray]]:
        """By stage, each request's."""
        mine = self.each(lambda query, offered, _: lister.lists(self.past, query, offered, k))
        found = [it for its in distributed.gather_objects(mine) for it in its]
        return {name: [it[name] for it in found] for name in (found[0] if found else [FINAL])}

    def places(self, lists: Sequence[np.ndarray]) -> np.ndarray:
        """Where each event's item stands in its request's list, from 0, or `MISS`."""
        lengths = np.array([*map(len, lists)], np.int64)
        keys = np.arange(len(lists)).repeat(lengths) << 32 | np.concatenate([*lists, lengths[:0]])
        order, asked = np.argsort(keys := np.append(keys, 2**62)), self.owners << 32 | self.wanted
        found = order[keys.searchsorted(asked, sorter=order)]
        is_listed = (keys[found] == asked) & (self.wanted >= 0)
        return np.where(is_listed, found - offsets_of(lengths)[self.owners], MISS)

    def metrics(self, places: np.ndarray, top_k: Sequence[int]) -> dict[str, np.ndarray]:
        """The recall and NDCG of each event in a replay, and otherwise of each request."""
        found = event_metrics(places, top_k)
        if self.fitted.schema.replays:
            return found
        counts = np.bincount(self.owners, minlength=len(self))
        ideal = (1 / np.log2(np.arange(counts.max(initial=0)) + 2)).cumsum()
        best = {f"ndcg@{k}": ideal[counts.clip(max=k) - 1] for k in top_k}
        return {it: np.bincount(self.owners, found[it]) / best.get(it, counts) for it in found}


def _in_steps(positions: np.ndarray) -> list[np.ndarray]:
    size = EVENTS_ON_A_RANK * distributed.world_size()
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def _described(
    module: nn.Module, encoder: Encoder, chunks: Iterable[Rows], items: Catalog
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The requests' context and vectors, and the items' vectors."""
    fitted, place = encoder.transforms, (distributed.rank(), distributed.world_size())

    def vectors(rows: Rows, device: torch.device) -> Iterator[np.ndarray]:
        for batch in rows.in_order(EVENTS_ON_A_RANK * place[1], *place):
            # While it trains, a model with growing tables looks its keys up itself.
            batch = (
                with_rows(batch, encoder.features, fitted.rows_of_keys) if fitted.grown else batch
            )
            yield user_vectors(module, batch, device).float().cpu().numpy()

    with evaluating(module) as device:
        catalog = item_vectors(module, items, device)
        found = [
            (*context_of(encoder, it), np.concatenate([*vectors(it, device)])) for it in chunks
        ]
    ids, numbers, users = map(np.concatenate, zip(*found or [(catalog[:0],) * 3], strict=True))
    return ids, numbers, users, catalog
