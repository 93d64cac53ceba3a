"""The ways in which one table can be sharded, each with its bytes and its estimated work."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import Perf, Shard, ShardingOption, Storage
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets

from recsys.embedding import TableOptions
from recsys.embedding.options import SPLITS_COLUMNS
from recsys.embedding.spec import ShardSpec
from recsys.sharding.cluster import Cluster
from recsys.sharding.declared import DeclaredTable
from recsys.sharding.routes import to_torchrec_name

TIERS = {"hbm": "GPU memory", "ddr": "RAM", "ssd": "disk space"}
_NARROWEST_AUTO = 32

# Rough bytes a second. Only their ratios matter, to balance ranks and to rank the candidates.
_PLACE_SPEED = {"device": 1e12, "managed": 2e10, "managed_cached": 2e11, "host": 1e10, "disk": 2e9}
_CPU_SPEED = 1e10
_LINK_SPEED = {"cpu": 2e9, "cuda": 1e11}
_SPLIT_SECONDS = {"cpu": 1e-3, "cuda": 2e-5}
"""What a split table costs in extra collectives."""


def shardings_of(table: DeclaredTable, options: TableOptions, cluster: Cluster) -> Iterator[str]:
    """The sharding types to consider for a table."""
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


@dataclass
class Candidate:
    """One table under one sharding type. Shards of equal height are priced once."""

    table: DeclaredTable
    owner: tuple[str, nn.Module]
    """Its collection, and that one's path."""
    options: TableOptions
    sharding: str
    cluster: Cluster
    batch_size: int
    lengths: list[float]
    """Ids per bag, for each of its features."""

    def __post_init__(self) -> None:
        self._cols = self._column_width()
        heights = Counter(rows for (rows, _), _ in self._row_shards())
        ids, across = sum(self.lengths) / heights.total(), self.table.shape[1] // self._cols
        self._prices = {rows: self._price(rows, ids) for rows in heights}
        priced = [(count * across, *self._prices[rows]) for rows, count in heights.items()]
        self.work = sum(count * perf.total for count, _, perf in priced)
        """Seconds a step, over all shards."""
        self.busiest = max(perf.total for _, _, perf in priced)
        """Seconds a step, of one shard."""
        self.total = {t: sum(count * getattr(size, t) for count, size, _ in priced) for t in TIERS}
        """Bytes by tier, over all shards."""
        self.largest = {t: max(getattr(size, t) for _, size, _ in priced) for t in TIERS}
        """Bytes by tier, of one shard."""

    @cached_property
    def option(self) -> ShardingOption:
        """For TorchRec's partitioner, which writes a rank into each shard."""
        kind, row_shards = to_torchrec_name(self.sharding), self._row_shards()
        shards = [
            Shard([rows, self._cols], [row, col], *self._prices[rows])
            for col in range(0, self.table.shape[1], self._cols)
            for (rows, _), (row, _) in row_shards
        ]
        return ShardingOption(
            self.table.key,
            self.table.weight,
            self.owner,
            self.lengths,
            self.batch_size,
            kind,
            get_partition_by_type(kind),
            "dense" if self.sharding == "data_parallel" else "fused",
            shards,
            is_pooled=self.table.pooled,
        )

    def _row_shards(self) -> list[tuple[list[int], list[int]]]:
        """(sizes, offsets) of the shards in one stretch of columns."""
        sharding, cluster = self.sharding, self.cluster
        kind = {"grid": "table_row_wise"}.get(
            sharding, "table_wise" if sharding in SPLITS_COLUMNS else sharding
        )
        sizes, offsets = calculate_shard_sizes_and_offsets(
            self.table.weight, cluster.world_size, cluster.node_size, kind
        )
        return list(zip(sizes, offsets, strict=True))

    def _column_width(self) -> int:
        """Of equal column shards: about one for each holder, and two or more if possible."""
        cluster, width = self.cluster, self.table.shape[1]
        holders = {
            "column_wise": cluster.world_size,
            "table_column_wise": cluster.node_size,
            "grid": cluster.world_size // cluster.node_size,
        }.get(self.sharding)
        if holders is None:
            return width
        if self.options.sharding == "auto":
            # Each column shard gets all of the table's ids, so very narrow ones are wasteful.
            holders = min(holders, width // _NARROWEST_AUTO)
        counts = [n for n in range(2, width + 1) if width % n == 0]
        # FBGEMM needs multiples of 4.
        counts = [n for n in counts if width // n % 4 == 0] or counts or [1]
        return width // max((n for n in counts if n <= holders), default=counts[0])

    def _price(self, rows: int, ids: float) -> tuple[Storage, Perf]:
        """Bytes, and seconds a step, for a shard that gets `ids` ids from each example."""
        device = self.cluster.device
        spec = self.table.shard(self.options, device, sizes=(rows, self._cols))
        touch = 0.0
        for array in spec.arrays().values():
            speed = (
                _CPU_SPEED
                if (device, array.place) == ("cpu", "device")
                else _PLACE_SPEED[array.place]
            )
            touch += 2 * max(64, array.bytes / max(1, array.shape[0])) / speed
        vectors = len(self.lengths) if self.table.pooled else ids
        send = self.batch_size * (8 * vectors * self._cols + 8 * ids) / _LINK_SPEED[device]
        extra = 0 if self.sharding == "table_wise" else _SPLIT_SECONDS[device]
        rule = self.options.rule
        visited = self.batch_size * ids + (rows if rule and rule.reach == "all" else 0)
        return storage_of(spec), Perf(visited * touch, send + extra, 0, 0)


def storage_of(spec: ShardSpec) -> Storage:
    """A shard's bytes on the device, in RAM and on disk."""
    sizes = spec.bytes_by_place()
    device, ram = sizes.get("device", 0), sizes.get("host", 0) + sizes.get("managed", 0)
    if spec.device_type == "cpu":
        device, ram = 0, ram + device
    return Storage(device, ram, sizes.get("disk", 0))
