"""Checks a collection's input, and deals its features out to the routes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recsys.embedding.backends.backend import out_of_range
from recsys.embedding.bags import bad_lengths
from recsys.embedding.transfer import Readback, upload
from recsys.errors import UserError, suggest
from recsys.sharding.declared import DeclaredTable
from recsys.uploading import largest_ids


class FeatureSelector:
    """Goes by each batch's own keys, so their order may change from one batch to the next."""

    def __init__(self, tables: Sequence[DeclaredTable], features_by_route: list[list[str]]) -> None:
        self._weighted = tables[0].weighted
        self._wanted = features_by_route
        self._smallest: dict[str, DeclaredTable] = {}
        for table in sorted(tables, key=lambda table: table.shape[0]):
            for feature in table.features:
                self._smallest.setdefault(feature, table)

    def __call__(self, batch: KeyedJaggedTensor) -> list[KeyedJaggedTensor]:
        self._check_form(batch)
        position = {key: i for i, key in enumerate(batch.keys())}
        for feature in self._smallest.keys() - position.keys():
            raise UserError(f"The batch has no feature {feature!r}. {suggest(feature, position)}")
        if batch.offset_per_key()[-1] != len(batch.values()):
            raise UserError(
                f"The batch has {len(batch.values())} ids, "
                f"but its lengths add up to {batch.offset_per_key()[-1]}."
            )
        return [self._select(batch, keys, [position[key] for key in keys]) for keys in self._wanted]

    def start_check(self, batch: KeyedJaggedTensor) -> Callable[[], None]:
        """Raises for an id out of range: at once on a CPU, and on a GPU when the result is called.

        That must be before the exchange, since row-wise sharding folds a bad id onto a valid row.
        Ids that the host saw before their upload cost the GPU nothing.
        """
        ids, keys = batch.values(), batch.keys()
        rows = [self._smallest[key].shape[0] if key in self._smallest else -1 for key in keys]
        if (largest := largest_ids(batch)) and all(
            limit < 0 or most < limit for most, limit in zip(largest, rows, strict=True)
        ):
            return lambda: None
        if not ids.is_cuda:
            self._check_ids(batch)
            return lambda: None
        limits, counts = upload(torch.tensor([rows, batch.length_per_key()]), ids.device)
        limits = limits.repeat_interleave(counts, output_size=len(ids))
        lengths = batch.lengths().view(len(keys), -1)
        bad = ((ids < 0) | (ids >= limits)) & (limits >= 0)
        any_bad = Readback(torch.cat([bad, lengths.flatten() < 0, lengths.sum(1) != counts]).any())

        def check() -> None:
            if any_bad.result():
                self._check_ids(batch)
                raise bad_lengths()

        return check

    def _check_form(self, batch: KeyedJaggedTensor) -> None:
        if batch.variable_stride_per_key():
            raise UserError(
                "All features must have the same batch size, with no stride_per_key_per_rank."
            )
        weights = batch.weights_or_none()
        if self._weighted and weights is None:
            raise UserError("The collection is weighted, but the batch has no weights.")
        if self._weighted and weights.requires_grad:
            raise UserError(
                "The ids' weights can't be trained through a sharded collection. Detach them."
            )

    def _check_ids(self, batch: KeyedJaggedTensor) -> None:
        ids = batch.values()
        checked = [
            (self._smallest[key], part)
            for key, part in zip(batch.keys(), ids.split(batch.length_per_key()), strict=True)
            if key in self._smallest and len(part)
        ]
        if not checked:
            return
        extremes = torch.stack([x for _, part in checked for x in part.aminmax()]).view(-1, 2)
        for (table, _), (low, high) in zip(checked, extremes.tolist(), strict=True):
            if low < 0 or high >= table.shape[0]:
                raise out_of_range(table.name, low if low < 0 else high, table.shape[0])

    def _select(
        self, batch: KeyedJaggedTensor, keys: list[str], order: list[int]
    ) -> KeyedJaggedTensor:
        has_weights = batch.weights_or_none() is not None
        if order == list(range(len(batch.keys()))) and has_weights == self._weighted:
            return batch
        sizes = batch.length_per_key()

        def take(values: Tensor, sizes: list[int]) -> Tensor:
            parts = values.split(sizes)
            return torch.cat([parts[i] for i in order])

        return KeyedJaggedTensor(
            keys,
            take(batch.values(), sizes),
            take(batch.weights(), sizes) if self._weighted else None,
            take(batch.lengths(), [batch.stride()] * len(sizes)),
            stride=batch.stride(),
            length_per_key=[sizes[i] for i in order],
        )
