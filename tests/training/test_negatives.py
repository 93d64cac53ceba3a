"""Logs that lack negatives: most of them, or all."""

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.app.scoring import export
from recsys.data import Feature, Join, Label
from recsys.data.encoder import negatives
from recsys.errors import UserError
from tests.support.logs import contents, decoded, prepared, write
from tests.support.ranks import run_ranks

RATES = {"a": 0.02, "b": 0.1, "c": 0.4}


def _train(folder, *settings):
    summary = recsys.train(["data=file", "device=cpu", f"run_dir={folder}/run", *settings])
    export(folder / "run", folder / "export", device="cpu")
    return summary


def _clicks(path, rows, kept):
    """Each ad has exactly its rate, before negatives are left out."""
    pairs = [
        (ad, label)
        for ad, rate in RATES.items()
        for label, count in ((1, rows * rate), (0, rows * (1 - rate) * kept))
        for _ in range(round(count))
    ]
    ads, labels = zip(*pairs, strict=True)
    return write(path, {"ad": ads, "y": labels})


def test_scores_and_metrics_are_those_of_the_whole_log(tmp_path):
    sampled, whole = _clicks(tmp_path / "a.csv", 20000, 0.1), _clicks(tmp_path / "b.csv", 500, 1)
    settings = [f"data.path={sampled}", f"data.test_path={whole}", "data.negatives_kept=0.1"]
    settings += ["data.label=y", "data.unknown_rate=0", "data.valid_fraction=0.3"]
    settings += ["model=logistic_regression", "optimizer.lr=0.5", "trainer.batch_size=20000"]
    settings += ["trainer.epochs=60", "trainer.eval_every=60"]
    (summary,) = run_ranks(1, _train, tmp_path, *settings)
    scores = recsys.Scorer.load(tmp_path / "export").score({"ad": list(RATES)})
    np.testing.assert_allclose(scores, list(RATES.values()), rtol=0.1)
    entropy = np.mean([-p * np.log(p) - (1 - p) * np.log(1 - p) for p in RATES.values()])
    for part in ("valid", "test"):
        assert summary[part]["calibration"] == pytest.approx(1, abs=0.06)
        assert summary[part]["logloss"] == pytest.approx(entropy, rel=0.04)


def _visits(folder, name, users, start=0):
    """Each user meets 8 of 40 items, which all have the user's parity."""
    rng = np.random.default_rng(start)
    items = np.concatenate([2 * rng.permutation(20)[:8] + user % 2 for user in range(users)])
    log = {"user": [f"u{n // 8}" for n in range(len(items))], "item": [f"i{n}" for n in items]}
    log |= {"time": (start + np.arange(len(items))).tolist(), "genre": [f"g{n % 5}" for n in items]}
    return write(folder / name, log | {"page": rng.choice(list("pqr"), len(items)).tolist()})


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(negatives, "CHUNK_ROWS", 500)
    items = {"item": [f"i{n}" for n in range(41)], "brand": [f"b{n % 7}" for n in range(41)]}
    return prepared(
        _visits(tmp_path, "log.csv", 200),
        test_path=_visits(tmp_path, "test.csv", 30, start=10**4),
        **{role: role for role in ("user", "item", "time")},
        joins=(Join(write(tmp_path / "items.csv", items), "item"),),
        ids=("genre", "page", "brand"),
        features={"pair": Feature("cross", columns=("page", "genre")), "seen": Feature("history")},
        label=None,
        infer=False,
        negatives=4,
        split="leave_one_out",  # It draws from all items.
        valid_fraction=0,
    )


def test_a_negative_is_its_row_with_an_item_that_is_new_to_the_user(drawn):
    rows = pd.DataFrame(contents(drawn))
    assert rows["interaction"].tolist() == [1, 0, 0, 0, 0] * 1600
    numbers = rows["item"].str[1:].astype(int)
    assert (rows["genre"] == "g" + (numbers % 5).astype(str)).all()
    assert (rows["brand"] == "b" + (numbers % 7).astype(str)).all()
    assert (rows["pair"] == rows["page"] + "\x1f" + rows["genre"]).all()
    for name in ("user", "page", "seen"):
        assert rows[name].tolist() == rows[name][::5].repeat(5).tolist()
    assert (rows.groupby(["user", "item"])["interaction"].nunique() == 1).all()
    counts = np.bincount(numbers[rows["interaction"] == 0])
    assert len(counts) == 40 and abs(counts - 160).max() < 45


def test_held_out_rows_shape_no_training_negative_and_get_their_own(drawn, tmp_path):
    train, test = (pd.DataFrame(contents(drawn, part)) for part in ("train", "test"))

    def pairs(rows, label):
        return set(rows[rows["interaction"] == label][["user", "item"]].itertuples(index=False))

    assert pairs(train, 0) & pairs(test, 1)
    assert not pairs(test, 0) & (pairs(train, 1) | pairs(test, 1))
    pieces = drawn.encoder.read(tmp_path / "test.csv", labels=True, keep=["user"])
    again = [(decoded(drawn.encoder, next(it.batches(len(it)))), it.kept) for it in pieces]
    assert pd.concat([pd.DataFrame(it) for it, _ in again], ignore_index=True).equals(test)
    assert all(rows["user"] == kept["user"].to_pylist() for rows, kept in again)
    later = {"user": ["new"] * 300, "item": ["i3"] * 300, "time": list(range(300))}
    later |= {"genre": ["g3"] * 300, "page": ["p"] * 300}
    pieces = drawn.encoder.read(later, labels=True)
    items = [i for it in pieces for i in decoded(drawn.encoder, next(it.batches(len(it))))["item"]]
    assert (len(items), items.count("i3"), len(set(items))) == (1500, 300, 40)
    assert len(next(drawn.encoder.read(later))) == 300


def test_only_positive_rows_get_negatives(tmp_path):
    log = {"user": list("uuvw"), "item": list("abac"), "y": [1, 0, 0, 0]}
    found = contents(
        prepared(write(tmp_path / "log.csv", log), user="user", item="item", negatives=2)
    )
    assert (found["item"], found["y"]) == (list("accbac"), [1, 0, 0, 0, 0, 0])


def test_a_ranker_learns_from_positives_alone(tmp_path):
    settings = [f"data.path={_visits(tmp_path, 'log.csv', 200)}", "data.negatives=4"]
    settings += ["data.user=user", "data.item=item", "data.infer=false", "model=fm"]
    (summary,) = run_ranks(1, _train, tmp_path, *settings, "trainer.batch_size=256")
    assert summary["test"]["gauc"] > 0.75  # At best 0.81, since 12 of 32 choices are as likely.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"negatives_kept": 0}, "negatives_kept.*above 0"),
        ({"negatives_kept": 0.5, "label_kind": "regression"}, "one binary label"),
        (
            {"negatives_kept": 0.5, "label": None, "labels": dict.fromkeys("yz", Label())},
            "one binary",
        ),
        ({"negatives_kept": 0.5, "label": None, "user": "y", "item": "ad"}, "needs data.label"),
        ({"negatives": 2}, "negatives.*needs data.user and data.item"),
        ({"negatives": -1}, "negatives.*from 0 to"),
        ({"negatives": 2, "label_kind": "regression"}, "no label, or a binary one"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(_clicks(tmp_path / "log.csv", 50, 1), **settings)


def test_a_log_that_leaves_no_item_to_draw_is_refused(tmp_path):
    rows = (f"u{user},i{item}\n" for user in range(9) for item in range(3))
    (tmp_path / "log.csv").write_text("user,item\n" + "".join(rows))
    with pytest.raises(UserError, match="has met every item"):
        prepared(tmp_path / "log.csv", label=None, user="user", item="item", negatives=2)
