"""What is particular to the Triton kernels: hot ids, tiles, rounding, and starting them."""

import os
import subprocess
import sys

import pytest
import torch

from recsys import optim
from recsys.embedding import Constant, Dtypes, Placement
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.init.policy import Region
from recsys.embedding.lookup import Lookup
from recsys.embedding.options import TableOptions
from recsys.embedding.spec import ShardSpec
from tests.support.lookups import TRITON, assert_near, make_lookup, train, weights_of

launching = pytest.importorskip("recsys.embedding.backends.triton.launching")
pytestmark = [pytest.mark.quick, pytest.mark.parametrize("where", TRITON, ids="-".join)]
PORTABLE = "portable", "cpu"


def _one_step(where, uses, grad, pooled, weights=None):
    """Minus each row's summed gradient. Row `i` of both tables is used `uses[i]` times."""
    order = torch.randperm(sum(uses), generator=torch.Generator().manual_seed(0))
    ids = torch.arange(len(uses)).repeat_interleave(torch.tensor(uses))[order].repeat(2)
    shapes = [(len(uses), 3)] * 2
    lookup = make_lookup(where, shapes, None, pooled, optimizer=optim.SGD(lr=1), init=Constant(0))
    lengths = torch.ones(2, sum(uses)).long()
    inputs = (each if each is None else each.to(where[1]) for each in (ids, lengths, weights))
    out = lookup(Bags.from_lengths(*inputs))
    out.backward(grad.view(out.shape).to(where[1]))
    return torch.cat(weights_of(lookup))


@pytest.mark.parametrize("pooled", [True, False])
def test_each_use_of_a_hot_id_counts_once(where, pooled):
    uses = [16, 1, 15, 0, 17, 255, 31, 4096, 256, 9001, 2, 600]
    generator = torch.Generator().manual_seed(0)
    # Whole numbers sum exactly in any order.
    grad = torch.randint(1, 9, (2 * sum(uses), 3), generator=generator).float()
    weights = torch.randint(1, 4, (2 * sum(uses),), generator=generator).float() if pooled else None
    found, expected = (_one_step(w, uses, grad, pooled, weights) for w in (where, PORTABLE))
    assert torch.equal(found, expected)


def test_sums_have_the_same_bits_on_every_run_and_for_any_tiles(where, monkeypatch):
    uses = [300, 5, 40]
    grad = torch.randn(2 * sum(uses), 3, generator=torch.Generator().manual_seed(0))
    results = [_one_step(where, uses, grad, True) for _ in range(2)]
    monkeypatch.setattr(launching, "ROWS_PER_TILE", 4)
    results.append(_one_step(where, uses, grad, True))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("pooled", [True, False])
def test_the_tiles_and_unrolling_of_a_gpu_give_portables_result(where, pooled, monkeypatch):
    monkeypatch.setattr(launching, "VALUES_PER_TILE", 128)
    monkeypatch.setattr(launching, "ROWS_PER_TILE", 32)
    monkeypatch.setattr(launching, "IDS_PER_TILE", 16)
    monkeypatch.setattr(launching, "TOGETHER", 4)
    rule, shapes = optim.EnsembleRowwiseAdagrad(step_ema=1, step_swap=2), [(3, 200), (40, 200)]
    lookups = [make_lookup(w, shapes, None, pooled, optimizer=rule) for w in (where, PORTABLE)]
    for lookup in lookups:
        train(lookup, 3, batch_size=11, weighted=pooled)
    for found, expected in zip(*map(weights_of, lookups), strict=True):
        assert_near(found, expected.double())


@pytest.mark.parametrize("place", ["device", "host"])
def test_bf16_is_rounded_as_portable_rounds_it_in_any_part_of_a_table(where, place):
    region = Region("t", (2**33, 40), range(2**32, 2**32 + 50), range(7, 17))
    options = {"dtype": Dtypes("bf16"), "placement": Placement(place), "init": Constant(1)}
    results = []
    for backend, device in (where, PORTABLE):
        # A power of two, so that a fused multiply-add rounds no differently.
        settings = TableOptions(optim.SGD(lr=2**-9), backend=backend, **options)
        lookup = Lookup([ShardSpec(region, settings, device)], [1], Site(torch.device(device), 3))
        bags = Bags.from_lengths(torch.arange(50).to(device), torch.ones(1, 50).long().to(device))
        for grad in torch.randn(4, 50, 10, generator=torch.Generator().manual_seed(0)):
            lookup(bags).backward(grad.to(device))
        results += weights_of(lookup)
    assert torch.equal(*results) and len(results[0].unique()) > 3


def test_a_device_that_the_kernels_cannot_reach_is_refused(where):
    code = f"from tests.support.lookups import make_lookup; make_lookup({where}, [(9, 4)])"
    settings = os.environ | {"TRITON_INTERPRET": str(int(where[1] == "cuda"))}
    said = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True)
    assert b"UserError" in said.stderr and b"variable TRITON_INTERPRET" in said.stderr
