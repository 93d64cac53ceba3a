import calendar
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from recsys.analysis import importance, observing
from recsys.app import scoring
from recsys.errors import UserError
from tests.runs.test_report import HOSTILE, Page
from tests.support.jobs import commands
from tests.support.ranks import run_ranks
from tests.support.runs import run

CPU = {"device": "cpu"}


def shop(rows, users, seed):
    """A click follows from the item and the price. `town` and `tags` tell nothing."""
    rng = np.random.default_rng(seed)
    item, price = rng.integers(30, size=rows), rng.lognormal(2, 1, rows).round(2)
    logits = 3 * (item % 2) - 1.5 - (np.log(price + 0.01) - 2)
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in rng.integers(users, size=rows)],
            "item": [f"i{n}" for n in item],
            "price": np.where(rng.random(rows) < 0.05, np.nan, price),
            "town": rng.choice(["Köln", HOSTILE], rows),
            "tags": [f"t{n}|t{n % 3}" for n in rng.integers(9, size=rows)],
            "page": rng.choice(["home", "search"], rows),
            "click": (rng.logistic(size=rows) < logits).astype(int),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    shop(3000, 100, 0).to_csv(folder / "log.csv", index=False)
    shop(1000, 130, 1).to_csv(folder / "next.csv", index=False)
    settings = ["data=file", f"data.path={folder}/log.csv", "data.label=click", "data.user=user"]
    settings += ["data.item=item", "data.ignore=[page]", "model.hidden=[8]", "embedding_dim=4"]
    settings += ["device=cpu", "trainer.batch_size=100", "trainer.epochs=3"]
    settings += ["dense_optimizer.lr=0.01", "data.split=random"]
    run(settings, folder / "good", "model=deepfm")
    run(settings, folder / "blind", "data.ignore=[page,price]")
    run(settings, folder / "resplit", "data.split=stable", "trainer.epochs=1")
    scoring.predict(folder / "good", folder / "next.csv", folder / "scores.csv", **CPU)
    return folder


def slices_of(folder):
    stored = json.loads((folder / "slices.json").read_text())
    return {(it["by"], it["name"]): it for it in stored["slices"]}


def test_a_slice_has_the_metrics_of_its_rows_on_any_ranks(folder):
    rows = pd.read_csv(folder / "next.csv").join(pd.read_csv(folder / "scores.csv"))
    line = ["evaluate", folder / "good", folder / "next.csv", "--device", "cpu"]
    ((status, out, _),) = commands(2, [*line, "--by", "page", "--by", "price", "--by", "town"])[0]
    assert status == 0 and "95% intervals: auc ±0.0" in out
    found, known = slices_of(folder / "good"), rows.user.str[1:].astype(int) < 100
    wanted = {("page", "home"): rows.page == "home", ("town", HOSTILE): rows.town == HOSTILE}
    wanted |= {("users", "known"): known, ("users", "new"): ~known}
    wanted["price", "(missing)"] = rows.price.isna()
    top = rows.price.quantile(0.8, interpolation="lower")
    dear = rows.price > top
    wanted["price", f"{rows.price[dear].min():g} to {rows.price.max():g}"] = dear
    for key, mask in wanted.items():
        assert found[key]["rows"] == mask.sum()
        auc = roc_auc_score(rows.click[mask], rows.score[mask])
        assert found[key]["figures"][0][0] == pytest.approx(auc, abs=1e-4)
    assert not any(by == "items" for by, _ in found)
    page = Page(folder / "good/report.html")
    assert {"Slices", HOSTILE, "home"} <= set(page.texts) and "img" not in page.tags
    opening = next(text for text in page.texts if "was trained on" in text)
    assert f"DeepFM was trained on 2,400 rows of {folder}/log.csv, to predict click" in opening
    assert "against 0.5 for a guess" in opening and "below that of giving every row" in opening


@pytest.mark.parametrize("spelt", [1709251200, "2024-03-01T00:00:00Z"])
def test_times_are_sliced_as_dates(spelt, tmp_path):
    log = shop(200, 20, 0)
    later = 1709337630 if spelt == 1709251200 else "2024-03-02T00:00:30Z"
    log.assign(at=[later, spelt] * 100).to_csv(tmp_path / "log.csv", index=False)
    settings = ["data=file", f"data.path={tmp_path}/log.csv", "data.label=click", "data.time=at"]
    run([*settings, "model=fm", "device=cpu", "trainer.max_steps=1"], tmp_path / "run")
    scoring.evaluate(tmp_path / "run", tmp_path / "log.csv", by=["at"], **CPU)
    assert list(slices_of(tmp_path / "run")) == [
        ("at", "2024-03-01"),
        ("at", "2024-03-02 00:00:30"),
    ]


def test_weekdays_are_listed_in_their_order(tmp_path):
    """The log begins on a Friday, and its later days have more rows."""
    days = np.repeat(np.arange(7), 20 * np.arange(1, 8))
    log = shop(len(days), 20, 0).assign(time=1709251200 + 86400 * days)
    log.to_csv(tmp_path / "log.csv", index=False)
    settings = ["data=file", f"data.path={tmp_path}/log.csv", "data.label=click", "data.time=time"]
    run([*settings, "model=fm", "device=cpu", "data.split=random"], tmp_path / "run")
    for file in (None, tmp_path / "log.csv"):
        scoring.evaluate(tmp_path / "run", file, by=["time_weekday"], **CPU)
        assert [name for _, name in slices_of(tmp_path / "run")] == list(calendar.day_name)


def test_the_runs_own_parts_are_sliced_by_features_alone(folder, monkeypatch, capsys):
    metrics = scoring.evaluate(folder / "good", by=["town"], **CPU)
    found = slices_of(folder / "good")
    assert found["town", "Köln"]["rows"] + found["town", HOSTILE]["rows"] == 300
    for name, problem in (("page", "name a file"), ("tags", "several values")):
        with pytest.raises(UserError, match=problem):
            scoring.evaluate(folder / "good", by=[name], **CPU)
    monkeypatch.setattr(observing, "EXACT_ROWS", 100)
    assert scoring.evaluate(folder / "good", by=["town"], **CPU) == metrics
    assert "on a sample of" in capsys.readouterr().out
    assert 50 < sum(it["rows"] for it in slices_of(folder / "good").values()) <= 100


def test_a_comparison_tells_a_gain_from_none(folder, capsys):
    gain = scoring.compare(folder / "blind", folder / "good", **CPU)["test"]["auc"]
    first, second = (scoring.evaluate(folder / it, **CPU)["test"] for it in ("blind", "good"))
    assert gain.value == pytest.approx(second["auc"] - first["auc"]) and gain.margin < gain.value
    assert "better" in capsys.readouterr().out
    file = folder / "next.csv"
    assert scoring.compare(folder / "good", folder / "good", file, **CPU)[str(file)]["auc"] == (
        0,
        0,
    )
    with pytest.raises(UserError, match="don't have the same rows"):
        scoring.compare(folder / "good", folder / "resplit", **CPU)
    assert scoring.compare(folder / "good", folder / "resplit", file, **CPU)


def _explain(run, *file):
    return scoring.explain(run, *file, **CPU)


def test_only_features_that_tell_are_important(folder):
    found = _explain(folder / "good", folder / "next.csv")["features"]
    assert [it["name"] for it in found[:2]] == ["item", "price"] and len(found) == 5
    assert all(it["importance"].value > 2 * it["importance"].margin for it in found[:2])
    assert all(abs(it["importance"].value) < 0.02 for it in found[2:])
    assert [it["bytes"] for it in found[:2]] == [31 * (4 + 1) * 4, 0]
    again = run_ranks(2, _explain, folder / "good", folder / "next.csv")[0]["features"]
    np.testing.assert_allclose(
        *([it["importance"] for it in its] for its in (found, again)), atol=1e-5
    )
    assert "Feature importance" in Page(folder / "good/report.html").texts


def test_many_features_are_screened_on_few_rows_and_the_leaders_measured_on_all(
    folder, monkeypatch
):
    whole = _explain(folder / "good", folder / "next.csv")
    monkeypatch.setattr(importance, "_PASSES", 1)
    monkeypatch.setattr(importance, "_LEADERS", 2)
    monkeypatch.setattr(importance, "_FEWEST_ROWS", 4)  # Too few for an interval.
    screened = _explain(folder / "good", folder / "next.csv")
    assert "marked *" in screened["on"] and "marked" not in whole["on"]
    assert screened["features"][:2] == whole["features"][:2]
    assert [it["rough"] for it in screened["features"][2:]] == [True] * 3
    rest = screened["features"][2:]
    assert all(abs(it["importance"].value) < 0.05 and it["importance"].margin for it in rest)


@pytest.mark.parametrize("model", ["two_tower", "sasrec"])
def test_a_retrieval_model_is_measured_user_by_user(model, tmp_path):
    """Each user keeps to one half of the items."""
    rng, user = np.random.default_rng(0), np.repeat(np.arange(120), 12)
    item = np.concatenate([rng.permutation(20)[:12] for _ in range(120)]) * 2 + user % 2
    log = {"user": user, "item": item, "time": np.arange(len(user)) + 1_700_000_000}
    pd.DataFrame(log | {"kind": np.array(["a", "b"])[item % 2]}).to_csv(
        tmp_path / "log.csv", index=False
    )
    settings = ["data=file", f"data.path={tmp_path}/log.csv", "data.user=user", "data.item=item"]
    settings += ["data.time=time", "data.split=leave_one_out", "data.infer=false", "device=cpu"]
    settings += ["data.features.before={kind:history,max_length:4}", f"model={model}"]
    settings += ["model.top_k=[8]", "embedding_dim=8", "trainer.batch_size=120", "trainer.epochs=4"]
    summary = run([*settings, "dense_optimizer.lr=0.01"], folder := tmp_path / "run")
    assert scoring.evaluate(folder, by=["item"], **CPU)["test"] == pytest.approx(summary["test"])
    found = [it for it in slices_of(folder).values() if it["by"] == "item"]
    recall = np.average([it["figures"][0][0] for it in found], weights=[it["rows"] for it in found])
    assert recall == pytest.approx(summary["test"]["recall@8"])
    assert scoring.compare(folder, folder, **CPU)["test"]["ndcg@8"] == (0, 0)
    lost = {it["name"]: it["importance"] for it in _explain(folder)["features"]}
    assert all(lost[name].value > lost[name].margin for name in ("item", "before"))
    assert "for the most popular items" in Path(folder / "report.html").read_text()
