"""Recipes reach their figures on the public data. `benchmarks.quality.recipes` has them all."""

import pytest

from recsys.app import train
from tests.support.ranks import run_ranks


def test_movietweetings_is_the_same_on_one_and_two_ranks(data_dir, tmp_path):
    def auc(ranks):
        overrides = ["experiment=movietweetings", f"run_dir={tmp_path}/{ranks}"]
        return run_ranks(ranks, train, overrides)[0]["test"]["auc"]

    one = auc(1)
    assert one >= 0.757
    assert auc(2) == pytest.approx(one, abs=0.001)


@pytest.mark.parametrize(
    ("arguments", "metric", "least", "rows"),
    [
        ("experiment=adult", "auc", 0.915, 16_281),
        ("experiment=movielens_retrieval trainer.epochs=3", "recall@20", 0.11, 20_417),
    ],
)
def test_a_recipe_reaches_its_figure(data_dir, tmp_path, arguments, metric, least, rows):
    test = run_ranks(1, train, [*arguments.split(), f"run_dir={tmp_path}/run"])[0]["test"]
    assert test[metric] >= least and test["rows"] == rows
