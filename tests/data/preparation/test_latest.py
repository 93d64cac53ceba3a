"""Each user's and item's latest known values, against pandas."""

import numpy as np
import pandas as pd
import pytest

from recsys.data import Feature, Join
from recsys.data.encoder.catalog import Catalog
from recsys.data.encoder.encoder import Encoder
from recsys.data.encoder.mapped_files import MappedFiles
from recsys.data.preparation import scratch
from recsys.data.preparation.catalogs import column_owners, latest
from recsys.data.readers import source
from recsys.data.settings import SPLITS
from tests.support.logs import decoded, prepared, write

pytestmark = pytest.mark.quick
ROLES = {"user": "user", "item": "item", "label": None}
FEATURES = {
    "genre": Feature("id"),
    "price": Feature("number", transform="none"),
    "seen": Feature("history", column="seen"),
}
COLUMNS = {"genre": "id::genre", "price": "number::price", "seen": "list:|:seen"}


def random_log(rows, seed=0, users=(0, 40), times=(0, 30)):
    """Times tie, and are out of order. Every column changes, and has gaps."""
    random = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.integers(*users, rows)],
            "item": [f"i{n}" for n in random.integers(*users, rows)],
            "t": random.integers(*times, rows),
            "genre": random.choice(list("abcdef"), rows),
            "price": random.integers(1, 999, rows).astype(float),
            "seen": [f"i{a}|i{b}" for a, b in random.integers(0, 9, (rows, 2))],
        }
    )
    return log.assign(**{name: log[name].mask(random.random(rows) < 0.4) for name in COLUMNS})


def prepared_parts(folder, parts, **settings):
    for part, frame in parts.items():
        frame.to_csv(folder / f"{part}.csv", index=False)
    paths = {f"{part}_path": str(folder / f"{part}.csv") for part in parts if part != "train"}
    settings = {"features": FEATURES, "infer": False, **ROLES, **paths, **settings}
    return prepared(folder / "train.csv", **settings)


def stored(encoder, role, parts=SPLITS):
    """The catalog's latest values as a frame like the log."""
    catalog = encoder.catalog(role, parts)
    frame = catalog.transforms.state.latest[role].to_pandas().set_axis(catalog.ids.to_pylist())
    frame = frame[list(COLUMNS.values())].set_axis(list(COLUMNS), axis=1)
    frame["seen"] = frame.seen.map("|".join)
    return frame.mask(frame == "").sort_index()


def assert_same(found, wanted):
    wanted = wanted[list(COLUMNS)].reindex(found.index)
    assert found.to_csv() == wanted.to_csv()


@pytest.mark.parametrize("time", ["t", None])
def test_they_come_from_the_parts_that_are_asked_for(tmp_path, monkeypatch, time):
    monkeypatch.setattr(source, "CHUNK_ROWS", 37)
    monkeypatch.setattr(scratch, "_PIECE_ROWS", 50)
    parts = {part: random_log(120, n, users=(0, 30 + 15 * n)) for n, part in enumerate(SPLITS)}
    prepared_parts(tmp_path, parts, time=time).encoder.save(tmp_path / "encoder", indexed=True)
    encoder = Encoder.load(tmp_path / "encoder", MappedFiles())
    log = pd.concat(frame.assign(part=n) for n, frame in enumerate(parts.values()))
    log = log.sort_values("t", kind="stable") if time else log
    for last in range(3):
        known = log[log.part <= last]
        assert_same(stored(encoder, "user", SPLITS[: last + 1]), known.groupby("user").last())
        items = known.groupby("item").last().combine_first(log.groupby("item").first())
        assert_same(stored(encoder, "item", SPLITS[: last + 1]), items)
    assert {
        column.num_chunks for t in encoder.transforms.state.latest.values() for column in t
    } == {1}


def test_a_column_too_large_for_32_bit_offsets_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(latest, "_MOST_TEXT_BYTES", 10)
    log = random_log(100, seed=7)
    encoder = prepared_parts(tmp_path, {"train": log}).encoder
    assert_same(stored(encoder, "user"), log.groupby("user").last())
    users = decoded(encoder, next(encoder.catalog("user").batches(64)))
    genres = log.groupby("user").genre.last().fillna("")
    assert dict(zip(users["user"], users["genre"], strict=True)) == genres.to_dict()


def test_catalog_rows_hold_them_and_what_is_joined_on_them(tmp_path):
    log = {"user": [1, 2, 1], "item": list("ppq"), "shop": list("abb"), "seen": ["q", "p|q", None]}
    shops = Join(write(tmp_path / "shops.csv", "shop,town\na,Oslo\nb,Rome\n"), "shop")
    features = {"town": Feature("id"), "seen": Feature("history", separator="|")}
    path = write(tmp_path / "log.csv", log)
    encoder = prepared(path, joins=(shops,), features=features, infer=False, **ROLES).encoder
    (rows,) = Catalog("user", encoder.transforms).chunks(only=np.array([1, 0]))
    users = decoded(encoder, next(rows.in_order(2, 0, 1)))
    assert (users["user"], users["item"]) == (["2", "1"], [(), ()])
    assert (users["town"], users["seen"]) == (["Rome", "Rome"], [["p", "q"], ["q"]])


def test_a_warm_start_keeps_the_values_that_are_still_the_latest(tmp_path):
    monday, tuesday = random_log(90, 1), random_log(60, 2, users=(20, 60), times=(30, 60))
    first = prepared_parts(tmp_path, {"train": monday[:60], "test": monday[60:]}, time="t").encoder
    second = prepared_parts(tmp_path, {"train": tuesday}, time="t", previous=first).encoder
    log = pd.concat([monday, tuesday]).sort_values("t", kind="stable")
    for role in ("user", "item"):
        assert_same(stored(second, role), log.groupby(role).last())
    late = random_log(60, 3, times=(-9, 0))
    third = prepared_parts(tmp_path, {"train": late}, time="t", previous=second).encoder
    assert_same(
        stored(third, "user"),
        pd.concat([late.sort_values("t", kind="stable"), log]).groupby("user").last(),
    )


def test_a_warm_start_on_the_same_rows_learns_nothing_of_those_held_out(tmp_path):
    parts = {"train": random_log(60, 1), "test": random_log(60, 2, times=(30, 60))}
    first = prepared_parts(tmp_path, parts, time="t").encoder
    second = prepared_parts(tmp_path, parts, time="t", previous=first).encoder
    train = parts["train"].sort_values("t", kind="stable")
    assert_same(stored(second, "user", ["train"]), train.groupby("user").last())


@pytest.mark.parametrize("sample", [100_000, 1500])
def test_columns_follow_whoever_they_stay_the_same_for(tmp_path, monkeypatch, sample):
    monkeypatch.setattr(column_owners, "_SAMPLE_ROWS", sample)
    random, t = np.random.default_rng(0), np.arange(6000)
    user, item = random.integers(0, 200, len(t)), random.integers(0, 60, len(t))
    log = pd.DataFrame({"user": user, "item": item, "t": t}).assign(
        genre=item % 7,
        price=item * 10 + (t + 97 * item) // 1500,
        country=pd.Series(user % 5).mask(random.random(len(t)) < 0.3),
        mostly_one=(random.random(len(t)) < 0.03).astype(int),
        place=random.integers(0, 4, len(t)),
        day=t // 1000,
        seen=[f"{a}|{b}" for a, b in random.integers(0, 60, (len(t), 2))],
        unused=sample,
    )
    ids = dict.fromkeys(["genre", "country", "mostly_one", "place", "day"], Feature("id"))
    settings = {"features": FEATURES | ids, "time": "t"}
    first = prepared_parts(tmp_path, {"train": log.sample(frac=1, random_state=0)}, **settings)
    wanted = {"genre": "item", "price": "item", "country": "user", "seen": "user"}
    assert first.encoder.transforms.follows == wanted
    second = prepared_parts(tmp_path, {"train": log[:3]}, previous=first.encoder, **settings)
    assert second.encoder.transforms.follows == wanted
