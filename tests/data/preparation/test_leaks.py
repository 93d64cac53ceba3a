"""Splits that stay put, and warnings about held-out rows that are not."""

import re

import numpy as np
import pandas as pd
import pytest

from recsys.data import Feature
from recsys.errors import UserError
from tests.support.logs import contents, prepared

SPLITS = ("train", "valid", "test")


def log(rows, seed=0, users=30, items=20, priced=True):
    rng = np.random.default_rng(seed)
    item = rng.zipf(1.3, rows) % items if seed % 2 else rng.integers(items, size=rows)
    frame = pd.DataFrame({"user": [f"u{n}" for n in rng.integers(users, size=rows)]})
    frame = frame.assign(item=[f"i{n}" for n in item], genre=[f"g{n % 7}" for n in item])
    frame["y"] = (rng.random(rows) < 0.2 + 0.6 * (item % 2)).astype(int)
    return frame.assign(price=rng.permutation(rows) / 4 + seed * rows) if priced else frame


def split(frame, path, split="stable", **settings):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return prepared(path, split=split, **settings)


def parts_by_price(frame, path, **settings):
    data = split(frame, path, features={"price": Feature("number", transform="none")}, **settings)
    return {price: part for part in SPLITS for price in contents(data, part)["price"]}


def test_a_stable_split_follows_from_a_rows_own_cells(tmp_path):
    frame = log(4000)
    whole = parts_by_price(frame, tmp_path / "a.csv")
    shares = [list(whole.values()).count(part) / 4000 for part in SPLITS]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    assert parts_by_price(frame[:1000], tmp_path / "a.csv").items() < whole.items()
    shuffled = frame.sample(frac=1, random_state=0, ignore_index=True)
    for name, other, settings in [
        ("a.parquet", shuffled[frame.columns[::-1]], {}),
        ("a.csv", frame.assign(price=[f"{price:.3f}" for price in frame.price]), {}),
        ("a.csv", frame.assign(y=1 - frame.y, later=None), {}),
        ("a.csv", frame, {"ignore": ("user",)}),
    ]:
        assert parts_by_price(other, tmp_path / name, **settings) == whole
    assert parts_by_price(frame, tmp_path / "a.csv", split_seed=1) != whole


def test_a_stable_split_is_the_same_in_every_release(tmp_path):
    frame = pd.DataFrame({"price": np.arange(40) / 2, "a": list("pq") * 20, "y": np.arange(40.0)})
    parts = parts_by_price(frame, tmp_path / "a.csv", label_kind="regression")
    assert "".join(parts[price][:2] for price in frame.price).replace("tr", ".") == (
        ".....te....te..............te............va."
    )


def test_too_few_distinct_rows_for_a_stable_split_are_refused(tmp_path):
    frame = pd.DataFrame({"a": list("ppqq") * 50, "y": [0, 1] * 100})
    with pytest.raises(UserError, match=r"data.split=stable, the \w+ part gets none"):
        split(frame, tmp_path / "a.csv")


@pytest.mark.parametrize("priced", [True, False])
@pytest.mark.parametrize("times", [2, 3])
def test_a_log_that_was_saved_several_times_is_noticed(tmp_path, priced, times):
    frame = pd.concat([log(600, priced=priced)] * times)
    assert "are copies of training rows" in split(frame, tmp_path / "a.csv", "random").describe()


def test_exports_that_overlap_are_noticed(tmp_path):
    frame = log(20_000)
    said = split(pd.concat([frame, frame[:1000]]), tmp_path / "a.csv", "random").describe()
    assert "% of the test rows are copies" in said


def test_a_test_file_taken_from_the_training_rows_is_noticed(tmp_path):
    frame = log(3000)
    frame[:40].to_csv(tmp_path / "test.csv", index=False)
    said = split(frame, tmp_path / "a.csv", "random", test_path=str(tmp_path / "test.csv"))
    assert (
        "% of the test rows are copies" in said.describe() and "valid rows" not in said.describe()
    )


@pytest.mark.parametrize("rows", [200, 2000, 20_000])
@pytest.mark.parametrize(
    ("users", "items", "seed"), [(5, 4, 0), (30, 20, 2), (300, 200, 4), (300, 2000, 1)]
)
def test_rows_that_are_equal_by_chance_raise_no_alarm(tmp_path, rows, users, items, seed):
    days = [log(rows, seed + 2 * day, users, items, priced=False) for day in range(3)]
    previous = None
    for day in days:
        data = split(day, tmp_path / "a.csv", "random", previous=previous)
        assert "Warning" not in data.describe()
        previous = data.encoder


def test_a_warm_start_on_a_longer_log_warns_unless_the_split_is_stable(tmp_path):
    frame, path = log(3000), tmp_path / "a.csv"
    first = split(frame[:2700], path, "random")
    said = split(frame, path, "random", previous=first.encoder).describe()
    share = int(re.search(r"trained on (\d+)% of the rows that are now held out", said)[1])
    assert share == pytest.approx(100 * 0.8 * 0.9, abs=6) and "data.split=stable" in said
    first = split(frame[:2700], path)
    assert "Warning" not in split(frame, path, previous=first.encoder).describe()


def test_what_a_grandparent_trained_on_is_remembered(tmp_path):
    path = tmp_path / "a.csv"
    monday = split(log(1000), path, "random")
    tuesday = split(log(1000, seed=2), path, "random", previous=monday.encoder)
    assert "Warning" not in tuesday.describe()
    again = split(log(1000), path, "random", previous=tuesday.encoder, split_seed=1)
    assert "The earlier run trained on" in again.describe()


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1, 1], [0] * 200 + [1] * 200])
def test_labels_in_a_pattern_raise_no_alarm(tmp_path, labels):
    frame = log(400).assign(y=labels * (400 // len(labels)))
    assert "Warning" not in split(frame, tmp_path / "a.csv", "random").describe()
    leaky = frame.assign(outcome=["ab"[y] for y in frame.y])
    with pytest.raises(UserError, match="'outcome' alone gives"):
        split(leaky, tmp_path / "a.csv", "random")


def test_a_stable_split_survives_a_change_of_types(tmp_path):
    frame = log(300).assign(new=lambda it: it.price > it.price.median())
    frame["at"] = pd.date_range("2024-01-01", periods=300, freq="7h").as_unit("ns")
    frame["sizes"] = [[float(n % 3), 2.5] for n in range(300)]
    whole = parts_by_price(frame, tmp_path / "a.parquet", ignore=("sizes",))
    coarser = frame.assign(at=frame["at"].dt.as_unit("s"), new=frame.new.astype(int))
    as_text = frame.assign(
        at=frame["at"].astype(str), sizes=frame.sizes.map(lambda it: [*map(str, it)])
    )
    for other in (coarser, as_text):
        assert parts_by_price(other, tmp_path / "a.parquet", ignore=("sizes",)) == whole
