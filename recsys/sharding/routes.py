"""How ids reach the shards and vectors return: our lookup within TorchRec's shardings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext, EmbeddingShardingInfo
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.types import ParameterSharding, ShardingEnv
from torchrec.modules.embedding_configs import EmbeddingTableConfig

from recsys.embedding import TableOptions
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.lookup import Lookup
from recsys.embedding.options import SPLITS_COLUMNS
from recsys.errors import UserError
from recsys.sharding import torchrec_compat
from recsys.sharding.declared import DeclaredTable
from recsys.sharding.input_dist import InputDist, InputDistContext, keep
from recsys.sharding.precision import ScaledGradient
from recsys.sharding.replicas import ReplicaExchange

_FOR_SEQUENCES = ("auto", "table_wise", "row_wise", "column_wise", "data_parallel")


def to_torchrec_name(sharding: str) -> str:
    """TorchRec's name for one of our sharding types."""
    return "grid_shard" if sharding == "grid" else sharding


def from_torchrec_name(sharding_type: str) -> str:
    """Our name for one of TorchRec's sharding types."""
    return "grid" if sharding_type == "grid_shard" else sharding_type


def check_sharding(table: DeclaredTable, options: TableOptions, sharding: str) -> None:
    """Refuse a sharding type that the table or its options rule out."""
    if options.sharding not in ("auto", sharding):
        problem = f"its options ask for {options.sharding}, but the plan says {sharding}"
    elif sharding in SPLITS_COLUMNS and not options.may_split_columns:
        problem = f"{options.optimizer.name} reduces over a whole row, which {sharding} splits"
    elif not table.pooled and sharding not in _FOR_SEQUENCES:
        problem = (
            f"a table of sequences can't be {sharding}. Choose from: {', '.join(_FOR_SEQUENCES)}"
        )
    else:
        return
    raise UserError(f"table {table.name}: {problem}.")


def placed_shards(
    table: DeclaredTable, chosen: ParameterSharding, world_size: int
) -> Iterator[tuple[int, Sequence[int], Sequence[int]]]:
    """(rank, offsets, sizes) of each shard or replica."""
    if chosen.sharding_type == "data_parallel":
        yield from ((rank, (0, 0), table.shape) for rank in range(world_size))
    else:
        for rank, shard in zip(chosen.ranks, chosen.sharding_spec.shards, strict=True):
            yield rank, shard.shard_offsets, shard.shard_sizes


class Route:
    """The tables of one collection that share a sharding type. All ranks must build and call it."""

    def __init__(
        self,
        tables: Sequence[DeclaredTable],
        plan: Mapping[str, ParameterSharding],
        options: Mapping[str, TableOptions],
        env: ShardingEnv,
        site: Site,
        codecs: Any,
    ) -> None:
        self.pooled = tables[0].pooled
        self.replicated = plan[tables[0].key].sharding_type == "data_parallel"
        self._device = site.device
        self._idle_steps = 0
        self._group = env.process_group
        self._output_dist = None
        self._in_fp16 = False
        self._ahead: tuple[KeyedJaggedTensor, list[Bags]] | None = None
        self.announce: Callable[[KeyedJaggedTensor], Callable[[], InputDistContext]] = keep
        """Begins the id exchange; see `InputDist.announce`."""
        self.features: list[str]
        """The input keys that it needs, in order. A key may repeat."""
        self.outputs: list[tuple[str, int, int]]
        """(key, first column, width) of each part of what it returns, in order."""
        held: list[tuple[DeclaredTable, Any, Any]]
        alone = env.world_size == 1 and all(len(plan[t.key].ranks or [0]) == 1 for t in tables)
        if self.replicated or alone:
            self.features = [feature for table in tables for feature in table.features]
            self.outputs = [(key, 0, table.shape[1]) for table in tables for key in table.outputs]
            held = [(table, (0, 0), table.shape) for table in tables]
        else:
            held = self._connect(tables, plan, env, codecs)
        specs = [t.shard(options[t.name], site.device.type, *where) for t, *where in held]
        counts = [len(table.features) for table, *_ in held]
        exchange = None
        if self.replicated and env.world_size > 1:
            exchange = ReplicaExchange(env.process_group)
            site = replace(site, agree=partial(exchange.agree, device=site.device))
        self.lookup = Lookup(specs, counts, site, self.pooled, exchange) if specs else None

    def _connect(
        self,
        tables: Sequence[DeclaredTable],
        plan: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        codecs: Any,
    ) -> list[tuple[DeclaredTable, Any, Any]]:
        """Set the exchanges up, and return this rank's shards in the order of their features."""
        infos = [EmbeddingShardingInfo(_summing_config(t), plan[t.key], t.weight) for t in tables]
        kind = plan[tables[0].key].sharding_type
        if self.pooled:
            sharding = ShardedEmbeddingBagCollection.create_embedding_bag_sharding(
                infos, env, self._device, True, codecs
            )
            columns = [0] * len(sharding.embedding_names())
        else:
            sharding = ShardedEmbeddingCollection.create_embedding_sharding(
                kind, infos, env, self._device, codecs
            )
            columns = [shard.shard_offsets[1] for shard in sharding.embedding_shard_metadata()]
        self._output_dist = sharding.create_output_dist(self._device)
        self.features = sharding.feature_names()
        if env.world_size > 1:
            # TorchRec's own exchange waits for the GPU several times a call.
            layout = torchrec_compat.input_dist_layout(sharding, kind)
            exchange = InputDist(self._group, self.features, layout, self.pooled, self._device)
            self.announce = exchange.announce
            dtypes = [codec.backward.quantized_dtype for codec in (codecs or {}).values()]
            self._in_fp16 = torch.float16 in dtypes
        self.outputs = list(
            zip(sharding.embedding_names(), columns, sharding.embedding_dims(), strict=True)
        )
        by_key = {table.key: table for table in tables}
        return [
            (
                by_key[shard.name],
                shard.local_metadata.shard_offsets,
                shard.local_metadata.shard_sizes,
            )
            for shard in torchrec_compat.local_shards(sharding, env.rank)
        ]

    @property
    def step(self) -> int:
        return self.lookup.shards[0].step if self.lookup else self._idle_steps

    @step.setter
    def step(self, step: int) -> None:
        self._idle_steps = step
        for shard in self.lookup.shards if self.lookup else ():
            shard.step = step

    def way_back(self, delivery: InputDistContext) -> EmbeddingShardingContext:
        """The context that `look_up` and `return_vectors` take."""
        if self.pooled:
            return EmbeddingShardingContext(batch_size_per_rank=delivery.batch_sizes)
        return SequenceShardingContext(
            batch_size_per_rank=delivery.batch_sizes,
            input_splits=delivery.sent,
            output_splits=delivery.received,
            sparse_features_recat=delivery.regrouping,
            unbucketize_permute_tensor=delivery.places,
        )

    def sort_ahead(self, received: KeyedJaggedTensor) -> None:
        """Do now what `look_up` and the update need of these ids alone."""
        if self.lookup is not None:
            self._ahead = received, self.lookup.split(_bags(received), training=True)

    def look_up(self, received: KeyedJaggedTensor, context: Any, training: bool) -> Tensor:
        if not self.pooled:
            context.lengths_after_input_dist = received.lengths().view(
                len(received.keys()), received.stride()
            )
        if self.lookup is not None:
            ahead, self._ahead = self._ahead, None
            if ahead is not None and ahead[0] is received:
                return self.lookup(ahead[1], training)
            self._ahead = ahead  # An evaluation has come between.
            return self.lookup(_bags(received), training)
        # A rank with no shard still takes part in the backward exchange, so this needs a gradient.
        shape = (received.stride(), 0) if self.pooled else (0, self.outputs[0][2])
        nothing = torch.zeros(shape, device=self._device, requires_grad=training)
        if training:
            nothing.register_hook(lambda _: setattr(self, "step", self.step + 1))
        return nothing

    def return_vectors(self, vectors: Tensor, context: Any) -> Callable[[], Tensor]:
        """The result waits for this rank's [batch, widths], or unpooled [ids, width]."""
        if self._output_dist is None:
            return lambda: vectors
        pending = self._output_dist(vectors, context)
        if not (self._in_fp16 and vectors.requires_grad):
            return pending.wait
        scaled = ScaledGradient(vectors, self._group)
        return lambda: scaled.watch(pending.wait())


def _bags(ids: KeyedJaggedTensor) -> Bags:
    """Their senders have checked them."""
    # Not `ids.offsets()`, whose cache would hand a side stream's result to the main one.
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(ids.lengths().contiguous()).long()
    weights = ids.weights_or_none()
    return Bags(ids.values().long(), offsets, ids.offset_per_key(), weights, checked=True)


def _summing_config(table: DeclaredTable) -> EmbeddingTableConfig:
    # TorchRec's own MEAN is wrong under row-wise and grid sharding, so we divide afterwards.
    return EmbeddingTableConfig(
        *table.shape,
        name=table.key,
        feature_names=list(table.features),
        embedding_names=table.outputs,
        pooling=PoolingType.SUM if table.pooled else PoolingType.NONE,
        is_weighted=table.weighted,
    )
