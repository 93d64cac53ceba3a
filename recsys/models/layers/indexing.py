"""Taking and summing rows by index, with sums in a fixed order on every device.

On CUDA, `index_add_` and the gradient of `index_select` add atomically, so that two runs differ,
while plain indexing sorts first. On a CPU it is the other way round. `torch.compile` would make
atomic sums of both, so it gets an operator that it can't see into.
"""

from typing import Any

import torch
from torch import Tensor

_MOST_COPIES = 1024


def is_compiled() -> bool:
    """Whether `torch.compile` is tracing, and not for an export."""
    return torch.compiler.is_compiling() and not _is_exporting()


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, since in torch 2.11 the tracer always answers yes."""
    return torch.compiler.is_exporting()


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, where `rows` is flat and may repeat."""
    if values.requires_grad and (values.is_cuda or is_compiled()):
        return _TakeRows.apply(values, rows)
    return values.index_select(0, rows)


def sum_rows(values: Tensor, rows: Tensor, count: int, spread: bool = False) -> Tensor:
    """[count, ...]: each of `values` added to its row. `spread` suits rows with very many."""
    return (_opaque_sum if is_compiled() else _sum)(values, rows, count, spread)


def _sum(values: Tensor, rows: Tensor, count: int, spread: bool) -> Tensor:
    if not values.is_cuda:
        return values.new_zeros(count, *values.shape[1:]).index_add_(0, rows, values)
    # One warp adds up all uses of a row, so those of a small table are spread over copies of it.
    copies = max(1, min(len(rows) // max(1, count), _MOST_COPIES) * spread)
    if copies == 1:
        return values.new_zeros(count, *values.shape[1:]).index_put_((rows,), values, True)
    total = values.new_zeros(copies, count, *values.shape[1:])
    copy = torch.arange(len(rows), device=rows.device) % copies
    return total.index_put_((copy, rows), values, accumulate=True).sum(0)


_opaque_sum = torch.library.custom_op("recsys::sum_rows", _sum, mutates_args=())
_opaque_sum.register_fake(lambda values, _, count, __: values.new_empty(count, *values.shape[1:]))
_opaque_sum.register_autograd(
    lambda ctx, grad: (grad.index_select(0, *ctx.saved_tensors), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = values.shape[0]
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_rows(grad, ctx.saved_tensors[0], ctx.count, spread=True), None
