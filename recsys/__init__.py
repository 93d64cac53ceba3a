"""Train recommendation models whose embedding tables are sharded over ranks.

The public interface is these names and those that `optim`, `embedding`, `data`, `models` and
`models.layers` export. They load on first use, so that `recsys --help` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recsys.errors import UserError
from recsys.fbgemm_compat import import_hook
from recsys.lazy import on_first_use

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

_exported = on_first_use(
    __name__,
    {
        "app": ["train"],
        "embedding": ["TableOptions"],
        "serving": ["Scorer"],
        "sharding": ["Cluster", "ShardedTables"],
        "sharding.parallel": ["plan", "shard"],
        "training.custom_loops": ["load", "save"],
    },
)

import_hook.install()


def __getattr__(name: str) -> Any:
    if name in ("optim", "embedding", "data", "models"):
        return importlib.import_module(f"recsys.{name}")
    return _exported(name)
