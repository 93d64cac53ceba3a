"""On the pretend GPU: how often a lookup makes the host wait, and that its results are right."""

import itertools

import pytest
import torch

from recsys import optim
from recsys.embedding import Dtypes, Placement
from recsys.embedding.backends.backend import Site
from recsys.embedding.bags import Bags
from recsys.embedding.lookup import Lookup
from recsys.errors import UserError
from tests.support.lookups import (
    make_lookup,
    random_bags,
    train,
    train_beside_oracle,
    weights_of,
    whole_table,
)
from tests.support.pretend_cuda import device
from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits

pytestmark = pytest.mark.simulated

ENSEMBLE = optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=3)
ALL_ROWS = optim.Adam(eps=0.1, weight_decay=0.1, weight_decay_mode="l2", reach="all")
HOST, DISK = Placement("host", "host"), Placement("disk", "disk")
# Backend, options, and the waits of a step beside that for the loss.
CASES = {
    "fbgemm": ("fbgemm", {}, 0),
    "fbgemm-ensemble": ("fbgemm", {"optimizer": ENSEMBLE}, 0),
    "fbgemm-all": ("fbgemm", {"optimizer": optim.RowwiseAdagrad(reach="all")}, 0),
    "fbgemm-ema_on_host": (
        "fbgemm",
        {"optimizer": ENSEMBLE, "placement": Placement(states={"ema": "host"})},
        1,
    ),
    "triton": ("triton", {"optimizer": optim.Adam(eps=0.1)}, 0),
    "triton-all": ("triton", {"optimizer": ALL_ROWS}, 0),
    "triton-frozen": ("triton", {"frozen": True}, 0),
    "triton-ensemble": ("triton", {"optimizer": ENSEMBLE}, 0),
    "triton-host": ("triton", {"optimizer": ENSEMBLE, "placement": HOST}, 0),
    "adam": ("portable", {"optimizer": optim.Adam(eps=0.1)}, 0),
    "all_rows": ("portable", {"optimizer": ALL_ROWS}, 0),
    "all_rows_on_host": ("portable", {"optimizer": ALL_ROWS, "placement": HOST}, 1),
    "frozen": ("portable", {"frozen": True}, 0),
    "ensemble": ("portable", {"optimizer": ENSEMBLE}, 0),
    "one_state_on_host": (
        "portable",
        {"optimizer": optim.Adam(eps=0.1), "placement": Placement(states={"m": "host"})},
        0,
    ),
    "host": ("portable", {"optimizer": optim.Adam(eps=0.1), "placement": HOST}, 1),
    "ensemble_on_disk": ("portable", {"optimizer": ENSEMBLE, "placement": DISK}, 1),
    "frozen_on_host": ("portable", {"frozen": True, "placement": Placement("host")}, 1),
}


def on_gpu(work, *args):
    return run_on_pretend_gpus(1, _with_slow_events, work, *args)[0]


def _with_slow_events(work, *args):
    """As on a GPU that is far behind: an event has happened only once the host has waited."""
    clock, reached = itertools.count(1), [0]

    class Event:
        def record(self, stream):
            self.time = next(clock)

        def query(self):
            return self.time <= reached[0]

        def synchronize(self):
            for listener in device.on_sync:
                listener("Event.synchronize")
            reached[0] = self.time

    torch.cuda.Event = Event
    device.on_sync.append(lambda _: reached.__setitem__(0, next(clock)))
    return work(*args)


def waits_of_a_step(lookup, reads_loss=True, logged=False):
    """The most in 6 steps, beside the wait for the loss."""
    generator, counts = torch.Generator().manual_seed(0), []
    for _ in range(7):
        bags = random_bags(lookup, generator, weighted=lookup.pooled)
        lookup.measure_next_step = logged
        with counting_waits() as waits:
            loss = lookup(bags).sum()
            if reads_loss:
                loss.item()
            loss.backward()
        counts.append(waits.total() - reads_loss)
    return max(counts[1:])


def _build(case, tables, folder, pooled=True):
    backend, options, _ = CASES[case]
    shapes = [(0, 8), *((7 + i, 8) for i in range(tables))]
    counts = [1 + i % 2 for i in range(len(shapes))]
    return make_lookup((backend, "cuda"), shapes, counts, pooled, folder, **options)


def _count_and_compare(case, folder):
    counts = []
    for tables, pooled in ((1, True), (5, True), (3, False)):
        lookup = _build(case, tables, folder, pooled)
        train_beside_oracle(lookup, steps=4, weighted=pooled)
        variants = ({}, {"reads_loss": False}, {"logged": True})
        counts.append([waits_of_a_step(lookup, **variant) for variant in variants])
    return counts


@pytest.mark.parametrize("case", CASES)
def test_results_are_right_and_waits_do_not_grow_with_the_tables(case, tmp_path):
    counts = on_gpu(_count_and_compare, case, tmp_path)
    expected = CASES[case][2]
    for steady, with_no_loss_read, logged in counts:
        assert steady == expected
        assert with_no_loss_read <= 2
        # Measuring reads the rows before and after, and waits each time if they are on the host.
        assert logged == expected + 2 * (expected or case == "triton-host")


def _with_no_ids(case, folder):
    lookup = _build(case, 5, folder)
    train(lookup, 1)
    lengths = torch.zeros(lookup.backends[0].first_features[-1], 3, dtype=torch.long).cuda()
    bags = Bags.from_lengths(torch.zeros(0, dtype=torch.long).cuda(), lengths)
    with counting_waits() as waits:
        loss = lookup(bags).sum()
        loss.item()
        loss.backward()
    return waits.total()


@pytest.mark.parametrize("case", ["adam", "triton"])
def test_a_rank_that_gets_no_ids_waits_only_for_the_loss(case, tmp_path):
    assert on_gpu(_with_no_ids, case, tmp_path) == 1


def _rates_of_their_own(placement):
    specs = [
        whole_table(f"t{i}", 9, 8, "cuda", optimizer=rule, placement=placement, backend="fbgemm")
        for i in range(4)
        for rule in [optim.EnsembleRowwiseAdagrad(lr=0.1 * (1 + i // 2), step_ema=2)]
    ]
    lookup = Lookup(specs, [1, 2, 1, 1], Site(torch.device("cuda")))
    lookup.shards[0].hyper["lr"] = 0.5
    return len(lookup.backends), waits_of_a_step(lookup)


def test_tables_with_rates_of_their_own_add_no_wait():
    assert on_gpu(_rates_of_their_own, Placement()) == (2, 0)
    assert on_gpu(_rates_of_their_own, Placement(states={"ema": "host"})) == (2, 1)


def _beside_the_cpu(placement, folder):
    options = {"optimizer": ENSEMBLE, "dtype": Dtypes("bf16", "bf16"), "placement": placement}
    results = []
    for where in ("cpu", "cuda"):
        lookup = make_lookup(("portable", where), [(9, 10), (30, 1)], None, True, folder, **options)
        train(lookup, 5)
        lookup.measure_next_step = True
        train(lookup, 1, seed=1)
        measured = [(m.touched_rows, m.squared_update.item()) for m in lookup.measurements]
        # What a checkpoint stores, with no read before it.
        for shard in lookup.shards:
            shard.flush()
        stored = [array.tolist() for shard in lookup.shards for array in shard.arrays.values()]
        results.append((measured, stored))
    return results, waits_of_a_step(lookup)


@pytest.mark.parametrize(("placement", "waits"), [(Placement(), 0), (DISK, 1)])
def test_bf16_and_measurements_equal_the_cpus(placement, waits, tmp_path):
    (on_cpu, on_cuda), counted = on_gpu(_beside_the_cpu, placement, tmp_path)
    assert on_cuda == on_cpu
    assert counted == waits


def _refuse_bad_ids(case, folder):
    backend, options, _ = CASES[case]
    specs = [
        whole_table("first", 20, 8, "cuda", backend="fbgemm"),
        whole_table("empty", 0, 8, "cuda", backend=backend, **options),
        whole_table("last", 9, 8, "cuda", backend=backend, **options),
    ]
    lookup = Lookup(specs, [1, 1, 1], Site(torch.device("cuda"), 0, folder))
    before = weights_of(lookup)
    for ids, lengths, message in (
        *(
            ([19, 3, bad], [1, 0, 2], f"id {bad} .* table last: .* 0 to 8")
            for bad in (-1, 9, 2**40)
        ),
        ([19, 0, 3], [1, 1, 1], "id 0 .* table empty"),
    ):
        bags = Bags.from_lengths(torch.tensor(ids).cuda(), torch.tensor(lengths)[:, None].cuda())
        with pytest.raises(UserError, match=message):
            lookup(bags).sum().backward()
        with pytest.raises(UserError, match=message):
            lookup(bags, training=False)
    return all(map(torch.equal, before, weights_of(lookup))), lookup.shards[0].step


@pytest.mark.parametrize("case", ["adam", "frozen", "host", "fbgemm-ensemble", "triton-host"])
def test_an_id_out_of_range_is_refused_and_changes_no_table(case, tmp_path):
    assert on_gpu(_refuse_bad_ids, case, tmp_path) == (True, 0)


def _refuse_bad_lengths(case, folder):
    backend, options, _ = CASES[case]
    lookup = make_lookup((backend, "cuda"), [(9, 8), (9, 8)], directory=folder, **options)
    for lengths in ([[1], [5]], [[3], [-1]], [[1], [0]]):
        bags = Bags.from_lengths(torch.tensor([1, 2]).cuda(), torch.tensor(lengths).cuda())
        with pytest.raises(UserError, match="lengths"):
            lookup(bags).sum().backward()
    return lookup.shards[0].step


@pytest.mark.parametrize("case", ["adam", "host", "triton"])
def test_lengths_that_do_not_fit_the_ids_are_refused(case, tmp_path):
    assert on_gpu(_refuse_bad_lengths, case, tmp_path) == 0
