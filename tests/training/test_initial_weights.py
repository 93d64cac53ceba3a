"""Initial weights are made for the rows that nothing is loaded into, and for no others."""

from collections import defaultdict
from unittest import mock

import pytest

from recsys.app.scoring import evaluate, export
from recsys.app.training import open_trainer
from recsys.embedding import Init
from tests.support.ranks import run_ranks
from tests.support.runs import config_of, run, write_log

MODEL = (
    *("optimizer=ensemble_rowwise_adagrad", "sharding=row_wise", "init=normal"),
    *("trainer.max_steps=2", "trainer.eval_every=100"),
)


def _open(settings, folder):
    with open_trainer(config_of(settings, folder)):
        pass


def _rows_made(jobs):
    made = {name: defaultdict(list) for name in jobs}
    for name, (work, *arguments) in jobs.items():
        with mock.patch.object(Init, "fill", autospec=True, side_effect=Init.fill) as fill:
            work(*arguments)
        for (_, _, region, _), _ in fill.call_args_list:
            made[name][region.table] += region.rows
    return made


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each job on two ranks, the rows of each table that got initial weights."""
    root = tmp_path_factory.mktemp("first_weights")
    monday = [*write_log(root / "monday.csv", rows=300), *MODEL]
    tuesday = [*write_log(root / "tuesday.csv", rows=300, first_id=4, seed=1), *MODEL]
    warm = f"init_from={root / 'monday'}"
    jobs = {
        "fresh": (run, monday, root / "monday"),
        "continue": (_open, monday, root / "monday"),
        "evaluate": (evaluate, root / "monday"),
        "export": (export, root / "monday", root / "exported"),
        "evaluate the export": (evaluate, root / "exported", root / "tuesday.csv"),
        "warm, same ids": (_open, [*monday, warm], root / "again"),
        "warm, new ids": (_open, [*tuesday, warm], root / "tuesday"),
    }
    first, second = run_ranks(2, _rows_made, jobs)
    return {
        job: {table: first[job][table] + second[job][table] for table in first[job] | second[job]}
        for job in jobs
    }


def test_a_fresh_run_makes_each_row_once(made):
    assert made["fresh"] == {table: [*range(15)] for table in ("user", "item")}


@pytest.mark.parametrize(
    "job", ["continue", "evaluate", "export", "evaluate the export", "warm, same ids"]
)
def test_rows_that_are_loaded_get_none(made, job):
    assert made[job] == {}


def test_a_warm_start_makes_those_of_new_ids_alone(made):
    assert made["warm, new ids"] == {table: [*range(15, 19)] for table in ("user", "item")}
