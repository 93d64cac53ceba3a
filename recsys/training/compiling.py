"""`trainer.compile`: the dense part of a step as one graph of `torch.compile`.

The collections are looked up first, as always, and the graph is given their vectors. Which graph a
step takes follows from its batch alone, never from the steps before, so a run continues exactly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedTensor

from recsys.batch import Batch
from recsys.errors import SettingError
from recsys.features import BLOCK
from recsys.models.layers.attention import blocks_behind
from recsys.sharding.collection import ShardedCollection

_KEY = "trainer.compile"
_MOST_GRAPHS = 256


@dataclass
class _LookedUp:
    """What the graph gets in the place of `batch.ids`."""

    vectors: list[Any]
    """Each collection's."""
    unpooled: dict[str, JaggedTensor]

    def __getitem__(self, feature: str) -> JaggedTensor:
        return self.unpooled[feature]


class _Answer(nn.Module):
    """Stands in a collection's place while the graph runs."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    def forward(self, ids: _LookedUp) -> Any:
        return ids.vectors[self.number]


class CompiledForward:
    """Of a sharded model. All ranks must call."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._collections = [it for it in model.modules() if isinstance(it, ShardedCollection)]
        answers = {it: _Answer(number) for number, it in enumerate(self._collections)}
        self._places = [
            (parent, name, child, answers[child])
            for parent in model.modules()
            for name, child in parent.named_children()
            if isinstance(child, ShardedCollection)
        ]
        self._graph: Callable[[Batch], Any] = torch.compile(
            model.forward, fullgraph=True, dynamic=False, options={"deterministic": True}
        )

    @contextmanager
    def in_place(self, batch: Batch) -> Iterator[None]:
        """Let the model call the graph. A short batch isn't worth a graph of its own."""
        if batch.choices is None and batch.total_rows != self._batch_size:
            yield
            return
        self._model.forward = self._forward
        try:
            yield
        finally:
            del self._model.forward

    def _forward(self, batch: Batch) -> Any:
        pending = [collection(batch.ids) for collection in self._collections]
        given = self._as_given(batch, [it.wait() if hasattr(it, "wait") else it for it in pending])
        for parent, name, _, answer in self._places:
            parent._modules[name] = answer
        try:
            # DDP would cut the graph at each of its buckets.
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, optimize_ddp=False):
                return self._graph(given)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            problem = f"the model can't be compiled as one graph. Set it to false. {cause}"
            raise SettingError(_KEY, True, problem) from error
        finally:
            for parent, name, collection, _ in self._places:
                parent._modules[name] = collection

    def _as_given(self, batch: Batch, found: list[Any]) -> Batch:
        """What changes with the step is a tensor, or a size that is marked as changing."""
        usual, varies = self._batch_size, batch.choices is not None

        def rows(tensor: Tensor) -> Tensor:
            return _varying(tensor, usual) if varies else tensor

        def jagged(its: JaggedTensor) -> JaggedTensor:
            weights = None if (it := its.weights_or_none()) is None else _varying(it, 8 * usual)
            return JaggedTensor(_varying(its.values(), 8 * usual), weights, rows(its.lengths()))

        vectors: list[Any] = [
            KeyedTensor(it.keys(), it.length_per_key(), rows(it.values()))
            if isinstance(it, KeyedTensor)
            else {key: jagged(its) for key, its in it.items()}
            for it in found
        ]
        unpooled = {key.partition("@")[0] for it in vectors if isinstance(it, dict) for key in it}
        new: dict[str, Any] = {
            k: rows(it) for k, it in vars(batch).items() if isinstance(it, Tensor)
        }
        new["ids"] = _LookedUp(vectors, {key: jagged(batch.ids[key]) for key in sorted(unpooled)})
        new |= {"key": torch.tensor(batch.key), "offset": torch.tensor(batch.offset)}
        if (choices := batch.choices) is not None:
            first_row: Any = torch.tensor(choices.first_row)
            new["choices"] = replace(choices, first_row=first_row)
        if (past := batch.past) is not None:
            blocks = "places", "positions", "times", "waits"
            own: Any = {it: _varying(getattr(past, it), max(2, usual // BLOCK)) for it in blocks}
            own |= {"last": _varying(past.last, usual), "offset": torch.tensor(past.offset)}
            new["past"] = replace(past, longest=blocks_behind(past.longest) * BLOCK + 1, **own)
        return replace(batch, **new)


def _varying(tensor: Tensor, usual: int) -> Tensor:
    """The code is tuned to the `usual` length, and not to the first that a process happens on."""
    if len(tensor) > 1:
        torch._dynamo.mark_dynamic(tensor, 0, hint_override=max(usual, 2))
    return tensor
