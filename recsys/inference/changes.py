"""The rows of a training model that have changed since it was last published."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from recsys import distributed, seeding
from recsys.embedding.init.policy import blocks
from recsys.embedding.shard import RowList, Shard
from recsys.errors import UserError
from recsys.growing.id_maps import IdMaps
from recsys.inference.export import collect
from recsys.serving.deltas import Changed
from recsys.sharding import ShardedTables

_VALUES_AT_ONCE = 2**19


class Changes:
    """Compares checksums of the rows that were written, or of all where idle rows move too.

    All ranks must call. Rank 0 gets the results, and the others get them empty.
    """

    def __init__(self, tables: ShardedTables, maps: IdMaps) -> None:
        self._tables, self._maps = tables, maps
        self._sums: dict[int, Tensor] = {}
        self._keys: dict[tuple[str, int], np.ndarray] = {}

    def rows(self) -> dict[str, np.ndarray]:
        """By table, on all ranks. The first call finds none, and each later one those since."""
        found = defaultdict(list)
        for its in distributed.gather_objects(distributed.together(self._own_rows)):
            for table, rows in its:
                found[table].append(rows)
        return {table: np.unique(np.concatenate(rows)) for table, rows in found.items()}

    def weights(self, changed: dict[str, np.ndarray]) -> dict[str, Changed]:
        return {
            table: Changed(rows.astype(np.int32), collect(self._tables, table, rows, _read))
            for table, rows in changed.items()
        }

    def keys(self, of_all: bool) -> dict[str, Changed]:
        """Of the rows of growing tables that were given to other ids, or `of_all` after row 0."""
        mine = []
        for table, number, held in self._maps.held():
            keys, first = held.entries[:, 0].copy(), self._maps.growths[table].rows_of(number).start
            rows = (
                np.arange(len(keys))
                if of_all
                else np.flatnonzero(keys != self._keys[table, number])
            )
            self._keys[table, number] = keys
            mine.append((table, number, Changed((rows + first).astype(np.int32), keys[rows])))
        found = defaultdict(list)
        everyone = (it for its in distributed.gather_on_rank_zero(mine) for it in its)
        for table, _, changed in sorted(everyone, key=lambda it: it[1]):
            found[table].append(changed)
        return {
            t: Changed(*map(np.concatenate, zip(*its, strict=True))) for t, its in found.items()
        }

    def _own_rows(self) -> list[tuple[str, np.ndarray]]:
        found = []
        for place, shard in enumerate(self._tables.shards):
            written, before = shard.take_written(), self._sums.pop(place, None)
            if written is None or before is None:
                sums = _checksums(shard, None)
                rows = (sums != (sums if before is None else before)).nonzero()[:, 0]
            else:
                sums, now = before, _checksums(shard, written)
                rows = written[now != before[written]]
                sums[written] = now
            self._sums[place] = sums
            if len(rows):
                found.append((shard.table, rows.numpy() + shard.row_start))
        return found


def _checksums(shard: Shard, rows: Tensor | None) -> Tensor:
    """Of these local rows as evaluation sees them, or of all."""
    factors = seeding.random_bits(0, torch.arange(1, shard.cols + 1, device=shard.device)) | 1
    sums = torch.empty(shard.rows if rows is None else len(rows), dtype=torch.int64)
    if shard.cache is None:
        shard.flush()
    for start, stop in blocks(len(sums), shard.cols, _VALUES_AT_ONCE):
        values = shard.read(start, stop) if rows is None else _read(shard, rows[start:stop].numpy())
        if not values.sum().isfinite():
            raise UserError(f"Table {shard.table} has weights that are not finite.")
        sums[start:stop] = (values.view(torch.int32) * factors).sum(dim=1)
    return sums


def _read(shard: Shard, rows: np.ndarray) -> Tensor:
    """`_checksums` flushes what has to be."""
    listed = RowList((local := torch.from_numpy(rows)).to(shard.device), local)
    return shard.present(listed)
