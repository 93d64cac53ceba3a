"""On a GPU, `auto` trusts a kernel only once it has agreed with `portable`."""

import mmap
import os
import re
import warnings

import pytest
import torch

from recsys import optim
from recsys.embedding import Dtypes, Placement
from recsys.embedding.backends import building, trial
from recsys.embedding.backends.backend import Site
from tests.support import own_rules
from tests.support.lookups import make_lookup, train_beside_oracle, whole_table
from tests.support.oracle import RULES
from tests.support.pretend_cuda import device
from tests.support.pretend_cuda.launching import run_on_pretend_gpus

pytestmark = pytest.mark.quick
AUTO = "auto", "cuda"


def _here(work, *args):
    return work(*args)


def _on_pretend_gpu(work, *args):
    return run_on_pretend_gpus(1, work, *args)[0]


@pytest.fixture(
    params=[
        pytest.param(_here, marks=pytest.mark.gpu, id="cuda"),
        pytest.param(_on_pretend_gpu, marks=pytest.mark.simulated, id="pretend"),
    ]
)
def run(request, monkeypatch):
    monkeypatch.setattr(building, "_passed", {})
    return request.param


def _build(shapes, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lookup = make_lookup(AUTO, shapes, **options)
    said = [str(each.message) for each in caught if "trial" in str(each.message)]
    return lookup, [type(backend).__name__ for backend in lookup.backends], said


def _sound_kernels():
    cases = [{"optimizer": rule()} for rule in RULES.values()]
    cases += [{"frozen": True}, {"pooled": False}, {"placement": Placement("host", "host")}]
    cases.append({"optimizer": optim.EnsembleRowwiseAdagrad(), "dtype": Dtypes("bf16", "bf16")})
    return [_build([(9, 10)], **options)[1:] for options in cases]


def test_sound_kernels_pass(run):
    assert all(result == (["TritonBackend"], []) for result in run(_sound_kernels))


def _signum():
    return _build([(9, 128)], optimizer=own_rules.Signum())[1:]


def test_a_rule_that_takes_a_sign_passes(run):
    assert run(_signum) == (["TritonBackend"], [])


def _broken_triton(fault):
    from recsys.embedding.backends.triton.driver import TritonBackend
    from recsys.embedding.shard import Shard

    update, matrices, trials = TritonBackend.update_with_kernels, Shard.matrices, []

    def broken(self, bags, grad, constants):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler")
        update(self, bags, grad * (1.05 if fault == "wrong" else 1), constants)

    def described(self, bags, training, describe=TritonBackend._describe):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Shard, "matrices", lambda *args: matrices(*args)[-1:].repeat(9, 1))
            return describe(self, bags, training)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonBackend, "update_with_kernels", broken)
        if fault == "misses events":
            patch.setattr(TritonBackend, "_describe", described)
        patch.setattr(trial, "compare", lambda *a, f=trial.compare: (trials.append(1), f(*a)))
        rule = optim.EnsembleRowwiseAdagrad(step_start=10**6)
        lookup, backends, said = _build([(9, 10), (20, 10)], optimizer=rule)
        train_beside_oracle(lookup, steps=2)
    return backends, said, len(trials)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("wrong", "differs"), ("misses events", "differs"), ("no compiler", "C compiler")],
)
def test_a_faulty_kernel_is_passed_over_with_one_warning(run, fault, cause):
    backends, (warning,), trials = run(_broken_triton, fault)
    assert (backends, trials) == (["PortableBackend"], 1)
    assert "table t0: backend=triton failed" in warning and cause in warning


def _with_one_branch_broken(branch, rows):
    from recsys.embedding.backends.triton import driver, records, sorting, summing

    launch = driver.launch

    def broken(kernel, items, padded, *arguments, **constants):
        if kernel is sorting.list_uses and branch == "int64 keys":
            launch(kernel, items, padded, *arguments, **constants)
            keys = arguments[4]
            keys[keys.long() == 2**32] -= 1  # A neighbour in the same table.
        elif kernel is sorting.list_uses and branch == "search over shards":
            launch(kernel, items, padded, arguments[0], 2, *arguments[2:], **constants)
        elif kernel is summing.sum_chunks and branch == f"chunks of {arguments[6]}":
            arguments[4][arguments[8] :] = 0
        else:
            launch(kernel, items, padded, *arguments, **constants)
            if kernel.fn.__name__ == "pool" and branch == "bad ids":
                arguments[0][0, records.FAULT.value] = 0

    def one_rate(self, bags, grad, constants, update=driver.TritonBackend.update_with_kernels):
        update(self, bags, grad, dict.fromkeys(constants, constants[0]))

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(driver, "launch", broken)
        patch.setattr(sorting, "launch", broken)
        if branch == "each shard's rate":
            patch.setattr(driver.TritonBackend, "update_with_kernels", one_rate)
        spec, site = whole_table("t", 9, 10, "cuda"), Site(torch.device("cuda"))
        return building._trusted(spec, rows, True, site), [str(it.message) for it in caught]


@pytest.mark.parametrize(
    "branch",
    [
        *(f"chunks of {size}" for size in (16, 256, 4096)),
        *("search over shards", "each shard's rate", "bad ids"),
    ],
)
def test_the_trial_finds_a_fault_in_any_branch(run, branch):
    backend, (warning,) = run(_with_one_branch_broken, branch, 9)
    assert backend == "portable" and re.search("differs from portable's|out of range", warning)


def _wide_keys():
    cases = (("int64 keys", 2**31 - 1), ("none", 2**31))
    return [_with_one_branch_broken(*case)[0] for case in cases]


def test_wide_keys_are_tried_where_they_will_be_used(run):
    assert run(_wide_keys) == ["triton", "triton"]


def test_the_trial_finds_a_fault_in_wide_keys(run):
    assert run(_with_one_branch_broken, "int64 keys", 2**31)[0] == "portable"


def _broken_fbgemm():
    from recsys.embedding.backends.fbgemm import FbgemmBackend

    sound = _build([(9, 8), (9, 16)], optimizer=optim.SGD())[1:]
    FbgemmBackend.update = lambda *_: None
    lookup, backends, said = _build([(9, 8), (9, 16)])
    train_beside_oracle(lookup, steps=2)
    return sound, backends, len(said)


@pytest.mark.simulated
def test_triton_stands_in_for_a_faulty_fbgemm():
    assert _on_pretend_gpu(_broken_fbgemm) == ((["FbgemmBackend"], []), ["TritonBackend"] * 2, 2)


def _pinned_bytes():
    lookup = make_lookup(("triton", "cuda"), [(1000, 3)], placement=Placement("host"))
    during = list(device.pinned.values())
    lookup.close()
    return during, list(device.pinned.values())


@pytest.mark.simulated
def test_a_table_on_the_host_is_pinned_at_its_own_size_until_it_is_closed():
    assert _on_pretend_gpu(_pinned_bytes) == ([12000], [])


def _train_where_the_gpu_sees_ram_elsewhere():
    from recsys.embedding.backends.triton import pinning, records

    mappings, aliases = [], {}

    def mapped_twice(size):
        os.ftruncate(file := os.memfd_create("table"), size)
        mappings.extend(mmap.mmap(file, size) for _ in range(2))
        host, device = (torch.frombuffer(it, dtype=torch.uint8).data_ptr() for it in mappings[-2:])
        aliases[host] = device
        return mappings[-2]

    pinning.huge_memory, pinning.device_address = mapped_twice, aliases.__getitem__
    rule, placement = optim.EnsembleRowwiseAdagrad(step_ema=2), Placement("host", "host")
    lookup = make_lookup(("triton", "cuda"), [(9, 4)], optimizer=rule, placement=placement)
    train_beside_oracle(lookup, steps=3)
    told = {*lookup.backends[0]._records[0, records.STAMPS.value :].tolist()}
    return len(aliases), told >= {*aliases.values()}, told.isdisjoint(aliases)


@pytest.mark.simulated
def test_kernels_reach_a_table_on_the_host_at_the_gpus_own_address():
    arrays, told_the_gpus, not_the_hosts = _on_pretend_gpu(_train_where_the_gpu_sees_ram_elsewhere)
    assert arrays >= 3 and told_the_gpus and not_the_hosts
