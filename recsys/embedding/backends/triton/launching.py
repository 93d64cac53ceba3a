"""How work is cut into tiles, and starting a kernel on them."""

from typing import Any

import numpy as np
import torch
import triton

from recsys.errors import UserError

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter's time goes by the number of tiles, more than their size.
# No result depends on these.
VALUES_PER_TILE = 1 << 16 if INTERPRETED else 1024
ROWS_PER_TILE = 4096 if INTERPRETED else 128
TOGETHER = 1 if INTERPRETED else 4
"""How many loads a loop starts before it waits for the first."""


def require_runnable(device: torch.device) -> None:
    if device.type == "cpu" and not INTERPRETED:
        raise UserError(
            "backend=triton needs a GPU. Without one, use backend=auto, or set the environment "
            "variable TRITON_INTERPRET=1 to run its kernels slowly in Triton's interpreter."
        )
    if device.type == "cuda" and INTERPRETED and torch.backends.cuda.is_built():
        raise UserError(
            "Triton's interpreter can't reach tables on a GPU. Unset the environment variable "
            "TRITON_INTERPRET, or use device=cpu."
        )


def tile_for(padded: int) -> int:
    return max(1, min(ROWS_PER_TILE, VALUES_PER_TILE // padded))


def launch(kernel: Any, items: int, padded: int, *arguments: Any, **constants: Any) -> None:
    """On `items` rows of `padded` values. The first argument is a tensor on the device."""
    if not items:
        return
    tile, warps = tile_for(padded), min(16, max(4, padded // 256))
    if INTERPRETED:
        tile = min(tile, triton.next_power_of_2(items))
    # The interpreter computes masked-out rows too, with NumPy, which would warn of their 0 / 0.
    with torch.cuda.device_of(arguments[0]), np.errstate(all="ignore"):
        kernel[triton.cdiv(items, tile),](*arguments, **constants, tile=tile, num_warps=warps)
