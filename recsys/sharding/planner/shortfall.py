"""Why no plan fits, and what would."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

from torchrec.distributed.planner.types import Storage

from recsys.embedding.options import Place
from recsys.errors import UserError
from recsys.sharding.cluster import format_bytes
from recsys.sharding.declared import declared_tables
from recsys.sharding.planner.candidates import TIERS, storage_of
from recsys.sharding.planner.search import Problem


def explain(problem: Problem) -> UserError:
    """The error for tables that fit no plan, with the changes that would make them fit."""
    remedies = [
        text for text, other in _alternatives(problem) if _has_the_bytes(other) and other.fits()
    ]
    cluster = problem.cluster
    for factor in (2, 4, 8, 16, 32):
        ranks = cluster.world_size * factor
        larger = replace(cluster, world_size=ranks, ranks_per_node=cluster.node_size)
        other = replace(problem, cluster=larger)
        if _has_the_bytes(other) and other.fits():
            remedies.append(f"{ranks} ranks, {cluster.node_size} to a node")
            break
    advice = "; or ".join(remedies) or "none of the usual changes; make the tables smaller"
    return UserError(f"The tables don't fit. {_shortfall(problem)}\nWhat would fit: {advice}.")


def _has_the_bytes(problem: Problem) -> bool:
    """Whether all ranks together could hold the tables, which is far quicker to tell than how."""
    cluster = problem.cluster
    left = Storage(*(size * cluster.world_size for size in astuple(problem.room)))
    for name, table in declared_tables(problem.model).items():
        left -= storage_of(table.shard(problem.options[name], cluster.device))
    return min(astuple(left)) >= 0


def _shortfall(problem: Problem) -> str:
    room, ranks = problem.room, problem.cluster.world_size

    def least(measure: str, tier: str) -> dict[str, int]:
        return {
            name: min(getattr(candidate, measure)[tier] for candidate in candidates)
            for name, candidates in problem.candidates.items()
        }

    def fullness(tier: str) -> float:
        return sum(least("total", tier).values()) / max(1, getattr(room, tier))

    tier = max(TIERS, key=fullness)
    totals, each = least("total", tier), getattr(room, tier)
    needed, largest = sum(totals.values()), max(totals, key=totals.__getitem__)
    overall = (
        f"They need {format_bytes(needed)} of {TIERS[tier]}, and {ranks} "
        f"{'rank has' if ranks == 1 else 'ranks have'} {format_bytes(each * ranks)} for tables"
    )
    width = problem.candidates[largest][0].table.shape[1]
    biggest = (
        f"The largest is {largest}, with {format_bytes(totals[largest])} at width "
        f"{width:,} (embedding_dim or tables.{largest}.dim)."
    )
    if needed > each * ranks:
        return f"{overall}: {format_bytes(needed - each * ranks)} too little. {biggest}"
    for tier, words in TIERS.items():
        for name, size in least("largest", tier).items():
            if size > (limit := getattr(room, tier)):
                return (
                    f"With sharding={problem.options[name].sharding}, table {name} needs "
                    f"{format_bytes(size)} of {words} on one rank, which has {format_bytes(limit)} "
                    f"for tables: {format_bytes(size - limit)} too little."
                )
    return f"{overall}, but their shards can't be packed that tightly. {biggest}"


def _alternatives(problem: Problem) -> Iterator[tuple[str, Problem]]:
    def changed(change: Any) -> Problem:
        return replace(problem, options={name: change(o) for name, o in problem.options.items()})

    def placed(**places: Any) -> Problem:
        return changed(lambda o: replace(o, placement=replace(o.placement, states={}, **places)))

    if any(options.sharding != "auto" for options in problem.options.values()):
        yield "sharding=auto", changed(lambda o: replace(o, sharding="auto"))
    places: list[Place] = ["host", "disk"] if problem.cluster.device == "cuda" else ["disk"]
    for place in places:
        yield f"placement.state={place}", placed(state=place)
        yield f"placement={place}", placed(state=place, weights=place)
