import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from recsys.analysis.intervals import of_means, of_predictions
from recsys.analysis.slices import Slicer
from recsys.features import Task

CLICK, RATING = Task("click"), Task("rating", "regression", label_mean=3, label_std=2)


def measured(z, y, weights=None, groups=None, tasks=(CLICK,)):
    weights = np.ones(len(z)) if weights is None else weights
    units = np.arange(len(z)) if groups is None else groups
    z, y = (np.reshape(it, (len(z), -1)).astype(np.float32) for it in (z, y))
    return of_predictions(tasks, z, y, weights, groups, units)


def test_the_values_are_scikit_learns_with_weights_ties_and_missing_labels():
    rng = np.random.default_rng(0)
    z, w = rng.normal(size=(500, 2)).round(1), rng.integers(4, size=500).astype(float)
    y = np.stack([z[:, 0] + rng.normal(size=500) > 0, rng.normal(3, 2, 500)], axis=1)
    y[::7, 1] = np.nan
    values = measured(z, y, w, tasks=(CLICK, RATING)).values
    given, rated = {"sample_weight": w}, ~np.isnan(y[:, 1])
    assert values["click/auc"] == pytest.approx(metrics.roc_auc_score(y[:, 0], z[:, 0], **given))
    precision = metrics.average_precision_score(y[:, 0], z[:, 0], **given)
    assert values["click/pr_auc"] == pytest.approx(precision)
    errors = (3 + 2 * z[:, 1] - y[:, 1])[rated]
    assert values["rating/mae"] == pytest.approx(np.average(abs(errors), weights=w[rated]))


def test_the_margin_of_auc_is_delongs():
    rng = np.random.default_rng(1)
    y = rng.random(600) < 0.3
    z = (y + rng.normal(size=600)).round(1)
    wins = (np.sign(z[y, None] - z[~y]) + 1) / 2
    variance = wins.mean(1).var(ddof=1) / y.sum() + wins.mean(0).var(ddof=1) / (~y).sum()
    assert measured(z, y).estimates()["auc"].margin == pytest.approx(
        1.96 * variance**0.5, rel=0.005
    )


def test_intervals_are_as_wide_as_new_rows_scatter_also_where_users_repeat():
    rng, users = np.random.default_rng(2), np.repeat(np.arange(150), 8)
    found = []
    for _ in range(600):
        z = rng.normal(size=150)[users] + rng.normal(size=1200)
        y = z + 2 * rng.normal(size=150)[users] + rng.normal(size=1200) > 0
        first, second = (measured(it, y, groups=users) for it in (z, z + rng.normal(0, 0.1, 1200)))
        found.append(first.estimates() | {"gain": second.minus(first).estimates()["auc"]})
    assert set(found[0]) == {"auc", "pr_auc", "gauc", "logloss", "ne", "calibration", "gain"}
    for name in found[0]:
        values, margins = np.array([it[name] for it in found]).T
        assert margins.mean() == pytest.approx(1.96 * values.std(), rel=0.1), name
    assert found[0]["gain"].margin < found[0]["auc"].margin / 10


def test_too_few_rows_give_a_value_and_no_interval():
    assert measured(np.arange(20), np.arange(20) % 2).estimates()["auc"] == (0.55, None)
    assert measured(np.arange(99), np.arange(99) > 95).estimates()["auc"] == (1, None)
    assert list(measured(np.arange(99), np.zeros(99)).values) == ["logloss"]


def test_users_are_paired_by_name():
    values, names = np.random.default_rng(3).random(50), np.arange(50)
    first = of_means({"recall": values}, names)
    second = of_means({"recall": values[::-1] + 0.01}, names[::-1])
    assert second.minus(first).estimates()["recall"] == pytest.approx((0.01, 0))


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (["b", None, "a", "b"], ["b", "(missing)", "a"]),
        ([2.0, None, 1.0, 2.0], ["1", "2", "(missing)"]),
        (list(map(str, range(100))), ["0 to 19", "20 to 39", "40 to 59", "60 to 79", "80 to 99"]),
        ([0.0] * 70 + list(map(float, range(1, 31))), ["0", "1 to 10", "11 to 30"]),
        ([f"x{n}" for n in range(30)], [*(f"x{n}" for n in range(20)), "(10 other values)"]),
    ],
)
def test_every_row_is_in_one_slice(values, names):
    slices = dict(Slicer("it", None, may_be_numbers=True).slices(pa.array(values)))
    assert list(slices) == names
    assert sorted(np.concatenate(list(slices.values()))) == list(range(len(values)))
