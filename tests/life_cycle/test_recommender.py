"""The life of a recommender, and of each model that counts or solves."""

import json
import os
import signal
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys import distributed
from recsys.app.recommending import WithheldTrainer
from recsys.app.scoring import evaluate, export, predict, recommend
from recsys.config import compose
from recsys.errors import UserError
from recsys.serving import predicting
from recsys.serving.listing import Listing
from recsys.training.recommending import ranking
from recsys.training.recommending.withholding import Withholding
from tests.life_cycle.axes import COUNTING
from tests.support.ranks import run_ranks
from tests.support.servers import serving_in_thread

ROWS, START, TESTED = 1500, 1_700_000_000, 1350
SMALL = ["device=cpu", "backend=portable", "model.top_k=[3]"]
RECIPE = [
    *("experiment=recommender", "embedding_dim=8", "model.negatives=16", "trainer.epochs=2"),
    *("trainer.batch_size=256", "recommender.candidates=8"),
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Items come and go. Half of the clicks follow the user's last item, the rest what is new."""
    random, last, rows = np.random.default_rng(0), {}, []
    for n in range(ROWS):
        user, newest = f"u{random.integers(150)}", n // 40 + random.geometric(0.5)
        last[user] = (last[user] * 7 + 1) % 41 if user in last and random.random() < 0.5 else newest
        page, liked = random.choice(["home", "mail"]), int(random.random() < 0.9)
        rows.append((user, f"i{last[user]}", START + 60 * n, page, liked))
    frame = pd.DataFrame(rows, columns=["user", "item", "when", "page", "liked"])
    frame.to_csv(file := tmp_path_factory.mktemp("recommender") / "log.csv", index=False)
    frame[TESTED:].to_csv(file.with_name("last.csv"), index=False)
    return frame, file


def settings_of(file, *more):
    named = ["data=file", f"data.path={file}", "data.user=user", "data.item=item"]
    return [*named, "data.infer=false", *SMALL, *more]


def _train(settings, stop=False):
    """With `stop`, a signal comes while the retriever trains for the ranker."""
    batches = WithheldTrainer._batches

    def signalled(self, phase):
        os.kill(os.getpid(), signal.SIGTERM)
        return batches(self, phase)

    with (
        mock.patch.object(WithheldTrainer, "_batches", signalled if stop else batches),
        mock.patch.object(ranking, "_STEPS_A_ROUND", 15),
    ):
        try:
            return recsys.train(settings)
        except SystemExit as end:
            return end.code


def _use(run, file):
    best = next(iter(sorted(run.glob(f"checkpoints/step-*{summary_of(run)['best_step']}"))))
    export(best, run / "measured", device="cpu")
    predict(best, file.with_name("last.csv"), run / "scores.csv", device="cpu")
    recommend(best, run / "top.csv", top_k=3, exclude=["i40"], device="cpu")
    distributed.gather_objects(None)
    return evaluate(run, device="cpu")


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def check_uses(log, run, ranks, columns=("user", "when")):
    """Commands on the run, a `Scorer` and a server give one list, which is the measured one."""
    (frame, file), summary = log, summary_of(run)
    for split, metrics in run_ranks(ranks, _use, run, file)[0].items():
        assert metrics == pytest.approx(summary[split], abs=1e-6)
        assert summary["stages"][split]["final"]["ndcg@3"] == summary[split]["ndcg@3"]
    scorer, last = recsys.Scorer.load(run / "measured"), frame[TESTED:]
    scores = scorer.score(last[[*columns, "item"]])
    np.testing.assert_allclose(scores, pd.read_csv(run / "scores.csv").score, atol=1e-4)
    predicting.predict(run / "measured", file.with_name("last.csv"), run / "light.csv", (), False)
    np.testing.assert_allclose(scores, pd.read_csv(run / "light.csv").score, atol=1e-4)
    for user, top in list(pd.read_csv(run / "top.csv").groupby("user"))[:20]:
        listed = scorer.recommend({"user": user}, 3, exclude=["i40"])
        np.testing.assert_allclose(listed["score"], top.score, atol=1e-4)
        assert "i40" not in [*top.item, *listed["item"].to_pylist()]
    with serving_in_thread(run / "measured") as client:
        answer = client.answer("/recommend", context={"user": user}, top_k=3, exclude=["i40"])
    assert answer["items"] == listed["item"].to_pylist()
    if "when" in columns:
        hits = []
        for row in last.itertuples():
            earlier = frame[: row.Index].query("user == @row.user").item
            if (row.liked or "page" not in columns) and row.item not in set(earlier):
                context = {it: getattr(row, it) for it in columns}
                listed = scorer.recommend(context, 3).to_pydict()
                hits.append(row.item in listed["item"])
                if hits[-1]:
                    score = listed["score"][listed["item"].index(row.item)]
                    assert score == pytest.approx(scores[row.Index - TESTED], abs=1e-4)
        assert np.mean(hits) == pytest.approx(summary["test"]["recall@3"])
    return scorer


def test_a_recommender_is_stopped_resized_served_and_warm_started(log, tmp_path):
    labelled = ["data.time=when", "data.label=liked", "data.context=[page]", "data.ids=[page]"]
    settings, run = settings_of(log[1], *RECIPE, *labelled), tmp_path / "run"
    job = [*settings, f"run_dir={run}", f"export.path={tmp_path}/export"]
    assert run_ranks(1, _train, job, True) == [143] and not (tmp_path / "export").exists()
    assert not (run / "summary.json").exists()
    with pytest.raises(UserError, match="repeat its command"):
        export(run, tmp_path / "early", device="cpu")
    summary = run_ranks(2, _train, job)[0]
    stages = summary["stages"]["test"]
    assert summary["recommender"]["ranker"] and summary["refit"]["rows"] == 300
    alone = [stages[it]["ndcg@3"] for it in ("trained", "trending", "covisitation", "ease")]
    assert stages["final"]["ndcg@3"] > max(alone)
    assert stages["candidates"]["recall"] > stages["final"]["recall@3"]
    assert "<th>recent popularity</th>" in (run / "report.html").read_text().partition("Stages")[2]
    check_uses(log, run, 1, ("user", "when", "page"))

    scorer, now = recsys.Scorer.load(tmp_path / "export"), START + 60 * ROWS
    scorer.observe(
        [{"user": f"u{n}", "item": "new", "when": now + n, "liked": 1} for n in range(30)]
    )
    assert "new" in scorer.recommend({"user": "stranger"}, 3)["item"].to_pylist()
    assert "new" not in scorer.recommend({"user": "u1"}, 99)["item"].to_pylist()
    assert scorer.recommend({"user": None}, only=["i2"])["item"].to_pylist() == ["i2"]

    later = [f"data.path={log[1].with_name('last.csv')}", f"init_from={run}", "trainer.refit=false"]
    settings = [it for it in settings if not it.startswith("data.path")]
    [warm] = run_ranks(1, _train, [*settings, *later, f"run_dir={tmp_path}/warm"])
    assert warm["stages"]["test"]["covisitation"]["coverage"] > 0
    whole = [
        "schedule=constant",
        "data.valid_fraction=0",
        "data.test_fraction=0",
        f"export.path={tmp_path}/export",
    ]
    kept = recsys.train([*settings, *later, *whole, f"run_dir={tmp_path}/hourly"])["recommender"]
    assert kept["ranker"] and kept["stages"] == summary["recommender"]["stages"]
    assert len(recsys.Scorer.load(tmp_path / "export").recommend({"user": "u1"}, 3)) == 3
    for other in ("data.context=[]", "recommender.retrievers=[trending]"):
        others = [it for it in settings if it.partition("=")[0] != other.partition("=")[0]]
        with pytest.raises(UserError, match="with the same retrievers"):
            recsys.train([*others, *later, *whole, other, f"run_dir={tmp_path}/refused"])

    # A job that finishes what a killed one has fitted replaces the other run's export.
    (run / "summary.json").unlink()
    with mock.patch("recsys.app.recommending.export") as exported:
        recsys.train(job)
    exported.assert_called_once()


def test_the_trained_retriever_may_be_the_only_one_and_k_may_be_huge(log, tmp_path):
    more = ["data.time=when", "recommender.retrievers=[]", "trainer.refit=false"]
    settings = settings_of(log[1], *RECIPE, *more, f"run_dir={tmp_path}")
    summary = _train([it.replace("top_k=[3]", f"top_k=[{10**12}]") for it in settings])
    assert summary["recommender"]["stages"] == ["trained"]


def test_without_times_it_trains_two_towers_and_lists_once_for_each_user(log, tmp_path):
    settings = settings_of(log[1], *RECIPE, "data.repeats=true", "model.output_dim=8")
    assert compose(settings).model.target.__name__ == "TwoTower"
    [summary] = run_ranks(1, _train, [*settings, f"run_dir={tmp_path}"])
    assert "repeats" in summary["stages"]["test"] and "test_frozen" not in summary
    check_uses(log, tmp_path, 2, ("user",))


@pytest.mark.parametrize("model", COUNTING)
def test_a_model_that_counts_is_measured_as_it_is_served(log, tmp_path, model):
    settings = settings_of(log[1], f"model={model}", "data.time=when", f"run_dir={tmp_path}")
    [summary] = run_ranks(1, _train, settings)
    assert summary["steps"] == 0 and summary["recommender"]["stages"] == [model]
    assert summary["test"]["recall@3"] > summary["test"]["popularity_recall@3"]
    scorer, past = check_uses(log, tmp_path, 1), Listing.past
    with pytest.raises(UserError, match="has no vectors"):
        scorer.similar_items("i1")
    with pytest.raises(UserError, match="with vectors"):
        export(tmp_path, tmp_path / "indexed", faiss=True, device="cpu")

    def overtaken(self):
        found = past(self)
        scorer.observe([{"user": "u1", "item": "new", "when": START + 60 * ROWS}])
        return found

    before = scorer.score(rows := [{"user": "u1", "item": "i2"}])
    with mock.patch.object(Listing, "past", overtaken):
        assert scorer.score(rows) == before


def test_a_placeholder_date_ages_nothing_and_idle_settings_are_named(log, tmp_path, capsys):
    stray = log[0][:1].assign(item="i2", when=4_102_444_800)
    pd.concat([log[0], stray]).to_csv(file := tmp_path / "log.csv", index=False)
    more = ["model=trending", "model.half_life=30m", "trainer.refit=false", "optimizer.lr=0.5"]
    places = [f"run_dir={tmp_path}/run", f"export.path={tmp_path}/export"]
    recsys.train(settings_of(file, "data.time=when", *more, *places))
    assert capsys.readouterr().err.count("these do nothing: optimizer.lr.") == 1
    scorer = recsys.Scorer.load(tmp_path / "export")
    wanted = scorer.recommend({"user": "u3", "when": START + 60 * ROWS}, 3)
    assert scorer.recommend({"user": "u3"}, 3) == wanted and min(wanted["score"].to_pylist()) > 0
    recommend(tmp_path / "export", tmp_path / "top.csv", top_k=3, users=["u3"], device="cpu")
    assert pd.read_csv(tmp_path / "top.csv").item.tolist() == wanted["item"].to_pylist()


@pytest.mark.parametrize("split", ["time", "leave_one_out", "user_time", "random"])
def test_the_rankers_rows_are_kept_from_its_retrievers(log, split):
    settings = compose(
        settings_of(log[1], "model=ease", "data.time=when", f"data.split={split}")
    ).data
    data = Withholding(recsys.data.prepare(settings), split)
    records, times = data.loader("train", 1).data.records, data.training_times()
    is_kept, users = records["weight"] > 0, records["user_item"][:, 0]
    assert 0.05 < 1 - is_kept.mean() < 0.2 and np.flatnonzero(~is_kept).tolist() == [*data.withheld]
    assert sorted(data.kept.events["time"]) == sorted(times[is_kept])
    latest = pd.Series(times[is_kept]).groupby(users[is_kept]).max()
    assert (times[~is_kept] > latest.reindex(users[~is_kept], fill_value=0)).all() == (
        split != "random"
    )


def test_a_log_of_a_few_dates_withholds_the_last(log, tmp_path):
    dates, file = START + 86400 * (np.arange(ROWS) // 300), tmp_path / "days.csv"
    log[0].assign(when=dates).to_csv(file, index=False)
    settings = compose(settings_of(file, "model=ease", "data.time=when")).data
    data = Withholding(recsys.data.prepare(settings), "time")
    times = data.training_times()
    assert data.withheld.tolist() == np.flatnonzero(times == times.max()).tolist()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("model=trending data.stream=true", "needs prepared data"),
        ("model=trending export.every=5", "whole only at its end"),
        ("model=covisitation model.decay=2", "from 0 to 1"),
        ("experiment=recommender model=ease", "needs a trained retriever"),
        ("experiment=recommender data.valid_fraction=0", "validation split"),
    ],
)
def test_what_cannot_work_is_refused(log, tmp_path, more, words):
    with pytest.raises(UserError, match=words):
        recsys.train(
            settings_of(log[1], "data.time=when", *more.split(), f"run_dir={tmp_path}/run")
        )
    assert not (tmp_path / "run").exists()


def test_a_rankers_order_is_measured_as_a_server_gives_it(log, tmp_path):
    frame, file = log
    timed = ["data.time=when", "trainer.max_steps=4", "embedding_dim=4", "trainer.refit=false"]
    recsys.train(
        settings_of(
            file, *timed, "model=trending", f"export.path={tmp_path}/first", f"run_dir={tmp_path}/a"
        )
    )
    second = [it for it in settings_of(file, *timed, "data.negatives=2") if "top_k" not in it]
    recsys.train([*second, f"export.path={tmp_path}/second", f"run_dir={tmp_path}/b"])
    found = evaluate(tmp_path / "a", ranker=tmp_path / "second", candidates=6, device="cpu")["test"]
    assert found["without_ranker"] == pytest.approx(summary_of(tmp_path / "a")["test"])
    by_page = settings_of(file, *timed, "model=trending", "data.session=page", "data.repeats=true")
    recsys.train([*by_page, f"run_dir={tmp_path}/c"])
    with pytest.raises(UserError, match=r"same data\.user and data\.session"):
        evaluate(tmp_path / "c", ranker=tmp_path / "second", device="cpu")
    flags, hits = ["--ranker", tmp_path / "second", "--candidates", 6], []
    with serving_in_thread(tmp_path / "first", *flags) as client:
        for row in frame[TESTED:].itertuples():
            if row.item not in set(frame[: row.Index].query("user == @row.user").item):
                context = {"user": row.user, "when": row.when}
                hits.append(
                    row.item in client.answer("/recommend", context=context, top_k=3)["items"]
                )
    assert np.mean(hits) == pytest.approx(found["recall@3"]) != found["without_ranker"]["recall@3"]
