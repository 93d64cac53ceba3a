"""A float32 matrix product that skips the zeros of its left factor.

After a ReLU, half or more of a layer's activations and gradients are exactly zero. Both factors are
copied into tiles of 64 x 64. One tile of the right factor stays in the first-level cache while each
row on the left adds, in registers, those of its rows that meet a value other than zero. Sums run in
one fixed order, so the result does not depend on the number of threads or, for finite factors,
on which of the three inner loops a tile takes.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from recsys.kernels import processor
from recsys.kernels.memory import (
    floats,
    int64s,
    load,
    prefetch_for_later,
    record_in,
    store,
    take_ticket,
)
from recsys.kernels.simd import (
    compiled,
    count_bits,
    gated,
    inline,
    lowest_bit,
    nonzero_bits,
    total,
    transposed,
    zeros,
)
from recsys.kernels.threads import ADDRESS_ONLY, record, run_on_threads

_SIDE = 64
_LINE = 4 * _SIDE
_TILE = _SIDE * _LINE
_MOST_PANELS = 8
"""Column tiles in one task, whose sums must fit the second-level cache."""

_JOB = record(
    "next_task",  # first, so that its address is the job's
    "next_thread",
    *("rows", "inner", "cols"),
    # A factor is an address, the bytes between its rows in memory, and 1 if it is transposed there.
    *("left", "left_pitch", "left_flipped", "gate", "gate_pitch"),
    *("right", "right_pitch", "right_flipped", "right_tiles"),
    *("out", "bias", "relu", "row_sums"),
    *("panels_per_task", "scratch", "scratch_size"),
)
_job_at = record_in(numba.from_dtype(_JOB))


@inline
def _copy(like: Any, source: int, gate: int, target: int) -> None:
    values = load(like, source)
    store(target, gated(values, load(like, gate)) if gate else values)


@inline
def _copy_line(source: int, gate: int, target: int, count: int) -> None:
    if count == _SIDE:
        _copy(zeros(64), source, gate, target)
        return
    whole = count // 8 * 32
    for at in range(0, whole, 32):
        _copy(zeros(8), source + at, gate and gate + at, target + at)
    for at in range(whole, 4 * count, 4):
        _copy(zeros(1), source + at, gate and gate + at, target + at)


@inline
def _flip(source: int, target: int) -> None:
    z = zeros(8)
    for i in range(0, _SIDE, 8):
        for j in range(0, _SIDE, 8):
            at = source + i * _LINE + 4 * j
            first = (
                load(z, at),
                load(z, at + _LINE),
                load(z, at + 2 * _LINE),
                load(z, at + 3 * _LINE),
            )
            at += 4 * _LINE
            last = (
                load(z, at),
                load(z, at + _LINE),
                load(z, at + 2 * _LINE),
                load(z, at + 3 * _LINE),
            )
            block = transposed(first + last)
            for k in range(8):
                store(target + (j + k) * _LINE + 4 * i, block[k])


@inline
def _pack(factor: Any, row: int, col: int, rows: int, cols: int, tile: int, spare: int) -> None:
    """Copy the tile at (`row`, `col`) of a factor of `rows` x `cols`, padded with zeros."""
    address, pitch, flipped, gate, gate_pitch = factor
    if flipped:
        row, col, rows, cols = col, row, cols, rows
    target, count = spare if flipped else tile, min(_SIDE, cols - col)
    for i in range(_SIDE):
        if count < _SIDE or row + i >= rows:
            store(target + i * _LINE, zeros(64))
        if row + i < rows:
            source = address + (row + i) * pitch + 4 * col
            its_gate = gate and gate + (row + i) * gate_pitch + 4 * col
            # The same line of the tile to the right, which is packed next.
            prefetch_for_later(zeros(64), source + (_SIDE * pitch if flipped else _LINE))
            if gate:
                prefetch_for_later(zeros(64), its_gate + (_SIDE * gate_pitch if flipped else _LINE))
            _copy_line(source, its_gate, target + i * _LINE, count)
    if flipped:
        _flip(spare, tile)


def _pack_right(address: int) -> None:
    job = _job_at(address, 0)
    spare = job.scratch + take_ticket(address + 8) * job.scratch_size
    panels = (job.cols + _SIDE - 1) // _SIDE
    factor = job.right, job.right_pitch, job.right_flipped, np.int64(0), np.int64(0)
    while True:
        block = take_ticket(address)
        if block * _SIDE >= job.inner:
            return
        for panel in range(panels):
            tile = job.right_tiles + (block * panels + panel) * _TILE
            _pack(factor, block * _SIDE, panel * _SIDE, job.inner, job.cols, tile, spare)


@inline
def _add_product(left: int, masks: Any, right: int, sums: int, rows: int, fresh: bool) -> None:
    zero = zeros(64)
    for i in range(rows):
        line, values, bits = (
            zero if fresh else load(zero, sums + i * _LINE),
            floats(left + i * _LINE),
            masks[i],
        )
        prefetch_for_later(zero, right + _TILE + i * _LINE)
        while bits:
            k = lowest_bit(bits)
            line += values[k] * load(zero, right + k * _LINE)
            bits &= bits - 1
        store(sums + i * _LINE, line)


@inline
def _add_two_products(left: int, masks: Any, right: int, sums: int, rows: int, fresh: bool) -> None:
    """For two tiles side by side. With AVX-512, one has too few sums to keep the adders busy."""
    zero = zeros(64)
    for i in range(rows):
        at, values, bits = sums + i * _LINE, floats(left + i * _LINE), masks[i]
        one, other = (zero, zero) if fresh else (load(zero, at), load(zero, at + _TILE))
        prefetch_for_later(zeros(128), right + 2 * (_TILE + i * _LINE))
        while bits:
            k = lowest_bit(bits)
            one += values[k] * load(zero, right + k * _LINE)
            other += values[k] * load(zero, right + k * _LINE + _TILE)
            bits &= bits - 1
        store(at, one)
        store(at + _TILE, other)


@inline
def _add_dense_product(
    zero: Any, left: int, right: int, sums: int, shape: Any, fresh: bool
) -> None:
    """Four or six rows share each load of the right factor, which is as many lanes as `zero`."""
    rows, depth, cols, height, lanes = shape
    for i in range(0, rows, height):
        for row in range(i, i + height):
            prefetch_for_later(zeros(64), right + _TILE + row * _LINE)
        # A tile's last four rows are no six, so two of them are computed twice.
        at, last = i * _LINE, min(i + 4, _SIDE - 2) * _LINE
        values, last_values = floats(left + at), floats(left + last)
        for col in range(0, 4 * cols, 4 * lanes):
            top, bottom = sums + at + col, sums + last + col
            a = b = c = d = e = f = zero
            if not fresh:
                a, b = load(zero, top), load(zero, top + _LINE)
                c, d = load(zero, top + 2 * _LINE), load(zero, top + 3 * _LINE)
                e, f = load(zero, bottom), load(zero, bottom + _LINE)
            for k in range(depth):
                line = load(zero, right + col + k * _LINE)
                a += values[k] * line
                b += values[_SIDE + k] * line
                c += values[2 * _SIDE + k] * line
                d += values[3 * _SIDE + k] * line
                e += last_values[k] * line
                f += last_values[_SIDE + k] * line
            store(top, a)
            store(top + _LINE, b)
            store(top + 2 * _LINE, c)
            store(top + 3 * _LINE, d)
            if height == 6:
                store(bottom, e)
                store(bottom + _LINE, f)


@inline
def _write(job: Any, sums: int, row: int, rows: int, first: int, stop: int) -> None:
    zero = zeros(64)
    for i in range(rows):
        for panel in range(first, stop):
            at = sums + (panel - first) * _TILE + i * _LINE
            if job.bias:
                store(at, load(zero, at) + load(zero, job.bias + panel * _LINE))
            target = job.out + 4 * (row + i) * job.cols + panel * _LINE
            _copy_line(at, at if job.relu else 0, target, min(_SIDE, job.cols - panel * _SIDE))


@functools.cache
def _multiplier(wide: bool) -> Callable[[int], None]:
    """The kernel for the registers of AVX-512, or for those of AVX2."""
    height, lanes = (4, 64) if wide else (6, 16)  # A dense product's sums: 16 or 12 registers.
    # The share of a dense product's multiplications, above which skipping the rest no longer pays.
    dense_above = 0.65 if wide else 0.8

    def multiply(address: int) -> None:
        job = _job_at(address, 0)
        spare = job.scratch + take_ticket(address + 8) * job.scratch_size
        left, masks, sums = spare + _TILE, int64s(spare + 2 * _TILE), spare + 2 * _TILE + 8 * _SIDE
        panels, step = (job.cols + _SIDE - 1) // _SIDE, job.panels_per_task
        groups = (panels + step - 1) // step
        factor = job.left, job.left_pitch, job.left_flipped, job.gate, job.gate_pitch
        while True:
            task = take_ticket(address)
            row, first = task // groups * _SIDE, task % groups * step
            if row >= job.rows:
                return
            rows, stop = min(_SIDE, job.rows - row), min(first + step, panels)
            for block in range((job.inner + _SIDE - 1) // _SIDE):
                _pack(factor, row, block * _SIDE, job.rows, job.inner, left, spare)
                depth, nonzeros = min(_SIDE, job.inner - block * _SIDE), 0
                for i in range(rows):
                    line = load(zeros(64), left + i * _LINE)
                    masks[i] = nonzero_bits(line)
                    nonzeros += count_bits(masks[i])
                    if job.row_sums and first == 0:
                        floats(job.row_sums)[row + i] += total(line)
                panel = first
                while panel < stop:
                    right = job.right_tiles + (block * panels + panel) * _TILE
                    its_sums, fresh = sums + (panel - first) * _TILE, block == 0
                    # Only the dense product leaves out the last tile's padding.
                    cols = min(_SIDE, (job.cols - panel * _SIDE + lanes - 1) // lanes * lanes)
                    if nonzeros * _SIDE > dense_above * rows * depth * cols:
                        shape = rows, depth, cols, height, lanes
                        _add_dense_product(zeros(lanes), left, right, its_sums, shape, fresh)
                    elif wide and panel + 1 < stop:
                        _add_two_products(left, masks, right, its_sums, rows, fresh)
                        panel += 1
                    else:
                        _add_product(left, masks, right, its_sums, rows, fresh)
                    panel += 1
            _write(job, sums, row, rows, first, stop)

    return multiply


def matmul(
    left: Tensor,
    right: Tensor,
    gate: Tensor | None = None,
    bias: Tensor | None = None,
    relu: bool = False,
    row_sums: Tensor | None = None,
) -> Tensor:
    """`left @ right + bias` for CPU matrices that are not empty, then a ReLU if asked.

    `left` counts as zero where `gate <= 0`; its row sums are then added to `row_sums`.
    """
    (rows, inner), cols = left.shape, right.shape[1]
    flipped = left.stride(1) != 1 if gate is None else gate.stride(1) != 1
    left, right_flipped = _in_memory(left, flipped), right.stride(1) != 1
    right, gate = (
        _in_memory(right, right_flipped),
        None if gate is None else _in_memory(gate, flipped),
    )
    row_blocks, blocks, panels = (-(-size // _SIDE) for size in (rows, inner, cols))
    threads = min(torch.get_num_threads(), row_blocks * panels)
    groups = min(panels, max(-(-panels // _MOST_PANELS), -(-threads // row_blocks)))
    scratch_size = (3 + _MOST_PANELS) * _TILE
    scratch = left.new_empty((threads * scratch_size + blocks * panels * _TILE) // 4)
    padded_bias = None if bias is None else torch.nn.functional.pad(bias, (0, -cols % _SIDE))
    out = left.new_empty(rows, cols)
    job = np.zeros(1, _JOB)
    for name, tensor in (("left", left), ("right", right), ("gate", gate)):
        if tensor is not None:
            job[name], job[f"{name}_pitch"] = tensor.data_ptr(), 4 * tensor.stride(0)
    for name, tensor in (
        ("out", out),
        ("bias", padded_bias),
        ("row_sums", row_sums),
        ("scratch", scratch),
    ):
        job[name] = 0 if tensor is None else tensor.data_ptr()
    job["rows"], job["inner"], job["cols"], job["relu"] = rows, inner, cols, relu
    job["left_flipped"], job["right_flipped"] = flipped, right_flipped
    job["right_tiles"] = scratch.data_ptr() + threads * scratch_size
    job["panels_per_task"], job["scratch_size"] = -(-panels // groups), scratch_size
    for kernel in (_pack_right, _multiplier(processor.AVX512)):
        job["next_task"] = job["next_thread"] = 0
        run_on_threads(compiled(kernel, ADDRESS_ONLY), job.ctypes.data, threads)
    return out


def _in_memory(matrix: Tensor, flipped: bool) -> Tensor:
    """The matrix or its transpose, with each row's values side by side."""
    matrix = matrix.T if flipped else matrix
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
