import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from recsys import distributed
from recsys.distributed import init, watchdog
from recsys.errors import UserError
from tests.support.ranks import run_ranks


def _fail_on_last_rank():
    if distributed.rank() == distributed.world_size() - 1:
        raise UserError("no such file")


def _exercise():
    x = torch.full((2,), distributed.rank() + 1.0, requires_grad=True)
    gathered = distributed.gather_rows(x)
    (gathered * torch.arange(6)).sum().backward()
    try:
        distributed.together(_fail_on_last_rank)
    except UserError as error:
        message = str(error)
    uneven = [
        piece.tolist() for piece in distributed.gather_uneven(torch.arange(distributed.rank()))
    ]
    total = distributed.sum_over_ranks(x).tolist()
    return x.grad.tolist(), (
        gathered.tolist(),
        total,
        uneven,
        message,
        distributed.on_rank_zero(distributed.rank),
    )


def test_collectives_agree_on_three_ranks():
    grads, shared = zip(*run_ranks(3, _exercise), strict=True)
    assert grads == ([0, 3], [6, 9], [12, 15])
    assert shared == (([1, 1, 2, 2, 3, 3], [6, 6], [[], [0], [0, 1]], "no such file", 0),) * 3


def _leave_on_rank_one(how, folder):
    """Each rank records its end and leaves as a command would; the harness must not see it."""
    sys.stderr = (folder / f"{distributed.rank()}.err").open("w")
    end = "finished"
    try:
        with distributed.watch_ranks():
            dist.barrier()
            if distributed.rank() == 1 and how == "dies":
                os._exit(0)
            if distributed.rank() == 1 and how != "nothing":
                raise {"raises": KeyError, "mistake": UserError}[how]("the cause")
            dist.all_reduce(torch.ones(1))
    except (Exception, SystemExit) as error:
        end = f"{type(error).__name__} {error}"
    (folder / f"{distributed.rank()}.end").write_text(end)
    os._exit(0)


@pytest.mark.parametrize(
    ("how", "end", "said"),
    [
        ("nothing", "finished", ""),
        ("mistake", "UserError the cause", ""),
        ("raises", "SystemExit 1", "rank 1 raised KeyError: 'the cause'"),
        ("dies", "SystemExit 1", "rank 1 died"),
    ],
)
def test_the_other_ranks_end_with_the_cause(how, end, said, tmp_path):
    with pytest.raises(FileNotFoundError, match="result"):  # No rank returns to the harness.
        run_ranks(3, _leave_on_rank_one, how, tmp_path)
    for rank in (0, 2):
        assert (tmp_path / f"{rank}.end").read_text() == end
        assert said in (tmp_path / f"{rank}.err").read_text()


def _stuck_in_my_own_code():
    time.sleep(60)


def _hang_on_rank_one(how, folder):
    watchdog.HEARTBEAT_SECONDS, watchdog.WARNING_SECONDS = 0.05, 1.0
    sys.stderr = (folder / f"{distributed.rank()}.err").open("w")
    with (
        distributed.watch_ranks(hang_seconds=2),
        distributed.activity("in step 7", timed=how != "slow"),
    ):
        dist.barrier()
        if distributed.rank() == 1:
            time.sleep(3 if how == "slow" else 0.3)
            {
                "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
                "stuck": _stuck_in_my_own_code,
            }.get(how, int)()
        dist.barrier()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (
            "stopped",
            r"Rank 1 on \S+ has been silent for . s. It was last in step 7, at test_distributed.py",
        ),
        (
            "stuck",
            r"not moved for . s. Rank 1 on \S+ is in step 7, at \S+ in _stuck_in_my_own_code",
        ),
    ],
)
def test_a_rank_that_hangs_is_named_and_then_the_job_ends(how, words, tmp_path):
    with pytest.raises(AssertionError, match=r"exit codes \[1,"):
        run_ranks(3, _hang_on_rank_one, how, tmp_path, deadline=30)
    warning, error = (tmp_path / "0.err").read_text().splitlines()
    assert re.match(f"Warning: .*{words}", warning) and re.match(f"Error: .*{words}", error)
    assert not (tmp_path / "2.err").read_text().startswith("Warning")


def test_a_rank_stands_at_no_line_of_a_frozen_module():
    code = compile("place_of(thread)", "<frozen importlib>", "eval")
    names = {"place_of": watchdog._place_of, "thread": threading.get_ident()}
    assert eval(code, names).startswith("test_distributed.py:")


def test_long_work_is_no_hang(tmp_path):
    run_ranks(2, _hang_on_rank_one, "slow", tmp_path)
    assert not (tmp_path / "0.err").read_text()


def test_a_restart_ignores_what_dead_ranks_left_in_the_store():
    shared = dist.HashStore()
    shared.set("recsys/greeting/1", "from-a-rank-that-died-before-it-was-answered")

    def attempt():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda r: init._store_of_this_attempt(shared, r, 3), range(3)))

    attempt()[0].set("address", "old")
    second = attempt()
    assert not second[1].check(["address"])
    second[0].set("address", "new")
    assert [store.get("address") for store in second] == [b"new"] * 3


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_restart_does_not_find_that_nccl_has_failed(ranks):
    launchers = dist.HashStore()
    launchers.set("exception_dump", "0")

    def join(rank):
        store = dist.PrefixStore("attempt", dist.PrefixStore("worker", launchers))
        init._store_of_this_attempt(store, rank, ranks)
        return launchers.check(["exception_dump"])

    with ThreadPoolExecutor(ranks) as pool:
        assert list(pool.map(join, range(ranks))) == [False] * ranks
