"""Ranks, and how they talk. Everything here also works in a single process with no group."""

from recsys.comm.agreeing import (
    broadcast,
    gather_objects,
    gather_on_rank_zero,
    on_rank_zero,
    say,
    together,
    warn,
)
from recsys.comm.background import Background
from recsys.comm.collectives import exchange, gather_rows, gather_uneven, start_sum, sum_over_ranks
from recsys.comm.hanging import activity
from recsys.comm.joining import (
    joined_device,
    local_world_size,
    patient_group,
    rank,
    ranks_per_gpu,
    start,
    world_size,
)
from recsys.comm.watching import watch_ranks

__all__ = [
    "Background",
    "activity",
    "broadcast",
    "exchange",
    "gather_objects",
    "gather_on_rank_zero",
    "gather_rows",
    "gather_uneven",
    "joined_device",
    "local_world_size",
    "on_rank_zero",
    "patient_group",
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
