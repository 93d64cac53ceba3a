"""Run a function on several ranks, each forked from a server that has imported torch once."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from recsys.distributed.init import SHARE_GPUS, take_gpu

ROOT = Path(__file__).parents[2]


def _context():
    # Importing FBGEMM starts CUDA where there is a GPU, and a forked child can't use it then.
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["tests.support.preload"])
    with contextlib.chdir(ROOT):  # The server imports from the folder that it starts in.
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def run_ranks(
    world_size, work, *args, local_world_size=None, device="cpu", deadline=180, context=None
):
    """Return `[work(*args) for each rank]`. `work` must be a module-level function."""
    context = context or _context()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        setup = (world_size, local_world_size or world_size, device, folder, dict(os.environ))
        ranks = [
            context.Process(target=_rank_main, args=(rank, *setup, work, args))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        try:
            _wait_for_all_or_a_failure(ranks, time.monotonic() + deadline)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        failures = [path.read_text() for path in sorted(folder.glob("*.failed"))]
        assert not failures, "\n".join(failures)
        codes = [process.exitcode for process in ranks]
        assert not any(codes), f"exit codes {codes}; the deadline was {deadline} s"
        return [pickle.loads((folder / f"{r}.result").read_bytes()) for r in range(world_size)]


def run_on_gpus(world_size, work, *args, **options):
    """`run_ranks` on real GPUs. The test is skipped if they are too few, and not to be shared."""
    if torch.cuda.device_count() < world_size and not os.environ.get(SHARE_GPUS):
        import pytest

        pytest.skip(f"needs {world_size} GPUs, or {SHARE_GPUS}=gloo")
    return run_ranks(world_size, work, *args, device="cuda", **{"deadline": 400} | options)


def _wait_for_all_or_a_failure(ranks, end):
    while time.monotonic() < end and not any(process.exitcode for process in ranks):
        running = [process.sentinel for process in ranks if process.exitcode is None]
        if not running:
            return
        wait(running, timeout=end - time.monotonic())


def _rank_main(rank, world_size, local_world_size, device, folder, environment, work, args):
    os.environ.clear()
    os.environ.update(
        environment,
        GLOO_SOCKET_IFNAME="lo",
        RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK=str(rank % local_world_size),
        LOCAL_WORLD_SIZE=str(local_world_size),
    )
    if device == "cpu":
        os.environ.pop(SHARE_GPUS, None)  # With it, `recsys.shard` would take gloo to mean a GPU.
    torch.set_num_threads(1)
    try:
        backend = "gloo"
        if device == "cuda":
            _, backend = take_gpu()
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work(*args)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.failed").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
