"""On a GPU, `auto` trusts a kernel only once it has agreed with `portable`."""

import warnings

import pytest

from recsys import optim
from recsys.embedding import Dtypes, Placement
from recsys.embedding.backends import building, trial
from tests.embedding.lookups import make_lookup, train_beside_oracle
from tests.optim import own_rules
from tests.oracle import RULES
from tests.pretend_cuda import device
from tests.pretend_cuda.launching import run_on_pretend_gpus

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
