"""Negatives are drawn from the items that earlier events show to be live."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recsys.data.encoder.events.live import LiveItems
from recsys.data.encoder.events.timeline import EVENT
from recsys.data.encoder.extending import extended
from recsys.data.encoder.fields import values_of
from recsys.data.encoder.id_index import IdIndex
from recsys.data.encoder.negatives import DrawnNegatives
from tests.support.logs import contents, prepared, write

ROLES = {"user": "user", "item": "item", "time": "t", "infer": False, "label": None}
START = 1_700_000_000


def clicks(rows=6000):
    """Each click goes to any of the 20 items on offer. Every 150 rows, a new one replaces one."""
    rng, steps = np.random.default_rng(0), np.arange(rows)
    items = steps // 150 + rng.integers(20, size=rows)
    log = {
        "user": [f"u{n}" for n in rng.integers(rows, size=rows)],
        "item": [f"i{n}" for n in items],
    }
    return pd.DataFrame(log | {"t": START + steps // 2})


def test_live_items_are_those_of_the_last_two_periods_with_events():
    rng, events = np.random.default_rng(0), np.zeros(120, EVENT)
    events["item"], events["time"] = rng.integers(30, size=120), rng.integers(-9, 40, 120) ** 3
    live = LiveItems(events, 2000, IdIndex(pa.array([f"i{n}" for n in range(30)])))
    for time in [*events["time"], *events["time"] + 1, -(10**6), 10**9]:
        before = events[events["time"] < time]
        periods = before["time"] // 2000
        wanted = sorted({*before["item"][np.isin(periods, np.unique(periods)[-2:])]})
        times = np.full(30, time)
        assert np.flatnonzero(live.holds(times, np.arange(30))).tolist() == wanted
        assert live.counts(times)[0] == len(wanted)
        drawn = live.at(times, (np.arange(30) % (len(wanted) or 1) + 0.5) / (len(wanted) or 1))
        assert sorted({*drawn}) == (wanted or [-1])


def test_no_counter_tells_a_drawn_row_from_a_real_one(tmp_path):
    log = write(tmp_path / "log.csv", clicks().to_dict("list"))

    def largest_gap(**settings):
        """Between the two classes' distributions of any input, as Kolmogorov and Smirnov put it."""
        rows = prepared(log, **ROLES, negatives=4, **settings).loader("train", 1).data.records
        rows = rows[rows["weight"] > 0]
        below = rows["numbers"][:, :, None] <= np.quantile(rows["numbers"], np.arange(50) / 50, 0).T
        real = rows["labels"][:, 0] > 0
        assert 4000 < real.sum() < 6000
        return abs(below[real].mean(0) - below[~real].mean(0)).max()

    assert largest_gap() < 0.06
    assert largest_gap(split="random") < 0.06


def test_a_new_item_is_no_example_and_is_counted(tmp_path):
    log = clicks(1500)
    dataset = prepared(write(tmp_path / "log.csv", log.to_dict("list")), **ROLES, negatives=2)
    rows = pd.DataFrame(contents(dataset))
    weights = dataset.loader("train", 1).data.records["weight"]
    is_new = log["t"] == log.groupby("item")["t"].transform("min")
    assert not weights[rows["interaction"] == 1][is_new].any()
    assert f"{(weights == 0).sum()} rows have no weight" in " ".join(dataset.describe().split())


@pytest.mark.parametrize("users", [30, 1500])
def test_a_state_that_grows_draws_as_the_whole_log_does(users, tmp_path):
    log = clicks(1500).assign(user=[f"u{n * 7 % users}" for n in range(1500)])
    whole, early = (
        prepared(
            write(tmp_path / f"{n}.csv", log[:n].to_dict("list")), **ROLES, negatives=3
        ).encoder.transforms
        for n in (1500, 300)
    )
    whole.draws_met_items = False
    early = replace(early, live_period=whole.live_period, draws_met_items=False)
    user, item, time = map(whole.schema.role, ("user", "item", "time"))
    growing, fixed, met = DrawnNegatives(early, "train"), DrawnNegatives(whole, "train"), set()
    for start in range(300, 1500, 75):
        some = log[start : start + 75]
        parsed = {it: pa.array(some[it.column].tolist()).dictionary_encode() for it in (user, item)}
        parsed[time] = pa.array(some["t"].to_numpy() * 10**6)
        early.state.take(early.schema, values_of(parsed), 75, unless_stored=False)
        ours, theirs = (values_of(next(it.added_to(parsed))[0]) for it in (growing, fixed))
        assert ours == theirs
        rows = zip(
            *(ours[it] for it in (user, item, time, *whole.schema.task_fields())), strict=True
        )
        met |= {(who, what, when) for who, what, when, label in rows if not label}
    firsts = log.groupby(["user", "item"])["t"].min().to_dict()
    assert len(met) > 300
    assert all(firsts.get((who, what), np.inf) * 10**6 >= when for who, what, when in met)


def test_a_later_file_is_measured_on_its_own_live_items_once_it_is_taken(tmp_path, capsys):
    log = clicks()
    early, late = (write(tmp_path / f"{n}.csv", log[n:][:900].to_dict("list")) for n in (0, 5000))
    encoder = prepared(early, **ROLES, negatives=2, counters="none").encoder

    def counted(encoder):
        (piece,) = encoder.read(late, labels=True)
        return piece.rows.records["weight"] @ piece.rows.records["labels"][:, 0]

    assert counted(encoder) == 0
    assert "900 rows don't count" in "".join(capsys.readouterr())
    assert counted(extended(encoder, late, ranks_items=False)) > 800


def test_leave_one_out_draws_from_all_items(tmp_path):
    log = clicks(1500).assign(user=[f"u{n % 300}" for n in range(1500)])
    path = write(tmp_path / "log.csv", log.to_dict("list"))
    rows = pd.DataFrame(contents(prepared(path, **ROLES, negatives=2, split="leave_one_out")))
    assert rows["interaction"].tolist() == [1, 0, 0] * 900
    assert {*rows["item"][:150]} - {*log["item"][:150]}
