"""`trainer.precision`: the arithmetic of the dense model, within a training step alone."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from recsys.errors import require


class Precision:
    """Sets fp32, TF32 or bf16 for the dense model's forward and backward."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        if name == "tf32":
            obstacle = _tf32_obstacle(device)
            require(not obstacle, "trainer.precision", name, f"{obstacle}. Use fp32 or bf16.")

    def forward(self) -> AbstractContextManager[Any]:
        if self._name == "tf32":
            return _tf32()
        return torch.autocast(self._device.type, torch.bfloat16, self._name == "bf16")

    def backward(self) -> AbstractContextManager[Any]:
        return _tf32() if self._name == "tf32" else nullcontext()


def _tf32_obstacle(device: torch.device) -> str:
    if device.type != "cuda":
        return "needs CUDA"
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return f"needs a GPU of sm_80 or newer, and {gpu.name} is sm_{gpu.major}{gpu.minor}"
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "is switched off by NVIDIA_TF32_OVERRIDE=0"
    return ""


@contextmanager
def _tf32() -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before
