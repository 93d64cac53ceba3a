"""`trainer.micro_batches`: a step's dense work in several passes, with the result of one.

Each collection is looked up once, for the whole batch, and each pass gets its rows of the vectors.
Their gradients are gathered, and go back to the tables in one backward pass.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recsys.batch import Batch
from recsys.errors import SettingError, require
from recsys.models import Model
from recsys.models.layers.norm import BatchNorm, Dice
from recsys.sharding.collection import ShardedCollection

_KEY = "trainer.micro_batches"
_BY_ROW = ("numbers", "labels", "weights", "mask", "groups", "users", "items")


def require_splittable(model: Model, count: int) -> None:
    """Refuse a model in which a row's loss depends on the batch's other rows."""
    if count == 1:
        return
    problem = (
        "this model's examples pick their item among those of the whole batch, so it can't be "
        "split. Set it to 1, and lower trainer.batch_size."
    )
    require(model.trained_on == "labels", _KEY, count, problem)
    ways = {
        Dice: "model.activation=relu",
        BatchNorm: "model.norm=none",
        nn.modules.batchnorm._BatchNorm: "a LayerNorm",
    }
    for kind, way in ways.items():
        problem = (
            f"the model has a batch norm, which needs all rows at once. Set it to 1, or use {way}."
        )
        require(not any(isinstance(it, kind) for it in model.modules()), _KEY, count, problem)


class MicroBatches:
    """Of one step. All ranks must go through them, and then call `update_tables`."""

    def __init__(self, model: nn.Module, batch: Batch, count: int) -> None:
        self._collections = [it for it in model.modules() if isinstance(it, ShardedCollection)]
        self._batch, self._count = batch, count
        self._found: dict[ShardedCollection, Any] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def __iter__(self) -> Iterator[Batch]:
        """While a part is out, the collections answer its ids from the whole batch's vectors."""
        batch, rows = self._batch, len(self._batch.mask)
        count = min(self._count, rows)
        cuts = [rows * index // count for index in range(count + 1)]
        lengths = batch.ids.lengths().view(-1, rows)
        starts = nn.functional.pad(lengths.cumsum(1), (1, 0))[:, cuts].tolist()
        for index, (first, stop) in enumerate(pairwise(cuts)):
            spans = [slice(*it[index : index + 2]) for it in starts]
            mine, ids = slice(first, stop), dict(zip(batch.ids.keys(), spans, strict=True))
            part = _rows_of(batch, mine, ids)
            for collection in self._collections:
                answer = partial(self._vectors, part.ids, mine, ids, collection)
                collection.forward = answer  # type: ignore[method-assign]
            try:
                yield part
            finally:
                for collection in self._collections:
                    del collection.forward

    def update_tables(self) -> None:
        torch.autograd.backward(list(self._gradients), list(self._gradients.values()))

    def _vectors(
        self,
        expected: KeyedJaggedTensor,
        rows: slice,
        ids: dict[str, slice],
        collection: ShardedCollection,
        features: KeyedJaggedTensor,
    ) -> KeyedTensor | dict[str, JaggedTensor]:
        if features is not expected:
            problem = "needs a model that gives its collections `batch.ids` itself. Set it to 1."
            raise SettingError(_KEY, self._count, problem)
        if collection not in self._found:
            self._found[collection] = ShardedCollection.forward(collection, self._batch.ids).wait()
        whole = self._found[collection]
        if isinstance(whole, KeyedTensor):
            return KeyedTensor(
                whole.keys(), whole.length_per_key(), self._cut(whole.values(), rows)
            )
        parts = {}
        for key, jagged in whole.items():
            span = ids[key.partition("@")[0]]  # A feature of two tables is `feature@table`.
            weights = jagged.weights_or_none()
            parts[key] = JaggedTensor(
                self._cut(jagged.values(), span),
                weights=None if weights is None else weights[span],
                lengths=jagged.lengths()[rows],
            )
        return parts

    def _cut(self, vectors: Tensor, span: slice) -> Tensor:
        """A part of `vectors`, at which backward stops."""
        if not vectors.requires_grad:
            return vectors[span]

        def gather(leaf: Any) -> None:
            if vectors not in self._gradients:
                self._gradients[vectors] = torch.zeros_like(vectors)
            self._gradients[vectors][span] += leaf.grad
            leaf.grad = None

        leaf = vectors.detach()[span].requires_grad_()
        leaf.register_post_accumulate_grad_hook(gather)
        return leaf.clone()  # The model may change it in place.


def _rows_of(batch: Batch, rows: slice, spans: dict[str, slice]) -> Batch:
    """The totals stay those of the global batch, so the parts' losses add up to its loss."""
    ids = batch.ids

    def within(values: Tensor | None) -> Tensor | None:
        if values is None or not spans:
            return values
        features = zip(values.split(ids.length_per_key()), spans.values(), strict=True)
        return torch.cat([its[span] for its, span in features])

    part = KeyedJaggedTensor(
        ids.keys(),
        within(ids.values()),
        within(ids.weights_or_none()),
        ids.lengths().view(len(spans), len(batch.mask))[:, rows].flatten(),
        stride=rows.stop - rows.start,
        length_per_key=[span.stop - span.start for span in spans.values()],
    )
    cut: Any = {name: it[rows] for name in _BY_ROW if (it := getattr(batch, name)) is not None}
    return replace(batch, ids=part, offset=batch.offset + rows.start, keys=None, **cut)
