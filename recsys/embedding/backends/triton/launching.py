"""How work is cut into tiles, and starting a kernel on them."""

from typing import Any

import torch
import triton

from recsys.errors import UserError
from recsys.kernels.triton.launching import INTERPRETED, start

# The interpreter's time goes by the number of tiles, more than their size.
VALUES_PER_TILE = 1 << 16 if INTERPRETED else 128
ROWS_PER_TILE = 4096 if INTERPRETED else 32
IDS_PER_TILE = 4096 if INTERPRETED else 128
VALUES_PER_WARP = 256
"""A tile of rows is one warp's, unless a single row has more values than this.

Triton lays [rows, 1] tensors out otherwise than the rows themselves. Between warps, each
conversion costs a trip through shared memory and two barriers.
"""
TOGETHER = 1 if INTERPRETED else 4
"""How many loads a loop starts before it waits for the first."""


def require_runnable(device: torch.device) -> None:
    """Refuse a device that Triton's kernels can't run on in this process."""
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


def tile_for(width: int) -> int:
    """The rows of a tile."""
    rows = min(ROWS_PER_TILE, VALUES_PER_TILE // triton.next_power_of_2(width))
    # Rows of 3 values have no vector load, and a lane for each would cost barriers even in a warp.
    return max(1, rows // 2 if width == 3 else rows)


def launch(kernel: Any, items: int, width: int | None, *arguments: Any, **constants: Any) -> None:
    """On `items` rows of `width` values, or with None on as many ids.

    The first argument is a tensor on the device.
    """
    if not items:
        return
    tile, warps = IDS_PER_TILE, 4
    if width is not None:
        tile = tile_for(width)
        warps = min(16, max(1, tile * triton.next_power_of_2(width) // VALUES_PER_WARP))
    if INTERPRETED:
        tile = min(tile, triton.next_power_of_2(items))
    # With fused multiply-adds, a result's rounding would follow the compiler's choices.
    options = {"tile": tile, "num_warps": warps, "enable_fp_fusion": False}
    start(kernel, (triton.cdiv(items, tile),), *arguments, **constants, **options)
