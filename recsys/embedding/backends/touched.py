"""The rows that one call's ids touch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from recsys.embedding.shard import RowList, Shard
from recsys.embedding.transfer import Readback, upload
from recsys.errors import UserError


class Touched(ABC):
    """Shard `i`'s ids are `ids[bounds[i] : bounds[i + 1]]`."""

    def __init__(self, shards: Sequence[Shard], ids: Tensor, bounds: list[int]) -> None:
        self._shards, self._bounds = shards, bounds
        self.ids = ids
        """Safe to look up, once `to_read` has been called for each shard."""
        self._found: dict[int, tuple[RowList, Tensor]] = {}

    def start_search(self) -> None:  # noqa: B027
        """Say early that `distinct` will be called."""

    def check(self) -> None:
        """Raise if an id is out of range."""
        for index in range(len(self._shards)):
            self.distinct(index)

    def distinct(self, index: int) -> tuple[RowList, Tensor]:
        """Shard `index`'s distinct rows in order, and each id's position among them."""
        if index not in self._found:
            self._found[index] = self._distinct(index)
        return self._found[index]

    def counts(self) -> list[int]:
        """How many distinct rows each shard has."""
        return [len(self.distinct(index)[0]) for index in range(len(self._shards))]

    def positions(self, shards: range) -> tuple[int, Tensor]:
        """How many distinct rows these shards have, and each of their ids' position among them."""
        count, found = 0, []
        for rows, positions in map(self.distinct, shards):
            found.append(positions + count if count else positions)
            count += len(rows)
        return count, found[0] if len(found) == 1 else torch.cat(found)

    def rows(self) -> Tensor:
        """The distinct rows of all shards in turn."""
        return torch.cat([self.distinct(it)[0].on_device for it in range(len(self._shards))])

    def to_read(self, index: int) -> tuple[RowList, Tensor]:
        """`distinct`, but where that saves a wait the rows repeat, and `check` is still due."""
        return self.distinct(index)

    @abstractmethod
    def _distinct(self, index: int) -> tuple[RowList, Tensor]: ...

    def _span(self, index: int) -> slice:
        return slice(self._bounds[index], self._bounds[index + 1])


class TouchedOnHost(Touched):
    """For a device where asking for a size costs nothing, and for no ids at all."""

    def _distinct(self, index: int) -> tuple[RowList, Tensor]:
        shard, ids = self._shards[index], self.ids[self._span(index)]
        if not len(ids):
            return RowList(ids), ids.long()
        rows, positions = ids.unique(return_inverse=True)
        for row in rows[[0, -1]].tolist():
            if not 0 <= row < shard.rows:
                raise out_of_range(shard.table, row, shard.rows)
        return RowList(rows), positions


class TouchedOnGpu(Touched):
    """One sort serves all shards, and what the host must know is sent to it ahead of need.

    A training step waits for its loss between forward and backward. So what starts in forward has
    arrived by backward; for a caller that never waited, `check` and `distinct` wait once.
    """

    def __init__(
        self, shards: Sequence[Shard], ids: Tensor, bounds: list[int], checked: bool
    ) -> None:
        super().__init__(shards, ids, bounds)
        sizes = [shard.rows for shard in shards]
        counts = [stop - start for start, stop in pairwise(bounds)]
        facts = torch.tensor([counts, sizes, [0, *accumulate(sizes)][:-1], bounds[1:]])
        repeats, limits, self._bases, self._stops = upload(facts, ids.device)
        self._owners = torch.repeat_interleave(repeats, output_size=len(ids))
        self._search: tuple[Tensor, Tensor, Readback, Readback | None] | None = None
        self._suspect: Readback | None = None
        if checked:
            return
        bad = (ids < 0) | (ids >= limits[self._owners])
        # Until `check` refuses it, a bad id reads row 0.
        self.ids = ids.masked_fill(bad, 0)
        first = bad.byte().argmax(0, keepdim=True)
        self._suspect = Readback(torch.cat([self._owners[first], ids[first]]))
        if any(count and not size for count, size in zip(counts, sizes, strict=True)):
            self.check()  # An empty shard has no row 0.

    def check(self) -> None:
        if self._suspect is None:
            return
        index, row = self._suspect.result().tolist()
        shard = self._shards[index]
        if not 0 <= row < shard.rows:
            raise out_of_range(shard.table, row, shard.rows)

    def start_search(self) -> None:
        if self._search is not None:
            return
        keys, order = (self.ids + self._bases[self._owners]).sort()
        ranks = torch.nn.functional.pad((keys[1:] != keys[:-1]).cumsum(0), (1, 0))
        # Repeats write equal values. What lies past the last distinct row is never read.
        rows = torch.empty_like(keys).scatter_(0, ranks, self.ids[order])
        positions = torch.empty_like(keys).scatter_(0, order, ranks)
        stops = Readback(torch.nn.functional.pad(ranks + 1, (1, 0))[self._stops])
        on_host = Readback(rows) if any(shard.staged for shard in self._shards) else None
        self._search = rows, positions, stops, on_host

    def to_read(self, index: int) -> tuple[RowList, Tensor]:
        if self._shards[index].reads_from_host:
            return self.distinct(index)
        ids = self.ids[self._span(index)]
        return RowList(ids), torch.arange(len(ids), device=ids.device)

    def counts(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self._found_by_search()[2])]

    def positions(self, shards: range) -> tuple[int, Tensor]:
        _, positions, stops = self._found_by_search()
        own = positions[self._bounds[shards.start] : self._bounds[shards.stop]]
        before = stops[shards.start]
        return stops[shards.stop] - before, own - before if before else own

    def rows(self) -> Tensor:
        rows, _, stops = self._found_by_search()
        return rows.on_device[: stops[-1]]

    def _distinct(self, index: int) -> tuple[RowList, Tensor]:
        rows, positions, stops = self._found_by_search()
        its = slice(stops[index], stops[index + 1])
        mine = RowList(rows.on_device[its], None if rows.on_host is None else rows.on_host[its])
        return mine, positions[self._span(index)] - its.start

    def _found_by_search(self) -> tuple[RowList, Tensor, list[int]]:
        """All shards' distinct rows, the ids' positions among them, and each shard's bounds."""
        self.start_search()
        assert self._search is not None
        rows, positions, stops, on_host = self._search
        # The latest copy first: once it is here, so are the others.
        found = RowList(rows, on_host.result() if on_host else None)
        bounds = [0, *stops.result().tolist()]
        self.check()
        return found, positions, bounds


def find_touched(shards: Sequence[Shard], ids: Tensor, bounds: list[int], checked: bool) -> Touched:
    """The distinct rows of these ids, found on the device that holds them."""
    if ids.is_cuda and len(ids):
        return TouchedOnGpu(shards, ids, bounds, checked)
    return TouchedOnHost(shards, ids, bounds)


def out_of_range(table: str, row: int, rows: int) -> UserError:
    """The error for an id that its table has no row for."""
    return UserError(
        f"The id {row} is out of range for table {table}: it must be from 0 to {rows - 1}."
    )
