"""What a request's rows share is worked on once, and changes no score."""

import numpy as np
import pytest
import torch

from recsys import Scorer
from recsys.data.encoder import request_memo
from recsys.models import din
from recsys.models.layers.sequences import Entries
from recsys.serving.served import Served
from tests.serving.shop import CONTEXT, RELEASED

CANDIDATES = [{"item": f"i{n % 45}", "price": n / 2, "tags": ["b"] * (n % 2)} for n in range(60)]


def history_of(served):
    return next(it.name for it in served.encoder.features.ids if it.history_of)


@pytest.mark.parametrize("clicks", [None, [], ["i3"], ["i3", "new", "i3", "i7"]])
def test_a_shared_context_gives_the_scores_of_single_rows_and_of_torch(ranking, server, clicks):
    served, in_torch = Served.open(ranking), Served.open(RELEASED / "ranking-fp32")
    context = CONTEXT | {history_of(served): clicks}
    rows = [context | row for row in CANDIDATES]
    stranger = rows[0] | {"user": "002", history_of(served): ["i1", "i2"]}
    answer = server.post("/score", json={"context": context, "rows": CANDIDATES}).json()
    wanted = np.concatenate([served.score([row]).scores for row in rows])
    assert wanted.std() > 0
    for found in (
        served.score(CANDIDATES, context).scores,
        served.score([*rows, stranger]).scores[:-1],
        in_torch.score(CANDIDATES, context).scores,
        np.array(answer["scores"])[:, None],
    ):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


def test_the_graph_is_given_a_shared_history_once(ranking, monkeypatch):
    served, given = Served.open(ranking), {}
    run = served.runner.run
    monkeypatch.setattr(served.runner, "run", lambda inputs: given.update(inputs) or run(inputs))
    served.score(CANDIDATES, CONTEXT | {history_of(served): ["i3", "i4", "i7"]})
    feeds = [it for it in served.runner.feeds if it.kind == "vectors"]
    assert {it.part: len(given[it.name]) for it in feeds} == {"own": 0, "shared": 3}


@pytest.mark.parametrize("sizes", [[5], [5, 3]])
def test_attention_over_a_shared_history_is_that_of_training(sizes):
    torch.manual_seed(0)
    unit, past, candidates = din._unit(4, sizes), torch.randn(7, 4), torch.randn(6, 4)
    unit[-2].weight.data.normal_()
    rows = torch.arange(6).repeat_interleave(7)
    copies = Entries(past.repeat(6, 1), rows, torch.full((6,), 7), mean=False)
    wanted = copies.weighted_sum(din._weights(unit, copies, candidates))
    torch.testing.assert_close(din._shared_sum(unit, past, candidates), wanted)


def test_remembered_candidates_get_their_new_values(ranking):
    used, fresh = Scorer.load(ranking), Scorer.load(ranking)
    before = used.score(CANDIDATES, CONTEXT)
    for scorer in (used, fresh):
        scorer.add_items([{"item": it, "brand": "b1", "grams": 900.0} for it in ("i0", "i44")])
    after = used.score(CANDIDATES, CONTEXT)
    np.testing.assert_array_equal(after, fresh.score(CANDIDATES, CONTEXT))
    assert np.flatnonzero(after != before).tolist() == [0, 44, 45]


def test_a_memo_is_bounded(monkeypatch):
    monkeypatch.setattr(request_memo, "_MOST_ENTRIES", 30)
    memo, asked = request_memo.Memo(), []

    def asked_for(keys):
        found = memo.get("lengths", keys, lambda its: asked.extend(its) or [*map(len, its)])
        assert found == [*map(len, keys)]
        return [asked.pop(0) for _ in range(len(asked))]

    short, long = [*map(str, range(20))], "x" * 1000
    assert asked_for(short) == short
    assert asked_for([*short, long]) == asked_for([long, *short]) == [long]
    asked_for([f"other {it}" for it in short])
    assert asked_for(short) == short
