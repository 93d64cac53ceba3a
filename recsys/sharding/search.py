"""TorchRec's planner, searching over our candidates with our sizes and costs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import (
    Enumerator,
    Perf,
    PlannerError,
    Shard,
    ShardingOption,
    Storage,
)
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.distributed.types import ShardingPlan

from recsys.embedding import TableOptions
from recsys.embedding.options import SPLITS_COLUMNS
from recsys.embedding.spec import ShardSpec
from recsys.sharding.cluster import GIB, Cluster
from recsys.sharding.declared import DeclaredTable, collections_of, tables_of
from recsys.sharding.noise import quietly
from recsys.sharding.routes import to_torchrec_name

TIERS = {"hbm": "GPU memory", "ddr": "RAM", "ssd": "disk space"}
_USABLE = 0.85
"""The share of memory that tables may take; the rest is for activations and buffers."""
_NARROWEST_AUTO = 32

# Rough bytes a second. Only their ratios matter, to balance ranks and to rank the candidates.
_PLACE_SPEED = {"device": 1e12, "managed": 2e10, "managed_cached": 2e11, "host": 1e10, "disk": 2e9}
_CPU_SPEED = 1e10
_LINK_SPEED = {"cpu": 2e9, "cuda": 1e11}
_SPLIT_SECONDS = {"cpu": 1e-3, "cuda": 2e-5}
"""What a split table costs in extra collectives."""


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    options: Mapping[str, TableOptions]
    cluster: Cluster
    batch_size: int
    ids_per_bag: Mapping[str, float]

    def room(self) -> Storage:
        """What each rank has for tables."""
        cluster = self.cluster
        # A dense weight, its gradient and two moments.
        dense = 4 * sum(p.nbytes for p in self.model.parameters() if not p.is_meta)
        on_gpu = cluster.device == "cuda"
        hbm = cluster.device_gb * GIB * _USABLE - dense if on_gpu else 0
        ddr = cluster.host_gb * GIB * _USABLE / cluster.node_size - (0 if on_gpu else dense)
        ssd = cluster.disk_gb * GIB / cluster.node_size
        return Storage(*(max(0, int(size)) for size in (hbm, ddr, ssd)))

    def candidates(self) -> list[ShardingOption]:
        return [
            self._candidate(table, (path, collection), sharding)
            for path, collection in collections_of(self.model)
            for table in tables_of(collection)
            for sharding in self._shardings(table)
        ]

    def solve(self, sharders: list[Any]) -> ShardingPlan | None:
        """None if nothing fits."""
        room, cluster = self.room(), self.cluster
        topology = Topology(
            cluster.world_size,
            cluster.device,
            room.hbm,
            room.ddr,
            room.ssd,
            cluster.node_size,
            created_by_factory=True,
        )
        # Placing the busiest shards first balances better; placing the largest first packs better.
        for order in (SortBy.PERF, SortBy.STORAGE):
            candidates = self.candidates()
            planner = EmbeddingShardingPlanner(
                topology,
                enumerator=_Listed(candidates),
                storage_reservation=FixedPercentageStorageReservation(0.0),
                proposer=[GreedyProposer(use_depth=False), UniformProposer()],
                partitioner=GreedyPerfPartitioner(order),
                stats=NoopEmbeddingStats(),
            )
            with contextlib.suppress(PlannerError), quietly():
                return _keep_neighbours_together(planner.plan(self.model, sharders), candidates)
        return None

    def _shardings(self, table: DeclaredTable) -> Iterator[str]:
        options, cluster = self.options[table.name], self.cluster
        if options.sharding != "auto":
            yield options.sharding
            return
        yield "table_wise"
        if cluster.world_size > 1:
            yield "row_wise"
            if options.may_split_columns and table.shape[1] % (2 * _NARROWEST_AUTO) == 0:
                yield "column_wise"
            if table.pooled and 1 < cluster.node_size < cluster.world_size:
                yield "table_row_wise"

    def _candidate(
        self, table: DeclaredTable, owner: tuple[str, nn.Module], sharding: str
    ) -> ShardingOption:
        cluster, options, width = self.cluster, self.options[table.name], table.shape[1]
        kind = to_torchrec_name(sharding)
        row_kind = {"grid": "table_row_wise"}.get(
            sharding, "table_wise" if sharding in SPLITS_COLUMNS else kind
        )
        sizes, offsets = calculate_shard_sizes_and_offsets(
            table.weight, cluster.world_size, cluster.node_size, row_kind
        )
        holders = {
            "column_wise": cluster.world_size,
            "table_column_wise": cluster.node_size,
            "grid": cluster.world_size // cluster.node_size,
        }
        cols = width
        if sharding in holders:
            # Each column shard gets all of the table's ids, so very narrow ones are wasteful.
            most = width // _NARROWEST_AUTO if options.sharding == "auto" else width
            cols = _column_width(width, min(holders[sharding], most))
        lengths = [self.ids_per_bag.get(feature, 1.0) for feature in table.features]
        shards = []
        for col in range(0, width, cols):
            for (rows, _), (row, _) in zip(sizes, offsets, strict=True):
                spec = table.shard(options, cluster.device, (row, col), (rows, cols))
                cost = self._cost(
                    spec,
                    sharding,
                    sum(lengths) / len(sizes),
                    len(lengths) if table.pooled else None,
                )
                shards.append(Shard([rows, cols], [row, col], _storage_of(spec), cost))
        kernel = "dense" if sharding == "data_parallel" else "fused"
        return ShardingOption(
            table.key,
            table.weight,
            owner,
            lengths,
            self.batch_size,
            kind,
            get_partition_by_type(kind),
            kernel,
            shards,
            is_pooled=table.pooled,
        )

    def _cost(
        self, spec: ShardSpec, sharding: str, ids: float, pooled_features: int | None
    ) -> Perf:
        """Seconds a step, for a shard that gets `ids` ids from each example."""
        device = self.cluster.device
        touch = 0.0
        for array in spec.arrays().values():
            speed = (
                _CPU_SPEED
                if (device, array.place) == ("cpu", "device")
                else _PLACE_SPEED[array.place]
            )
            touch += 2 * max(64, array.bytes / max(1, array.shape[0])) / speed
        vectors = ids if pooled_features is None else pooled_features
        send = self.batch_size * (8 * vectors * spec.shape[1] + 8 * ids) / _LINK_SPEED[device]
        extra = 0 if sharding == "table_wise" else _SPLIT_SECONDS[device]
        return Perf(self.batch_size * ids * touch, send + extra, 0, 0)


def _keep_neighbours_together(plan: ShardingPlan, candidates: list[ShardingOption]) -> ShardingPlan:
    """Let whole tables of equal size and cost trade places, so that they lie in rank order.

    Vectors arrive in rank order, and need no copy where that is the model's order too.
    """
    alike: dict[tuple[Any, ...], list[str]] = {}
    for option in candidates:
        chosen: Any = plan.plan[option.path]
        if option.sharding_type == chosen[option.name].sharding_type == "table_wise":
            shard: Any = option.shards[0]
            kind = option.path, *shard.size, *astuple(shard.storage), shard.perf.total
            alike.setdefault(kind, []).append(option.name)
    for kind, names in alike.items():
        chosen = plan.plan[kind[0]]
        places = sorted((chosen[name] for name in names), key=lambda place: place.ranks)
        chosen.update(zip(names, places, strict=True))
    return plan


def _storage_of(spec: ShardSpec) -> Storage:
    sizes = spec.bytes_by_place()
    device, ram = sizes.get("device", 0), sizes.get("host", 0) + sizes.get("managed", 0)
    if spec.device_type == "cpu":
        device, ram = 0, ram + device
    return Storage(device, ram, sizes.get("disk", 0))


def _column_width(width: int, holders: int) -> int:
    """The width of equal column shards: about one for each holder, and two or more if possible."""
    counts = [n for n in range(2, width + 1) if width % n == 0]
    # FBGEMM needs multiples of 4.
    counts = [n for n in counts if width // n % 4 == 0] or counts or [1]
    return width // max((n for n in counts if n <= holders), default=counts[0])


class _Listed(Enumerator):
    def __init__(self, candidates: list[ShardingOption]) -> None:
        self._candidates = candidates

    def enumerate(self, module: nn.Module, sharders: list[Any]) -> list[ShardingOption]:
        return self._candidates

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        """Our candidates come with their estimates."""
