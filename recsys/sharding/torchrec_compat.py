"""Every private name of TorchRec that recsys uses, and what differs between its releases.

A name that is missing raises. A default in its place could misroute ids in silence.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchrec
from torch import Tensor, nn
from torchrec.distributed import dist_data
from torchrec.distributed.planner import Topology
from torchrec.distributed.types import Awaitable
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from recsys.errors import UserError

_BY_ROW_WITHIN_NODES = ("table_row_wise", "grid_shard")
_BY_ROW = ("row_wise", *_BY_ROW_WITHIN_NODES)


class InputDistLayout(NamedTuple):
    """How a sharding's `input_dist` deals features to ranks."""

    splits: list[int]
    """How many features, or (bucket, feature) pairs, each rank gets."""
    nodes: int
    block_sizes: Tensor | None
    """[features]: the rows of a full shard, where tables are split by row."""
    order: Tensor | None
    """The (bucket, feature) pairs by rank, where they are split within nodes."""


class Deferred(Awaitable):
    """A function as the awaitable that TorchRec's pipelines drive."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()


def input_dist_layout(sharding: Any, sharding_type: str) -> InputDistLayout:
    """The layout of the id exchange that TorchRec would make for `sharding`."""
    stock = sharding.create_input_dist()
    by_row, within_nodes = sharding_type in _BY_ROW, sharding_type in _BY_ROW_WITHIN_NODES
    return InputDistLayout(
        _private(_private(stock, "_dist"), "_splits"),
        _private(_private(stock, "_dist"), "_stagger"),
        _private(stock, "_feature_block_sizes_tensor").long() if by_row else None,
        _private(stock, "_sf_staggered_shuffle_tensor") if within_nodes else None,
    )


def local_shards(sharding: Any, rank: int) -> list[Any]:
    """The `ShardedEmbeddingTable`s of `rank`, in the order of their features."""
    groups = _private(sharding, "_grouped_embedding_configs_per_rank")[rank]
    return [shard for group in groups for shard in group.embedding_tables]


def regrouping(
    features: int, ranks: int, nodes: int, device: torch.device, batch_sizes: list[int] | None
) -> Tensor | None:
    """The permutation that turns ids that arrive rank by rank into feature by feature."""
    return _private(dist_data, "_get_recat")(features, ranks, nodes, device, batch_sizes)


def dense_module(parallel: nn.Module) -> nn.Module:
    """What a `DistributedModelParallel` wraps: a `DistributedDataParallel`, or the model."""
    return _private(parallel, "_dmp_wrapped_module")


def inner_optimizer(wrapper: Any) -> torch.optim.Optimizer:
    """The optimizer in a `KeyedOptimizerWrapper` or an `OptimizerWrapper`."""
    return _private(wrapper, "_optimizer")


def warmup_key(wrapper: Any) -> Tensor:
    """The key under which a `WarmupOptimizer` keeps its own state."""
    return _private(wrapper, "_warmup_param")


def has_optimizer_in_backward(weight: nn.Parameter) -> bool:
    """Whether `apply_optimizer_in_backward` was called on `weight`."""
    return _mark_of_optimizer_in_backward() in vars(weight)


def topology(*arguments: Any) -> Topology:
    """A `Topology`, without the notice that TorchRec logs from 1.7 on if one is built by hand."""
    quiet = "created_by_factory" in inspect.signature(Topology).parameters
    return Topology(*arguments, **({"created_by_factory": True} if quiet else {}))


@functools.cache
def _mark_of_optimizer_in_backward() -> str:
    """Most weights lack it, so only one that is known to be marked can show that it was renamed."""
    marked, name = nn.Parameter(torch.zeros(1)), "_optimizer_classes"
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        apply_optimizer_in_backward(torch.optim.SGD, [marked], {"lr": 1.0})
    _private(marked, name)
    return name


def _private(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise UserError(
            f"TorchRec {torchrec.__version__} has no {type(owner).__name__}.{name}, which recsys "
            "needs. `recsys doctor` prints the command that installs a supported release."
        ) from None
