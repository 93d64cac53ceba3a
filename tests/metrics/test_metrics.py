import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from recsys import distributed
from recsys.batch import Batch
from recsys.errors import UserError
from recsys.features import Task
from recsys.metrics.formulas import retrieval_metrics
from recsys.metrics.progressive import Progressive
from recsys.metrics.task import TaskMetrics
from recsys.training.objectives.ranking import Ranking
from tests.support.ranks import run_ranks

ROWS = 1003
TASKS = (Task("click"), Task("spent", "regression", weight=0.5, label_mean=40.0, label_std=8.0))


def sklearn():
    """Imported late, or every forked rank would spend a second on it."""
    from sklearn import metrics

    return metrics


class Echo(nn.Module):
    def forward(self, batch):
        return batch.numbers


def table(weighted, spread=3.0, decimals=1):
    random = np.random.default_rng(0)
    outputs = (spread * random.normal(size=(ROWS, 2))).round(decimals).astype(np.float32)
    click = random.random(ROWS) < 1 / (1 + np.exp(1 - outputs[:, 0] / spread))
    labels = np.stack([click, random.normal(40, 8, ROWS)], axis=1).astype(np.float32)
    weights = random.choice([0, 0.5, 1, 3], ROWS) if weighted else np.ones(ROWS)
    groups = random.integers(-(2**62), 2**62, 150)[random.integers(0, 150, ROWS)]
    return outputs, labels, weights.astype(np.float32), groups


def batches(outputs, labels, weights, groups, size=167):
    """1,003 rows end in a batch of one, which leaves the later ranks nothing but padding."""
    each = -(-size // distributed.world_size())
    offset = distributed.rank() * each
    for start in range(0, len(labels), size):
        rows = np.arange(start, min(start + size, len(labels)))
        mine = rows[offset : offset + each]

        def padded(values, mine=mine):
            padding = np.zeros((each - len(mine), *values.shape[1:]), values.dtype)
            return torch.from_numpy(np.concatenate([values[mine], padding]))

        columns = map(padded, (outputs, labels, weights, np.ones(len(labels), bool)))
        total = float(weights[rows].sum())
        yield Batch(None, *columns, len(rows), total, offset, groups=padded(groups))


def grouped_auc(labels, scores, weights, groups):
    areas, sizes = [], []
    for group in np.unique(groups):
        rows = (groups == group) & (weights > 0)
        if len(set(labels[rows])) == 2:
            areas.append(
                sklearn().roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows])
            )
            sizes.append(weights[rows].sum())
    return np.average(areas, weights=sizes)


def expected(outputs, labels, weights, groups):
    outputs, labels, weights = (x.astype(np.float64) for x in (outputs, labels, weights))
    y, p, by = labels[:, 0], 1 / (1 + np.exp(-outputs[:, 0])), {"sample_weight": weights}
    rate = np.average(y, weights=weights)
    spent = 40 + 8 * outputs[:, 1]
    figures = {
        "click/auc": sklearn().roc_auc_score(y, p, **by),
        "click/pr_auc": sklearn().average_precision_score(y, p, **by),
        "click/logloss": sklearn().log_loss(y, p, **by),
        "click/ne": sklearn().log_loss(y, p, **by)
        / sklearn().log_loss(y, np.full(ROWS, rate), **by),
        "click/calibration": np.average(p, weights=weights) / rate,
        "click/gauc": grouped_auc(y, p, weights, groups),
        "spent/rmse": sklearn().root_mean_squared_error(labels[:, 1], spent, **by),
        "spent/mae": sklearn().mean_absolute_error(labels[:, 1], spent, **by),
    }
    loss = figures["click/logloss"] + 0.5 * (figures["spent/rmse"] / 8) ** 2
    return {**figures, "loss": loss, "rows": ROWS}


def evaluate_and_loss(columns):
    objective = Ranking(TASKS)
    loss = objective.loss(Echo(), next(batches(*columns, size=ROWS)))
    return objective.evaluate(Echo(), batches(*columns)), float(loss)


def past_the_exact_size(columns):
    meter = TaskMetrics(TASKS[0], torch.device("cpu"), exact_rows=200)
    for batch in batches(*columns):
        meter.update(batch.numbers[:, 0], batch, 0)
    assert not meter._exact
    return meter.compute()[0]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_metrics_and_loss_equal_scikit_learn(world_size, weighted):
    columns = table(weighted)
    results = run_ranks(world_size, evaluate_and_loss, columns)
    wanted = expected(*columns)
    for evaluation, _ in results:
        assert evaluation.metrics == pytest.approx(wanted, rel=1e-10)
        assert (evaluation.watched, evaluation.score) == ("loss", -evaluation.metrics["loss"])
    assert np.mean([loss for _, loss in results]) == pytest.approx(wanted["loss"], rel=1e-5)


def test_progressive_metrics_equal_scikit_learn_and_are_stored_in_a_fixed_order():
    _, labels, weights, _ = columns = table(weighted=True)
    progressive, wanted = Progressive(TASKS, window=ROWS), expected(*columns)
    for batch in batches(*columns):
        progressive.add(batch.numbers, batch)
    shown = {name: it for name, it in wanted.items() if not name.endswith(("pr_auc", "ne", "gauc"))}
    assert progressive.of_all() == pytest.approx(shown) == progressive.of_latest()

    weight, (clicks, spent) = weights.sum(), weights.astype(float) @ labels
    stored = [
        [weight, weight * wanted["click/logloss"], clicks * wanted["click/calibration"], clicks],
        [weight, weight * wanted["spent/rmse"] ** 2, weight * wanted["spent/mae"], spent],
    ]
    np.testing.assert_allclose(progressive.state()["sums"], stored, rtol=1e-6)


@pytest.mark.parametrize(
    ("world_size", "spread", "largest_bound"), [(1, 3.0, 1e-3), (3, 3.0, 1e-3), (2, 1e-4, 0.2)]
)
def test_rounded_metrics_lie_within_their_stated_bounds(world_size, spread, largest_bound):
    columns = table(True, spread, decimals=9)
    wanted = expected(*columns)
    for found in run_ranks(world_size, past_the_exact_size, columns):
        assert found["logloss"] == pytest.approx(wanted["click/logloss"], rel=1e-10)
        for name in ("auc", "pr_auc", "gauc"):
            bound = found[f"{name}_error_bound"]
            assert abs(found[name] - wanted[f"click/{name}"]) <= bound + 1e-12
            assert bound < (0.01 if name == "pr_auc" else 0) + largest_bound


def one_task(logits, labels):
    outputs, labels = (np.array(x, np.float32)[:, None] for x in (logits, labels))
    columns = outputs, labels, np.ones(len(labels), np.float32), np.zeros(len(labels), np.int64)
    return Ranking(TASKS[:1]).evaluate(Echo(), batches(*columns))


@given(st.lists(st.tuples(st.integers(-40, 40), st.booleans()), max_size=30))
def test_areas_with_ties_and_saturated_logits(rows):
    logits, labels = zip((0, True), (1, False), *rows, strict=True)
    found = one_task(logits, labels)
    assert found.score == pytest.approx(sklearn().roc_auc_score(labels, logits))
    assert found.metrics["gauc"] == pytest.approx(found.metrics["auc"])
    assert found.metrics["pr_auc"] == pytest.approx(
        sklearn().average_precision_score(labels, logits)
    )


def test_one_class_leaves_out_what_is_undefined():
    found = one_task([0.0, 0.0], [1, 1])
    assert found.metrics == {"logloss": pytest.approx(np.log(2)), "rows": 2}
    assert (found.watched, found.curves) == ("logloss", {})


def test_nothing_to_evaluate_is_a_clear_error():
    with pytest.raises(UserError, match="valid data has no row"):
        one_task([], [])


def test_curves_are_small_and_agree_with_the_figures():
    outputs, labels, *_ = table(False, decimals=9)
    found = one_task(outputs[:, 0], labels[:, 0])
    roc, calibration = found.curves["click"]["roc"], found.curves["click"]["calibration"]
    assert len(roc["fpr"]) <= 200
    assert [roc[axis][end] for end in (0, -1) for axis in roc] == [0, 0, 1, 1]
    assert np.trapezoid(roc["tpr"], roc["fpr"]) == pytest.approx(found.score, abs=1e-3)
    assert sum(calibration["rows"]) == ROWS
    observed = np.average(calibration["observed"], weights=calibration["rows"])
    assert observed == pytest.approx(labels[:, 0].mean(), abs=1e-5)


def test_a_failed_spill_is_one_clear_error(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="TMPDIR"):
        past_the_exact_size(table(False))


def test_recall_and_ndcg_equal_scikit_learn():
    random = np.random.default_rng(0)
    scores, truth = random.random((40, 30)), random.random((40, 30)) < 0.1
    hits = np.take_along_axis(truth, np.argsort(-scores, axis=1), axis=1)
    users = truth.any(1)
    found = retrieval_metrics(
        torch.tensor(hits[users, :10]), torch.tensor(truth[users].sum(1)), [3, 10]
    )
    for k, (recall, ndcg) in zip((3, 10), found.mean(0).tolist(), strict=True):
        assert ndcg == pytest.approx(sklearn().ndcg_score(truth[users], scores[users], k=k))
        assert recall == pytest.approx((hits[users, :k].sum(1) / truth[users].sum(1)).mean())
