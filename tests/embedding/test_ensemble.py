import json
from pathlib import Path

import pytest
import torch

from recsys.embedding import Constant
from recsys.embedding.bags import Bags
from recsys.optim import EnsembleRowwiseAdagrad
from tests.support.lookups import (
    ALL_BACKENDS,
    make_lookup,
    random_bags,
    train,
    weights_of,
)

pytestmark = pytest.mark.quick

# Computed by FBGEMM: w starts at 1 and ema at 0; each step runs the ensemble, then adds 1 to w.
TRACES = [
    json.loads(line)
    for line in (Path(__file__).parent / "ensemble_traces.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
@pytest.mark.parametrize("line", range(len(TRACES)))
def test_reproduces_fbgemms_trace(where, line):
    settings = {k: v for k, v in TRACES[line].items() if k not in ("source", "trace")}
    lookup = make_lookup(
        where,
        [(1, 4)],
        optimizer=EnsembleRowwiseAdagrad(ema_init="zeros", **settings),
        init=Constant(1),
    )
    bags = Bags.from_lengths(
        torch.zeros(1).long().to(where[1]), torch.ones(1, 1).long().to(where[1])
    )
    for step, expected in enumerate(TRACES[line]["trace"], 1):
        # With gradients of -1, v equals the step, so this rate makes the update exactly +1.
        lookup.shards[0].hyper["lr"] = step**0.5
        (-lookup(bags)).sum().backward()
        found = [weights_of(lookup, name)[0][0, 0].item() for name in ("weight", "ema")]
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
def test_an_event_writes_only_the_rows_that_are_looked_up(where):
    rule = EnsembleRowwiseAdagrad(step_mode="scaling", step_ema=1, step_swap=1, step_ema_coef=0.5)
    lookup = make_lookup(where, [(1000, 4)], optimizer=rule, init=Constant(1))
    train(lookup, 3, batch_size=2)
    assert (lookup.shards[0].arrays["weight"] == 1).all(1).sum() >= 1000 - 18
    assert weights_of(lookup)[0].median() == 0.125


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
def test_evaluating_writes_nothing(where):
    lookup = make_lookup(
        where, [(30, 8)], optimizer=EnsembleRowwiseAdagrad(step_ema=2, step_swap=2)
    )
    train(lookup, 6, batch_size=2)
    before = {name: array.clone() for name, array in lookup.shards[0].arrays.items()}
    lookup(random_bags(lookup, torch.Generator().manual_seed(9)), training=False)
    assert all(torch.equal(array, before[name]) for name, array in lookup.shards[0].arrays.items())


@pytest.mark.parametrize("where", ALL_BACKENDS, ids="-".join)
def test_a_step_with_no_backward_does_not_bring_its_event_twice(where):
    rule, results = EnsembleRowwiseAdagrad(step_ema=2, step_swap=2), []
    for abandoned in (0, 3):
        lookup = make_lookup(where, [(30, 8)], optimizer=rule)
        train(lookup, 5, batch_size=2)
        for seed in range(abandoned):
            lookup(random_bags(lookup, torch.Generator().manual_seed(seed)))
        train(lookup, 3, batch_size=2)
        results += weights_of(lookup)
    torch.testing.assert_close(*results)


def test_threads_that_meet_on_a_row_catch_it_up_once(monkeypatch):
    rule, results = EnsembleRowwiseAdagrad(step_mode="nesterov", step_ema=1, step_swap=1), []
    for threads in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        lookup = make_lookup(("cpu", "cpu"), [(3000, 64)], [4], optimizer=rule)
        train(lookup, 8, batch_size=2000)
        results += weights_of(lookup)
    assert torch.equal(*results)
