"""A batch holds what plain indexing of its rows gives."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.data.encoder.rows import RowFormat, Rows
from recsys.data.loading.loader import Loader


def random_rows(count, is_bag, weighted=False, keyed=False):
    random, keys = np.random.default_rng(count), [f"k{it}" for it in range(len(is_bag))]
    form = RowFormat(keys, is_bag, 3, 1, weighted, False, True, True, keyed)
    records, most = np.zeros(count, form.dtype), np.iinfo(form.id_type).max
    for name, bound in {
        "starts": 50,
        "lengths": 40,
        "ids": most,
        "group": 2**62,
        "user_item": 9,
    }.items():
        records[name] = random.integers(bound, size=records[name].shape)
    for name in ("numbers", "labels", "weight"):
        records[name] = random.random(records[name].shape)
    values = random.integers(most, size=90, dtype=form.id_type)
    return Rows(form, records, values, random.random(90, np.float32))


def bags_of(rows, chosen, key):
    """Each chosen row's ids and weights."""
    is_bag = rows.format.is_bag
    place = is_bag[:key].count(is_bag[key])
    for record in rows.records[chosen]:
        if key in rows.absent:
            yield [], []
        elif is_bag[key]:
            span = slice(start := record["starts"][place], start + record["lengths"][place])
            yield rows.values[span].tolist(), rows.weights[span].tolist()
        else:
            yield [int(record["ids"][place])], [1.0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    is_bag=st.lists(st.booleans(), min_size=1, max_size=4),
    count=st.sampled_from([0, 1, 17, 512, 1100]),
    padding=st.sampled_from([1, 600]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_a_batch_is_its_rows_key_by_key(is_bag, count, padding, flags):
    weighted, keyed, absent = flags
    rows = replace(random_rows(50, is_bag, weighted, keyed), absent=(0,) * absent)
    chosen = np.random.default_rng(0).integers(50, size=count)
    batch = rows.batch(chosen, count + padding, 0, 1)
    keys = range(len(is_bag))
    bags = [it for key in keys for it in [*bags_of(rows, chosen, key), *[([], [])] * padding]]
    assert batch.ids.lengths().tolist() == [len(ids) for ids, _ in bags]
    assert batch.ids.values().tolist() == [it for ids, _ in bags for it in ids]
    if weighted and any(is_bag):
        assert batch.ids.weights().tolist() == [it for _, weights in bags for it in weights]
    records = rows.records[chosen]
    for found, wanted, fill in (
        (batch.numbers, records["numbers"], 0),
        (batch.labels, records["labels"], 0),
        (batch.weights, records["weight"], 0),
        (batch.groups, records["group"][:, 0], 0),
        (batch.items, records["user_item"][:, 1], -1),
    ):
        assert found[:count].tolist() == wanted.tolist() and (found[count:] == fill).all()


def test_a_row_or_a_bag_that_lies_outside_is_refused():
    rows = random_rows(5, [True])
    for row in (-1, 5):
        with pytest.raises(IndexError):
            rows.batch(np.array([row]), 1, 0, 1)
    rows.records["starts"], rows.records["lengths"] = 89, 2
    with pytest.raises(IndexError):
        rows.batch(np.array([0]), 1, 0, 1)


@pytest.mark.parametrize("step", [0, 2, 3])
def test_a_rank_that_reads_only_its_slice_gets_that_of_the_global_batch(step):
    rows = random_rows(21, [False, True])
    for rank in range(4):
        loader = Loader(rows, 10, 0, rank, 4, shuffle=True, unknown_keys=[0, 1], unknown_rate=0.2)
        with mock.patch.object(Rows, "needs_global_batch", True):
            wanted = vars(loader.batch(step))
        found = vars(loader.batch(step))
        assert torch.equal(found.pop("ids").values(), wanted.pop("ids").values())
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
