import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recsys import seeding
from recsys.data import Feature, shuffle
from recsys.data.prefetch import ahead
from tests.support.logs import bags, decoded, prepared, write

pytestmark = pytest.mark.quick
ROWS = 103


def make(folder, **settings):
    columns = {
        "row": range(ROWS),
        "a": [f"a{i % 7}" for i in range(ROWS)],
        "b": ["|".join(f"b{j}" for j in range(i % 4)) for i in range(ROWS)],
        "c": [f"c{i % 2}" for i in range(ROWS)],
        "w": [1 + i % 3 for i in range(ROWS)],
        "y": [i % 2 for i in range(ROWS)],
    }
    features = {"row": Feature("number", transform="none")}
    return prepared(write(folder / "log.csv", columns), features=features, weight="w", **settings)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make(tmp_path_factory.mktemp("log"))


def order(batches):
    return [int(row) for batch in batches for row in batch.numbers[batch.mask, 0]]


def test_each_epoch_holds_every_row_once_in_an_order_of_its_own(data):
    loader = data.loader("train", 10, seed=1)
    first, second = order(loader), order(loader.batches(11))
    assert len(loader) == 11
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second
    assert first != order(data.loader("train", 10, seed=2))
    assert order(loader.batches(7, 15)) == first[70:] + second[:40]
    assert order(data.loader("train", 10, shuffle=False)) == list(range(ROWS))


def test_a_shuffled_row_keeps_its_own_values(data):
    found = decoded(data.encoder, data.loader("train", ROWS).batch(10**9))
    rows = [int(row) for row in found["row"]]
    assert found["a"] == [f"a{i % 7}" for i in rows]
    assert found["b"] == [[f"b{j}" for j in range(i % 4)] for i in rows]
    assert found["y"] == [i % 2 for i in rows]


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_hold_slices_of_one_global_batch(tmp_path, world_size):
    data = make(tmp_path, unknown_rate=0.1)
    for step in (0, 10, 12):
        whole = data.loader("train", 10).batch(step)
        loaders = [
            data.loader("train", 10, rank=r, world_size=world_size) for r in range(world_size)
        ]
        slices = [loader.batch(step) for loader in loaders]
        size = -(-10 // world_size)
        assert order(slices) == order([whole])
        for key in "abc":
            assert [bag for batch in slices for bag in bags(batch, key)] == bags(whole, key)
        for rank, batch in enumerate(slices):
            assert (len(batch.mask), batch.offset, batch.key) == (size, rank * size, whole.key)
            assert batch.total_rows == whole.mask.sum()
            assert batch.total_weight == whole.weights.sum()
            assert not batch.ids.lengths().view(3, size)[:, ~batch.mask].any()
            assert not batch.weights[~batch.mask].any()


def test_the_unknown_row_is_trained_even_where_no_id_is_rare(tmp_path):
    data = make(tmp_path, unknown_rate=0.1)
    loader = data.loader("train", ROWS)
    for key in "abc":
        firsts = [bag[0] for step in range(20) for bag in bags(loader.batch(step), key) if bag]
        assert firsts.count(0) / len(firsts) == pytest.approx(0.1, abs=0.03)
    assert data.loader("train", ROWS, shuffle=False).batch(0).ids.values().all()


def test_a_part_with_no_rows_has_no_batches(data):
    assert list(data.loader("test", 10)) == []


@given(st.integers(0, 2**63 - 1), st.integers(1, 3000))
def test_permutations_are_bijections(key, size):
    assert sorted(shuffle.permute(key, np.arange(size), size)) == list(range(size))


def test_permutations_are_uniform():
    firsts = np.array([shuffle.permute(key, np.arange(2), 10) for key in range(0, 2**60, 2**48)])
    counts = np.bincount(firsts[:, 0] * 10 + firsts[:, 1])
    counts = counts[counts > 0]
    assert len(counts) == 90
    # Chi-squared with 89 degrees of freedom exceeds 140 once in two thousand times.
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 140


def test_data_beyond_one_window_is_still_mixed_and_whole(monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_ROWS", 2000)
    monkeypatch.setattr(shuffle, "BLOCK_ROWS", 8)
    rows = 10_007
    batches = [shuffle.shuffled_rows(5, s, min(s + 300, rows), rows) for s in range(0, rows, 300)]
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert all(len(np.unique(batch * 10 // rows)) == 10 for batch in batches)
    assert np.array_equal(np.concatenate(batches), shuffle.shuffled_rows(5, 0, rows, rows))


def test_any_step_of_a_huge_epoch_needs_no_index():
    rows = shuffle.shuffled_rows(1, 3 * 10**9, 3 * 10**9 + 1000, 4 * 10**9)
    assert len(set(rows)) == 1000
    assert rows.min() < 10**8 < 39 * 10**8 < rows.max() < 4 * 10**9


def test_random_bits_are_those_of_the_torch_generator():
    expected = seeding.random_bits(12345, torch.arange(9)).numpy()
    assert np.array_equal(shuffle.random_bits(12345, np.arange(9)).view(np.int64), expected)


def test_working_ahead_keeps_order_and_errors():
    items = ahead(1 / number for number in (1, 2, 0))
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)
