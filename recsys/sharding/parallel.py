"""From a single-device model to a `DistributedModelParallel`."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper

from recsys import distributed
from recsys.embedding import TableOptions
from recsys.errors import UserError, require, require_one_of
from recsys.sharding import preserving
from recsys.sharding.cluster import Cluster, format_bytes
from recsys.sharding.declared import assign_options
from recsys.sharding.noise import quietly
from recsys.sharding.plan import Plan, make_plan
from recsys.sharding.precision import average_in_fp16
from recsys.sharding.sharder import make_sharders
from recsys.sharding.torchrec_compat import dense_module


def plan(
    model: nn.Module,
    default: TableOptions | None = None,
    tables: Mapping[str, TableOptions] | None = None,
    *,
    cluster: Cluster | None = None,
    batch_size: int = 1024,
    ids_per_bag: Mapping[str, float] | None = None,
) -> Plan:
    """Plan a model whose TorchRec collections are on the `meta` device. Nothing is allocated.

    `tables` gives single tables, by name or glob, options in the place of `default`. The global
    `batch_size` and `ids_per_bag` (by feature) only balance the work.

    Without a `cluster` the plan is for this job, and all ranks must call. It joins torchrun's
    group, or starts one of a single rank.
    """
    if cluster is None:
        cluster = distributed.gather_objects(Cluster.current(_join()))[0]
    options = assign_options(model, default or TableOptions(), tables or {})
    return make_plan(
        model, options, cluster=cluster, batch_size=batch_size, ids_per_bag=ids_per_bag
    )


def shard(
    model: nn.Module,
    default: TableOptions | None = None,
    tables: Mapping[str, TableOptions] | None = None,
    *,
    seed: int = 0,
) -> DistributedModelParallel:
    """`plan` for this job and apply it. `seed` decides the initial weights. All ranks must call."""
    planned = plan(model, default, tables)
    preserving.require_as_declared(model)
    sharded = apply_plan(model, planned, device=_join(), seed=seed)
    preserving.pass_on_freezing(sharded)
    preserving.refuse_training_in_eval_mode(sharded.module)
    return sharded


def _join() -> torch.device:
    return distributed.joined_device() if dist.is_initialized() else distributed.start()


def apply_plan(
    model: nn.Module,
    plan: Plan,
    *,
    device: torch.device,
    seed: int = 0,
    directory: Path | str = ".",
    comm_dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    blank: bool = False,
) -> DistributedModelParallel:
    """Swap `model`'s collections for sharded ones, and replicate the rest. All ranks must call.

    `comm_dtype` is the type in which vectors and gradients travel between GPUs. `blank` tables
    get no initial weights: load them, or call `ShardedTables.initialise`.
    """
    require_one_of("comm_dtype", comm_dtype, ("fp32", "bf16", "fp16"))
    require(
        comm_dtype == "fp32" or device.type == "cuda",
        "comm_dtype",
        comm_dtype,
        "needs CUDA. On a CPU use fp32.",
    )
    if (plan.cluster.world_size, plan.cluster.device) != (distributed.world_size(), device.type):
        raise UserError(
            f"The plan is for {plan.cluster.world_size} {plan.cluster.device} ranks, but this job "
            f"has {distributed.world_size()} on {device.type}."
        )
    preserving.require_replaceable(model)
    distributed.together(lambda: _check_disk_room(plan, Path(directory)))
    precision = CommType(comm_dtype)
    codecs = get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=device)
    with quietly():
        parallel = DistributedModelParallel(
            model,
            device=device,
            plan=plan.torchrec,
            sharders=make_sharders(plan.options, seed, directory, codecs, blank),
            init_data_parallel=distributed.world_size() > 1,
            data_parallel_wrapper=DefaultDataParallelWrapper(
                allreduce_comm_precision="bf16" if comm_dtype == "bf16" else None
            ),
        )
    dense = dense_module(parallel)
    if not isinstance(dense, DistributedDataParallel):
        dense.to(device)
    elif comm_dtype == "fp16":
        dense.register_comm_hook(dense.process_group, average_in_fp16)
    elif device.type == "cpu" and distributed.world_size() > 2:
        dense.register_comm_hook(None, _average_in_rank_order)
    return parallel


def _average_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """gloo's order of summing follows a value's place in its bucket, and DDP lays buckets out anew
    after a process's first step. A restarted run would then round differently.
    """
    values, ranks = bucket.buffer(), distributed.world_size()
    sizes = [len(part) for part in values.tensor_split(ranks)]
    mine = sizes[distributed.rank()]
    received = values.new_empty(ranks, mine)
    dist.all_to_all_single(received.view(-1), values, [mine] * ranks, sizes)
    mean = sum(received[1:], received[0]) / ranks
    work = dist.all_to_all_single(values, mean.repeat(ranks), sizes, [mine] * ranks, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def _check_disk_room(plan: Plan, default: Path) -> None:
    node = distributed.rank() // plan.cluster.node_size
    needed: Counter[Path] = Counter()
    for planned in plan.shards:
        if planned.rank // plan.cluster.node_size == node and "disk" in planned.bytes:
            folder = Path(plan.options[planned.table].placement.directory or default)
            needed[folder.expanduser()] += planned.bytes["disk"]
    for folder, size in needed.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(folder).free
        except OSError as error:
            raise UserError(
                f"placement.directory={folder}: {error.strerror}. "
                "Name a folder that you can write to."
            ) from None
        if size > free:
            raise UserError(
                f"The tables placed on disk need {format_bytes(size)} in {folder}, which has "
                f"{format_bytes(free)} free. Make room, or set placement.directory "
                "to another folder."
            )
