"""Our search against TorchRec's planner, which places every proposal."""

import contextlib
import math
import random

import pytest
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Enumerator, PlannerError

from recsys import Cluster, TableOptions, optim
from recsys.sharding.planner import search
from recsys.sharding.sharder import make_sharders
from tests.sharding.test_plan import GIB, model_of

pytestmark = pytest.mark.quick


def problem_of(seed, tables, ranks, per_node, slack):
    draw = random.Random(seed)
    rows = {f"t{n}": int(10 ** draw.uniform(2, 7)) for n in range(tables)}
    gb = sum(rows.values()) * 64 * 8 / GIB / search.USABLE / ranks * slack
    return search.Problem(
        model_of(rows, 64),
        dict.fromkeys(rows, TableOptions(optim.Adagrad())),
        Cluster(ranks, per_node, "cuda", gb),
        65536,
        {name: draw.choice([1, 1, 3, 20, 500]) for name in rows},
    )


def busiest(problem, plan):
    if plan is None:
        return math.inf
    work = [0.0] * problem.cluster.world_size
    for name, chosen in plan.plan["bags"].items():
        [candidate] = (c for c in problem.candidates[name] if c.sharding == chosen.sharding_type)
        for rank, shard in zip(chosen.ranks, candidate.option.shards, strict=True):
            work[rank] += shard.perf.total
    return max(work)


def stock_plan(problem):
    class Listed(Enumerator):
        def __init__(self):
            pass

        def enumerate(self, module, sharders):
            return [each.option for its in problem.candidates.values() for each in its]

        def populate_estimates(self, sharding_options):
            pass

    for order in (SortBy.PERF, SortBy.STORAGE):
        planner = EmbeddingShardingPlanner(
            problem._topology,
            enumerator=Listed(),
            storage_reservation=FixedPercentageStorageReservation(0.0),
            proposer=[GreedyProposer(use_depth=False), UniformProposer()],
            partitioner=GreedyPerfPartitioner(order),
            stats=NoopEmbeddingStats(),
        )
        with contextlib.suppress(PlannerError):
            return planner.plan(problem.model, make_sharders(problem.options))
    return None


@pytest.mark.parametrize("slack", [0.9, 1.002, 1.2, 50])
@pytest.mark.parametrize(("ranks", "per_node"), [(2, 2), (8, 4)])
def test_plans_are_as_balanced_as_those_of_the_full_search(monkeypatch, ranks, per_node, slack):
    for seed in range(3):
        problem = problem_of(seed, 16, ranks, per_node, slack)
        wanted = busiest(problem, stock_plan(problem))
        assert math.isinf(wanted) == (slack < 1) != problem.fits()
        assert busiest(problem, problem.solve()) == pytest.approx(wanted, rel=1e-9)
        with monkeypatch.context() as patch:
            patch.setattr(search, "_THOROUGH", 0)
            assert busiest(problem, problem.solve()) == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("slack", [1.002, 50])
def test_few_of_the_proposals_for_many_tables_are_placed(monkeypatch, slack):
    rated, partition = [], GreedyPerfPartitioner.partition
    monkeypatch.setattr(
        GreedyPerfPartitioner, "partition", lambda *args: rated.append(1) or partition(*args)
    )
    problem = problem_of(0, 1000, 8, 8, slack)
    found = busiest(problem, problem.solve())
    assert len(rated) < 60
    assert found < 1.1 * problem._proposals.bounds.min()
