"""Ranks on the pretend device, forked from a process that has installed it once."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.support.pretend_cuda import device

DEVICES = 4


def run_on_pretend_gpus(world_size, work, *args, bare=False, **options):
    """As `tests.support.ranks.run_ranks`, with a pretend GPU for each rank and an NCCL group.

    A `bare` machine has FBGEMM's CPU build, and one GPU, which its ranks share over gloo.
    """
    if reason := device.obstacle():
        import pytest

        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    environment = ({"RECSYS_SHARE_GPUS": "gloo"} if bare else {}) | dict(os.environ)
    return _server(bare).submit(_launch, environment, world_size, work, args, options).result()


@functools.cache
def _server(bare):
    # The device must come before torch, so this can't be a fork of the caller.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (bare,))


def _start(bare):
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    device.install(1 if bare else DEVICES, fbgemm_has_cuda=not bare)
    importlib.import_module("tests.support.preload")


def _launch(environment, world_size, work, args, options):
    from tests.support.ranks import run_ranks

    os.environ.clear()
    os.environ.update(environment, TRITON_INTERPRET="1")
    fork = multiprocessing.get_context("fork")
    return run_ranks(world_size, work, *args, device="cuda", context=fork, **options)
