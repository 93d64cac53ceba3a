"""A machine with one GPU, which its ranks share, and no CUDA kernels in FBGEMM."""

import os

import pytest
import torch
import torch.distributed as dist

import recsys
from recsys import UserError, distributed, optim
from recsys.distributed.init import SHARE_GPUS, take_gpu
from recsys.embedding import Placement, TableOptions
from recsys.fbgemm_compat import library
from tests.sharding.sharded_model import STEPS, Model, build, reference, train, weights_of
from tests.sharding.test_sharded_training import SHARDINGS, assert_same_model, options_for
from tests.support.pretend_cuda.launching import run_on_pretend_gpus

pytestmark = pytest.mark.simulated


def _train(options):
    model, plan = build(options, "cuda", weighted=True)
    train(model, range(1, STEPS + 1))
    states = model.state_dict().values()
    shards = [it.tensor for state in states for it in getattr(state, "local_shards", list)()]
    return weights_of(model), plan, {str(it.device) for it in [model, *shards]}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_sharding_matches_the_reference(sharding):
    options = options_for(sharding, "adagrad", "portable")
    found = run_on_pretend_gpus(4, _train, options, local_world_size=2, bare=True)
    assert_same_model(found[0][0], reference(options, weighted=True))
    assert [devices for *_, devices in found] == [{"cuda:0"}] * 4


def test_auto_takes_triton_and_the_plan_says_why_in_one_line():
    options = options_for("row_wise", "rowwise_adagrad")
    weights, plan, _ = run_on_pretend_gpus(2, _train, options, bare=True)[0]
    assert_same_model(weights, reference(options, weighted=True))
    assert {shard.backend for shard in plan.shards} == {"triton"}
    assert plan.cluster.device_gb == 40
    assert plan.notes == [
        "Running without FBGEMM's kernels, because this build of FBGEMM has no CUDA kernels. "
        "Everything but backend=fbgemm and the managed placements works, with the same model."
    ]


def _refusals():
    for options, message in (
        (TableOptions(backend="fbgemm"), "no CUDA kernels. Try backend=auto"),
        (TableOptions(optim.Adam(), placement=Placement(state="managed")), "no CUDA kernels. Use"),
    ):
        with pytest.raises(UserError, match=message):
            recsys.shard(Model(), options)
    return str(recsys.shard(Model(), TableOptions(backend="portable")).device), dist.get_backend()


def test_shard_takes_the_shared_gpu_and_refuses_only_what_needs_fbgemm():
    assert run_on_pretend_gpus(2, _refusals, bare=True) == [("cuda:0", "gloo")] * 2


def _train_where_fbgemm_has_no_code_for(rank, options):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    if distributed.rank() == rank:
        kernels = torch.library.Library("fbgemm", "IMPL")
        for name in library.OPERATORS.keys() - {"jagged_to_padded_dense"}:
            kernels.impl(name, fail, "CUDA", allow_override=True)
    return _train(options)[:2]


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_one_gpu_that_fbgemm_has_no_code_for_trains_beside_one_that_it_has(sharding):
    options = options_for(sharding, "adagrad")
    (weights, usual), (_, other) = run_on_pretend_gpus(
        2, _train_where_fbgemm_has_no_code_for, 1, options
    )
    assert_same_model(weights, reference(options, weighted=True))
    assert "fbgemm" in {shard.backend for shard in usual.shards}
    assert "don't run on this GPU (CUDA error: no kernel image" in other.notes[-1]


def _ways_to_share():
    found = {}
    for way in ("nccl", "", "yes"):
        os.environ[SHARE_GPUS] = way
        try:
            found[way] = *take_gpu(), os.environ["NCCL_HOSTID"]
        except UserError as error:
            found[way] = str(error)
    return found


def test_ranks_share_a_gpu_only_on_request():
    first, second = run_on_pretend_gpus(2, _ways_to_share, bare=True)
    assert first["nccl"][:2] == second["nccl"][:2] == (torch.device("cuda:0"), "nccl")
    assert first["nccl"][2] != second["nccl"][2]
    assert f"or device=cpu. To test on fewer GPUs, set {SHARE_GPUS}" in first[""]
    assert "Choose from: gloo, nccl" in first["yes"]
