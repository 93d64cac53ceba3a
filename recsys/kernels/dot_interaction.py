"""DLRM's interaction on a CPU, in one pass each way over an example that stays in the cache.

With tensor operations, copying, indexing and the unused half of the products cost several times
the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.kernels.memory import floats, int64s, load, store, take_ticket
from recsys.kernels.simd import LANES, compiled, inline, totals, zeros
from recsys.kernels.threads import ADDRESS_ONLY, run_on_threads

_EXAMPLES_PER_TASK = 32
# A job is int64s: two counters, four sizes, the scratch memory, then (address, bytes from one row
# to the next) of the dense vectors, the fields, the result and the first two's gradients.
_ROWS, _COUNT, _WIDTH, _SCRATCH_SIZE, _SCRATCH = 2, 3, 4, 5, 6
_DENSE, _FIELDS, _RESULT, _DENSE_GRAD, _FIELDS_GRAD = 7, 9, 11, 13, 15


@inline
def _row(job: Any, matrix: int, row: int) -> int:
    return job[matrix] + row * job[matrix + 1]


@inline
def _copy(source: int, target: int, size: int) -> None:
    for at in range(0, size, 4 * LANES):
        store(target + at, load(zeros(LANES), source + at))


@inline
def _collect(job: Any, row: int, x: int) -> None:
    pitch = 4 * job[_WIDTH]
    _copy(_row(job, _DENSE, row), x, pitch)
    _copy(_row(job, _FIELDS, row), x + pitch, (job[_COUNT] - 1) * pitch)


@inline
def _eight_products(one: int, others: int, pitch: int) -> Any:
    a = b = c = d = e = f = g = h = zero = zeros(LANES)
    for at in range(0, pitch, 4 * LANES):
        x, y = load(zero, one + at), others + at
        a += x * load(zero, y)
        b += x * load(zero, y + pitch)
        c += x * load(zero, y + 2 * pitch)
        d += x * load(zero, y + 3 * pitch)
        e += x * load(zero, y + 4 * pitch)
        f += x * load(zero, y + 5 * pitch)
        g += x * load(zero, y + 6 * pitch)
        h += x * load(zero, y + 7 * pitch)
    return totals((a, b, c, d, e, f, g, h))


def _forward(address: int) -> None:
    job = int64s(address)
    x, pitch = job[_SCRATCH] + take_ticket(address + 8) * job[_SCRATCH_SIZE], 4 * job[_WIDTH]
    while True:
        first = take_ticket(address) * _EXAMPLES_PER_TASK
        if first >= job[_ROWS]:
            return
        for row in range(first, min(first + _EXAMPLES_PER_TASK, job[_ROWS])):
            _collect(job, row, x)
            out = _row(job, _RESULT, row)
            _copy(x, out, pitch)
            out += pitch
            for i in range(1, job[_COUNT]):
                # Surplus products are overwritten by the next vector's, or land in the padding.
                for j in range(0, i, LANES):
                    store(out + 4 * j, _eight_products(x + i * pitch, x + j * pitch, pitch))
                out += 4 * i


@inline
def _four_gradients(zero: Any, factors: Any, count: int, x: int, pitch: int, out: int) -> None:
    a = b = c = d = zero
    for j in range(count):
        vector = load(zero, x + j * pitch)
        a += factors[j] * vector
        b += factors[count + j] * vector
        c += factors[2 * count + j] * vector
        d += factors[3 * count + j] * vector
    store(out, a)
    store(out + pitch, b)
    store(out + 2 * pitch, c)
    store(out + 3 * pitch, d)


def _backward(address: int) -> None:
    job = int64s(address)
    count, width, pitch = job[_COUNT], job[_WIDTH], 4 * job[_WIDTH]
    x = job[_SCRATCH] + take_ticket(address + 8) * job[_SCRATCH_SIZE]
    dx, square = x + (count + LANES) * pitch, x + 2 * (count + LANES) * pitch
    factors = floats(square)
    while True:
        first = take_ticket(address) * _EXAMPLES_PER_TASK
        if first >= job[_ROWS]:
            return
        for row in range(first, min(first + _EXAMPLES_PER_TASK, job[_ROWS])):
            _collect(job, row, x)
            grad, pair = floats(_row(job, _RESULT, row)), width
            for i in range(1, count):
                for j in range(i):
                    factors[i * count + j] = factors[j * count + i] = grad[pair]
                    pair += 1
            for i in range(0, count, 4):
                four, out = floats(square + 4 * i * count), dx + i * pitch
                for at in range(0, pitch - 63, 64):
                    _four_gradients(zeros(16), four, count, x + at, pitch, out + at)
                if pitch % 64:
                    _four_gradients(zeros(8), four, count, x + pitch - 32, pitch, out + pitch - 32)
            dense = floats(_row(job, _DENSE_GRAD, row))
            for k in range(width):
                dense[k] = floats(dx)[k] + grad[k]
            _copy(dx + pitch, _row(job, _FIELDS_GRAD, row), (count - 1) * pitch)


def _run(kernel: Callable[[int], None], dense: Tensor, fields: Tensor, *others: Tensor) -> None:
    rows, count, width = len(dense), fields.shape[1] + 1, dense.shape[1]
    threads = min(torch.get_num_threads(), 1 + rows // _EXAMPLES_PER_TASK)
    scratch = dense.new_zeros(threads, (count + LANES) * (2 * width + count) // 16 * 16 + 16)
    matrices = [n for m in (dense, fields, *others) for n in (m.data_ptr(), 4 * m.stride(0))]
    job = np.array([0, 0, rows, count, width, scratch[0].nbytes, scratch.data_ptr(), *matrices])
    run_on_threads(compiled(kernel, ADDRESS_ONLY), job.ctypes.data, threads)


class FusedDot(torch.autograd.Function):
    """([B, width], [B, fields, width]) -> the first, then the products below the diagonal."""

    @staticmethod
    def suits(dense: Tensor, fields: Tensor) -> bool:
        float32 = fields.dtype == torch.float32 and dense.dtype != torch.float64
        runs_here = dense.is_cpu and not torch.compiler.is_compiling()
        return float32 and runs_here and dense.shape[1] % LANES == 0

    @staticmethod
    def forward(ctx: Any, dense: Tensor, fields: Tensor) -> Tensor:
        dense, fields = dense.contiguous(), fields.contiguous()
        ctx.save_for_backward(dense, fields)
        rows, count, width = fields.shape
        used = width + count * (count + 1) // 2
        # The padding also starts each row on a cache line, for the matrix product that follows.
        stride = (used + LANES + 15) // 16 * 16
        result = dense.new_empty(rows, stride)[:, :used]
        _run(_forward, dense, fields, result)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        dense, fields = ctx.saved_tensors
        grads = torch.empty_like(dense), torch.empty_like(fields)
        _run(_backward, dense, fields, grad if grad.stride(1) == 1 else grad.contiguous(), *grads)
        return grads
