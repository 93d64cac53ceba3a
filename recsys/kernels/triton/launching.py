"""Starting a Triton kernel."""

from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
VALUES_AT_ONCE = 1 << 16 if INTERPRETED else 1024
"""Of a kernel that passes over a matrix. The interpreter's time goes by the number of tiles."""


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue the kernel on the device of its first argument."""
    # The interpreter computes masked-out rows too, with NumPy, which would warn of their 0 / 0.
    with torch.cuda.device_of(arguments[0]), np.errstate(all="ignore"):
        kernel[grid](*arguments, **constants)
