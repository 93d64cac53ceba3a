from recsys.run.sweeping import compare
from tests.run.jobs import SMALL, SMALL_DATA, commands


def table(*summaries):
    text = compare([({"seed": str(n)}, {"steps": 2, **each}) for n, each in enumerate(summaries)])
    return [line.split() for line in text.splitlines() if line.strip(" ─")]


def test_each_run_shows_its_own_metric_in_the_parts_that_it_has():
    assert table(
        {"test": {"rmse": 1.5, "mae": 1.0, "rows": 9}},
        {"watched": "recall@5", "valid": {"recall@5": 0.25, "users": 3}},
        {},
    ) == [
        ["run", "seed", "steps", "valid", "recall@5", "test", "rmse"],
        ["0", "0", "2", "1.5000"],
        ["1", "1", "2", "0.2500"],
        ["2", "2", "2"],
    ]


def test_a_sweep_with_no_validation_ends_with_its_table_and_report(tmp_path):
    parts = ["data.valid_fraction=0", "data.test_fraction=0,0.2", "trainer.max_steps=2"]
    sweep = ["train", "--multirun", *SMALL, *SMALL_DATA, *parts, "run_dir=sweep"]
    [results] = commands(1, sweep, ["export", "sweep/0", "small", "--int8"])
    assert [status for status, _, _ in results] == [0, 0]
    assert "test auc   test logloss" in results[0][1]
    assert "What int8 costs was not measured" in results[1][1]
    page = (tmp_path / "sweep/report.html").read_text()
    assert "the last weights of a run with no validation part" in page
    assert "A star marks" not in page
