"""Encoded rows, in memory or in files, and the batches made of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from recsys.data.arrays import offsets_of, ranges
from recsys.data.encoder.blocks import InBlocks
from recsys.errors import require

if TYPE_CHECKING:
    from recsys.batch import Batch, SequenceBatch

_EVENTS_AT_ONCE = 2**14


@dataclass(frozen=True)
class RowFormat:
    """A row is one fixed-size record, so that a shuffled row costs one read. Bags lie apart."""

    keys: list[str]
    is_bag: list[bool]
    numbers: int
    tasks: int
    weighted: bool
    """Whether ids have weights."""
    sample_weighted: bool
    grouped: bool
    cataloged: bool
    keyed: bool = False
    """Whether the ids of growing tables are keys, which take 64 bits."""
    timed: bool = False

    @property
    def id_type(self) -> np.dtype:
        return np.dtype("<i8" if self.keyed else "<i4")

    @property
    def dtype(self) -> np.dtype:
        bags = sum(self.is_bag)
        return np.dtype(
            [
                ("starts", "<i8", (bags,)),
                ("group", "<i8", (int(self.grouped),)),
                ("time", "<i8", (int(self.timed),)),
                ("lengths", "<i4", (bags,)),
                ("ids", self.id_type, (len(self.keys) - bags,)),
                ("user_item", "<i4", (2 * self.cataloged,)),
                ("numbers", "<f4", (self.numbers,)),
                ("labels", "<f4", (self.tasks,)),
                ("weight", "<f4"),
            ],
            align=True,
        )


@dataclass(frozen=True)
class PastEvents:
    """What a sequence model reads of the events of one key, beside `Rows.values[first:]`."""

    key: str
    first: int
    items: Rows
    places: np.ndarray
    """Each event's row in `items`, whose row 0 stands for none."""
    times: np.ndarray
    """In seconds; NaN where a request gave the history without them."""
    now: np.ndarray
    """Beside each event, the time of its row, or NaN."""


@dataclass(frozen=True)
class Rows:
    """Encoded examples: a record for each, and the ids of their bags."""

    format: RowFormat
    records: np.ndarray
    values: np.ndarray
    """The ids of all bags; a record holds where its own start."""
    weights: np.ndarray
    """float32 beside `values`, where the format is weighted."""
    absent: tuple[int, ...] = ()
    """The keys, by position, that have no value at all."""
    past: PastEvents | None = None

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """A copy of the parts' rows, one after another, with no `past`."""
        form = parts[0].format
        records = np.concatenate([part.records.view(np.uint8) for part in parts]).view(form.dtype)
        records["starts"] = offsets_of(records["lengths"].ravel())[:-1].reshape(
            records["starts"].shape
        )
        ids, found = [], [np.zeros(0, np.float32)]
        for part in parts:
            entries = ranges(part.records["starts"].ravel(), part.records["lengths"].ravel())
            ids.append(part.values[entries])
            found += [part.weights[entries]] if form.weighted else []
        values, weights = np.concatenate(ids), np.concatenate(found)
        absent = set.intersection(*(set(part.absent) for part in parts))
        return cls(form, records, values, weights, tuple(sorted(absent)))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def needs_global_batch(self) -> bool:
        """Whether a rank's batch depends on other ranks' rows: on their weights, labels or past."""
        return self.format.sample_weighted or self.format.tasks > 1 or self.past is not None

    def take(self, rows: np.ndarray) -> np.ndarray:
        # NumPy copies records field by field, and plain bytes at once.
        raw = self.records.view(np.uint8).reshape(len(self), self.records.itemsize)
        return raw.take(rows, axis=0).view(self.records.dtype).reshape(-1)

    def only(self, rows: np.ndarray) -> Rows:
        return replace(self, records=self.take(rows))

    def copy_of(self, rows: np.ndarray) -> Rows:
        """`only` these, holding on to nothing else."""
        return Rows.joined([self.only(rows)])

    def bag(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Where each row's ids start in `values`, and how many they are."""
        place = sum(self.format.is_bag[: self.format.keys.index(key)])
        return self.records["starts"][:, place], self.records["lengths"][:, place]

    def sequences(self) -> tuple[Rows, InBlocks]:
        """The distinct items of these rows' `past`, and its sequences. Rows may share one."""
        assert self.past is not None
        starts, lengths = self.bag(self.past.key)
        # An empty bag starts where the next one does.
        _, firsts, shared = np.unique(
            np.where(lengths > 0, starts, -1), return_index=True, return_inverse=True
        )
        entries = ranges(starts[firsts] - self.past.first, lengths[firsts])
        last = np.where(lengths > 0, offsets_of(lengths[firsts])[shared + 1] - 1, -1)
        items, places = np.unique(np.append(0, self.past.places[entries]), return_inverse=True)
        times, now = self.past.times[entries], self.past.now[entries]
        blocks = InBlocks.of(lengths[firsts], places[1:], times, last, now)
        return self.past.items.only(items), blocks

    def pieces(self, size: int) -> Iterator[Rows]:
        if self.past is not None and len(self.past.places) > _EVENTS_AT_ONCE:
            longest = int(self.bag(self.past.key)[1].max(initial=1))
            size = min(size, max(1, _EVENTS_AT_ONCE // longest))
        for start in range(0, len(self), size):
            yield self if len(self) <= size else replace(self, records=self.records[start:][:size])

    def in_order(self, batch_size: int, rank: int, world_size: int) -> Iterator[Batch]:
        check_slice(batch_size, rank, world_size)
        for start in range(0, len(self), batch_size):
            rows = np.arange(start, min(start + batch_size, len(self)))
            yield self.batch(rows, batch_size, rank, world_size)

    def batch(
        self,
        rows: np.ndarray,
        batch_size: int,
        rank: int,
        world_size: int,
        key: int = 0,
        forget: np.ndarray | None = None,
    ) -> Batch:
        """A rank's slice of the global batch of `rows`.

        `forget` gives, for each row, the position of a key whose first id becomes row 0, or -1.
        """
        # Preparing data needs no torch, which is slow to import.
        import torch
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

        from recsys.batch import Batch
        from recsys.kernels import gather

        if not all(isinstance(it, np.ndarray) for it in (self.records, self.values, self.weights)):
            fetched = self.copy_of(rows)  # From the pages of a store.
            return fetched.batch(np.arange(len(rows)), batch_size, rank, world_size, key, forget)
        size, form = -(-batch_size // world_size), self.format
        mine = slice(rank * size, (rank + 1) * size)
        count, is_bag = len(rows[mine]), np.array(form.is_bag, bool)
        kinds = np.where(is_bag, gather.BAG, gather.SINGLE)
        kinds[list(self.absent)] = gather.ABSENT
        places = np.where(is_bag, is_bag.cumsum(), (~is_bag).cumsum()) - 1
        weights = self.weights if form.weighted and (is_bag.any() or self.absent) else None
        fields = ["numbers", "labels", "weight"]
        fields += ["group"] * form.grouped + ["user_item"] * form.cataloged
        found, totals = gather.gather(
            self.records, rows[mine], size, kinds, places, self.values, weights, fields
        )
        values, lengths = found["ids"].numpy(), found["lengths"].numpy()
        if forget is not None and len(chosen := np.flatnonzero(forget[mine] >= 0)):
            keys = forget[mine][chosen]
            within = chosen.copy()
            for place in {place for place in keys.tolist() if form.is_bag[place]}:
                within[keys == place] = offsets_of(lengths[place])[chosen[keys == place]]
            values[(offsets_of(np.array(totals))[keys] + within)[lengths[keys, chosen] > 0]] = 0
        ids = KeyedJaggedTensor(
            keys=form.keys,
            values=found["ids"],
            weights=found.get("id_weights"),
            lengths=found["lengths"].view(-1),
            stride=size,
            length_per_key=totals,
        )
        users = items = None
        if form.cataloged:
            both = found["user_item"].numpy().T.astype(np.int64, order="C")
            both[:, count:] = -1
            users, items = map(torch.from_numpy, both)
        total_weight = float(len(rows))
        if self.format.sample_weighted:
            total_weight = float(self.records["weight"][rows].sum(dtype=np.float64))
        return Batch(
            ids=ids,
            numbers=found["numbers"],
            labels=found["labels"],
            weights=found["weight"],
            mask=torch.from_numpy(np.arange(size) < count),
            total_rows=len(rows),
            total_weight=total_weight,
            labelled=self._labelled(rows),
            offset=rank * size,
            key=key,
            groups=found["group"][:, 0] if form.grouped else None,
            users=users,
            items=items,
            past=None if self.past is None else self._past(rows, size, rank),
            keys=values if self.format.keyed else None,
        )

    def _past(self, rows: np.ndarray, size: int, rank: int) -> SequenceBatch:
        """Every rank looks up as many items as the one that has the most."""
        ranks = range(max(rank + 1, -(-len(rows) // size)))
        everyone = [self.only(rows[it * size :][:size]).sequences() for it in ranks]
        (items, blocks), most = everyone[rank], max(len(its) for its, _ in everyone)
        last = np.pad(blocks.last, (0, size - len(blocks.last)), constant_values=-1)
        return blocks._replace(last=last).as_tensors(items.batch(np.arange(len(items)), most, 0, 1))

    def _labelled(self, rows: np.ndarray) -> tuple[tuple[int, float], ...]:
        if self.format.tasks < 2 or (known := ~np.isnan(self.records["labels"][rows])).all():
            return ()
        weights = self.records["weight"][rows].astype(np.float64) @ known
        return tuple(zip(known.sum(axis=0).tolist(), weights.tolist(), strict=True))


def check_slice(batch_size: int, rank: int, world_size: int) -> None:
    """Refuse a batch size or a rank that is out of range."""
    require(batch_size >= 1, "batch_size", batch_size, "must be at least 1")
    require(0 <= rank < world_size, "rank", rank, f"must be from 0 to {world_size - 1}")
