import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import recsys
from recsys import TableOptions, UserError, optim
from tests.sharding.sharded_model import Model, local_batch, weights_of
from tests.support.ranks import run_ranks

ENSEMBLE = optim.EnsembleRowwiseAdagrad(lr=0.1, step_ema=2, step_swap=4)


def objects(wrapped, rule=ENSEMBLE, seed=0):
    tables = {"wide": TableOptions(optim.Adam(lr=0.01), sharding="row_wise")}
    model = recsys.shard(Model(), TableOptions(rule), tables, seed=seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    if wrapped:
        dense = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _: optimizer)
        if wrapped == "twice":
            dense = GradientClippingOptimizer(dense, GradientClipping.NORM, 0.1)
            dense = WarmupOptimizer(dense, [WarmupStage(WarmupPolicy.LINEAR, 6, 0.1)], lr=0.05)
        optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    return model, optimizer, MultiStepLR(optimizer, [2, 5], gamma=0.5)


def _loop(folder, wrapped, stop, resumes):
    model, optimizer, scheduler = everything = objects(wrapped, seed=int(resumes))
    start = recsys.load(folder, *everything)["step"] if resumes else 0
    for step in range(start + 1, stop + 1):
        ids, labels, scale = local_batch(step)
        optimizer.zero_grad()
        ((model(ids) - labels).square() * scale).sum().backward()
        optimizer.step()
        scheduler.step()
        recsys.save(folder, *everything, values={"step": np.int64(step)})
    return weights_of(model)


def _each(folder, stop, resumes):
    return [_loop(folder / str(it), it, stop, resumes) for it in (True, False, "twice")]


def test_a_loop_goes_on_as_if_it_had_not_stopped_on_other_ranks(tmp_path):
    unbroken = run_ranks(1, _each, tmp_path / "unbroken", 7, False)[0]
    run_ranks(2, _each, tmp_path / "broken", 3, False)
    continued = run_ranks(3, _each, tmp_path / "broken", 7, True)[0]
    torch.testing.assert_close(continued, unbroken, rtol=1e-4, atol=1e-6)
    assert len(list(tmp_path.glob("broken/True/checkpoints/*"))) == 1


def _mistakes(folder):
    model, optimizer, scheduler = objects(True)
    with pytest.raises(UserError, match="holds nothing"):
        recsys.load(folder, model)
    recsys.save(folder, model, optimizer, scheduler, values={"best": (1, torch.ones(2))})
    with pytest.raises(UserError, match="A set can't be saved"):
        recsys.save(folder, model, values={"seen": {1}})
    with pytest.raises(
        UserError, match=r"\['Adam', 'MultiStepLR'\], but load was given \['Adam'\]"
    ):
        recsys.load(folder, model, optimizer)
    with pytest.raises(UserError, match="optimizer: was EnsembleRowwiseAdagrad, now Adam"):
        recsys.load(folder, objects(True, optim.Adam())[0])
    return recsys.load(folder, model)


def test_what_does_not_fit_is_refused_and_the_last_save_stays(tmp_path):
    for values in run_ranks(2, _mistakes, tmp_path):
        torch.testing.assert_close(values, {"best": (1, torch.ones(2))})


def _save_among_others(folder):
    with pytest.raises(UserError, match=r"recsys\.save would delete"):
        recsys.save(folder, objects(True)[0])


def test_a_folder_of_the_users_that_is_named_like_a_checkpoint_stays(tmp_path):
    (mine := tmp_path / "checkpoints/step-000000200").mkdir(parents=True)
    (mine / "weights.pt").write_text("mine")
    run_ranks(1, _save_among_others, tmp_path)
    assert (mine / "weights.pt").read_text() == "mine"
