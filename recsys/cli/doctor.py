"""`recsys doctor`: try, in a few seconds, each thing that training rests on."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

from recsys.cli import installation
from recsys.errors import UserError

_PATIENCE = timedelta(seconds=20)


class _MendableError(UserError):
    """A failed check that installing the matching set mends."""


class _LimitationError(UserError):
    """Something is missing that training can do without."""

    def __init__(self, message: str, mendable: bool) -> None:
        super().__init__(message)
        self.mendable = mendable


def examine() -> tuple[str, bool]:
    """Run the checks, and return a line for each and whether all passed. All ranks must call."""
    checks: dict[str, Callable[[], str]] = {
        "python": lambda: f"{platform.python_version()} on {platform.platform(terse=True)}",
        "recsys": installation.version,
        **{name: partial(_version, name) for name in installation.found_versions()},
        "devices": _devices,
        "collective": _collective,
        "kernels": _kernels,
        "library": _fbgemm_library,
    }
    lines, healthy, mendable = [], True, False
    for name, check in checks.items():
        try:
            lines.append(f"ok      {name:<11} {check()}")
        except _LimitationError as limitation:
            lines.append(f"note    {name:<11} {limitation}")
            mendable |= limitation.mendable
        except Exception as error:  # Whatever goes wrong is this command's finding.
            lines.append(f"FAILED  {name:<11} {error}")
            healthy, mendable = False, mendable or isinstance(error, _MendableError)
    if mendable:
        lines += ["", "To install a matching set, run:", "", f"  {installation.fix()}"]
    return "\n".join(lines), healthy


def _version(name: str) -> str:
    if problem := installation.mismatches()[name]:
        raise _MendableError(problem)
    return str(installation.found_versions()[name])


def _kernels() -> str:
    """TorchRec's operators, and a compiled kernel on this rank's device."""
    try:
        installation.require_torchrec()
    except UserError as error:
        raise _MendableError(" ".join(str(error).splitlines()[:2])) from None
    import numba
    import torch

    device = "cuda" if _on_gpu() else "cpu"
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2], device=device))
    if offsets.tolist() != [0, 1, 3] or numba.njit(lambda x: x + 1)(1) != 2:
        raise UserError("a test kernel gave a wrong answer")
    found = f"TorchRec's operators run, and Numba {numba.__version__} compiles"
    return found if device == "cpu" else f"{found}, as does Triton {_triton()}"


def _triton() -> str:
    import torch
    import triton

    from recsys.embedding import TableOptions
    from recsys.embedding.backends import trial
    from recsys.embedding.backends.backend import Site
    from recsys.embedding.backends.triton.driver import TritonBackend
    from recsys.embedding.init.policy import Region
    from recsys.embedding.spec import ShardSpec

    spec = ShardSpec(Region("trial", (1, 16), range(1), range(16)), TableOptions(), "cuda")
    device = torch.device("cuda", torch.cuda.current_device())
    trial.compare(TritonBackend, spec, True, Site(device))
    return str(triton.__version__)


def _fbgemm_library() -> str:
    if not (obstacle := _fbgemm_obstacle()):
        return "FBGEMM's own kernels run"
    has_cuda_build = not installation.installed("fbgemm-gpu-cpu")
    raise _LimitationError(
        f"{obstacle}. Only backend=fbgemm and a GPU's managed placements need its kernels",
        # No other wheel helps where the CUDA build is in place, and doesn't suit the GPU.
        mendable=has_cuda_build != (installation.fbgemm_build() == "cuda") or not _on_gpu(),
    )


def _fbgemm_obstacle() -> str:
    from recsys.fbgemm_compat import library

    return library.obstacle("cuda" if _on_gpu() else "cpu")


def _on_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _devices() -> str:
    import psutil
    import torch

    host = f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB of RAM"
    if not _on_gpu() and not installation.has_nvidia_gpu():
        return f"{host}, no GPU"
    answer = installation.ask_driver("--query-gpu=driver_version", "--format=csv,noheader")
    driver = next((word for word in (answer or "").split() if word[0].isdigit()), "unknown")
    if not _on_gpu() and torch.version.cuda is None:
        raise _MendableError("there is a GPU, but torch is the CPU build")
    if not _on_gpu():
        raise UserError(
            f"torch is built for CUDA {torch.version.cuda}, and sees no GPU with driver {driver}. "
            "Check CUDA_VISIBLE_DEVICES, update the driver, or install torch for an older CUDA."
        )
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    named = [f"{it.name} (sm_{it.major}{it.minor}, {it.total_memory / 1e9:.0f} GB)" for it in gpus]
    return ", ".join([host, *named, f"driver {driver}"])


def _collective() -> str:
    import torch
    import torch.distributed as dist

    from recsys import distributed

    device = distributed.start()
    ranks = distributed.world_size()
    if ranks == 1 and device.type == "cpu":
        return _collective_between_threads()
    received = torch.empty(ranks, device=device)
    dist.all_to_all_single(received, torch.full_like(received, distributed.rank()))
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
