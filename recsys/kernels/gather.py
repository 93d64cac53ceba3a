"""Gathering a batch from records that lie anywhere in memory: ids key by key, and plain fields."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from recsys.kernels.memory import int32s, int64s, prefetch, record_in, take_ticket
from recsys.kernels.simd import compiled, inline
from recsys.kernels.threads import ADDRESS_ONLY, record, run_on_threads

_TILE, _ROWS_PER_TASK, _LINE = 16, 512, 64
"""A tile's records stay in the cache while its keys are copied, and the next tile's are fetched."""
_MOST_THREADS = 8
ABSENT, SINGLE, BAG = range(3)
"""What a key holds."""

_JOB = record(
    *("ticket", "counting", "beyond", "rows", "count", "size", "records", "pitch"),
    *("keys", "key_count", "id_bytes", "values", "value_count", "value_bytes", "weights"),
    *("cursors", "fields", "field_count", "ids_out", "weights_out", "lengths_out"),
)
_job_at = record_in(numba.from_dtype(_JOB))


@inline
def _id_at(address: int, size: int, index: int) -> Any:
    return int64s(address)[index] if size == 8 else np.int64(int32s(address)[index])


@inline
def _fetch(address: int, size: int) -> None:
    for line in range(address & -_LINE, address + size, _LINE):
        prefetch(line)


def _gather(address: int) -> None:
    """Run twice. The first run counts each task's ids by key, and so tells where they go."""
    job = _job_at(address, 0)
    rows, keys, fields = int64s(job.rows), int64s(job.keys), int64s(job.fields)
    records, pitch, count, values = job.records, job.pitch, job.count, job.values
    ids, wide, weighted = int64s(job.ids_out), job.value_bytes, job.weights_out != 0
    while True:
        first = take_ticket(address) * _ROWS_PER_TASK
        if first >= count:
            return
        cursors = int64s(job.cursors + 8 * job.key_count * (first // _ROWS_PER_TASK))
        for start in range(first, min(first + _ROWS_PER_TASK, count), _TILE):
            stop = min(start + _TILE, count)
            for i in range(stop, min(stop + _TILE, count)):
                _fetch(records + rows[min(i + _TILE, count - 1)] * pitch, pitch)
            for key in range(job.key_count):
                kind, at = keys[3 * key], records + keys[3 * key + 1]
                length_at, to = records + keys[3 * key + 2], cursors[key]
                lengths = int32s(job.lengths_out + 4 * key * job.size)
                if kind == BAG and job.counting:
                    for i in range(start, stop):
                        to += int32s(length_at + rows[i] * pitch)[0]
                elif kind == BAG:
                    for i in range(start, stop):
                        later = rows[min(i + _TILE, count - 1)] * pitch
                        bag = values + int64s(at + later)[0] * wide
                        _fetch(bag, int32s(length_at + later)[0] * wide)
                        begin = int64s(at + rows[i] * pitch)[0]
                        lengths[i] = length = int32s(length_at + rows[i] * pitch)[0]
                        if length and not 0 <= begin < begin + length <= job.value_count:
                            job.beyond = 1
                            return
                        for j in range(length):
                            ids[to + j] = _id_at(values, wide, begin + j)
                        for j in range(length if weighted else 0):
                            int32s(job.weights_out)[to + j] = int32s(job.weights)[begin + j]
                        to += length
                elif kind == SINGLE and not job.counting:
                    narrow = job.id_bytes
                    for i in range(start, stop):
                        ids[to + i - start] = _id_at(at + rows[i] * pitch, narrow, 0)
                    to += stop - start
                cursors[key] = to
            for field in range(0 if job.counting else job.field_count):
                at, words = records + fields[3 * field], fields[3 * field + 1]
                out = int32s(fields[3 * field + 2])
                for i in range(start, stop):
                    for j in range(words):
                        out[i * words + j] = int32s(at + rows[i] * pitch)[j]


def gather(
    records: np.ndarray,
    rows: np.ndarray,
    size: int,
    kinds: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray | None,
    fields: Sequence[str],
) -> tuple[dict[str, Tensor], list[int]]:
    """Gather these `rows`, padded to `size`, and count each key's ids.

    A key's place is its column of the records' `ids`, or of their `starts` and `lengths` in
    `values`. The tensors are `ids`, `id_weights` if there are `weights`, `lengths`, and the named
    `fields`. Where the process uses a GPU, they share one pinned buffer, and the host's idle cores
    share the work.
    """
    rows, count, form = np.ascontiguousarray(rows, np.int64), len(rows), records.dtype
    if count > size or (count and rows.view(np.uint64).max() >= len(records)):
        raise IndexError("the rows lie outside the records, or the batch")
    assert form.fields is not None
    offset, id_bytes = {k: v[1] for k, v in form.fields.items()}, form["ids"].base.itemsize
    is_bag, is_single, values = kinds == BAG, kinds == SINGLE, np.ascontiguousarray(values)
    at = np.where(is_bag, offset["starts"] + 8 * places, offset["ids"] + id_bytes * places)
    keys = np.column_stack([kinds, at, offset["lengths"] + 4 * places])
    firsts = np.arange(0, count, _ROWS_PER_TASK)
    cursors = np.minimum(count - firsts, _ROWS_PER_TASK)[:, None] * is_single
    job = np.zeros(1, _JOB)
    on_gpu, kernel = torch.cuda.is_initialized(), compiled(_gather, ADDRESS_ONLY)
    threads = min(torch.get_num_threads(), _MOST_THREADS, len(firsts)) if on_gpu else 1

    def run(**settings: int) -> None:
        job[["ticket", *settings]] = (0, *settings.values())
        run_on_threads(kernel, job.ctypes.data, threads)

    given = {"rows": rows, "records": records, "keys": keys, "values": values, "cursors": cursors}
    sizes = {"count": count, "size": size, "pitch": records.strides[0], "key_count": len(kinds)}
    sizes |= {"id_bytes": id_bytes, "value_count": len(values), "value_bytes": values.itemsize}
    sizes |= {name: it.ctypes.data for name, it in given.items()}
    if is_bag.any():
        run(counting=1, **sizes)
    totals = cursors.sum(axis=0)
    cursors[:] = cursors.T.cumsum().reshape(cursors.T.shape).T - cursors

    shapes: dict[str, Any] = {"ids": ((int(totals.sum()),), np.dtype(np.int64))}
    shapes["lengths"] = (len(kinds), size), np.dtype(np.int32)
    if weights is not None:
        weights = np.ascontiguousarray(weights, np.float32)
        sizes["value_count"] = min(len(values), len(weights))
        shapes["id_weights"] = shapes["ids"][0], weights.dtype
    shapes |= {name: ((size, *form[name].shape), form[name].base) for name in fields}
    tensors = _allocate(shapes, pinned=on_gpu)
    out = {name: it.numpy() for name, it in tensors.items()}
    out["lengths"][:, :count], out["lengths"][:, count:] = is_single[:, None], 0
    for name in fields:
        out[name][count:] = 0
    if weights is not None:
        out["id_weights"][:] = 1
        sizes |= {"weights": weights.ctypes.data, "weights_out": tensors["id_weights"].data_ptr()}
    copied = np.array(
        [(offset[it], form[it].itemsize // 4, tensors[it].data_ptr()) for it in fields]
    )
    sizes |= {f"{name}_out": tensors[name].data_ptr() for name in ("ids", "lengths")}
    run(counting=0, fields=copied.ctypes.data, field_count=len(fields), **sizes)
    if job["beyond"]:
        raise IndexError("a bag lies outside the ids")
    return tensors, totals.tolist()


def _allocate(
    shapes: Mapping[str, tuple[tuple[int, ...], np.dtype]], pinned: bool
) -> dict[str, Tensor]:
    """On a CPU each is apart, so that to keep one doesn't keep them all."""
    if not pinned:
        return {name: torch.from_numpy(np.empty(*it)) for name, it in shapes.items()}
    sizes = [int(np.prod(shape)) * kind.itemsize for shape, kind in shapes.values()]
    starts = [0, *accumulate(-(-it // _LINE) * _LINE for it in sizes)]
    buffer = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
    return {
        name: buffer[start : start + size].view(getattr(torch, kind.name)).view(shape)
        for (name, (shape, kind)), start, size in zip(shapes.items(), starts, sizes, strict=False)
    }
