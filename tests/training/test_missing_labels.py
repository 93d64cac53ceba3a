"""A task's loss and metrics are those of the rows that have its label."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from recsys import distributed
from recsys.data import Dataset, Feature, Label
from recsys.training.objectives.ranking import Ranking
from tests.support.logs import prepared, write
from tests.support.ranks import run_ranks

ROWS = 61


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = torch.nn.Parameter(torch.tensor([1.0, -0.5, 2.0]))

    def forward(self, batch):
        return batch.numbers * self.factors


def _measure(folder):
    data, model = Dataset(folder), Scaled()
    objective, place = (
        Ranking(data.features.tasks),
        {"rank": distributed.rank(), "world_size": distributed.world_size()},
    )
    loss = objective.loss(model, data.loader("train", 64, shuffle=False, **place).batch(0))
    loss.backward()
    assert model.factors.grad.isfinite().all()
    # Some of these batches have no row at all for a task.
    small = data.loader("train", 2, shuffle=False, **place)
    assert all(objective.loss(model, batch).isfinite() for batch in small)
    results = (
        objective.evaluate(model, it).metrics for it in (small, data.loader("test", 4, **place))
    )
    return loss.item(), *results


@pytest.mark.parametrize("ranks", [1, 2])
def test_they_equal_a_plain_calculation(tmp_path, ranks):
    rng = np.random.default_rng(0)
    x, w, spent = (
        rng.normal(size=ROWS).round(3),
        rng.integers(1, 4, ROWS),
        rng.normal(size=ROWS).round(3),
    )
    clicked, bought = rng.integers(2, size=(2, ROWS))
    known = clicked == 1
    columns = {"x": x, "w": w, "clicked": clicked}
    columns |= {
        name: np.where(known, it, None) for name, it in (("bought", bought), ("spent", spent))
    }
    data = prepared(
        write(tmp_path / "a.csv", columns),
        test_path=write(tmp_path / "b.csv", "x,clicked,bought,spent\n1,1,,\n0,0,,\n"),
        label=None,
        labels={"clicked": Label(), "bought": Label(weight=2), "spent": Label(kind="regression")},
        weight="w",
        features={"x": Feature("number", transform="none")},
    )
    results = run_ranks(ranks, _measure, data.folder)
    _, metrics, unlabelled = results[0]

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    standard = (spent[known] - spent[known].mean()) / spent[known].std()
    wanted = log_loss(clicked, sigmoid(x), sample_weight=w)
    wanted += 2 * log_loss(bought[known], sigmoid(-0.5 * x[known]), sample_weight=w[known])
    wanted += np.average((2 * x[known] - standard) ** 2, weights=w[known])
    assert [np.mean([loss for loss, *_ in results]), metrics["loss"]] == pytest.approx(
        [wanted] * 2, 1e-5
    )
    auc = roc_auc_score(bought[known], -x[known], sample_weight=w[known])
    assert metrics["bought/auc"] == pytest.approx(auc)
    assert (metrics["rows"], metrics["bought/rows"]) == (ROWS, known.sum())
    assert (unlabelled["clicked/auc"], unlabelled["bought/rows"]) == (1, 0)
    assert "bought/auc" not in unlabelled
