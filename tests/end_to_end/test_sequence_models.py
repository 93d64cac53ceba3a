"""SASRec and HSTU, from a log with times and a table of items to a fresh history's next item."""

import numpy as np
import pyarrow.parquet
import pytest

import recsys
from recsys.app.scoring import export, predict, recommend
from recsys.errors import UserError
from tests.support.logs import write
from tests.support.ranks import run_ranks
from tests.support.servers import serving_in_thread

ITEMS, LENGTH = 24, 40


def _live(name, folder):
    settings = [
        *("data=file", f"data.path={folder}/log.csv", "data.split=leave_one_out", "device=cpu"),
        *("data.user=user", "data.item=item", "data.time=time", "data.unknown_rate=0.02"),
        f"data.joins=[{{path:{folder}/items.csv,key:item}}]",
        *(f"model={name}", "model.layers=1", "model.dropout=0.1", "model.top_k=[1]"),
        *("embedding_dim=32", "dense_optimizer.lr=0.02", "trainer.batch_size=512"),
        # At a steady rate, the last steps' noise would outweigh odds of 7 to 3.
        "schedule=cosine",
        *("trainer.max_steps=120", "trainer.eval_every=120", f"run_dir={folder}/run"),
    ]
    summary = recsys.train(settings)
    export(folder / "run", folder / "export", device="cpu")
    predict(folder / "run", folder / "log.csv", folder / "scores.parquet", device="cpu")
    recommend(folder / "run", folder / "best.parquet", top_k=1, device="cpu")
    return summary


def write_walks(folder):
    """Users walk along the items: two steps after a long pause, and otherwise one."""
    rng, log = np.random.default_rng(0), {"user": [], "item": [], "time": []}
    for user in range(400):
        item, time, paused = rng.integers(ITEMS), 1_700_000_000, False
        for _ in range(LENGTH if user < 3 else 7):
            for column, value in zip(log.values(), (f"u{user}", f"i{item}", time), strict=True):
                column.append(value)
            item, paused = (item + 1 + paused) % ITEMS, rng.random() < 0.3
            time += 10**6 if paused else 10
    write(folder / "log.csv", log)
    numbers = range(ITEMS + 2)
    items = {"item": [f"i{i}" for i in numbers], "price": [1.5 * i for i in numbers]}
    write(folder / "items.csv", items | {"tags": [f"t{i % 2}|s{i % 3}" for i in numbers]})
    return log


@pytest.fixture(scope="module", params=["sasrec", "hstu"])
def lived(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    log = write_walks(folder)
    (summary,) = run_ranks(1, _live, request.param, folder)
    return folder, log, summary, recsys.Scorer.load(folder / "export")


def test_it_learns_the_order_and_the_pauses(lived):
    assert lived[2]["test"]["recall@1"] > 0.9  # Without the times, 0.7 is the most.


def test_a_fresh_history_gets_its_next_item(lived):
    scorer = lived[3]
    for history, wanted in (("i3 i4 i5", "i6"), ("i9", "i10"), ("new i0 i1", "i2")):
        best = scorer.recommend({"history": history.split()}, top_k=1)
        assert best["item"].to_pylist() == [wanted]
    assert len(scorer.recommend({"history": []}, top_k=3)) == 3


def test_items_that_no_row_has_differ_by_their_side_features(lived):
    scorer, cold = lived[3], [f"i{ITEMS}", f"i{ITEMS + 1}"]
    as_candidates = scorer.score({"item": cold}, context={"user": "u5"})
    as_events = scorer.user_vectors({"history": [[item] for item in cold]})
    assert abs(np.diff(as_candidates)) > 1e-3 and abs(np.diff(as_events, axis=0)).max() > 1e-3


def test_the_run_the_export_and_a_request_agree(lived):
    folder, log, _, scorer = lived
    wanted = pyarrow.parquet.read_table(folder / "scores.parquet")["score"].to_numpy()
    np.testing.assert_allclose(scorer.score(folder / "log.csv"), wanted, atol=1e-4)
    np.testing.assert_allclose(scorer.score(log), wanted, atol=1e-4)
    for best in pyarrow.parquet.read_table(folder / "best.parquet").to_pylist()[:20]:
        (served,) = scorer.recommend({"user": best["user"]}, top_k=1).to_pylist()
        assert served["item"] == best["item"]
        assert served["score"] == pytest.approx(best["score"], abs=1e-4)


def test_a_file_may_give_histories_as_a_request_does(lived):
    folder, scorer = lived[0], lived[3]
    histories = ["i1|new|i3", None, "|".join(["i2", "i7"] * 30), "i25"]
    rows = {"user": ["u9", "u8", "x", "u7"], "item": ["i4"] * 4, "history": histories}
    rows["time"] = [1_800_000_000] * 4
    from_file = scorer.score(write(folder / "given.parquet", rows))
    np.testing.assert_allclose(from_file, scorer.score(rows), atol=1e-5)
    assert len(set(from_file)) == 4


@pytest.mark.parametrize("spelled", [int, "{:d}".format, lambda it: str(np.datetime64(it, "s"))])
def test_a_history_with_its_times_scores_as_the_stored_events_do(lived, spelled):
    folder, log, _, scorer = lived
    ids, times = (log[it][LENGTH : 2 * LENGTH] for it in ("item", "time"))
    asked = {"item": ["i4"] * 3, "time": [times[-1] + it for it in (10, 10**6, 10)]}
    wanted = scorer.score(asked | {"user": ["u1"] * 3})
    assert abs(wanted[0] - wanted[1]) > 1e-3, "the pause before the request counts"
    # An empty id takes its time with it.
    ids, times = ["", *ids], [spelled(it) for it in (times[0], *times)]
    given = {"user": ["x", "y", "u1"], "history": [ids, ids, None]}
    given |= asked | {"history_times": [times, times, None]}
    text = {
        it: ["|".join(map(str, its or ())) for its in given[it]] for it in given if "hist" in it
    }
    files = write(folder / "times.parquet", given), write(folder / "times.csv", given | text)
    for rows in (given, given | text, *files):
        np.testing.assert_allclose(scorer.score(rows), wanted, atol=1e-5)
    shared = {"user": "x", "history": ids, "history_times": times}
    np.testing.assert_allclose(scorer.score(asked, context=shared), wanted, atol=1e-5)
    assert scorer.recommend(shared, top_k=3) == scorer.recommend({"user": "u1"}, top_k=3)
    with serving_in_thread(folder / "export") as client:
        rows = [dict(zip(given, it, strict=True)) for it in zip(*given.values(), strict=True)]
        np.testing.assert_allclose(client.answer("/score", rows=rows)["scores"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        {"history": [["i1", "i2"]], "history_times": [[1_700_000_000]]},
        {"history": [["i1", "i2"]], "history_times": [[1_700_000_009, 1_700_000_000]]},
        {"history_times": [[1_700_000_000]]},
    ],
)
def test_times_that_do_not_suit_their_history_are_refused(lived, given):
    rows = {"user": ["u1"], "item": ["i1"], "time": [1_800_000_000], **given}
    for source in (rows, write(lived[0] / "wrong.parquet", rows)):
        with pytest.raises(UserError, match="one time for each id of 'history', oldest first"):
            lived[3].score(source)


def test_it_learns_from_the_time_and_the_context_of_a_request(tmp_path):
    """The next item is 1 further on, 2 more after a long pause, and 1 more on the page `b`."""
    rng, log = np.random.default_rng(0), []
    for user in range(300):
        item, time = rng.integers(8), 1_700_000_000
        for paused, page in rng.integers(2, size=(8, 2)):
            item, time = (item + 1 + 2 * paused + page) % 8, time + (10**6 if paused else 10)
            log.append((f"u{user}", f"i{item}", time, "ab"[page]))
    columns = dict(zip(("user", "item", "time", "page"), zip(*log, strict=True), strict=True))
    settings = ["data=file", f"data.path={write(tmp_path / 'log.csv', columns)}", "device=cpu"]
    settings += ["data.user=user", "data.item=item", "data.time=time", "data.context=[page]"]
    settings += ["model=sasrec", "model.layers=1", "model.dropout=0", "embedding_dim=32"]
    settings += ["dense_optimizer.lr=0.01", "trainer.max_steps=150", "trainer.eval_every=150"]
    settings += ["trainer.batch_size=256", f"run_dir={tmp_path}/run", f"export.path={tmp_path}/out"]
    run_ranks(1, recsys.train, settings)
    scorer = recsys.Scorer.load(tmp_path / "out")
    given = {"history": ["i0", "i1"], "history_times": [1_700_000_000, 1_700_000_010]}
    for pause, page, wanted in ((10, "a", 2), (10, "b", 3), (10**6, "a", 4), (10**6, "b", 5)):
        request = given | {"time": 1_700_000_010 + pause, "page": page}
        assert scorer.recommend(request, top_k=1)["item"].to_pylist() == [f"i{wanted}"]
