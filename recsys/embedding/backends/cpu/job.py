"""The records through which Python describes a call to the kernels. Addresses are int64."""

import numba

from recsys.kernels.memory import record_in
from recsys.kernels.threads import record

ARRAY = record(
    "address",
    "values",  # in each row
    "size",  # bytes in each value: 4, or 2 for bf16
    "key",  # of this step's stochastic rounding
    "first_position",  # of the shard's first value, in the whole array
    "row_positions",  # values in each row of the whole array
    "copy_pitch",  # bytes in a row of its float32 copy
    "changes",  # 1 if the rule or an event writes it
)

SHARD = record(
    "rows",
    "width",
    "arrays",  # ARRAY records: the weights, and then the states
    "array_count",
    "addresses",  # of the arrays, as the rule's kernel takes them
    "direct",  # 1 if they are float32 and whole vectors wide, so the rule can work in place
    "first_feature",
    "stop_feature",
    "gathers",  # 1 to copy its gradient into one block first
    # Its own functions, which are compiled only if some shard needs them.
    *("fill", "add_up", "stage", "catch_up", "rule", "unstage"),
    "spares",  # rows that the rule's function needs
    "constants",
    "reading",  # the constants of a lazy rule's lookup
    "stamps",  # 0 without an ensemble
    "ema",  # which of the arrays that is
    "matrices",
    "stamp",
    "in_place",  # 1 if a lookup in training stores the rows that it catches up
    "ema_is_zero",  # 1 under `scaling`, which lets the kernels leave it alone
)

JOB = record(
    "next_task",  # first, so that its address is the job's
    "next_thread",
    "failed",
    "task_count",
    "tasks",  # three int64 each: (feature, first, stop) or (shard, part, parts)
    "shards",
    "shard_of_feature",
    "columns",
    "ids",
    "id_count",
    "offsets",
    "weights",  # 0 if there are none
    "batch_size",
    "pooled",
    "vectors",  # the output, or its gradient
    "stride",  # floats from one row of `vectors` to the next
    "looked_up",  # 1 if an update has the very ids of the last lookup in training
    "streams",  # 1 to write the output past the caches
    "scratch",
    "scratch_size",  # bytes for each thread
    "capacity",  # the most ids that one shard has
    "gathered_size",  # the most bytes that one shard gathers
)

SHARD_SIZE = SHARD.itemsize

array_at = record_in(numba.from_dtype(ARRAY))
shard_at = record_in(numba.from_dtype(SHARD))
job_at = record_in(numba.from_dtype(JOB))
