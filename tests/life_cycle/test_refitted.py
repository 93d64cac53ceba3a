"""Every option's model is refitted, and then has one score in its run and its export."""

import numpy as np
import pytest

import recsys
from recsys.app.training import train_config
from tests.life_cycle.axes import life_of
from tests.life_cycle.stages import END, each, predicted
from tests.life_cycle.test_options import FEW
from tests.support.ranks import run_ranks
from tests.support.runs import config_of


def _refit(life):
    more = [f"trainer.max_steps={END}", "trainer.refit=true", f"export.path={life.folder}/export"]
    summary = train_config(config_of(life.settings, life.folder / "run", *more))
    measured = f"run/checkpoints/step-{summary['best_step']:09d}"
    return summary["refit"], predicted(life, "run"), predicted(life, measured)


@pytest.mark.pairs
def test_a_refitted_model_has_one_score(files, tmp_path):
    lives = [life_of(case, files, tmp_path / str(i)) for i, case in enumerate(FEW)]
    found = run_ranks(2, each, _refit, lives, deadline=500)[0]
    for life, (refit, scores, before) in zip(lives, found, strict=True):
        served = recsys.Scorer.load(life.folder / "export").score(life.rows)
        within = 1e-5 * max(1, np.abs(scores).max())
        np.testing.assert_allclose(served.reshape(scores.shape), scores, rtol=0, atol=within)
        assert refit["rows"] > 23 and not np.array_equal(scores, before), life.settings
