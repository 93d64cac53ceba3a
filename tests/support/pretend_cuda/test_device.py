"""The pretend device is strict where CUDA is, and its counter sees each kind of wait."""

import pytest
import torch
import torch.distributed as dist

from tests.support.pretend_cuda.launching import run_on_pretend_gpus
from tests.support.pretend_cuda.waits import counting_waits

pytestmark = pytest.mark.simulated

WAIT = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "unique": lambda x: x.unique(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "repeat": lambda x: x.repeat_interleave(x),
    "blocking upload": lambda x: x.new_tensor([1]),
}
DO_NOT_WAIT = {
    "arithmetic": lambda x: (x * 2).sum(),
    "sort": lambda x: x.sort(),
    "repeat with a size": lambda x: x.repeat_interleave(x, output_size=6),
    "upload": lambda x: torch.ones(1).pin_memory().to(x.device, non_blocking=True),
}


def _count_each():
    x, counts = torch.arange(4, device="cuda"), {}
    for name, operation in (WAIT | DO_NOT_WAIT).items():
        with counting_waits() as waits:
            operation(x)
        counts[name] = waits.total()
    return counts


def test_each_kind_of_wait_is_counted_once():
    (counts,) = run_on_pretend_gpus(1, _count_each)
    assert counts == dict.fromkeys(WAIT, 1) | dict.fromkeys(DO_NOT_WAIT, 0)


def _wait_for_events():
    x, events = torch.ones(1, device="cuda"), [torch.cuda.Event() for _ in range(4)]
    for event in events:
        x += 1
        event.record()
    with counting_waits() as waits:
        events[1].synchronize()
        events[0].synchronize()
        reached = [event.query() for event in events]
        x.item()
        x += 1
        events[3].synchronize()
    return reached, waits.total()


def test_an_event_has_happened_only_once_a_wait_has_passed_it():
    assert run_on_pretend_gpus(1, _wait_for_events) == [([True, True, False, False], 2)]


def _refusals():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(2))
    dist.all_reduce(x)
    return str(x.device), x.tolist()


def test_it_refuses_what_cuda_refuses():
    assert run_on_pretend_gpus(2, _refusals) == [("cuda:0", [2, 2]), ("cuda:1", [2, 2])]
