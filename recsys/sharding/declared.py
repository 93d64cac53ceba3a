"""The tables that a model declares in its plain collections, and the options that each gets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from recsys.embedding import Constant, Init, Normal, TableOptions, Uniform
from recsys.embedding.init.policy import Region
from recsys.embedding.spec import ShardSpec
from recsys.errors import UserError, suggest
from recsys.features import table_name
from recsys.sharding.torchrec_compat import has_optimizer_in_backward

COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection)

_UNSUPPORTED = (
    "use_virtual_table",
    "total_num_buckets",
    "num_embeddings_post_pruning",
    "enable_embedding_update",
    "stash_weights",
)
_LOOKUP_DEFAULTS = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}


@dataclass(frozen=True)
class DeclaredTable:
    """An embedding table as a plain collection declares it."""

    config: Any
    """TorchRec's `EmbeddingBagConfig` or `EmbeddingConfig`."""
    weight: nn.Parameter
    outputs: list[str]
    """The output key of each of its features."""
    pooled: bool
    weighted: bool

    @property
    def key(self) -> str:
        return self.config.name

    @property
    def name(self) -> str:
        return table_name(self.key)

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.num_embeddings, self.config.embedding_dim

    @property
    def features(self) -> list[str]:
        return self.config.feature_names

    @property
    def averages(self) -> bool:
        return self.pooled and self.config.pooling == PoolingType.MEAN

    def shard(
        self, options: TableOptions, device_type: str, offsets: Any = (0, 0), sizes: Any = None
    ) -> ShardSpec:
        rows, cols = (
            range(start, start + n) for start, n in zip(offsets, sizes or self.shape, strict=True)
        )
        return ShardSpec(Region(self.name, self.shape, rows, cols), options, device_type)

    def honour(self, options: TableOptions) -> TableOptions:
        """`options` with what the table itself declares, which is refused if it can't be kept."""
        if self.weight.device.type != "meta":
            raise self._refusal(
                "it holds values, which sharding would drop. Build its collection with "
                'device=torch.device("meta"), and give first values through init or load_state_dict'
            )
        if has_optimizer_in_backward(self.weight):
            raise self._refusal(
                "apply_optimizer_in_backward can't set its optimizer. Remove that call and pass "
                "TableOptions(optimizer=recsys.optim.Adagrad(lr=...)) or another rule"
            )
        for key in _UNSUPPORTED:
            if getattr(self.config, key):
                raise self._refusal(f"{key} is not supported")
        if min(self.shape) < 1:
            raise self._refusal(f"its shape {self.shape} is empty")
        if self.config.data_type == DataType.BF16:
            options = replace(options, dtype=replace(options.dtype, weights="bf16"))
        elif self.config.data_type != DataType.FP32:
            raise self._refusal(f"data_type must be FP32 or BF16, not {self.config.data_type}")
        frozen = options.frozen or not self.weight.requires_grad
        return replace(options, init=options.init or self._own_init(), frozen=frozen)

    @property
    def declares_init(self) -> bool:
        own = self._translated_init()
        limits = (self.config.weight_init_min, self.config.weight_init_max)
        if limits != (None, None) or not isinstance(own, Uniform):
            return True
        return (own.min, own.max) != (
            self.config.get_weight_init_min(),
            self.config.get_weight_init_max(),
        )

    def _own_init(self) -> Init:
        init = self._translated_init()
        if init is None:
            raise self._refusal(
                "its init_fn would see only one shard, so the initial weights would depend on the "
                "plan. Remove it and pass TableOptions(init=...) for this table"
            )
        return init

    def _translated_init(self) -> Init | None:
        function = self.config.init_fn
        if isinstance(function, partial) and function.args:
            return None
        given = function.keywords if isinstance(function, partial) else {}
        function = function.func if isinstance(function, partial) else function
        if function is torch.nn.init.uniform_ and given.keys() <= {"a", "b"}:
            return Uniform(given.get("a", 0.0), given.get("b", 1.0))
        if function is torch.nn.init.normal_ and given.keys() <= {"mean", "std"}:
            return Normal(given.get("mean", 0.0), given.get("std", 1.0))
        return Constant(0.0) if function is torch.nn.init.zeros_ else None

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"table {self.name}: {reason}.")


def tables_of(collection: nn.Module) -> list[DeclaredTable]:
    """The tables of one plain collection."""
    module: Any = collection
    pooled = isinstance(module, EmbeddingBagCollection)
    configs = module.embedding_bag_configs() if pooled else module.embedding_configs()
    holders = module.embedding_bags if pooled else module.embeddings
    weighted = pooled and module.is_weighted()
    return [
        DeclaredTable(config, holders[config.name].weight, outputs, pooled, weighted)
        for config, outputs in zip(configs, get_embedding_names_by_table(configs), strict=True)
    ]


def collections_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A model's embedding collections, by path. Subclasses are refused."""
    for path, module in model.named_modules():
        if type(module) in COLLECTIONS:
            yield path, module
        elif isinstance(module, COLLECTIONS):
            raise UserError(
                f"{path or 'The model'} is a {type(module).__name__}, whose own code sharding "
                "would drop. Hold a plain collection in a module instead of subclassing it."
            )


def require_plain(collection: nn.Module, path: str) -> None:
    """A sharded collection is made from the tables' configs, and from nothing added since."""
    weights = {id(table.weight) for table in tables_of(collection)}
    for name, part in collection.named_modules(prefix=path):
        added = [
            key.strip("_").replace("_", " ")
            for key, value in vars(part).items()
            if key.endswith("_hooks") and value
        ]
        added += [f"its own {key}" for key in ("forward",) if key in vars(part)]
        added += [f"{k} set" for k, v in _LOOKUP_DEFAULTS.items() if getattr(part, k, v) != v]
        added += [f"the buffer {key}" for key, _ in part.named_buffers(recurse=False)]
        for key, weight in part.named_parameters(recurse=False):
            if id(weight) not in weights:
                added.append(f"the parameter {key}, shared or not a table's")
            elif weight._backward_hooks or weight._post_accumulate_grad_hooks:
                added.append(f"hooks on its {key}")
            weights.discard(id(weight))
        if type(part) not in (*COLLECTIONS, nn.ModuleDict, nn.Embedding, nn.EmbeddingBag):
            added.append(f"the class {type(part).__name__}")
        if added:
            raise UserError(
                f"{name or 'The model'} has {added[0]}, which sharding would drop. Leave the "
                "collection as it was built, and put this in a module that holds it. For one "
                "table with several features, list them in its feature_names."
            )


def declared_tables(model: nn.Module) -> dict[str, DeclaredTable]:
    """All of a model's embedding tables, by their unique names."""
    found: dict[str, DeclaredTable] = {}
    for _, collection in collections_of(model):
        for table in tables_of(collection):
            if found.setdefault(table.name, table) is not table:
                raise UserError(f"Two tables are named {table.name}. Give each a name of its own.")
    return found


def dense_weights(model: nn.Module) -> list[nn.Parameter]:
    """The weights outside the tables."""
    tables = {id(table.weight) for table in declared_tables(model).values()}
    return [weight for weight in model.parameters() if id(weight) not in tables]


def table_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Each table's (rows, width), by its public name."""
    return {name: table.shape for name, table in declared_tables(model).items()}


def assign_options(
    model: nn.Module, default: TableOptions, tables: Mapping[str, TableOptions]
) -> dict[str, TableOptions]:
    """Each table's options. An exact name beats a glob, and a later glob an earlier one.

    An init that a table declares itself beats `default.init`, but not one in `tables`.
    """
    declared = declared_tables(model)
    assigned = {
        name: replace(default, init=None) if table.declares_init else default
        for name, table in declared.items()
    }
    for pattern in sorted(tables, key=lambda pattern: pattern in declared):
        names = (
            [pattern] if pattern in declared else [n for n in declared if fnmatchcase(n, pattern)]
        )
        if not names:
            raise UserError(f"tables: no table matches {pattern!r}. {suggest(pattern, declared)}")
        assigned |= dict.fromkeys(names, tables[pattern])
    return assigned
