"""`managed_cached`: single rows are reached behind FBGEMM's cache, with no sweep and no flush."""

from unittest import mock

import pytest
import torch

from recsys import optim
from recsys.embedding import Placement
from recsys.embedding.backends.backend import Site
from recsys.embedding.lookup import Lookup
from recsys.optim import backlog
from recsys.optim.backlog import STAMP
from tests.support.lookups import (
    ON_GPU,
    assert_near,
    random_bags,
    skip_without_fbgemm,
    train,
    train_beside_oracle,
    weights_of,
    whole_table,
)
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.quick
pytest.importorskip("fbgemm_gpu")

ENSEMBLE = optim.EnsembleRowwiseAdagrad(step_mode="nesterov", step_ema=2, step_swap=3)


def build(device, place="managed_cached", rule=ENSEMBLE, ema="device"):
    placement = Placement(place, states={"ema": ema})
    specs = [
        whole_table(f"t{i}", rows, 8, "cuda", optimizer=rule, placement=placement)
        if place == "managed_cached"
        else whole_table(f"t{i}", rows, 8, device, optimizer=rule, backend="portable")
        for i, rows in enumerate((5, 0, 300))
    ]
    return Lookup(specs, [2, 1, 1], Site(torch.device(device)))


def use_the_stand_in(patch):
    from recsys.embedding.backends import fbgemm
    from tests.embedding import row_cache

    patch.setattr(fbgemm, "SplitTableBatchedEmbeddingBagsCodegen", row_cache.CachingModule)
    patch.setattr(torch.ops.fbgemm, "lxu_cache_lookup", row_cache.lxu_cache_lookup)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request, monkeypatch):
    skip_without_fbgemm("cuda")
    if request.param == "cpu":
        use_the_stand_in(monkeypatch)
    return request.param


def assert_same_tables(ours, theirs):
    for name in ("weight", *ours.shards[0].rule.states):
        for a, b in zip(weights_of(ours, name), weights_of(theirs, name), strict=True):
            assert_near(a, b.double())


def test_the_ensemble_matches_float64(device):
    train_beside_oracle(build(device), weighted=True)


def train_beside_portable(device, **options):
    cached, plain = build(device, **options), build(device, "device")
    flushes = []
    flush = cached.backends[0]._module.flush
    cached.backends[0]._module.flush = lambda: flushes.append(flush())
    for step in range(12):
        for lookup in (cached, plain):
            lookup.measure_next_step = step % 2 == 0
            train(lookup, 1, seed=step, batch_size=1 + step % 5)
        for ours, theirs in zip(cached.measurements, plain.measurements, strict=True):
            assert ours.touched_rows == theirs.touched_rows
            assert_near(ours.squared_update, theirs.squared_update.cpu().double())
    # Idle rows have seen no event, just as where there is no cache.
    assert torch.equal(cached.shards[2].arrays[STAMP], plain.shards[2].arrays[STAMP])
    assert_same_tables(cached, plain)
    assert not flushes
    return cached


def test_no_event_logged_step_or_read_sweeps_or_flushes(device):
    train_beside_portable(device)


def test_the_periodic_sweep_keeps_what_the_cache_holds(device, monkeypatch):
    monkeypatch.setattr(backlog, "EVENTS_PER_SWEEP", 2)
    lookups = build(device), build(device, "device")
    for lookup in lookups:
        train(lookup, 10)
        assert lookup.shards[2].stamps.max() < 2
    assert_same_tables(*lookups)


@pytest.mark.parametrize("swept", [False, True], ids=["lazy", "every_row_caught_up"])
@pytest.mark.parametrize("places", [("managed_cached", "device"), ("device", "managed_cached")])
def test_stored_arrays_continue_with_or_without_a_cache(device, places, swept):
    first, second = (build(device, place) for place in places)
    train(first, 5)
    train(second, 2, seed=9)
    for source, target in zip(first.shards, second.shards, strict=True):
        if swept:
            source.sweep(source.backlog())
        source.flush()
        for name, array in source.arrays.items():
            target.arrays[name].copy_(array)
        target.step = source.step
        target.invalidate()
    for lookup in (first, second):
        train(lookup, 4, seed=1)
    assert_same_tables(first, second)


@pytest.mark.parametrize("rule", [optim.RowwiseAdagrad(), ENSEMBLE], ids=lambda rule: rule.name)
@pytest.mark.parametrize("between", ["evaluate", "snapshot"])
def test_an_update_is_not_lost_if_the_cache_changes_before_backward(device, rule, between):
    lookups = build(device, rule=rule), build(device, "device", rule)
    for lookup in lookups:
        generator = torch.Generator().manual_seed(0)
        out = lookup(random_bags(lookup, generator))
        if between == "evaluate":
            lookup(random_bags(lookup, generator, batch_size=20), training=False)
        else:
            lookup.shards[0].snapshot("weight")
        out.sum().backward()
    assert_same_tables(*lookups)


def _our_waits(ema):
    use_the_stand_in(pytest.MonkeyPatch())
    lookup = train_beside_portable("cuda", ema=ema)
    bags = random_bags(lookup, torch.Generator().manual_seed(0))
    with counting_waits() as waits:
        loss = lookup(bags).sum()
        loss.item()
        loss.backward()
    # The stand-in waits a great deal, under these two.
    inside = (" _call:", " update:", "outside")
    return sum(n for where, n in waits.items() if not any(name in where for name in inside))


@pytest.mark.simulated
@pytest.mark.parametrize(("ema", "waits"), [("device", 0), ("host", 1)])
def test_on_a_gpu_repeated_ids_are_caught_up_with_no_wait(ema, waits):
    assert run_on_pretend_gpus(1, _our_waits, ema) == [waits]


def _flushes_of_a_run(settings, folder):
    from tests.embedding.row_cache import CachingModule
    from tests.support.gpu_runs import fit

    use_the_stand_in(pytest.MonkeyPatch())
    flush = CachingModule.flush
    with mock.patch.object(CachingModule, "flush", autospec=True, side_effect=flush) as flushes:
        fit(
            settings,
            folder,
            "device=cuda",
            "placement=managed_cached",
            "+placement.states.ema=host",
        )
    return flushes.call_count


@pytest.mark.simulated
def test_a_run_that_logs_every_step_flushes_only_for_its_checkpoint(tmp_path):
    # Here, since a bare GPU machine collects this file and has no Hydra.
    from tests.support.gpu_runs import assert_same_model, fit
    from tests.support.runs import write_log

    rule = ["optimizer=ensemble_rowwise_adagrad", "optimizer.step_ema=2", "optimizer.step_swap=2"]
    settings = [*write_log(tmp_path / "log.csv", "a"), *rule, "optimizer.eps=1e-3"]
    settings += ["trainer.log_every=1", "sharding=row_wise"]
    flushes = run_on_pretend_gpus(2, _flushes_of_a_run, settings, tmp_path / "gpu")
    run_ranks(1, fit, settings, tmp_path / "cpu", "backend=portable")
    assert_same_model(settings, tmp_path / "gpu", tmp_path / "cpu")
    assert flushes == [1, 1]
