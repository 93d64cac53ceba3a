"""The search over sharded item vectors, against one sort of all scores."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
import torch

from recsys import distributed
from recsys.data.arrays import offsets_of
from recsys.data.encoder.rows import RowFormat, Rows
from recsys.errors import UserError
from recsys.models import retrieval, top_items
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits
from tests.support.ranks import run_ranks

FORMAT = RowFormat(["id"], [False], 2, 0, False, False, False, False)
USERS = 14


@dataclass
class Catalog:
    """Its rows' numbers are their vectors."""

    vectors: np.ndarray
    seen: np.ndarray | None = None

    def __len__(self):
        return len(self.vectors)

    def batches(self, size, rank, ranks, only=slice(None)):
        records = np.zeros(len(self), FORMAT.dtype)
        records["numbers"] = self.vectors
        rows = Rows(FORMAT, records[only], np.zeros(0, np.int32), np.zeros(0, np.float32))
        return rows.in_order(size, rank, ranks)

    def items_of_users(self, users):
        return offsets_of(self.seen[users].sum(1)), self.seen[users].nonzero()[1].astype(np.int32)


def towers(batch):
    return torch.stack([batch.numbers] * 2, dim=1)


def _search_and_sort(device):
    retrieval._ROWS_ON_A_RANK, retrieval.SCORES_AT_ONCE, top_items.SCORES_AT_ONCE = 4, 200, 60
    random, device, chosen = np.random.default_rng(0), torch.device(device), np.arange(1, USERS)
    for count, k, share in product((2, 50), (3, 10**12), (None, 0.3, 0)):
        # Few distinct scores, so most items tie.
        users, items = (random.integers(-1, 2, (n, 2)) for n in (USERS, count))
        seen = random.random((USERS, count)) < 0.3
        allowed = None if share is None else random.random(count) < share
        hidden = seen if allowed is None else seen | ~allowed
        scores = np.where(hidden, -np.inf, users @ items.T)[chosen]
        order = np.argsort(-scores, kind="stable")[:, : k if share is None else allowed.sum()][
            :, :k
        ]
        scores = np.take_along_axis(scores, order, 1)
        mine = []
        for it in retrieval.search(
            towers, Catalog(users, seen), chosen, Catalog(items), k, device, allowed
        ):
            mine += zip(it.users.tolist(), it.items.tolist(), it.scores.tolist(), strict=True)
            assert it.left_out.tolist() == np.stack(seen[it.users.tolist()].nonzero()).tolist()
        wanted = chosen.tolist(), np.where(scores > -np.inf, order, -1).tolist(), scores.tolist()
        found = sorted(it for its in distributed.gather_objects(mine) for it in its)
        assert found == list(zip(*wanted, strict=True)), (count, k, share)
    with pytest.raises(UserError, match="item vectors are not finite"):
        retrieval.ItemShard.of(towers, Catalog(np.array([[0, 0]] * 5 + [[0, np.nan]])), device)
    return len(retrieval.ItemShard.of(towers, Catalog(items), device).vectors)


def test_each_rank_holds_its_share_and_the_lists_are_those_of_one_sort():
    assert run_ranks(3, _search_and_sort, "cpu") == [18, 16, 16]


def _search_and_count_waits():
    _search_and_sort("cuda")
    totals = []
    for count in (40, 400):
        items = Catalog(np.arange(2 * count).reshape(count, 2))
        users = Catalog(np.ones((USERS, 2)), np.eye(USERS, count, dtype=bool))
        with counting_waits() as waits:
            list(retrieval.search(towers, users, np.arange(USERS), items, 3, torch.device("cuda")))
        totals.append(waits)
    return totals


@pytest.mark.simulated
def test_gpus_find_the_same_and_more_items_add_no_wait():
    for few, many in run_on_pretend_gpus(2, _search_and_count_waits):
        assert few == many
