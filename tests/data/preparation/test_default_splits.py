"""Under the defaults, no example sees its future or its answer."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from recsys.data import Dataset, DataSettings, Feature, Join, prepare
from recsys.data.schema_inference.inspection import inspect_file
from recsys.errors import UserError
from tests.support.logs import contents, prepared

pytestmark = pytest.mark.quick
SPLITS = ("train", "valid", "test")
ROLES = {"user": "user", "item": "item"}


def _log(rows=600, seed=0, users=30, items=40):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in rng.integers(users, size=rows)],
            "item": [f"i{n}" for n in rng.integers(items, size=rows)],
            "tick": np.arange(rows) + 1,
            "y": rng.integers(2, size=rows),
        }
    )


def _saved(frame, folder, name="log.csv"):
    frame.to_csv(folder / name, index=False)
    return folder / name


def _rows(dataset, part):
    return pd.DataFrame(contents(dataset, part))


@pytest.mark.parametrize(
    ("settings", "split"),
    [
        ({}, "stable"),
        ({"time": "tick"}, "time"),
        ({"time": "tick", "sequence": "history", **ROLES}, "leave_one_out"),
        ({"time": "tick", "sequence": "history", "test_fraction": 0.2, **ROLES}, "user_time"),
    ],
)
def test_the_default_split_suits_the_log(settings, split, tmp_path):
    path = _saved(_log(), tmp_path)
    auto, named = (prepared(path, split=it, **settings) for it in ("auto", split))
    assert DataSettings.split == "auto" and f"({split} split)" in auto.describe()
    assert all(contents(auto, part) == contents(named, part) for part in SPLITS)


def test_rows_that_are_nearly_all_repeats_are_split_at_random(tmp_path):
    dataset = prepared(_saved(_log(users=2, items=2).drop(columns="tick"), tmp_path), split="auto")
    assert [dataset.rows(part) for part in SPLITS] == [480, 60, 60]
    assert set(contents(dataset, "test")["user"]) == {"u0", "u1"}


def test_a_seed_for_the_default_split_by_time_is_refused_with_a_way_out(tmp_path):
    path, settings = _saved(_log(), tmp_path), {"time": "tick", "split_seed": 3}
    with pytest.raises(UserError, match=r"data\.split=random"):
        prepared(path, split="auto", **settings)
    assert prepared(path, split="random", **settings).rows("test") == 60


def test_users_of_too_few_rows_are_refused_with_a_way_out(tmp_path):
    path = _saved(_log().assign(user=np.arange(600) // 2), tmp_path)
    settings = {"time": "tick", "sequence": "history", **ROLES}
    with pytest.raises(UserError, match=r"data\.split=time"):
        prepared(path, split="auto", **settings)
    assert prepared(path, split="time", **settings).rows("test") == 60


@pytest.mark.parametrize("split", ["random", "stable"])
@pytest.mark.parametrize("column", [None, "earlier"])
def test_a_training_rows_history_holds_no_held_out_event(split, column, tmp_path):
    log = _log(400).assign(user=np.arange(400) // 10, item=np.arange(400) % 37)
    log["earlier"] = ["|".join(map(str, log.item[n - n % 10 : n])) for n in range(400)]
    features = {"seen": Feature("history", column)}
    settings = {"split": split, "time": "tick", "features": features, "infer": False, **ROLES}
    dataset = prepared(_saved(log, tmp_path), **settings)
    train, test = _rows(dataset, "train"), _rows(dataset, "test")
    for _, own in train.groupby("user"):
        assert own["seen"].tolist() == [own["item"][:n].tolist() for n in range(len(own))]
    place = {(str(it.user), str(it.item)): it.Index % 10 for it in log.itertuples()}
    assert [len(it.seen) for it in test.itertuples()] == [
        place[it.user, it.item] for it in test.itertuples()
    ]
    users = dataset.encoder.catalog("user")
    (described,) = users.chunks()
    most = train.groupby("user").size()[users.ids.to_pylist()].to_numpy()
    assert (described.bag("seen")[1] <= most).all()


@pytest.mark.parametrize("order", ["all rows", "each user's"])
def test_a_log_that_is_newest_first_is_read_as_its_reverse(order, tmp_path):
    log = _log().assign(tick=np.arange(600) // 100)
    log = log if order == "all rows" else log.sort_values("user", kind="stable")
    settings = {"split": "leave_one_out", "time": "tick", "sequence": "history", **ROLES}
    forward, backward = (
        prepared(_saved(log[::step], tmp_path, f"{step}.csv"), **settings) for step in (1, -1)
    )
    assert all(contents(forward, part) == contents(backward, part) for part in SPLITS)
    assert (
        forward.encoder.transforms.state.events.events
        == backward.encoder.transforms.state.events.events
    ).all()


def test_the_interactions_of_guests_train(tmp_path):
    log = _log().drop(columns="y")
    log.loc[::10, "user"] = None
    dataset = prepared(
        _saved(log, tmp_path), label=None, split="leave_one_out", time="tick", **ROLES
    )
    assert [dataset.rows(part) for part in SPLITS] == [540, 30, 30]


def test_a_label_that_is_always_positive_is_refused_with_a_way_out(tmp_path):
    path = _saved(_log().assign(y=1), tmp_path)
    with pytest.raises(UserError, match=r"data\.label=null"):
        prepared(path, **ROLES)
    assert prepared(path, label=None, **ROLES).rows("train") == 600


@pytest.mark.parametrize("share", [1.0, 0.75])
def test_a_guessed_column_that_is_the_answer_is_refused_until_declared_or_ignored(share, tmp_path):
    log, rng = _log(), np.random.default_rng(1)
    log["dwell"] = (log.y * (rng.random(600) < share) * rng.uniform(5, 99, 600)).round(1)
    path = _saved(log, tmp_path)
    with pytest.raises(UserError, match=r"gives the label 'y' away") as refusal:
        prepared(path, ignore=("tick",))
    ignored = re.search(r"data\.ignore=\[(.*?)\]", str(refusal.value))[1].split(",")
    assert ignored == ["tick", "dwell"]
    assert not prepared(path, ignore=tuple(ignored)).features.numbers
    declared = prepared(path, numbers=("dwell",))
    assert "dwell" in declared.features.numbers
    assert ("gives the label" in declared.describe()) == (share == 1)
    config = inspect_file(DataSettings(str(path), label="y"), progress=False).config
    assert re.search(r"ignore: \[.*dwell", config) and "  dwell:" not in config


def _drawn(log, folder, **settings):
    settings = {"label": None, "negatives": 3, "time": "tick", **ROLES, **settings}
    return prepared(_saved(log.drop(columns="y"), folder), **settings)


def _of_real_rows(rows, column):
    """For each row, the value in the real row that it was drawn for."""
    assert (rows["interaction"] == 0).mean() > 0.7
    return rows[column].where(rows["interaction"] == 1).ffill().tolist()


def test_a_drawn_item_brings_its_columns_from_its_nearest_row_gaps_and_all(tmp_path):
    log, rng = _log(3000), np.random.default_rng(1)
    number = log.item.str[1:].astype(int)
    log["paid"] = ((number + 1) * rng.uniform(0.9, 1.1, 3000)).round(2)
    log["brand"] = np.where(rng.random(3000) < 0.5, "b" + (number % 10).astype(str), None)
    log["page"], log["user"] = rng.choice(list("pqr"), 3000), rng.integers(300, size=3000)
    plain = {name: Feature("number", name, transform="none") for name in ("paid", "tick")}
    dataset = _drawn(log, tmp_path, features=plain, split="time")
    assert sorted(dataset.encoder.transforms.item_columns) == ["brand", "paid"]
    for part, known in (("train", log[:2400]), ("test", log)):
        rows = _rows(dataset, part)
        assert rows["page"].tolist() == _of_real_rows(rows, "page")
        for row in rows[rows["interaction"] == 0][::25].itertuples():
            own = known[known.item == row.item]
            gaps = (own.tick - row.tick).abs()
            real = own[gaps == gaps.min()].iloc[0]
            assert row.paid == pytest.approx(real.paid, abs=1e-3)
            assert row.brand == (real.brand if pd.notna(real.brand) else "")


def test_a_column_of_both_the_user_and_the_item_is_refused_with_two_ways_out(tmp_path):
    log = _log(4000, users=100, items=100)
    log["offer"] = (log.item.str[1:].astype(int) + log.user.str[1:].astype(int)) * 1.01
    with pytest.raises(UserError, match=r"data\.ignore=\[offer\].*data\.context=\[offer\]"):
        _drawn(log, tmp_path)
    assert "offer" not in _drawn(log, tmp_path, ignore=("offer",)).features.numbers
    rows = _rows(_drawn(log, tmp_path, context=("offer",)), "train")
    assert rows["offer"].tolist() == _of_real_rows(rows, "offer")


def test_a_users_own_column_stays_though_it_predicts_the_item(tmp_path):
    log = _log(3000, users=200)
    side = log.user.str[1:].astype(int) % 2
    taste = side ^ (np.random.default_rng(1).random(3000) < 0.15)
    log["item"], log["country"] = log.item + taste.astype(str), side.map({0: "no", 1: "pe"})
    assert _drawn(log, tmp_path).encoder.transforms.item_columns == []


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_warm_start_takes_a_log_that_is_too_short_to_measure_on(rows, tmp_path):
    settings = DataSettings(str(_saved(_log(), tmp_path)), label="y", time="tick", **ROLES)
    before = Dataset(prepare(settings, progress=False)).encoder
    later = _log()[:rows].assign(tick=1000, y=0)
    settings = replace(settings, path=str(_saved(later, tmp_path, "quiet.csv")))
    dataset = Dataset(prepare(settings, previous=before, progress=False))
    assert [dataset.rows(part) for part in SPLITS] == [rows, 0, 0]
    assert dataset.features.tasks == before.features.tasks
    with pytest.raises(UserError):
        prepare(settings, progress=False)


@pytest.mark.parametrize("form", ["a list", "only for negatives", "a side table"])
def test_the_answer_is_noticed_in_any_form(form, tmp_path):
    log, rng, joins = _log(2000), np.random.default_rng(1), ()
    if form == "a list":
        log["after"] = np.where(log.y, "view|click", rng.choice(["view", "view|scroll"], 2000))
    elif form == "only for negatives":
        is_given = (log.y == 0) & (rng.random(2000) < 0.9)
        log["after"] = np.where(is_given, rng.choice(["boring", "seen"], 2000), "")
    else:
        side = pd.DataFrame({"tick": log.tick, "after": log.y * rng.uniform(1, 99, 2000)})
        joins = (Join(str(_saved(side, tmp_path, "side.csv")), "tick"),)
    with pytest.raises(UserError, match=r"'after' alone gives the label 'y' away"):
        prepared(_saved(log, tmp_path), joins=joins)


def test_a_column_that_settles_only_half_of_a_class_is_no_answer(tmp_path):
    """As no child is married."""
    log, rng = _log(2000), np.random.default_rng(1)
    is_child = (log.y == 0) & (rng.random(2000) < 0.5)
    log["age"] = np.where(is_child, rng.uniform(0, 16, 2000), rng.uniform(18, 90, 2000)).round(1)
    assert "age" in prepared(_saved(log, tmp_path)).features.numbers


def test_an_items_age_would_tell_a_drawn_row(tmp_path):
    log, rng = _log(4000, users=2000), np.random.default_rng(1)
    days = log.tick / 100
    born = np.floor((days - rng.uniform(0, 2, 4000)) * 5).astype(int)
    log["item"], log["age"] = born + 20, ((days - born / 5) * 24).round(1)
    with pytest.raises(UserError, match=r"'age' keeps rising.*data\.ignore=\[age\]"):
        _drawn(log, tmp_path)


def test_a_basket_does_not_hide_that_a_column_depends_on_both(tmp_path):
    log, rng = _log(10_000, items=300), np.random.default_rng(1)
    log["user"], log["tick"] = rng.integers(400, size=2000).repeat(5), np.arange(2000).repeat(5) + 1
    packs = rng.normal(size=300)[log.item.str[1:].astype(int)]
    log["quantity"] = (packs + 1.3 * rng.normal(size=400)[log.user] + 10).round(2)
    with pytest.raises(UserError, match="'quantity' depends on both"):
        _drawn(log, tmp_path)


def test_where_users_come_back_to_items_those_are_drawn_too(tmp_path):
    """Or having had an item before would prove a row real."""
    rows = _rows(_drawn(_log(2000, users=50), tmp_path), "train")
    real, drawn = (rows[rows["interaction"] == it] for it in (1, 0))
    known = set(zip(real.user, real.item, strict=True))
    assert np.mean([it in known for it in zip(drawn.user, drawn.item, strict=True)]) > 0.5


def test_a_warm_start_holds_out_no_row_that_was_trained_on(tmp_path):
    settings = DataSettings(str(_saved(_log(), tmp_path)), label="y", time="tick", **ROLES)
    before = Dataset(prepare(replace(settings, split="random"), progress=False))
    now = Dataset(prepare(settings, previous=before.encoder, progress=False))
    assert "stay in training" in now.describe()
    assert now.rows("valid") + now.rows("test") < 45  # A fifth of the latest 120, and chance.


def test_a_column_of_times_is_suggested_for_the_split(tmp_path):
    path = _saved(_log().assign(shown_at=1_700_000_000 + 900 * np.arange(600)), tmp_path)
    settings = DataSettings(str(path), label="y")
    assert "set data.time=shown_at" in Dataset(prepare(settings)).describe()
    for chosen in (replace(settings, time="shown_at"), replace(settings, split="stable")):
        assert "set data.time" not in Dataset(prepare(chosen)).describe()


def test_a_copy_of_the_label_is_left_out(tmp_path):
    dataset = prepared(_saved(_log().assign(again=lambda it: it.y), tmp_path))
    assert "again" not in contents(dataset) and "a copy of the label" in dataset.describe()


def test_a_log_of_repeated_examples_is_split_at_random(tmp_path):
    path = _saved(_log(2000, items=20).drop(columns="tick"), tmp_path)
    dataset = Dataset(prepare(DataSettings(str(path), label="y"), progress=False))
    assert [dataset.rows(part) for part in SPLITS] == [1600, 200, 200]
