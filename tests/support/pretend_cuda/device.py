"""A pretend CUDA device for the CPU build of torch. Call `install` before importing torch."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock

_MEMORY = 80 << 30
_COMPILER = os.environ.get("CXX", "g++")

on_sync: list[Callable[[str], None]] = []
"""Each is called with the cause, in the thread that would wait, at every host synchronisation."""
pinned: dict[int, int] = {}
"""The bytes at each address that `cudaHostRegister` holds."""


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _report_sync(cause: bytes) -> None:
    for listener in on_sync:
        listener(cause.decode())


def install(devices: int = 1, fbgemm_has_cuda: bool = True) -> None:
    """Give this process `devices` CUDA devices. It cannot be undone."""
    if "torch" in sys.modules:
        # Importing torch looks its CUDA hooks up, once and for all.
        raise RuntimeError("install() must come before the first import of torch.")
    shim = ctypes.CDLL(str(_build()))
    shim.pretend_start(devices, _report_sync)
    # The operators that are there by now get CUDA kernels.
    importlib.import_module("fbgemm_gpu" if fbgemm_has_cuda else "torch")
    shim.pretend_register_operators()
    _patch_cuda(devices)
    _patch_storage()
    _patch_nccl()
    _patch_triton()
    # The kernels' arrays on the host: this device sees them at the host's own addresses.
    importlib.import_module("recsys.embedding.backends.triton.pinning").device_address = int


def obstacle() -> str:
    """Why this machine can't have the device, if it can't."""
    if (_torch_dir() / "lib" / "libtorch_cuda.so").exists():
        return "the pretend device needs the CPU build of torch"
    return "" if shutil.which(_COMPILER) else f"the pretend device needs {_COMPILER}"


def _torch_dir() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None, "torch is not installed"
    return Path(spec.origin).parent


def _build() -> Path:
    if reason := obstacle():
        raise RuntimeError(reason)
    torch_dir, source = _torch_dir(), Path(__file__).with_name("shim.cpp")
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch_dir}/include"]
    flags += [f"-L{torch_dir}/lib", f"-Wl,-rpath,{torch_dir}/lib", "-lc10", "-ltorch_cpu"]
    # The flags are in the key because they tie the library to one environment's torch.
    digest = hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretend_cuda"
    library = cache / f"shim-{importlib.metadata.version('torch')}-{digest}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):  # Test workers start together.
        if not library.exists():
            partial = library.with_suffix(".partial")
            subprocess.run([_COMPILER, source, *flags, "-o", partial], check=True)
            partial.rename(library)
    return library


def _patch_cuda(devices: int) -> None:
    """`torch.cuda`'s bindings are not in this build, but the generic ones reach the shim."""
    import torch
    from torch import accelerator

    def index(device: Any) -> int:
        return torch.cuda._get_device_index(device, optional=True)

    def exchange(new: int) -> int:
        return -1 if new < 0 else torch._C._accelerator_exchangeDevice(new)

    class Stream(torch.Stream):
        def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
            return super().__new__(cls, torch.device("cuda", index(device)), priority=priority)

    class Event(torch.Event):
        def __new__(cls, *_args: Any, **_options: Any) -> "Event":
            return super().__new__(cls, "cuda")

    properties = SimpleNamespace(
        name="Pretend GPU", total_memory=_MEMORY, major=8, minor=0, multi_processor_count=108
    )

    def pin(address: int, size: int, flags: int) -> int:
        assert address not in pinned and size > 0
        pinned[address] = size
        return 0

    runtime = SimpleNamespace(cudaHostRegister=pin, cudaHostUnregister=pinned.pop)
    vars(torch._C).update(
        _cuda_getDevice=accelerator.current_device_index,
        _cuda_setDevice=accelerator.set_device_index,
        _cuda_synchronize=accelerator.synchronize,
        _cuda_memoryStats=lambda device: {},
        _cuda_emptyCache=lambda: None,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=exchange,
        _maybe_exchange_device=lambda new: exchange(new),
        is_available=lambda: True,
        cudart=lambda: runtime,
        device_count=lambda: devices,
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        default_stream=Stream,
        stream=lambda stream: nullcontext(),
        # The CPU's kernels draw from the CPU's generator.
        default_generators=(torch.default_generator,) * devices,
    )


def _patch_storage() -> None:
    """This build's constructor knows no CUDA, and `deepcopy` and `torch.load` go through it."""
    import torch

    original = torch.UntypedStorage.__new__

    def new(cls: Any, *args: Any, **options: Any) -> Any:
        if (device := torch.device(options.get("device") or "cpu")).type == "cuda":
            return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()
        return original(cls, *args, **options)

    torch.UntypedStorage.__new__ = new  # type: ignore[method-assign]


def _patch_nccl() -> None:
    """A group named nccl runs on gloo, and like the real one it refuses CPU tensors."""
    import torch.cuda.nccl
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    class ProcessGroupNCCL(dist.ProcessGroupGloo):
        Options: Any = SimpleNamespace

        def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
            super().__init__(store, rank, size, options._timeout)

    vars(c10d).update(
        _NCCL_AVAILABLE=True,
        ProcessGroupNCCL=ProcessGroupNCCL,
        default_pg_nccl_timeout=c10d.default_pg_timeout,
    )
    # DistributedDataParallel asks for both versions before it reduces in bf16.
    vars(torch.cuda.nccl).update(version=lambda: (2, 27, 0))
    torch.version.cuda = "12.8"


def _patch_triton() -> None:
    """The interpreter would copy a kernel's tensors to the host and back, which counts as waits."""
    import torch
    from triton.runtime.interpreter import GridExecutor

    def in_place(self: Any, args: Any, kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("A kernel was given a CPU tensor.")
        return args, kwargs

    GridExecutor._init_args_hst = in_place
    GridExecutor._restore_args_dev = lambda *_: None
