"""The Python examples of the manual's pages on tables, run as they are written."""

import os
import re
from pathlib import Path

import torch

from recsys import ShardedTables, TableOptions
from tests.sharding.sharded_model import build, train
from tests.support.lookups import assert_near, make_lookup, weights_of
from tests.support.lookups import train as train_lookup
from tests.support.ranks import run_ranks

DOCS = Path(__file__).parents[2] / "docs"


def run_example(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))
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


def test_the_example_of_an_idle_equals_its_own_reach_all():
    rule, where = run_example("optimizers.md")["Shrinking"], ("auto", "cpu")
    both = [
        make_lookup(where, [(90, 8)], optimizer=rule(0.1, 0.5, reach=it))
        for it in ("touched", "all")
    ]
    for lookup in both:
        train_lookup(lookup, 5)
    assert_near(weights_of(both[0])[0], weights_of(both[1])[0].double())
