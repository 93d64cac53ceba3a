import errno
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from recsys import optim
from recsys.embedding import Constant, Dtypes, Placement, TableOptions
from recsys.embedding.bags import Bags
from recsys.embedding.options import check_nothing_is_ignored
from recsys.errors import UserError
from tests.support.lookups import (
    FULL_BACKENDS,
    ON_GPU,
    make_lookup,
    train,
    train_beside_oracle,
    weights_of,
)
from tests.support.oracle import RULES

pytestmark = pytest.mark.quick
DTYPES = [Dtypes(), Dtypes("bf16"), Dtypes("bf16", "bf16"), Dtypes(states={"v": "bf16"})]
BUSY_ENSEMBLE = optim.EnsembleRowwiseAdagrad(step_ema=2, step_swap=2)


def mapped_files(folder):
    """The sizes of this process's memory maps of files in `folder`."""
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    return sorted(
        int(end, 16) - int(start, 16)
        for start, end in (line.split()[0].split("-") for line in lines)
    )


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
@pytest.mark.parametrize(
    "rule", [optim.PartialRowwiseAdam(), BUSY_ENSEMBLE], ids=lambda rule: rule.name
)
def test_placement_never_changes_the_result(where, rule, tmp_path):
    results, far = [], "host" if where == ("triton", "cuda") else "disk"
    for placement in (
        Placement(),
        Placement(far, "host" if far == "disk" else "device"),
        Placement("host", far),
        Placement(states={"v": far}),
    ):
        lookup = make_lookup(
            where, [(20, 16), (20, 3)], directory=tmp_path, optimizer=rule, placement=placement
        )
        train(lookup, 5)
        results.append(torch.cat(weights_of(lookup), dim=1))
    tolerance = 0 if where[1] == "cpu" else 1e-6
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=tolerance)


@ON_GPU
@pytest.mark.parametrize("rule", [optim.Adam(), BUSY_ENSEMBLE], ids=lambda rule: rule.name)
@pytest.mark.parametrize(
    "placement",
    [
        Placement("managed", "managed"),
        Placement("managed_cached", "managed"),
        Placement(state="managed"),
    ],
)
def test_unified_memory_matches_float64(rule, placement):
    train_beside_oracle(
        make_lookup(("fbgemm", "cuda"), [(500, 16)], optimizer=rule, placement=placement)
    )


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
def test_only_what_is_placed_on_disk_is_in_a_file_and_closing_frees_it(tmp_path):
    placement = Placement(states={"m": "disk"}, directory=str(tmp_path / "chosen"))
    lookup = make_lookup(("cpu", "cpu"), [(4096, 16)], optimizer=optim.Adam(), placement=placement)
    train(lookup, 1)
    assert mapped_files(tmp_path / "chosen") == [4096 * 16 * 4]
    lookup.close()
    assert mapped_files(tmp_path) == []
    assert not list((tmp_path / "chosen").iterdir())


def test_a_full_disk_is_an_error_before_training(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(UserError, match=r"No space left on device.*placement\.directory"):
        make_lookup(("cpu", "cpu"), [(9, 4)], directory=tmp_path, placement=Placement("disk"))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_planned_bytes_are_the_allocated_bytes(name, dtype, tmp_path):
    options = {"optimizer": RULES[name](), "dtype": dtype, "placement": Placement(state="disk")}
    (shard,) = make_lookup(("cpu", "cpu"), [(1000, 10)], directory=tmp_path, **options).shards
    allocated = Counter()
    for array_name, array in shard.arrays.items():
        allocated["device" if array_name == "weight" else "disk"] += (
            array.untyped_storage().nbytes()
        )
    assert shard.spec.bytes_by_place() == allocated
    assert allocated["device"] == 10_000 * (2 if dtype.weights == "bf16" else 4)


@pytest.mark.parametrize("where", FULL_BACKENDS, ids="-".join)
def test_bf16_keeps_updates_far_below_its_precision(where):
    lookup = make_lookup(
        where, [(50, 100)], optimizer=optim.SGD(lr=1e-4), init=Constant(1), dtype=Dtypes("bf16")
    )
    bags = Bags.from_lengths(torch.arange(50).to(where[1]), torch.tensor([[50]]).to(where[1]))
    for _ in range(100):
        lookup(bags).sum().backward()
    assert weights_of(lookup)[0].mean() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_backends_round_bf16_alike(name, dtype):
    rule = BUSY_ENSEMBLE if name.startswith("ensemble") else RULES[name](lr=0.05)
    results = []
    for backend, chosen in (("cpu", dtype), ("portable", dtype), ("cpu", Dtypes())):
        lookup = make_lookup((backend, "cpu"), [(20, 16), (20, 10)], optimizer=rule, dtype=chosen)
        train(lookup, 5)
        results.append(torch.cat(weights_of(lookup), dim=1))
    assert torch.isclose(results[0], results[1], rtol=1e-5, atol=1e-6).float().mean() > 0.98
    assert (results[0] - results[2]).norm() < 0.02 * results[2].norm()


def test_a_state_that_no_table_has_is_refused():
    placement = Placement(states={"ema": "host"})
    tables = {"a": TableOptions(optim.Adam(), placement=placement)}
    with pytest.raises(UserError, match=r"placement\.states='ema'.*They have: m, v"):
        check_nothing_is_ignored(tables)
    check_nothing_is_ignored(tables | {"b": TableOptions(BUSY_ENSEMBLE, placement=placement)})


@pytest.mark.parametrize(
    ("key", "value", "place"),
    [("directory", "fast", "disk"), ("cache_fraction", 0.5, "managed_cached")],
)
def test_a_key_of_a_place_that_no_table_uses_is_refused(key, value, place):
    tables = {"a": TableOptions(placement=Placement(**{key: value}))}
    with pytest.raises(UserError, match=f"placement.{key}.*only to the place {place}"):
        check_nothing_is_ignored(tables)
    check_nothing_is_ignored(
        tables | {"b": TableOptions(placement=Placement(place, **{key: value}))}
    )
