import csv
import json
from pathlib import Path

from tests.support.jobs import SMALL, SMALL_DATA, commands

TRAIN = ["train", *SMALL, *SMALL_DATA, "trainer.max_steps=3"]


def test_a_mistake_is_one_message_and_status_2_on_all_ranks_and_leaves_no_folder():
    Path("log.csv").write_text("user,clicked\n" + "a,1\nb,0\n" * 50)
    file = ["train", "data=file", "data.label=clicked"]
    mistakes = {
        "trainer.stepz": [*TRAIN, "+trainer.stepz=3"],
        "tables.nobody": [*TRAIN, "tables.nobody.dim=4"],
        "model.dropout": [*TRAIN, "model.dropout=1.5"],
        "cluster.world_size": [*TRAIN, "cluster.world_size=3"],
        "cluster.device_gb": [*TRAIN, "cluster.device_gb=80"],
        "cluster.ranks_per_node": ["plan", "cluster.world_size=3", "cluster.ranks_per_node=2"],
        "init_from": [*TRAIN, "init_from=nowhere"],
        "dense_optimizer": [*TRAIN, "dense_optimizer.lr=-1"],
        "tables.user_linear.dim": [
            *file,
            "data.path=log.csv",
            "model=fm",
            "tables.user_linear.dim=2",
        ],
        "tables.*_linear.dim": [*TRAIN[:1], *SMALL_DATA, "model=fm", "tables.*_linear.dim=2"],
        "nowhere.csv": [*file, "data.path=nowhere.csv"],
        "clickd": [*file, "data.path=log.csv", "data.label=clickd"],
        "data=file data.path=log.csv": ["train", "data=log.csv"],
        "recsys plan": ["train", "data=described", "data.tables.user.rows=10"],
        "optimizer.lr": [*TRAIN, "--multirun", "optimizer.lr=0.1,-1"],
        "run_dir": [*TRAIN, "--multirun", "seed=1,2", "run_dir=runs/${seed}"],
        "--config-dir": [*TRAIN, "--config-dir", "nowhere"],
        "nowhere": ["evaluate", "nowhere"],
    }
    first, second = commands(2, *mistakes.values())
    for named, (status, _, err), other in zip(mistakes, first, second, strict=True):
        assert status == 2
        assert err.count("Error: ") == 1
        assert named in err.partition("Error: ")[2]
        assert other == (2, "", "")
    assert not Path("runs").exists()


def test_a_sweep_ends_with_a_table_and_the_same_folder_continues_it():
    line = [*TRAIN, "optimizer=ensemble_rowwise_adagrad", "-m", "optimizer.step_mode=0,1,2"]
    line += ["optimizer.step_ema=2", "optimizer.step_swap=2", "run_dir=sweep"]
    (first, again), silent = commands(2, line, line)
    assert silent == [(0, "", "")] * 2
    summaries = [json.loads(Path(f"sweep/{n}/summary.json").read_text()) for n in range(3)]
    assert len({summary["test"]["logloss"] for summary in summaries}) == 3
    for status, out, _ in (first, again):
        header, _, *rows = out[out.rindex("run  ") :].splitlines()
        assert status == 0
        assert header.split()[:5] == ["run", "optimizer.step_mode", "steps", "valid", "auc"]
        for n, summary in enumerate(summaries):
            assert rows[n].split()[:4] == [str(n), str(n), "3", f"{summary['valid']['auc']:.4f}"]
    assert again[1].count("Continuing") == 3
    assert Path("sweep/report.html").exists()


def test_from_inspecting_a_file_to_scoring_it():
    rows = (f"u{n % 20},i{n % 47},{n % 20 % 2 ^ (n % 7 == 0)}\n" for n in range(600))
    Path("my clicks.csv").write_text("user,item,clicked\n" + "".join(rows))
    inspect = ["inspect", "my clicks.csv", "data.label=clicked"]
    roles = ["data.user=user", "data.item=item"]
    train = ["train", "data=my_clicks.yaml", *SMALL, "trainer.max_steps=3"]
    [results] = commands(
        1,
        inspect,
        ["prepare", "data=my_clicks.yaml"],
        [*train, "run_dir=run"],
        ["evaluate", "run"],
        ["export", "run", "exported", "--int8"],
        ["predict", "exported", "my clicks.csv", "--output", "scores.csv", "--keep", "user,item"],
        [*train, *roles, "model=two_tower", "run_dir=towers"],
        ["recommend", "towers", "--top-k", "2", "--output", "top.parquet"],
        ["report", "run", "towers"],
    )
    assert [(status, err) for status, _, err in results if status] == []
    summary = json.loads(Path("run/summary.json").read_text())
    assert f"{summary['test']['auc']:.4f}" in results[3][1]
    with Path("scores.csv").open() as scores:
        header, *scored = csv.reader(scores)
    assert (header, len(scored)) == (["user", "item", "score"], 600)
    assert Path("top.parquet").exists()
    assert Path("comparison.html").exists()

    Path("my_clicks.yaml").write_text("edited: by the user")
    [[(status, out, _)]] = commands(1, inspect)
    assert (status, Path("my_clicks.yaml").read_text()) == (0, "edited: by the user")
    assert "no config was written. my_clicks.yaml exists already" in out and "--output" in out
