"""The Python examples of the manual's pages on tables, run as they are written."""

import os
import re
from pathlib import Path

import torch

from recsys import ShardedTables, TableOptions
from tests.sharding.sharded_model import build, train
from tests.support.ranks import run_ranks

DOCS = Path(__file__).parents[2] / "docs"


def run_example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {"__name__": __name__}
    exec(code, names)
    return names


def _own_model(folder):
    os.chdir(folder)
    tables = ShardedTables(run_example("sharding.md")["model"])
    return tables.step, bool(tables.gather("user", "m").any()), tables.gather("item", "v").shape


def test_the_example_of_a_users_own_model_trains(tmp_path):
    assert run_ranks(2, _own_model, tmp_path) == [(10, True, (1000,))] * 2


def _own_rule():
    model, plan = build(
        TableOptions(run_example("optimizers.md")["Signum"](lr=0.5), sharding="column_wise")
    )
    before = ShardedTables(model).gather("wide")
    train(model, [1])
    moved = (ShardedTables(model).gather("wide") - before).abs().round(decimals=4)
    return moved.unique(), {shard.backend for shard in plan.shards}


def test_the_example_of_a_users_own_rule_shards():
    moves, backends = run_ranks(2, _own_rule)[0]
    assert torch.equal(moves, torch.tensor([0, 0.5]))
    assert backends == {"cpu"}
