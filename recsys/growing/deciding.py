"""The kernels of a partition: finding keys, counting those that wait, admitting and evicting.

A partition's state is `entries`, a key and a use for each row, and `waiting`. The rest is derived:

- `slots` is a hash table with linear probing. A slot holds a row and a few bits of its key.
- `tree` is a tournament over blocks of rows, for the row to evict. A use only ever rises, so a
  lookup leaves the tree alone: it holds lower bounds, which are tightened on the way to a victim.
"""

from typing import Any

import numba

from recsys.growing.growth import MOST_COUNTED, STEP_BITS, WAYS
from recsys.kernels.memory import int32s, int64s, prefetch, record_in
from recsys.kernels.random import random_bits
from recsys.kernels.simd import inline
from recsys.kernels.threads import record

COUNTERS = ("lookups", "on_row_0", "admissions", "evictions")
PARTITION = record(
    *COUNTERS,
    *(f"reported_{name}" for name in COUNTERS),
    *("first_row", "rows", "filled", "admit_after", "count_bits", "lfu"),
    *("entries", "slots", "slot_count", "waiting", "buckets"),
    *("tree", "leaves", "held_back", "first_held_back", "held_at"),
)
JOB = record("partitions", "count", "keys", "places", "rows", "step")
"""Key `i` is of the partition at `places[i]`; below 0, or for the key 0, nothing is done."""
BLOCK = 16

_partition, _job = record_in(numba.from_dtype(PARTITION)), record_in(numba.from_dtype(JOB))
_ROW_BITS, _TAG = 26, 31
_ROW, _STEP, _NEVER = 2**_ROW_BITS - 1, 2**STEP_BITS - 1, 2**63 - 1
_AHEAD = 8


@inline
def _within(key: int, size: int) -> int:
    return (key & 0xFFFFFFFF) * size >> 32


@inline
def _next_slot(part: Any, slot: int) -> int:
    return slot + 1 if slot + 1 < part.slot_count else 0


@inline
def _slot_of(part: Any, key: int) -> int:
    """The key's slot, or else the free one where it would go."""
    slots, entries = int32s(part.slots), int64s(part.entries)
    slot, tag = _within(key, part.slot_count), key >> 32 & _TAG
    while slots[slot]:
        if slots[slot] >> _ROW_BITS == tag and entries[2 * (slots[slot] & _ROW) - 2] == key:
            break
        slot = _next_slot(part, slot)
    return slot


@inline
def _enter(part: Any, key: int, row: int) -> None:
    int32s(part.slots)[_slot_of(part, key)] = (key >> 32 & _TAG) << _ROW_BITS | row + 1


@inline
def _remove(part: Any, key: int) -> None:
    """Later slots move up into the gap where their search passes it."""
    slots, entries = int32s(part.slots), int64s(part.entries)
    gap = _slot_of(part, key)
    slot = _next_slot(part, gap)
    while slots[slot]:
        home = _within(entries[2 * (slots[slot] & _ROW) - 2], part.slot_count)
        if not (gap < home <= slot if gap < slot else home > gap or home <= slot):
            slots[gap] = slots[slot]
            gap = slot
        slot = _next_slot(part, slot)
    slots[gap] = 0


@inline
def _sighted(part: Any, row: int, step: int) -> None:
    entries = int64s(part.entries)
    count = min((entries[2 * row + 1] >> STEP_BITS) + 1, MOST_COUNTED)
    entries[2 * row + 1] = count << STEP_BITS | step


@inline
def _set_bound(part: Any, leaf: int, bound: int) -> None:
    tree, node = int64s(part.tree), part.leaves + leaf
    while node and tree[node] != bound:
        tree[node] = bound
        bound = min(bound, tree[node ^ 1])
        node >>= 1


@inline
def _hold_back(part: Any, leaf: int) -> None:
    """List a leaf whose bound ignores a row of this step, and so is none in the next."""
    if int32s(part.held_back)[leaf] == 0:
        int32s(part.held_back)[leaf], part.first_held_back = part.first_held_back, leaf + 1


@inline
def _least_in(part: Any, leaf: int, step: int) -> tuple[int, int]:
    """The first row with the least use, and that use. `lfu` holds this step's rows back."""
    entries, found, least = int64s(part.entries), -1, _NEVER
    for row in range(leaf * BLOCK, min((leaf + 1) * BLOCK, part.rows)):
        use = entries[2 * row + 1] if part.lfu else entries[2 * row + 1] & _STEP
        if part.lfu and use & _STEP == step:
            _hold_back(part, leaf)
        elif use < least:
            found, least = row, use
    return found, least


@inline
def _victim(part: Any, step: int) -> int:
    """-1 if this step uses every row."""
    tree, held_back = int64s(part.tree), int32s(part.held_back)
    while part.held_at != step and part.first_held_back > 0:
        leaf = part.first_held_back - 1
        part.first_held_back, held_back[leaf] = held_back[leaf], 0
        _set_bound(part, leaf, 0)
    part.held_at = step
    while tree[1] < (_NEVER if part.lfu else step):
        node = 1
        while node < part.leaves:
            node = 2 * node + (tree[2 * node + 1] < tree[2 * node])
        row, least = _least_in(part, node - part.leaves, step)
        if least == tree[1]:
            if part.lfu:
                _hold_back(part, node - part.leaves)
            return row
        _set_bound(part, node - part.leaves, least)
    return -1


@inline
def _new_row(part: Any, step: int) -> int:
    if part.filled < part.rows:
        part.filled += 1
        return part.filled - 1
    row = _victim(part, step)
    if row >= 0:
        _remove(part, int64s(part.entries)[2 * row])
        part.evictions += 1
    return row


@inline
def _wait_or_admit(part: Any, key: int, step: int) -> int:
    """The key's new row, or -1. A bucket lists its ids by last sighting, and forgets the oldest."""
    bucket, bits = int32s(part.waiting + 4 * WAYS * _within(key, part.buckets)), part.count_bits
    mark = random_bits(0, key) & (1 << 31 - bits) - 1
    way = 0
    while way < WAYS and bucket[way] != 0 and bucket[way] >> bits != mark:
        way += 1
    count = 1 + (bucket[way] & (1 << bits) - 1 if way < WAYS else 0)
    row = _new_row(part, step) if count >= part.admit_after else -1
    if row >= 0:
        for later in range(way, WAYS):
            bucket[later] = bucket[later + 1] if later + 1 < WAYS else 0
        entries = int64s(part.entries)
        entries[2 * row], entries[2 * row + 1] = key, count << STEP_BITS | step
        _enter(part, key, row)
        part.admissions += 1
    elif part.admit_after > 1:
        for later in range(min(way, WAYS - 1), 0, -1):
            bucket[later] = bucket[later - 1]
        bucket[0] = mark << bits | min(count, part.admit_after - 1)
    return row


def find(address: int) -> None:
    """Each key's row in its table, or 0. With a step above 0, the rows count as used in it."""
    job = _job(address, 0)
    keys, places, rows = int64s(job.keys), int64s(job.places), int64s(job.rows)
    for i in range(job.count):
        near, far = i + _AHEAD, i + 2 * _AHEAD
        if far < job.count and places[far] >= 0:
            part = _partition(job.partitions, places[far])
            prefetch(part.slots + 4 * _within(keys[far], part.slot_count))
        if near < job.count and places[near] >= 0:
            part = _partition(job.partitions, places[near])
            held = int32s(part.slots)[_within(keys[near], part.slot_count)]
            prefetch(part.entries + 16 * ((held & _ROW) - 1))
        if places[i] >= 0 and keys[i] != 0:
            part = _partition(job.partitions, places[i])
            row = (int32s(part.slots)[_slot_of(part, keys[i])] & _ROW) - 1
            rows[i] = part.first_row + row if row >= 0 else 0
            part.lookups += job.step > 0
            if job.step and row >= 0:
                _sighted(part, row, job.step)


def admit(address: int) -> None:
    """For keys that `find` missed: the row where a sighting is the one that gets it, or else 0."""
    job = _job(address, 0)
    keys, places, rows = int64s(job.keys), int64s(job.places), int64s(job.rows)
    for i in range(job.count):
        near = i + _AHEAD
        if near < job.count:
            part = _partition(job.partitions, places[near])
            prefetch(part.waiting + 4 * WAYS * _within(keys[near], part.buckets))
        part, rows[i] = _partition(job.partitions, places[i]), 0
        held = int32s(part.slots)[_slot_of(part, keys[i])]
        if held:
            _sighted(part, (held & _ROW) - 1, job.step)
        else:
            row = _wait_or_admit(part, keys[i], job.step)
            rows[i] = part.first_row + row if row >= 0 else 0


def index(address: int) -> None:
    """Fill a partition's empty slots from its entries."""
    part = _partition(address, 0)
    for row in range(part.filled):
        _enter(part, int64s(part.entries)[2 * row], row)
