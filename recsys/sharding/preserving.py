"""What a model may hold, so that it behaves after sharding as it did before."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, device, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recsys.errors import UserError
from recsys.sharding.collection import ShardedCollection
from recsys.sharding.declared import collections_of, declared_tables, tables_of


def require_replaceable(model: nn.Module) -> None:
    """Outside its collections, nothing may refer to them a second time, or lack its values."""
    collections = {id(it): path for path, it in collections_of(model)}
    inside = {
        id(part): path
        for path, collection in collections_of(model)
        for part in (*collection.modules(), *collection.parameters())
    }
    for path, module in model.named_modules():
        if id(module) in inside:
            continue
        for name, value in _held_by(module):
            name = f"{path}.{name}".lstrip(".")
            owner = inside.get(id(getattr(value, "__self__", value)))
            if owner is not None and collections.get(id(value)) != name:
                raise UserError(
                    f"{name} refers to {owner} or a part of it, and would stay unsharded. Hold a "
                    "collection in one attribute, and reach its tables only by calling it."
                )
            if isinstance(value, Tensor) and value.is_meta:
                raise UserError(
                    f"{name} is on the meta device, so the values that it was given are lost. "
                    'Build only the collections with device=torch.device("meta").'
                )


def _held_by(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Children, parameters, buffers, plain attributes, and the items of plain containers."""
    for name, value in vars(module).items():
        if name in ("_modules", "_parameters", "_buffers"):
            yield from value.items()
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items)
        else:
            yield name, value


def require_as_declared(model: nn.Module) -> None:
    """Refuse a table that was changed after it was built, since only its config is sharded."""
    for table in declared_tables(model).values():
        kind = EmbeddingBagCollection if table.pooled else EmbeddingCollection
        (fresh,) = tables_of(kind([table.config], device=device("meta")))
        now, then = table.weight, fresh.weight
        # A meta tensor has no values, but it counts the writes to it.
        if now._version > then._version or now.dtype != then.dtype:
            raise UserError(
                f"table {table.name}: its weight was written to or cast, which sharding would "
                "drop. Leave that out, and use TableOptions(init=..., dtype=...)."
            )


def refuse_training_in_eval_mode(model: nn.Module) -> None:
    """Tables take no step in eval mode, so such a loop would train the dense weights alone."""
    trained = [it for it in model.modules() if isinstance(it, ShardedCollection) and it.learns]
    modules = [weakref.ref(it) for it in (model, *trained)]

    def check(_: Tensor) -> None:
        if not any(getattr(it(), "training", True) for it in modules):
            raise UserError(
                "backward() ran in eval mode, in which the sharded tables are not updated. Call "
                "model.train() first, or shard with TableOptions(frozen=True)."
            )

    for weight in model.parameters() if trained and model not in trained else ():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(check)


def pass_on_freezing(model: nn.Module) -> None:
    """`requires_grad_` goes by parameters, so that of a parent would miss sharded collections."""
    for module in {model, *model.modules()}:
        below = [it for it in module.modules() if isinstance(it, ShardedCollection)]
        if below and module not in below:
            module.requires_grad_ = partial(_freeze, module, below)  # type: ignore[method-assign]


def _freeze(module: nn.Module, below: list[ShardedCollection], requires_grad: bool = True) -> Any:
    for collection in below:
        collection.requires_grad_(requires_grad)
    return type(module).requires_grad_(module, requires_grad)
