"""A model on the `meta` device, which has shapes and no values, and the bytes of its step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recsys.batch import Batch, SequenceBatch
from recsys.features import BLOCK, Features
from recsys.models.base import Inputs, Model, build_model
from recsys.models.dlrm import DotInteraction
from recsys.models.final_net import ProductLayer
from recsys.models.layers.tables import META


class TooManyWeights(Exception):
    """Even on `meta`, each weight costs time and a Python object."""


class TooLarge(Exception):
    """A tensor has more bytes than torch can count."""


def sketch_model(
    factory: Callable[[Inputs], Model], inputs: Inputs, most_weights: int | None
) -> Model | None:
    """None if the constructor fails, by a mistake in its settings or for want of real values."""
    made = count(1)

    def note(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if most_weights and not is_table and next(made) > most_weights:
            raise TooManyWeights

    with _attempt(), register_module_parameter_registration_hook(note), META, _WithoutValues():
        return build_model(factory, inputs, seed=0)
    return None


def trace_step(model: Model, rows: int, real_rows: float) -> tuple[int, int, torch.Size | None]:
    """The bytes of a batch, those that a sketch keeps for backward, and its output's shape.

    Of `rows`, all but `real_rows` are padding. A `forward` that needs real values has no shape, and
    counts as far as it gets.
    """
    given: list[Tensor] = []
    kept: list[Tensor] = []
    passed: list[Tensor] = []
    shape = None

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor)
        return tensor

    def note(tensor: Tensor) -> Tensor:
        passed.append(tensor)
        return tensor

    for module in model.modules():
        stand_in: Any = module
        if isinstance(module, EmbeddingBagCollection):
            stand_in.forward = partial(_pooled, module, note)
        elif isinstance(module, EmbeddingCollection):
            stand_in.forward = partial(_unpooled, module, note)
        elif isinstance(module, DotInteraction):
            # Its fused kernel keeps none of what the plain form would.
            stand_in.forward = partial(_without_keeping, module.forward)
        elif isinstance(module, ProductLayer):
            stand_in.forward = partial(_keeping_its_ends, module.forward, keep)
    with _attempt(), torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
        batch = _batch(model.inputs.features, rows, real_rows)
        given += [batch.ids.values(), batch.ids.lengths(), batch.numbers, batch.labels]
        given += [batch.weights, batch.mask]
        shape = note(model.eval()(batch)).shape  # In training, batch norm would communicate.
    for module in model.modules():
        vars(module).pop("forward", None)  # A plan refuses a collection that has its own.
    others = {
        tensor.untyped_storage() for tensor in chain(model.parameters(), model.buffers(), given)
    }
    sizes = [each.nbytes() for each in {tensor.untyped_storage() for tensor in kept} - others]
    # The largest is alive together with its gradient, or with the copy that is made of it.
    largest = max([*sizes, *(tensor.nbytes for tensor in passed)], default=0)
    return sum(tensor.nbytes for tensor in given), max(sum(sizes), 2 * largest), shape


@contextmanager
def _attempt() -> Iterator[None]:
    """Any other failure either comes of `meta`, or will meet the user again in the real model."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except TooManyWeights:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "overflow" in repr(error).lower():
            raise TooLarge from None


class _WithoutValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.normal_, nn.init.kaiming_uniform_, nn.init.uniform_):
            return kwargs["tensor"]  # They are slow on `meta`.
        if func is torch.randint and args and args[-1] == ():
            kwargs = {**kwargs, "device": "cpu"}  # A single draw is there to be read.
        return func(*args, **kwargs)


def _batch(features: Features, rows: int, real_rows: float) -> Batch:
    empty = partial(torch.empty, device=META)
    counts = [int(feature.mean_length * real_rows) for feature in features.ids]
    ids = KeyedJaggedTensor(
        [feature.name for feature in features.ids],
        empty(sum(counts), dtype=torch.int64),
        empty(sum(counts)) if features.weighted else None,
        empty(len(counts) * rows, dtype=torch.int32),
        stride=rows,
        length_per_key=counts,
    )
    numbers, labels = empty(rows, len(features.numbers)), empty(rows, len(features.tasks))
    batch = Batch(ids, numbers, labels, empty(rows), empty(rows, dtype=torch.bool), rows, rows)
    if features.sequence:
        # A step has about an event for each of its rows.
        events = empty(max(1, int(real_rows) // BLOCK), BLOCK, dtype=torch.int64)
        items = _batch(replace(features, sequence=None), 1, 1)
        times, last = events.double(), empty(rows, dtype=torch.int64)
        batch.past = SequenceBatch(events, events, times, last, times, 1, items)
    return batch


def _vectors(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width, device=META, requires_grad=True).clone()


def _pooled(bags: Any, note: Callable[[Tensor], Tensor], features: Any) -> KeyedTensor:
    configs = bags.embedding_bag_configs()
    keys = list(chain(*get_embedding_names_by_table(configs)))
    widths = [config.embedding_dim for config in configs for _ in config.feature_names]
    return KeyedTensor(keys, widths, note(_vectors(features.stride(), sum(widths))))


def _unpooled(tables: Any, note: Callable[[Tensor], Tensor], features: Any) -> dict[str, Any]:
    found = {}
    named = zip(tables.embedding_configs(), tables.embedding_names_by_table(), strict=True)
    for config, keys in named:
        for feature, key in zip(config.feature_names, keys, strict=True):
            ids = features[feature]
            vectors = note(_vectors(len(ids.values()), config.embedding_dim))
            found[key] = JaggedTensor(vectors, lengths=ids.lengths())
    return found


def _without_keeping(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        return forward(*args, **kwargs)


def _keeping_its_ends(
    forward: Callable[..., Tensor], keep: Callable[[Tensor], Tensor], x: Tensor, batch: Batch
) -> Tensor:
    return keep(_without_keeping(forward, keep(x), batch))
