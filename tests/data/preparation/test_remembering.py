"""What a warm start knows of the runs before it."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from recsys.data import Feature, Join
from recsys.data.preparation import scratch
from recsys.data.readers import source
from recsys.data.settings import SPLITS
from tests.support.logs import contents, encoded, prepared

FEATURES = {
    "past": Feature("history", max_length=99),
    "zone": Feature("id"),
    "brand": Feature("id"),
}
TIMELESS = {"time": None, "features": {"zone": Feature("id"), "brand": Feature("id")}}


def day(number, rows=60):
    """Users and items come and go. Some rows come twice, and are true repeats."""
    random = np.random.default_rng(number)
    log = pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.integers(0, 25, rows) + 5 * number],
            "item": [f"i{n}" for n in random.integers(0, 30, rows) + 3 * number],
            "t": np.sort(random.integers(0, 50, rows)) + 100 * number,
            "zone": [f"z{n}" for n in random.integers(0, 200, rows)],
            "y": np.arange(rows) % 2,
        }
    )
    return pd.concat([log, log[:4]]).sort_values("t", kind="stable")


def run(folder, log, previous=None, items=None, **settings):
    """The side table lists the log's items, with the day of their last row as their brand."""
    if items is None:
        items = log.assign(brand="b" + (log.t // 100).astype(str)).groupby("item").brand.last()
    log.to_csv(folder / "log.csv", index=False)
    items.to_csv(folder / "items.csv")
    defaults = {"user": "user", "item": "item", "time": "t", "features": FEATURES, "min_count": 3}
    defaults |= {"joins": (Join(str(folder / "items.csv"), "item"),), "infer": False}
    return prepared(folder / "log.csv", previous and previous.encoder, **defaults | settings)


def events(data, parts=SPLITS):
    """(user, time, item), each user's in the stored order."""
    fitted = data.encoder.catalog("user", parts).transforms
    users, items = (
        np.array(fitted.state.catalogs[role].ids.to_pylist()) for role in ("user", "item")
    )
    log = fitted.state.events.events
    owners = users.repeat(np.diff(fitted.state.events.offsets))
    found = zip(owners.tolist(), log["time"].tolist(), items[log["item"]].tolist(), strict=True)
    return sorted(found, key=lambda event: event[0])


def pairs(log):
    return Counter(zip(log.user, log.item, strict=True))


def stored_pairs(data, parts=SPLITS):
    return Counter((user, item) for user, _, item in events(data, parts))


def counts(table):
    return dict(zip(table["id"].to_pylist(), table["count"].to_pylist(), strict=True))


def all_counts(data, table):
    return counts(data.encoder.vocabulary(table).table) | counts(
        data.encoder.trained_on.rare[table]
    )


def brands(data):
    table = data.encoder.transforms.sides[0].table
    return dict(zip(table["key"].to_pylist(), table["id::brand"].to_pylist(), strict=True))


@pytest.mark.parametrize("days_in_a_log", [1, 3, 10])
def test_ten_daily_warm_starts_know_what_one_run_knows(tmp_path, monkeypatch, days_in_a_log):
    monkeypatch.setattr(source, "CHUNK_ROWS", 97)
    monkeypatch.setattr(scratch, "_PIECE_ROWS", 83)
    days, daily = [day(n) for n in range(10)], None
    for n in range(1, 11):
        daily = run(tmp_path, pd.concat(days[max(0, n - days_in_a_log) : n]), daily)
    whole = run(tmp_path, log := pd.concat(days))
    assert events(daily) == events(whole) and stored_pairs(daily) == pairs(log)
    assert brands(daily) == brands(whole)
    for table in ("user", "item", "zone"):
        seen = log[table].value_counts()
        assert all_counts(daily, table) == seen.to_dict()
        assert counts(daily.encoder.vocabulary(table).table) == seen[seen >= 3].to_dict()
    for role in ("user", "item"):
        ours, theirs = (data.encoder.catalog(role, SPLITS) for data in (daily, whole))
        assert ours.ids == theirs.ids and ours.counts.tolist() == theirs.counts.tolist()
        assert (
            ours.transforms.state.latest[role]["id::zone"]
            == theirs.transforms.state.latest[role]["id::zone"]
        )
    assert contents(daily)["past"][-64:] == contents(whole)["past"][-64:]
    monkeypatch.setattr(source, "CHUNK_ROWS", len(log))
    assert encoded(daily.encoder, log)["past"] == contents(whole)["past"]
    own = pd.concat(days[-days_in_a_log:]).item.value_counts()
    items = daily.encoder.transforms.state.catalogs["item"]
    assert items.own_counts.tolist() == [own.get(item, 0) for item in items.ids.to_pylist()]


def test_drop_after_bounds_all_of_it(tmp_path):
    days, data = [day(n) for n in range(7)], None
    for log in days:
        data = run(tmp_path, log, data, drop_after=2 if data else None)
    recent = pd.concat(days[-2:])
    for role in ("user", "item"):
        assert set(data.encoder.catalog(role).ids.to_pylist()) == set(recent[role])
    assert set(brands(data)) == set(recent.item)
    assert set(all_counts(data, "zone")) == set(recent.zone)
    assert len(data.encoder.trained_on.rows) == len(recent)
    kept = days[0]
    for before, today in pairwise(days):
        both, kept = pd.concat([before, today]), pd.concat([kept, today])
        kept = kept[kept.user.isin(both.user) & kept.item.isin(both.item)]
    assert stored_pairs(data) == pairs(kept) and len(kept) > len(recent)
    assert "more dropped" in data.describe()


def test_remembered_events_count_as_training_unless_the_log_holds_them_out(tmp_path):
    split = {"split": "time", "valid_fraction": 0, "test_fraction": 0.25}
    first = run(tmp_path, day(0), **split)
    second = run(tmp_path, day(1), first, **split)
    assert stored_pairs(second, ["train"]) == pairs(pd.concat([day(0), day(1)[:48]]))
    again = run(tmp_path, day(1), second, **split)
    assert events(again) == events(second) and stored_pairs(again, ["test"]) == pairs(day(1)[48:])
    said = f"{len(set(day(0).user) | set(day(1).user))} users, "
    assert f"Remembered from the earlier run: {said}" in again.describe()
    assert "64 events (64 more in this log too)" in again.describe()
    assert all_counts(again, "zone") == all_counts(second, "zone")


def test_a_label_that_arrives_late_makes_no_second_event(tmp_path):
    liked = {"features": FEATURES | {"past": Feature("history", positives_only=True)}}
    first = run(tmp_path, day(0), min_count=1, **liked)
    second = run(tmp_path, flipped := day(0).assign(y=1 - day(0).y), first, min_count=1, **liked)
    fresh = run(tmp_path, flipped, min_count=1, **liked)
    assert contents(second)["past"] == contents(fresh)["past"] != contents(first)["past"]
    assert all_counts(second, "user") == all_counts(fresh, "user")


def test_without_times_equal_rows_are_taken_for_the_same(tmp_path):
    first = run(tmp_path, day(0), **TIMELESS)
    second = run(tmp_path, log := pd.concat([day(0)[20:], day(1)]), first, **TIMELESS)
    assert stored_pairs(second) == pairs(day(0)) | pairs(log)
    assert all_counts(second, "zone") == pd.concat([day(0), day(1)]).zone.value_counts().to_dict()
    timed = run(tmp_path, day(1), second)
    assert stored_pairs(timed) == stored_pairs(second)


def test_counts_add_up_for_a_log_with_no_users(tmp_path):
    data, plain = (
        None,
        {"user": None, "item": None, "joins": (), "features": {"zone": Feature("id")}},
    )
    for days in ([0], [0, 1], [1, 2]):
        data = run(tmp_path, pd.concat(map(day, days)), data, max_ids=5, **plain)
    assert all_counts(data, "zone") == pd.concat(map(day, range(3))).zone.value_counts().to_dict()
    assert len(data.encoder.vocabulary("zone")) == 5


def test_a_new_feature_counts_all_rows_and_a_new_column_is_missing_in_old_rows(tmp_path):
    first = run(tmp_path, day(0), features={"brand": Feature("id")}, min_count=1)
    items = pd.DataFrame({"Brand": "new", "size": "big"}, pd.Index(["i5"], name="item"))
    log = pd.concat([day(0), day(1)]).rename(columns={"user": "User"})
    more = FEATURES | {"size": Feature("id")}
    second = run(tmp_path, log, first, items, features=more, min_count=1)
    assert all_counts(second, "zone") == log.zone.value_counts().to_dict()
    assert all_counts(second, "user") == log.User.value_counts().to_dict()
    found = encoded(second.encoder, log[:2].assign(item=["i5", min(set(day(0).item))]))
    assert (found["brand"], found["size"]) == (["new", "b0"], ["big", ""])


def test_rows_that_cannot_be_compared_never_double_a_count(tmp_path):
    first = run(tmp_path, day(0), min_count=1)
    first.encoder = replace(first.encoder, trained_on=None)
    second = run(tmp_path, log := pd.concat([day(0)[30:], day(1)]), first, min_count=1)
    assert all_counts(second, "zone") == Counter(day(0).zone) | Counter(log.zone)
    assert stored_pairs(second) == pairs(pd.concat([day(0), day(1)]))
    assert "the larger of its two counts" in second.describe()


def test_users_of_another_column_start_afresh(tmp_path):
    second = run(tmp_path, day(1), run(tmp_path, day(0)), user="zone")
    assert stored_pairs(second) == pairs(day(1).assign(user=day(1).zone))
    assert "these start afresh" in second.describe()
