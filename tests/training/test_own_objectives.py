"""`loss._target_` and `metrics.<name>._target_`, in tiny real runs."""

import contextlib
import io

import numpy as np
import pyarrow.csv
import pytest
import torch
import torchmetrics
from sklearn.metrics import f1_score, ndcg_score

from recsys.app.scoring import evaluate, predict
from tests.support.ranks import run_ranks
from tests.support.runs import checkpoint_at, run, tensors_of, write_log

HERE = "tests.training.test_own_objectives"
F1 = "torchmetrics.classification.BinaryF1Score"


class Scaled(torch.nn.Module):
    def __init__(self, factor=1.0, how="rows"):
        super().__init__()
        self.factor, self.how = factor, how

    def forward(self, logits, labels):
        losses = self.factor * (torch.nn.functional.softplus(logits) - labels * logits)
        return {"rows": losses, "mean": losses.mean(), "detached": losses.detach()}[self.how]


class LastScore(torchmetrics.Metric):
    """It depends on the order of rows, and could not be merged over ranks."""

    def update(self, scores, labels, weights):
        self.last = scores[-1] * weights[-1]

    def compute(self):
        return self.last


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    write_log(folder / "test.csv", rows=51, seed=1)
    settings = [*write_log(folder / "log.csv"), f"data.test_path={folder}/test.csv"]
    return [*settings, "trainer.max_steps=6"], folder / "test.csv"


def _three_losses(settings, root):
    settings = [*settings, "optimizer=sgd", "dense_optimizer=sgd"]
    rates = ("optimizer.lr={}", "dense_optimizer.lr={}")
    fast, slow = ([rate.format(lr) for rate in rates] for lr in (0.3, 0.1))
    run(settings, root / "ours", *fast)
    run(settings, root / "torch", *fast, "loss.y._target_=torch.nn.BCEWithLogitsLoss")
    run(settings, root / "own", *slow, f"loss._target_={HERE}.Scaled", "loss.factor=3")
    return run(settings, root / "own", *slow, f"loss._target_={HERE}.Scaled", "loss.factor=2")


def test_a_loss_trains_like_ours_and_cannot_change_on_the_way(log, tmp_path):
    refusal = run_ranks(2, _three_losses, log[0], tmp_path)[0]
    ours, *others = (tensors_of(checkpoint_at(tmp_path / it)) for it in ("ours", "torch", "own"))
    for other in others:
        torch.testing.assert_close(other, ours)
    assert "loss.factor: was 3, now 2" in str(refusal)


def _measured(settings, test, root):
    more = [f"metrics.f1._target_={F1}", "metrics.f1.threshold=0.45", "trainer.watch=f1"]
    more += [f"metrics.last._target_={HERE}.LastScore", "data.group=user"]
    more += ["metrics.ndcg._target_=torchmetrics.retrieval.RetrievalNormalizedDCG"]
    summary = run(settings, root / "run", *more)
    predict(root / "run", test, root / "scores.csv", keep=["y", "user"])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        again = evaluate(root / "run", test, metric_classes=[F1, "torchmetrics.MeanSquaredError"])
    return summary, again, printed.getvalue()


def test_metrics_equal_scikit_learns_and_are_imported_only_when_named(log, tmp_path):
    summary, again, printed = run_ranks(2, _measured, *log, tmp_path)[0]
    y, user, score = map(np.array, pyarrow.csv.read_csv(tmp_path / "scores.csv").columns)
    lists = [(y[user == it], score[user == it]) for it in set(user)]
    ndcg = np.mean([ndcg_score([a], [b]) if len(a) > 1 else a[0] for a, b in lists])
    wanted = {"f1": f1_score(y, score > 0.45), "last": score[-1], "ndcg": ndcg}
    assert {name: summary["test"][name] for name in wanted} == pytest.approx(wanted, rel=1e-5)
    assert summary["watched"] == "f1" and again["f1"] == summary["test"]["f1"]
    assert again["MeanSquaredError"] == pytest.approx(np.mean((y - score) ** 2), rel=1e-5)
    assert "last" not in again and f"add --metric-class {HERE}.LastScore" in printed


REFUSED = {
    "loss.gamma=2": "Name your class with loss._target_",
    "loss._target_=math.sin": "subclass of torch.nn",
    "loss._target_=torch.nn.HuberLoss loss.delt=1": "unexpected keyword argument 'delt'",
    "loss._target_=torch.nn.HuberLoss loss.reduction=sum": "must be none",
    "loss._target_=torch.nn.PReLU": "neither trained nor saved",
    "loss._target_=torch.nn.BCELoss": "fails on outputs and labels",
    "loss.z._target_=torch.nn.HuberLoss": "loss='z'",
    f"loss._target_={HERE}.Scaled loss.how=mean": "one loss for each row",
    f"loss._target_={HERE}.Scaled loss.how=detached": "no gradient",
    f"metrics.auc._target_={F1}": "another metric has that name",
    f"metrics.z/f1._target_={F1}": "metrics='z'",
    f"metrics.f1._target_={F1} metrics.f1.treshold=1": "treshold",
    "metrics.m._target_=torchmetrics.classification.BinaryConfusionMatrix": "one number",
    "metrics.m._target_=torchmetrics.retrieval.RetrievalMAP": "Set data.group",
    "metrics.m._target_=torchmetrics.SumMetric": "update(scores, labels) fails",
    f"metrics.m._target_={HERE}.LastScore trainer.watch=m": "better one way",
}


def _refusals(settings, folder):
    towers = [it for it in settings if not it.startswith("model")]
    towers += ["model=two_tower", "data.user=user", "data.item=item", f"metrics.f1._target_={F1}"]
    return [str(run(settings, folder, *it.split())) for it in REFUSED], str(run(towers, folder))


def test_a_fault_is_named_before_there_is_a_run(log, tmp_path):
    ((messages, of_retrieval),) = run_ranks(1, _refusals, log[0], tmp_path / "run")
    for message, phrase in zip(messages, REFUSED.values(), strict=True):
        assert phrase in message
    assert "ranks all items" in of_retrieval and not (tmp_path / "run").exists()
