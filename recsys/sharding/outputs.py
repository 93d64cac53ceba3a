"""Puts the routes' vectors together into what the plain collection would return."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recsys.sharding.declared import DeclaredTable
from recsys.sharding.routes import Route


class PooledOutput:
    """A `KeyedTensor` with the keys in the tables' own order, whatever the plan."""

    def __init__(self, tables: Sequence[DeclaredTable], routes: Sequence[Route]) -> None:
        self._keys = [key for table in tables for key in table.outputs]
        self._widths = [table.shape[1] for table in tables for _ in table.outputs]
        averaged = {
            key: feature
            for t in tables
            if t.averages
            for key, feature in zip(t.outputs, t.features, strict=True)
        }
        index = {key: i for i, key in enumerate(self._keys)}
        # Columns that are in order already move as one block.
        self._splits: list[list[int]] = []
        blocks: list[tuple[int, str | None]] = []
        for route in routes:
            sizes: list[int] = []
            follows = None
            for key, _, width in route.outputs:
                if index[key] == follows and key not in averaged:
                    sizes[-1] += width
                else:
                    sizes.append(width)
                    blocks.append((index[key], averaged.get(key)))
                follows = None if key in averaged else index[key] + 1
            self._splits.append(sizes)
        self._order = [
            (b, blocks[b][1]) for b in sorted(range(len(blocks)), key=blocks.__getitem__)
        ]

    def __call__(self, vectors: list[Tensor], batch: KeyedJaggedTensor) -> KeyedTensor:
        blocks = [
            block
            for values, sizes in zip(vectors, self._splits, strict=True)
            for block in (values.split(sizes, dim=1) if len(sizes) > 1 else [values])
        ]
        lengths = _lengths(batch)
        parts = [
            blocks[b] if feature is None else blocks[b] / lengths[feature].clamp(min=1)[:, None]
            for b, feature in self._order
        ]
        return KeyedTensor(
            self._keys, self._widths, parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        )


class SequenceOutput:
    """Builds an `EmbeddingCollection`'s jagged tensors from the routes' vectors."""

    def __init__(
        self, tables: Sequence[DeclaredTable], routes: Sequence[Route], need_indices: bool
    ) -> None:
        self._feature_of = {
            key: f for t in tables for key, f in zip(t.outputs, t.features, strict=True)
        }
        self._parts = [part for route in routes for part in route.outputs]
        self._need_indices = need_indices

    def __call__(self, vectors: list[Tensor], batch: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        lengths, counts = (
            _lengths(batch),
            dict(zip(batch.keys(), batch.length_per_key(), strict=True)),
        )
        # One tensor for all routes, so that each steps even if the model leaves its keys unused.
        flat = (
            vectors[0].flatten() if len(vectors) == 1 else torch.cat([v.flatten() for v in vectors])
        )
        sizes = [counts[self._feature_of[key]] * width for key, _, width in self._parts]
        columns: dict[str, dict[int, Tensor]] = {key: {} for key in self._feature_of}
        for (key, column, width), values in zip(self._parts, flat.split(sizes), strict=True):
            columns[key][column] = values.view(-1, width)
        result = {}
        for key, feature in self._feature_of.items():
            parts = [values for _, values in sorted(columns[key].items())]
            result[key] = JaggedTensor(
                torch.cat(parts, dim=1),  # A copy even of one, which the model may change in place.
                weights=batch[feature].values() if self._need_indices else None,
                lengths=lengths[feature],
            )
        return result


def _lengths(batch: KeyedJaggedTensor) -> dict[str, Tensor]:
    return dict(zip(batch.keys(), batch.lengths().view(len(batch.keys()), -1), strict=True))
