"""Train recommendation models whose embedding tables are sharded over ranks.

The public interface is these names and those that `optim`, `embedding`, `data`, `models` and
`models.layers` export. They load on first use, so that `recsys --help` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recsys.errors import UserError
from recsys.fbgemm_compat import import_hook

if TYPE_CHECKING:
    from recsys.app import train
    from recsys.embedding import TableOptions
    from recsys.serving import Scorer
    from recsys.sharding import Cluster, ShardedTables
    from recsys.sharding.parallel import plan, shard
    from recsys.training.custom_loops import load, save

__all__ = [
    "Cluster",
    "Scorer",
    "ShardedTables",
    "TableOptions",
    "UserError",
    "load",
    "plan",
    "save",
    "shard",
    "train",
]

_HOMES = {
    "Cluster": "recsys.sharding",
    "Scorer": "recsys.serving",
    "ShardedTables": "recsys.sharding",
    "TableOptions": "recsys.embedding",
    "load": "recsys.training.custom_loops",
    "plan": "recsys.sharding.parallel",
    "save": "recsys.training.custom_loops",
    "shard": "recsys.sharding.parallel",
    "train": "recsys.app",
}

import_hook.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in ("optim", "embedding", "data", "models"):
        return importlib.import_module(f"recsys.{name}")
    raise AttributeError(f"module 'recsys' has no attribute {name!r}")
