"""Planning, and the sharded collections that `DistributedModelParallel` swaps in."""

from recsys.sharding.cluster import Cluster
from recsys.sharding.declared import table_shapes
from recsys.sharding.parallel import apply_plan
from recsys.sharding.plan import Plan, PlannedShard, make_plan
from recsys.sharding.tables import Piece, ShardedTables

__all__ = [
    "Cluster",
    "Piece",
    "Plan",
    "PlannedShard",
    "ShardedTables",
    "apply_plan",
    "make_plan",
    "table_shapes",
]
