"""`trainer.watch` and `schedule=plateau`, in tiny real runs."""

import pytest

from recsys.errors import SettingError
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, config_of, lines_of, run, write_log

OVERFITTING = ["trainer.max_steps=12", "trainer.eval_every=2", "trainer.log_every=1"]
OVERFITTING += ["optimizer.lr=1", "dense_optimizer.lr=0.05", "trainer.watch=logloss"]
OVERFITTING += ["schedule=plateau", "schedule.gamma=0.9"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log") / "log.csv")


def _whole_and_in_pieces(settings, root):
    settings = [*settings, *OVERFITTING]
    run(settings, root / "pieces", signal_at=6)  # Saved just before a validation.
    run(settings, root / "pieces", "trainer.max_steps=9")  # Its last validation must not count.
    run(settings, root / "pieces")
    return run(settings, root / "whole"), run(settings, root / "whole", "trainer.watch=auc")


def test_the_watched_metric_picks_the_best_and_cuts_the_rate_across_stops(settings, tmp_path):
    summary, refusal = run_ranks(2, _whole_and_in_pieces, settings, tmp_path)[0]
    losses, factor = {}, 1.0
    for line in lines_of(tmp_path / "whole"):
        if "train" in line:
            assert line["train"]["lr_factor"] == pytest.approx(factor)
        else:
            losses[line["step"]] = loss = line["valid"]["logloss"]
            factor *= 0.9 if loss > min(losses.values()) else 1
    assert factor < 0.8
    assert (summary["watched"], summary["best_step"]) == ("logloss", min(losses, key=losses.get))
    assert_same_end(tmp_path / "whole", tmp_path / "pieces")
    assert "trainer.watch: was logloss, now auc" in str(refusal)


def test_gains_below_min_gain_cut_the_rate_and_end_the_run(settings, tmp_path):
    more = ["schedule=plateau", "trainer.min_gain=2", "trainer.patience=2", "trainer.log_every=5"]
    (summary,) = run_ranks(1, run, [*settings, *more], tmp_path / "run")
    factors = [line["train"]["lr_factor"] for line in lines_of(tmp_path / "run") if "train" in line]
    assert summary["stopped_early"] and factors == [1, 1, 0.1]


REFUSED = {
    "trainer.watch=loglos": "Did you mean 'logloss'",
    "trainer.watch=calibration": "better one way",
    "trainer.watch=gauc": "no such metric",
    "trainer.watch=auc data.valid_fraction=0": "needs a validation split",
    "schedule=plateau data.valid_fraction=0": "needs a validation split",
}


def _refusals(settings, folder):
    return [str(run(settings, folder, *more.split())) for more in REFUSED]


def test_what_cannot_be_watched_is_refused_before_there_is_a_run(settings, tmp_path):
    (messages,) = run_ranks(1, _refusals, settings, tmp_path / "run")
    for message, phrase in zip(messages, REFUSED.values(), strict=True):
        assert phrase in message
    assert not (tmp_path / "run").exists()


def test_a_plateau_that_the_run_would_not_outlast_is_refused(settings, tmp_path):
    with pytest.raises(SettingError, match="before its rate is ever cut"):
        config_of(settings, tmp_path, "schedule=plateau", "trainer.patience=1")
