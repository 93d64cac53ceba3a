"""What only a real GPU can show: runs that repeat, unseen waits, and offsets past 32 bits."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from recsys import optim
from recsys.app.training import open_trainer
from recsys.embedding import Constant
from recsys.embedding.bags import Bags
from tests.support.lookups import make_lookup
from tests.support.pretend_cuda.waits import UNSTEADY_STEPS
from tests.support.ranks import run_on_gpus
from tests.support.runs import assert_same_end, config_of, run

pytestmark = pytest.mark.gpu


def _settings(model, folder):
    """A log with so many uses of each id that atomic sums would show."""
    rng, rows = np.random.default_rng(0), 20_000
    columns = [rng.integers(n, size=rows) for n in (300, 200, 2)]
    times = 1_700_000_000 + rng.integers(10**5, size=rows).cumsum()
    header = {"header": "user,item,clicked,time", "comments": ""}
    np.savetxt(folder / "log.csv", np.stack([*columns, times], 1), "%d", ",", **header)
    settings = [
        *("data=file", f"data.path={folder}/log.csv", "data.user=user", "data.item=item"),
        *("data.time=time", "data.label=clicked", "device=cuda", "backend=triton"),
        *("trainer.max_steps=8", "trainer.eval_every=8", "trainer.batch_size=1024"),
        *("optimizer=ensemble_rowwise_adagrad", f"model={model}"),
    ]
    if model in ("sasrec", "hstu"):
        return [*settings, "data.split=leave_one_out"]
    return [*settings, "data.split=time", "data.features.before={kind:history,max_length:20}"]


def _twice(settings, folder):
    for name in ("first", "second"):
        assert isinstance(run(settings, folder / name), dict)


@pytest.mark.parametrize("model", ["sasrec", "hstu", "din", "dcn_v2"])
def test_a_run_repeats_bit_for_bit(model, tmp_path):
    run_on_gpus(1, _twice, _settings(model, tmp_path), tmp_path)
    assert_same_end(tmp_path / "first", tmp_path / "second")


def _waits_of_a_steady_step(settings, folder):
    with open_trainer(config_of(settings, folder)) as trainer:
        batches = trainer.step.batches(0, UNSTEADY_STEPS + 4)
        for _ in range(UNSTEADY_STEPS):
            trainer.step.take(*next(batches))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            trainer.step.take(*next(batches))
            torch.cuda.set_sync_debug_mode("default")
    waits = [it for it in caught if "called a synchronizing" in str(it.message)]
    return [f"{Path(it.filename).name}:{it.lineno}" for it in waits]


@pytest.mark.parametrize("model", ["dcn_v2", "sasrec"])
def test_torch_finds_no_wait_in_a_steady_step(model, tmp_path):
    settings = _settings(model, tmp_path)
    (waits,) = run_on_gpus(1, _waits_of_a_steady_step, settings, tmp_path / "run")
    assert waits == []


def test_a_table_past_two_billion_values_is_read_and_updated_in_the_right_rows():
    rows, width = 17_000_000, 128
    if torch.cuda.mem_get_info()[0] < 1.2 * 4 * rows * width:
        pytest.skip("needs 10 GiB of GPU memory")
    options = {"optimizer": optim.SGD(lr=1), "init": Constant(1)}
    lookup = make_lookup(("triton", "cuda"), [(rows, width)], **options)
    ids = torch.tensor([0, 2**24 - 1, 2**24, rows - 1], device="cuda")
    bags = Bags.from_lengths(ids, torch.ones_like(ids)[None])
    grad = torch.arange(1.0, 1 + len(ids) * width, device="cuda").view(-1, width)
    lookup(bags).backward(grad)
    weights = lookup.shards[0].arrays["weight"]
    assert torch.equal(lookup(bags, training=False), 1 - grad)
    assert torch.equal((weights[:, 0] != 1).nonzero()[:, 0], ids)
