"""Taking and summing rows by index, with sums in a fixed order on every device.

On CUDA, `index_add_` and the gradient of `index_select` add atomically, so that two runs differ,
while plain indexing sorts first. On a CPU it is the other way round.
"""

from torch import Tensor


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, where `rows` is flat and may repeat."""
    if values.is_cuda and values.requires_grad:
        return values[rows]
    return values.index_select(0, rows)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Add each of `values` to its row of `total`, in place."""
    if total.is_cuda:
        return total.index_put_((rows,), values, accumulate=True)
    return total.index_add_(0, rows, values)
