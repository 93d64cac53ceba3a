"""Arrays in RAM that the kernels read and write in place, across the bus."""

import ctypes
import weakref

import torch
from torch import Tensor

from recsys.embedding.allocation import huge_memory
from recsys.embedding.spec import ArraySpec
from recsys.errors import UserError

_PORTABLE_AND_MAPPED = 3


class PinnedArrays:
    """They stay pinned for as long as this object lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays: list[Tensor] = []
        self._on_gpu: dict[int, int] = {}
        self._last_use: torch.cuda.Event | None = None
        weakref.finalize(self, _unpin, self._arrays, device).atexit = False

    def allocate(self, array: ArraySpec) -> Tensor:
        # Not torch's pinned memory, which would round a table's size up to a power of two.
        zeros = torch.frombuffer(huge_memory(array.bytes), dtype=array.dtype).view(array.shape)
        cuda = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            error = cuda.cudaHostRegister(zeros.data_ptr(), array.bytes, _PORTABLE_AND_MAPPED)
        if int(error):
            raise UserError(
                f"Can't pin {array.bytes / 2**30:.2f} GiB of RAM for a table placed on the host: "
                f"{cuda.cudaGetErrorString(error)}. backend=portable needs no pinned table."
            )
        self._arrays.append(zeros)
        with torch.cuda.device(self._device):
            self._on_gpu[zeros.data_ptr()] = device_address(zeros.data_ptr())
        return zeros

    def address_of(self, array: Tensor) -> int:
        """Where a kernel finds `array`, whether it is one of these or on the device."""
        return self._on_gpu.get(array.data_ptr(), array.data_ptr())

    def note_use(self) -> None:
        """Call after starting a kernel that may reach the arrays."""
        if self._arrays:
            self._last_use = torch.cuda.Event()
            self._last_use.record(torch.cuda.current_stream(self._device))

    def settle(self) -> None:
        """Afterwards the host may use the arrays."""
        if self._last_use is not None and not self._last_use.query():
            self._last_use.synchronize()


def device_address(address: int) -> int:
    """Where the current GPU sees pinned memory. Under WSL2 that is not the host's address.

    torch has no binding for this call, so it goes to the driver.
    """
    found, ask = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2
    if error := ask(ctypes.byref(found), ctypes.c_void_p(address), 0):
        raise UserError(
            f"The GPU can't reach a table that is pinned on the host (CUDA driver error {error}). "
            "backend=portable needs no pinned table."
        )
    return found.value


def _unpin(arrays: list[Tensor], device: torch.device) -> None:
    if arrays:
        torch.cuda.synchronize(device)
    for array in arrays:
        torch.cuda.cudart().cudaHostUnregister(array.data_ptr())
