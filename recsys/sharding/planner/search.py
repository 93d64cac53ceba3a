"""The search for a plan: our proposals, placed on ranks by TorchRec's partitioner."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import PlannerError, Storage
from torchrec.distributed.types import ShardingPlan

from recsys.embedding import TableOptions
from recsys.sharding.cluster import GIB, Cluster
from recsys.sharding.declared import collections_of, dense_weights, tables_of
from recsys.sharding.noise import quietly
from recsys.sharding.planner.candidates import Candidate, shardings_of
from recsys.sharding.planner.proposals import Proposals
from recsys.sharding.torchrec_compat import topology

USABLE = 0.85
"""The share of memory that weights may take; the rest is for activations and buffers."""
DENSE_COPIES = 4
"""A dense weight, its gradient and two moments."""
_THOROUGH = 100_000
"""Until it has placed so many shards, a search passes over no proposal that could win."""
# Placing the busiest shards first balances better; placing the largest first packs better.
_ORDERS = (SortBy.PERF, SortBy.STORAGE)


@dataclass(frozen=True)
class Problem:
    """All that a search for a plan depends on."""

    model: nn.Module
    options: Mapping[str, TableOptions]
    cluster: Cluster
    batch_size: int
    ids_per_bag: Mapping[str, float]

    @cached_property
    def room(self) -> Storage:
        """What each rank has for tables."""
        cluster = self.cluster
        dense = DENSE_COPIES * sum(weight.nbytes for weight in dense_weights(self.model))
        on_gpu = cluster.device == "cuda"
        hbm = cluster.device_gb * GIB * USABLE - dense if on_gpu else 0
        ddr = cluster.host_gb * GIB * USABLE / cluster.node_size - (0 if on_gpu else dense)
        ssd = cluster.disk_gb * GIB / cluster.node_size
        return Storage(*(max(0, int(size)) for size in (hbm, ddr, ssd)))

    @cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        """By table."""
        found = {}
        for owner in collections_of(self.model):
            for table in tables_of(owner[1]):
                options = self.options[table.name]
                lengths = [self.ids_per_bag.get(feature, 1.0) for feature in table.features]
                found[table.name] = [
                    Candidate(table, owner, options, kind, self.cluster, self.batch_size, lengths)
                    for kind in shardings_of(table, options, self.cluster)
                ]
        return found

    def solve(self) -> ShardingPlan | None:
        """The plan whose busiest rank has the least work; None if nothing fits."""
        with quietly():
            for order in _ORDERS:
                search = _Search(self._proposals, self._topology, order)
                if [*search.improvements()]:
                    chosen = search.best()
                    plan = to_sharding_plan([each.option for each in chosen], self._topology)
                    return _keep_neighbours_together(plan, chosen)
        return None

    def fits(self) -> bool:
        """Whether `solve` finds a plan."""
        with quietly():
            searches = (_Search(self._proposals, self._topology, order) for order in _ORDERS)
            return any(True for search in searches for _ in search.improvements())

    @cached_property
    def _proposals(self) -> Proposals:
        return Proposals(list(self.candidates.values()), self.room, self.cluster.world_size)

    @cached_property
    def _topology(self) -> Topology:
        room, cluster = self.room, self.cluster
        sizes = room.hbm, room.ddr, room.ssd
        return topology(cluster.world_size, cluster.device, *sizes, cluster.node_size)


class _Search:
    def __init__(self, proposals: Proposals, topology: Topology, order: SortBy) -> None:
        self._proposals, self._topology = proposals, topology
        self._partitioner = GreedyPerfPartitioner(order)
        self._best = (math.inf, 0)
        """The busiest rank's work, and the proposal's number, which settles ties."""
        self._shards_placed = 0

    def improvements(self) -> Iterator[int]:
        """Each proposal that fits and beats those before it.

        A long search goes on in doubling strides, and then closes in on the best one that it met.
        """
        greedy = self._proposals.greedy
        place, stride, best = 0, 1, None
        while place < len(greedy) and self._could_win(greedy[place]):
            if self._wins(greedy[place]):
                best = place
                yield greedy[place]
            stride *= 2 if self._shards_placed > _THOROUGH else 1
            place += min(stride, max(1, len(greedy) - 1 - place))
        while best is not None and (stride := stride // 2):
            for place in (best - stride, best + stride):
                if 0 <= place < len(greedy) and self._wins(greedy[place]):
                    best = place
                    yield greedy[place]
                    break
        yield from filter(self._wins, self._proposals.uniform)

    def best(self) -> list[Candidate]:
        """With a rank in each shard."""
        chosen = self._proposals[self._best[1]]
        self._partitioner.partition([each.option for each in chosen], self._topology)
        return chosen

    def _could_win(self, number: int) -> bool:
        return (self._proposals.bounds[number], number) < self._best

    def _wins(self, number: int) -> bool:
        if not self._could_win(number):
            return False
        options = [candidate.option for candidate in self._proposals[number]]
        # Sorting a table costs the partitioner about as much as placing a few shards.
        self._shards_placed += sum(3 + option.num_shards for option in options)
        try:
            self._partitioner.partition(options, self._topology)
        except PlannerError:
            return False
        before = self._best
        self._best = min(before, (NoopPerfModel(self._topology).rate(options), number))
        return self._best != before


def _keep_neighbours_together(plan: ShardingPlan, chosen: list[Candidate]) -> ShardingPlan:
    """Let whole tables of equal size and cost trade places, so that they lie in rank order.

    Vectors arrive in rank order, and need no copy where that is the model's order too.
    """
    alike: dict[tuple[Any, ...], list[str]] = {}
    for each in chosen:
        if each.sharding == "table_wise":
            kind = each.owner[0], *each.table.shape, *each.total.values(), each.work
            alike.setdefault(kind, []).append(each.table.key)
    for kind, keys in alike.items():
        tables: Any = plan.plan[kind[0]]
        places = sorted((tables[key] for key in keys), key=lambda place: place.ranks)
        tables.update(zip(keys, places, strict=True))
    return plan
