"""`trainer.compile`: the dense part of a step as one graph of `torch.compile`.

The collections are looked up first, as always, and the graph is given their vectors.

The compiler tunes its code, and so its rounding, to the sizes that it sees first. A run would then
not continue exactly. So sizes that vary fall into buckets, and a graph is compiled for a bucket's
own sizes. A batch that the graph doesn't fit is taken without it.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedTensor

from recsys.batch import Batch
from recsys.distributed import warn
from recsys.errors import SettingError
from recsys.features import BLOCK
from recsys.models.layers.attention import blocks_behind
from recsys.sharding.collection import ShardedCollection

_KEY = "trainer.compile"
_MOST_GRAPHS, _MISSES_TO_TELL = 4096, 100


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
        self._plain, self._compiler = model.forward, _Compiler()
        self._graph = torch.compile(_dense, fullgraph=True, dynamic=False, backend=self._compiler)
        self._forms: set[tuple[int, ...]] = set()
        self.missed = 0
        """The latest steps in a row that no graph fitted."""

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
        found = [it.wait() if hasattr(it, "wait") else it for it in pending]
        buckets: dict[str, int] = {}

        def noted(size: str, tensor: Tensor) -> Tensor:
            buckets[size] = _bucket(len(tensor), BLOCK if size == "blocks" else 1)
            return _standard(tensor)

        def stand_in(size: str, tensor: Tensor) -> Tensor:
            if buckets[size] < 2:
                return _standard(tensor)
            # Sizes that are equal by chance must not look tied.
            new = tensor.new_empty(
                buckets[size] - list(buckets).index(size) % 16, *tensor.shape[1:]
            )
            torch._dynamo.mark_dynamic(new.requires_grad_(tensor.requires_grad), 0)
            return new

        given = _as_given(batch, found, noted)
        rows = len(batch.mask) if batch.choices is None else 0
        form = rows, given.past.longest if given.past else 0, *buckets.values()
        with self._answering():
            if form not in self._forms:
                self._compile(_as_given(batch, found, stand_in), form)
            with torch.compiler.set_stance("eager_on_recompile"):
                outputs = self._graph(self._plain, given, form)
            self.missed = self.missed + 1 if outputs is None else 0
            if self.missed == _MISSES_TO_TELL:
                warn(f"{_KEY}: the last {self.missed} steps fitted no graph, and ran without one.")
            return self._plain(replace(batch, ids=given.ids)) if outputs is None else outputs

    def _compile(self, like: Batch, form: tuple[int, ...], tries: int = 2) -> None:
        tracing: Any = dict.fromkeys(
            ("recompile_limit", "accumulated_recompile_limit"), _MOST_GRAPHS
        )
        self._compiler.runs = False
        try:
            with (
                # DDP would cut the graph at each of its buckets.
                torch._dynamo.config.patch(optimize_ddp=False, **tracing),
                # The cache on disk would give one bucket the code of another.
                torch.compiler.config.patch(cache_key_tag=str(form)),  # type: ignore[attr-defined]
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                suppress(_Compiled),
            ):
                self._graph(self._plain, like, form)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            # A signal to stop ends the compiler too, and the run must reach its save.
            if tries > 1:
                return self._compile(like, form, tries - 1)
            problem = f"the compiler failed. Set it to false. {_first_line(error)}"
            raise SettingError(_KEY, True, problem) from error
        except torch._dynamo.exc.TorchDynamoException as error:
            where = "".join(traceback.format_list((getattr(error, "real_stack", None) or [])[-2:]))
            problem = (
                f"the model can't be one graph. Set it to false. {_first_line(error)}\n{where}"
            )
            raise SettingError(_KEY, True, problem.rstrip()) from error
        self._compiler.runs = True
        self._forms.add(form)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        for parent, name, _, answer in self._places:
            parent._modules[name] = answer
        try:
            yield
        finally:
            for parent, name, collection, _ in self._places:
                parent._modules[name] = collection


def _dense(forward: Callable[[Batch], Any], batch: Batch, form: tuple[int, ...]) -> Any:
    """None outside a graph. Reading `form` ties the graph to it."""
    return forward(batch) if torch.compiler.is_compiling() and sum(form) >= 0 else None


class _Compiled(Exception):
    """The graph is ready, and its inputs were only stand-ins."""


class _Compiler:
    runs = True

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled = compile_graph(graph, inputs)

        def run(*arguments: Any) -> Any:
            if not self.runs:
                raise _Compiled
            return compiled(*arguments)

        return run


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """By Inductor, which must not choose between ways of summing by timing them."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches={"deterministic": True})


def _first_line(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]


def _standard(tensor: Tensor) -> Tensor:
    """With the strides of a new tensor, which a graph asks for even where they don't matter."""
    return tensor.contiguous().flatten().view(tensor.shape)


def _bucket(size: int, events: int) -> int:
    """The largest size within the next power of 4 of events, where Inductor changes its ways too.

    torch treats 0 and 1 apart.
    """
    power = 4 ** -(-(size * events - 1).bit_length() // 2)
    return size if size < 2 else max(1024, power) // events


def _as_given(batch: Batch, found: list[Any], varying: Callable[[str, Tensor], Tensor]) -> Batch:
    """Numbers that change with the step become tensors. `varying` gets those whose length does."""

    def rows(tensor: Tensor) -> Tensor:
        return _standard(tensor) if batch.choices is None else varying("rows", tensor)

    def jagged(key: str, its: JaggedTensor) -> JaggedTensor:
        size = f"ids of {key.partition('@')[0]}"  # A feature of two tables is `feature@table`.
        weights = None if (it := its.weights_or_none()) is None else varying(size, it)
        return JaggedTensor(varying(size, its.values()), weights, rows(its.lengths()))

    vectors: list[Any] = [
        KeyedTensor(it.keys(), it.length_per_key(), rows(it.values()))
        if isinstance(it, KeyedTensor)
        else {key: jagged(key, its) for key, its in it.items()}
        for it in found
    ]
    unpooled = sorted(
        {key.partition("@")[0] for it in vectors if isinstance(it, dict) for key in it}
    )
    new: dict[str, Any] = {k: rows(it) for k, it in vars(batch).items() if isinstance(it, Tensor)}
    new["ids"] = _LookedUp(vectors, {key: jagged(key, batch.ids[key]) for key in unpooled})
    new |= _as_tensors(batch, "key", "offset", "total_weight")
    new["labelled"] = tuple(tuple(map(torch.tensor, its)) for its in batch.labelled)
    if (choices := batch.choices) is not None:
        new |= _as_tensors(batch, "total_rows")
        own: Any = {it: varying("examples", getattr(choices, it)) for it in ("targets", "weights")}
        own |= {"log_q": varying("candidates", choices.log_q)}
        new["choices"] = replace(choices, **own, **_as_tensors(choices, "first_row", "total"))
    if (past := batch.past) is not None:
        blocks = "places", "positions", "times", "waits"
        own = {it: varying("blocks", getattr(past, it)) for it in blocks}
        own |= {"last": varying("examples", past.last)} | _as_tensors(past, "offset")
        new["past"] = replace(past, longest=blocks_behind(past.longest) * BLOCK + 1, **own)
    return replace(batch, **new)


def _as_tensors(holder: object, *names: str) -> dict[str, Any]:
    return {name: torch.tensor(getattr(holder, name)) for name in names}
