"""FinalNet's layer after its matrix product, which a CPU trains in two passes each way."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from recsys.batch import Batch
from recsys.kernels.memory import doubles, floats, record_in, take_ticket
from recsys.kernels.simd import compiled, inline
from recsys.kernels.threads import ADDRESS_ONLY, record, run_on_threads
from recsys.models.layers.dropout import Dropout
from recsys.models.layers.norm import BatchNorm

_ROWS_PER_TASK = 128
_MEASURE, _ACTIVATE, _MEASURE_GRADIENT, _DIFFERENTIATE = range(4)
_JOB = record("next_task", "stage", "rows", "width", "x", "y", "grad", "columns", "target")
_job_at = record_in(numba.from_dtype(_JOB))


def activated_products(x: Tensor, norm: BatchNorm | None, dropout: Dropout, batch: Batch) -> Tensor:
    """`dropout(relu(norm(concat(a, a*b))))`, for the halves `a` and `b` of [B, width]."""
    fuses = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if norm is not None and fuses and norm.sees_all(x, batch):
        factors = dropout.factors(x, batch) if dropout.dropped_levels else torch.ones_like(x)
        return _FusedProducts.apply(x, norm.weight, norm.bias, norm, factors, dropout.kept_factor)
    a, b = x.chunk(2, dim=1)
    x = torch.cat([a, a * b], dim=1)
    return dropout(torch.relu_(x if norm is None else norm(x, batch)), batch)


class _FusedProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        norm: BatchNorm,
        factors: Tensor,
        kept_factor: float,
    ) -> Tensor:
        """The result is written over dropout's `factors`."""
        x, y = x.contiguous(), factors.detach().contiguous()
        mean, square = _means(_MEASURE, x)
        var = (square - mean * mean).clamp(min=0).float()
        mean, scale = mean.float(), torch.rsqrt(var + norm.eps)
        norm.note(mean, var * len(x) / (len(x) - 1))
        _run(_ACTIVATE, x, y, columns=torch.stack([mean, scale * weight, bias]))
        ctx.save_for_backward(x, y, weight, mean, scale)
        ctx.kept_factor = kept_factor
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, mean, scale = ctx.saved_tensors
        given = {"y": y, "grad": grad.contiguous()}
        # A unit passes its gradient on exactly where its output is above zero.
        level, slope = _means(_MEASURE_GRADIENT, x, columns=mean, **given).float()
        gain = ctx.kept_factor * scale * weight
        columns, x_grad = torch.stack([mean, gain, level, slope * scale**2]), torch.empty_like(x)
        _run(_DIFFERENTIATE, x, x_grad, columns=columns, **given)
        total = ctx.kept_factor * len(x)
        return x_grad, total * slope * scale, total * level, None, None, None


def _means(stage: int, x: Tensor, **arrays: Tensor) -> Tensor:
    """[2, width] in float64. Each task has its own sums, so threads don't change the result."""
    sums = x.new_zeros(-(-len(x) // _ROWS_PER_TASK), 2, x.shape[1], dtype=torch.float64)
    _run(stage, x, sums, **arrays)
    return sums.sum(0) / len(x)


def _run(stage: int, x: Tensor, target: Tensor, **arrays: Tensor) -> None:
    job = np.zeros(1, _JOB)
    job["stage"], (job["rows"], job["width"]) = stage, x.shape
    for name, array in {"x": x, "target": target, **arrays}.items():
        job[name] = array.data_ptr()
    threads = min(torch.get_num_threads(), len(x) // _ROWS_PER_TASK)
    run_on_threads(compiled(_take_tasks, ADDRESS_ONLY), job.ctypes.data, threads)


def _take_tasks(address: int) -> None:
    job = _job_at(address, 0)
    width, half = job.width, job.width // 2
    while True:
        task = take_ticket(address)
        if task * _ROWS_PER_TASK >= job.rows:
            return
        sums = job.target + 16 * width * task
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.rows)):
            at = 4 * width * row
            a, b = floats(job.x + at), floats(job.x + at + 4 * half)
            if job.stage == _DIFFERENTIATE:
                _differentiate(job, a, b, at)
                continue
            for first in (0, half):
                if job.stage == _MEASURE:
                    _measure(job, a, b, first, sums)
                elif job.stage == _ACTIVATE:
                    _activate(job, a, b, first, at)
                else:
                    _measure_gradient(job, a, b, first, at, sums)


@inline
def _column(job: Any, line: int, first: int) -> Any:
    return floats(job.columns + 4 * (line * job.width + first))


@inline
def _measure(job: Any, a: Any, b: Any, first: int, sums: int) -> None:
    values, squares = doubles(sums + 8 * first), doubles(sums + 8 * (job.width + first))
    for j in range(job.width // 2):
        value = np.float64(a[j] * b[j] if first else a[j])
        values[j] += value
        squares[j] += value * value


@inline
def _activate(job: Any, a: Any, b: Any, first: int, at: int) -> None:
    mean, gain, bias = _column(job, 0, first), _column(job, 1, first), _column(job, 2, first)
    y = floats(job.target + at + 4 * first)
    for j in range(job.width // 2):
        value = ((a[j] * b[j] if first else a[j]) - mean[j]) * gain[j] + bias[j]
        y[j] *= np.float32(0) if value <= 0 else value  # In this order, a NaN stays one.


@inline
def _measure_gradient(job: Any, a: Any, b: Any, first: int, at: int, sums: int) -> None:
    levels, slopes = doubles(sums + 8 * first), doubles(sums + 8 * (job.width + first))
    y, grad = floats(job.y + at + 4 * first), floats(job.grad + at + 4 * first)
    mean = _column(job, 0, first)
    for j in range(job.width // 2):
        passed = grad[j] * np.float32(y[j] > 0)
        levels[j] += passed
        slopes[j] += passed * ((a[j] * b[j] if first else a[j]) - mean[j])


@inline
def _differentiate(job: Any, a: Any, b: Any, at: int) -> None:
    half = job.width // 2
    for first in (0, half):
        mean, gain = _column(job, 0, first), _column(job, 1, first)
        level, slope = _column(job, 2, first), _column(job, 3, first)
        y, grad = floats(job.y + at + 4 * first), floats(job.grad + at + 4 * first)
        out = floats(job.target + at + 4 * first)
        for j in range(half):
            centred = (a[j] * b[j] if first else a[j]) - mean[j]
            out[j] = gain[j] * (grad[j] * np.float32(y[j] > 0) - level[j] - centred * slope[j])
    for_a, for_b = floats(job.target + at), floats(job.target + at + 4 * half)
    for j in range(half):
        of_product = for_b[j]
        for_a[j] += of_product * b[j]
        for_b[j] = of_product * a[j]
