"""Joining the process group, and taking a device."""

import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist

from recsys.distributed.ranks import local_world_size
from recsys.errors import UserError, require_one_of
from recsys.fbgemm_compat import library

_NCCL_FAILED = "exception_dump"
"""A failing NCCL group sets this key beneath all prefixes, and any group that finds it ends."""

SHARE_GPUS = "RECSYS_SHARE_GPUS"
"""The environment variable that lets ranks share GPUs. It names their backend: gloo or nccl."""


def start(device_type: str = "auto") -> torch.device:
    """Join torchrun's group, or make one of a single rank, and return this rank's device.

    Calling it again keeps the group. All ranks must call.
    """
    if device_type == "auto":
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device, backend = take_gpu()
        library.obstacle("cuda")  # Where FBGEMM has no code for this GPU, ours goes in its place.
    if not dist.is_initialized():
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            store, index, size = next(dist.rendezvous("env://"))
            store = _store_of_this_attempt(store, index, size)
            dist.init_process_group(backend, store=store, rank=index, world_size=size)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        _share_cores()
    return device


def take_gpu() -> tuple[torch.device, str]:
    """Make this rank's GPU the current one, and return it with the backend for its group."""
    gpus, ranks, sharing = torch.cuda.device_count(), local_world_size(), os.environ.get(SHARE_GPUS)
    if sharing:
        require_one_of(SHARE_GPUS, sharing, ("gloo", "nccl"))
    if gpus < (1 if sharing else ranks):
        share = f" To test on fewer GPUs, set {SHARE_GPUS}=gloo." if gpus else ""
        raise UserError(
            f"device=cuda needs a GPU for each of this machine's {ranks} ranks, "
            f"but torch sees {gpus}. Use fewer ranks, or device=cpu.{share}"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    if sharing == "nccl" and gpus < ranks:
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        os.environ["NCCL_HOSTID"] = f"recsys-rank-{os.environ.get('RANK', 0)}"
        if os.environ.get("WORLD_SIZE") == str(ranks):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return device, sharing or "nccl"


def ranks_per_gpu() -> int:
    """Return the most ranks that one of this machine's GPUs serves."""
    if not os.environ.get(SHARE_GPUS):
        return 1
    return -(-local_world_size() // torch.cuda.device_count())


def joined_device() -> torch.device:
    """Return the device of a process group that the caller may have started."""
    shares = os.environ.get(SHARE_GPUS) and torch.cuda.is_available()
    if shares or "nccl" in dist.get_backend():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _store_of_this_attempt(store: Any, index: int, size: int) -> dist.Store:
    """A fresh corner of torchrun's store, which outlives restarts and holds dead ranks' addresses.

    Machines disagree on the restart count, so rank 0 names the corner, in reply to each rank's
    new greeting. Replies to the greetings of dead ranks are never read.
    """
    token = uuid.uuid4().hex
    if index:
        store.set(f"recsys/greeting/{index}", token)
        token = store.get(f"recsys/reply/{token}").decode()
        store.add(f"recsys/joined/{token}", 1)
        store.wait([f"recsys/cleared/{token}"])
    else:
        deadline = time.monotonic() + store.timeout.total_seconds()
        greetings = [f"recsys/greeting/{other}" for other in range(1, size)]
        while store.add(f"recsys/joined/{token}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all {size} ranks joined within {store.timeout}")
            replies = [f"recsys/reply/{name.decode()}" for name in store.multi_get(greetings)]
            store.multi_set(replies, [token] * len(replies))
            time.sleep(0.01)
        # Only now is no rank of the last attempt left to set it again.
        _beneath_prefixes(store).delete_key(_NCCL_FAILED)
        store.set(f"recsys/cleared/{token}", "")
    return dist.PrefixStore(token, store)


def _beneath_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _share_cores() -> None:
    """Split the machine's cores between its ranks, unless the user chose a number."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets 1 by itself whenever it starts several ranks on a machine.
    if chosen is None or (chosen == "1" and local_world_size() > 1):
        from joblib import cpu_count  # It knows of a container's quota.

        torch.set_num_threads(max(1, cpu_count() // local_world_size()))
