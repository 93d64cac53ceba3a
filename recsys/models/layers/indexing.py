"""Taking and summing rows by index, with sums in a fixed order on every device.

On CUDA, `index_add_` and the gradient of `index_select` add atomically, so that two runs differ,
while plain indexing sorts first. On a CPU it is the other way round.
"""

import torch
from torch import Tensor

_MOST_COPIES = 1024


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, where `rows` is flat and may repeat."""
    if not (values.is_cuda and values.requires_grad):
        return values.index_select(0, rows)
    # One warp adds up all uses of a row, so those of a small table are spread over copies of it.
    copies = min(len(rows) // max(1, len(values)), _MOST_COPIES)
    if copies > 1:
        rows = rows + torch.arange(len(rows), device=rows.device) % copies * len(values)
        values = values.expand(copies, *values.shape).flatten(0, 1)
    return values[rows]


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Add each of `values` to its row of `total`, in place."""
    if total.is_cuda:
        return total.index_put_((rows,), values, accumulate=True)
    return total.index_add_(0, rows, values)
