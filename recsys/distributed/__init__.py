"""Ranks, and how they talk. Everything here also works in a single process with no group."""

from typing import TYPE_CHECKING

from recsys.distributed.background import Background
from recsys.distributed.ranks import (
    broadcast,
    gather_objects,
    gather_on_rank_zero,
    gloo_group,
    joined,
    local_world_size,
    on_rank_zero,
    rank,
    say,
    together,
    warn,
    world_size,
)
from recsys.lazy import on_first_use

if TYPE_CHECKING:
    from recsys.distributed.collectives import (
        exchange,
        gather_rows,
        gather_uneven,
        start_sum,
        sum_over_ranks,
    )
    from recsys.distributed.init import joined_device, ranks_per_gpu, start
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
    "joined",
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

__getattr__ = on_first_use(
    __name__,
    {
        "collectives": ["exchange", "gather_rows", "gather_uneven", "start_sum", "sum_over_ranks"],
        "init": ["joined_device", "ranks_per_gpu", "start"],
        "watchdog": ["activity", "watch_ranks"],
    },
)
