"""Ranks, and how they talk. Everything here also works in a single process with no group."""

from recsys.distributed.background import Background
from recsys.distributed.collectives import (
    broadcast,
    exchange,
    gather_objects,
    gather_on_rank_zero,
    gather_rows,
    gather_uneven,
    on_rank_zero,
    start_sum,
    sum_over_ranks,
    together,
)
from recsys.distributed.init import (
    gloo_group,
    joined_device,
    local_world_size,
    rank,
    ranks_per_gpu,
    say,
    start,
    warn,
    world_size,
)
from recsys.distributed.watchdog import activity, watch_ranks

__all__ = [
    "Background",
    "activity",
    "broadcast",
    "exchange",
    "gather_objects",
    "gather_on_rank_zero",
    "gather_rows",
    "gather_uneven",
    "gloo_group",
    "joined_device",
    "local_world_size",
    "on_rank_zero",
    "rank",
    "ranks_per_gpu",
    "say",
    "start",
    "start_sum",
    "sum_over_ranks",
    "together",
    "warn",
    "watch_ranks",
    "world_size",
]
