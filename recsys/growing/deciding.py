"""The kernels of a partition: finding keys, counting those that wait, admitting and evicting.

A partition's state is `entries`, a key and a use for each row, and `waiting`. The rest is derived:

- `slots` is a hash table with linear probing. A slot holds a row and a few bits of its key.
- `tree` is a tournament over blocks of rows, for the row to evict. A use only ever rises, so a
  lookup leaves the tree alone: it holds lower bounds, which are tightened on the way to a victim.
"""

from typing import Any

import numba

from recsys.growing.growth import MOST_COUNTED, STEP_BITS, WAYS
from recsys.kernels.memory import int32s, int64s, prefetch, record_in, take_ticket
from recsys.kernels.random import random_bits
from recsys.kernels.simd import inline
from recsys.kernels.threads import record

COUNTERS = ("lookups", "on_row_0", "admissions", "evictions")
PARTITION = record(
    *COUNTERS,
    *(f"reported_{name}" for name in COUNTERS),
    *("first_row", "rows", "filled", "admit_after", "count_bits", "lfu"),
    *("entries", "slots", "slot_count", "waiting", "buckets"),
    *("tree", "leaves", "least_leaf", "held_back", "first_held_back", "held_at"),
    *(f"padding_{number}" for number in range(7)),  # So that no two share a cache line.
)
JOB = record("next_task", "tasks", "partitions", "count", "keys", "places", "rows", "step", "lists")
"""Key `i` is of the partition at `places[i]`; below 0, or for the key 0, nothing is done.

Task `t` of a power of two has every `tasks`-th partition, and room for `count` int32 in `lists`.
"""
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
def _least_in(part: Any, leaf: int, step: int) -> tuple[int, int, int]:
    """Of the rows that `step` doesn't use: the first with the least use, that use, and the next."""
    entries, mask = int64s(part.entries), _NEVER if part.lfu else _STEP
    found, least, second, skipped = -1, _NEVER, _NEVER, False
    for row in range(leaf * BLOCK, min((leaf + 1) * BLOCK, part.rows)):
        busy = entries[2 * row + 1] & _STEP == step
        use = _NEVER if busy else entries[2 * row + 1] & mask
        found = row if use < least else found
        second = min(second, max(least, use))
        least = min(least, use)
        skipped |= busy
    if not part.lfu:
        return found, min(least, step), min(second, step)
    if skipped:
        _hold_back(part, leaf)
    return found, least, second


@inline
def _least_leaf(part: Any) -> int:
    tree, node = int64s(part.tree), 1
    while node < part.leaves:
        node = 2 * node + (tree[2 * node + 1] < tree[2 * node])
    return node - part.leaves


@inline
def _victim(part: Any, step: int) -> int:
    """-1 if this step uses every row."""
    tree, held_back = int64s(part.tree), int32s(part.held_back)
    while part.held_at != step and part.first_held_back > 0:
        leaf = part.first_held_back - 1
        part.first_held_back, held_back[leaf] = held_back[leaf], 0
        _set_bound(part, leaf, _least_in(part, leaf, -1)[1])
    if part.held_at != step:
        part.held_at, part.least_leaf = step, _least_leaf(part)
    while tree[1] < (_NEVER if part.lfu else step):
        row, least, second = _least_in(part, part.least_leaf, step)
        is_victim = least == tree[1]
        if is_victim and part.lfu:
            _hold_back(part, part.least_leaf)
        _set_bound(part, part.least_leaf, second if is_victim else least)
        part.least_leaf = _least_leaf(part)
        for line in range(BLOCK // 4):
            prefetch(part.entries + 16 * BLOCK * part.least_leaf + 64 * line)
        if is_victim:
            return row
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
    """The key's new row, or -1. A bucket lists its ids by last use, and forgets the oldest."""
    bucket, bits = int32s(part.waiting + 4 * WAYS * _within(key, part.buckets)), part.count_bits
    mark, way, count = random_bits(0, key) & (1 << 31 - bits) - 1 | 1, WAYS, 1
    if part.admit_after > 1:
        for other in range(WAYS):
            way = other if bucket[other] >> bits == mark else way
        count += bucket[way] & (1 << bits) - 1 if way < WAYS else 0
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


@inline
def _list_own(job: Any, task: int) -> tuple[Any, int]:
    """The positions of a task's keys, and how many they are."""
    own, count, mask = int32s(job.lists + 4 * task * job.count), 0, job.tasks - 1
    keys, places = int64s(job.keys), int64s(job.places)
    for i in range(job.count):
        own[count] = i
        count += (places[i] >= 0) & (places[i] & mask == task) & (keys[i] != 0)
    return own, count


@inline
def _find(job: Any, own: Any, count: int) -> None:
    keys, places, rows = int64s(job.keys), int64s(job.places), int64s(job.rows)
    partitions, step = job.partitions, job.step
    for turn in range(count):
        i, near, far = (
            own[turn],
            own[min(turn + _AHEAD, count - 1)],
            own[min(turn + 2 * _AHEAD, count - 1)],
        )
        part = _partition(partitions, places[far])
        prefetch(part.slots + 4 * _within(keys[far], part.slot_count))
        part = _partition(partitions, places[near])
        held = int32s(part.slots)[_within(keys[near], part.slot_count)]
        prefetch(part.entries + 16 * ((held & _ROW) - 1))
        part = _partition(partitions, places[i])
        row = (int32s(part.slots)[_slot_of(part, keys[i])] & _ROW) - 1
        rows[i] = part.first_row + row if row >= 0 else 0
        part.lookups += step > 0
        if step and row >= 0:
            _sighted(part, row, step)


@inline
def _admit(job: Any, own: Any, count: int) -> None:
    keys, places, rows = int64s(job.keys), int64s(job.places), int64s(job.rows)
    for turn in range(count):
        i, near = own[turn], own[min(turn + _AHEAD, count - 1)]
        part = _partition(job.partitions, places[near])
        prefetch(part.waiting + 4 * WAYS * _within(keys[near], part.buckets))
        prefetch(part.slots + 4 * _within(keys[near], part.slot_count))
        part, twin = _partition(job.partitions, places[i]), i - 1
        # Another table may have the same key.
        while twin >= 0 and keys[twin] == keys[i] and places[twin] != places[i]:
            twin -= 1
        if twin >= 0 and keys[twin] == keys[i] and rows[twin]:
            rows[i] = abs(rows[twin])
            _sighted(part, rows[i] - part.first_row, job.step)
            continue
        row = _wait_or_admit(part, keys[i], job.step)
        rows[i] = -(part.first_row + row) if row >= 0 else 0
        part.on_row_0 += row < 0
        while row >= 0 and twin >= 0 and keys[twin] == keys[i]:
            if places[twin] == places[i]:
                rows[twin] = -rows[i]
                part.on_row_0 -= 1
            twin -= 1


def find(address: int) -> None:
    """Each key's row, or 0. With a step above 0, the rows count as used in it."""
    job = _job(address, 0)
    while True:
        task = take_ticket(address)
        if task >= job.tasks:
            return
        _find(job, *_list_own(job, task))


def admit(address: int) -> None:
    """For the keys that `find` missed, ascending. A newcomer's row is negated once."""
    job = _job(address, 0)
    while True:
        task = take_ticket(address)
        if task >= job.tasks:
            return
        _admit(job, *_list_own(job, task))


def index(address: int) -> None:
    """Fill a partition's empty slots from its entries."""
    part = _partition(address, 0)
    for row in range(part.filled):
        _enter(part, int64s(part.entries)[2 * row], row)
