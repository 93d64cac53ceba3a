"""Retrieval under a split by time, against `Scorer.recommend` and plain loops over the log."""

import contextlib
import io
import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.app import scoring
from recsys.data import Dataset, DataSettings, prepare
from recsys.errors import UserError
from recsys.models import retrieval, top_items
from recsys.training.objectives import replay
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.ranks import run_ranks

K, START = 4, 1_700_000_000
COMMON = "data=file data.path=log.csv data.item=item data.time=time data.infer=false device=cpu"
COMMON += f" embedding_dim=8 model.top_k=[{K}] trainer.max_steps=4 trainer.batch_size=64"
TOWERS = "model=two_tower data.user=user data.label=liked data.ids=[device] data.label_delay=3m"
TOWERS += " model.user_side=[device] data.features.past={kind:history,max_length:3}"
RUNS = {
    "towers": f"{TOWERS} trainer.refit=false",
    "sessions": "model=sasrec data.session=visit data.repeats=true trainer.refit=false",
}


def write_log(folder, rows=900):
    """Items, users and visits come and go, some rows share a moment, and some are guests'."""
    random, n = np.random.default_rng(0), np.arange(rows)
    log = pd.DataFrame(
        {
            "user": [f"u{it}" if it % 11 else "" for it in n // 30 + random.integers(0, 12, rows)],
            "visit": [f"s{it}" for it in n // 10 + random.integers(0, 3, rows)],
            "item": [f"i{it:02}" for it in n // 18 + random.integers(0, 7, rows)],
            "time": START + n // 2 * 120,
            "device": random.choice(["phone", "desk", "tv"], rows),
            "liked": (random.random(rows) < 0.8).astype(int),
        }
    )
    log[:800].to_csv(folder / "log.csv", index=False)
    log[800:].to_csv(folder / "later.csv", index=False)
    return log


def train(name, settings):
    return recsys.train([*COMMON.split(), *settings.split(), f"run_dir={name}"])


def _in(folder, work, *args):
    with contextlib.chdir(folder):
        return work(*args)


def _train_all():
    summaries = {name: train(name, settings) for name, settings in RUNS.items()}
    for name in RUNS:
        scoring.export(name, f"{name}-export")
    return summaries


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    log = write_log(folder := tmp_path_factory.mktemp("replay"))
    return folder, log, run_ranks(1, _in, folder, _train_all)[0]


def mean_of(lists, events):
    places = [it.index(item) for it, item in zip(lists, events.item, strict=True) if item in it[:K]]
    gains = sum(1 / math.log2(place + 2) for place in places)
    return {f"recall@{K}": len(places) / len(events), f"ndcg@{K}": gains / len(events)}


def events_of(name, log, start, stop):
    """The rows that count: for `towers`, liked ones whose item is new to their user."""
    rows = log[start:stop]
    if name == "sessions":
        return rows
    is_new = [it.item not in set(seen_by(log, it).item) for it in rows.itertuples()]
    return rows[np.array(is_new) & (rows.liked == 1)]


def seen_by(log, event):
    return log[(log.user == event.user) & (log.user != "") & (log.time < event.time - 180)]


def most_popular(log, events, window):
    """The baseline's lists for `towers`."""
    counts, named, lists = Counter(log[:640].item), log[log.user != ""], []
    order = [*sorted(set(log[:800].item)), *log[800:].item]  # A file's new items come last.
    for event in events.itertuples():
        past = named[named.time < event.time - 180]
        recent = Counter(past[(past.time >= event.time - 180 - window) & (past.liked == 1)].item)
        known = {*counts, *past.item} - set(seen_by(log, event).item)
        lists.append(sorted(known, key=lambda it: (-recent[it], -counts[it], order.index(it))))
    return lists


def assert_has(metrics, expected, prefix=""):
    assert {it: metrics[prefix + it] for it in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", RUNS)
def test_the_figures_are_those_of_a_request_at_each_events_time(shop, name):
    folder, log, summaries = shop
    scorer, events = recsys.Scorer.load(folder / f"{name}-export"), events_of(name, log, 720, 800)
    columns = ["visit", "time"] if name == "sessions" else ["user", "device", "time"]
    lists = [
        scorer.recommend(it, 99)["item"].to_pylist() for it in events[columns].to_dict("records")
    ]
    assert_has(summaries[name]["test"], mean_of(lists, events))
    assert summaries[name]["test"]["events"] == len(events) < 80 + (name == "sessions")
    assert 0 < summaries[name]["test"][f"recall@{K}"] < 1
    for offered, time in zip(lists, events.time, strict=True):
        assert set(offered) <= set(log[log.time < time].item)


def test_the_baseline_is_recent_popularity_with_the_best_window_on_validation(shop):
    folder, log, summaries = shop
    test, events = summaries["towers"]["test"], events_of("towers", log, 640, 720)
    events = events[events.user != ""]
    tried = {it: mean_of(most_popular(log, events, it), events) for it in (300, 900, 3600, 10800)}
    window = max(tried, key=lambda it: list(tried[it].values()))
    assert test["recent_popularity_seconds"] == window
    events = events_of("towers", log, 720, 800)
    assert_has(test, mean_of(most_popular(log, events, window), events), "recent_popularity_")
    assert_has(test, mean_of(most_popular(log, events, 10**9), events), "popularity_")
    assert "for recent popularity (window: " in (folder / "towers/report.html").read_text()


def test_frozen_figures_are_those_of_a_server_that_gets_no_events(shop):
    folder, log, summaries = shop
    scorer, lists = recsys.Scorer.load(folder / "sessions-export"), []
    for event in log[720:800].itertuples():
        is_known = event.visit in set(log[:720].visit)
        context = {"visit": event.visit if is_known else None, "time": int(log.time[720])}
        lists.append(scorer.recommend(context, K)["item"].to_pylist())
    assert_has(summaries["sessions"]["test_frozen"], mean_of(lists, log[720:800]))


def test_seen_items_are_offered_by_default_only_with_repeats(shop):
    folder, log, _ = shop
    for name, column in (("sessions", "visit"), ("towers", "user")):
        scorer, owner = recsys.Scorer.load(folder / f"{name}-export"), log[column][401]
        seen = set(log[:800].item[log[column] == owner])
        for given, offers in ((None, name == "sessions"), (True, False), (False, True)):
            offered = scorer.recommend({column: owner}, 99, exclude_seen=given)["item"].to_pylist()
            assert seen & set(offered) == (seen if offers else set())


def _in_small_blocks():
    retrieval._ROWS_ON_A_RANK, top_items.SCORES_AT_ONCE = 8, 500


def _analyse():
    _in_small_blocks()
    found = {name: scoring.evaluate(name, by=["item"]) for name in RUNS}
    return found, scoring.evaluate("towers", "later.csv"), scoring.explain("towers")


def test_commands_replay_alike_on_two_ranks_and_a_file_follows_the_log(shop):
    folder, log, summaries = shop
    found, later, explained = run_ranks(2, _in, folder, _analyse)[0]
    assert found == {it: {s: summaries[it][s] for s in ("valid", "test")} for it in RUNS}
    window, events = later["recent_popularity_seconds"], events_of("towers", log, 800, 900)
    assert window == summaries["towers"]["valid"]["recent_popularity_seconds"]
    assert_has(later, mean_of(most_popular(log, events, window), events), "recent_popularity_")
    assert {it["name"] for it in explained["features"]} == {"user", "item", "device", "past"}
    slices = json.loads((folder / "sessions/slices.json").read_text())["slices"]
    hits = sum(it["rows"] * it["figures"][0][0] for it in slices if it["by"] == "item")
    assert hits / 80 == pytest.approx(summaries["sessions"]["test"][f"recall@{K}"])


def _on_gpus():
    _in_small_blocks()
    return scoring.evaluate("towers", device="cuda")["test"]


@pytest.mark.simulated
def test_gpus_replay_as_a_cpu_does(shop):
    folder, _, summaries = shop
    assert run_on_pretend_gpus(2, _in, folder, _on_gpus) == [summaries["towers"]["test"]] * 2


def _with_a_refit():
    printed = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.setitem(replay.MOST_EVENTS, "test", 30)
        summary = train("refitted", TOWERS)
        again = scoring.evaluate("refitted")["test"]
    with pytest.raises(UserError, match="measured in different ways"):
        scoring.compare("towers", train("again", RUNS["towers"] + " data.repeats=true")["run_dir"])
    scoring.recommend("again", "best.csv", top_k=999)
    later = scoring.evaluate("refitted", "later.csv")
    return summary, again, later, scoring.compare("towers", "refitted")["test"], printed.getvalue()


def test_samples_refits_comparisons_and_the_advice_on_repeats(shop):
    folder, log, summaries = shop
    [(summary, again, later, gains, printed)] = run_ranks(1, _in, folder, _with_a_refit)
    assert summary["test"] == again and again["events"] <= again["sampled_rows"] <= 30
    assert later["recent_popularity_seconds"] == summary["valid"]["recent_popularity_seconds"]
    assert gains[f"recall@{K}"].value == 0
    repeats = json.loads((folder / "again/summary.json").read_text())["test"]
    assert repeats["events"] == log[720:800].liked.sum() > summaries["towers"]["test"]["events"]
    assert set(pd.read_csv(folder / "best.csv").groupby("user").size()) == {
        log[:800].item.nunique()
    }
    assert printed.count("unless you set data.repeats=true") == 1
    assert "(recent popularity 0." in printed


def test_beside_a_session_the_user_keeps_its_feature_counter_and_groups(shop):
    roles = {"user": "user", "session": "visit", "item": "item", "time": "time", "label": "liked"}
    settings = DataSettings(path=str(shop[0] / "log.csv"), infer=False, **roles)
    schema = Dataset(prepare(settings)).encoder.transforms.schema
    assert (schema.roles["user"], schema.roles["group"]) == ("visit", "user")
    assert {"user", "user_counter", "visit_counter", "item_counter"} <= schema.features.keys()


@pytest.mark.parametrize(
    ("changes", "replays"),
    [({"split": it}, it == "time") for it in ("time", "user_time", "leave_one_out", "stable")]
    + [({"split": "random"}, False), ({"valid_path": "b"}, True), ({"sequence": "s"}, False)],
)
def test_only_rows_that_are_held_out_by_time_are_replayed(changes, replays):
    assert DataSettings(path="a", user="u", item="i", time="t", **changes).replays == replays
