"""Continuing a run with other learning rates."""

from recsys.runs.report import write_report
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_end, lines_of, run, write_log

ALLOW = "trainer.allow_lr_change=true"
HALF = ["optimizer.lr=0.05", "dense_optimizer.lr=0.0005"]
DROP = ["schedule=step", "schedule.every=3"]


def _runs(settings, folder):
    for name in ("halved", "stopped", "scheduled"):
        run(settings, folder / name, "trainer.max_steps=3")
    refusals = [
        run(settings, folder / "halved", *HALF),
        run(settings, folder / "halved", *HALF, ALLOW, "seed=1"),
        run(settings, folder / "halved", *HALF, ALLOW, "trainer.max_steps=3"),
    ]
    run(settings, folder / "halved", *HALF, ALLOW)
    run(settings, folder / "stopped", *HALF, ALLOW, signal_at=4)
    run(settings, folder / "stopped", *HALF)
    run(settings, folder / "scheduled", *DROP, ALLOW)
    run(settings, folder / "straight", *DROP)
    return list(map(str, refusals))


def test_new_rates_hold_from_the_next_step_and_the_change_is_reported_once(tmp_path):
    settings = [*write_log(tmp_path / "log.csv"), "trainer.max_steps=6", "trainer.log_every=1"]
    (unasked, more, ended), _ = run_ranks(2, _runs, settings, tmp_path)
    assert "dense_optimizer.lr: was 0.001, now 0.0005" in unasked and ALLOW in unasked
    assert "seed: was 0, now 1" in more and ".lr" not in more and ALLOW not in more
    assert "no step would have these rates" in ended
    assert "allow_lr_change: false" in (tmp_path / "halved/config.yaml").read_text()

    # Half the rate from step 4 on is what that schedule does in a run that never stopped.
    for name in ("halved", "stopped", "scheduled"):
        assert_same_end(tmp_path / name, tmp_path / "straight")
    [line] = [line for line in lines_of(tmp_path / "stopped") if "changed" in line]
    assert line["step"] == 3
    assert line["changed"] == {
        "dense_optimizer.lr": [0.001, 0.0005],
        "tables.user.optimizer.lr": [0.1, 0.05],
        "tables.item.optimizer.lr": [0.1, 0.05],
    }
    page = write_report([tmp_path / "scheduled"], tmp_path / "page.html").read_text()
    assert "after step 3" in page and "schedule.kind from constant to step" in page
    assert "stroke-dasharray" in page.partition("Training loss")[2].partition("</svg>")[0]
