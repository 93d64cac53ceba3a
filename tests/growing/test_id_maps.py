"""The maps alone, against a plain dictionary."""

from collections import Counter

import numpy as np
import pytest
import torch

from recsys import distributed
from recsys.data.encoder.key_index import KeyIndex
from recsys.data.shuffle import random_bits
from recsys.growing.carrying import into_growing
from recsys.growing.growth import STEP_BITS, Growth
from recsys.growing.id_maps import IdMaps
from tests.support.ranks import run_ranks


def keys_for(ids):
    return random_bits(1, np.asarray(ids)).view(np.int64)


def batches(steps, size, ids, seed=0):
    """Skewed ids, which drift."""
    rng = np.random.default_rng(seed)
    return [keys_for(step * ids // 50 + rng.zipf(1.2, size) % ids) for step in range(steps)]


def admit(maps, keys, step):
    return maps.admit(keys, ["t"], [len(keys)], step)


class Plain:
    """One partition, with unbounded memory for the ids that wait."""

    def __init__(self, growth):
        self.growth, self.rows, self.counts, self.last = growth, {}, Counter(), {}

    def admit(self, keys, step):
        sightings = Counter(keys.tolist())
        self.last |= dict.fromkeys(sightings, step)
        for key, count in sorted(sightings.items()):
            self.counts[key] += count
            if key not in self.rows and self.counts[key] >= self.growth.admit_after:
                if row := self._free_row(step):
                    self.rows[key] = row
                else:
                    self.counts[key] = self.growth.admit_after - 1
        return [self.rows.get(key, 0) for key in keys.tolist()]

    def _free_row(self, step):
        if len(self.rows) < self.growth.capacity - 1:
            return len(self.rows) + 1
        weigh = self.growth.evict == "lfu"
        idle = [
            (self.counts[key] * weigh, self.last[key], row, key)
            for key, row in self.rows.items()
            if self.last[key] < step
        ]
        if idle:
            del self.counts[min(idle)[3]]
            return self.rows.pop(min(idle)[3])


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("admit_after", [1, 2, 5])
@pytest.mark.parametrize("capacity", [2, 12, 70, 200, 5000])
def test_rows_are_those_of_a_plain_dictionary(capacity, admit_after, evict):
    growth = Growth(capacity, admit_after, evict)
    maps, plain = IdMaps({"t": growth}), Plain(growth)
    for step, keys in enumerate(batches(80, 100, 400), 1):
        before = maps.find(keys, ["t"], [len(keys)])
        assert before.tolist() == [plain.rows.get(key, 0) for key in keys.tolist()]
        rows, admitted = admit(maps, keys, step)
        assert rows.tolist() == plain.admit(keys, step)
        new = dict(zip(*admitted.of(0), strict=True))
        assert new == {k: r for k, r, old in zip(keys, rows, before, strict=True) if r != old}
        if step % 9 == 0:
            maps.loaded()  # What is derived must not matter.
    figures = maps.statistics()["t"]
    assert figures["ids"] == len(plain.rows) == figures["admissions"] - figures["evictions"]


def test_the_key_0_and_the_rows_of_other_tables_pass_through():
    maps = IdMaps({"t": Growth(10), "u": Growth(10)})
    rows, admitted = maps.admit(
        np.array([7, 0, 7, 9, 5, 7]), ["t", "hour", "u", "t"], [3, 1, 1, 1], 1
    )
    assert rows.tolist() == [1, 0, 1, 9, 1, 1]
    assert (admitted.keys.tolist(), admitted.starts.tolist()) == ([7, 5], [0, 1, 2])


def test_statistics_are_of_the_run_or_of_the_steps_since_the_last_report():
    maps = IdMaps({"t": Growth(3, admit_after=2)})
    admit(maps, keys_for([1, 1, 2, 3]), 1)
    first = {"ids": 1, "occupancy": 0.5, "admissions": 1, "evictions": 0, "row_0_share": 0.5}
    assert maps.statistics(recent=True)["t"] == first
    admit(maps, keys_for([2, 3]), 2)
    second = {"ids": 2, "occupancy": 1.0, "admissions": 2, "evictions": 1, "row_0_share": 0.0}
    assert maps.statistics(recent=True)["t"] == second
    assert maps.statistics()["t"] == second | {"admissions": 3, "row_0_share": 2 / 6}


def test_ids_that_wait_take_no_more_memory_and_a_common_one_still_gets_in():
    maps = IdMaps({"t": Growth(10**6, admit_after=3)})
    size = maps.bytes
    assert size <= 32 * 10**6
    for step in range(1, 4):
        rows, _ = admit(maps, keys_for([0, *range(step * 10**6, step * 10**6 + 700_000)]), step)
    assert rows[0] > 0 and np.count_nonzero(rows) < 3 and maps.bytes == size


def _on_ranks(growths, steps):
    torch.set_num_threads(4 - distributed.world_size())
    maps, found = IdMaps(growths), []
    for step, keys in enumerate(steps, 1):
        mine = np.array_split(keys, distributed.world_size())[distributed.rank()]
        rows, admitted = maps.admit(np.tile(mine, 2), list(growths), [len(mine)] * 2, step)
        everyone = distributed.gather_objects(rows.reshape(2, -1))
        new = [sorted(zip(*admitted.of(table), strict=True)) for table in range(2)]
        found.append((np.concatenate(everyone, axis=1).tolist(), new))
    return found, maps.statistics(), len(list(maps.held()))


def test_any_number_of_ranks_shares_the_partitions_and_decides_alike():
    growths = {"large": Growth(2**18, 2), "small": Growth(50, 1, "lfu")}
    steps = [*batches(6, 900, 4000), keys_for([1])]
    (alone,), three = (
        run_ranks(1, _on_ranks, growths, steps),
        run_ranks(3, _on_ranks, growths, steps),
    )
    assert [it[:2] for it in three] == [alone[:2]] * 3
    assert alone[1]["small"]["evictions"] and [it[2] for it in three] == [2, 2, 1]


@pytest.mark.parametrize(
    ("evict", "rows"), [("lru", [0, -1, 1, 2, -1]), ("lfu", [0, 1, -1, 2, -1])]
)
def test_a_smaller_table_keeps_the_ids_that_it_would_evict_last(evict, rows):
    uses = [count << STEP_BITS | step for count, step in [(9, 1), (1, 5), (4, 4), (0, 0)]]
    carried = into_growing(np.array([[11, 12, 13, 0], uses]).T, Growth(3, 1, evict))
    assert (carried.new_rows.tolist(), carried.kept, carried.dropped) == (rows, 2, 1)


def test_an_index_with_changes_equals_a_fresh_one():
    rng, keys = np.random.default_rng(0), np.zeros(30, np.int64)
    index, wanted = KeyIndex.of(keys), np.append(0, keys_for(range(60)))
    for _ in range(20):
        new = np.append(rng.permutation(wanted[1:])[:20], np.zeros(10, np.int64))
        new = np.where(rng.random(30) < 0.7, keys, rng.permutation(new))
        new[np.setdiff1d(np.arange(30), np.unique(new, return_index=True)[1])] = 0
        (rows,) = np.nonzero(new != keys)
        index, keys = index.changed(rows + 1, new[rows]), new
        expected = [keys.tolist().index(key) + 1 if key and key in keys else 0 for key in wanted]
        assert (
            index.rows_of(wanted).tolist() == KeyIndex.of(keys).rows_of(wanted).tolist() == expected
        )
