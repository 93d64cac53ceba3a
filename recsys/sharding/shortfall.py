"""Why no plan fits, and what would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from recsys.embedding.options import Place
from recsys.errors import UserError
from recsys.features import table_name
from recsys.sharding.cluster import format_bytes
from recsys.sharding.search import TIERS, Problem


def explain(problem: Problem, sharders: list[Any]) -> UserError:
    remedies = [text for text, other in _alternatives(problem) if other.solve(sharders) is not None]
    cluster = problem.cluster
    for factor in (2, 4, 8, 16, 32):
        larger = replace(
            cluster, world_size=cluster.world_size * factor, ranks_per_node=cluster.node_size
        )
        if replace(problem, cluster=larger).solve(sharders) is not None:
            remedies.append(f"{larger.world_size} ranks, {cluster.node_size} to a node")
            break
    advice = "; or ".join(remedies) or "none of the usual changes; make the tables smaller"
    return UserError(f"The tables don't fit. {_shortfall(problem)}\nWhat would fit: {advice}.")


def _shortfall(problem: Problem) -> str:
    room, ranks = problem.room(), problem.cluster.world_size
    by_table: dict[str, list[Any]] = {}
    for candidate in problem.candidates():
        by_table.setdefault(table_name(candidate.name), []).append(candidate)

    def least(combine: Any, tier: str) -> dict[str, int]:
        return {
            name: min(
                combine(getattr(s.storage, tier) for s in option.shards) for option in options
            )
            for name, options in by_table.items()
        }

    def fullness(tier: str) -> float:
        return sum(least(sum, tier).values()) / max(1, getattr(room, tier))

    tier = max(TIERS, key=fullness)
    totals, each = least(sum, tier), getattr(room, tier)
    needed, largest = sum(totals.values()), max(totals, key=totals.__getitem__)
    overall = (
        f"They need {format_bytes(needed)} of {TIERS[tier]}, and {ranks} "
        f"{'rank has' if ranks == 1 else 'ranks have'} {format_bytes(each * ranks)} for tables"
    )
    biggest = f"The largest is {largest}, with {format_bytes(totals[largest])}."
    if needed > each * ranks:
        return f"{overall}: {format_bytes(needed - each * ranks)} too little. {biggest}"
    for tier, words in TIERS.items():
        for name, size in least(max, tier).items():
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
