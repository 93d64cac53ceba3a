"""Which rank holds which part of each table."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import nn
from torchrec.distributed.types import ShardingPlan

from recsys.embedding import TableOptions
from recsys.embedding.backends.choice import choose_backend, missing_backends
from recsys.embedding.options import check_nothing_is_ignored
from recsys.errors import UserError
from recsys.optim.tracing import leaves_weights
from recsys.sharding.cluster import Cluster, format_bytes
from recsys.sharding.declared import (
    DeclaredTable,
    collections_of,
    declared_tables,
    dense_weights,
    require_plain,
    tables_of,
)
from recsys.sharding.planner import shortfall
from recsys.sharding.planner.search import DENSE_COPIES, Problem
from recsys.sharding.routes import check_sharding, from_torchrec_name, placed_shards
from recsys.sharding.sharder import make_sharders


@dataclass(frozen=True)
class PlannedShard:
    """One shard's region of its table, and the rank that holds it."""

    table: str
    rank: int
    row_start: int
    rows: int
    col_start: int
    cols: int
    sharding: str
    backend: str
    optimizer: str
    bytes: dict[str, int]
    """Weights and optimizer state, by place."""


@dataclass(frozen=True)
class Plan:
    """A sharding plan, with the tables' options and the cluster that it is for."""

    cluster: Cluster
    options: dict[str, TableOptions]
    shards: list[PlannedShard]
    notes: list[str]
    torchrec: ShardingPlan
    """For `DistributedModelParallel(model, plan=plan.torchrec, sharders=plan.sharders())`."""
    dense_bytes: int = 0
    """Of the weights outside the tables, which every rank holds."""

    def sharders(self, seed: int = 0, directory: Path | str = ".") -> list[Any]:
        """`seed` decides the initial weights; `directory` is the default folder of `disk` files."""
        return make_sharders(self.options, seed, directory)

    def render(self) -> str:
        cluster = self.cluster
        rows = [["table", "shape", "sharding", "optimizer", "backend", "rank", "shard", "bytes"]]
        for name, group in groupby(self.shards, key=lambda shard: shard.table):
            shards = list(group)
            first = shards[0]
            ends = [(s.row_start + s.rows, s.col_start + s.cols) for s in shards]
            shape = "{:,} x {}".format(*max(ends))
            head = [name, shape, first.sharding, first.optimizer, first.backend]
            for shard, (row_end, col_end) in zip(shards, ends, strict=True):
                extent = f"[{shard.row_start}:{row_end}, {shard.col_start}:{col_end}]"
                rows.append([*head, str(shard.rank), extent, _by_place(shard.bytes)])
                head = [""] * len(head)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        totals: list[Counter[str]] = [Counter() for _ in range(cluster.world_size)]
        for shard in self.shards:
            totals[shard.rank].update(shard.bytes)
        per_rank = [f"rank {rank}: {_by_place(total)}" for rank, total in enumerate(totals)]
        if dense := self.dense_bytes:
            per_rank.append(
                f"dense weights: {format_bytes(dense)} on each rank, and "
                f"{format_bytes(DENSE_COPIES * dense)} with gradients and optimizer state"
            )
        nodes = cluster.world_size // cluster.node_size
        ranks = _count(cluster.world_size, f"{cluster.device} rank")
        title = f"Plan for {ranks} on {_count(nodes, 'node')}"
        return "\n\n".join(
            "\n".join(part) for part in ([title], lines, per_rank, self.notes) if part
        )

    def __str__(self) -> str:
        return self.render()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _by_place(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} {place}" for place, size in sizes.items()) or "nothing"


def make_plan(
    model: nn.Module,
    options: Mapping[str, TableOptions],
    *,
    cluster: Cluster,
    batch_size: int,
    ids_per_bag: Mapping[str, float] | None = None,
) -> Plan:
    """Plan `model`'s tables, without allocating or communicating. Equal inputs give equal plans.

    `options` has an entry for each table. `batch_size` is global; it and `ids_per_bag` (by
    feature, 1 by default) only balance the work.
    """
    tables = declared_tables(model)
    if not tables:
        raise UserError("The model has no EmbeddingBagCollection or EmbeddingCollection to shard.")
    for path, collection in collections_of(model):
        require_plain(collection, path)
    final = {name: table.honour(options[name]) for name, table in tables.items()}
    check_nothing_is_ignored(final)
    missing = missing_backends(cluster.device)
    for name, table in tables.items():
        check_sharding(table, final[name], final[name].sharding)
        choose_backend(table.shard(final[name], cluster.device), missing)
        if init := final[name].init:
            init.check(name, table.shape)
    problem = Problem(model, final, cluster, batch_size, ids_per_bag or {})
    solved = problem.solve()
    if solved is None:
        raise shortfall.explain(problem)
    shards: list[PlannedShard] = []
    notes: dict[str, list[str]] = {}
    for path, collection in collections_of(model):
        for table in tables_of(collection):
            planned, remarks = _describe(
                table, final[table.name], solved.plan[path][table.key], cluster, missing
            )
            shards += planned
            for remark in remarks:
                notes.setdefault(remark, []).append(table.name)
    lines = [f"{', '.join(names)}: {remark}." for remark, names in notes.items()]
    if missing:
        lost = "backend=fbgemm" + " and the managed placements" * (cluster.device == "cuda")
        lines.append(
            f"Running without FBGEMM's kernels, because {missing['fbgemm']}. "
            f"Everything but {lost} works, with the same model."
        )
    dense = sum(weight.nbytes for weight in dense_weights(model))
    return Plan(cluster, final, shards, lines, solved, dense)


def _describe(
    table: DeclaredTable,
    options: TableOptions,
    chosen: Any,
    cluster: Cluster,
    missing: Mapping[str, str],
) -> tuple[list[PlannedShard], list[str]]:
    """A table's shards, and what its owner should be told."""
    sharding = from_torchrec_name(chosen.sharding_type)
    optimizer = options.rule.name if options.rule else "frozen"
    shards = []
    remarks: dict[str, None] = {}

    @cache
    def backend_and_bytes(*sizes: int) -> tuple[str, dict[str, int]]:
        spec = table.shard(options, cluster.device, sizes=sizes)
        backend, reason = choose_backend(spec, missing)
        if reason and reason not in missing.values():
            remarks[f"backend=auto takes {backend}, because {reason}"] = None
        return backend, spec.bytes_by_place()

    for rank, offsets, sizes in placed_shards(table, chosen, cluster.world_size):
        backend, by_place = backend_and_bytes(*sizes)
        extent = offsets[0], sizes[0], offsets[1], sizes[1]
        shards.append(
            PlannedShard(table.name, rank, *extent, sharding, backend, optimizer, dict(by_place))
        )
    if options.rule and options.rule.reach == "all":
        remarks["reach=all updates every row, so a step's cost follows the table's size"] = None
    if options.rule and leaves_weights(options.rule, table.shape[1]):
        remarks[f"{optimizer} leaves the weights as they are; it must change w in place"] = None
    asked = options.placement
    for name, array in table.shard(options, cluster.device).arrays().items():
        place = asked.weights if name == "weight" else asked.states.get(name, asked.state)
        if not array.declared.is_bookkeeping and place != array.place:
            if cluster.device == "cpu":
                remarks[f"on a CPU the place {place} is plain RAM, counted as device"] = None
            else:
                remarks[f"FBGEMM keeps the state {name}, one value a row, on the device"] = None
    return shards, list(remarks)
