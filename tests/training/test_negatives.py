"""Logs that lack negatives: most of them, or all."""

import numpy as np
import pytest

import recsys
from recsys.data import Label
from recsys.errors import UserError
from recsys.run.scoring import export
from tests.data.helpers import prepared, write
from tests.ranks import run_ranks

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
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(_clicks(tmp_path / "log.csv", 50, 1), **settings)
