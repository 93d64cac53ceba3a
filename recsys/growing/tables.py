"""A sharded model's growing tables: from a batch's keys to rows, and a fresh start for new ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from recsys import distributed
from recsys.batch import Batch
from recsys.embedding.transfer import upload
from recsys.errors import UserError
from recsys.features import Features
from recsys.growing.growth import Growth
from recsys.growing.id_maps import IdMaps
from recsys.growing.starting import Starter
from recsys.sharding import ShardedTables
from recsys.sharding.declared import declared_tables
from recsys.uploading import largest_of, noting

RowsOfKeys = Callable[[np.ndarray, Sequence[str], Sequence[int]], np.ndarray]
"""As `IdMaps.find`."""


def maps_of(model: nn.Module, features: Features) -> dict[str, str]:
    """For each table of a model that is not yet sharded, the growing one whose rows it has.

    So `user_linear` has those of `user`.
    """
    growing = {table.name for table in features.tables if table.grows}
    table_of = {feature.name: feature.table for feature in features.ids}
    found = {}
    for name, table in declared_tables(model).items():
        read = {table_of[feature] for feature in table.features if feature in table_of}
        if read & growing and len(read) > 1:
            raise UserError(
                f"The model's table {name} serves features of {' and '.join(sorted(read))}, which "
                "grow apart. Give them one table with data.features.<name>.table."
            )
        if read & growing:
            found[name] = read.pop()
    return found


def with_rows(batch: Batch, features: Features, rows_of: RowsOfKeys) -> Batch:
    """`batch` with a row in place of each key."""
    if batch.keys is None:
        return batch
    ids, past = batch.ids, batch.past
    rows = rows_of(batch.keys, [feature.table for feature in features.ids], ids.length_per_key())
    found = KeyedJaggedTensor(
        ids.keys(),
        upload(torch.from_numpy(rows), ids.device()),
        ids.weights_or_none(),
        ids.lengths(),
        stride=ids.stride(),
        length_per_key=ids.length_per_key(),
    )
    if ids.values().is_cuda:  # The host has the rows, so the GPU needn't check them.
        noting(found, largest_of(rows.astype(np.int64, copy=False), np.array(ids.length_per_key())))
    if past is not None and past.items is not None:
        past = replace(past, items=with_rows(past.items, features, rows_of))
    return replace(batch, ids=found, keys=None, past=past)


class GrowingTables:
    """Only `admit` changes them. A model that is given keys looks them up. All ranks must call."""

    def __init__(
        self,
        model: nn.Module,
        features: Features,
        growths: Mapping[str, Growth],
        map_of: Mapping[str, str],
    ) -> None:
        self.maps, self.map_of = IdMaps(growths), dict(map_of)
        self._features, self._tables = features, ShardedTables(model)
        shards = [
            [it for it in self._tables.shards if map_of.get(it.table) == name] for name in growths
        ]
        # A policy that can't start a row must say so before the first step.
        distributed.together(
            lambda: [it.first_weights(np.ones(1, np.int64)) for it in chain(*shards)]
        )
        self._starter = Starter(shards)
        model.register_forward_pre_hook(self._look_up)

    def admit(self, batch: Batch) -> Batch:
        """The batch of the next training step, with rows."""
        return with_rows(batch, self._features, self._admit)

    def _admit(self, keys: np.ndarray, tables: Sequence[str], lengths: Sequence[int]) -> np.ndarray:
        rows, admitted = self.maps.admit(keys, tables, lengths, self._tables.step + 1)
        self._starter.start(admitted)
        return rows

    def _look_up(self, _: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return (with_rows(given[0], self._features, self.maps.find), *given[1:])
