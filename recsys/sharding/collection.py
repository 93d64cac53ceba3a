"""The module that `DistributedModelParallel` puts in the place of a plain collection."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import (
    LazyAwaitable,
    ParameterSharding,
    ShardedModule,
    ShardingEnv,
)
from torchrec.optim.fused import FusedOptimizerModule

from recsys.embedding import TableOptions
from recsys.embedding.backends.backend import Site
from recsys.embedding.backends.choice import ordering_key
from recsys.embedding.transfer import SideStream
from recsys.errors import UserError
from recsys.sharding.declared import DeclaredTable, tables_of
from recsys.sharding.input_dist import InputDistContext
from recsys.sharding.inputs import FeatureSelector
from recsys.sharding.outputs import PooledOutput, SequenceOutput
from recsys.sharding.routes import Route, check_sharding, from_torchrec_name, placed_shards
from recsys.sharding.state import TableOptimizer, TableState
from recsys.sharding.torchrec_compat import Deferred


@dataclass
class _Context:
    batch: Any = None
    sharding_contexts: list[Any] = field(default_factory=list)

    def record_stream(self, stream: torch.Stream) -> None:
        for holder in (self.batch, *self.sharding_contexts):
            holder.record_stream(stream)


class _Result(Deferred, LazyAwaitable):
    """Waits for the vectors only when the model first uses them, and then stands for them."""

    def __getitem__(self, key: str) -> Any:
        return self.wait()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.wait()[key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self.wait())

    def __len__(self) -> int:
        return len(self.wait().keys())


class _NotKeptError(UserError, AttributeError):
    """`hasattr` takes it for a no."""


@dataclass
class _Early:
    """An id exchange that began before the call that needs it."""

    context: _Context
    start: Callable[[], Any]
    """Sends the ids, the first time, and returns their awaitable."""
    received: Any = None


class ShardedCollection(ShardedModule, FusedOptimizerModule):
    """Stands for an `EmbeddingBagCollection` or an `EmbeddingCollection`. All ranks must call it.

    It has no parameters: backward updates its rows in training mode, and nothing else does.
    """

    def __init__(
        self,
        module: nn.Module,
        plan: Mapping[str, ParameterSharding],
        options: Mapping[str, TableOptions],
        env: ShardingEnv,
        site: Site,
        codecs: Any = None,
    ) -> None:
        super().__init__(codecs)
        tables = tables_of(module)
        object.__setattr__(self, "_plain", module)  # No child, since its weights have no values.
        self.device = site.device
        self._trainable = [(table, table.weight.requires_grad) for table in tables]
        self.learns = not all(options[table.name].frozen for table in tables)
        self.routes = [
            Route(group, plan, options, env, site, self.qcomm_codecs_registry)
            for group in _group_by_route(tables, plan, options, env.world_size, site.device.type)
        ]
        self._select = FeatureSelector(tables, [route.features for route in self.routes])
        self._assemble: Callable[[list[Tensor], KeyedJaggedTensor], Any]
        if tables[0].pooled:
            self._assemble = PooledOutput(tables, self.routes)
        else:
            self._assemble = SequenceOutput(tables, self.routes, module.need_indices())  # type: ignore[operator]
        holder = "embedding_bags" if tables[0].pooled else "embeddings"
        self.tables = {
            f"{holder}.{t.key}.weight": TableState(
                t, options[t.name], plan[t.key], self.routes, env, site.device
            )
            for t in tables
        }
        self._optimizer = TableOptimizer(self.tables)
        self._early: _Early | None = None
        self._side = SideStream(site.device)

    def __getattr__(self, name: str) -> Any:
        """What the plain collection tells of itself, such as `embedding_dim()`, stays true."""
        if name in ("embeddings", "embedding_bags"):
            raise _NotKeptError(
                f"A sharded collection has no `{name}`, since no rank need hold a whole table. "
                "Call the collection, or read a table with recsys.ShardedTables(model).gather."
            )
        if name.startswith("_") or not hasattr(vars(self).get("_plain"), name):
            return super().__getattr__(name)
        return getattr(self._plain, name)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """It is noted, and the next training step refuses a change."""
        self._plain.requires_grad_(requires_grad)
        return self

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Only a walk over all modules, which asks each for its own, gets an empty answer."""
        if recurse:
            raise UserError(
                "A sharded collection has no parameters() to freeze, count or optimize. Before "
                "sharding, use requires_grad_(False) or TableOptions; after, model.fused_optimizer."
            )
        return iter(())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Tables keep no gradient."""

    def reset_parameters(self) -> None:
        raise UserError(
            "reset_parameters() can't reach sharded tables. Give initial weights with "
            "TableOptions(init=...) or load_state_dict."
        )

    def announce(self, features: KeyedJaggedTensor) -> None:
        """Check these ids and tell the ranks how many are coming, with no wait for a GPU.

        If the caller then waits for the GPU anyway, `start_exchange` hardly has to.
        """
        if self._early is not None:
            if self._early.context.batch is features:
                return
            self._take_early()
        context = self.create_context()
        features.lengths()  # What it caches must be made on the model's stream.
        with self._side():
            self._early = _Early(context, cache(self.input_dist(context, features).wait))

    def start_exchange(self, features: KeyedJaggedTensor) -> None:
        """Start `input_dist` for these ids now; a later call with the same object picks them up.

        A GPU also sorts what arrives, and does it all on a stream of its own.
        """
        self.announce(features)
        early, self._early = self._early, None  # Ids that are refused must not stay.
        assert early is not None
        with self._side():
            pending = early.start()
            if self.device.type == "cuda" and early.received is None:
                early.received = pending.wait()  # Holds up the stream, and not the host.
                for route, ids in zip(self.routes, early.received, strict=True):
                    route.sort_ahead(ids)
        self._early = early

    def forward(self, features: KeyedJaggedTensor) -> Any:
        if self._early is None or self._early.context.batch is not features:
            return super().forward(features)
        return self.compute_and_output_dist(*self._take_early())

    def _take_early(self) -> tuple[_Context, Any]:
        early, self._early = self._early, None
        assert early is not None
        self._side.join()
        return early.context, early.start().wait() if early.received is None else early.received

    def create_context(self) -> _Context:
        return _Context()

    @torch.no_grad()
    def input_dist(self, ctx: _Context, features: KeyedJaggedTensor) -> Any:
        parts = self._select(features)
        announced = [route.announce(part) for route, part in zip(self.routes, parts, strict=True)]
        # It starts last and is waited for first, so that one wait covers the counts too.
        check = self._select.start_check(features)
        ctx.batch = features

        def send(route: Route, start: Callable[[], InputDistContext]) -> Deferred:
            check()
            delivery = start()
            ctx.sharding_contexts.append(route.way_back(delivery))
            return Deferred(delivery.wait)

        stages = [
            Deferred(partial(send, *each)) for each in zip(self.routes, announced, strict=True)
        ]
        return KJTListSplitsAwaitable(stages, ctx)

    def compute(self, ctx: _Context, dist_input: Any) -> list[Tensor]:
        for table, was in self._trainable if self.training and torch.is_grad_enabled() else ():
            if table.weight.requires_grad != was:
                raise UserError(
                    f"table {table.name}: requires_grad was changed after sharding, which settles "
                    "what is frozen. Set it back, or shard a new model that is frozen as you want "
                    "and give it this one's state_dict."
                )
        work = zip(self.routes, dist_input, ctx.sharding_contexts, strict=True)
        return [route.look_up(ids, context, self.training) for route, ids, context in work]

    def output_dist(self, ctx: _Context, output: list[Tensor]) -> Any:
        work = zip(self.routes, output, ctx.sharding_contexts, strict=True)
        pending = [route.return_vectors(vectors, context) for route, vectors, context in work]
        return _Result(cache(lambda: self._assemble([wait() for wait in pending], ctx.batch)))

    @property
    def fused_optimizer(self) -> TableOptimizer:
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return type(self._plain)

    def extra_repr(self) -> str:
        return "\n".join(str(table) for table in self.tables.values())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        for key, table in self.tables.items():
            destination[prefix + key] = table.snapshot("weight")

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        _metadata: Any,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        _errors: Any,
    ) -> None:
        for key, table in self.tables.items():
            if prefix + key in state:
                table.restore("weight", state[prefix + key])
            else:
                missing.append(prefix + key)
        unexpected += [
            key for key in state if key.startswith(prefix) and key[len(prefix) :] not in self.tables
        ]


def _group_by_route(
    tables: list[DeclaredTable],
    plan: Mapping[str, ParameterSharding],
    options: Mapping[str, TableOptions],
    world_size: int,
    device_type: str,
) -> list[list[DeclaredTable]]:
    """Within a route, tables that one backend call can serve come together."""
    routes: dict[Hashable, dict[Hashable, dict[Hashable, list[DeclaredTable]]]] = {}
    for table in tables:
        chosen = plan[table.key]
        check_sharding(table, options[table.name], from_torchrec_name(chosen.sharding_type))
        _, offsets, sizes = next(placed_shards(table, chosen, world_size))
        # Unpooled vectors travel as one matrix, so a route's shards must be equally wide.
        route = routes.setdefault((chosen.sharding_type, table.pooled or sizes[1]), {})
        spec = table.shard(options[table.name], device_type, offsets, sizes)
        batch, run = ordering_key(spec)
        route.setdefault(batch, {}).setdefault(run, []).append(table)
    return [
        [table for batch in route.values() for run in batch.values() for table in run]
        for route in routes.values()
    ]
