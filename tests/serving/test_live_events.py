"""`Scorer.observe` and `Scorer.add_items`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from recsys import Scorer
from recsys.cli import main
from recsys.errors import UserError
from tests.serving.timeline import ITEMS, KNOWN, LATER, LOG, SMALL, trained, write
from tests.support.servers import serving_in_thread

PROBES = [row | {"when": LATER[-1]["when"] + 100} for row in LATER]


@pytest.fixture
def ranker(tmp_path_factory):
    return trained(tmp_path_factory, "ranker")


@pytest.fixture
def towers(tmp_path_factory):
    return trained(tmp_path_factory, "towers")


def after(export, *batches):
    scorer = Scorer.load(export)
    for batch in batches:
        scorer.observe(batch)
    return scorer


def figures(scores):
    labels = np.array([row["stars"] >= 4 for row in LATER])
    pairs = np.sign(scores[labels][:, None] - scores[~labels])
    logloss = -np.log(np.where(labels, scores, 1 - scores)).mean()
    return pytest.approx([pairs.mean() / 2 + 0.5, logloss], abs=2e-6)


def test_scoring_and_then_observing_gives_the_runs_test_figures(ranker, tmp_path_factory):
    tested, scorer, live = trained(tmp_path_factory, "tested"), Scorer.load(ranker), []
    frozen = scorer.score(LATER)
    for row in LATER:
        live.append(scorer.score([row])[0])
        assert scorer.observe([row]) == 1
    np.testing.assert_allclose(live, Scorer.load(tested).score(tested.parent / "later.jsonl"), 1e-5)
    assert np.abs(live - frozen).max() > 1e-3
    summary = json.loads((tested.parent / "run/summary.json").read_text())
    for name, scores in (("test", np.array(live)), ("test_frozen", frozen)):
        assert [summary[name]["auc"], summary[name]["logloss"]] == figures(scores)


def test_every_form_of_rows_gives_the_same_state(ranker, tmp_path):
    frame = pd.DataFrame(LATER).assign(when=lambda it: pd.to_datetime(it["when"], unit="s"))
    frame.to_csv(tmp_path / "later.csv", index=False)
    frame[::-1].to_parquet(tmp_path / "reversed.parquet")
    expected = after(ranker, *([row] for row in LATER)).score(PROBES)
    for rows in (LATER, frame, frame.to_dict("list"), tmp_path / "later.csv"):
        np.testing.assert_allclose(after(ranker, rows).score(PROBES), expected, 1e-5)
    backwards = after(ranker, pq.read_table(tmp_path / "reversed.parquet"))
    np.testing.assert_allclose(backwards.score(PROBES), expected, 1e-5)


def test_one_row_has_the_inputs_that_it_has_among_others(ranker):
    scorer = after(ranker, LATER[:40], LATER[40:48], LATER[48:49])
    rows = [*LOG[::9], *PROBES[:5], LATER[0] | {"user": None, "price": None}]
    for some in (rows, [{k: v for k, v in it.items() if k != "when"} for it in rows]):
        alone = [scorer.score([row])[0] for row in some]
        np.testing.assert_allclose(alone, scorer.score(some), 1e-5)


def test_what_the_export_holds_is_not_counted_again(ranker):
    scorer = Scorer.load(ranker)
    assert scorer.observe(LOG[KNOWN - 50 :]) == len(LATER)
    np.testing.assert_array_equal(scorer.score(PROBES), after(ranker, LATER).score(PROBES))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"when": None}, "Row 5 .*'when' is missing"),
        ({"when": 99_000_000_000}, "Row 5 .*'when' is over a year after"),
        ({"stars": None}, "Row 5 .*'stars' is missing"),
        ({"stars": "many"}, "(?i)(row 5|line 6).*'stars'"),
        ({"price": "dear"}, "(?i)(row 5|line 6).*'price'"),
    ],
)
def test_a_bad_batch_changes_nothing(ranker, tmp_path, change, message):
    scorer, rows = Scorer.load(ranker), [*LATER[:5], LATER[5] | change]
    before = scorer.score(PROBES)
    for given in (rows, write(tmp_path / "bad.jsonl", rows)):
        with pytest.raises(UserError, match=message):
            scorer.observe(given)
    np.testing.assert_array_equal(scorer.score(PROBES), before)


def test_other_columns_may_be_missing(ranker, tmp_path):
    bare = [{"when": row["when"], "stars": row["stars"], "item": row["item"]} for row in LATER]
    scores = after(ranker, bare, []).score(PROBES)
    assert np.abs(scores - Scorer.load(ranker).score(PROBES)).max() > 1e-3
    from_file = after(ranker, write(tmp_path / "bare.jsonl", bare))
    np.testing.assert_array_equal(from_file.score(PROBES), scores)


def test_a_column_that_the_log_never_had_is_named_once(ranker, capsys):
    after(ranker, *[[{"usr": "u1", "when": LATER[0]["when"], "stars": 5}]] * 2)
    assert "".join(capsys.readouterr()).count("'usr'") == 1


def test_threads_that_share_a_scorer_lose_no_event(towers):
    scorer = Scorer.load(towers)

    def work(row):
        scorer.add_items([{"item": row["item"], "section": "s1"}])
        scorer.observe([row])
        return row["item"] in scorer.recommend({"user": row["user"]}, 60)["item"].to_pylist()

    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(work, LATER))
    alone = after(towers, LATER)
    alone.add_items([{"item": row["item"], "section": "s1"} for row in LATER])
    users = [{"user": f"u{n}"} for n in range(15)]
    np.testing.assert_allclose(scorer.user_vectors(users), alone.user_vectors(users), atol=1e-6)
    ours, theirs = (dict(zip(*it.item_vectors(), strict=True)) for it in (scorer, alone))
    np.testing.assert_allclose([ours[it] for it in theirs], [*theirs.values()], atol=1e-6)


def test_a_new_user_gets_a_history_and_seen_items(towers):
    rows = [row | {"user": "new"} for row in LOG[:3]]
    scorer, items = after(towers, rows), [row["item"] for row in rows]
    vectors = scorer.user_vectors([{"user": "new"}, {"user": "other", "past": items}])
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-6)
    found = scorer.recommend({"user": "new"}, 100)["item"].to_pylist()
    assert set(found) == {it["item"] for it in ITEMS} - set(items)


@pytest.mark.parametrize("exact", [True, False])
def test_new_and_changed_items_are_recommended_by_their_values(towers, exact):
    scorer, context = Scorer.load(towers, exact=exact), {"user": "nobody"}
    new = {"item": "new", "section": "s1", "grams": 9.0, "price": 3.0}
    scorer.recommend(context)
    scorer.add_items([new, {"item": "i1", "grams": 70}])
    scorer.observe([LATER[0] | {"item": "i2", "price": 44.0}])
    rows = [new, {"item": "i1", "grams": 70, "price": 1.5}, {"item": "i2", "price": 44.0}]
    expected = Scorer.load(towers).score(rows, context)
    found = scorer.recommend(context, 100).to_pydict()
    assert len(found["item"]) == len(set(found["item"])) == len(ITEMS) + 1
    assert found["score"] == sorted(found["score"], reverse=True)
    scores = [found["score"][found["item"].index(row["item"])] for row in rows]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert scorer.recommend(context, 3)["item"].to_pylist() == found["item"][:3]
    assert "new" in scorer.similar_items("i4", 100)["item"].to_pylist()
    assert "new" not in scorer.similar_items("new", 100)["item"].to_pylist()


def test_a_ranker_joins_a_new_items_values(ranker, tmp_path):
    scorer, item = Scorer.load(ranker), {"item": "new", "section": "s2", "grams": 60.0}
    rows = [LATER[0] | {"item": "new"}]
    expected = scorer.score([rows[0] | item])
    with pytest.raises(UserError, match=r"Row 1 .*'user' doesn't describe an item"):
        scorer.add_items([item, {"item": "i1", "user": "u1"}])
    assert scorer.score(rows) != expected
    scorer.add_items(write(tmp_path / "new.jsonl", [item]))
    for given in (rows, write(tmp_path / "rows.jsonl", rows)):
        np.testing.assert_allclose(scorer.score(given), expected, 1e-5)


def test_an_event_of_a_sequence_comes_next(tmp_path):
    lines = (" ".join(map(str, [f"u{n}", *range(n, n + 6)])) for n in range(20))
    (tmp_path / "log.txt").write_text("\n".join(lines))
    data = ["data=file", f"data.path={tmp_path}/log.txt", "data.format=sequences", "model=sasrec"]
    run = ["trainer.max_steps=1", f"run_dir={tmp_path}/run", f"export.path={tmp_path}/export"]
    assert main(["train", *data, *SMALL, *run]) == 0
    (tmp_path / "next.txt").write_text("u0 9 3\n")
    scorer = after(tmp_path / "export", {"user": ["u0"] * 2, "item": [5, 8]}, tmp_path / "next.txt")
    state = scorer._served.encoder.transforms.state
    events = scorer._served._rows.events_of(state.catalogs["user"].index.positions(["u0"])[0])
    assert "".join(state.catalogs["item"].index.ids_at(events["item"].tolist())) == "0123455893"
    assert (events["time"] // 10**6).tolist() == list(range(1, 11))
    for item in (5, 8):
        with serving_in_thread(tmp_path / "export", "--events", tmp_path / "events") as server:
            server.answer("/events", rows=[{"user": "u0", "item": item}])
    files = sorted((tmp_path / "events").glob("*.jsonl"))
    assert [json.loads(it.read_text())["position"] for it in files] == [7, 8]
