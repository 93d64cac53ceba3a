"""The CPU kernels at each kind of width and batch, on other processors, and on crowded cores."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.limit_isa import LIMITS
from recsys import optim
from recsys.embedding import Dtypes
from recsys.embedding.backends.cpu import driver
from recsys.embedding.bags import Bags
from recsys.kernels import openmp, processor
from tests.support.lookups import assert_near, make_lookup, weights_of

pytestmark = pytest.mark.quick
ENSEMBLE = optim.EnsembleRowwiseAdagrad(step_mode="nesterov", step_ema=1, step_swap=2)


def _trained(backend, shapes, bag, **options):
    """Outputs and weights, after steps with weighted ids and with plain ones in turn."""
    lookup, found = make_lookup((backend, "cpu"), shapes, [2] * len(shapes), **options), []
    generator = torch.Generator().manual_seed(0)
    for step in range(4):
        lengths = torch.randint(bag + 1, (2 * len(shapes), 300), generator=generator)
        counts = lengths.view(len(shapes), -1).sum(1).tolist()
        ids = torch.cat(
            [
                torch.randint(rows, (count,), generator=generator)
                for (rows, _), count in zip(shapes, counts, strict=True)
            ]
        )
        weights = torch.rand(len(ids), generator=generator) if step % 2 else None
        out = lookup(Bags.from_lengths(ids, lengths, weights))
        out.backward(torch.randn(out.shape, generator=generator))
        found.append(out.detach().clone())
    return [*found, *weights_of(lookup)]


def agree_with_the_portable_backend(shapes, bag, **options):
    ours, plain = (_trained(name, shapes, bag, **options) for name in ("cpu", "portable"))
    for one, other in zip(ours, plain, strict=True):
        assert_near(one, other.double())
    return ours


@pytest.mark.parametrize("rule", [optim.RowwiseAdagrad(), ENSEMBLE], ids=["plain", "ensemble"])
@pytest.mark.parametrize("bag", [1, 16])
def test_overlapping_blocks_and_each_way_to_sort(rule, bag, monkeypatch):
    shapes = [(5, 1), (3000, 10), (70_000, 16), (3000, 24), (40, 144), (3000, 136)]
    alone = agree_with_the_portable_backend(shapes, bag, optimizer=rule)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert all(map(torch.equal, alone, _trained("cpu", shapes, bag, optimizer=rule)))


@pytest.mark.parametrize("rule", [optim.RowwiseAdagrad(), ENSEMBLE], ids=["plain", "ensemble"])
def test_each_width_with_kernels_of_its_own_beside_one_that_shares(rule):
    agree_with_the_portable_backend([(500, w) for w in (16, 32, 48, 64, 128)], 8, optimizer=rule)


@pytest.mark.parametrize("lanes", [32, 64, 128])
def test_the_blocks_of_every_processor_on_this_one(lanes, monkeypatch):
    monkeypatch.setattr(driver, "SUMMED_LANES", lanes)
    agree_with_the_portable_backend([(500, 128), (500, 144)], 8, optimizer=ENSEMBLE)


def test_one_table_that_threads_share_has_the_same_bits(monkeypatch):
    options = {"optimizer": ENSEMBLE, "dtype": Dtypes("bf16")}
    alone = _trained("cpu", [(3000, 24)], 60, **options)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert all(map(torch.equal, alone, _trained("cpu", [(3000, 24)], 60, **options)))


def test_a_row_that_has_overflowed_spoils_no_other():
    lookup = make_lookup(("cpu", "cpu"), [(9, 16)], optimizer=ENSEMBLE)
    lookup.shards[0].arrays["ema"][0] = torch.inf
    out = lookup(Bags.from_lengths(torch.tensor([5, 7]), torch.ones(1, 2).long()), training=False)
    assert torch.equal(out, weights_of(lookup)[0][[5, 7]])


_ELSEWHERE = """
import torch
from recsys.kernels import processor
from recsys.kernels.matmul import matmul
from tests.embedding.test_cpu_kernels import ENSEMBLE, agree_with_the_portable_backend

agree_with_the_portable_backend([(300, 144), (300, 128)], 8, optimizer=ENSEMBLE)
if processor.SKIPS_ZEROS:
    left, right = torch.randn(70, 130), torch.randn(130, 200)
    left[:, :64].relu_()  # Tiles that skip, and dense ones.
    torch.testing.assert_close(matmul(left, right), left @ right, rtol=1e-4, atol=1e-4)
print(processor.SUMMED_LANES, processor.SKIPS_ZEROS, processor.BF16)
"""


@pytest.mark.parametrize(
    ("limit", "fewer", "choices"),
    [("avx2", processor.AVX512, "64 True False"), ("plain", processor.AVX2, "32 False False")],
)
def test_a_processor_with_fewer_instructions_computes_the_same(limit, fewer, choices, tmp_path):
    if not fewer:
        pytest.skip("this processor has no more than that")
    settings = os.environ | LIMITS[limit] | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", _ELSEWHERE]
    ended = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert ended.stdout.strip() == choices, ended.stderr


@pytest.mark.skipif(openmp.start_team is None, reason="this torch has no OpenMP")
@pytest.mark.parametrize("chosen", [False, True])
def test_spinning_stops_while_threads_wait_for_cores(chosen, monkeypatch):
    waited = [0.0]
    monkeypatch.setattr(openmp, "seconds_without_a_core", lambda: waited[0])
    monkeypatch.setattr(openmp, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5))
    before, spinning = set(Path("/proc/self/task").iterdir()), openmp.Spinning()

    def new_threads_come_to(count):
        for _ in range(1000):
            if len(set(Path("/proc/self/task").iterdir()) - before) == count:
                return True
            time.sleep(0.01)
        return False

    waited[0] += 1000
    spinning.adapt(threads=2)
    # Four sleep beside the thread that leads them. With the working two, six exceed five CPUs.
    assert new_threads_come_to(0 if chosen else 5)
    spinning.adapt(threads=2)
    assert new_threads_come_to(0)
