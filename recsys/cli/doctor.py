"""`recsys doctor`: try, in a few seconds, each thing that training rests on."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

from recsys.cli import gpus, installation
from recsys.errors import UserError

_PATIENCE = timedelta(seconds=20)


def examine() -> tuple[str, bool]:
    """A line for each check, and whether all passed. Under torchrun, all ranks must call."""
    checks: dict[str, Callable[[], str]] = {
        "python": lambda: f"{platform.python_version()} on {platform.platform(terse=True)}",
        "recsys": lambda: installation.installed("recsys") or "",
        **{name: partial(_version, name) for name in installation.MATCHED_SET},
        "kernels": _kernels,
        "devices": _devices,
        "collective": _collective,
    }
    lines, healthy = [], True
    for name, check in checks.items():
        try:
            lines.append(f"ok      {name:<11} {check()}")
        except Exception as error:  # Whatever goes wrong is this command's finding.
            lines.append(f"FAILED  {name:<11} {error}")
            healthy = False
    return "\n".join(lines), healthy


def _version(name: str) -> str:
    found = installation.installed(name)
    if not installation.is_as_pinned(name):
        raise UserError(f"needs {installation.pinned()[name]}, found {found}: {installation.fix()}")
    return str(found)


def _kernels() -> str:
    installation.require_torchrec()
    import numba
    import torch

    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2]))
    if offsets.tolist() != [0, 1, 3] or numba.njit(lambda x: x + 1)(1) != 2:
        raise UserError("a test kernel gave a wrong answer")
    return f"FBGEMM loads and Numba {numba.__version__} compiles"


def _devices() -> str:
    import psutil
    import torch

    host = f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB of RAM"
    usable, known_wheel = torch.cuda.is_available(), installation.has_pypi_fbgemm()
    # NVIDIA's compatibility package lets an older driver run a newer CUDA.
    runs_its_cuda = usable and int((torch.version.cuda or "0").partition(".")[0]) >= gpus.CUDA
    if known_wheel and not runs_its_cuda and (obstacle := gpus.driver_obstacle()):
        raise UserError(obstacle)
    if not usable:
        if installation.has_nvidia_gpu():
            raise UserError(f"there is a GPU that torch cannot use. Try: {installation.fix()}")
        return f"{host}, no GPU"
    if installation.installed("fbgemm-gpu-cpu"):
        raise UserError(f"there is a GPU, but FBGEMM is the CPU build. Run: {installation.fix()}")
    found = [host]
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        if known_wheel and (obstacle := gpus.architecture_obstacle(gpu.name, gpu.major, gpu.minor)):
            raise UserError(obstacle)
        found.append(f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB)")
    found.append(f"driver {gpus.driver_version() or 'unknown'}")
    if not known_wheel:
        found.append("not checked against this build of FBGEMM")
    return ", ".join(found)


def _collective() -> str:
    import torch
    import torch.distributed as dist

    from recsys import comm

    device = comm.start()
    ranks = comm.world_size()
    if ranks == 1 and device.type == "cpu":
        return _collective_between_threads()
    received = torch.empty(ranks, device=device)
    dist.all_to_all_single(received, torch.full_like(received, comm.rank()))
    if received.tolist() != list(range(ranks)):
        raise UserError(f"all-to-all gave {received.tolist()}")
    found = f"all-to-all over {ranks} ranks ({dist.get_backend()})"
    if device.type == "cpu":
        return found
    try:
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo", timeout=_PATIENCE))
    except RuntimeError as error:
        raise UserError(
            f"the GPUs reach each other, but their hosts don't over gloo ({error}). "
            "Set GLOO_SOCKET_IFNAME to the network interface between the machines."
        ) from None
    return f"{found}, and all-reduce between their hosts (gloo)"


def _collective_between_threads() -> str:
    """Two gloo ranks in this process: the same sockets as under torchrun, without its start-up."""
    import torch
    import torch.distributed as dist

    store = dist.HashStore()

    def add_up(rank: int) -> float:
        group: Any = dist.ProcessGroupGloo(store, rank, 2, _PATIENCE)
        value = torch.tensor([rank + 1.0])
        group.allreduce([value]).wait()
        return value.item()

    with ThreadPoolExecutor(2) as pool:
        sums = list(pool.map(add_up, range(2)))
    if sums != [3, 3]:
        raise UserError(f"all-reduce of 1 and 2 gave {sums}")
    return "all-reduce over 2 local ranks (gloo)"
